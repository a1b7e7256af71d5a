"""Executes work items on Ray, and journals finished layers so that an interrupted run can resume."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from moe_common.errors import InputError
from moe_runner.console import show_progress
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import Scope, select_matmuls
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.backends.selection import (
    BACKENDS,
)
from moe_runner.execution.journal import LayerResult, Resources, read_journal, write_layer
from moe_runner.execution.nodes import RunPlan, plan_node_tasks
from moe_runner.execution.operands import SeededOperands, check_packable_widths
from moe_runner.execution.options import ExecutionOptions
from moe_runner.execution.pipeline import TaskInput, TaskResult
from moe_runner.execution.session import open_session
from moe_runner.execution.tasks import ExecutionTask, build_memory_model

MAX_FULL_CHECK_MACS = 3e10
"""By default, runs of up to this many multiply-accumulates get the float64 check of every cell."""
WEIGHT_READ_ROWS = 100
"""Towards that limit, decoding an expert's weights counts as this many rows."""
OBJECT_STORE_BYTES = 2**29
"""For tasks, results and scatter slices. Weights and rows are in the executors' arenas."""


@dataclass(frozen=True)
class ExecutionResult:
    items: pd.DataFrame
    """step, layer, device, digest, mismatches, tiles, and where they apply shared_digest and measured_us;
    sorted by the first three."""
    cores: pd.DataFrame
    """core, tiles, host_cpu_s"""
    measurements: pd.DataFrame | None
    """Times measured on real devices, as `calibrate` takes them."""
    resources: Resources
    verification: str
    """checksum or full"""
    host_seconds: dict[str, float]
    """Wall time of `start_up` and the `total`; CPU time of the `driver`, and of all executors by activity."""
    notes: tuple[str, ...]

    @property
    def mismatch_count(self) -> int:
        return int(self.items["mismatches"].sum())

    @property
    def output_digest(self) -> str:
        return _combine_digests(self.items["digest"])

    @property
    def shared_digest(self) -> str | None:
        return _combine_digests(self.items["shared_digest"]) if "shared_digest" in self.items else None


def _combine_digests(digests: Iterable[str]) -> str:
    """SHA-256 over the work items' digests, which lets them run anywhere, in any order."""
    return hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()


def execute_work_items(
    work_items: WorkItems,
    deployment: Deployment,
    options: ExecutionOptions,
    journal_directory: Path | None = None,
) -> ExecutionResult:
    """Execute and verify `work_items`. Layers in `journal_directory` are skipped, and new ones are added."""
    check_packable_widths(deployment, hint=", or only estimate the trace with --execute 0")
    start_time = time.perf_counter()
    verification = options.verify
    if verification == "auto":
        verification = "full" if _count_macs(work_items, deployment) <= MAX_FULL_CHECK_MACS else "checksum"

    notes = []
    layer_results = read_journal(journal_directory) if journal_directory else {}
    if layer_results:
        options = _pin_backend(options, {result.resources.backend for result in layer_results.values()})
        notes.append(
            f"resumed: {len(layer_results)} of {len(np.unique(work_items.layer_ids))} layers were already "
            f"executed, so the back end stays {options.backend}"
        )
    remaining_work_items = work_items.select(
        np.flatnonzero(~np.isin(work_items.layer_ids, list(layer_results)))
    )
    host_seconds: dict[str, float] = defaultdict(float)
    if len(remaining_work_items):
        memory = build_memory_model(remaining_work_items, deployment)
        plan = RunPlan(deployment, options, memory, checks_all_cells=verification == "full")
        layer_results |= _execute_layers(plan, journal_directory, host_seconds, notes)

    result = _concatenate_results(list(layer_results.values()))
    key_names = list(work_items.key_columns)
    measurements = None
    if len(result.measurements):
        measurements = result.measurements.sort_values(key_names, kind="stable", ignore_index=True)
    return ExecutionResult(
        items=result.items.sort_values(key_names, ignore_index=True),
        cores=result.cores,
        measurements=measurements,
        resources=result.resources,
        verification=verification,
        host_seconds={**host_seconds, "total": time.perf_counter() - start_time},
        notes=tuple(notes),
    )


def _execute_layers(
    plan: RunPlan, journal_directory: Path | None, host_seconds: dict[str, float], notes: list[str]
) -> dict[int, LayerResult]:
    """Adds to `host_seconds` and `notes`. A layer is journaled as soon as its last task has finished."""
    start_time = time.perf_counter()
    work_items = plan.memory.work_items
    source = SeededOperands(plan.options.seed)

    def build_input(task: ExecutionTask) -> TaskInput:
        return TaskInput(plan.deployment, work_items.select(task.work_item_indices), source)

    with open_session(plan, OBJECT_STORE_BYTES) as (backend_name, dispatcher):
        tasks = plan_node_tasks(plan.memory, dispatcher.get_nodes())
        resources = Resources(
            backend=backend_name,
            node_count=len(dispatcher.nodes),
            executor_count=min(dispatcher.reserve_executors(tasks), len(tasks)),
            actor_count=sum(pools.actors.size for pools in dispatcher.nodes),
        )
        if plan.options.warms_up:
            largest_task = max(tasks, key=lambda task: task.memory_bytes)
            list(dispatcher.run_tasks([largest_task] * resources.executor_count, build_input))
        host_seconds["start_up"] = time.perf_counter() - start_time

        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        task_counts = Counter(task.layer for task in tasks)
        finished_tasks = defaultdict(list)
        layer_results = {}
        with show_progress("Executing", len(work_items), unit="items") as advance_progress:
            for task, result in dispatcher.run_tasks(tasks, build_input):
                advance_progress(len(task.work_item_indices))
                for activity, seconds in result.cpu_seconds.items():
                    host_seconds[activity] += seconds
                finished_tasks[task.layer].append((task, result))
                if len(finished_tasks[task.layer]) == task_counts[task.layer]:
                    layer_results[task.layer] = _tabulate_layer(
                        work_items, resources, finished_tasks.pop(task.layer)
                    )
                    if journal_directory:
                        write_layer(journal_directory, task.layer, layer_results[task.layer])
        host_seconds["tasks"] = time.perf_counter() - start_time
        host_seconds["driver"] = time.process_time() - start_cpu_time
        notes += dispatcher.notes
    return layer_results


def _pin_backend(options: ExecutionOptions, journaled_backends: set[str]) -> ExecutionOptions:
    """Back ends sum floats in different orders, so a resumed run stays on the one that it began with."""
    if len((journaled_backends | {options.backend}) - {"auto"}) > 1:
        raise InputError(
            f"the interrupted run used --backend {' and '.join(sorted(journaled_backends))}, not "
            f"{options.backend}; resume with that, or start again with --force"
        )
    return replace(options, backend=min(journaled_backends))


def _count_macs(work_items: WorkItems, deployment: Deployment) -> int:
    def count_weights(scope: Scope) -> int:
        matmuls = select_matmuls(deployment.select_operators(scope))
        return sum(matmul.kernel.n * matmul.kernel.k for matmul in matmuls)

    expert_keys = work_items.layer_ids[:, None] * deployment.model.experts + work_items.slot_experts
    expert_count = len(np.unique(expert_keys[work_items.group_sizes > 0]))
    routed_rows = int(work_items.group_sizes.sum()) + WEIGHT_READ_ROWS * expert_count
    shared_rows = int(work_items.shared_row_counts.sum()) + WEIGHT_READ_ROWS * len(
        np.unique(work_items.layer_ids)
    )
    return routed_rows * count_weights(Scope.ROUTED) + shared_rows * count_weights(Scope.SHARED)


def _tabulate_layer(
    work_items: WorkItems, resources: Resources, finished_tasks: list[tuple[ExecutionTask, TaskResult]]
) -> LayerResult:
    indices = np.concatenate([task.work_item_indices for task, _ in finished_tasks])
    results = [result for _, result in finished_tasks]
    items = {
        **{name: values[indices] for name, values in work_items.key_columns.items()},
        "digest": [digest for result in results for digest in result.digests],
        "mismatches": np.concatenate([result.mismatch_counts for result in results]),
        "tiles": np.concatenate([result.tile_counts for result in results]),
    }
    if results[0].shared_digests:
        items["shared_digest"] = [digest for result in results for digest in result.shared_digests]
    if BACKENDS[resources.backend].measures_device_time:
        items["measured_us"] = np.concatenate([result.metrics.measured_us for result in results])
    cores = {
        "core": range(len(results[0].core_tile_counts)),
        "tiles": sum(result.core_tile_counts for result in results),
        "host_cpu_s": sum(result.metrics.core_seconds for result in results),
    }
    measurements = [row for result in results for row in result.metrics.measurements]
    return LayerResult(resources, pd.DataFrame(items), pd.DataFrame(cores), pd.DataFrame(measurements))


def _concatenate_results(results: list[LayerResult]) -> LayerResult:
    return LayerResult(
        resources=results[-1].resources,
        items=pd.concat([result.items for result in results], ignore_index=True),
        cores=pd.concat([result.cores for result in results]).groupby("core", as_index=False).sum(),
        measurements=pd.concat([result.measurements for result in results], ignore_index=True),
    )
