"""Backward compatibility: files written by earlier releases load without data loss.

`released/format_N/` is never rewritten. Its `expected.json` contains the values that the release read.
"""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import moe_runner
from moe_runner.chips.chip import load_chip
from moe_runner.deployment.serving import UNFUSED_SERVER, Serving
from moe_runner.reports.comparison import gate
from moe_runner.timing.trace_times import estimate_workload_times

FORMAT_1 = Path(__file__).parent / "released" / "format_1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def summarize_columns(table):
    """For each column, the sum of its numbers weighted by row number, or the count of each of its labels."""
    row_numbers = np.arange(1, len(table) + 1)
    return {
        name: float((column * row_numbers).sum())
        if pd.api.types.is_numeric_dtype(column)
        else column.astype(str).value_counts().to_dict()
        for name, column in table.items()
    }


@pytest.mark.parametrize("table_name", EXPECTED["tables"])
def test_format_1_run_has_every_table(table_name):
    actual = summarize_columns(moe_runner.open_run(FORMAT_1 / "run").table(table_name))
    for column, expected in EXPECTED["tables"][table_name].items():
        assert actual[column] == pytest.approx(expected, rel=1e-9), column


def test_format_1_run_has_its_summary_and_notes():
    record = json.loads((FORMAT_1 / "run" / "run.json").read_text())
    run = moe_runner.open_run(FORMAT_1 / "run")
    summary = deepcopy(run.summary)
    for metrics in (summary, *summary["phases"].values()):
        del metrics["busy_share"]
    assert summary == record["summary"]
    assert list(run.notes) == record["notes"]


def test_format_1_run_derives_busy_share():
    run = moe_runner.open_run(FORMAT_1 / "run")
    estimated_run = run.select(device=run.selection.devices)
    assert run.summary["busy_share"] == pytest.approx(estimated_run.summary["busy_share"])
    for phase, metrics in estimated_run.summary["phases"].items():
        assert run.summary["phases"][phase]["busy_share"] == pytest.approx(metrics["busy_share"])
    for name in ("cores", "devices", "layers", "steps"):
        np.testing.assert_allclose(run.table(name)["busy_share"], estimated_run.table(name)["busy_share"])


def test_format_1_run_can_be_filtered():
    summary = moe_runner.open_run(FORMAT_1 / "run").select(phase="decode").summary
    assert summary["assignments"] == 216
    assert summary["time_us"] == pytest.approx(EXPECTED["decode_time_us"], rel=1e-9)


def test_format_1_run_is_accepted_by_the_report_command(cli, tmp_path):
    result = cli("report", FORMAT_1 / "run", "--html", "a.html", "--timeline", "a.json", "--json")
    assert result.exit_code == 0
    assert "</html>" in (tmp_path / "a.html").read_text()
    assert json.loads((tmp_path / "a.json").read_text())["traceEvents"]


@pytest.mark.parametrize("file_name", ["trace.parquet", "trace.csv.gz"])
def test_format_1_trace_and_chip_give_the_same_times_with_that_release_operators(file_name):
    run = moe_runner.replay(FORMAT_1 / file_name, "granite-3.1-1b", chip=FORMAT_1 / "chip.toml", execute=0)
    unfused = replace(run.workload.deployment, serving=Serving(UNFUSED_SERVER))
    times = estimate_workload_times(replace(run.workload, deployment=unfused))
    assert run.record["fingerprints"]["counts"] == EXPECTED["trace_fingerprint"]
    assert times.time_us == pytest.approx(EXPECTED["trace_time_us"], rel=1e-9)


def test_format_1_chip_loads_validation_entries():
    assert [list(row) for row in load_chip(FORMAT_1 / "chip.toml").validation] == EXPECTED["chip_validation"]


def test_format_1_run_is_a_baseline_for_a_replay_with_the_current_time_model():
    baseline = moe_runner.open_run(FORMAT_1 / "run")
    workload = baseline.workload
    options = {
        name: baseline.settings[name] for name in ("quant", "capacity", "tile", "scheduler", "kv_layout")
    }
    run = moe_runner.replay(
        workload.trace,
        workload.deployment.model,
        chip=workload.deployment.chip,
        placement=workload.periods[0].placement,
        rebalance_every=baseline.settings["rebalance_every"],
        execute=0,
        **options,
    )
    assert run.summary["time_us"] != pytest.approx(baseline.summary["time_us"], rel=0.01)
    assert gate(run, baseline, tolerance=0.001)
