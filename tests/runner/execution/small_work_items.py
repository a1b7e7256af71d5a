"""A small model and work items for the tests of every back end."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from moe_runner.deployment.placement import compute_slot_row_ranges
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.arena import Arena
from moe_runner.execution.backends.emulator import EmulatorBackend
from moe_runner.execution.executor import InlineClient
from moe_runner.execution.operands import SeededOperands
from moe_runner.execution.pipeline import ExecutorSettings, TaskInput, TaskResult, run_task
from moe_runner.execution.tasks import build_memory_model, plan_tasks
from moe_workloads.models import MODELS

# The dimensions are not multiples of a scale block or a tile.
SMALL_MODEL = replace(
    MODELS["granite-3.1-1b"], name="small", experts=8, top_k=2, hidden=328, expert_width=150
)
EXPERT_ROW_COUNTS = np.array(
    [[300, 0, 40, 1, 0, 0, 150, 109], [2, 1, 0, 0, 0, 0, 3, 2], [1, 1, 2, 0, 1, 0, 1, 2], [0] * 8]
)
"""[steps, experts], the same in every layer."""
CONTIGUOUS_LAYOUT = np.arange(8).reshape(4, 2)


def make_work_items(layout=CONTIGUOUS_LAYOUT, layer_ids=(0, 3)):
    """All work items in (step, layer, device) order. `layout` [devices, slots] has each slot's expert."""
    row_offsets, group_sizes = compute_slot_row_ranges(EXPERT_ROW_COUNTS, layout)
    shape = (len(EXPERT_ROW_COUNTS), len(layer_ids), len(layout))
    step_ids, layer_indices, device_ids = np.indices(shape).reshape(3, -1)
    token_counts = EXPERT_ROW_COUNTS.sum(axis=1)[step_ids] // SMALL_MODEL.top_k
    return WorkItems(
        step_ids=step_ids,
        layer_ids=np.array(layer_ids)[layer_indices],
        device_ids=device_ids,
        slot_experts=layout[device_ids],
        group_sizes=group_sizes[step_ids, device_ids],
        expert_row_offsets=row_offsets[step_ids, device_ids],
        token_counts=token_counts,
        request_counts=np.minimum(token_counts, 5),
        device_count=len(layout),
    )


class TaskRun(NamedTuple):
    work_items: WorkItems
    result: TaskResult
    chains: list


def run_pipeline(
    deployment, work_items, checks_all_cells=True, seed=0, actor_count=2, backend_class=EmulatorBackend
):
    """Run the tasks in this process, in one arena as an executor does -> a `TaskRun` for each."""
    settings = ExecutorSettings(checks_all_cells, backend_class())
    arena = Arena(2**30)
    runs = []
    for task in plan_tasks(
        build_memory_model(work_items, deployment),
        min_task_count=3,
        executor_budget_bytes=2**30,
        max_bytes=2**30,
    ):
        task_items = work_items.select(task.work_item_indices)
        with arena.open_scope():
            result, chains = run_task(
                settings,
                InlineClient(actor_count),
                arena,
                TaskInput(deployment, task_items, SeededOperands(seed)),
            )
            runs.append(
                TaskRun(task_items, result, [replace(chain, rows=chain.rows.copy()) for chain in chains])
            )
    return runs


def count_mismatches(runs):
    return sum(run.result.mismatch_counts.sum() for run in runs)
