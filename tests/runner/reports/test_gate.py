"""`gate` and `compare`: which runs are comparable, and which regressions must not pass."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from moe_runner import InputError, Trace, open_run, replay, report
from moe_runner.api.run import Run
from moe_runner.chips.chip import load_chip
from moe_runner.reports.comparison import compare, gate
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace

FORMAT_1_RUN = Path(__file__).parents[1] / "released" / "format_1" / "run"
CHIP = load_chip("950pr")
BALANCED = [1, 1, 1, 1, 1, 1, 1, 1]
SKEWED = [4, 4, 0, 0, 0, 0, 0, 0]  # the first device gets every token
DRAINING_SIZES = [*[400] * 6, *range(360, 0, -40)]


def make_run(token_counts, phases=None, loads=None, layer_ids=(1, 2, 3), model=TINY_MODEL, **options):
    """A run with a step for each of `token_counts`. `loads` [steps, 8] gives each step's expert loads."""
    step_counts = np.array(token_counts)[:, None] // 4 * np.array(loads or [BALANCED])
    counts = step_counts[:, None].repeat(len(layer_ids), axis=1)
    trace = Trace.from_counts(counts, layer_ids=layer_ids, phases=phases)
    return replay(trace, model, execute=0, **{"ep": 4} | options)


def edit_run(run, **changes):
    return Run(run.record | changes, run._stored_tables)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return make_run([400] * 4, out=tmp_path_factory.mktemp("baseline"))


@pytest.fixture(scope="module")
def slower_run(tmp_path_factory):
    return make_run([400] * 4, loads=[SKEWED], out=tmp_path_factory.mktemp("slower"))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"model": replace(TINY_MODEL, expert_width=256)}, "model", "expert_width 256 against 128"),
        ({"model": replace(TINY_MODEL, layers=5, moe_layers=(1, 2, 3, 4))}, "model", "1-4 against 1-3"),
        ({"chip": "950dt"}, "chip", "chip 950dt against 950pr"),
        ({"chip": replace(CHIP, hbm_gbps=3200)}, "chip", "hbm_gbps 3200 against 1760"),
        ({"chip": replace(CHIP, links=replace(CHIP.links, node_gbps=999))}, "chip", "node_gbps 999 against"),
        ({"chip": replace(CHIP, timing=CHIP.timing._replace(stall=0.5))}, "chip", "stall 0.5 against"),
        ({"quant": "bf16"}, "quant", "bf16 against fp8-block"),
        ({"ep": 8}, "ep", "EP 8 against 4"),
        ({"token_counts": [1600] * 4}, "batch", "batch size 1600 tokens against 400 tokens"),
        ({"token_counts": [404] * 4}, "batch", "batch size 404 tokens against 400 tokens"),
        ({"token_counts": [100] * 4}, "batch", "batch size 100 tokens against 400 tokens"),
    ],
)
def test_different_baseline_is_rejected_unless_allowed(baseline, options, kind, message):
    run = make_run(**{"token_counts": [400] * 4} | options)
    for allowed_kinds in (None, "layers"):
        with pytest.raises(InputError, match=f"{message}.*--allow-different {kind} "):
            gate(run, baseline, allow_different=allowed_kinds)
    assert len(gate(run, baseline, allow_different=[kind])) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"model": replace(TINY_MODEL, name="renamed")},
        {"chip": replace(CHIP, name="renamed", validation=())},
        {"placement": "round-robin"},
        {"scheduler": "balanced"},
        {"tile": "64x64"},
        {"rebalance_every": 2},
        {"layer_ids": [2]},
    ],
)
def test_same_workload_is_comparable(baseline, options):
    assert gate(make_run([400] * 4, **options), baseline, tolerance=0.5)


def test_command_names_every_difference(cli, baseline):
    make_run([1600] * 4, ep=8, out="run")
    arguments = ("report", "run", "--baseline", baseline.path)
    result = cli(*arguments, "--allow-different", "ep", "--html", "report.html")
    assert result.exit_code == 2
    assert "--allow-different ep,batch" in result.stderr
    assert not Path("report.html").exists()
    assert cli(*arguments, "--allow-different", "EP, batch").exit_code == 0
    assert cli(*arguments, "--allow-different", "ep", "--allow-different", "batch").exit_code == 0
    assert "choose from model, chip" in cli(*arguments, "--allow-different", "size").stderr


def test_format_1_baseline_has_the_default_expert_shape():
    baseline = open_run(FORMAT_1_RUN)
    run = replay(baseline.workload.trace, TINY_MODEL, ep=2, execute=0)
    assert gate(edit_run(run, model=run.record["model"] | {"activation": "gelu"}), baseline)
    with pytest.raises(InputError, match="gated False against True"):
        gate(edit_run(run, model=run.record["model"] | {"gated": False}), baseline)


@pytest.mark.parametrize("excerpt", [slice(0, 3), slice(0, 9), slice(10, None), slice(8, 9)])
def test_excerpt_of_varying_batches_has_the_same_time(excerpt):
    run = make_run(DRAINING_SIZES)
    assert gate(make_run(DRAINING_SIZES[excerpt]), run, tolerance=0)
    assert not gate(make_run(DRAINING_SIZES[excerpt], loads=[SKEWED]), run)


def test_shorter_baseline_is_comparable():
    baseline = make_run(DRAINING_SIZES[:3])
    assert gate(make_run(DRAINING_SIZES), baseline, tolerance=0)
    assert not gate(make_run(DRAINING_SIZES, loads=[SKEWED]), baseline)


def test_varying_batches_are_compared_by_distribution():
    sizes, other_sizes = 4 * np.random.default_rng(0).integers(25, 200, (2, 40))
    baseline = make_run(sizes)
    assert gate(make_run(other_sizes), baseline)
    for run_sizes in (other_sizes * 3 // 2, other_sizes // 2, [*sizes, 8000]):
        with pytest.raises(InputError, match=r"batch size \d+-\d+ tokens \(mean"):
            gate(make_run(run_sizes), baseline)


def test_single_prefill_steps_of_similar_size_are_comparable():
    phases = ["prefill", "decode", "decode"]
    baseline = make_run([2136, 32, 32], phases)
    assert gate(make_run([2168, 32, 32], phases), baseline)
    with pytest.raises(InputError, match="prefill batch size 3000 tokens against 2136"):
        gate(make_run([3000, 32, 32], phases), baseline)


def test_phase_mix_does_not_hide_a_regression():
    baseline = make_run([40_000] * 3 + [400] * 9, ["prefill"] * 3 + ["decode"] * 9)
    run = make_run([40_000] * 9 + [400], ["PREFILL"] * 9 + ["Decode"], [BALANCED] * 9 + [SKEWED])
    [check] = gate(run, baseline)
    assert not check.passed
    assert " in decode " in check.text
    assert gate(run.select(phase="prefill"), baseline)


def test_unlabelled_mix_does_not_hide_a_regression():
    baseline = make_run([4000] + [400] * 9)
    assert not gate(make_run([4000] * 3 + [400] * 3, loads=[BALANCED] * 3 + [SKEWED] * 3), baseline)


def test_steps_that_the_baseline_lacks_are_rejected_unless_filtered():
    run = make_run([4000, 400], ["prefill", "decode"])
    baseline = make_run([400], ["decode"], layer_ids=[2])
    with pytest.raises(InputError, match="4000 tokens against no such steps; layers 1-3 against 2"):
        gate(run, baseline)
    assert report(run, baseline=baseline, phase="decode", layer=2)
    assert gate(run, baseline, allow_different="batch,layers")


def test_layer_filter_counts_a_fraction_of_the_pauses():
    run = replay(make_tiny_trace(), TINY_MODEL, ep=4, rebalance_every=2, execute=0)
    move_us = compare([run, run.select(layer=1)])["move_us"]
    assert move_us[0] > 0
    assert move_us[1] == pytest.approx(move_us[0] / 3)


def test_baseline_of_another_time_model_is_estimated_again(baseline, slower_run):
    # Its stored times are those of the slower run, and its counts are balanced.
    tables = slower_run._stored_tables | {"counts": baseline._stored_tables["counts"]}
    old_baseline = Run(slower_run.record | {"time_model_version": 0}, tables)
    assert not gate(slower_run, old_baseline)
    assert gate(baseline, old_baseline, tolerance=0)


@pytest.mark.parametrize("criterion", ["--max-imbalance=9", "--min-utilization=0", "--baseline=run"])
def test_run_that_does_not_fit_fails(cli, criterion):
    make_run([400], chip=replace(CHIP, hbm_bytes=2**19), out="run")
    result = cli("report", "run", criterion, "--layer", 1)
    assert result.exit_code == 1
    assert "FAIL run: does not fit in memory" in result.stdout
    assert not gate("run")


def test_mismatch_outside_the_filter_fails(baseline):
    run = edit_run(baseline, summary=baseline.summary | {"executed_items": 1, "mismatches": 2})
    assert not report(run, step=3, max_imbalance=9)


def test_failed_result_is_false_and_is_a_list_of_checks(baseline, slower_run):
    result = gate(str(slower_run.path), baseline.path, max_imbalance=9)
    assert isinstance(result, list)
    assert [check.passed for check in result] == [False, True]
    assert result[1].text.startswith("device imbalance")
    assert not result
    assert not all(result)
    assert not report(slower_run, baseline=baseline)
    assert not all(report(slower_run, baseline=baseline).checks)
    assert gate(baseline.path, slower_run.path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to check"),
        ({"tolerance": 0.1, "max_imbalance": 9}, "requires --baseline"),
        ({"allow_different": "ep", "max_imbalance": 9}, "requires --baseline"),
        ({"max_imbalance": float("nan")}, "out of range"),
        ({"baseline": FORMAT_1_RUN, "tolerance": float("nan")}, "out of range"),
    ],
)
def test_gate_without_a_valid_criterion_raises(baseline, options, message):
    with pytest.raises(InputError, match=message):
        gate(baseline, **options)


def test_run_without_tokens_cannot_pass(baseline):
    empty_run = make_run([0, 0])
    for arguments in ({"run": empty_run, "max_imbalance": 2}, {"run": baseline, "baseline": empty_run}):
        with pytest.raises(InputError, match="routes no tokens"):
            gate(**arguments)
    assert compare([baseline, empty_run])["relative_time"].isna().tolist() == [False, True]


def test_only_runs_of_the_same_work_have_a_relative_time(baseline):
    other_ep, other_batch = make_run([400] * 4, ep=2), make_run([1600] * 4)
    result = report([baseline, other_ep, other_batch], format="csv")
    expected = [1, other_ep.summary["time_us"] / baseline.summary["time_us"], np.nan]
    np.testing.assert_allclose(result.table["relative_time"], expected)
    assert "batch size 1600 tokens against 400 tokens" in result.notes[-1]


def test_comparison_of_execute_all_and_a_count_is_valid_parquet(baseline, tmp_path):
    record_path = shutil.copytree(baseline.path, tmp_path / "all") / "run.json"
    record = json.loads(record_path.read_text())
    record["settings"]["execute"] = "all"
    record_path.write_text(json.dumps(record))
    report([tmp_path / "all", baseline], out=tmp_path / "comparison.parquet")
    assert pd.read_parquet(tmp_path / "comparison.parquet")["execute"].tolist() == ["all", "0"]
