"""scatter_list's copy on the host: one compiled loop over a table of addresses.

It validates nothing: `compute_scatter_tiling` checks the shapes, and `read_indices` the starts and lengths.
A run is a range of bytes that is contiguous in both the source and the target.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from aicore_kernels.threads import run_parallel
from moe_common.arrays import IntArray

MIN_BYTES_PER_THREAD = 2**21
"""Waking a thread for fewer bytes costs more than it saves."""
PARTS_PER_THREAD = 4

# Short runs are copied inline with explicit prefetches: their targets are too far apart for the hardware
# prefetcher, and a call to memcpy is slow.
_CACHE_LINE_BYTES = 64
_MAX_INLINE_RUN_BYTES = 2048
_PREFETCH_DISTANCE_RUNS = 4
_MIN_ENTRIES_PER_PART = 8
_MIN_SLICES_PER_PART = 4


class CopyArguments(NamedTuple):
    """The leading arguments of `copy_entries`. Strides are in elements."""

    target_addresses: IntArray
    """[B]: one for each tensor of the list."""
    target_strides: IntArray
    """[B or 1, rank]"""
    source_address: int
    source_strides: IntArray
    """[1 + rank]"""
    shape: IntArray
    """[rank]: `updates.shape[1:]`, which `axis` indexes."""
    axis: int
    element_bytes: int
    starts: IntArray
    lengths: IntArray


@intrinsic
def _copy_bytes(typing_context: Any, target: Any, source: Any, byte_count: Any) -> Any:
    def emit_memcpy(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *addresses, size = arguments
        pointers = [builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in addresses]
        cgutils.raw_memcpy(builder, *pointers, size, 1)

    return types.void(types.int64, types.int64, types.int64), emit_memcpy


@intrinsic
def _prefetch_for_write(typing_context: Any, address: Any) -> Any:
    def emit_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer_type = ir.IntType(8).as_pointer()
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
        prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        flags = [int32(1), int32(3), int32(1)]  # for writing, maximum locality, data cache
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer_type), *flags])

    return types.void(types.int64), emit_prefetch


@njit(inline="always")
def _copy_runs_with_memcpy(
    target: int, target_byte_stride: int, source: int, source_byte_stride: int, run_count: int, run_bytes: int
) -> None:
    for i in range(run_count):
        _copy_bytes(target + i * target_byte_stride, source + i * source_byte_stride, run_bytes)


@njit(inline="always")
def _copy_runs(
    target: int, target_byte_stride: int, source: int, source_byte_stride: int, run_count: int, run_bytes: int
) -> None:
    """Copy `run_count` equally spaced runs. `target` and `source` are addresses."""
    if run_bytes == 1:  # with a constant size, memcpy compiles to a single move
        _copy_runs_with_memcpy(target, target_byte_stride, source, source_byte_stride, run_count, 1)
    elif run_bytes == 2:
        _copy_runs_with_memcpy(target, target_byte_stride, source, source_byte_stride, run_count, 2)
    elif run_bytes == 4:
        _copy_runs_with_memcpy(target, target_byte_stride, source, source_byte_stride, run_count, 4)
    elif _CACHE_LINE_BYTES <= run_bytes <= _MAX_INLINE_RUN_BYTES:
        for i in range(run_count):
            run_target = target + i * target_byte_stride
            run_source = source + i * source_byte_stride
            prefetch_target = target + min(i + _PREFETCH_DISTANCE_RUNS, run_count - 1) * target_byte_stride
            for line_offset in range(0, run_bytes, _CACHE_LINE_BYTES):
                _prefetch_for_write(prefetch_target + line_offset)
                offset = min(line_offset, run_bytes - _CACHE_LINE_BYTES)  # the last two moves may overlap
                _copy_bytes(run_target + offset, run_source + offset, _CACHE_LINE_BYTES)
    else:
        _copy_runs_with_memcpy(target, target_byte_stride, source, source_byte_stride, run_count, run_bytes)


@njit(cache=True, nogil=True)
def copy_entries(
    target_addresses: IntArray,
    target_strides: IntArray,
    source_address: int,
    source_strides: IntArray,
    shape: IntArray,
    axis: int,
    element_bytes: int,
    starts: IntArray,
    lengths: IntArray,
    part_index: int,
    part_count: int,
) -> None:
    """Copy one of `part_count` disjoint parts of updates. `CopyArguments` describes the other arguments."""
    rank = len(shape)
    entry_count = len(target_addresses)
    sizes = shape.copy()
    outer_index = np.zeros(rank, np.int64)
    source_byte_strides = source_strides[1:] * element_bytes
    target_byte_strides = np.empty(rank, np.int64)
    is_partitioned_by_entry = entry_count >= _MIN_ENTRIES_PER_PART * part_count
    for entry in range(entry_count):
        if lengths[entry] == 0 or (is_partitioned_by_entry and entry % part_count != part_index):
            continue
        for dim in range(rank):
            sizes[dim] = shape[dim]
            target_byte_strides[dim] = target_strides[entry % len(target_strides), dim] * element_bytes
        sizes[axis] = lengths[entry]
        target = target_addresses[entry] + starts[entry] * target_byte_strides[axis]
        source = source_address + entry * source_strides[0] * element_bytes
        if not is_partitioned_by_entry:  # partition the outermost axis that is long enough
            dim = 0
            while dim < rank - 1 and sizes[dim] < _MIN_SLICES_PER_PART * part_count:
                dim += 1
            part_start = sizes[dim] * part_index // part_count
            sizes[dim] = sizes[dim] * (part_index + 1) // part_count - part_start
            target += part_start * target_byte_strides[dim]
            source += part_start * source_byte_strides[dim]
            if sizes[dim] == 0:
                continue

        # Trailing axes that are contiguous in both tensors form one run. Runs repeat along `run_dim`.
        run_dim = rank - 1
        run_bytes = element_bytes
        while run_dim >= 0 and (
            sizes[run_dim] == 1 or target_byte_strides[run_dim] == source_byte_strides[run_dim] == run_bytes
        ):
            run_bytes *= sizes[run_dim]
            run_dim -= 1
        target_byte_stride = source_byte_stride = 0
        run_count = 1
        if run_dim >= 0:
            target_byte_stride, source_byte_stride = (
                target_byte_strides[run_dim],
                source_byte_strides[run_dim],
            )
            run_count = sizes[run_dim]

        dim = 0
        while dim >= 0:
            _copy_runs(target, target_byte_stride, source, source_byte_stride, run_count, run_bytes)
            dim = run_dim - 1
            while dim >= 0:  # increment `outer_index` with carry; it wraps to zero after the last runs
                outer_index[dim] += 1
                target += target_byte_strides[dim]
                source += source_byte_strides[dim]
                if outer_index[dim] < sizes[dim]:
                    break
                target -= sizes[dim] * target_byte_strides[dim]
                source -= sizes[dim] * source_byte_strides[dim]
                outer_index[dim] = 0
                dim -= 1


def copy_in_parallel(arguments: CopyArguments, thread_count: int) -> None:
    """Run every part of `copy_entries`, on up to `thread_count` threads."""
    if thread_count <= 1:
        copy_entries(*arguments, 0, 1)
        return
    part_count = PARTS_PER_THREAD * thread_count
    pending_parts = iter(range(part_count))

    def copy_pending_parts() -> None:
        for part_index in pending_parts:
            copy_entries(*arguments, part_index, part_count)

    run_parallel(copy_pending_parts, thread_count)
