"""Estimates every work item of a trace, and sums the times by (step, layer), by device and by core."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from moe_common.arrays import BoolArray, FloatArray, IntArray, divide_or_zero
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import Placement, PlacementPeriod
from moe_runner.deployment.workload import Workload
from moe_runner.timing import model
from moe_runner.timing.components import COMPONENT_COLUMNS, WORK_ITEM_COMPONENTS, TimeComponent
from moe_runner.timing.non_routed import NonRoutedTimes, estimate_non_routed_times
from moe_runner.timing.work_item_times import (
    ChunkTimes,
    WorkItemMetrics,
    compute_work_item_metrics,
    estimate_chunk_times,
    estimate_exposed_exchange_times,
)
from moe_workloads.traces.balance import compute_imbalance
from moe_workloads.traces.trace import Trace

IMBALANCE_COLUMNS = ("expert_imbalance", "device_imbalance", "time_imbalance")
_CORE_TIME_COLUMNS = (*COMPONENT_COLUMNS, "busy_us", "matmul_us")
_COUNT_COLUMNS = ("tiles", "assignments", "padded_rows", "active_experts")


@dataclass(frozen=True)
class TraceTimes:
    """`runs.schema` describes the columns."""

    layer_times: pd.DataFrame
    """A row for each recorded step and layer. Core times are means over the devices and their cores."""
    devices: pd.DataFrame
    cores: pd.DataFrame
    vector_cores: pd.DataFrame
    work_item_row_counts: NDArray[np.int32]
    """[rows of `layer_times`, devices]: the assignments of each work item."""

    @property
    def time_us(self) -> float:
        return float(self.layer_times["time_us"].sum())

    def compute_summary(self) -> dict[str, Any]:
        return summarize_layer_times(self.layer_times)


def summarize_layer_times(layer_times: pd.DataFrame) -> dict[str, Any]:
    """Summary metrics of any rows of `TraceTimes.layer_times`. The fractions in `breakdown` sum to 1."""
    totals = layer_times[["time_us", "balanced_us", *_CORE_TIME_COLUMNS]].sum()
    assignment_count = int(layer_times["assignments"].sum())
    padded_row_count = int(layer_times["padded_rows"].sum())
    step_count = int(layer_times["step"].nunique())
    imbalances = layer_times[list(IMBALANCE_COLUMNS)].mean().fillna(1.0)
    return {
        "steps": step_count,
        "layers": int(layer_times["layer"].nunique()),
        "tokens": int(layer_times.groupby("step")["tokens"].max().sum()),
        "assignments": assignment_count,
        **{column: float(imbalances[column]) for column in IMBALANCE_COLUMNS},
        "busy_share": float(divide_or_zero(totals["busy_us"], totals["time_us"])),
        "core_utilization": float(divide_or_zero(totals["busy_us"], totals["matmul_us"])),
        "mac_efficiency": float(divide_or_zero(totals["compute_us"], totals["time_us"])),
        "padded_row_share": float(divide_or_zero(padded_row_count - assignment_count, padded_row_count)),
        "time_us": float(totals["time_us"]),
        "step_us": float(divide_or_zero(totals["time_us"], step_count)),
        "balanced_us": float(totals["balanced_us"]),
        "breakdown": {
            component.value: float(divide_or_zero(totals[component.column], totals["time_us"]))
            for component in TimeComponent
        },
    }


def estimate_trace_times(
    trace: Trace,
    deployment: Deployment,
    placement: Placement | Sequence[PlacementPeriod],
    *,
    replica_rule: str = "even",
) -> TraceTimes:
    """Estimate a trace under one placement, or under the periods that `plan_rebalancing` gives."""
    if isinstance(placement, Placement):
        placement = [PlacementPeriod(slice(0, trace.steps), placement)]
    return estimate_workload_times(Workload(trace, deployment, periods=placement, replica_rule=replica_rule))


def estimate_workload_times(
    workload: Workload,
    pairs: BoolArray | None = None,
    devices: IntArray | None = None,
    advance_progress: Callable[[float], None] = lambda pair_count: None,
) -> TraceTimes:
    """Estimate the selected (step, layer) `pairs` [steps, layers]; by default all that were recorded.

    With `devices` (ascending), core times and counts are those of these devices. Layer times and imbalances
    always cover all devices.
    """
    pairs = workload.trace.recorded if pairs is None else pairs
    device_count = workload.device_count
    non_routed = estimate_non_routed_times(workload, pairs)
    device_totals: dict[str, FloatArray] = defaultdict(lambda: np.zeros(device_count))
    core_totals = np.zeros((device_count, model.CORE_TOTAL_COUNT, workload.deployment.chip.cube_cores))
    device_selection = slice(None) if devices is None else devices
    layer_columns = []
    work_item_row_counts = []
    for chunk in workload.iterate_chunks(pairs):
        times = estimate_chunk_times(workload, non_routed, chunk)
        metrics = compute_work_item_metrics(times)
        columns = _compute_layer_columns(workload, times, metrics, device_selection)
        layer_columns.append(columns)
        for column, values in metrics.items():
            device_totals[column] += values.sum(axis=0)
        slowest_devices = columns["slowest_device"][times.row_counts.any(axis=1)]
        device_totals["slowest_count"] += np.bincount(slowest_devices, minlength=device_count)
        core_totals += times.routed.core_totals
        work_item_row_counts.append(times.row_counts.astype(np.int32))
        advance_progress(len(chunk.step_indices))

    shard_counts = _count_shards(non_routed, pairs)
    if non_routed.shared is not None:
        core_totals += np.tensordot(shard_counts, non_routed.shared.core_totals, axes=1)
    layer_times = pd.DataFrame(
        {name: np.concatenate([columns[name] for columns in layer_columns]) for name in layer_columns[0]}
    )
    cores = _build_cube_core_table(core_totals, device_totals["matmul_us"], layer_times["time_us"].sum())
    return TraceTimes(
        layer_times=layer_times,
        devices=_select_devices(_build_device_table(device_totals, layer_times), devices),
        cores=_select_devices(cores, devices),
        vector_cores=_select_devices(_build_vector_core_table(non_routed, shard_counts), devices),
        work_item_row_counts=np.concatenate(work_item_row_counts),
    )


def _count_shards(non_routed: NonRoutedTimes, pairs: BoolArray) -> FloatArray:
    """[devices, shards]: the number of `pairs` in which each device runs each shard."""
    device_count = non_routed.shard_indices.shape[1]
    shard_counts = np.zeros((device_count, len(non_routed.kv_token_counts)))
    batch_counts = np.bincount(non_routed.batch_indices[pairs])
    np.add.at(shard_counts, (np.arange(device_count), non_routed.shard_indices), batch_counts[:, None])
    return shard_counts


def _compute_layer_columns(
    workload: Workload, times: ChunkTimes, metrics: WorkItemMetrics, devices: slice | IntArray
) -> dict[str, NDArray[Any]]:
    """A chunk's rows of `TraceTimes.layer_times`, as columns [pairs]."""
    trace = workload.trace
    step_indices, layer_indices = times.chunk.step_indices, times.chunk.layer_indices
    slowest_item_us, mean_work_item_us = times.item_us.max(axis=1), times.item_us.mean(axis=1)
    communication_us = times.dispatch_us + times.combine_us
    layer_us = communication_us + slowest_item_us
    balanced_counts = np.broadcast_to(times.row_counts.mean(axis=1, keepdims=True), times.row_counts.shape)
    balanced_us = mean_work_item_us + sum(
        estimate_exposed_exchange_times(
            workload, times.chunk, balanced_counts, mean_work_item_us, times.shared_expert_us
        )
    )

    # Tiny batches usually tie. The tie-break rotates, or device 0 would look like a straggler.
    rotations = (step_indices + layer_indices)[:, None]
    priorities = (np.arange(workload.device_count) + rotations) % workload.device_count
    slowest_device = np.where(times.item_us == slowest_item_us[:, None], priorities, -1).argmax(axis=1)

    core_times = {
        column: metrics[column][:, devices].mean(axis=1) for column in _CORE_TIME_COLUMNS if column in metrics
    }
    core_times["waiting_us"] = np.maximum(slowest_item_us - times.item_us[:, devices].mean(axis=1), 0)
    core_times["communication_us"] = communication_us
    has_tokens = times.row_counts.any(axis=1)
    return {
        "step": trace.step_ids[step_indices],
        "layer": trace.layer_ids[layer_indices],
        "phase": trace.phases.astype(object)[step_indices],  # references, since a label may be long
        "tokens": workload.token_counts[step_indices, layer_indices],
        "expert_imbalance": compute_imbalance(trace.counts[step_indices, layer_indices]),
        "device_imbalance": compute_imbalance(times.row_counts),
        "time_imbalance": np.where(has_tokens, divide_or_zero(slowest_item_us, mean_work_item_us), np.nan),
        "slowest_device": slowest_device,
        "time_us": layer_us,
        "balanced_us": np.minimum(balanced_us, layer_us),
        "dispatch_us": times.dispatch_us,
        "slowest_item_us": slowest_item_us,
        "combine_us": times.combine_us,
        **{column: core_times[column] for column in _CORE_TIME_COLUMNS},
        **{column: metrics[column][:, devices].sum(axis=1) for column in _COUNT_COLUMNS},
    }


def _build_device_table(totals: Mapping[str, FloatArray], layer_times: pd.DataFrame) -> pd.DataFrame:
    time_us, communication_us = layer_times["time_us"].sum(), layer_times["communication_us"].sum()
    item_us = np.sum([totals[component.column] for component in WORK_ITEM_COMPONENTS], axis=0)
    core_times = {
        **totals,
        "waiting_us": np.maximum(time_us - communication_us - item_us, 0),
        "communication_us": np.full_like(item_us, communication_us),
    }
    return pd.DataFrame(
        {
            "device": np.arange(len(item_us)),
            "items": len(layer_times),
            **{column: totals[column].astype(np.int64) for column in (*_COUNT_COLUMNS, "slowest_count")},
            "item_us": item_us,
            "busy_share": divide_or_zero(totals["busy_us"], time_us),
            "core_utilization": divide_or_zero(totals["busy_us"], totals["matmul_us"]),
            "mac_efficiency": divide_or_zero(totals["compute_us"], time_us),
            **{column: core_times[column] for column in _CORE_TIME_COLUMNS},
        }
    )


def _build_cube_core_table(core_totals: FloatArray, matmul_us: FloatArray, time_us: float) -> pd.DataFrame:
    """From `core_totals` [devices, totals, cores], `matmul_us` [devices] and the sum of the layer times."""
    busy_us, useful_us = core_totals[:, model.CORE_BUSY_US], core_totals[:, model.CORE_USEFUL_US]
    return _build_core_table(
        tiles=core_totals[:, model.CORE_TILE_COUNT].astype(np.int64),
        busy_us=busy_us,
        busy_share=divide_or_zero(busy_us, time_us),
        matmul_us=matmul_us[:, None],
        utilization=divide_or_zero(busy_us, matmul_us[:, None]),
        compute_us=useful_us,
        mac_efficiency=divide_or_zero(useful_us, time_us),
    )


def _build_vector_core_table(non_routed: NonRoutedTimes, shard_counts: FloatArray) -> pd.DataFrame:
    busy_us = shard_counts @ non_routed.scatter.busy_us.sum(axis=1)
    scatter_us = (shard_counts @ non_routed.scatter_us)[:, None]
    return _build_core_table(
        busy_us=busy_us, scatter_us=scatter_us, utilization=divide_or_zero(busy_us, scatter_us)
    )


def _build_core_table(**columns: NDArray[Any]) -> pd.DataFrame:
    """A row for each device and core, from arrays that broadcast to [devices, cores]."""
    shape = np.broadcast_shapes(*(values.shape for values in columns.values()))
    device, core = np.indices((shape[0], shape[1]), sparse=True)
    columns = {"device": device, "core": core, **columns}
    return pd.DataFrame({name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()})


def _select_devices(table: pd.DataFrame, devices: IntArray | None) -> pd.DataFrame:
    if devices is None:
        return table
    return table[table["device"].isin(devices)].reset_index(drop=True)
