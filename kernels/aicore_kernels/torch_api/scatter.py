"""`npu_scatter_list` and `npu_scatter_list_` with torch_npu's signatures, on CPU tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aicore_kernels.scatter.host_copy import MIN_BYTES_PER_THREAD, CopyArguments, copy_in_parallel
from aicore_kernels.scatter.tiling import (
    DEFAULT_UB_BYTES,
    DEFAULT_VECTOR_CORES,
    ScatterTiling,
    compute_scatter_tiling,
    read_indices,
)
from aicore_kernels.scatter_slices import ScatterBatch, ScatterSlices, build_scatter_batch
from aicore_kernels.torch_api.tensors import require_cpu_tensor, require_integers
from moe_common.arrays import IntArray
from moe_common.errors import InputError

_INTEGER_DTYPES_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_get_metadata = attrgetter("shape", "dtype", "is_cpu", "requires_grad")


@dataclass(frozen=True)
class ScatterCall:
    """A validated call. Execute it with `copy_updates`, or with `batch`, `core_slices` and `write_slices`."""

    tensors: list[torch.Tensor]
    updates: torch.Tensor
    tiling: ScatterTiling
    starts: IntArray
    lengths: IntArray
    addresses: IntArray
    strides: IntArray
    """[tensors, rank] in elements, or [1, rank] if all are equal."""

    def core_table(self) -> dict[str, IntArray]:
        """Columns with a row per vector core: template key, range of units, bytes written."""
        bounds = self.tiling.compute_unit_bounds()
        cores = np.arange(self.tiling.vector_core_count)
        return {
            "core": cores,
            "key": np.full_like(cores, self.tiling.key),
            "first_unit": bounds[:-1],
            "units": np.diff(bounds),
            "bytes": self.tiling.compute_core_bytes(self.lengths),
        }

    def copy_updates(self) -> None:
        """Write in this process, on up to `torch.get_num_threads()` threads."""
        tiling = self.tiling
        element_bytes = tiling.element_bytes
        end_addresses = self.addresses + _compute_extent(self.tensors[0].shape, self.strides) * element_bytes
        updates = self.updates
        source_address = updates.data_ptr()
        source_strides = np.array(updates.stride())
        source_end = source_address + _compute_extent(updates.shape, source_strides) * element_bytes
        if ((self.addresses < source_end) & (end_addresses > source_address)).any():
            # Updates overlaps the list, and a device reads all of it before writing.
            updates = updates.clone(memory_format=torch.contiguous_format)
            source_address = updates.data_ptr()
            source_strides = np.array(updates.stride())

        written_bytes = int(self.lengths.sum()) * tiling.outer_size * tiling.inner_size * element_bytes
        thread_count = min(torch.get_num_threads(), written_bytes // MIN_BYTES_PER_THREAD)
        if thread_count > 1 and (np.sort(end_addresses)[:-1] > np.sort(self.addresses)[1:]).any():
            thread_count = 1  # the tensors may share memory, so write them in list order
        arguments = CopyArguments(
            target_addresses=self.addresses,
            target_strides=self.strides,
            source_address=source_address,
            source_strides=source_strides,
            shape=np.array(updates.shape[1:]),
            axis=tiling.axis - 1,
            element_bytes=element_bytes,
            starts=self.starts,
            lengths=self.lengths,
        )
        copy_in_parallel(arguments, thread_count)
        torch.autograd.graph.increment_version(self.tensors)

    def batch(self) -> ScatterBatch:
        """The input of `scatter_slices.core_slices`."""
        tiling = self.tiling
        rows = _view_bits(self.updates).reshape(-1, tiling.inner_size)
        return build_scatter_batch([tiling], rows, self.starts, self.lengths, tiling.vector_core_count)

    def write_slices(self, slices: Iterable[ScatterSlices]) -> None:
        """Store the results of `core_slices`, after verifying that they contain each expected row once."""
        tiling = self.tiling
        results = list(slices)
        rows = np.concatenate([result.rows for result in results])
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        self._verify_rows(rows)

        values = np.concatenate([result.values for result in results])[order]
        entries, local_rows = np.divmod(rows, tiling.outer_size * tiling.var_length)
        bounds = np.searchsorted(entries, np.arange(tiling.batch_size + 1)).tolist()
        shape = self.tensors[0].shape
        for tensor, (start, end) in zip(self.tensors, pairwise(bounds), strict=True):
            index = np.unravel_index(local_rows[start:end], shape[: tiling.axis])
            _view_bits(tensor)[index] = values[start:end].reshape(end - start, *shape[tiling.axis :])
        torch.autograd.graph.increment_version(self.tensors)

    def _verify_rows(self, sorted_rows: IntArray) -> None:
        tiling = self.tiling
        entries = sorted_rows // (tiling.outer_size * tiling.var_length)
        valid_entries = entries % tiling.batch_size
        offsets = sorted_rows % tiling.var_length - self.starts[valid_entries]
        is_expected = (entries == valid_entries) & (offsets >= 0) & (offsets < self.lengths[valid_entries])
        expected_count = int(self.lengths.sum()) * tiling.outer_size
        has_duplicates = not np.diff(sorted_rows).all()
        if len(sorted_rows) != expected_count or not is_expected.all() or has_duplicates:
            raise RuntimeError(
                f"the {len(sorted_rows)} rows in slices are not the {expected_count} expected rows; "
                "nothing was written"
            )


def _view_bits(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.detach().view(_INTEGER_DTYPES_BY_SIZE[tensor.itemsize]).numpy()


def _compute_extent(shape: Sequence[int], strides: IntArray) -> Any:
    """Elements of memory from a tensor's first element to its last, inclusive, for each row of `strides`."""
    return strides @ (np.array(shape) - 1) + 1


def _read_tensor_list(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not isinstance(tensors, list | tuple):
        raise InputError(f"the list of tensors is a {type(tensors).__name__}; pass a list or tuple")
    if not tensors:
        raise InputError("the list of tensors is empty; pass at least one tensor")
    return list(tensors)


def _require_cpu_tensors(tensors: list[torch.Tensor]) -> None:
    for index, tensor in enumerate(tensors):
        require_cpu_tensor(tensor, f"tensor {index} of the list")


def _check_each_tensor(tensors: list[torch.Tensor], dtype: torch.dtype) -> None:
    shape = tensors[0].shape
    for index, tensor in enumerate(tensors):
        name = f"tensor {index} of the list"
        require_cpu_tensor(tensor, name)
        if tensor.shape != shape or tensor.dtype != dtype:
            raise InputError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)}; each must have the dtype of updates "
                f"and the shape of the first: {dtype} {tuple(shape)}"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"{name} requires grad, and scatter_list is not differentiable; detach it or use no_grad()"
            )
        if tensor.is_neg() or (tensor.numel() and not tensor.data_ptr()):
            raise InputError(f"{name} has no storage that contains its values; pass a materialized tensor")


def _read_addresses_and_strides(tensors: list[torch.Tensor], dtype: torch.dtype) -> tuple[IntArray, IntArray]:
    """Validate the list. This dominates the time of a small call, so the common case has no Python loop."""
    try:
        addresses = np.fromiter(map(torch.Tensor.data_ptr, tensors), np.int64, len(tensors))
        strides = list(map(torch.Tensor.stride, tensors))
        metadata = list(map(_get_metadata, tensors))
    except (TypeError, RuntimeError):
        _require_cpu_tensors(tensors)
        raise
    shape = tensors[0].shape
    is_uniform = metadata.count((shape, dtype, True, False)) == len(tensors)
    if not is_uniform or not addresses.all() or any(map(torch.Tensor.is_neg, tensors)):
        _check_each_tensor(tensors, dtype)
    distinct_strides = set(strides)
    for stride in distinct_strides:
        is_expanded = any(step == 0 and size > 1 for step, size in zip(stride, shape, strict=True))
        if is_expanded and tensors[0].numel():
            raise InputError(
                f"tensor {strides.index(stride)} of the list is expanded (strides {stride}); clone it"
            )
    return addresses, np.array(strides[:1] if len(distinct_strides) == 1 else strides, np.int64)


def _read_array(tensor: torch.Tensor, parameter: str, dtypes: tuple[torch.dtype, ...]) -> NDArray[Any]:
    require_cpu_tensor(tensor, parameter)
    if tensor.dtype not in dtypes:
        raise InputError(f"{parameter} is {tensor.dtype}; give {' or '.join(map(str, dtypes))}")
    return tensor.numpy()


def check_scatter_list(
    input: Sequence[torch.Tensor],  # noqa: A002
    indices: torch.Tensor,
    updates: torch.Tensor,
    mask: torch.Tensor | None = None,
    reduce: str = "update",
    axis: int = -2,
    *,
    vector_cores: int = DEFAULT_VECTOR_CORES,
    ub_bytes: int = DEFAULT_UB_BYTES,
) -> ScatterCall:
    """Validate an in-place call and partition it over vector cores (default: a 910B's). Writes nothing."""
    tensors = _read_tensor_list(input)
    if reduce != "update":
        raise InputError(f"reduce={reduce!r} is not supported; the operator has only 'update'")
    require_integers(axis=axis)
    require_cpu_tensor(updates, "updates")
    if updates.is_complex() or updates.is_quantized:
        raise InputError(f"updates is {updates.dtype}; give an integer, bool or real floating-point type")
    index_array = _read_array(indices, "indices", (torch.int32, torch.int64))
    mask_array = None if mask is None else _read_array(mask, "mask", (torch.uint8, torch.bool))
    addresses, strides = _read_addresses_and_strides(tensors, updates.dtype)
    if updates.shape[:1] != (len(tensors),):
        raise InputError(
            f"updates is {tuple(updates.shape)}; its first size must be the list's length, {len(tensors)}"
        )
    tiling = compute_scatter_tiling(
        tuple(tensors[0].shape),
        tuple(updates.shape),
        int(axis),
        updates.itemsize,
        index_bytes=index_array.itemsize,
        has_lengths=index_array.ndim == 2,
        has_mask=mask is not None,
        vector_core_count=vector_cores,
        ub_bytes=ub_bytes,
    )
    if not updates.data_ptr():
        raise InputError("updates has no storage that contains its values; pass a materialized tensor")
    starts, lengths = read_indices(tiling, index_array, mask_array)
    return ScatterCall(
        tensors=tensors,
        updates=updates.resolve_neg(),
        tiling=tiling,
        starts=starts,
        lengths=lengths,
        addresses=addresses,
        strides=strides,
    )


def clone_tensors(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that the out-of-place operator writes to."""
    _require_cpu_tensors(_read_tensor_list(tensors))
    return [tensor.detach().clone() for tensor in tensors]


def npu_scatter_list_(
    input: Sequence[torch.Tensor],  # noqa: A002
    indices: torch.Tensor,
    updates: torch.Tensor,
    mask: torch.Tensor | None = None,
    reduce: str = "update",
    axis: int = -2,
) -> None:
    """Write updates[b] into input[b] in place, from position indices[b] of `axis` (counted on updates).

    indices: [B] starts, or [B, 2] (start, length). mask: [B], 0 skips. An invalid call writes nothing.
    """
    check_scatter_list(input, indices, updates, mask, reduce, axis).copy_updates()


def npu_scatter_list(
    input: Sequence[torch.Tensor],  # noqa: A002
    indices: torch.Tensor,
    updates: torch.Tensor,
    mask: torch.Tensor | None = None,
    reduce: str = "update",
    axis: int = -2,
) -> list[torch.Tensor]:
    """`npu_scatter_list_` on clones of the tensors, which it returns."""
    clones = clone_tensors(input)
    npu_scatter_list_(clones, indices, updates, mask, reduce, axis)
    return clones
