"""Modelled time of work items: routed experts, non-routed operators, dispatch and combine."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_common.arrays import FloatArray, IntArray, divide_or_zero
from moe_runner.deployment.workload import Workload, WorkloadChunk
from moe_runner.timing.exchange import estimate_exchange_times
from moe_runner.timing.non_routed import NonRoutedTimes
from moe_runner.timing.operator_times import MlpTimes, estimate_mlp_times

WorkItemMetrics = dict[str, NDArray[Any]]
"""Column name -> [pairs, devices]."""


@dataclass(frozen=True)
class ChunkTimes:
    """Arrays are [pairs, devices] unless stated."""

    chunk: WorkloadChunk
    routed: MlpTimes
    """[pairs x devices], with one bin for each device."""
    non_routed: NonRoutedTimes
    shard_indices: IntArray
    """Each work item's index in `non_routed`."""
    row_counts: IntArray
    item_us: FloatArray
    shared_expert_us: FloatArray
    """[pairs], as are the next two."""
    dispatch_us: FloatArray
    """Without the part that overlaps with computation, as is `combine_us`."""
    combine_us: FloatArray


def estimate_chunk_times(workload: Workload, non_routed: NonRoutedTimes, chunk: WorkloadChunk) -> ChunkTimes:
    pair_count, device_count, slot_count = chunk.group_sizes.shape
    routed = estimate_mlp_times(
        workload.deployment,
        chunk.group_sizes.reshape(-1, slot_count),
        bin_indices=np.tile(np.arange(device_count), pair_count),
        bin_count=device_count,
        is_dispatched=device_count > 1,
    )
    shard_indices = non_routed.get_shard_indices(chunk.step_indices, chunk.layer_indices)
    row_counts = np.einsum("pds->pd", chunk.group_sizes)
    item_us = routed.time_us.reshape(pair_count, device_count) + non_routed.time_us[shard_indices]
    shared_expert_us = non_routed.estimate_shared_expert_us(workload.deployment)[shard_indices[:, 0]]
    dispatch_us, combine_us = estimate_exposed_exchange_times(
        workload, chunk, row_counts, item_us.max(axis=1), shared_expert_us
    )
    return ChunkTimes(
        chunk=chunk,
        routed=routed,
        non_routed=non_routed,
        shard_indices=shard_indices,
        row_counts=row_counts,
        item_us=item_us,
        shared_expert_us=shared_expert_us,
        dispatch_us=dispatch_us,
        combine_us=combine_us,
    )


def estimate_exposed_exchange_times(
    workload: Workload,
    chunk: WorkloadChunk,
    row_counts: ArrayLike,
    item_us: FloatArray,
    shared_expert_us: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """The parts [pairs] of dispatch and combine that nothing overlaps. The slowest item takes `item_us`."""
    batches = workload.batches.select_steps(chunk.step_indices)
    dispatch_us, combine_us = estimate_exchange_times(workload.deployment, row_counts, batches.is_prefill)
    overlaps = batches.overlaps
    concurrent_us = np.select(
        [overlaps == "microbatch", overlaps == "multi_stream"], [item_us, shared_expert_us]
    )
    overlapped_fraction = np.minimum(divide_or_zero(concurrent_us, dispatch_us + combine_us), 1)
    exposed_fraction = 1 - batches.serving.server.overlap_efficiency * overlapped_fraction
    return exposed_fraction * dispatch_us, exposed_fraction * combine_us


def compute_work_item_metrics(times: ChunkTimes) -> WorkItemMetrics:
    """The time components and counts of each work item, non-routed operators included."""
    routed, shared = times.routed, times.non_routed.shared
    shard_indices = times.shard_indices
    shape = shard_indices.shape
    metrics: WorkItemMetrics = {
        component.column: routed.component_us[component].reshape(shape) + shard_us[shard_indices]
        for component, shard_us in times.non_routed.component_us.items()
    }
    for column, values in _get_matmul_metrics(routed).items():
        metrics[column] = values.reshape(shape)
    if shared is not None:
        for column, values in _get_matmul_metrics(shared).items():
            metrics[column] = metrics[column] + values[shard_indices]
    return metrics | {
        "assignments": times.row_counts,
        "padded_rows": routed.padded_row_counts.reshape(shape),
        "active_experts": np.einsum("pds->pd", times.chunk.group_sizes > 0, dtype=np.int64),
    }


def _get_matmul_metrics(times: MlpTimes) -> dict[str, NDArray[Any]]:
    return {"busy_us": times.busy_us, "matmul_us": times.matmul_us, "tiles": times.tile_counts}
