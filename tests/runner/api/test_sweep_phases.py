"""`sweep` of traces with several phases, or with only some layers."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from moe_runner import place, replay, sweep
from moe_runner.chips.chip import load_chip
from moe_runner.reports.page import render_sweep_page
from moe_runner.reports.sweep_charts import build_sweep_charts
from moe_runner.scaling.summary import build_overview_tables, describe_infeasible_points, list_sweep_findings
from moe_runner.timing.components import COMPONENT_COLUMNS
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.models import MODELS
from moe_workloads.traces.sampling import sample_counts
from moe_workloads.traces.trace import Trace

MODEL = replace(MODELS[EXAMPLE_MODEL], layers=2, moe_layers=(0, 1))
PER_STEP_COLUMNS = [
    *("step_us", "balanced_step_us", "tokens_per_s", "tokens_per_s_per_device", "move_us"),
    *COMPONENT_COLUMNS,
]


def make_trace(phases, prefill_batch=8192):
    """A step for each of `phases`. All but prefill steps have 16 tokens."""
    rng = np.random.default_rng(0)
    weights = rng.random((2, MODEL.experts))
    batches = [prefill_batch if phase == "prefill" else 16 for phase in phases]
    counts = [sample_counts(weights, batch, MODEL.top_k, rng) for batch in batches]
    return Trace.from_counts(counts, phases=phases, layer_ids=[0, 1])


MIXED_TRACE = make_trace(["prefill", "decode", "decode", "decode"] * 2)


@pytest.mark.parametrize("options", [{}, {"scaling": "strong,weak"}, {"context": 4096}])
@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_phase_matches_sweep_of_that_phase_alone(phase, options):
    phase_trace = MIXED_TRACE.select_steps(MIXED_TRACE.phases == phase)
    expected = sweep(phase_trace, model=MODEL, ep=[2, 4, 8], **options)
    table = sweep(MIXED_TRACE, model=MODEL, ep=[2, 4, 8], **options)
    pd.testing.assert_frame_equal(table[table["phase"] == phase].reset_index(drop=True), expected)
    findings = [line for line in list_sweep_findings(table) if line.startswith(f"{phase}: ")]
    assert findings == [f"{phase}: {line}" for line in list_sweep_findings(expected)]


def test_phase_times_match_replay_and_divide_pauses_by_steps():
    table = sweep(MIXED_TRACE, model=MODEL, ep=8, rebalance_every=4).set_index("phase")
    summary = replay(MIXED_TRACE, MODEL, ep=8, rebalance_every=4, execute=0).summary
    move_us = summary["rebalance"]["move_us"] / MIXED_TRACE.steps
    assert move_us > 0
    for phase in ("decode", "prefill"):
        assert table["step_us"][phase] == pytest.approx(summary["phases"][phase]["step_us"] + move_us)


def test_holdout_applies_to_each_phase():
    table = sweep(MIXED_TRACE, model=MODEL, ep=[4, 8], placement="eplb", scaling="weak")
    assert table["steps"].tolist() == [3, 3, 1, 1]
    assert table["batch"].tolist() == [16, 32, 8192, 16384]


def test_phase_without_test_steps_is_named():
    table = sweep(MIXED_TRACE.select_steps(slice(4)), model=MODEL, ep=8, placement="eplb")
    assert table["phase"].tolist() == ["decode"]
    assert "The test steps include no prefill step." in table.attrs["notes"]


def test_limits_apply_to_each_phase():
    memory_gib = (
        sweep(MIXED_TRACE, model=MODEL, ep=8, context=0)["memory_gib"] - 0.1 * 128
    )  # without the reserve
    small_chip = replace(load_chip("950pr"), hbm_bytes=int(memory_gib.mean() * 2**30 / 0.9))
    for options, reason in (({"chip": small_chip}, "a device needs"), ({"capacity": 128}, "--capacity 128")):
        table = sweep(MIXED_TRACE, model=MODEL, ep=8, context=0, **options)
        assert table["feasible"].tolist() == [True, False]
        [line] = describe_infeasible_points(table)
        assert line.startswith("prefill: EP8 cannot run")
        assert reason in line


def test_weak_scaling_beyond_max_batch_rejects_only_that_phase():
    trace = make_trace(["prefill", "decode"], prefill_batch=2**18)
    table = sweep(trace, model=MODEL, ep=[1, 32], scaling="weak")
    assert table["feasible"].tolist() == [True, True, True, False]
    assert "8,388,608 tokens" in table["reason"].iloc[-1]


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(("capacity", "expected_work_items"), [(None, [2, 2]), (128, [2, 0])])
def test_execute_runs_once_on_feasible_phases(capacity, expected_work_items):
    trace = make_trace(["prefill", "decode"], prefill_batch=256)
    table = sweep(trace, model=MODEL, ep=8, capacity=capacity, execute=2, actors=1)
    assert table["executed_items"].fillna(0).tolist() == expected_work_items
    assert table["host_seconds"].nunique() == 1
    assert len(build_overview_tables(table)[1]) == 1


def test_excess_labels_are_merged_except_prefill_and_decode():
    trace = make_trace(["prefill", "decode"] * 2 + [f"request {index}" for index in range(70)])
    table = sweep(trace, model=MODEL, ep=8)
    assert table.set_index("phase")["steps"].to_dict() == {"": 70, "decode": 2, "prefill": 2}
    comparison = place(trace, model=MODEL, policy="eplb").comparison
    assert comparison.groupby("phase")["steps"].first().to_dict() == {"": 35, "decode": 1, "prefill": 1}


def test_labels_are_escaped_in_findings_and_page():
    trace = replace(make_trace(["a", "b"]), phases=np.array(["<img src=x>", "a\nb\x1b[2J"]))
    table = sweep(trace, model=MODEL, ep=8)
    assert all(line.isprintable() for line in list_sweep_findings(table))
    page = render_sweep_page(table)
    assert "<img src=x>" not in page
    assert "&lt;img src=x&gt;: Latency" in page


def test_partial_trace_is_ranked_per_layer_without_step_figures():
    all_phases_table = sweep(MIXED_TRACE, model=MODEL, ep=[2, 8])
    table = sweep(MIXED_TRACE, model=EXAMPLE_MODEL, ep=[2, 8])
    assert all_phases_table[PER_STEP_COLUMNS].notna().all(axis=None)
    assert table[PER_STEP_COLUMNS].isna().all(axis=None)
    np.testing.assert_allclose(table["layer_us"], table["time_us"] / table["steps"].astype(int) / 2)
    expected_speedups = table.groupby("phase")["time_us"].transform("first") / table["time_us"]
    np.testing.assert_allclose(table["speedup"], expected_speedups)
    [overview] = build_overview_tables(table)
    chart_titles = [chart.figure.layout.yaxis.title.text for chart in build_sweep_charts(table)]
    text = " ".join([*list_sweep_findings(table), *overview.columns, *chart_titles])
    assert "per traced layer" in text
    assert "step" not in text
    assert "tokens/s" not in text


def test_unrecorded_layer_makes_only_its_phase_partial():
    counts = MIXED_TRACE.counts.copy()
    counts[0, 1] = 0
    table = sweep(replace(MIXED_TRACE, counts=counts, recorded=counts.any(axis=2)), model=MODEL, ep=8)
    assert table["step_us"].notna().tolist() == [True, False]
    assert table["layer_us"][1] == pytest.approx(table["time_us"][1] / 3)


def test_command_reports_each_phase(cli):
    arguments = ("sweep", EXAMPLE_TRACE, "--model", EXAMPLE_MODEL, "--steps", 3, "--ep", "3,8")
    points = json.loads(cli(*arguments, "--json").stdout)["points"]
    assert [point["phase"] for point in points] == ["decode", "decode", "prefill", "prefill"]
    output = cli(*arguments).stdout
    assert output.count("EP3 cannot run") == 1
    assert "decode: Lowest latency" in output
    assert "prefill: Lowest latency" in output
