from dataclasses import replace

import numpy as np
import pytest

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import (
    COUNTS,
    LOCAL_COUNTS,
    MODEL,
    STEP_LAYER_PAIRS,
    TOKEN_ROUTES,
    TOKENS_PER_STEP,
    assert_matches_sample,
)

SHARED_MODEL = replace(MODEL, shared_width=MODEL.expert_width)


def make_fused_routes(replica_count):
    shared_ids = 8 + np.random.default_rng(0).integers(replica_count, size=(*TOKEN_ROUTES.shape[:2], 1))
    return np.concatenate([TOKEN_ROUTES, shared_ids], axis=2)


def make_fused_counts(replica_count):
    routes = make_fused_routes(replica_count).reshape(5, TOKENS_PER_STEP, 3, 3, 1)
    return (routes == np.arange(8 + replica_count)).sum(axis=(1, 3))


def make_long_table(counts):
    rows = [
        f"{step},{layer + 1},{expert},{count}\n" for (step, layer, expert), count in np.ndenumerate(counts)
    ]
    return "step,layer,expert,tokens\n" + "".join(rows)


@pytest.mark.parametrize("replica_count", [1, 2])
def test_fused_ids_are_dropped_from_routes(load_files, replica_count):
    routes = make_fused_routes(replica_count)
    for files in ({"t.npy": routes}, {"t.json": {"topk_ids": routes}}):
        assert_matches_sample(load_files(files, model=SHARED_MODEL, batch=TOKENS_PER_STEP))


@pytest.mark.parametrize("replica_count", [1, 2])
def test_fused_ids_are_dropped_from_counts(load_files, replica_count):
    counts = make_fused_counts(replica_count)
    for files in (
        {"t.npy": counts},
        {"t.json": {"logical_count": counts}},
        {"t.csv": make_long_table(counts)},
    ):
        assert_matches_sample(load_files(files, model=SHARED_MODEL))


def test_each_of_two_shared_experts_may_have_a_column(load_files):
    routes = np.insert(TOKEN_ROUTES, [2, 2], [8, 9], axis=2)
    model = replace(MODEL, shared_width=2 * MODEL.expert_width)
    assert_matches_sample(load_files({"t.npy": routes}, model=model, batch=TOKENS_PER_STEP))


def test_fused_slot_of_each_rank_is_dropped_from_group_lists(load_files):
    files = {
        f"rank{rank}.jsonl": [
            {"step": step, "layer": index + 1, "group_list": [*counts[step, index], TOKENS_PER_STEP // 2]}
            for step, index in STEP_LAYER_PAIRS
        ]
        for rank, counts in enumerate(LOCAL_COUNTS)
    }
    assert_matches_sample(load_files(files, model=SHARED_MODEL, group_list_type=1))


def test_extra_id_with_another_load_is_out_of_range(load_files):
    with pytest.raises(InputError, match=r"line \d+: expert 8 is out of range"):
        load_files({"t.csv": make_long_table(np.insert(COUNTS, 8, 5, axis=2))}, model=SHARED_MODEL)


def test_extra_id_is_out_of_range_without_a_shared_expert(load_files):
    with pytest.raises(InputError, match="out of range"):
        load_files({"t.json": {"topk_ids": make_fused_routes(1)}})


@pytest.mark.parametrize("replica_count", [1, 2])
def test_fused_ids_without_a_model_raise(load_files, replica_count):
    routes = make_fused_routes(replica_count)
    for content in ({"topk_ids": routes}, {"counts": make_fused_counts(replica_count)}):
        with pytest.raises(InputError, match="fused in after 8 routed experts; pass --model"):
            load_files({"t.json": content}, model=None, allow_summed=True)


@pytest.mark.parametrize(
    "content",
    [
        {"topk_ids": [[0, 4], [1, 4]]},
        {"topk_ids": [[0, 8]] * 20},
        {"counts": [[10, 20, 30, 40, 100]]},
        {"counts": [[16] * 40, [32] * 40]},
    ],
)
def test_small_or_uniform_trace_without_a_model_loads(load_files, content):
    assert load_files({"t.json": content}, model=None, allow_summed=True).experts in (5, 9, 40)
