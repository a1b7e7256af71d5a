"""`replay` with execution: the sample, mismatches, measurements and `--resume`."""

import json
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from moe_runner import open_run, replay
from moe_runner.execution import execute
from moe_runner.runs.schema import COLUMNS
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace, write_tiny_replay_inputs

pytestmark = pytest.mark.usefixtures("shared_ray")

TOKEN_COUNTS = np.random.default_rng(0).integers(0, 20, (3, 2, 4))
"""[steps, layers, experts]"""

# Sends itself SIGKILL after it has journaled the first layer.
KILLED_DRIVER = """
import os, signal, sys
from unittest.mock import patch

from moe_runner.cli import main
from moe_runner.execution import execute, journal

def write_layer_and_kill_process(*args):
    journal.write_layer(*args)
    os.kill(os.getpid(), signal.SIGKILL)

with patch.object(execute, "write_layer", write_layer_and_kill_process):
    main(sys.argv[1:])
"""


def patch_execution_result(monkeypatch, modify_result):
    execute_work_items = execute.execute_work_items
    monkeypatch.setattr(execute, "execute_work_items", lambda *args: modify_result(execute_work_items(*args)))


def test_default_sample_has_eight_work_items_and_is_reported():
    run = replay(make_tiny_trace(), TINY_MODEL, ep=4, actors=2)
    executed = run.executed
    assert run.summary["executed_items"] == 8
    assert run.summary["actors"] == 2
    assert run.summary["mismatches"] == 0
    assert executed["assignments"].max() == run.items["assignments"].max()
    assert "Executed 8 of 120 items on 2 actors" in repr(run)
    assert run.summary["output_digest"][:12] in repr(run)

    key_names = ["step", "layer", "device"]
    launches = run.launches.query("launch in ('scatter_list', 'gate_up', 'down')")
    expected_us = executed[key_names].merge(launches).groupby(key_names)["time_us"].sum()
    np.testing.assert_allclose(executed["kernels_us"], expected_us)
    assert {*executed, *run.table("host_cores")} <= COLUMNS.keys()

    prefill_work_item_count = (executed["step"] == 0).sum()
    assert prefill_work_item_count > 0
    assert run.select(phase="prefill").summary["executed_items"] == prefill_work_item_count


def test_summary_does_not_depend_on_actor_count():
    summaries = [dict(replay(execute=3, actors=actor_count).summary) for actor_count in (1, 2, None)]
    assert [summary["actors"] for summary in summaries] == [1, 2, 32]
    for summary in summaries:
        del summary["actors"], summary["host_seconds"]
    expected, *other_summaries = summaries
    assert other_summaries == [expected, expected]
    assert expected["mismatches"] == 0


def test_mismatch_exits_with_1_after_printing_json(cli, tmp_path, monkeypatch):
    def add_mismatches(result):
        return replace(result, items=result.items.assign(mismatches=[0, 3]))

    patch_execution_result(monkeypatch, add_mismatches)
    inputs = write_tiny_replay_inputs(tmp_path, TOKEN_COUNTS)
    result = cli("replay", *inputs, "--execute", 2, "--actors", 1, "--json", "--out", "run")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["mismatches"] == 3
    assert "3 executed tiles do not match" in result.stderr
    assert "3 MISMATCHED tiles" in cli("report", "run").stdout
    assert cli("report", "run", "--max-imbalance", 99).exit_code == 1


def test_report_includes_measured_times_and_restart_notes(cli, tmp_path, monkeypatch):
    def add_measurements(result):
        launch = {"chip": "950pr", "op": "matmul", "dtype": "int8", "group_list": "4 0", "n": 256, "k": 256}
        return replace(
            result,
            items=result.items.assign(measured_us=500.0),
            measurements=pd.DataFrame([launch | {"measured_us": 9.0}]),
            notes=("actor 1 was restarted",),
        )

    patch_execution_result(monkeypatch, add_measurements)
    inputs = write_tiny_replay_inputs(tmp_path, TOKEN_COUNTS)
    replay_result = cli("replay", *inputs, "--execute", 2, "--actors", 1, "--out", "run")
    assert "1.00 ms for the matmuls and scatter_list of 2 items" in replay_result.stdout

    report_result = cli(
        "report", "run", "--table", "measurements", "--out", "table.csv", "--html", "run.html"
    )
    assert report_result.exit_code == 0
    _, row = (tmp_path / "table.csv").read_text().splitlines()
    assert row.startswith("950pr,matmul,int8,4 0,256,256,9.0,")
    assert "actor 1 was restarted" in (tmp_path / "run.html").read_text()


@pytest.mark.embedded_ray
def test_killed_driver_resumes_to_same_digest(cli, tmp_path):
    inputs = write_tiny_replay_inputs(tmp_path, TOKEN_COUNTS)
    command = ("replay", *inputs, "--ep", 2, "--execute", "all", "--json")
    expected_digest = json.loads(cli(*command, "--actors", 2).stdout)["output_digest"]
    driver_arguments = map(str, (*command, "--actors", 1, "--out", "run"))
    driver = subprocess.run(
        [sys.executable, "-c", KILLED_DRIVER, *driver_arguments], capture_output=True, text=True, timeout=300
    )
    assert "the driver was terminated" in driver.stderr
    assert "--out run --resume" in driver.stderr
    assert driver.returncode == -signal.SIGKILL
    assert "incomplete" in cli("report", "run").stderr

    resume_command = (*command, "--actors", 2, "--out", "run", "--resume")
    changed_options = [("--seed", 1, "seed was 0"), ("--placement", "round-robin", "the placement differs")]
    for option, value, expected_message in changed_options:
        result = cli(*resume_command, option, value)
        assert result.exit_code == 2
        assert expected_message in result.stderr
    write_tiny_replay_inputs(tmp_path, TOKEN_COUNTS + 1)
    assert "the trace differs" in cli(*resume_command).stderr
    write_tiny_replay_inputs(tmp_path, TOKEN_COUNTS)

    result = cli(*resume_command)
    assert result.exit_code == 0
    assert "1 of 2 layers were already executed" in result.stderr
    assert json.loads(result.stdout)["output_digest"] == expected_digest
    assert len(open_run("run").executed) == 12
    assert not (tmp_path / "run" / "unfinished").exists()
