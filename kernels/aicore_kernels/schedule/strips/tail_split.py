"""The 950's tail split: the tiles of a partial last wave are split into pieces for the idle cores."""

from aicore_kernels.jit import cached_jit
from aicore_kernels.schedule.kernel import FAMILY_MX, TilingRules
from aicore_kernels.schedule.strips.arithmetic import ceil_div, round_up
from aicore_kernels.schedule.strips.table import COUNT, ENTRY, POSITION, STRIDE, append_strip
from aicore_kernels.schedule.strips.tile_order import TileGrid, get_tile_extent, locate_banded_tile
from moe_common.arrays import IntArray


@cached_jit()
def split_tail(
    rules: TilingRules,
    grid: TileGrid,
    strips: IntArray,
    first_strip: int,
    strip_count: int,
    end_position: int,
) -> int:
    """Split the last wave of the entry in `strips[first_strip:strip_count]`; return the new strip count.

    `end_position` is one more than the position of the entry's last tile.
    """
    core_count = rules.core_count
    busy_core_count = (end_position - 1) % core_count + 1
    if busy_core_count > core_count // 2:
        return strip_count
    tile_count = grid.row_count * grid.column_count
    split_tile_count = min(busy_core_count, tile_count)
    first_core = busy_core_count - split_tile_count
    if rules.family == FAMILY_MX:
        max_pieces_per_tile = (core_count - first_core) // split_tile_count
    else:
        max_pieces_per_tile = core_count // busy_core_count
    piece_row_count, piece_column_count = _select_piece_grid(rules, grid, max_pieces_per_tile)
    pieces_per_tile = piece_row_count * piece_column_count
    if pieces_per_tile == 1:
        return strip_count

    for strip in range(first_strip, strip_count):  # remove the tiles that the pieces replace
        distance = max(end_position - split_tile_count - strips[strip, POSITION], 0)
        strips[strip, COUNT] = min(strips[strip, COUNT], ceil_div(distance, max(strips[strip, STRIDE], 1)))

    entry = strips[first_strip, ENTRY]
    next_wave_position = end_position - busy_core_count + core_count
    # The plain kernel's pieces start at a later core. The skipped cores get a negative tile index.
    first_piece_core = first_core if rules.family == FAMILY_MX else first_core * pieces_per_tile
    for core in range(first_core, first_piece_core + split_tile_count * pieces_per_tile):
        is_redundant = core < first_piece_core
        if is_redundant:
            tile_index = core // pieces_per_tile - first_core
        else:
            tile_index = tile_count - split_tile_count + (core - first_piece_core) // pieces_per_tile
        tile_row, tile_column = locate_banded_tile(grid, tile_index)
        m0, height, n0, width = get_tile_extent(grid, tile_row, tile_column)
        piece_height = round_up(ceil_div(height, piece_row_count), rules.alignment_m)
        piece_width = round_up(ceil_div(width, piece_column_count), rules.alignment_n)
        piece_column, piece_row = divmod(core % pieces_per_tile, piece_row_count)
        row_offset = piece_row * piece_height
        column_offset = piece_column * piece_width
        if row_offset < height and column_offset < width:
            strip_count = append_strip(
                strips,
                strip_count,
                entry,
                m0=m0 + row_offset,
                height=min(piece_height, height - row_offset),
                n0=n0 + column_offset,
                width=min(piece_width, width - column_offset),
                position=next_wave_position + core,
                is_redundant=is_redundant,
            )
    return strip_count


@cached_jit()
def _select_piece_grid(rules: TilingRules, grid: TileGrid, max_piece_count: int) -> tuple[int, int]:
    """The rows and columns of pieces in each split tile. They depend on the grid's last tile."""
    _, height, _, width = get_tile_extent(grid, grid.row_count - 1, grid.column_count - 1)
    row_count = min(ceil_div(height, rules.granularity_m), max_piece_count)
    column_count = min(ceil_div(width, rules.granularity_n), max_piece_count)
    while row_count * column_count > max_piece_count:
        if row_count >= column_count:
            row_count -= 1
        else:
            column_count -= 1
    return row_count, column_count
