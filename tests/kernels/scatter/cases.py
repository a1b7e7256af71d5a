"""Random scatter_list arguments, and a reference implementation that uses slicing."""

import math

import numpy as np
import torch

DTYPES = [
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.float8_e4m3fn,
]


def view_bits(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()


def generate_tensor(rng, shape, dtype, is_strided=False):
    """Random bits, NaNs included. With `is_strided`, a permuted view with gaps."""
    order = rng.permutation(len(shape)) if is_strided else np.arange(len(shape))
    steps = rng.integers(1, 3 if is_strided else 2, len(shape))
    base_shape = [shape[axis] * step for axis, step in zip(order, steps, strict=True)]
    element_count = math.prod(base_shape)
    memory = rng.integers(0, 256, element_count * dtype.itemsize + 8, np.uint8)
    base = torch.from_numpy(memory).view(dtype)[:element_count].view(base_shape)
    return base[tuple(slice(None, None, step) for step in steps)].permute(np.argsort(order).tolist())


def generate_arguments(rng):
    """Valid keyword arguments of `npu_scatter_list`."""
    rank = int(rng.choice([2, 3, 4, 4, 5, 8]))
    batch_size = int(rng.choice([1, 2, 5, 25]))
    axis = int(rng.integers(1, rank))
    dtype = DTYPES[rng.integers(len(DTYPES))]
    shape = rng.integers(1, 3 if rank == 8 else 6, rank - 1).tolist()
    shape[-1] = int(rng.choice([1, 3, 16, 37]))
    var_length = shape[axis - 1]
    update_length = int(rng.integers(1, var_length + 1))
    updates_shape = (batch_size, *shape[: axis - 1], update_length, *shape[axis:])
    has_lengths = rng.random() < 0.5
    lengths = (
        rng.integers(0, update_length + 1, batch_size) if has_lengths else np.full(batch_size, update_length)
    )
    starts = rng.integers(0, var_length - lengths + 1)
    indices = torch.from_numpy(np.array([starts, lengths]).T if has_lengths else starts)
    is_strided = rng.random() < 0.5
    return {
        "input": [generate_tensor(rng, shape, dtype, is_strided) for _ in range(batch_size)],
        "indices": indices.int() if rng.random() < 0.5 else indices,
        "updates": generate_tensor(rng, updates_shape, dtype, is_strided=rng.random() < 0.3),
        "mask": torch.from_numpy(rng.integers(0, 2, batch_size, np.uint8)) if rng.random() < 0.5 else None,
        "axis": axis - rank if rng.integers(2) else axis,
    }


def read_storages(tensors):
    """The bytes of each tensor's storage, gaps included."""
    views = [torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in tensors]
    return [view.numpy().tobytes() for view in views]


def clone_with_storage(tensor):
    storage = tensor.untyped_storage().clone()
    clone = torch.empty(0, dtype=tensor.dtype)
    return clone.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def scatter_by_slicing(input, indices, updates, mask=None, axis=-2):  # noqa: A002
    results = [clone_with_storage(tensor) for tensor in input]
    tensor_axis = axis % updates.ndim - 1
    for entry, (result, index) in enumerate(zip(results, indices.tolist(), strict=True)):
        start, length = index if indices.ndim == 2 else (index, updates.shape[axis])
        if mask is None or mask[entry]:
            target = np.moveaxis(view_bits(result), tensor_axis, 0)
            source = np.moveaxis(view_bits(updates[entry]), tensor_axis, 0)
            target[start : start + length] = source[:length]
    return results


def assert_equal_tensors(actual_tensors, expected_tensors):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.dtype == expected.dtype
        assert np.array_equal(view_bits(actual), view_bits(expected))
