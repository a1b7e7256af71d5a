"""The order in which the vendor's kernels traverse the tile grid of one group list entry.

The 950 traverses bands of four tile rows column by column, odd bands in reverse; the last band also takes
the remaining rows. The 910B traverses small grids in row-major order, and large ones along diagonals.
"""

import math
from typing import NamedTuple

import numpy as np

from aicore_kernels.jit import cached_jit

BAND_HEIGHT = 4
MAX_ROW_MAJOR_TILE_ROWS = 5
"""The 910B uses the diagonal order for grids with more tile rows than this."""
_DIAGONAL_BLOCK_SIZE = 8


class TileGrid(NamedTuple):
    """The [m, n] output of one entry, divided into tiles. The last tile row and column may be partial."""

    m: int
    n: int
    tile_height: int
    tile_width: int
    row_count: int
    column_count: int


@cached_jit(inline="always")
def get_tile_extent(grid: TileGrid, tile_row: int, tile_column: int) -> tuple[int, int, int, int]:
    """(m0, height, n0, width) of a tile."""
    m0 = tile_row * grid.tile_height
    n0 = tile_column * grid.tile_width
    return m0, min(grid.tile_height, grid.m - m0), n0, min(grid.tile_width, grid.n - n0)


@cached_jit(inline="always")
def find_band(grid: TileGrid, tile_row: int) -> tuple[int, int]:
    """The index of the band that contains `tile_row`, and its height in tile rows."""
    last_band = max(grid.row_count // BAND_HEIGHT, 1) - 1
    band = min(tile_row // BAND_HEIGHT, last_band)
    return band, grid.row_count - BAND_HEIGHT * band if band == last_band else BAND_HEIGHT


@cached_jit()
def locate_banded_tile(grid: TileGrid, tile_index: int) -> tuple[int, int]:
    """(tile row, tile column) on the 950. A negative `tile_index` wraps around, as in the vendor's uint64."""
    band, band_height = find_band(grid, grid.row_count if tile_index < 0 else tile_index // grid.column_count)
    first_row = BAND_HEIGHT * band
    unsigned_index = np.uint64(tile_index - first_row * grid.column_count)
    index_in_band = int(np.int64(unsigned_index % np.uint64(band_height * grid.column_count)))
    tile_column, row_in_band = divmod(index_in_band, band_height)
    if band % 2:
        tile_column = grid.column_count - 1 - tile_column
    return first_row + row_in_band, tile_column


@cached_jit()
def locate_diagonal_tile(grid: TileGrid, tile_index: int) -> tuple[int, int]:
    """(tile row, tile column) on the 910B: along diagonals within blocks of 8 x 8 tiles."""
    block_row, index_in_block_row = divmod(tile_index, _DIAGONAL_BLOCK_SIZE * grid.column_count)
    first_row = _DIAGONAL_BLOCK_SIZE * block_row
    block_height = min(_DIAGONAL_BLOCK_SIZE, grid.row_count - first_row)
    block_column, index_in_block = divmod(index_in_block_row, _DIAGONAL_BLOCK_SIZE * block_height)
    first_column = _DIAGONAL_BLOCK_SIZE * block_column
    block_width = min(_DIAGONAL_BLOCK_SIZE, grid.column_count - first_column)
    diagonal_length = block_height * block_width // math.gcd(block_height, block_width)
    diagonal = index_in_block // diagonal_length
    return first_row + index_in_block % block_height, first_column + (index_in_block + diagonal) % block_width
