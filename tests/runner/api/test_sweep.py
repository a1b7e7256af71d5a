import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from moe_runner import replay, sweep
from moe_runner.api.execute import execute_sample
from moe_runner.deployment.deployment import Deployment
from moe_runner.scaling.columns import EXECUTION_COLUMNS, SWEEP_COLUMNS
from moe_runner.scaling.summary import build_overview_tables, list_sweep_findings
from moe_runner.timing.components import TimeComponent
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.loading import load_trace
from moe_workloads.models import MODELS
from moe_workloads.traces.trace import Trace

EXAMPLE_ARGUMENTS = (EXAMPLE_TRACE, "--model", EXAMPLE_MODEL, "--steps", 4)
DEEPSEEK_TABLE = Trace.from_counts(np.random.default_rng(0).integers(100, 900, (1, 256)), layer_ids=[3])


@pytest.fixture(scope="module")
def trace():
    """Two layers of 16 decode steps with 32 tokens each."""
    return load_trace(EXAMPLE_TRACE, model=EXAMPLE_MODEL).select_layers([0, 9]).select_steps(slice(1, 17))


def sweep_deepseek_on_a3(**options):
    return sweep(DEEPSEEK_TABLE, model="deepseek-v3", batch=768, steps=2, chip="a3", **options)


def join_notes(table):
    return " ".join(table.attrs["notes"])


def test_point_times_match_replay(trace):
    model = replace(MODELS[EXAMPLE_MODEL], moe_layers=(0, 9))
    table = sweep(trace, model=model, ep=[8, 2], chip="950pr,a3", rebalance_every=[0, 4])
    assert list(table) == list(SWEEP_COLUMNS)
    assert len(table) == 8
    for point in table.itertuples():
        period_length = point.rebalance_every or None
        run = replay(trace, model, ep=point.ep, chip=point.chip, rebalance_every=period_length, execute=0)
        move_us = run.summary["rebalance"]["move_us"] if period_length else 0
        assert point.time_us == pytest.approx(run.summary["time_us"] + move_us)
        assert point.tokens_per_s_per_device == pytest.approx(16 * 32 / point.time_us * 1e6 / point.ep)
    component_us = table[[*(component.column for component in TimeComponent), "move_us"]]
    np.testing.assert_allclose(component_us.sum(axis=1), table["step_us"])
    for _, series in table.set_index("ep").groupby("series"):
        expected_efficiency = series["time_us"][2] / series["time_us"][8] / 4
        assert series["scaling_efficiency"][8] == pytest.approx(expected_efficiency)


def test_weak_scaling_keeps_tokens_per_device_constant(trace):
    table = sweep(trace, model=EXAMPLE_MODEL, ep="2,4,16", scaling="strong,weak")
    assert table["batch"].tolist() == [32, 32, 32, 32, 64, 256]


def test_fitted_placements_are_estimated_on_held_out_steps(trace):
    table = sweep(trace, model=EXAMPLE_MODEL, ep=[4, 8], placement="contiguous,eplb,search", redundant="1x")
    assert (table["steps"] == 8).all()
    assert table["redundant"].tolist() == [4, 8] * 3
    assert "Estimated on the last 8 of 16 steps, held out from the fit." in table.attrs["notes"]


def test_infeasible_points_have_reason_and_no_time():
    table = sweep_deepseek_on_a3(ep=[8, 32, 384, 512], quant="w8a8,mxfp4")
    assert table["feasible"].tolist() == [False, True] + [False] * 6
    assert table["time_us"].notna().tolist() == table["feasible"].tolist()
    points = table.set_index(["quant", "ep"])
    assert "and has 64" in points["reason"]["w8a8", 8]
    assert "128 redundant" in points["reason"]["w8a8", 384]
    assert "1 to 384" in points["reason"]["w8a8", 512]
    assert "not a mode of chip a3" in points["reason"]["mxfp4", 32]
    assert points["scaling_efficiency"]["w8a8", 32] == 1


def test_redundant_experts_make_indivisible_ep_feasible():
    assert sweep_deepseek_on_a3(ep=384, redundant=128, placement="eplb")["feasible"].item()


def test_max_context_is_largest_feasible_context():
    max_context = int(sweep_deepseek_on_a3(ep=32)["max_context"].item())
    assert sweep_deepseek_on_a3(ep=32, context=max_context)["feasible"].item()
    assert not sweep_deepseek_on_a3(ep=32, context=max_context + 1)["feasible"].item()


def test_large_batch_is_compute_bound():
    table = sweep(DEEPSEEK_TABLE, model="deepseek-v3", ep=32, batch=[64, 65536], steps=2, phase="prefill")
    assert table["compute_bound"].tolist() == [False, True]
    assert "first compute-bound at batch 65,536" in list_sweep_findings(table)[-1]


def test_rebalance_period_that_covers_test_steps_is_infeasible(trace):
    table = sweep(trace, model=EXAMPLE_MODEL, ep=8, placement="eplb", rebalance_every=[0, 7, 8])
    points = table.set_index("rebalance_every")
    assert points["feasible"].tolist() == [True, True, False]
    assert "never rebalance" in points["reason"][8]
    [overview] = build_overview_tables(table)
    assert overview["moves"].tolist() == ["0%", f"{points['move_share'][7]:.0%}"]


def test_batch_larger_than_id_stream_is_infeasible(tmp_path):
    np.save(tmp_path / "ids.npy", np.tile([[[0, 1]], [[2, 5]], [[7, 3]], [[4, 6]]], (16, 32, 1)))
    table = sweep(tmp_path / "ids.npy", model="mixtral-8x7b", ep="2,4,8", batch=32, scaling="weak")
    assert table["feasible"].tolist() == [True, True, False]
    assert "64 tokens do not fill one batch of 128" in table["reason"].iloc[-1]


def test_only_rebalancing_sampled_steps_adds_drift_note(trace):
    sampled_table = sweep(DEEPSEEK_TABLE, model="deepseek-v3", ep=32, batch=64, rebalance_every=8)
    assert "do not drift" in join_notes(sampled_table)
    assert "do not drift" not in join_notes(sweep(trace, model=EXAMPLE_MODEL, ep=8, rebalance_every=8))


def test_notes_describe_only_requested_modes(trace, monkeypatch):
    monkeypatch.setattr(Deployment, "notes", property(lambda self: (f"mode {self.mode.name}",)))
    notes = sweep(trace, model=EXAMPLE_MODEL, ep=8, quant="bf16").attrs["notes"]
    assert [note for note in notes if note.startswith("mode ")] == ["mode bf16"]


@pytest.mark.usefixtures("shared_ray")
def test_ray_tasks_match_in_process_table(trace):
    options = {"model": EXAMPLE_MODEL, "ep": [3, 4, 8], "batch": [64, 16], "placement": "eplb"}
    pd.testing.assert_frame_equal(sweep(trace, ray=True, **options), sweep(trace, ray=False, **options))


@pytest.mark.usefixtures("shared_ray")
def test_execute_adds_row_for_each_actor_count(trace):
    table = sweep(trace.select_layers([0]), model=EXAMPLE_MODEL, ep=[3, 8], execute=2, actors="2,1")
    assert list(table) == [*SWEEP_COLUMNS, *EXECUTION_COLUMNS]
    assert table["ep"].tolist() == [3, 8, 8]
    executions = table[table["feasible"]]
    assert executions["actors"].tolist() == [1, 2]
    assert executions["mismatches"].tolist() == [0, 0]
    assert executions["output_digest"].nunique() == 1
    one_actor_seconds, two_actor_seconds = executions["host_seconds"]
    expected_efficiencies = [1, one_actor_seconds / two_actor_seconds / 2]
    assert executions["host_efficiency"].tolist() == pytest.approx(expected_efficiencies)


@pytest.mark.usefixtures("shared_ray")
def test_execution_mismatch_exits_with_1(cli, monkeypatch):
    def execute_with_mismatches(*arguments):
        sample = execute_sample(*arguments)
        return replace(
            sample,
            summary=sample.summary | {"mismatches": 3},
            tables={"executed": sample.tables["executed"].assign(mismatches=[0, 3])},
        )

    monkeypatch.setattr("moe_runner.api.sweep.execute_sample", execute_with_mismatches)
    result = cli("sweep", *EXAMPLE_ARGUMENTS, "--ep", 8, "--execute", "--items", 2, "--actors", 1)
    assert result.exit_code == 1
    assert "EP8 (contiguous): 3 executed tiles do not match" in result.stderr
    assert result.stdout == ""


def test_command_writes_same_times_in_every_format(cli):
    result = cli(
        "sweep", *EXAMPLE_ARGUMENTS, "--ep", "2, 3,8", "--out", "sweep.parquet", "--html", "sweep.html"
    )
    assert result.exit_code == 0
    assert "EP3 cannot run: --ep 3 does not divide" in result.stdout
    assert "Times are modelled" in result.stderr
    assert "Lowest latency" in Path("sweep.html").read_text(encoding="utf-8")
    expected_us = pd.read_parquet("sweep.parquet")["time_us"]
    csv_text = cli("sweep", *EXAMPLE_ARGUMENTS, "--ep", "2,3,8", "--format", "csv").stdout
    json_text = cli("sweep", *EXAMPLE_ARGUMENTS, "--ep", "2,3,8", "--json").stdout
    np.testing.assert_allclose(pd.read_csv(io.StringIO(csv_text))["time_us"], expected_us)
    np.testing.assert_allclose(pd.DataFrame(json.loads(json_text)["points"])["time_us"], expected_us)


def test_existing_html_file_is_not_replaced(cli):
    Path("sweep.html").write_text("original")
    assert cli("sweep", *EXAMPLE_ARGUMENTS, "--html", "sweep.html").exit_code == 2
    assert Path("sweep.html").read_text() == "original"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--ep", "8,x"), "--ep has 'x'"),
        (("--ep", ","), "--ep is empty"),
        (("--ep", "3"), "no point can run"),
        (("--batch", "4,096"), "--batch has '096'"),
        (("--quant", "int3"), "--quant 'int3' is unknown"),
        (("--placement", "best"), "neither a file"),
        (("--placement", EXAMPLE_TRACE, "--redundant", "0,invalid"), "--redundant has 'invalid'"),
        (("--actors", "1,2"), "add --execute"),
        (("--redundant", ",".join(map(str, range(2000)))), "12,000 points"),
    ],
)
def test_invalid_option_exits_with_2(cli, options, message):
    result = cli("sweep", *EXAMPLE_ARGUMENTS, *options)
    assert result.exit_code == 2
    assert message in result.stderr
