"""Assigns the tiles and scatter slices of the AI cores to actors, and assembles the output blocks."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from aicore_kernels.matmul.tile_table import TileTable
from aicore_kernels.scatter_slices import ScatterBatch
from moe_common.arrays import IntArray
from moe_runner.execution.core_compute import TileAssignment


def assign_actors(
    cores: IntArray, work_item_indices: int | IntArray, core_count: int, actor_count: int
) -> IntArray:
    """The actor of each cube core in `cores`.

    With fewer actors than cores, the cores are assigned round-robin. With several actors for each core, the
    work items are.
    """
    set_count = max(actor_count // core_count, 1)
    return np.asarray(cores % actor_count + work_item_indices % set_count * core_count)


def assign_tiles(tiles: TileTable, cores: IntArray, actors: IntArray, actor_count: int) -> TileAssignment:
    """`cores` and `actors` [tiles] own each of `tiles`."""
    # Within a core, tiles of the same weight columns become adjacent, so that the actor can stack them.
    keys = (actors, cores, tiles["expert"], tiles["n0"])
    flat_keys = np.ravel_multi_index(keys, [key.max(initial=0) + 1 for key in keys])
    order = np.argsort(flat_keys, kind="stable")
    tiles, cores, actors = tiles.take(order), cores[order], actors[order]
    segment_starts = np.flatnonzero(np.diff(actors, prepend=-1) | np.diff(cores, prepend=-1))
    tile_bounds = np.append(segment_starts, len(tiles))
    cell_counts = (tiles["m1"] - tiles["m0"]) * (tiles["n1"] - tiles["n0"])
    return TileAssignment(
        tiles=tiles,
        cores=cores[segment_starts],
        tile_bounds=tile_bounds,
        cell_bounds=np.append(0, cell_counts.cumsum())[tile_bounds],
        segment_bounds=np.searchsorted(actors[segment_starts], np.arange(actor_count + 1)),
    )


def assign_vector_cores(batch: ScatterBatch, actor_count: int) -> dict[int, IntArray]:
    """The vector cores that have rows to copy, by actor. Cube core i has vector cores 2i and 2i + 1."""
    vector_cores = np.flatnonzero(np.diff(batch.row_bounds).any(axis=0))
    actors = vector_cores // 2 % actor_count
    return {int(actor): vector_cores[actors == actor] for actor in np.unique(actors)}


def assemble_blocks(out: NDArray[Any], tiles: TileTable, blocks: NDArray[Any]) -> None:
    """Write the concatenated `blocks` of `tiles` into `out` [M, N]."""
    expected_bytes = np.dot(tiles["m1"] - tiles["m0"], tiles["n1"] - tiles["n0"]) * out.itemsize
    if blocks.nbytes != expected_bytes:
        raise RuntimeError(
            f"the blocks of {len(tiles)} tiles have {blocks.nbytes} bytes; expected {expected_bytes}"
        )
    block_bytes = blocks.view(np.uint8)
    block_bytes.flags.writeable = False  # one compiled signature, wherever the blocks are stored
    _copy_blocks(out.view(np.uint8), tiles, out.itemsize, block_bytes)


@njit(cache=True, nogil=True)
def _copy_blocks(
    out: NDArray[np.uint8], tiles: TileTable, element_bytes: int, blocks: NDArray[np.uint8]
) -> None:
    offset = 0
    for tile in tiles:
        start, end = tile["n0"] * element_bytes, tile["n1"] * element_bytes
        for row in range(tile["m0"], tile["m1"]):
            target, source = out[row, start:end], blocks[offset : offset + end - start]
            for index in range(len(target)):  # vectorizes, where Numba's slice assignment does not
                target[index] = source[index]
            offset += end - start
