"""What an actor computes for its AI cores. Imports neither torch, pandas nor Numba."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.matmul.compute import multiply_blocks
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.matmul.tile_table import TileTable
from aicore_kernels.matmul.weights import Weights
from aicore_kernels.scatter_slices import ScatterBatch, ScatterSlices, core_slices
from moe_common.arrays import FloatArray, IntArray, compute_offsets, concatenate_ranges
from moe_runner.execution.arena import ArenaReference, load_value

MAX_STACKED_HEIGHT = 64
"""From this mean tile height on, copying the rows of x costs more than stacking saves."""


class TileAssignment(NamedTuple):
    """A matmul's tiles, sorted by actor and then by core. A segment is the tiles of one core on one actor."""

    tiles: TileTable
    cores: IntArray
    """[segments]"""
    tile_bounds: IntArray
    """[segments + 1]: each segment's range of `tiles`."""
    cell_bounds: IntArray
    """[segments + 1]: its range of the concatenated output blocks."""
    segment_bounds: IntArray
    """[actors + 1]: each actor's range of segments."""

    def list_actors(self) -> list[int]:
        """Those that have a tile."""
        return [int(actor) for actor in np.flatnonzero(np.diff(self.segment_bounds))]

    def select_actor(self, actor: int) -> "TileAssignment":
        """That actor's part, as an assignment to one actor. `cell_bounds` keeps its values."""
        start, end = self.segment_bounds[actor : actor + 2]
        tile_bounds = self.tile_bounds[start : end + 1]
        return TileAssignment(
            tiles=self.tiles[tile_bounds[0] : tile_bounds[-1]],
            cores=self.cores[start:end],
            tile_bounds=tile_bounds - tile_bounds[0],
            cell_bounds=self.cell_bounds[start : end + 1],
            segment_bounds=np.array([0, end - start]),
        )


class MatmulJob(NamedTuple):
    """A matmul in an arena. The actors fill `blocks` [cells] and `cpu_seconds` [segments]."""

    operands: MatmulOperands
    assignment: TileAssignment
    blocks: NDArray[Any]
    cpu_seconds: FloatArray


class ScatterJob(NamedTuple):
    batch: ScatterBatch
    actor_cores: dict[int, IntArray]
    """The vector cores that have rows to copy, by actor."""


def import_core_modules() -> None:
    """An actor imports this module in order to call this."""


def run_core_jobs(reference: ArenaReference, actor: int) -> ScatterSlices | None:
    """One actor's part of the (list of `MatmulJob`, `ScatterJob` or None) that an executor shared."""
    matmul_jobs, scatter_job = load_value(reference)
    for job in matmul_jobs:
        part = job.assignment.select_actor(actor)
        blocks = job.blocks[part.cell_bounds[0] : part.cell_bounds[-1]]
        start, end = job.assignment.segment_bounds[actor : actor + 2]
        job.cpu_seconds[start:end] = _multiply_segments(blocks, job.operands, part)
    if scatter_job is None or actor not in scatter_job.actor_cores:
        return None
    return core_slices(scatter_job.batch, scatter_job.actor_cores[actor])


def multiply_actor_tiles(
    weights: Weights, operand_fields: dict[str, Any], part: TileAssignment, dtype: np.dtype[Any]
) -> tuple[NDArray[Any], list[float]]:
    """For operands in the object store: the output blocks of one actor's `part`, and its CPU seconds.

    `operand_fields` are the fields of `MatmulOperands` other than `weights`, which outlive a launch.
    """
    blocks = np.empty(part.cell_bounds[-1] - part.cell_bounds[0], dtype)
    return blocks, _multiply_segments(blocks, MatmulOperands(weights=weights, **operand_fields), part)


def _multiply_segments(blocks: NDArray[Any], operands: MatmulOperands, part: TileAssignment) -> list[float]:
    """Fill the `blocks` of one actor's `part` -> the CPU seconds of each segment."""
    cpu_seconds = []
    for segment in range(len(part.cores)):
        start_time = time.thread_time()
        tiles = part.tiles[part.tile_bounds[segment] : part.tile_bounds[segment + 1]]
        start, end = part.cell_bounds[segment : segment + 2] - part.cell_bounds[0]
        multiply_blocks(blocks[start:end], *_stack_tiles(operands, tiles))
        cpu_seconds.append(time.thread_time() - start_time)
    return cpu_seconds


def _stack_tiles(operands: MatmulOperands, tiles: TileTable) -> tuple[MatmulOperands, TileTable]:
    """Merge consecutive tiles that use the same weight columns, so that those are read once.

    The output is bit-identical. In decode, a core has the same columns in many steps.
    """
    starts_stack = np.zeros(len(tiles), bool)
    starts_stack[0] = True
    for column in ("expert", "n0", "n1"):
        starts_stack[1:] |= tiles[column][1:] != tiles[column][:-1]
    heights = tiles["m1"] - tiles["m0"]
    if starts_stack.all() or heights.mean() >= MAX_STACKED_HEIGHT:
        return operands, tiles
    rows = concatenate_ranges(tiles["m0"], heights)
    stacks = tiles[starts_stack]
    stacks["m0"] = compute_offsets(heights)[starts_stack]
    stacks["m1"] = np.append(stacks["m0"][1:], len(rows))
    x_scale = None if operands.x_scale is None else operands.x_scale[rows]
    return replace(operands, x=operands.x[rows], x_scale=x_scale), stacks
