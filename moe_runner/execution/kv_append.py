"""Generates and verifies the KV cache appends of an execution task.

An executor calls `generate_appends` and sends only `KvAppends.batch` to the actors. They return the slices
of their vector cores, which `finish_appends` writes into the caches and verifies.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.scatter.tiling import ScatterTiling
from aicore_kernels.scatter_slices import ScatterBatch, ScatterSlices, build_scatter_batch
from moe_common.arrays import Bf16Array, IntArray, ceil_div
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.work_items import WorkItems
from moe_runner.kv_cache import (
    CACHE_ELEMENT_BYTES,
    AppendLaunch,
    append_launches,
    compute_request_lengths,
    get_cache_entry_shape,
)

_RANDOM_STREAM = int.from_bytes(b"kv")
"""Separates these random draws from those of the other operands with the same seed."""
_ROW_INDEX_BYTES = 16
"""The source and destination index of a row."""


@dataclass(frozen=True)
class KvAppends:
    batch: ScatterBatch
    cache: Bf16Array
    """[rows, D]: the caches of all work items, concatenated."""
    work_item_row_bounds: IntArray
    """[items + 1]: each work item's range of rows in `cache`."""
    launches: list[AppendLaunch]
    launch_work_item_indices: IntArray
    """[launches]: the work item of each launch, ascending."""

    def get_work_item_cache(self, work_item_index: int) -> Bf16Array:
        return self.cache[
            self.work_item_row_bounds[work_item_index] : self.work_item_row_bounds[work_item_index + 1]
        ]


class _AppendSizes(NamedTuple):
    """Each field is [items], summed over the work item's launches."""

    entry_counts: IntArray
    update_row_counts: IntArray
    cache_row_counts: IntArray


def count_cache_rows(tiling: ScatterTiling) -> int:
    """B x H x V: the rows of one launch's destination."""
    return tiling.batch_size * tiling.outer_size * tiling.var_length


def estimate_append_bytes(work_items: WorkItems, deployment: Deployment) -> IntArray:
    """[items]: the memory needed to execute each work item's append."""
    sizes = _compute_append_sizes(_build_work_item_launches(work_items, deployment))
    _, row_width = get_cache_entry_shape(deployment.model, deployment.kv_layout)
    row_bytes = row_width * CACHE_ELEMENT_BYTES + _ROW_INDEX_BYTES
    # Updates exist three times (generated, stored, returned), and the cache twice (actual, expected).
    return np.asarray((3 * sizes.update_row_counts + 2 * sizes.cache_row_counts) * row_bytes)


def generate_appends(work_items: WorkItems, deployment: Deployment, seed: int) -> KvAppends:
    """Seeded caches, updates and start positions. Those of a work item do not depend on the other items."""
    work_item_launches = _build_work_item_launches(work_items, deployment)
    sizes = _compute_append_sizes(work_item_launches)
    entry_bounds = np.append(0, sizes.entry_counts.cumsum())
    update_bounds = np.append(0, sizes.update_row_counts.cumsum())
    cache_bounds = np.append(0, sizes.cache_row_counts.cumsum())
    _, row_width = get_cache_entry_shape(deployment.model, deployment.kv_layout)
    start_draws = np.empty(entry_bounds[-1], np.uint16)
    updates = np.empty((update_bounds[-1], row_width), np.uint16)
    caches = np.empty((cache_bounds[-1], row_width), np.uint16)

    work_item_keys = zip(*(column.tolist() for column in work_items.key_columns.values()), strict=True)
    for index, work_item_key in enumerate(work_item_keys):
        generator = np.random.SFC64([_RANDOM_STREAM, seed, *(value % 2**64 for value in work_item_key)])
        for array, bounds in (start_draws, entry_bounds), (updates, update_bounds), (caches, cache_bounds):
            _fill_random_bits(array[bounds[index] : bounds[index + 1]].ravel(), generator)

    launches = list(chain.from_iterable(work_item_launches))
    tilings = [launch.tiling for launch in launches]
    lengths = np.concatenate([np.zeros(0, np.int64), *(launch.lengths for launch in launches)])
    var_lengths = np.array([tiling.var_length for tiling in tilings], np.int64)
    max_starts = var_lengths.repeat([tiling.batch_size for tiling in tilings]) - lengths
    starts = start_draws % (max_starts + 1)
    return KvAppends(
        batch=build_scatter_batch(tilings, updates, starts, lengths, deployment.chip.vector_cores),
        cache=caches,
        work_item_row_bounds=cache_bounds,
        launches=launches,
        launch_work_item_indices=np.arange(len(work_items)).repeat(list(map(len, work_item_launches))),
    )


def finish_appends(appends: KvAppends, actor_slices: Iterable[ScatterSlices]) -> IntArray:
    """Write the actors' slices into the caches and verify them -> mismatch counts [items].

    A launch is one mismatch if its cache differs from plain slicing, or if a row that it updates was not
    written exactly once.
    """
    work_item_count = len(appends.work_item_row_bounds) - 1
    if not appends.launches:
        return np.zeros(work_item_count, np.int64)

    expected_cache = _compute_expected_cache(appends)
    write_counts = np.zeros(len(appends.launches), np.int64)
    is_row_written = np.zeros(len(expected_cache), np.bool_)
    for slices in actor_slices:
        appends.cache[slices.rows] = slices.values
        is_row_written[slices.rows] = True
        write_counts += slices.row_counts.sum(axis=1)

    launch_table = appends.batch.launches
    row_offsets = launch_table["var_row_offset"]
    token_counts = np.add.reduceat(appends.batch.lengths, launch_table["entry_offset"])
    expected_row_counts = token_counts * launch_table["outer_size"]
    written_row_counts = np.add.reduceat(is_row_written, row_offsets, dtype=np.int64)
    is_value_wrong = (appends.cache != expected_cache).ravel()
    is_mismatched = np.logical_or.reduceat(is_value_wrong, row_offsets * expected_cache.shape[1])
    is_mismatched |= (write_counts != expected_row_counts) | (written_row_counts != expected_row_counts)
    return np.bincount(appends.launch_work_item_indices[is_mismatched], minlength=work_item_count)


def _build_work_item_launches(work_items: WorkItems, deployment: Deployment) -> list[list[AppendLaunch]]:
    @cache
    def build_launches(token_count: int, request_count: int, device_id: int) -> list[AppendLaunch]:
        lengths = compute_request_lengths(token_count, request_count, work_items.device_count, device_id)
        return append_launches(deployment.model, deployment.chip, deployment.kv_layout, lengths)

    columns = work_items.token_counts, work_items.request_counts, work_items.device_ids
    return [build_launches(*arguments) for arguments in np.column_stack(columns).tolist()]


def _compute_append_sizes(work_item_launches: list[list[AppendLaunch]]) -> _AppendSizes:
    entry_counts, update_row_counts, cache_row_counts = np.zeros((3, len(work_item_launches)), np.int64)
    for work_item_index, launches in enumerate(work_item_launches):
        for launch in launches:
            entry_counts[work_item_index] += launch.tiling.batch_size
            update_row_counts[work_item_index] += launch.tiling.row_count
            cache_row_counts[work_item_index] += count_cache_rows(launch.tiling)
    return _AppendSizes(entry_counts, update_row_counts, cache_row_counts)


def _fill_random_bits(out: NDArray[np.uint16], generator: np.random.BitGenerator) -> None:
    """Fill `out` [n]. Values need not be finite, since an append only copies bits."""
    words = np.asarray(generator.random_raw(ceil_div(out.size, 4)))
    out[:] = words.view(np.uint16)[: out.size]


def _compute_expected_cache(appends: KvAppends) -> Bf16Array:
    """The reference: `appends.cache` after plain slice assignment, independent of the split across cores."""
    expected_cache = appends.cache.copy()
    starts = appends.batch.starts.tolist()
    entry_offset = cache_offset = update_offset = 0
    for launch in appends.launches:
        tiling = launch.tiling
        shape = (tiling.batch_size, tiling.outer_size, -1, tiling.inner_size)
        cache_end = cache_offset + count_cache_rows(tiling)
        update_end = update_offset + tiling.row_count
        var = expected_cache[cache_offset:cache_end].reshape(shape)
        updates = appends.batch.updates[update_offset:update_end].reshape(shape)
        for entry_index, length in enumerate(launch.lengths.tolist()):
            start = starts[entry_offset + entry_index]
            var[entry_index, :, start : start + length] = updates[entry_index, :, :length]
        entry_offset += tiling.batch_size
        cache_offset, update_offset = cache_end, update_end
    return expected_cache
