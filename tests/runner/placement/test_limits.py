from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner import place, replay
from moe_runner.chips.chip import load_chip
from moe_runner.placement.policies import Planner
from moe_workloads.models import MODELS
from moe_workloads.traces.trace import Trace

MODEL = replace(
    MODELS["mixtral-8x7b"], name="four", experts=4, top_k=1, layers=1, moe_layers=(0,), attention=()
)
SKEWED_TRACE = Trace.from_counts([[[900, 800, 20, 10]]] * 4)


def make_chip(usable_bytes):
    """A chip that has `usable_bytes` beside its reserve of a tenth."""
    hbm_bytes = usable_bytes * 10 // 9 - 2
    while hbm_bytes - hbm_bytes // 10 < usable_bytes:
        hbm_bytes += 1
    return replace(load_chip("950pr"), hbm_bytes=hbm_bytes)


def place_by_eplb(trace, **options):
    return place(trace, model=MODEL, ep=2, policy="eplb", **options)


def compute_used_bytes(trace, **options):
    placement = place_by_eplb(trace, **options).placement
    memory = replay(trace, MODEL, placement=placement, execute=0).summary["memory"]
    return memory["used_bytes"] - memory["reserve_bytes"] - memory["kv_bytes"]


def test_oversized_weights_exit_with_2_before_fitting(cli, monkeypatch):
    monkeypatch.delattr(Planner, "fit_placement")
    np.save("table.npy", np.random.default_rng(0).integers(100, 900, (58, 256)))
    Path("map.json").write_text("original")
    options = "--model deepseek-v3 --chip a3 --ep 8 --kind counts --out map.json --force"
    result = cli("place", "table.npy", *options.split())
    assert result.exit_code == 2
    assert (
        "(experts 78.6, other weights 16.3," in result.stderr
    )  # 58 layers x 33 experts x 42 MiB, and scales
    assert "and has 64; use more devices" in result.stderr
    assert Path("map.json").read_text() == "original"


def test_memory_limit_equals_that_of_replay(tmp_path):
    used_bytes = compute_used_bytes(SKEWED_TRACE)
    with pytest.raises(InputError, match="the eplb placement does not fit"):
        place_by_eplb(SKEWED_TRACE, chip=make_chip(used_bytes - 1), out=tmp_path / "map.json")
    assert not list(tmp_path.iterdir())
    place_by_eplb(SKEWED_TRACE, chip=make_chip(used_bytes), out=tmp_path / "map.json")
    assert (tmp_path / "map.json").exists()


def test_placement_that_leaves_no_memory_for_the_batch_has_a_warning():
    warning = "Warning: the placement fits, but not with the KV cache"
    tight_chip = make_chip(compute_used_bytes(SKEWED_TRACE))
    assert any(warning in note for note in place_by_eplb(SKEWED_TRACE, chip=tight_chip).notes)
    assert not any(warning in note for note in place_by_eplb(SKEWED_TRACE).notes)


def test_steps_of_test_trace_must_fit():
    chip = make_chip(compute_used_bytes(SKEWED_TRACE))
    with pytest.raises(InputError, match="no placement fits"):
        place_by_eplb(SKEWED_TRACE, chip=chip, test=Trace.from_counts(SKEWED_TRACE.counts * 2))


def test_at_most_removes_replicas_that_do_not_fit():
    chip = make_chip(compute_used_bytes(SKEWED_TRACE))
    with pytest.raises(InputError, match="or lower --redundant"):
        place_by_eplb(SKEWED_TRACE, chip=chip, redundant=2)
    plan = place_by_eplb(SKEWED_TRACE, chip=chip, redundant=2, at_most=True)
    assert plan.placement.slot_count == 2
    assert plan.settings["redundant"] == 0
    assert any("no replicas were placed, as they do not fit" in note for note in plan.notes)


def test_at_most_keeps_slower_replicas_that_capacity_requires():
    trace = Trace.from_counts([[[12, 1, 1, 1]]] * 4)
    options = {"redundant": 4, "at_most": True, "format": "vllm-ascend"}
    assert place_by_eplb(trace, capacity=13, **options).settings["redundant"] == 0
    assert place_by_eplb(trace, capacity=12, **options).settings["redundant"] == 4


def test_capacity_constrains_result_but_not_baselines():
    plan = place_by_eplb(SKEWED_TRACE, capacity=910)
    assert plan.comparison["slowest_tokens"].tolist()[:2] == [1700, 910]
    assert any("'contiguous' does not fit" in note for note in plan.notes)
    with pytest.raises(InputError, match="receives 910 rows, more than --capacity 909"):
        place_by_eplb(SKEWED_TRACE, capacity=909)
