"""Checks of a matmul's output: every cell has exactly one tile, and the values match the reference."""

import numpy as np
from numba import njit

from aicore_kernels.matmul.checksum import find_suspect_cells
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.matmul.reference import find_mismatched_cells
from aicore_kernels.matmul.tile_table import TileTable
from moe_common.arrays import Bf16Array, BoolArray, IntArray, ceil_div, split_by_key

SAMPLE_SIZE = 4
"""Rows, and as many columns, of the block of each tile that is checked exactly beside the checksums."""

# These bound the size of the float64 copies.
_MAX_BATCH_X_VALUES = 2**19
_MAX_BATCH_WEIGHTS = 2**22


@njit(cache=True, nogil=True)
def find_coverage_errors(tiles: TileTable, row_count: int, column_count: int) -> BoolArray:
    """[row_count]: whether the row has a cell that belongs to no tile or to several."""
    covered_columns = np.zeros(row_count, np.int64)
    has_error = np.zeros(row_count, np.bool_)
    for index in np.argsort(tiles["n0"]):
        tile = tiles[index]
        for row in range(tile["m0"], tile["m1"]):
            has_error[row] |= covered_columns[row] != tile["n0"]
            covered_columns[row] = tile["n1"]
    has_error |= covered_columns != column_count
    return has_error


def find_mismatched_tiles(
    operands: MatmulOperands, tiles: TileTable, out: Bf16Array, check_all_cells: bool
) -> BoolArray:
    """[tiles]: whether the reference finds a wrong cell in the tile. Each expert's rows must be contiguous.

    It is given all cells, or else a random sample of each tile and the cells of every failed checksum.
    """
    is_mismatched = np.zeros(len(tiles), bool)
    rng = np.random.default_rng(len(tiles))
    order = np.argsort(tiles["expert"], kind="stable")
    for indices in split_by_key(order, tiles["expert"][order]):
        expert_tiles = tiles.take(indices)
        start_row, end_row = int(expert_tiles["m0"].min()), int(expert_tiles["m1"].max())
        if check_all_cells:
            selections = [(np.arange(start_row, end_row), np.arange(operands.weights.n))]
        else:
            sampled_rows = _sample_indices(expert_tiles["m0"], expert_tiles["m1"], rng)
            sampled_columns = _sample_indices(expert_tiles["n0"], expert_tiles["n1"], rng)
            suspects = find_suspect_cells(operands, int(expert_tiles["expert"][0]), start_row, end_row, out)
            selections = [(sampled_rows, sampled_columns), suspects]
        for rows, columns in selections:
            is_mismatched[indices] |= _check_cells(operands, expert_tiles, out, rows, columns)
    return is_mismatched


def _check_cells(
    operands: MatmulOperands, tiles: TileTable, out: Bf16Array, rows: IntArray, columns: IntArray
) -> BoolArray:
    """[tiles] of one expert: whether the tile has a wrong cell among the ascending `rows` x `columns`."""
    is_mismatched = np.zeros(len(tiles), bool)
    column_step = ceil_div(_MAX_BATCH_WEIGHTS, operands.weights.k)
    # Every batch of rows decodes its columns again, so it has no fewer rows than that takes to amortize.
    row_step = max(ceil_div(_MAX_BATCH_X_VALUES, operands.weights.k), min(len(columns), 1024))
    for column_start in range(0, len(columns), column_step):
        batch_columns = columns[column_start : column_start + column_step]
        for row_start in range(0, len(rows), row_step):
            batch_rows = rows[row_start : row_start + row_step]
            actual = out[batch_rows[:, None], batch_columns]
            cells = find_mismatched_cells(
                operands, int(tiles["expert"][0]), batch_rows, batch_columns, actual
            )
            if not cells.any():
                continue
            for index, tile in enumerate(tiles):
                top, bottom = np.searchsorted(batch_rows, (tile["m0"], tile["m1"]))
                left, right = np.searchsorted(batch_columns, (tile["n0"], tile["n1"]))
                is_mismatched[index] |= cells[top:bottom, left:right].any()
    return is_mismatched


def _sample_indices(starts: IntArray, ends: IntArray, rng: np.random.Generator) -> IntArray:
    """Ascending: a random run of up to `SAMPLE_SIZE` indices between each two adjacent range bounds."""
    is_bound = np.zeros(ends.max() - starts.min() + 1, bool)
    is_bound[starts - starts.min()] = is_bound[ends - starts.min()] = True
    bounds = starts.min() + np.flatnonzero(is_bound)
    widths = np.diff(bounds)
    run_starts = bounds[:-1] + rng.integers(np.maximum(widths - SAMPLE_SIZE, 0), endpoint=True)
    offsets = np.arange(SAMPLE_SIZE)
    return np.asarray((run_starts[:, None] + offsets)[offsets < widths[:, None]])
