from dataclasses import replace

import pytest

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import (
    COUNTS,
    EXPERT_IDS,
    EXPERT_IDS_BY_RANK,
    LAYER_COUNT,
    LOCAL_COUNTS,
    MODEL,
    STEP_LAYER_PAIRS,
    assert_matches_sample,
)


def test_tokens_per_expert_logs_match_sample(load_files):
    steps_by_iteration = {10: slice(0, 3), 20: slice(3, 5)}
    files = {}
    for rank, counts in enumerate(LOCAL_COUNTS):
        files[f"rank{rank}.jsonl"] = [
            {"iter": iteration, "block": block, "layer": layer_index + 1, "tpe": counts[steps, layer_index]}
            for iteration, steps in steps_by_iteration.items()
            for layer_index in range(LAYER_COUNT)
            for block in ("decoder", "mtp")
        ]
    assert_matches_sample(load_files(files))


def test_routing_traces_match_sample(load_files):
    files = {}
    for rank, ids in enumerate(EXPERT_IDS_BY_RANK):
        files[f"router_trace_rank{rank}.jsonl"] = [
            {
                "step": step // 2,  # two microbatches per iteration
                "block": "decoder",
                "layer": layer_index + 1,
                "rank": rank,
                "top_indices": ids[step, :, layer_index],
            }
            for step, layer_index in STEP_LAYER_PAIRS
        ]
    assert_matches_sample(load_files(files))


@pytest.mark.parametrize("key", ["block", "num_tokens"])
def test_array_in_a_scalar_field_raises(load_files, key):
    record = {"step": 0, "layer": 1, "top_indices": [[0, 1]], key: [1, 2]}
    with pytest.raises(InputError, match=f"{key} has 2 values"):
        load_files({"t.npz": record})


def make_routing_trace(layer_numbers, ids=EXPERT_IDS):
    return [
        {"step": step, "block": "decoder", "layer": number, "top_indices": ids[step, :, index]}
        for step in range(len(ids))
        for index, number in enumerate(layer_numbers)
    ]


@pytest.mark.parametrize("draft_layers", [0, 1])
def test_inference_trace_counts_layers_from_one(load_files, draft_layers):
    model = replace(MODEL, draft_layers=draft_layers)
    assert_matches_sample(load_files({"t.jsonl": make_routing_trace([2, 3, 4])}, model=model))


def test_last_layer_of_a_partial_inference_trace_is_not_a_draft_layer(load_files):
    trace = load_files({"t.jsonl": make_routing_trace([3, 4])}, model=replace(MODEL, draft_layers=1))
    assert trace.layer_ids.tolist() == [2, 3]


def test_partial_trace_that_fits_both_numberings_requires_first_layer(load_files):
    files = {"t.jsonl": make_routing_trace([2, 3])}
    with pytest.raises(InputError, match="--first-layer 0 or --first-layer 1"):
        load_files(files)
    assert load_files(files, first_layer=0).layer_ids.tolist() == [2, 3]
    assert load_files(files, first_layer=1).layer_ids.tolist() == [1, 2]


def test_routing_traces_of_tensor_parallel_ranks_require_duplicate_ranks(load_files):
    files = {f"router_trace_rank{rank}.jsonl": make_routing_trace([1, 2, 3]) for rank in range(2)}
    with pytest.raises(InputError, match=r"identical counts.*--duplicate-ranks 2"):
        load_files(files)
    assert_matches_sample(load_files(files, duplicate_ranks=2))


def test_replicas_are_not_concatenated_as_other_experts(load_files):
    records = [{"iter": 0, "layer": 0, "tpe": COUNTS[:, 0]}]
    files = {"rank0.jsonl": records, "rank1.jsonl": records}
    with pytest.raises(InputError, match="replicas of the same experts"):
        load_files(files, model=None)
    assert load_files(files, model=None, duplicate_ranks=1).experts == 16


def test_layers_of_pipeline_stages_require_first_layer(load_files):
    model = replace(MODEL, moe_layers=(0, 1, 2, 3))
    first_stage = {"router_trace_rank0.jsonl": make_routing_trace([0, 1], EXPERT_IDS_BY_RANK[0])}
    second_stage = {"router_trace_rank1.jsonl": make_routing_trace([0, 1], EXPERT_IDS_BY_RANK[1])}
    for files in (first_stage | second_stage, second_stage):
        with pytest.raises(InputError, match="every pipeline stage numbers its layers from 0"):
            load_files(files, model=model)
    assert load_files(first_stage, model=model).layer_ids.tolist() == [0, 1]
    assert load_files(second_stage, model=model, first_layer=-2).layer_ids.tolist() == [2, 3]
