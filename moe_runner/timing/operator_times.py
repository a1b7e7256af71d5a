"""Modelled device time of a work item's operators: an MLP's launches, and scatter_list."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aicore_kernels.schedule.kernel import CUBE_BLOCK_SIZE
from aicore_kernels.schedule.strips import check_tile_count
from moe_common.arrays import FloatArray, IntArray
from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import MatmulOperator, Scope, VectorOperator
from moe_runner.timing import model
from moe_runner.timing.components import WORK_ITEM_COMPONENTS, TimeComponent
from moe_runner.timing.launches import build_matmul_parameters, estimate_vector_time, get_hardware_rates

TIME_MODEL_VERSION = 2

BATCH_WORK_ITEM_COUNT = 4096
"""Work items that a thread estimates at once. Fixed, so that sums do not depend on the thread count."""


@dataclass(frozen=True)
class MlpTimes:
    """Arrays are [items] unless stated. Core times are means over the cube cores."""

    operator_us: dict[str, FloatArray]
    """Duration by operator name, in launch order, launch cost included."""
    component_us: dict[TimeComponent, FloatArray]
    """For each of `WORK_ITEM_COMPONENTS`; they add up to `time_us`."""
    busy_us: FloatArray
    """Time on tiles, waiting for their loads included."""
    matmul_us: FloatArray
    """Duration of the matmuls without launch cost. Core utilization is `busy_us / matmul_us`."""
    tile_counts: IntArray
    padded_row_counts: IntArray
    """Rows that the cube processes: each group rounded up to 16."""
    core_totals: FloatArray
    """[bins, `model.CORE_TOTAL_COUNT`, cores]: busy time, useful time and tiles, summed by bin."""

    @property
    def time_us(self) -> FloatArray:
        return np.asarray(sum(self.operator_us.values()))


@dataclass(frozen=True)
class ScatterTimes:
    time_us: FloatArray
    """[...]: duration of each launch, launch cost included."""
    launch_cost_us: FloatArray
    busy_us: FloatArray
    """[..., vector cores]."""


def estimate_mlp_times(
    deployment: Deployment,
    group_sizes: ArrayLike,
    *,
    bin_indices: ArrayLike | None = None,
    bin_count: int | None = None,
    scope: Scope = Scope.ROUTED,
    resident_bytes: float | None = None,
    is_dispatched: bool = False,
    thread_count: int | None = None,
) -> MlpTimes:
    """Estimate the operators of `scope` for work items whose group lists are `group_sizes` [items, slots].

    `group_sizes` is [items, 1] for `Scope.SHARED`. `bin_indices` [items] groups items for `core_totals`.
    `resident_bytes` is the size of all the weights that a device reads in a step, which stay in L2 if they
    fit; by default, those of its slots in every MoE layer of the model. If `is_dispatched`, the rows come
    from other devices. An operator that is fused into another launch takes no time.
    """
    group_sizes = np.asarray(group_sizes)
    work_item_count = len(group_sizes)
    bin_indices = (
        np.zeros(work_item_count, np.int64) if bin_indices is None else np.array(bin_indices, np.int64)
    )
    bin_count = int(bin_indices.max(initial=0)) + 1 if bin_count is None else bin_count
    _check_arguments(group_sizes, bin_indices, bin_count)
    if resident_bytes is None:
        resident_bytes = deployment.compute_resident_bytes(group_sizes.shape[1])

    def estimate_batch(start: int) -> tuple[int, MlpTimes]:
        batch = slice(start, start + BATCH_WORK_ITEM_COUNT)
        first_bin = int(bin_indices[batch].min(initial=bin_count - 1))
        sizes = group_sizes[batch].astype(np.int64, order="C")
        batch_bin_indices = bin_indices[batch] - first_bin
        return first_bin, _estimate_batch(
            deployment, scope, sizes, batch_bin_indices, resident_bytes, is_dispatched
        )

    starts = range(0, max(work_item_count, 1), BATCH_WORK_ITEM_COUNT)
    with ThreadPoolExecutor(thread_count or min(os.cpu_count() or 1, 16)) as pool:
        map_batches = pool.map if len(starts) > 1 else map  # a single batch needs no thread
        batches = list(map_batches(estimate_batch, starts))

    core_totals = np.zeros((bin_count, model.CORE_TOTAL_COUNT, deployment.chip.cube_cores))
    for first_bin, times in batches:
        core_totals[first_bin : first_bin + len(times.core_totals)] += times.core_totals
    return _concatenate_batches([times for _, times in batches], core_totals)


def _check_arguments(group_sizes: NDArray[np.integer], bin_indices: IntArray, bin_count: int) -> None:
    """The compiled loop checks no bounds."""
    if group_sizes.ndim != 2 or group_sizes.dtype.kind not in "iu" or group_sizes.min(initial=0) < 0:
        raise ValueError(
            f"group_sizes must be non-negative integers [items, slots], not {group_sizes.dtype} "
            f"{group_sizes.shape} with minimum {group_sizes.min(initial=0)}"
        )
    is_in_range = bin_indices.min(initial=0) >= 0 and bin_indices.max(initial=0) < bin_count
    if bin_indices.shape != (len(group_sizes),) or not is_in_range:
        raise ValueError(f"bin_indices must be {len(group_sizes)} integers from 0 to {bin_count - 1}")


def _estimate_batch(
    deployment: Deployment,
    scope: Scope,
    group_sizes: IntArray,
    bin_indices: IntArray,
    resident_bytes: float,
    is_dispatched: bool,
) -> MlpTimes:
    chip = deployment.chip
    work_item_count = len(group_sizes)
    row_counts = np.einsum("is->i", group_sizes)  # several times as fast as sum() over a short axis
    x_row_counts = deployment.get_buffer_row_counts(row_counts, scope)
    core_totals = np.zeros((bin_indices.max(initial=0) + 1, model.CORE_TOTAL_COUNT, chip.cube_cores))
    matmul_metrics = np.zeros((model.LAUNCH_METRIC_COUNT, work_item_count))
    vector_launch_us, vector_work_us = np.zeros((2, work_item_count))
    operator_us = {}
    fuses_swiglu = scope is Scope.ROUTED and deployment.fuses_swiglu
    fuses_quantization = is_dispatched and deployment.serving.server.fuses_quantization
    for operator in deployment.select_operators(scope):
        if isinstance(operator, MatmulOperator):
            kernel = operator.kernel
            if work_item_count:
                check_tile_count(kernel, group_sizes[row_counts.argmax()], x_row_counts.max())
            metrics = model.estimate_batch_metrics(
                kernel.tiling_rules,
                group_sizes,
                x_row_counts,
                build_matmul_parameters(
                    kernel, resident_bytes, has_swiglu=operator.name == "gate_up" and fuses_swiglu
                ),
                get_hardware_rates(chip),
                chip.timing,
                bin_indices,
                core_totals,
            ).T
            operator_us[operator.name] = metrics[model.LAUNCH_COST_US] + metrics[model.SPAN_US]
            matmul_metrics += metrics
        elif isinstance(operator, VectorOperator):
            if fuses_swiglu if operator.activation else fuses_quantization:
                operator_us[operator.name] = np.zeros(work_item_count)
                continue
            launch_cost_us, work_us = estimate_vector_time(
                chip, row_counts, operator.input_width, operator.output_row_bytes
            )
            operator_us[operator.name] = launch_cost_us + work_us
            vector_launch_us += launch_cost_us
            vector_work_us += work_us

    busy_us, matmul_us = matmul_metrics[model.BUSY_US], matmul_metrics[model.SPAN_US]
    useful_us, padded_us = matmul_metrics[model.USEFUL_US], matmul_metrics[model.PADDED_US]
    epilogue_us = matmul_metrics[model.VECTOR_US]
    component_us = {
        TimeComponent.COMPUTE: useful_us,
        TimeComponent.PADDING: padded_us - useful_us,
        TimeComponent.MEMORY: busy_us - padded_us - epilogue_us,
        TimeComponent.VECTOR: epilogue_us + vector_work_us,
        TimeComponent.LAST_WAVE: matmul_us - busy_us,
        TimeComponent.LAUNCH: matmul_metrics[model.LAUNCH_COST_US] + vector_launch_us,
    }
    padded_sizes = (group_sizes + CUBE_BLOCK_SIZE - 1) & -CUBE_BLOCK_SIZE  # `round_up` without a division
    return MlpTimes(
        operator_us=operator_us,
        # A difference of equal times can round to -1e-16.
        component_us={component: np.maximum(time_us, 0) for component, time_us in component_us.items()},
        busy_us=busy_us,
        matmul_us=matmul_us,
        tile_counts=matmul_metrics[model.TILE_COUNT].astype(np.int64),
        padded_row_counts=np.einsum("is->i", padded_sizes),
        core_totals=core_totals,
    )


def _concatenate_batches(batches: Sequence[MlpTimes], core_totals: FloatArray) -> MlpTimes:
    return MlpTimes(
        operator_us={
            name: np.concatenate([batch.operator_us[name] for batch in batches])
            for name in batches[0].operator_us
        },
        component_us={
            component: np.concatenate([batch.component_us[component] for batch in batches])
            for component in WORK_ITEM_COMPONENTS
        },
        busy_us=np.concatenate([batch.busy_us for batch in batches]),
        matmul_us=np.concatenate([batch.matmul_us for batch in batches]),
        tile_counts=np.concatenate([batch.tile_counts for batch in batches]),
        padded_row_counts=np.concatenate([batch.padded_row_counts for batch in batches]),
        core_totals=core_totals,
    )


def estimate_scatter_times(chip: Chip, core_bytes: ArrayLike) -> ScatterTimes:
    """Estimate scatter_list launches from the bytes that each vector core copies, [..., vector cores].

    No measurement validates this. It reuses the constants fitted on other operators.
    """
    copied_bytes, timing = np.asarray(core_bytes, np.float64), chip.timing
    active_core_counts = (copied_bytes > 0).sum(axis=-1)
    us_per_byte = (1 / chip.core_load_gbps + 1 / chip.core_store_gbps) / (1e3 * timing.load_efficiency)
    uncontended_us = np.where(copied_bytes > 0, timing.copy_us + copied_bytes * us_per_byte, 0.0)
    hbm_us = copied_bytes.sum(axis=-1) / (1e3 * chip.hbm_gbps * timing.hbm_efficiency)  # the cache is cold
    longest_us = uncontended_us.max(axis=-1, initial=0)
    duration_us = np.maximum(longest_us, hbm_us)
    slowdown = np.divide(duration_us, longest_us, out=np.ones_like(duration_us), where=longest_us > 0)
    launch_cost_us = timing.vector_launch_us + timing.core_start_us * active_core_counts
    return ScatterTimes(
        time_us=launch_cost_us + duration_us,
        launch_cost_us=launch_cost_us,
        busy_us=uncontended_us * slowdown[..., None],
    )
