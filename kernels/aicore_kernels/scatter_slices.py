"""scatter_list divided into per-core slices, for workers that have no access to the destination.

A worker reads the updates and returns the rows that its vector cores would write; the destination's owner
stores them. One pass of array operations handles many launches.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aicore_kernels.scatter.tiling import ScatterTiling
from moe_common.arrays import IntArray, ceil_div, compute_offsets, concatenate_ranges

LAUNCH_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in ("outer_size", "update_length", "var_length", "entry_offset", "var_row_offset")
    ]
)
"""A launch's H, S and V, and the offsets of its entries and its destination rows within the batch."""


@dataclass(frozen=True)
class ScatterBatch:
    """Concatenated launches with one row width, and concatenated destinations of [B, H, V] rows each."""

    updates: NDArray[Any]
    """[rows, D]"""
    starts: IntArray
    lengths: IntArray
    """Both [entries], as `read_indices` returns them."""
    row_bounds: IntArray
    """[launches, vector cores + 1]: the range of rows of `updates` that each core copies."""
    launches: NDArray[np.void]
    """[launches] of `LAUNCH_DTYPE`."""


@dataclass(frozen=True)
class ScatterSlices:
    cores: IntArray
    row_counts: IntArray
    """[launches, cores]: rows written. `rows` and `values` are in this order."""
    rows: IntArray
    """[n]: destination rows."""
    values: NDArray[Any]
    """[n, D]"""


def build_scatter_batch(
    tilings: Sequence[ScatterTiling],
    updates: NDArray[Any],
    starts: IntArray,
    lengths: IntArray,
    vector_core_count: int,
) -> ScatterBatch:
    """Combine launches. Their `updates` rows and their validated `starts` and `lengths` are concatenated."""
    launches = np.empty(len(tilings), LAUNCH_DTYPE)
    launches["outer_size"] = [tiling.outer_size for tiling in tilings]
    launches["update_length"] = [tiling.update_length for tiling in tilings]
    launches["var_length"] = [tiling.var_length for tiling in tilings]
    entry_counts = np.array([tiling.batch_size for tiling in tilings], np.int64)
    sequence_counts = entry_counts * launches["outer_size"]
    launches["entry_offset"] = compute_offsets(entry_counts)
    launches["var_row_offset"] = compute_offsets(sequence_counts * launches["var_length"])

    bounds_by_tiling = {tiling: tiling.compute_row_bounds() for tiling in set(tilings)}
    local_bounds = np.array([bounds_by_tiling[tiling] for tiling in tilings], np.int64)
    update_row_offsets = compute_offsets(sequence_counts * launches["update_length"])
    row_bounds = local_bounds.reshape(-1, vector_core_count + 1) + update_row_offsets[:, None]
    return ScatterBatch(updates, starts, lengths, row_bounds, launches)


def core_slices(batch: ScatterBatch, cores: ArrayLike) -> ScatterSlices:
    """The rows that the vector `cores` write, in every launch of the batch."""
    core_indices = np.asarray(cores, np.int64)
    update_row_offsets = batch.row_bounds[:, 0]
    # Each (launch, core) has one range of the launch's update rows.
    range_starts = batch.row_bounds[:, core_indices] - update_row_offsets[:, None]
    range_ends = batch.row_bounds[:, core_indices + 1] - update_row_offsets[:, None]

    # A sequence is the S rows of one (b, h). Its intersection with a range is a segment, which is contiguous
    # in both updates and the destination.
    update_lengths = batch.launches["update_length"][:, None]
    first_sequences = range_starts // update_lengths
    end_sequences = ceil_div(range_ends, update_lengths)
    segment_counts = np.where(range_ends > range_starts, end_sequences - first_sequences, 0).ravel()

    # The remaining arrays have one element per segment.
    sequences = concatenate_ranges(first_sequences.ravel(), segment_counts)
    range_indices = np.repeat(np.arange(segment_counts.size), segment_counts)
    launch_indices = range_indices // max(len(core_indices), 1)
    launches = batch.launches.take(launch_indices)
    entries = launches["entry_offset"] + sequences // launches["outer_size"]
    sequence_starts = sequences * launches["update_length"]
    segment_starts = np.maximum(range_starts.ravel()[range_indices] - sequence_starts, 0)
    segment_ends = np.minimum(range_ends.ravel()[range_indices] - sequence_starts, batch.lengths[entries])
    segment_lengths = np.maximum(segment_ends - segment_starts, 0)

    source_starts = update_row_offsets[launch_indices] + sequence_starts
    target_starts = launches["var_row_offset"] + sequences * launches["var_length"] + batch.starts[entries]
    source_rows = concatenate_ranges(source_starts + segment_starts, segment_lengths)
    row_counts = np.bincount(range_indices, weights=segment_lengths, minlength=segment_counts.size)
    return ScatterSlices(
        cores=core_indices,
        row_counts=row_counts.astype(np.int64).reshape(range_starts.shape),
        rows=concatenate_ranges(target_starts + segment_starts, segment_lengths),
        values=batch.updates.take(source_rows, axis=0),
    )
