"""Selects the work items to execute, from the token counts only: the chip and the tiles have no effect."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import IntArray
from moe_common.errors import InputError
from moe_runner.deployment.workload import Workload
from moe_workloads.traces.balance import compute_imbalance

DEFAULT_WORK_ITEM_COUNT = 8


def parse_work_item_count(execute: int | str | None) -> int | None:
    """The number of work items that `--execute` requests; None is all of them."""
    text = str(DEFAULT_WORK_ITEM_COUNT if execute is None else execute).strip().lower()
    if text == "all":
        return None
    if text.isdecimal():
        with suppress(ValueError):  # `int` limits the number of digits
            return int(text)
    raise InputError(f"--execute {execute} is not a number of items; give 0 or more, or all")


def select_work_items(
    workload: Workload, work_item_rows: NDArray[np.integer], work_item_count: int | None
) -> tuple[IntArray, IntArray, IntArray]:
    """The step, layer and device indices of `work_item_count` work items, in ascending order.

    `work_item_rows` [recorded (step, layer) pairs, devices] has the row counts. The extremes have priority.
    The rest are spaced evenly over the trace, with empty items only if there are too few others.
    """
    if work_item_count is None or work_item_count >= work_item_rows.size:
        work_item_indices = np.arange(work_item_rows.size)
    elif work_item_count == 0:
        work_item_indices = np.arange(0)
    else:
        work_item_indices = np.array(_find_extreme_work_items(workload, work_item_rows)[:work_item_count])
        is_empty = work_item_rows.ravel() == 0
        for is_candidate in ~is_empty, is_empty:
            is_candidate[work_item_indices] = False
            added_indices = _sample_evenly(
                np.flatnonzero(is_candidate), work_item_count - len(work_item_indices)
            )
            work_item_indices = np.sort(np.append(work_item_indices, added_indices))
    step_indices, layer_indices = np.nonzero(workload.trace.recorded)
    pair_indices, device_ids = np.divmod(work_item_indices, workload.device_count)
    return step_indices[pair_indices], layer_indices[pair_indices], device_ids


def _find_extreme_work_items(workload: Workload, work_item_rows: NDArray[np.integer]) -> list[int]:
    """Up to three distinct flat indices into `work_item_rows`, by priority.

    They are the item with the most rows, the device with the most rows where device imbalance is highest,
    and the device with the largest group where expert imbalance is highest.
    """
    device_count = workload.device_count
    step_indices, layer_indices = np.nonzero(workload.trace.recorded)

    device_peak_pair = np.nan_to_num(compute_imbalance(work_item_rows)).argmax()
    busiest_device = work_item_rows[device_peak_pair].argmax()

    expert_imbalance = np.nan_to_num(compute_imbalance(workload.trace.counts))
    expert_peak_pair = expert_imbalance[step_indices, layer_indices].argmax()
    peak_work_items = workload.build_work_items(
        np.full(device_count, step_indices[expert_peak_pair]),
        np.full(device_count, layer_indices[expert_peak_pair]),
        np.arange(device_count),
    )
    largest_group_device = peak_work_items.group_sizes.max(axis=1).argmax()

    work_item_indices = (
        work_item_rows.argmax(),
        device_peak_pair * device_count + busiest_device,
        expert_peak_pair * device_count + largest_group_device,
    )
    return list(dict.fromkeys(map(int, work_item_indices)))


def _sample_evenly(values: IntArray, max_count: int) -> IntArray:
    """The midpoints of up to `max_count` equal segments of `values`."""
    count = min(max_count, len(values))
    return values[(2 * np.arange(count) + 1) * len(values) // max(1, 2 * count)]
