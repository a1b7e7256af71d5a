"""Tables of work items, launches and tiles, which are estimated on demand because of their size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from aicore_kernels.group_list import Groups
from moe_common.arrays import FloatArray, IntArray, divide_or_zero
from moe_common.errors import InputError
from moe_runner.deployment.operators import MatmulOperator, Operator, Scope
from moe_runner.deployment.serving import UNFUSED_SERVER, Serving
from moe_runner.deployment.work_items import WorkItems
from moe_runner.deployment.workload import Workload
from moe_runner.runs.selection import Selection
from moe_runner.timing.non_routed import estimate_non_routed_times
from moe_runner.timing.operator_times import estimate_mlp_times
from moe_runner.timing.tile_times import TileTimes, estimate_tile_times
from moe_runner.timing.work_item_times import ChunkTimes, compute_work_item_metrics, estimate_chunk_times

MAX_WORK_ITEMS = 4_000_000
MAX_TILES = 2_000_000
SHARED_EXPERT_ID = -1

_FILTER_HINT = "select fewer with --step, --layer, --device or --phase"
_LEADING_WORK_ITEM_COLUMNS = (
    "assignments",
    "padded_rows",
    "active_experts",
    "tiles",
    "item_us",
    "core_utilization",
)
_SCHEDULE_COLUMNS = ("core", "order", "m0", "m1", "n0", "n1", "redundant")
_TILE_ROW_DTYPE = np.dtype(
    [(name, np.int64) for name in ("step", "layer", "device", "launch", "expert", *_SCHEDULE_COLUMNS)]
    + [("start_us", np.float64), ("end_us", np.float64)]
)

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class _ChunkLaunches:
    """The launches of a chunk's work items, in order. Arrays are [pairs, devices, launches]."""

    operators: list[Operator]
    """[launches]. scatter_list appears once for each of its launches."""
    row_counts: IntArray
    start_us: FloatArray
    """From the start of the layer."""
    time_us: FloatArray


def build_work_item_table(workload: Workload, selection: Selection) -> pd.DataFrame:
    chunk_columns = []
    for times in _estimate_chunks(workload, selection):
        metrics = compute_work_item_metrics(times)
        metrics["item_us"] = times.item_us
        metrics["waiting_us"] = times.item_us.max(axis=1, keepdims=True) - times.item_us
        metrics["core_utilization"] = divide_or_zero(metrics["busy_us"], metrics["matmul_us"])
        ordered_metrics = {name: metrics[name] for name in _LEADING_WORK_ITEM_COLUMNS} | metrics
        chunk_columns.append(_flatten_columns(workload, selection, times, ordered_metrics))
    return _concatenate_columns(workload, chunk_columns)


def build_launch_table(workload: Workload, selection: Selection) -> pd.DataFrame:
    operators = workload.deployment.operators
    chunk_columns = []
    for times in _estimate_chunks(workload, selection):
        launches = _list_launches(workload, times)
        operator_indices = np.array([operators.index(operator) for operator in launches.operators], np.int8)
        columns: Columns = {
            "launch": np.broadcast_to(operator_indices, launches.time_us.shape),
            "rows": launches.row_counts,
            "start_us": launches.start_us,
            "time_us": launches.time_us,
        }
        columns = _flatten_columns(workload, selection, times, columns)
        # A device may have nothing to append to its cache. A fused operator keeps its row, without time.
        is_append = np.array([operator.scope is Scope.KV_CACHE for operator in operators])
        is_launched = (columns["time_us"] > 0) | ~is_append[columns["launch"]]
        chunk_columns.append({name: values[is_launched] for name, values in columns.items()})
    return _label_launches(workload, _concatenate_columns(workload, chunk_columns))


def build_tile_table(workload: Workload, selection: Selection) -> pd.DataFrame:
    """A row for each tile. Times are relative to the start of the tile's layer."""
    _check_tile_count(workload, selection)
    deployment = workload.deployment
    resident_bytes = deployment.compute_resident_bytes(workload.slot_count)

    @lru_cache(1024)
    def estimate_launch(operator: MatmulOperator, group_sizes: tuple[int, ...]) -> TileTimes:
        groups = Groups.from_sizes(group_sizes)
        m = groups.total_size
        if operator.scope is Scope.ROUTED:
            m = int(deployment.get_buffer_row_counts(np.array(m)))
        has_swiglu = operator.name == "gate_up" and deployment.fuses_swiglu
        return estimate_tile_times(
            deployment.chip, operator.kernel, groups, m, resident_bytes, has_swiglu=has_swiglu
        )

    is_selected = np.isin(np.arange(workload.device_count), selection.devices)
    launch_rows = [np.empty(0, _TILE_ROW_DTYPE)]
    for times in _estimate_chunks(workload, selection):
        launches = _list_launches(workload, times)
        has_rows = (launches.row_counts > 0) & is_selected[:, None]
        for pair_index, device, launch_index in np.argwhere(has_rows).tolist():
            operator = launches.operators[launch_index]
            if not isinstance(operator, MatmulOperator):
                continue
            step_index = times.chunk.step_indices[pair_index]
            layer_index = times.chunk.layer_indices[pair_index]
            if operator.scope is Scope.SHARED:
                group_sizes = launches.row_counts[pair_index, device, [launch_index]]
                slot_experts = np.array([SHARED_EXPERT_ID])
            else:
                group_sizes = times.chunk.group_sizes[pair_index, device]
                placement = workload.periods[workload.period_indices[step_index]].placement
                slot_experts = placement.experts[layer_index, device]
            tile_times = estimate_launch(operator, tuple(group_sizes.tolist()))
            launch_start_us = launches.start_us[pair_index, device, launch_index]
            rows = _build_tile_rows(tile_times, slot_experts, launch_start_us)
            rows["step"] = workload.trace.step_ids[step_index]
            rows["layer"] = workload.trace.layer_ids[layer_index]
            rows["device"] = device
            rows["launch"] = deployment.operators.index(operator)
            launch_rows.append(rows)
    return _label_launches(workload, pd.DataFrame(np.concatenate(launch_rows)))


def estimate_executed_work_item_times(
    workload: Workload, step_indices: IntArray, layer_indices: IntArray, work_items: WorkItems
) -> pd.DataFrame:
    """Modelled time of the append and the routed experts (`time_us`), and what NPUs measure (`kernels_us`).

    `step_indices` and `layer_indices` [items] locate `work_items` along the trace's axes.
    """
    pairs = np.zeros_like(workload.trace.recorded)
    pairs[step_indices, layer_indices] = True
    non_routed = estimate_non_routed_times(workload, pairs)
    batch_indices = non_routed.batch_indices[step_indices, layer_indices]
    shard_indices = non_routed.shard_indices[batch_indices, work_items.device_ids]
    scatter_us = non_routed.scatter.time_us.sum(axis=1)[shard_indices]
    unfused = replace(workload.deployment, serving=Serving(UNFUSED_SERVER))  # as the executors launch them
    routed = estimate_mlp_times(unfused, work_items.group_sizes)
    matmul_us = sum(routed.operator_us[operator.name] for operator in workload.deployment.routed_matmuls)
    return pd.DataFrame(
        {
            **work_items.key_columns,
            "assignments": work_items.group_sizes.sum(axis=1),
            "time_us": routed.time_us + scatter_us,
            "kernels_us": matmul_us + scatter_us,
        }
    )


def _estimate_chunks(workload: Workload, selection: Selection) -> Iterator[ChunkTimes]:
    work_item_count = int(selection.pairs.sum()) * len(selection.devices)
    if work_item_count > MAX_WORK_ITEMS:
        raise InputError(
            f"{work_item_count:,} items exceed this table's limit of {MAX_WORK_ITEMS:,}; {_FILTER_HINT}"
        )
    non_routed = estimate_non_routed_times(workload, selection.pairs)
    for chunk in workload.iterate_chunks(selection.pairs):
        yield estimate_chunk_times(workload, non_routed, chunk)


def _check_tile_count(workload: Workload, selection: Selection) -> None:
    tile_count = sum(
        int(compute_work_item_metrics(times)["tiles"][:, selection.devices].sum())
        for times in _estimate_chunks(workload, selection)
    )
    if tile_count > MAX_TILES:
        raise InputError(f"{tile_count:,} tiles exceed the limit of {MAX_TILES:,}; {_FILTER_HINT}")


def _list_launches(workload: Workload, times: ChunkTimes) -> _ChunkLaunches:
    non_routed, shard_indices = times.non_routed, times.shard_indices
    launches: list[tuple[Operator, IntArray, FloatArray]] = []
    for operator in workload.deployment.operators:
        if operator.scope is Scope.KV_CACHE:
            token_counts = non_routed.kv_token_counts[shard_indices]
            for shard_us in non_routed.scatter.time_us.T:
                launches.append((operator, token_counts, shard_us[shard_indices]))
        elif operator.scope is Scope.ROUTED:
            item_us = times.routed.operator_us[operator.name].reshape(shard_indices.shape)
            launches.append((operator, times.row_counts, item_us))
        else:
            assert non_routed.shared is not None
            token_counts = non_routed.shared_token_counts[shard_indices]
            shard_us = non_routed.shared.operator_us[operator.name]
            launches.append((operator, token_counts, shard_us[shard_indices]))
    operators, row_counts, durations_us = zip(*launches, strict=True)
    time_us = np.stack(durations_us, axis=-1)
    deployment = workload.deployment
    follows_dispatch = [operator not in deployment.pre_dispatch_operators for operator in operators]
    follows_combine = [operator in deployment.post_combine_operators for operator in operators]
    waiting_us = times.item_us.max(axis=1, keepdims=True) - times.item_us
    delay_us = times.dispatch_us[:, None, None] * follows_dispatch
    delay_us = delay_us + (waiting_us + times.combine_us[:, None])[..., None] * follows_combine
    return _ChunkLaunches(
        operators=list(operators),
        row_counts=np.stack(row_counts, axis=-1),
        start_us=delay_us + time_us.cumsum(axis=-1) - time_us,
        time_us=time_us,
    )


def _build_tile_rows(times: TileTimes, slot_experts: IntArray, launch_start_us: float) -> NDArray[np.void]:
    """[tiles] of `_TILE_ROW_DTYPE`. The caller fills in the step, layer, device and launch."""
    rows = np.empty(len(times.tiles), _TILE_ROW_DTYPE)
    for name in _SCHEDULE_COLUMNS:
        rows[name] = times.tiles[name]
    rows["expert"] = slot_experts[times.tiles["entry"]]
    rows["start_us"] = launch_start_us + times.start_us
    rows["end_us"] = launch_start_us + times.end_us
    return rows


def _label_launches(workload: Workload, table: pd.DataFrame) -> pd.DataFrame:
    """Replace the operator indices in the `launch` column with their names."""
    names = pd.Categorical([operator.name for operator in workload.deployment.operators])
    return table.assign(launch=names.take(table["launch"].to_numpy()))


def _flatten_columns(
    workload: Workload, selection: Selection, times: ChunkTimes, columns: Columns
) -> Columns:
    """Flatten the selected devices of `columns` [pairs, devices, ...], and prepend the key columns.

    `step` is an index into the trace, until `_concatenate_columns` converts it to an id.
    """
    columns = {name: values[:, selection.devices] for name, values in columns.items()}
    shape = next(iter(columns.values())).shape
    pair_indices, device_indices, *_ = np.indices(shape, np.int32)
    keys = {
        "step": times.chunk.step_indices[pair_indices],
        "layer": workload.trace.layer_ids.astype(np.int32)[times.chunk.layer_indices][pair_indices],
        "device": selection.devices.astype(np.int32)[device_indices],
    }
    return {name: values.ravel() for name, values in (keys | columns).items()}


def _concatenate_columns(workload: Workload, chunk_columns: list[Columns]) -> pd.DataFrame:
    """One table from the results of `_flatten_columns`, which are emptied to bound peak memory."""
    names = list(chunk_columns[0])
    columns = {name: np.concatenate([chunk.pop(name) for chunk in chunk_columns]) for name in names}
    step_indices = columns["step"]
    table = pd.DataFrame(columns | {"step": workload.trace.step_ids[step_indices]}, copy=False)
    table.insert(2, "phase", pd.Series(pd.Categorical(workload.trace.phases).take(step_indices)))
    return table
