"""The time of one matmul launch, from its tiles on its cores. docs/time-model.md has the equations.

Each core first gets its uncontended time, as if no other core used the HBM. Contention then slows all active
cores equally, and decreases as cores finish. Last comes the pipeline fill and drain, which overlaps with
nothing: a core's first load, and its last store and epilogue.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.jit import cached_jit
from aicore_kernels.schedule.kernel import TilingRules
from aicore_kernels.schedule.strips import (
    COLUMNS,
    COUNT,
    POSITION,
    REDUNDANT,
    ROWS,
    STRIDE,
    STRIP_FIELD_COUNT,
    plan_strips,
    select_tile_shape,
)
from moe_common.arrays import FloatArray, IntArray
from moe_runner.chips.constants import Timing
from moe_runner.timing.launches import CLEARED_CACHE, HardwareRates

compiled = cached_jit()
inlined = cached_jit(inline="always")

MatmulParameters = np.record
"""One element of `launches.MATMUL_PARAMETERS`."""

# Indices of a launch's metrics.
LAUNCH_COST_US = 0
SPAN_US = 1  # busy time of the slowest core
BUSY_US = 2  # mean over the cores, as are the next three
USEFUL_US = 3
PADDED_US = 4
VECTOR_US = 5
TILE_COUNT = 6
FILL_DRAIN_US = 7  # of one core
LAUNCH_METRIC_COUNT = 8

# Rows of the per-core metrics. The last two are scratch space, in ascending order of uncontended time.
CORE_BUSY_US = 0
CORE_USEFUL_US = 1
CORE_TILE_COUNT = 2
CORE_UNCONTENDED_US = 3
_SORTED_UNCONTENDED_US = 4
_SORTED_CONTENDED_US = 5
CORE_METRIC_COUNT = 6
CORE_TOTAL_COUNT = 3
"""Number of leading rows that are summed over launches."""

CUBE_BITS_PER_CYCLE = 16 * 16 * 256
"""Multiply-accumulates per cycle, times the operand's bits: the cube's block is 16 x 16 x 32 bytes."""
BLOCK_SCALE_CYCLES = 2 / 128
"""For each element and block of K: a multiply and an add, on two vector cores of 64 fp32 lanes."""
BLOCK_SCALE_STALL = 0.25
"""An assumption, since no block-scaled kernel has a published time."""
COPY_BYTES = 512
"""Bytes along K in one copy into L1: 256 16-bit or 512 8-bit elements, as in the published tilings."""


class TileCost(NamedTuple):
    uncontended_us: float
    vector_us: float
    """The part of `uncontended_us` that vector work adds."""
    padded_us: float
    """Cube time at peak rate."""
    loaded_bytes: float
    fill_drain_copy_us: float
    """The first load and the last store, which are exposed only in a core's first and last tile."""
    drain_epilogue_us: float


@inlined
def _compute_overlapped_time(first_us: float, second_us: float, stall: float) -> float:
    """Duration of two concurrent activities: the longer, plus a stall that is quadratic in the shorter."""
    longer_us, shorter_us = max(first_us, second_us), min(first_us, second_us)
    return longer_us + stall * shorter_us * shorter_us / longer_us


@inlined
def _estimate_tile_cost(
    height: int, width: int, base_n: int, matmul: MatmulParameters, rates: HardwareRates, timing: Timing
) -> TileCost:
    row_bytes, clock_mhz = matmul.operand_row_bytes, rates.clock_mhz
    padded_area = ((height + 15) & -16) * ((width + 15) & -16)
    padded_us = padded_area * np.ceil(matmul.k * matmul.operand_bits / 256) * (1 / (256 * clock_mhz))

    x_row_count = height * np.ceil(width / base_n)  # a widened tile loads x again for each `base_n` columns
    weight_row_count = width * matmul.weight_size_ratio  # in units of a row of x
    loaded_row_count = x_row_count + weight_row_count
    misaligned_row_count = x_row_count * matmul.x_misalignment + weight_row_count * matmul.weight_misalignment
    effective_row_count = loaded_row_count + timing.unaligned_load * misaligned_row_count
    load_efficiency = timing.wide_load_efficiency if matmul.operand_bits == 16 else timing.load_efficiency
    load_bytes_per_us = rates.load_bytes_per_us * load_efficiency
    load_us = row_bytes * (effective_row_count / load_bytes_per_us + timing.copy_us / COPY_BYTES)
    store_bytes_per_us = rates.store_bytes_per_us * timing.load_efficiency
    store_us = height * width * (matmul.output_element_bytes / store_bytes_per_us)
    cube_core_us = max(padded_us / timing.cube_efficiency, load_us, store_us)

    dequantize_cycles = matmul.has_dequantization * timing.epilogue_cycles
    swiglu_cycles = matmul.has_swiglu * timing.vector_cycles / 2
    epilogue_us = height * width * ((dequantize_cycles + swiglu_cycles) / clock_mhz)
    block_scaling_us = height * width * (matmul.scale_block_count * BLOCK_SCALE_CYCLES / clock_mhz)
    main_loop_us = _compute_overlapped_time(cube_core_us, block_scaling_us, BLOCK_SCALE_STALL)
    uncontended_us = _compute_overlapped_time(main_loop_us, epilogue_us, timing.stall)

    base_fraction = min(base_n / width, 1.0)
    first_load_us = load_us * min(COPY_BYTES / row_bytes, 1.0)
    return TileCost(
        uncontended_us=uncontended_us,
        vector_us=uncontended_us - cube_core_us,
        padded_us=padded_us,
        loaded_bytes=loaded_row_count * row_bytes,
        fill_drain_copy_us=base_fraction * (first_load_us + store_us),
        drain_epilogue_us=base_fraction * epilogue_us,
    )


@inlined
def _estimate_hbm_time(
    group_sizes: IntArray,
    base_m: int,
    base_n: int,
    loaded_bytes: float,
    matmul: MatmulParameters,
    rates: HardwareRates,
    timing: Timing,
) -> float:
    """Microseconds for a launch's HBM traffic when the cores saturate the HBM."""
    row_count = active_expert_count = weight_reread_count = 0
    for size in group_sizes:
        row_count += size
        active_expert_count += size > 0
        weight_reread_count += (size > base_m) + (size > 2 * base_m) + (size > 3 * base_m)
    weight_bytes = matmul.n * matmul.operand_row_bytes * matmul.weight_size_ratio
    x_bytes = row_count * matmul.operand_row_bytes
    y_bytes = row_count * matmul.n * matmul.output_element_bytes
    usable_l2_bytes = timing.l2_usable * rates.l2_bytes
    is_cache_cleared = matmul.resident_bytes == CLEARED_CACHE

    # Weights stay in L2 until the next step if all of the device's fit, and always miss at twice that size.
    weight_miss_rate = min(max((matmul.resident_bytes + x_bytes + y_bytes) / usable_l2_bytes - 1, 0.0), 1.0)
    weight_read_count = active_expert_count + timing.reread_miss * weight_reread_count
    hbm_bytes = weight_miss_rate * weight_bytes * weight_read_count

    # The previous operator wrote x, which stays in L2 as far as it fits.
    x_miss_rate = min((x_bytes + y_bytes) / usable_l2_bytes, weight_miss_rate)
    hbm_bytes += (1.0 if is_cache_cleared else x_miss_rate) * (x_bytes + timing.write_miss * y_bytes)
    x_reread_count = min(np.ceil(matmul.n / base_n) - 1, 3)
    hbm_bytes += x_miss_rate * x_bytes * timing.reread_miss * x_reread_count

    group_bytes = weight_bytes + (x_bytes + y_bytes) / active_expert_count
    spilled_fraction = max(1 - usable_l2_bytes / group_bytes, 0.0)
    reloaded_bytes = loaded_bytes - active_expert_count * weight_bytes - x_bytes
    hbm_bytes += timing.spill_miss * spilled_fraction * reloaded_bytes
    if is_cache_cleared and matmul.is_dense:
        hbm_bytes += min(hbm_bytes, timing.l2_dirty * rates.l2_bytes)
    efficiency = timing.hbm_efficiency if matmul.is_integer else timing.float_hbm_efficiency
    if matmul.operand_bits == 16:
        efficiency = timing.wide_hbm_efficiency
    return float(hbm_bytes / (rates.hbm_bytes_per_us * efficiency))


@inlined
def _assign_tiles(
    core_metrics: FloatArray,
    position: int,
    stride: int,
    tile_count: int,
    uncontended_us: float,
    useful_us: float,
) -> None:
    """Add a strip's tiles to the metrics of their cores. The times are those of one tile."""
    core_count = core_metrics.shape[1]
    first_core = int(np.int64(np.uint32(position) % np.uint32(core_count)))
    if stride == 1:  # the common case, as one branch-free pass that vectorizes
        full_wave_count = tile_count // core_count if tile_count >= core_count else 0
        end_core = first_core + tile_count - full_wave_count * core_count
        for core in range(core_count):
            is_in_last_wave = ((core >= first_core) & (core < end_core)) | (core < end_core - core_count)
            core_tile_count = float(full_wave_count + 1) if is_in_last_wave else float(full_wave_count)
            core_metrics[CORE_UNCONTENDED_US, core] += core_tile_count * uncontended_us
            core_metrics[CORE_USEFUL_US, core] += core_tile_count * useful_us
            core_metrics[CORE_TILE_COUNT, core] += core_tile_count
        return
    next_core = first_core
    for _ in range(tile_count):
        core_metrics[CORE_UNCONTENDED_US, next_core] += uncontended_us
        core_metrics[CORE_USEFUL_US, next_core] += useful_us
        core_metrics[CORE_TILE_COUNT, next_core] += 1
        next_core += stride
        while next_core >= core_count:
            next_core -= core_count


@inlined
def _apply_hbm_contention(core_metrics: FloatArray, hbm_demand: float, stall: float) -> None:
    """Compute busy times from uncontended times. One active core needs `hbm_demand` of the HBM bandwidth."""
    core_count = core_metrics.shape[1]
    # Rank sort. Until the last loop, the row CORE_BUSY_US stores each core's rank.
    for core in range(core_count):
        uncontended_us = core_metrics[CORE_UNCONTENDED_US, core]
        if core and uncontended_us == core_metrics[CORE_UNCONTENDED_US, core - 1]:
            core_metrics[CORE_BUSY_US, core] = core_metrics[CORE_BUSY_US, core - 1]
            continue
        rank = 0
        for other_core in range(core_count):
            rank += core_metrics[CORE_UNCONTENDED_US, other_core] < uncontended_us
        core_metrics[_SORTED_UNCONTENDED_US, rank] = uncontended_us
        core_metrics[CORE_BUSY_US, core] = rank
    contended_us = previous_us = 0.0
    for rank in range(core_count):
        uncontended_us = core_metrics[_SORTED_UNCONTENDED_US, rank]
        if uncontended_us > previous_us:  # tied cores have one rank, and the ranks that they skip stay 0
            slowdown = _compute_overlapped_time(1.0, (core_count - rank) * hbm_demand, stall)
            contended_us += (uncontended_us - previous_us) * slowdown
            previous_us = uncontended_us
        core_metrics[_SORTED_CONTENDED_US, rank] = contended_us
    for core in range(core_count):
        rank = int(core_metrics[CORE_BUSY_US, core])
        core_metrics[CORE_BUSY_US, core] = core_metrics[_SORTED_CONTENDED_US, rank]


@inlined
def _estimate_launch_cost(matmul: MatmulParameters, timing: Timing, active_core_count: float) -> float:
    launch_cost_us = timing.dense_launch_us if matmul.is_dense else timing.grouped_launch_us
    if matmul.has_swiglu:
        launch_cost_us += timing.fused_launch_us
    if matmul.has_dequantization or matmul.scale_block_count or matmul.has_swiglu:
        launch_cost_us += 2 * active_core_count * timing.core_start_us  # two vector cores per cube core
    return launch_cost_us


@compiled
def estimate_launch_metrics(
    strips: IntArray,
    group_sizes: IntArray,
    base_m: int,
    base_n: int,
    matmul: MatmulParameters,
    rates: HardwareRates,
    timing: Timing,
    core_metrics: FloatArray,
    metrics: FloatArray,
) -> None:
    """Fill `core_metrics` [CORE_METRIC_COUNT, cores] and `metrics` [LAUNCH_METRIC_COUNT] for one launch."""
    core_metrics.fill(0.0)
    element_us = matmul.k * matmul.operand_bits / (CUBE_BITS_PER_CYCLE * rates.clock_mhz)
    # Sums over all tiles.
    uncontended_us = useful_us = padded_us = vector_us = fill_drain_copy_us = drain_epilogue_us = 0.0
    loaded_bytes = total_tile_count = 0.0
    cost = TileCost(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    height = width = 0
    for i in range(len(strips)):
        if strips[i, ROWS] != height or strips[i, COLUMNS] != width:
            height, width = strips[i, ROWS], strips[i, COLUMNS]
            cost = _estimate_tile_cost(height, width, base_n, matmul, rates, timing)
        position, stride, tile_count = strips[i, POSITION], strips[i, STRIDE], strips[i, COUNT]
        tile_useful_us = 0.0 if strips[i, REDUNDANT] else height * width * element_us
        _assign_tiles(core_metrics, position, stride, tile_count, cost.uncontended_us, tile_useful_us)
        uncontended_us += tile_count * cost.uncontended_us
        useful_us += tile_count * tile_useful_us
        padded_us += tile_count * cost.padded_us
        vector_us += tile_count * cost.vector_us
        loaded_bytes += tile_count * cost.loaded_bytes
        fill_drain_copy_us += tile_count * cost.fill_drain_copy_us
        drain_epilogue_us += tile_count * cost.drain_epilogue_us
        total_tile_count += tile_count

    span_us = busy_us = fill_drain_us = active_core_count = 0.0
    if total_tile_count:
        hbm_us = _estimate_hbm_time(group_sizes, base_m, base_n, loaded_bytes, matmul, rates, timing)
        _apply_hbm_contention(core_metrics, hbm_us / uncontended_us, timing.stall)
        fill_drain_us = (fill_drain_copy_us + drain_epilogue_us) / total_tile_count  # of the mean tile
        for core in range(rates.core_count):
            if core_metrics[CORE_TILE_COUNT, core]:
                core_metrics[CORE_BUSY_US, core] += fill_drain_us
                span_us = max(span_us, core_metrics[CORE_BUSY_US, core])
                busy_us += core_metrics[CORE_BUSY_US, core]
                active_core_count += 1
        vector_us += active_core_count * drain_epilogue_us / total_tile_count

    metrics[LAUNCH_COST_US] = _estimate_launch_cost(matmul, timing, active_core_count)
    metrics[SPAN_US] = span_us
    metrics[BUSY_US] = busy_us / rates.core_count
    metrics[USEFUL_US] = useful_us / rates.core_count
    metrics[PADDED_US] = padded_us / rates.core_count
    metrics[VECTOR_US] = vector_us / rates.core_count
    metrics[TILE_COUNT] = total_tile_count
    metrics[FILL_DRAIN_US] = fill_drain_us


@compiled
def estimate_batch_metrics(
    rules: TilingRules,
    group_sizes: IntArray,
    x_row_counts: IntArray,
    parameters: NDArray[np.void],
    rates: HardwareRates,
    timing: Timing,
    bin_indices: IntArray,
    core_totals: FloatArray,
) -> FloatArray:
    """Schedule one kernel on `group_sizes` [launches, entries] -> metrics [launches, LAUNCH_METRIC_COUNT].

    Each launch's busy time, useful time and tiles are added to `core_totals` [bins, CORE_TOTAL_COUNT, cores].
    """
    launch_count, entry_count = group_sizes.shape
    metrics = np.empty((launch_count, LAUNCH_METRIC_COUNT))
    core_metrics = np.empty((CORE_METRIC_COUNT, rates.core_count))
    expert_ids = np.arange(entry_count)
    strip_buffer = np.empty((0, STRIP_FIELD_COUNT), np.int64)
    for i in range(launch_count):
        sizes = group_sizes[i]
        strip_buffer, strip_count = plan_strips(rules, expert_ids, sizes, x_row_counts[i], strip_buffer)
        strips = strip_buffer[:strip_count]
        base_m, base_n, _ = select_tile_shape(rules, x_row_counts[i], entry_count)
        estimate_launch_metrics(
            strips, sizes, base_m, base_n, parameters[0], rates, timing, core_metrics, metrics[i]
        )
        bin_totals = core_totals[bin_indices[i]]
        for row in range(CORE_TOTAL_COUNT):
            for core in range(rates.core_count):
                bin_totals[row, core] += core_metrics[row, core]
    return metrics


@compiled
def estimate_scheduled_durations(
    all_strips: IntArray,
    all_group_sizes: IntArray,
    matmul_index: NDArray[np.void],
    parameters: NDArray[np.void],
    rates: HardwareRates,
    timing: Timing,
) -> FloatArray:
    """Microseconds [launches] of different kernels that are already scheduled, for the iterations of a fit.

    `matmul_index` [launches] of `MATMUL_INDEX` locates each launch in `all_strips` and `all_group_sizes`.
    """
    durations_us = np.empty(len(matmul_index))
    metrics = np.empty(LAUNCH_METRIC_COUNT)
    core_metrics = np.empty((CORE_METRIC_COUNT, rates.core_count))
    for i in range(len(matmul_index)):
        entry = matmul_index[i]
        strips = all_strips[entry["strip_start"] : entry["strip_end"]]
        group_sizes = all_group_sizes[entry["size_start"] : entry["size_end"]]
        base_m, base_n = entry["base_m"], entry["base_n"]
        estimate_launch_metrics(
            strips, group_sizes, base_m, base_n, parameters[i], rates, timing, core_metrics, metrics
        )
        durations_us[i] = metrics[LAUNCH_COST_US] + metrics[SPAN_US]
    return durations_us


@compiled
def estimate_uncontended_times(
    heights: IntArray,
    widths: IntArray,
    base_n: int,
    parameters: NDArray[np.void],
    rates: HardwareRates,
    timing: Timing,
) -> FloatArray:
    """Microseconds [tiles] that each tile of one launch takes without HBM contention."""
    times_us = np.empty(len(heights))
    for i in range(len(heights)):
        cost = _estimate_tile_cost(heights[i], widths[i], base_n, parameters[0], rates, timing)
        times_us[i] = cost.uncontended_us
    return times_us
