"""The tiles that the generated kernels compute: from a core's schedule, or planned for CPU threads."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aicore_kernels.group_list import Groups
from aicore_kernels.matmul.codegen.packers import MAX_STRIP_WIDTH
from moe_common.arrays import IntArray, ceil_div, concatenate_ranges

TILE_DTYPE = np.dtype([(name, np.int64) for name in ("expert", "m0", "m1", "n0", "n1")])

TileTable = NDArray[np.void]
"""[tiles] of `TILE_DTYPE`: an index into the weights, rows m0 to m1 of x, and columns n0 to n1."""

WEIGHT_FETCH_ROWS = 16
"""Reading a weight from memory takes about as long as multiplying this many rows by it."""


def build_tile_table(
    *, expert: ArrayLike, m0: ArrayLike, m1: ArrayLike, n0: ArrayLike, n1: ArrayLike
) -> TileTable:
    """Combine columns of shape [tiles]. Any column except `m0` may be a scalar, which is broadcast."""
    tiles = np.empty(np.size(m0), TILE_DTYPE)
    tiles["expert"] = expert
    tiles["m0"], tiles["m1"] = m0, m1
    tiles["n0"], tiles["n1"] = n0, n1
    return tiles


def convert_schedule(
    schedule: NDArray[np.void], experts: int | IntArray, row_offsets: int | IntArray
) -> TileTable:
    """The tiles of a `TileSchedule`, from each tile's expert [tiles] and its entry's first row in x."""
    return build_tile_table(
        expert=experts,
        m0=row_offsets + schedule["m0"],
        m1=row_offsets + schedule["m1"],
        n0=schedule["n0"],
        n1=schedule["n1"],
    )


def plan_host_tiles(groups: Groups, n: int, thread_count: int) -> TileTable:
    """Tiles for CPU threads rather than AI cores: one per group, split along N only to balance load."""
    entry_indices = np.argsort(-groups.sizes, kind="stable")[: np.count_nonzero(groups.sizes)]
    costs = groups.sizes[entry_indices] + WEIGHT_FETCH_ROWS
    remaining_costs = costs[::-1].cumsum()[::-1]
    # Tile size decreases with the remaining cost, so that the threads finish at about the same time.
    target_tile_count = 3 * thread_count if thread_count > 1 else 1
    tile_counts = ceil_div(costs * target_tile_count, remaining_costs)
    widths = ceil_div(n, tile_counts * MAX_STRIP_WIDTH) * MAX_STRIP_WIDTH
    tile_counts = ceil_div(n, widths)

    entry_indices = entry_indices.repeat(tile_counts)
    widths = widths.repeat(tile_counts)
    m0 = groups.offsets[entry_indices]
    n0 = concatenate_ranges(0, tile_counts) * widths
    return build_tile_table(
        expert=groups.expert_ids[entry_indices],
        m0=m0,
        m1=m0 + groups.sizes[entry_indices],
        n0=n0,
        n1=np.minimum(n0 + widths, n),
    )
