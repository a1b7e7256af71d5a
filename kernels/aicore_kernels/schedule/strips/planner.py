"""Schedules one launch: tiles each group list entry, and assigns the tiles to cores round-robin."""

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.group_list import MAX_GROUP_TOTAL, Groups
from aicore_kernels.jit import cached_jit
from aicore_kernels.schedule.kernel import (
    CUBE_BLOCK_SIZE,
    FAMILY_910B,
    FAMILY_MX,
    FAMILY_PLAIN,
    MAX_TILES,
    Kernel,
    TilingRules,
)
from aicore_kernels.schedule.strips.arithmetic import INT64_ZERO, ceil_div, round_up
from aicore_kernels.schedule.strips.balanced import assign_longest_first
from aicore_kernels.schedule.strips.table import STRIP_FIELD_COUNT, append_strip
from aicore_kernels.schedule.strips.tail_split import split_tail
from aicore_kernels.schedule.strips.tile_order import (
    BAND_HEIGHT,
    MAX_ROW_MAJOR_TILE_ROWS,
    TileGrid,
    find_band,
    get_tile_extent,
    locate_diagonal_tile,
)
from aicore_kernels.schedule.strips.tile_shapes import select_tile_shape
from moe_common import arrays
from moe_common.arrays import IntArray
from moe_common.errors import InputError


def schedule_strips(kernel: Kernel, groups: Groups, m: int) -> IntArray:
    """Validate a launch and return its strips [strips, STRIP_FIELD_COUNT]."""
    if not 0 <= m <= MAX_GROUP_TOTAL:
        raise InputError(f"x has {m} rows; the limit is {MAX_GROUP_TOTAL}")
    if not kernel.split_k and groups.total_size > m:
        raise InputError(
            f"group_list adds up to {groups.total_size} rows but x has {m}; "
            f"give x at least {groups.total_size} rows"
        )
    if kernel.arch == "910b" and kernel.tokens_per_expert > m:
        raise InputError(f"tuning_config[0]={kernel.tokens_per_expert} exceeds the rows of x; give 0 to {m}")
    expert_ids = np.array(groups.expert_ids, np.int64)
    sizes = np.array(groups.sizes, np.int64)
    check_tile_count(kernel, sizes, m)
    empty_strips = np.empty((0, STRIP_FIELD_COUNT), np.int64)
    strips, strip_count = plan_strips(kernel.tiling_rules, expert_ids, sizes, int(m), empty_strips)
    return strips[:strip_count]


def schedule_launches(kernel: Kernel, group_sizes: IntArray, x_row_counts: IntArray) -> list[IntArray]:
    """The strips of each launch of `group_sizes` [launches, experts], which must be valid group lists."""
    check_tile_count(kernel, group_sizes[group_sizes.sum(axis=1).argmax()], x_row_counts.max())
    expert_ids = np.arange(group_sizes.shape[1])
    buffer = np.empty((0, STRIP_FIELD_COUNT), np.int64)
    launch_strips = []
    for sizes, m in zip(np.ascontiguousarray(group_sizes), x_row_counts.tolist(), strict=True):
        buffer, strip_count = plan_strips(kernel.tiling_rules, expert_ids, sizes, m, buffer)
        launch_strips.append(buffer[:strip_count].copy())
    return launch_strips


def check_tile_count(kernel: Kernel, sizes: NDArray[np.integer], m: int) -> None:
    """Raise if a launch with group `sizes` [entries] has more than `MAX_TILES` tiles."""
    tile_height, _, tile_width = select_tile_shape(kernel.tiling_rules, int(m), len(sizes))
    row_counts = np.where(sizes > 0, m, 0) if kernel.split_k else sizes.astype(np.int64)
    tile_count = int(arrays.ceil_div(row_counts, tile_height).sum()) * arrays.ceil_div(kernel.n, tile_width)
    if tile_count > MAX_TILES:
        raise InputError(
            f"a launch of {row_counts.sum():,} rows by {kernel.n:,} columns has {tile_count:,} tiles, "
            f"and the limit is {MAX_TILES:,}; use fewer rows or larger tiles"
        )


@cached_jit()
def plan_strips(
    rules: TilingRules, expert_ids: IntArray, sizes: IntArray, m: int, strips: IntArray
) -> tuple[IntArray, int]:
    """Schedule one launch into the buffer `strips`, or a larger one if needed -> (buffer, strip count)."""
    entry_count = len(sizes)
    base_m, _, tile_width = select_tile_shape(rules, m, entry_count)
    tile_column_count = ceil_div(rules.n, tile_width)
    full_column_count = rules.n // tile_width
    max_strip_count = _compute_max_strip_count(rules, sizes, m, base_m, tile_width)
    if max_strip_count > len(strips):
        strips = np.empty((max_strip_count + max_strip_count // 4, STRIP_FIELD_COUNT), np.int64)
    equalizes_heights = rules.is_balanced or (rules.family == FAMILY_MX and not rules.split_k)
    has_tail_split = rules.family in (FAMILY_PLAIN, FAMILY_MX) and not rules.is_balanced

    strip_count = INT64_ZERO
    position = INT64_ZERO
    for entry in range(entry_count):
        entry_m = m if rules.split_k else sizes[entry]
        if sizes[entry] == 0 or entry_m == 0:
            continue
        tile_height = base_m
        tile_row_count = ceil_div(entry_m, base_m)
        if tile_row_count > 1 and equalizes_heights:
            tile_height = min(base_m, round_up(ceil_div(entry_m, tile_row_count), CUBE_BLOCK_SIZE))
            tile_row_count = ceil_div(entry_m, tile_height)
        grid = TileGrid(entry_m, rules.n, tile_height, tile_width, tile_row_count, tile_column_count)

        first_strip = strip_count
        if _uses_diagonal_order(rules, tile_row_count):
            strip_count = _append_diagonal_tiles(strips, strip_count, entry, grid, position)
        else:
            is_banded = rules.family != FAMILY_910B
            strip_count = _append_tile_rows(
                strips, strip_count, entry, grid, position, full_column_count, is_banded
            )
        position += tile_row_count * tile_column_count

        # The MX kernel splits the last entry, and the plain kernel the entry of the last expert.
        tail_index = entry if rules.family == FAMILY_MX else expert_ids[entry]
        if has_tail_split and tail_index == entry_count - 1:
            strip_count = split_tail(rules, grid, strips, first_strip, strip_count, position)
            position += 2 * rules.core_count  # after the pieces, on the same core
    if rules.is_balanced:
        strip_count = assign_longest_first(rules, sizes, strips, strip_count)
    return strips, strip_count


@cached_jit(inline="always")
def _uses_diagonal_order(rules: TilingRules, tile_row_count: int) -> bool:
    return (
        tile_row_count > MAX_ROW_MAJOR_TILE_ROWS
        and rules.family == FAMILY_910B
        and not rules.is_dense
        and not rules.is_balanced
    )


@cached_jit()
def _compute_max_strip_count(
    rules: TilingRules, sizes: IntArray, m: int, base_m: int, tile_width: int
) -> int:
    tile_column_count = ceil_div(rules.n, tile_width)
    max_strip_count = rules.core_count  # the pieces of the tail split
    for size in sizes:
        tile_row_count = ceil_div(m if rules.split_k else size, base_m)
        has_strip_per_tile = rules.is_balanced or _uses_diagonal_order(rules, tile_row_count)
        max_strip_count += tile_row_count * (tile_column_count + 2 if has_strip_per_tile else 2)
    if rules.is_balanced:  # the pieces of the last two waves
        max_strip_count += 2 * rules.core_count * ceil_div(tile_width, rules.c0)
    return max_strip_count


@cached_jit()
def _append_diagonal_tiles(
    strips: IntArray, strip_count: int, entry: int, grid: TileGrid, first_position: int
) -> int:
    """Append one strip for each tile of `grid`, and return the new strip count."""
    for tile_index in range(grid.row_count * grid.column_count):
        tile_row, tile_column = locate_diagonal_tile(grid, tile_index)
        m0, height, n0, width = get_tile_extent(grid, tile_row, tile_column)
        position = first_position + tile_index
        strip_count = append_strip(strips, strip_count, entry, m0, height, n0, width, position)
    return strip_count


@cached_jit()
def _append_tile_rows(
    strips: IntArray,
    strip_count: int,
    entry: int,
    grid: TileGrid,
    first_position: int,
    full_column_count: int,
    is_banded: bool,
) -> int:
    """Append up to two strips for each tile row: its partial last tile, and its full-width tiles.

    The order is banded or row-major. Returns the new strip count.
    """
    partial_column_count = grid.column_count - full_column_count
    for tile_row in range(grid.row_count):
        row_position = first_position + tile_row * grid.column_count
        stride = 1
        is_reversed = False
        if is_banded:
            band, stride = find_band(grid, tile_row)
            first_row = BAND_HEIGHT * band
            row_position = first_position + first_row * grid.column_count + tile_row - first_row
            is_reversed = band % 2 == 1
        m0, height, n0, width = get_tile_extent(grid, tile_row, full_column_count)
        if partial_column_count:
            position = row_position if is_reversed else row_position + full_column_count * stride
            strip_count = append_strip(strips, strip_count, entry, m0, height, n0, width, position)
        if full_column_count:
            strip_count = append_strip(
                strips,
                strip_count,
                entry,
                m0,
                height,
                n0=n0 - grid.tile_width if is_reversed else 0,
                width=grid.tile_width,
                position=row_position + partial_column_count * stride if is_reversed else row_position,
                tile_count=full_column_count,
                n_step=-grid.tile_width if is_reversed else grid.tile_width,
                stride=stride,
            )
    return strip_count
