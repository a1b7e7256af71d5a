import json
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from aicore_kernels.torch_api import npu_scatter_list, npu_scatter_list_
from moe_common.errors import InputError
from tests.kernels.scatter.cases import (
    assert_equal_tensors,
    generate_arguments,
    generate_tensor,
    read_storages,
    scatter_by_slicing,
    view_bits,
)


def get_vendor_dtype(spec):
    name = spec["dtype"]
    return getattr(torch, {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name))


def test_vendor_cases_match_slicing_or_raise(data_directory):
    """The cases contain no tensors, and most declare masks of any dtype from -5 to 5, which are invalid.

    Each case therefore runs with a mask of 0 and 1, and then must raise with a mask as declared.
    """
    rng = np.random.default_rng(0)
    result_counts = Counter()
    for case in json.loads((data_directory / "operator-cases" / "atk_aclnnScatterList.json").read_text()):
        tensor_specs, indices_spec, updates_spec, mask_spec, reduce_spec, axis_spec = case["inputs"]
        dtype = get_vendor_dtype(updates_spec)
        arguments = {
            "input": [generate_tensor(rng, spec["shape"], dtype) for spec in tensor_specs],
            "indices": torch.zeros(indices_spec["shape"], dtype=get_vendor_dtype(indices_spec)),
            "updates": generate_tensor(rng, updates_spec["shape"], dtype),
            "mask": torch.from_numpy(rng.permutation(np.uint8([0, 1, 1]))),
            "axis": axis_spec["range_values"],
        }
        if 0 in updates_spec["shape"]:
            with pytest.raises(InputError, match="neither may be empty"):
                npu_scatter_list(**arguments)
            result_counts["empty updates"] += 1
        elif not indices_spec["shape"]:
            with pytest.raises(InputError, match="indices is"):
                npu_scatter_list(**arguments)
            result_counts["scalar indices"] += 1
        else:
            if len(indices_spec["shape"]) == 2:  # the declared lengths of zero would copy nothing
                lengths = rng.integers(1, updates_spec["shape"][-2] + 1, 3)
                arguments["indices"][:, 1] = torch.from_numpy(lengths)
            actual = npu_scatter_list(**arguments, reduce=reduce_spec["range_values"])
            assert_equal_tensors(actual, scatter_by_slicing(**arguments))
            declared_mask = torch.full(mask_spec["shape"], 5, dtype=get_vendor_dtype(mask_spec))
            with pytest.raises(InputError, match="mask"):
                npu_scatter_list_(**arguments | {"mask": declared_mask})
            result_counts["match"] += 1
    assert result_counts == {"match": 159, "empty updates": 44, "scalar indices": 5}


# Each fault takes valid arguments and a random generator, and returns the arguments to override.


def override_start(arguments, rng, start):
    indices = arguments["indices"].long()
    indices.view(len(indices), -1)[rng.integers(len(indices)), 0] = start
    return {"indices": indices, "mask": None}


def override_length(arguments, rng, length):
    indices = arguments["indices"].long()
    if indices.ndim == 1:
        indices = torch.stack([indices, torch.ones_like(indices)], 1)
    indices[rng.integers(len(indices)), 1] = length
    return {"indices": indices, "mask": None}


def exceed_update_length(arguments, rng):
    return override_length(arguments, rng, arguments["updates"].shape[arguments["axis"]] + 1)


def exceed_tensor_length(arguments, rng):
    tensors, updates = arguments["input"], arguments["updates"]
    axis = arguments["axis"] % updates.ndim
    starts = torch.zeros(len(tensors), dtype=torch.int64)
    starts[-1] = tensors[0].shape[axis - 1] - updates.shape[axis] + 1
    return {"indices": starts, "mask": None}


def widen_updates(arguments, rng):
    updates = arguments["updates"]
    return {"updates": generate_tensor(rng, (*updates.shape[:-1], 38), updates.dtype)}


def select_first_axis(arguments, rng):
    return {"axis": int(rng.choice([0, -arguments["updates"].ndim]))}


def build_fault(parameter, transform, source=None):
    """A fault that sets `parameter` to `transform` of the argument `source` (default: `parameter`)."""
    return lambda arguments, rng: {parameter: transform(arguments[source or parameter])}


def build_last_tensor_fault(transform):
    return build_fault("input", lambda tensors: [*tensors[:-1], transform(tensors[-1])])


def build_mask(size, value):
    return torch.full((size,), value, dtype=torch.uint8)


FAULTS = {
    "negative start": partial(override_start, start=-1),
    "overflowing start": partial(override_start, start=2**63 - 1),
    "negative length": partial(override_length, length=-(2**63)),
    "length exceeds updates": exceed_update_length,
    "range exceeds tensor": exceed_tensor_length,
    "too few indices": build_fault("indices", lambda indices: indices[1:]),
    "float indices": build_fault("indices", torch.Tensor.float),
    "indices as list": build_fault("indices", torch.Tensor.tolist),
    "mask value 2": build_fault("mask", lambda tensors: build_mask(len(tensors), 2), source="input"),
    "mask too long": build_fault("mask", lambda tensors: build_mask(len(tensors) + 1, 1), source="input"),
    "first axis": select_first_axis,
    "axis too large": build_fault("axis", torch.Tensor.dim, source="updates"),
    "unsupported reduce": lambda arguments, rng: {"reduce": "add"},
    "empty list": lambda arguments, rng: {"input": []},
    "extra tensor": build_fault("input", lambda tensors: [*tensors, tensors[0]]),
    "updates too wide": widen_updates,
    "updates rank mismatch": build_fault("updates", lambda updates: updates[..., None]),
    "updates on meta device": build_fault("updates", lambda updates: updates.to("meta")),
    "tensor shape mismatch": build_last_tensor_fault(lambda tensor: tensor[:0]),
    "tensor dtype mismatch": build_last_tensor_fault(lambda tensor: torch.zeros(tensor.shape).bool()),
    "tensor on meta device": build_last_tensor_fault(lambda tensor: tensor.to("meta")),
    "sparse tensor": build_last_tensor_fault(lambda tensor: torch.zeros(tensor.shape).to_sparse()),
    "array in list": build_last_tensor_fault(view_bits),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_invalid_call_leaves_tensors_unchanged(fault):
    rng = np.random.default_rng(list(FAULTS).index(fault))
    for _ in range(15):
        arguments = generate_arguments(rng)
        original_storages = read_storages(arguments["input"])
        overrides = FAULTS[fault](arguments, rng)
        with pytest.raises(InputError):
            npu_scatter_list_(**arguments | overrides)
        assert read_storages(arguments["input"]) == original_storages


def test_indices_of_masked_entries_are_not_validated():
    tensors = [torch.zeros(3), torch.zeros(3)]
    npu_scatter_list_(tensors, torch.tensor([-1, 2]), torch.ones(2, 1), torch.tensor([False, True]), axis=1)
    assert [tensor.tolist() for tensor in tensors] == [[0, 0, 0], [0, 0, 1]]


def test_updates_may_alias_the_list():
    cache = torch.arange(8.0).view(2, 4)
    npu_scatter_list_([cache[1], cache[0]], torch.tensor([1, 0]), cache[:, :3], axis=1)
    assert cache.tolist() == [[4, 5, 6, 3], [4, 0, 1, 2]]


def write_first_row(tensor):
    npu_scatter_list_([tensor], torch.tensor([0]), torch.ones(1, 1, 2))


def test_expanded_tensor_raises():
    with pytest.raises(InputError, match="expanded"):
        write_first_row(torch.zeros(2).expand(3, 2))


def test_tensor_that_requires_grad_raises():
    with pytest.raises(InputError, match="requires grad"):
        write_first_row(torch.zeros(3, 2, requires_grad=True))


def test_inference_tensor_is_written():
    with torch.inference_mode():
        cache = torch.zeros(3, 2)
        write_first_row(cache)
    assert cache.sum() == 2


def test_write_invalidates_tensor_saved_for_backward():
    saved_tensor = torch.zeros(3, 2)
    loss = (saved_tensor * torch.ones(3, 2, requires_grad=True)).sum()
    write_first_row(saved_tensor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
