import numpy as np
import pytest
import torch

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import (
    COUNTS,
    EXPERT_IDS,
    LAYER_COUNT,
    MODEL,
    TOKEN_ROUTES,
    TOKEN_STEPS,
    TOP_K,
    assert_matches_sample,
    assert_stream_matches_sample,
    insert_dense_layer,
)

ROUTES_WITH_DENSE_LAYER = insert_dense_layer(TOKEN_ROUTES).astype(np.uint8)
FILES_WITH_STEPS = {
    "npy counts": {"t.npy": COUNTS},
    "npy counts with a dense layer and unused steps": {"t.npy": np.pad(COUNTS, ((0, 3), (1, 0), (0, 0)))},
    "npy float counts, layers first": {"t.npy": COUNTS.swapaxes(0, 1).astype(np.float16)},
    "npz ids": {
        "t.npz": {"topk_ids": TOKEN_ROUTES.astype(np.uint8), "step": TOKEN_STEPS, "input_ids": TOKEN_STEPS}
    },
    "npz row per token and layer": {
        "t.npz": {
            "topk_ids": EXPERT_IDS.reshape(-1, TOP_K),
            "step": TOKEN_STEPS.repeat(LAYER_COUNT),
            "layer": np.tile(MODEL.moe_layers, len(TOKEN_ROUTES)),
        }
    },
    "safetensors": {"t.safetensors": {"topk_ids": TOKEN_ROUTES, "step": TOKEN_STEPS}},
    "pt": {"t.pt": torch.tensor(COUNTS, dtype=torch.bfloat16)},
    "pt list": {"t.pt": [torch.tensor(step_counts) for step_counts in COUNTS]},
    "json": {"t.json": {"counts": COUNTS}},
    "json by layer": {"t.json": {f"layer_{index + 1}": COUNTS[:, index] for index in (2, 0, 1)}},
}
FILES_WITHOUT_STEPS = {
    "npy": {"t.npy": TOKEN_ROUTES},
    "padded": {"t.npy": np.insert(TOKEN_ROUTES, [0, 9, 9], -1, axis=0)},
    "json by layer": {"t.json": {str(index + 1): TOKEN_ROUTES[:, index] for index in range(LAYER_COUNT)}},
    "tensor per layer": {"t.pt": tuple(torch.tensor(TOKEN_ROUTES[:, index]) for index in range(LAYER_COUNT))},
    "file per request": {"a.npy": ROUTES_WITH_DENSE_LAYER[:11], "b.npy": ROUTES_WITH_DENSE_LAYER[11:]},
    "array per request": {
        "t.npz": {"request_0": ROUTES_WITH_DENSE_LAYER[:11], "request_1": ROUTES_WITH_DENSE_LAYER[11:]}
    },
}
# [devices, layers, experts]: expert e is on device e % 4.
PLACEMENT_MASK = np.tile(np.eye(4, dtype=np.int32)[:, None], (1, LAYER_COUNT, 2))


@pytest.mark.parametrize("variant", FILES_WITH_STEPS)
def test_array_with_steps_matches_sample(load_files, variant):
    assert_matches_sample(load_files(FILES_WITH_STEPS[variant]))


@pytest.mark.parametrize("variant", FILES_WITHOUT_STEPS)
def test_array_without_steps_is_split_by_batch(load_files, variant):
    assert_stream_matches_sample(load_files, FILES_WITHOUT_STEPS[variant])


@pytest.mark.parametrize("key", ["logical_count", "counts"])
def test_only_an_oversized_single_step_is_treated_as_a_sum(load_files, key):
    with pytest.raises(InputError, match=r"many steps \(1,200,000 tokens.*--batch"):
        load_files({"t.json": {key: COUNTS.sum(axis=0, keepdims=True) * 40_000}})
    assert load_files({"t.json": {key: COUNTS[:1]}}).steps == 1


@pytest.mark.parametrize(
    ("files", "model", "message"),
    [
        ({"t.npy": TOKEN_ROUTES}, None, "--kind ids or --kind counts"),
        ({"t.npy": COUNTS.cumsum(axis=2)}, MODEL, "cumulative counts; pass --group-list-type"),
        ({"t.npy": PLACEMENT_MASK}, MODEL, "is an expert placement"),
        ({"t.json": {"physical_to_logical_map": [[1, 0]]}}, MODEL, "is an expert placement"),
        ({"t.npy": COUNTS[..., :7]}, MODEL, r"neither the top-k \(2\) nor the expert count \(8\)"),
        ({"t.npz": {"a": COUNTS, "b": COUNTS}}, MODEL, "cannot determine which array"),
        ({"t.npy": COUNTS + 0.5}, MODEL, r"at \[0, 0, 0\] is a fraction"),
        ({"t.npy": COUNTS * np.nan}, MODEL, "is not a number"),
        ({"t.json": {"counts": [[1, -1]]}}, None, r"count -1 at \[0, 1\] is negative"),
        ({"t.json": {"counts": [[1, 2], [3]]}}, None, "differ in length"),
        ({"t.json": {"topk_ids": [[1, 10**9]]}}, None, "expert id 1000000000 .* out of range"),
        ({"t.json": {"topk_ids": [[1, 8]]}}, MODEL, "expert id 8 .* from -1 to 7"),
        ({"t.json": {"topk_ids": [[1, 1]]}}, MODEL, "one expert twice"),
        ({"t.json": {"counts": COUNTS, "group_list_type": [1, 2]}}, MODEL, "group_list_type has 2 values"),
        ({"t.json": {"counts": COUNTS, "phase": ["a", ["b", "c"]]}}, MODEL, "phase is a list"),
        ({"t.json": {"topk_ids": [[0, 1]], "layer": [1, [2]]}}, MODEL, "layer_ids is a ragged list"),
        ({"t.json": {"1": [[]], "2": [[], []]}}, None, "each layer needs ids"),
    ],
)
def test_invalid_array_raises(load_files, files, model, message):
    with pytest.raises(InputError, match=message):
        load_files(files, model)
