"""The replay command and function, without executing anything."""

import json
import subprocess
import sys

import numpy as np
import pytest

from moe_runner import Trace, open_run, replay
from moe_runner.execution import execute
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace, write_tiny_replay_inputs

ESTIMATE_ONLY = ("--execute", 0)


def test_bundled_example_summary(cli):
    result = cli("replay", *ESTIMATE_ONLY, "--json")
    assert result.exit_code == 0
    summary = json.loads(result.stdout)
    expected = {
        "steps": 97,
        "layers": 24,
        "experts": 32,
        "assignments": 1_006_080,
        "ep": 8,
        "total_items": 18_624,
        "executed_items": 0,
        "actors": 0,
        "mismatches": 0,
        "output_digest": None,
    }
    assert {key: summary[key] for key in expected} == expected
    assert summary["expert_imbalance"] == pytest.approx(2.767, abs=5e-4)
    assert summary["device_imbalance"] == pytest.approx(1.5372, abs=5e-5)
    assert summary["uniform_device_imbalance"] == pytest.approx(1.23, abs=0.02)
    assert {name: phase["steps"] for name, phase in summary["phases"].items()} == {"prefill": 1, "decode": 96}


def test_default_run_directory_matches_summary(cli, tmp_path):
    result = cli("replay", *ESTIMATE_ONLY, "--json")
    summary = json.loads(result.stdout)
    [run_directory] = (tmp_path / "runs").iterdir()
    assert run_directory.name in result.stderr
    assert run_directory == tmp_path / summary["out"]
    run = open_run(run_directory)
    assert run.layers["time_us"].sum() == pytest.approx(summary["time_us"])
    utilization = run.cores["busy_us"].sum() / run.cores["matmul_us"].sum()
    assert utilization == pytest.approx(summary["core_utilization"])
    np.testing.assert_allclose(run.cores["busy_share"], run.cores["busy_us"] / summary["time_us"])
    assert summary["busy_share"] == pytest.approx(run.cores["busy_share"].mean())
    decode_cores = run.table("cores", phase="decode")
    assert summary["phases"]["decode"]["busy_share"] == pytest.approx(decode_cores["busy_share"].mean())


def test_terminal_summary_fits_80_columns(cli):
    output = cli("replay", *ESTIMATE_ONLY).stdout
    lines = output.splitlines()
    assert len(lines) <= 34
    assert max(map(len, lines)) <= 80
    for expected_text in ("EP8", "prefill", "Worst layers", "Executed 0 of 18,624"):
        assert expected_text in output


def test_granite_code_trace_gives_known_imbalances(cli, data_directory):
    trace_path = data_directory / "traces" / "granite_code.csv"
    result = cli("replay", trace_path, "--model", "granite-3.1-1b", "--ep", 8, *ESTIMATE_ONLY, "--json")
    summary = json.loads(result.stdout)
    assert summary["assignments"] == 999_936
    assert round(summary["expert_imbalance"], 3) == 2.976
    assert round(summary["device_imbalance"], 4) == 1.6212


def test_estimation_imports_no_heavy_library():
    script = (
        "import sys; from moe_runner import replay; repr(replay(execute=0, steps=2));"
        "print(*{'ray', 'torch', 'plotly', 'scipy.optimize'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_function_writes_nothing_without_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert replay(make_tiny_trace(2), TINY_MODEL, ep=np.int64(4), execute=0).path is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("counts", "options", "expected_texts"),
    [
        ([[[1, -7, 2, 3]]], (), ["-7"]),
        ([[[1, 1, 1, 1, 9]]], (), ["expert 4", "--model"]),
        ([[[1, 2, 3, 4]]], ("--ep", 3), ["3", "divide"]),
        ([[[1, 2, 3, 4]]], ("--chip", "910b2", "--quant", "fp8-block"), ["fp8-block", "w8a8"]),
        ([[[1, 2, 3, 40]]], ("--capacity", 16), ["40", "--capacity 16"]),
        ([[[1, 2, 3, 4]]], ("--execute", "some"), ["some", "all"]),
        ([[[1, 2, 3, 4]]], ("--execute", -1), ["-1", "all"]),
        ([[[1, 2, 3, 4]]], ("--actors", 100_000), ["100000", "1,024"]),
        ([[[1, 2, 3, 4]]], ("--backend", "tpu"), ["tpu", "emulate"]),
        ([[[1, 2, 3, 4]]], ("--replica-rule", "near"), ["near", "rank"]),
        ([[[1, 2, 3, 4]]], ("--rebalance-every", 0), ["--rebalance-every 0"]),
        ([[[1, 2, 3, 4]]], ("--resume",), ["--out"]),
    ],
)
def test_invalid_input_exits_2_before_execution(cli, tmp_path, monkeypatch, counts, options, expected_texts):
    monkeypatch.setattr(execute, "execute_work_items", lambda *_: pytest.fail("execution started"))
    result = cli("replay", *write_tiny_replay_inputs(tmp_path, counts), *options)
    assert result.exit_code == 2
    assert result.stdout == ""
    for expected_text in expected_texts:
        assert expected_text in result.stderr
    assert not (tmp_path / "runs").exists()


def test_valid_input_reaches_execution(cli, tmp_path, monkeypatch):
    """Shows that the patch in the previous test intercepts execution."""
    monkeypatch.setattr(execute, "execute_work_items", lambda *_: pytest.fail("execution started"))
    with pytest.raises(pytest.fail.Exception, match="execution started"):
        cli("replay", *write_tiny_replay_inputs(tmp_path, [[[1, 2, 3, 4]]]))


def test_trace_requires_model(cli, tmp_path):
    trace_path, *_ = write_tiny_replay_inputs(tmp_path, [[[1, 2, 3, 4]]])
    result = cli("replay", trace_path)
    assert result.exit_code == 2
    assert "--model" in result.stderr


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("counts", "idle_devices"), [([0, 0, 5, 0], "device 0;"), ([0, 0, 0, 0], "devices 0-1.")]
)
def test_devices_without_tokens_are_listed_as_idle(cli, tmp_path, counts, idle_devices):
    inputs = write_tiny_replay_inputs(tmp_path, [[counts]])
    result = cli("replay", *inputs, "--ep", 2, *ESTIMATE_ONLY, "--out", "run")
    assert result.exit_code == 0
    assert f"Idle throughout: all cores of {idle_devices}" in result.stdout
    assert "nan" not in result.stdout
    assert "a request has 1 token of a decode step" in result.stderr
    assert cli("report", "run", "--html", "a.html", "--timeline", "a.json", "--json").exit_code == 0


def test_step_time_requires_all_moe_layers():
    trace = make_tiny_trace(3)
    complete_run = replay(trace, TINY_MODEL, execute=0)
    assert complete_run.summary["step_us"] == pytest.approx(complete_run.summary["time_us"] / 3)
    assert "MoE ms" in repr(complete_run)
    for partial_run in (
        replay(trace.select_layers([1]), TINY_MODEL, execute=0),
        complete_run.select(layer=2),
    ):
        assert partial_run.summary["step_us"] is None
        assert "ms/step" not in repr(partial_run)
        assert "in 1 of the 3 MoE layers" in partial_run.findings()[0]


@pytest.mark.parametrize("options", [{"tile": "16x32"}, {"scheduler": "balanced"}])
def test_what_if_schedule_is_compared_with_vendor_schedule(options):
    vendor_run = replay(make_tiny_trace(3), TINY_MODEL, ep=2, execute=0)
    run = replay(make_tiny_trace(3), TINY_MODEL, ep=2, execute=0, **options)
    assert vendor_run.summary["what_if"] is None
    assert run.summary["time_us"] != vendor_run.summary["time_us"]
    expected_gain = 1 - run.summary["time_us"] / vendor_run.summary["time_us"]
    assert run.summary["what_if"]["gain"] == pytest.approx(expected_gain)
    assert "Against the vendor's" in repr(run)


@pytest.mark.parametrize(
    "options", [{"quant": "bf16"}, {"capacity": 65536}, {"kv_layout": "BSND"}, {"placement": "round-robin"}]
)
def test_option_changes_the_estimate_and_is_stored(tmp_path, options):
    time_us = replay(steps=2, execute=0, out=tmp_path, **options).summary["time_us"]
    assert time_us != replay(steps=2, execute=0).summary["time_us"]
    # A selection is estimated again from the stored settings.
    assert open_run(tmp_path).select(device="0-7").summary["time_us"] == time_us


def test_rebalancing_gain_includes_weight_transfers(tmp_path):
    static_time_us = replay(make_tiny_trace(), TINY_MODEL, ep=4, execute=0).summary["time_us"]
    replay(make_tiny_trace(), TINY_MODEL, ep=4, rebalance_every=4, execute=0, out=tmp_path)
    run = open_run(tmp_path)
    time_us, move_us = run.summary["time_us"], run.summary["rebalance"]["move_us"]
    rebalances = run.table("rebalances")
    assert rebalances["step"].tolist() == [40, 80]
    assert move_us == rebalances["move_us"].sum()
    assert move_us > 0
    assert time_us != static_time_us
    assert run.summary["rebalance"]["gain"] == pytest.approx(1 - (time_us + move_us) / static_time_us)
    assert run.select(step="0-90").summary["time_us"] == time_us
    assert run.select(step=50).placement["from_step"].unique().tolist() == [40]


def test_rebalance_period_longer_than_trace_is_noted():
    run = replay(make_tiny_trace(2), TINY_MODEL, rebalance_every=9, execute=0)
    assert any("--rebalance-every 9 has no effect" in note for note in run.notes)


def test_replicas_in_placement_file_split_the_load(cli, tmp_path):
    (tmp_path / "map.json").write_text(json.dumps({"physical_to_logical_map": [[0, 1, 2, 0, 2, 3]] * 2}))
    inputs = write_tiny_replay_inputs(tmp_path, [[[60, 4, 8, 4]] * 2])
    result = cli("replay", *inputs, "--ep", 2, "--placement", "map.json", *ESTIMATE_ONLY, "--json")
    summary = json.loads(result.stdout)
    assert summary["device_imbalance"] == 1
    assert summary["placement"] == "map.json"


def test_weights_larger_than_hbm_are_estimated_with_a_warning():
    run = replay(Trace.from_counts(np.ones((1, 58, 256), int)), "deepseek-v3", ep=2, execute=0)
    assert run.summary["memory"]["used_bytes"] > 58 * 128 * 3 * 7168 * 2048
    assert "DOES NOT FIT" in repr(run)
    assert any("does not fit in HBM" in note for note in run.notes)
