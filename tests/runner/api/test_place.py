import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from moe_runner import place, replay, sweep
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.loading import load_trace
from moe_workloads.models import MODELS
from moe_workloads.traces.sampling import sample_counts
from moe_workloads.traces.trace import Trace
from tests.runner.placement.layouts import assert_valid_layout

FOUR_EXPERT_MODEL = replace(
    MODELS["mixtral-8x7b"], name="four", experts=4, top_k=1, layers=1, moe_layers=(0,)
)
# One step each. Contiguous placement on two devices has an imbalance of 1 and of 1.8.
BALANCED_COUNTS = [9, 1, 9, 1]
SKEWED_COUNTS = [9, 9, 1, 1]
EMPTY_COUNTS = [0, 0, 0, 0]


def make_trace(*step_counts, **labels):
    """A trace of one layer."""
    return Trace.from_counts(np.array(step_counts)[:, None], **labels)


def make_vllm_content(experts_by_device_id):
    devices = [
        {"device_id": device_id, "device_expert": experts}
        for device_id, experts in experts_by_device_id.items()
    ]
    return {"layer_list": [{"device_list": devices}]}


def place_on_two_devices(trace, **options):
    return place(trace, model=FOUR_EXPERT_MODEL, ep=2, **options)


def get_comparison(plan):
    return plan.comparison.set_index("placement")


def list_device_experts(plan):
    return [set(experts) for experts in plan.placement.experts[0].tolist()]


@pytest.fixture
def place_summed_table(cli):
    """Run `moe-runner place` on the summed counts of one Mixtral layer, with one hot expert."""
    table = pd.DataFrame({"layer": 1, "expert": range(8), "tokens": [900, 400, 30, 30, 20, 20, 10, 10]})
    table.to_csv("table.csv", index=False)
    return lambda *options: cli("place", "table.csv", "--model", "mixtral-8x7b", *options)


@pytest.mark.parametrize("policy", ["eplb", "search"])
def test_comparison_has_train_test_and_perfect_balance_results(policy):
    plan = place_on_two_devices(
        make_trace(BALANCED_COUNTS), test=make_trace(SKEWED_COUNTS), policy=policy, objective="tokens"
    )
    comparison = get_comparison(plan)
    expected_imbalance = 1.8 if {0, 1} in list_device_experts(plan) else 1
    assert comparison["fitted_imbalance"][policy] == 1
    assert comparison["imbalance"][policy] == expected_imbalance
    assert comparison["imbalance"][["contiguous", "eplb", "perfect balance"]].tolist() == [1.8, 1.8, 1]
    assert comparison["step_ms"].idxmin() == "perfect balance"
    assert plan.unseen
    assert plan.worthwhile is False
    assert "Not worthwhile" in plan.findings[1]


def test_held_out_steps_affect_final_placement_but_not_compared_one():
    plan = place_on_two_devices(make_trace([9, 8, 2, 1], [900, 2, 1, 800]), policy="eplb")
    assert get_comparison(plan)["slowest_tokens"]["eplb"] == 1700
    assert {0, 3} not in list_device_experts(plan)


def test_comparison_times_match_replay(tmp_path):
    trace = load_trace(EXAMPLE_TRACE, model=EXAMPLE_MODEL).select_layers([0, 9])
    train_trace = trace.select_steps(slice(1, 49))
    test_trace = trace.select_steps(slice(49, None))
    path = tmp_path / "map.json"
    plan = place(
        train_trace, test=test_trace, model=EXAMPLE_MODEL, redundant=8, format="vllm-ascend", out=path
    )
    comparison = get_comparison(plan)
    for label, placement in (("search", path), ("contiguous", "contiguous")):
        run = replay(test_trace, EXAMPLE_MODEL, placement=placement, replica_rule="rank", execute=0)
        expected_layer_ms = run.summary["time_us"] / test_trace.steps / test_trace.layers / 1e3
        assert comparison["layer_ms"][label] == pytest.approx(expected_layer_ms)
        assert comparison["imbalance"][label] == pytest.approx(run.summary["device_imbalance"])
    assert comparison["layer_ms"]["search"] < 1.01 * comparison["layer_ms"]["eplb"]
    assert comparison["step_ms"].isna().all()


def test_step_time_is_null_only_in_phase_that_lacks_layer():
    model = replace(FOUR_EXPERT_MODEL, layers=2, moe_layers=(0, 1))
    counts = [[SKEWED_COUNTS, SKEWED_COUNTS], [SKEWED_COUNTS, EMPTY_COUNTS]]
    trace = Trace.from_counts(counts, phases=["decode", "prefill"], recorded=[[True, True], [True, False]])
    comparison = place(trace, model=model, ep=2, policy="eplb").comparison.set_index(["phase", "placement"])
    expected_us = replay(trace, model, ep=2, execute=0).summary["phases"]["decode"]["step_us"]
    assert comparison["step_ms"]["decode", "contiguous"] == pytest.approx(expected_us / 1e3)
    assert comparison["step_ms"]["prefill"].isna().all()
    assert comparison["layer_ms"]["prefill", "contiguous"] == pytest.approx(expected_us / 2e3)


def test_replicas_that_save_no_time_are_kept_and_reported():
    plan = place_on_two_devices(make_trace(*[[8, 8, 8, 8]] * 4), redundant=2)
    assert plan.placement.slot_count == 3
    assert any("replicas save no time" in finding for finding in plan.findings)


def test_at_most_removes_replicas_that_save_no_time():
    plan = place_on_two_devices(make_trace(*[[8, 8, 8, 8]] * 4), redundant=2, at_most=True)
    assert plan.placement.slot_count == 2
    assert plan.settings["redundant"] == 0
    assert get_comparison(plan)["saving"]["search"] == 0


def test_at_most_keeps_replicas_that_save_time():
    plan = place_on_two_devices(make_trace(*[[9000, 8, 8, 8]] * 4), redundant=2, at_most=True)
    assert plan.placement.slot_count == 3
    assert plan.worthwhile is True


def test_separate_reports_phase_that_needs_another_placement():
    phase_counts = {"a": [900, 800, 20, 10], "b": [900, 10, 800, 20], "c": [900, 20, 10, 800]}
    phases = list(phase_counts) * 4
    trace = make_trace(*[phase_counts[phase] for phase in phases], phases=phases)
    plan = place_on_two_devices(trace, separate=True, objective="tokens")
    assert plan.comparison["phase"].unique().tolist() == ["a", "b", "c"]
    assert sum("needs a separate placement" in finding for finding in plan.findings) == 1


def test_separate_reports_test_trace_that_needs_another_placement():
    train_trace = make_trace(*[[900, 800, 20, 10]] * 4)
    test_trace = make_trace(*[[900, 10, 20, 800]] * 4)
    plan = place_on_two_devices(train_trace, test=test_trace, policy="eplb", separate=True)
    assert get_comparison(plan)["slowest_tokens"][["eplb", "fitted to this traffic"]].tolist() == [1700, 910]
    assert (plan.comparison["steps"] == 2).all()
    assert any("needs a separate placement" in finding for finding in plan.findings)


def test_fitted_imbalance_of_separate_placement_uses_its_training_steps():
    plan = place_on_two_devices(
        make_trace(BALANCED_COUNTS), test=make_trace(SKEWED_COUNTS), policy="eplb", separate=True
    )
    assert get_comparison(plan)["fitted_imbalance"]["fitted to this traffic"] == 1
    assert "by +0.0% against contiguous" in plan.findings[0]


def test_resampled_train_and_test_steps_have_independent_noise():
    """Routing is uniform, so EPLB can only fit the noise of the small steps, which must not generalize."""
    counts = sample_counts(np.ones((16, 48, 128)), 16, 8, np.random.default_rng(0))
    plan = place(Trace.from_counts(counts), model="qwen3-30b-a3b", ep=16, policy="eplb", batch=16384)
    comparison = get_comparison(plan)
    assert comparison["fitted_imbalance"]["eplb"] < 1.1
    assert comparison["imbalance"]["eplb"] == pytest.approx(comparison["imbalance"]["contiguous"], rel=0.03)
    assert not plan.worthwhile


@pytest.mark.parametrize("batch", [None, 100])
@pytest.mark.parametrize("test_steps", [slice(None), slice(1, 2)])
def test_subset_of_training_steps_is_not_held_out(test_steps, batch):
    trace = make_trace(BALANCED_COUNTS, SKEWED_COUNTS, [1, 9, 9, 1])
    plan = place_on_two_devices(trace, test=trace.select_steps(test_steps), policy="eplb", batch=batch)
    assert not plan.unseen


@pytest.mark.parametrize(
    "step_counts",
    [
        [BALANCED_COUNTS, SKEWED_COUNTS, EMPTY_COUNTS, EMPTY_COUNTS],
        [EMPTY_COUNTS, EMPTY_COUNTS, BALANCED_COUNTS, SKEWED_COUNTS],
    ],
)
def test_holdout_ignores_empty_steps(step_counts):
    comparison = get_comparison(place_on_two_devices(make_trace(*step_counts), policy="eplb"))
    assert comparison["fitted_imbalance"]["contiguous"] == 1
    assert comparison["imbalance"]["contiguous"] == 1.8


def test_single_non_empty_step_is_not_held_out():
    assert not place_on_two_devices(make_trace(BALANCED_COUNTS, EMPTY_COUNTS), policy="eplb").unseen


def test_current_file_sets_device_count_and_empty_slots_are_not_redundant(tmp_path):
    np.save(tmp_path / "omni.npy", [[[1, 1, 1, 0]], [[0, 0, 0, 1]]])
    trace = make_trace(BALANCED_COUNTS)
    plan = place(trace, model=FOUR_EXPERT_MODEL, policy="eplb", current=tmp_path / "omni.npy")
    assert plan.settings["ep"] == 2
    assert get_comparison(plan)["redundant"]["current"] == 0
    assert get_comparison(plan)["imbalance"]["current"] == 1.9


def test_missing_current_file_raises():
    with pytest.raises(FileNotFoundError, match="--current missing"):
        place_on_two_devices(make_trace(BALANCED_COUNTS), current="missing")


@pytest.mark.parametrize(
    ("content", "expected_fragments"),
    [
        ({"physical_to_logical_map": [[0, 1, 2, 3]], "comment": ""}, ["key 'comment'"]),
        (make_vllm_content({1: [0, 1], 0: [2, 3]}), ["device_id is out of order"]),
        (make_vllm_content({0: [0, 1, 2], 1: [0, 2, 3]}), ["--replica-rule rank"]),
        (make_vllm_content({0: [0, 1], 1: [2, 3]}), []),
    ],
)
def test_current_file_notes_describe_server_behavior(tmp_path, content, expected_fragments):
    path = tmp_path / "map.json"
    path.write_text(json.dumps(content))
    plan = place_on_two_devices(make_trace(BALANCED_COUNTS), policy="eplb", current=path)
    notes = [note for note in plan.notes if note.startswith("map.json")]
    for fragment, note in zip(expected_fragments, notes, strict=True):
        assert fragment in note


def test_vllm_file_defaults_to_rank_rule_in_replay_and_sweep(tmp_path):
    path = tmp_path / "map.json"
    path.write_text(json.dumps(make_vllm_content({0: [0, 1], 1: [0, 2], 2: [0, 3], 3: [1, 2]})))
    trace = make_trace([80, 0, 0, 0])
    # Of four senders, two use the first of expert 0's three replicas.
    assert replay(trace, FOUR_EXPERT_MODEL, placement=path, execute=0).summary["device_imbalance"] == 2
    assert sweep(trace, model=FOUR_EXPERT_MODEL, ep=4, placement=str(path))["device_imbalance"].item() == 2
    even_run = replay(trace, FOUR_EXPERT_MODEL, placement=path, replica_rule="even", execute=0)
    assert even_run.summary["device_imbalance"] == 27 / 20


@pytest.mark.parametrize(("replica_rule", "expected_imbalance"), [(None, 2), ("even", 27 / 20)])
def test_current_file_is_scored_with_its_own_replica_rule(tmp_path, replica_rule, expected_imbalance):
    path = tmp_path / "map.json"
    path.write_text(json.dumps(make_vllm_content({0: [0, 1], 1: [0, 2], 2: [0, 3], 3: [1, 2]})))
    trace = make_trace([80, 0, 0, 0])
    plan = place(trace, model=FOUR_EXPERT_MODEL, policy="eplb", current=path, replica_rule=replica_rule)
    assert get_comparison(plan)["imbalance"]["current"] == expected_imbalance


def test_summed_table_has_no_held_out_steps_and_no_times(place_summed_table):
    result = place_summed_table("--ep", 2, "--json")
    assert result.exit_code == 0
    plan = json.loads(result.stdout)
    assert plan["unseen"] is False
    assert plan["objective"] == "tokens"
    assert plan["worthwhile"] is None
    assert {row["step_ms"] for row in plan["comparison"]} == {None}
    assert "no held-out steps" in result.stderr


def test_summed_table_with_batch_has_times_but_no_held_out_steps(place_summed_table):
    result = place_summed_table("--ep", 2, "--batch", 64)
    assert result.exit_code == 0
    assert "modelled_layer_ms" in result.stdout
    assert "step_ms" not in result.stdout
    assert "no held-out steps" in result.stderr


@pytest.mark.parametrize("policy", ["contiguous", "round-robin", "eplb", "eplb-hierarchical", "search"])
def test_every_policy_writes_valid_vllm_file(place_summed_table, policy):
    options = f"--ep 2 --redundant 4 --policy {policy} --format vllm-ascend --out map.json"
    assert place_summed_table(*options.split()).exit_code == 0
    layers = json.loads(Path("map.json").read_text())["layer_list"]
    layout = np.array([[device["device_expert"] for device in layer["device_list"]] for layer in layers])
    assert layout.shape == (32, 2, 6)
    for layer_layout in layout:
        assert_valid_layout(layer_layout, expert_count=8)
    plan = json.loads(place_summed_table("--ep", 2, "--current", "map.json", "--json").stdout)
    assert [row["redundant"] for row in plan["comparison"] if row["placement"] == "current"] == [4]


def test_command_reproduces_published_eplb_example(cli):
    config = {
        "num_experts": 12,
        "num_experts_per_tok": 2,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    loads = [[90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86]]
    Path("model.json").write_text(json.dumps(config))
    Path("loads.json").write_text(json.dumps({"logical_count": loads}))
    options = "--model model.json --ep 8 --redundant 4 --policy eplb --groups 4 --nodes 2 --out map.json"
    assert cli("place", "loads.json", *options.split()).exit_code == 0
    assert json.loads(Path("map.json").read_text()) == {
        "physical_to_logical_map": [[5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1]]
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--model", "deepseek-v3", "--ep", 32, "--redundant", 20), "use --redundant 0 or 32"),
        (("--objective", "time"), "pass --batch"),
        (("--objective", "speed"), "--objective 'speed'"),
        (("--policy", "best"), "--policy 'best'"),
        (("--format", "csv"), "--format 'csv'"),
        (("--holdout", 1), "--holdout 1"),
        (("--groups", 2), "--policy eplb"),
        (("--out", "table.csv"), "same file as the input"),
    ],
)
def test_invalid_option_exits_with_2(place_summed_table, options, message):
    result = place_summed_table(*options)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert message in result.stderr


@pytest.mark.parametrize("file_name", ["map.pt", "map.NPY"])
def test_output_extension_of_another_format_is_rejected(place_summed_table, file_name):
    result = place_summed_table("--out", file_name)
    assert result.exit_code == 2
    assert not Path(file_name).exists()
    assert "use .json" in result.stderr
