"""Modelled start and end times of the tiles of one matmul launch."""

from dataclasses import dataclass

import numpy as np

from aicore_kernels.group_list import Groups
from aicore_kernels.schedule.kernel import Kernel
from aicore_kernels.schedule.strips import schedule_strips, select_base_tile
from aicore_kernels.schedule.tiles import TileSchedule, build_tile_schedule
from moe_common.arrays import FloatArray
from moe_runner.chips.chip import Chip
from moe_runner.timing import model
from moe_runner.timing.launches import COLD_WEIGHTS, build_matmul_parameters, get_hardware_rates


@dataclass(frozen=True)
class TileTimes:
    """Times count from the start of the launch."""

    tiles: TileSchedule
    start_us: FloatArray
    """[tiles], as is `end_us`."""
    end_us: FloatArray
    work_start_us: float
    """When the launch cost has elapsed and the first tiles begin."""
    launch_end_us: float
    useful_us: float
    """Time of the useful multiply-accumulates at peak rate, as a mean over the cores."""
    padding_us: float
    """The same for padding and redundant tiles."""


def estimate_tile_times(
    chip: Chip,
    kernel: Kernel,
    groups: Groups,
    m: int,
    resident_bytes: float = COLD_WEIGHTS,
    *,
    has_swiglu: bool = False,
) -> TileTimes:
    """The timeline of one split-M launch whose x has `m` rows."""
    tiles = build_tile_schedule(kernel, groups, m)
    rates = get_hardware_rates(chip)
    parameters = build_matmul_parameters(kernel, resident_bytes, has_swiglu=has_swiglu)
    base_tile = select_base_tile(kernel, m, len(groups.sizes))
    core_metrics = np.empty((model.CORE_METRIC_COUNT, chip.cube_cores))
    metrics = np.empty(model.LAUNCH_METRIC_COUNT)
    model.estimate_launch_metrics(
        strips=schedule_strips(kernel, groups, m),
        group_sizes=groups.sizes,
        base_m=base_tile.m,
        base_n=base_tile.n,
        matmul=parameters[0],
        rates=rates,
        timing=chip.timing,
        core_metrics=core_metrics,
        metrics=metrics,
    )

    heights, widths = tiles["m1"] - tiles["m0"], tiles["n1"] - tiles["n0"]
    uncontended_us = model.estimate_uncontended_times(
        heights, widths, base_tile.n, parameters, rates, chip.timing
    )
    uncontended_end_us = np.cumsum(uncontended_us)
    first_tile_indices = np.arange(len(tiles)) - tiles["order"]
    uncontended_end_us -= (uncontended_end_us - uncontended_us)[first_tile_indices]

    # All active cores slow down equally, so one curve maps any core's uncontended time to launch time.
    active_core_metrics = core_metrics[:, core_metrics[model.CORE_TILE_COUNT] > 0]
    fill_drain_us = metrics[model.FILL_DRAIN_US]
    work_start_us = metrics[model.LAUNCH_COST_US]
    uncontended_totals_us = np.sort(np.append(active_core_metrics[model.CORE_UNCONTENDED_US], 0))
    contended_totals_us = np.sort(np.append(active_core_metrics[model.CORE_BUSY_US] - fill_drain_us, 0))
    contended_end_us = np.interp(uncontended_end_us, uncontended_totals_us, contended_totals_us)
    end_us = work_start_us + fill_drain_us + contended_end_us  # a core's first tile includes fill and drain
    return TileTimes(
        tiles=tiles,
        start_us=np.where(tiles["order"] > 0, np.roll(end_us, 1), work_start_us),
        end_us=end_us,
        work_start_us=work_start_us,
        launch_end_us=work_start_us + metrics[model.SPAN_US],
        useful_us=metrics[model.USEFUL_US],
        padding_us=max(metrics[model.PADDED_US] - metrics[model.USEFUL_US], 0.0),
    )
