"""scatter_list's validation, the vendor's template key, and the partition over vector cores.

The operator views updates as [B, H, S, D] and each tensor of the list (`var`) as [H, V, D]; a row is D
elements. In every template, a core copies one range of consecutive rows of updates.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import IntArray, ceil_div, compute_offsets, round_up
from moe_common.errors import InputError

DEFAULT_VECTOR_CORES = 48
DEFAULT_UB_BYTES = 196608
"""Size of the unified buffer, a vector core's on-chip memory."""
MAX_RANK = 8
_BLOCK_BYTES = 32
_RESERVED_BYTES = 128
_MAX_BURSTS = 4095
"""Per strided copy instruction."""


def _align_to_block(size_bytes: int) -> int:
    return round_up(size_bytes, _BLOCK_BYTES)


@dataclass(frozen=True)
class ScatterTiling:
    key: int
    """The vendor's template: 200-231, or 100-107 for the last axis."""
    axis: int
    """Counted on updates, from 1."""
    batch_size: int  # B
    outer_size: int  # H
    update_length: int  # S
    var_length: int  # V
    inner_size: int  # D
    element_bytes: int
    vector_core_count: int
    unit_count: int
    """Updates is divided into this many equal units, which are assigned to cores."""

    @property
    def core_units(self) -> int:
        """The vendor's preCoreBatchNum."""
        return ceil_div(self.unit_count, self.vector_core_count)

    @property
    def used_cores(self) -> int:
        """The vendor's useCoreNum."""
        return ceil_div(self.unit_count, self.core_units)

    @property
    def last_core_unit_count(self) -> int:
        """The vendor's lastCoreBatchNum."""
        return self.unit_count - self.core_units * (self.used_cores - 1)

    @property
    def row_count(self) -> int:
        return self.batch_size * self.outer_size * self.update_length

    def compute_unit_bounds(self) -> IntArray:
        """[vector_core_count + 1]: core c copies the units from bounds[c] up to bounds[c + 1]."""
        return np.minimum(np.arange(self.vector_core_count + 1) * self.core_units, self.unit_count)

    def compute_row_bounds(self) -> IntArray:
        """`compute_unit_bounds`, in rows of updates."""
        return self.compute_unit_bounds() * (self.row_count // self.unit_count)

    def compute_core_bytes(self, lengths: IntArray) -> IntArray:
        """Bytes that each vector core writes, given the length [B] written to each tensor (0 if masked)."""
        sequence_indices, row_indices = np.divmod(self.compute_row_bounds(), self.update_length)
        entries, outer_indices = np.divmod(sequence_indices, self.outer_size)
        padded_lengths = np.append(lengths, 0)  # the last bound is in entry B
        entry_lengths = padded_lengths[entries]
        cumulative_rows = (
            compute_offsets(padded_lengths)[entries] * self.outer_size
            + outer_indices * entry_lengths
            + np.minimum(row_indices, entry_lengths)
        )
        return np.asarray(np.diff(cumulative_rows) * (self.inner_size * self.element_bytes))


def _normalize_axis(updates_shape: tuple[int, ...], axis: int) -> int:
    rank = len(updates_shape)
    if not 2 <= rank <= MAX_RANK:
        raise InputError(
            f"updates has shape {updates_shape}; it needs 2 to {MAX_RANK} axes, the first over the list"
        )
    if not 0 < abs(axis) < rank:
        raise InputError(
            f"axis={axis} is not an axis of updates {updates_shape} after the first; "
            f"give 1 to {rank - 1}, or -{rank - 1} to -1"
        )
    return axis % rank


def _check_shapes(var_shape: tuple[int, ...], updates_shape: tuple[int, ...], axis: int) -> None:
    if 0 in updates_shape or 0 in var_shape:
        raise InputError(f"the tensors are {var_shape} and updates is {updates_shape}; neither may be empty")
    var_other_sizes = var_shape[: axis - 1] + var_shape[axis:]
    update_other_sizes = updates_shape[1:axis] + updates_shape[axis + 1 :]
    if len(var_shape) != len(updates_shape) - 1 or var_other_sizes != update_other_sizes:
        raise InputError(
            f"the tensors are {var_shape} but each entry of updates is {updates_shape[1:]}; "
            f"they must be equal except on axis {axis} of updates"
        )
    if updates_shape[axis] > var_shape[axis - 1]:
        raise InputError(
            f"updates has size {updates_shape[axis]} on axis {axis}; "
            f"give at most the tensors' size, {var_shape[axis - 1]}"
        )


def _select_inner_axis_template(
    updates_shape: tuple[int, ...], axis: int, element_bytes: int, free_bytes: int, core_count: int
) -> tuple[int, int]:
    """(key, unit count) when `axis` is not the last."""
    unit_count = math.prod(updates_shape[:axis])
    row_count = unit_count * updates_shape[axis]
    row_bytes = math.prod(updates_shape[axis + 1 :]) * element_bytes
    unit_bytes = updates_shape[axis] * row_bytes
    usable_bytes = (free_bytes - _RESERVED_BYTES) // element_bytes * element_bytes
    if row_bytes % _BLOCK_BYTES:
        return (211 if _align_to_block(unit_bytes) <= usable_bytes else 231), unit_count
    if ceil_div(unit_count, core_count) * unit_bytes <= usable_bytes:
        return 200, unit_count
    if unit_bytes <= usable_bytes:
        return 210, unit_count
    if unit_count < core_count and ceil_div(row_count, core_count) * row_bytes <= usable_bytes:
        return 220, row_count
    return 230, unit_count


def _select_last_axis_template(
    updates_shape: tuple[int, ...],
    var_length: int,
    element_bytes: int,
    has_lengths: bool,
    free_bytes: int,
    core_count: int,
) -> tuple[int, int]:
    """(key, unit count) for the last axis, where a unit is a matrix whose lines have S elements."""
    unit_count = math.prod(updates_shape[: 2 if len(updates_shape) >= 4 else 1])
    lines_per_unit = math.prod(updates_shape[:-1]) // unit_count
    line_bytes = updates_shape[-1] * element_bytes
    column_bytes = lines_per_unit * element_bytes
    unit_bytes = _align_to_block(lines_per_unit * line_bytes)
    core_bytes = ceil_div(unit_count, core_count) * unit_bytes
    is_var_aligned = var_length * element_bytes % _BLOCK_BYTES == 0
    if updates_shape[-1] == 1 and not has_lengths and element_bytes < 8 and is_var_aligned:
        # A single column is written by transposing a block from each line, in two buffers.
        line_alignment = 32 if element_bytes == 1 else 16
        usable_bytes = free_bytes - 2 * round_up(lines_per_unit, line_alignment) * _BLOCK_BYTES
        if column_bytes % _BLOCK_BYTES == 0 and core_bytes <= usable_bytes:
            return 100, unit_count
        return (101 if unit_bytes <= usable_bytes else 102), unit_count
    if line_bytes % _BLOCK_BYTES == 0 and core_bytes <= free_bytes:
        return 103, unit_count
    if lines_per_unit * _align_to_block(line_bytes) <= free_bytes and column_bytes <= _MAX_BURSTS:
        return 104, unit_count
    if _align_to_block(line_bytes) <= free_bytes:
        return 105, unit_count
    return (107 if has_lengths else 106), unit_count * lines_per_unit


@lru_cache(maxsize=1024)
def compute_scatter_tiling(
    var_shape: tuple[int, ...],
    updates_shape: tuple[int, ...],
    axis: int,
    element_bytes: int,
    *,
    index_bytes: int = 4,
    has_lengths: bool = False,
    has_mask: bool = False,
    vector_core_count: int = DEFAULT_VECTOR_CORES,
    ub_bytes: int = DEFAULT_UB_BYTES,
) -> ScatterTiling:
    """Validate the shapes of one tensor of the list and of updates, and tile them. Defaults are a 910B's.

    `has_lengths` means that indices are (start, length) pairs.
    """
    axis = _normalize_axis(updates_shape, axis)
    _check_shapes(var_shape, updates_shape, axis)
    if vector_core_count < 1:
        raise InputError(f"vector_cores={vector_core_count}; give 1 or more")
    batch_size = updates_shape[0]
    var_length = var_shape[axis - 1]
    free_bytes = ub_bytes - _align_to_block(batch_size * index_bytes * (2 if has_lengths else 1))
    if has_mask:
        free_bytes -= _align_to_block(batch_size)
    if free_bytes < _RESERVED_BYTES + _BLOCK_BYTES:
        raise InputError(
            f"the indices and mask of {batch_size} tensors exhaust the {ub_bytes}-byte on-chip buffer; "
            "scatter the list in parts"
        )
    if axis == len(updates_shape) - 1:
        key, unit_count = _select_last_axis_template(
            updates_shape, var_length, element_bytes, has_lengths, free_bytes, vector_core_count
        )
    else:
        key, unit_count = _select_inner_axis_template(
            updates_shape, axis, element_bytes, free_bytes, vector_core_count
        )
    return ScatterTiling(
        key=key,
        axis=axis,
        batch_size=batch_size,
        outer_size=math.prod(updates_shape[1:axis]),
        update_length=updates_shape[axis],
        var_length=var_length,
        inner_size=math.prod(updates_shape[axis + 1 :]),
        element_bytes=element_bytes,
        vector_core_count=vector_core_count,
        unit_count=unit_count,
    )


def read_indices(
    tiling: ScatterTiling, indices: NDArray[Any], mask: NDArray[Any] | None
) -> tuple[IntArray, IntArray]:
    """Validate indices [B] or [B, 2] and mask [B] -> (starts [B], lengths [B]), both 0 where masked.

    A masked entry's indices are never read, so they may have any value.
    """
    batch_size = tiling.batch_size
    max_length = tiling.update_length
    if indices.dtype not in (np.int32, np.int64) or indices.shape not in ((batch_size,), (batch_size, 2)):
        raise InputError(
            f"indices is {indices.dtype} {indices.shape}; "
            f"give int32 or int64 starts ({batch_size},) or (start, length) pairs ({batch_size}, 2)"
        )
    if indices.ndim == 1:
        starts = indices.astype(np.int64)
        lengths = np.full(batch_size, max_length)
    else:
        starts, lengths = indices.T.astype(np.int64, order="C")
    if mask is not None:
        if mask.dtype not in (np.uint8, np.bool_) or mask.shape != (batch_size,):
            raise InputError(f"mask is {mask.dtype} {mask.shape}; give uint8 ({batch_size},)")
        if mask.max() > 1:  # the vendor's templates treat such values inconsistently
            raise InputError(f"mask[{mask.argmax()}]={mask.max()}; use 1 to write and 0 to skip")
        starts, lengths = starts * mask, lengths * mask
    is_invalid = ((starts | lengths) < 0) | (lengths > max_length) | (starts > tiling.var_length - lengths)
    if is_invalid.any():
        entry = is_invalid.argmax()
        raise InputError(
            f"indices[{entry}] has start {starts[entry]} and length {lengths[entry]}; "
            f"give 0 <= length <= {max_length} and 0 <= start <= {tiling.var_length} - length"
        )
    return starts, lengths
