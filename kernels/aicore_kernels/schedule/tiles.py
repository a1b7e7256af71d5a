"""A schedule with one record for each tile, expanded from the scheduler's strips."""

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.group_list import Groups
from aicore_kernels.schedule.kernel import Kernel
from aicore_kernels.schedule.strips import schedule_strips, table
from moe_common.arrays import IntArray, concatenate_ranges

TILE_COLUMNS = ("entry", "core", "order", "m0", "m1", "n0", "n1", "redundant")
SCHEDULE_DTYPE = np.dtype([(name, np.int64) for name in TILE_COLUMNS])

TileSchedule = NDArray[np.void]
"""[tiles] of `SCHEDULE_DTYPE`, sorted by core and then by `order`, the tile's index on its core.

Rows m0 to m1 are local to the group list entry. A redundant tile repeats cells that another tile owns: its
load counts, and its write is skipped.
"""


def build_tile_schedule(kernel: Kernel, groups: Groups, m: int) -> TileSchedule:
    """The tiles of one launch. `m` is the row count of x, or each group's M in split-K."""
    tiles = expand_strips(schedule_strips(kernel, groups, m), kernel.core_count)
    tiles = tiles.take(np.lexsort((tiles["order"], tiles["core"])))
    tiles["order"] = np.arange(len(tiles)) - np.searchsorted(tiles["core"], tiles["core"])
    return tiles


def expand_strips(strips: IntArray, core_count: int) -> NDArray[np.void]:
    """[tiles] of `SCHEDULE_DTYPE` in the order of `strips`, with each tile's position as its `order`."""
    tile_counts = strips[:, table.COUNT]
    fields = np.repeat(strips.T, tile_counts, axis=1)  # [STRIP_FIELD_COUNT, tiles]
    index_in_strip = concatenate_ranges(0, tile_counts)
    positions = fields[table.POSITION] + index_in_strip * fields[table.STRIDE]
    n0 = fields[table.N0] + index_in_strip * fields[table.N_STEP]

    tiles = np.empty(len(positions), SCHEDULE_DTYPE)
    tiles["entry"] = fields[table.ENTRY]
    tiles["core"], tiles["order"] = positions % core_count, positions
    tiles["m0"], tiles["m1"] = fields[table.M0], fields[table.M0] + fields[table.ROWS]
    tiles["n0"], tiles["n1"] = n0, n0 + fields[table.COLUMNS]
    tiles["redundant"] = fields[table.REDUNDANT]
    return tiles


def schedule_tiles(kernel: Kernel, groups: Groups, m: int) -> IntArray:
    """`build_tile_schedule` as a plain array: [tiles, 8] in `TILE_COLUMNS`."""
    return build_tile_schedule(kernel, groups, m).view(np.int64).reshape(-1, len(TILE_COLUMNS))
