"""What settles the axes of arrays, and what `--axes` is required for."""

from dataclasses import replace

import numpy as np
import pytest

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import (
    COUNTS,
    EXPERT_IDS,
    EXPERT_IDS_BY_RANK,
    LAYER_COUNT,
    LOCAL_COUNTS,
    MODEL,
    RANKS,
    TOKEN_ROUTES,
    assert_matches_sample,
    count_assignments,
)

VARYING_COUNTS = COUNTS + np.arange(len(COUNTS))[:, None, None] * 2  # the batch grows with each step
LAYER_INDICES = range(LAYER_COUNT)
SPLIT_FILES = {
    "layer ranges": ({"layers_1-2.npy": COUNTS[:, :2], "layers_3-3.npy": COUNTS[:, 2:]}, {}),
    "scalar layer key": (
        {f"{'cab'[i]}.npz": {"counts": COUNTS[:, i], "layer": i + 1} for i in LAYER_INDICES},
        {},
    ),
    "module names": ({"t.npz": {f"model.layers.{i + 1}.mlp": COUNTS[:, i] for i in LAYER_INDICES}}, {}),
    "layer axis of size 1": ({f"layer{i + 1}.npy": COUNTS[None, :, i] for i in LAYER_INDICES}, {}),
    "chunks of steps": ({"step_0.npy": COUNTS[:3], "step_3.npy": COUNTS[3:]}, {}),
    "chunks of layers' steps": (
        {
            f"layer{i + 1}_part{start}.npy": COUNTS[start : start + 3, i]
            for i in LAYER_INDICES
            for start in (0, 3)
        },
        {},
    ),
    "chunks of ranks' steps": (
        {
            f"rank{rank}_part{start}.npy": count_assignments(EXPERT_IDS_BY_RANK[rank])[start : start + 3]
            for rank in RANKS
            for start in (0, 3)
        },
        {},
    ),
    "local experts": ({f"rank{rank}.npy": LOCAL_COUNTS[rank] for rank in RANKS}, {}),
    "group lists by layer": (
        {f"layer_{i + 1}.npy": COUNTS[:, i].cumsum(axis=1) for i in LAYER_INDICES},
        {"group_list_type": 0},
    ),
    "numbered layers": (
        {f"{i + 1}.npy": COUNTS[:, i] for i in LAYER_INDICES},
        {"axes": "layers,steps,experts"},
    ),
    "numbered steps": (
        {f"{i}.npy": counts for i, counts in enumerate(COUNTS)},
        {"axes": "Step, Layer, Expert"},
    ),
    "4-D ids": ({"t.npy": EXPERT_IDS}, {"axes": "steps,tokens,layers,top-k"}),
    "4-D counts": (
        {"t.npy": np.stack([count_assignments(ids) for ids in EXPERT_IDS_BY_RANK], axis=1)},
        {"axes": "steps,ranks,layers,experts"},
    ),
}


@pytest.mark.parametrize("variant", SPLIT_FILES)
def test_split_arrays_match_sample(load_files, variant):
    files, options = SPLIT_FILES[variant]
    assert_matches_sample(load_files(files, **options))


def test_equal_totals_identify_the_layer_axis(load_files):
    trace = load_files({"t.npy": VARYING_COUNTS.swapaxes(0, 1)}, model=None)
    np.testing.assert_array_equal(trace.counts, VARYING_COUNTS)


def test_equal_totals_identify_local_experts(load_files):
    trace = load_files({f"rank{rank}.npy": LOCAL_COUNTS[rank] for rank in RANKS}, model=None)
    np.testing.assert_array_equal(trace.counts, COUNTS)


def test_draft_layer_with_other_totals_keeps_the_documented_order(load_files):
    counts = np.concatenate([COUNTS, 2 * COUNTS[:, :1]], axis=1)
    np.testing.assert_array_equal(load_files({"t.npy": counts}, model=None).counts, counts)


def test_single_file_takes_its_layer_from_its_name(load_files):
    trace = load_files({"layer_2.npy": COUNTS[:, 1]})
    assert trace.layer_ids.tolist() == [2]
    np.testing.assert_array_equal(trace.counts, COUNTS[:, 1:2])


def test_layer_count_in_a_name_is_not_a_layer(load_files):
    assert_matches_sample(load_files({"num_layers_3.npy": COUNTS}))


@pytest.mark.parametrize(
    ("files", "model", "message"),
    [
        ({"t.npy": COUNTS[:2].swapaxes(0, 1)}, MODEL, "--axes layers,steps,experts or --axes steps,layers"),
        ({"t.npy": VARYING_COUNTS[:, 0]}, None, "rows differ in total.*--axes steps,experts"),
        ({"t.npy": np.tile(COUNTS[0, 0], (9, 1))}, replace(MODEL, layers=24), "same popular experts"),
        ({"t.npy": COUNTS[:, 0]}, MODEL, "5 layers are more than tiny has.*--axes steps,experts"),
        ({f"{i}.npy": COUNTS[:2, i] for i in LAYER_INDICES}, MODEL, "--axes layers,steps,experts"),
        ({f"{i}.npy": TOKEN_ROUTES[:, i] for i in LAYER_INDICES}, MODEL, "--axes layers,tokens,top_k"),
        ({"a.npy": COUNTS[:, :2], "b.npy": COUNTS[:, :2]}, replace(MODEL, draft_layers=0), "may be layers"),
        (
            {f"layer_{i + 1}.npy": EXPERT_IDS[:, :, i] for i in LAYER_INDICES},
            MODEL,
            "no axis order fits.*--axes",
        ),
        ({f"expert_{i}.npy": COUNTS[..., i] for i in range(8)}, None, "expert number"),
        ({"layer_1.npy": COUNTS[:, 0], "total.npy": COUNTS[:, 1]}, MODEL, r"total\.npy does not"),
        ({"layer_1.npy": COUNTS[:, 0], "layer_2.npy": COUNTS[:4, 1]}, MODEL, "differ in length"),
    ],
)
def test_ambiguous_arrays_raise(load_files, files, model, message):
    with pytest.raises(InputError, match=message):
        load_files(files, model, allow_summed=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": "steps,levels,experts"}, "'levels' is unknown"),
        ({"axes": "steps,steps,experts"}, "each axis once"),
        ({"axes": ""}, "each axis once"),
        ({"axes": "layers,experts"}, r"names 2 axes, but the shape is \[5, 3, 8\]"),
        ({"axes": "steps,layers,experts", "kind": "ids"}, "describes counts, but --kind is ids"),
    ],
)
def test_invalid_axes_option_raises(load_files, options, message):
    with pytest.raises(InputError, match=message):
        load_files({"t.npy": COUNTS}, **options)
