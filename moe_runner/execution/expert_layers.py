"""Runs the experts of a checkpoint's layers on the Ray cores, for rows that the caller provides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import numpy as np

from moe_common.arrays import Bf16Array, IntArray, ceil_div, compute_offsets
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import Scope
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.checkpoint_operands import CheckpointOperands
from moe_runner.execution.dispatch import Dispatcher
from moe_runner.execution.nodes import EXECUTOR_PROCESS_BYTES, RunPlan, plan_node_tasks
from moe_runner.execution.operands import check_packable_widths
from moe_runner.execution.options import ExecutionOptions
from moe_runner.execution.pipeline import TaskInput
from moe_runner.execution.session import check_plan, open_session
from moe_runner.execution.tasks import ExecutionTask, build_memory_model

_MIN_OBJECT_STORE_BYTES = 2**28
_TORCH_BYTES = 2**28
_TASKS_PER_EXECUTOR = 0.75
"""One layer is little work for the calls of a task. Below 1, so that uneven halves are not split again."""


@dataclass(frozen=True)
class ExpertRunner:
    directory: Path
    device_count: int
    dispatcher: Dispatcher

    def run_experts(
        self,
        deployment: Deployment,
        layer: int,
        token_rows: Bf16Array,
        expert_rows: Bf16Array,
        group_sizes: IntArray,
    ) -> tuple[Bf16Array, Bf16Array | None]:
        """The outputs for `expert_rows`, and the shared expert's for `token_rows`; None if there is none.

        `expert_rows` are sorted by expert, with `group_sizes` [experts]. Each device has a contiguous range
        of experts. Raises `RuntimeError` if an operator fails verification.
        """
        work_items = build_layer_work_items(layer, group_sizes, len(token_rows), self.device_count)
        device_row_counts = work_items.group_sizes.sum(axis=1)
        device_offsets = compute_offsets(device_row_counts)
        has_shared_expert = bool(deployment.shared_expert_operators)

        def locate_rows(task: ExecutionTask) -> tuple[slice, IntArray]:
            """The task's range of `expert_rows`, and its indices into `token_rows`."""
            devices = task.work_item_indices
            row_range = slice(
                device_offsets[devices[0]], device_offsets[devices[-1]] + device_row_counts[devices[-1]]
            )
            token_count = len(token_rows) if has_shared_expert else 0
            return row_range, np.concatenate(
                [np.arange(device, token_count, self.device_count) for device in devices]
            )

        def build_input(task: ExecutionTask) -> TaskInput:
            row_range, tokens = locate_rows(task)
            rows = {Scope.ROUTED: expert_rows[row_range], Scope.SHARED: token_rows[tokens]}
            return TaskInput(
                deployment,
                work_items.select(task.work_item_indices),
                CheckpointOperands(self.directory, rows),
            )

        expert_outputs = np.empty_like(expert_rows)
        shared_outputs = np.empty_like(token_rows) if has_shared_expert else None
        memory = build_memory_model(work_items, deployment, has_appends=False)
        tasks = plan_node_tasks(memory, self.dispatcher.get_nodes(), _TASKS_PER_EXECUTOR)
        for task, result in self.dispatcher.run_tasks(tasks, build_input):
            if result.mismatch_counts.any():
                device = task.work_item_indices[result.mismatch_counts.argmax()]
                raise RuntimeError(
                    f"an operator of layer {layer}, device {device} does not match its reference in "
                    f"{deployment.mode.name}"
                )
            row_range, tokens = locate_rows(task)
            expert_outputs[row_range] = result.outputs[0]
            if shared_outputs is not None:
                shared_outputs[tokens] = result.outputs[1]
        return expert_outputs, shared_outputs


def build_layer_work_items(
    layer: int, group_sizes: IntArray, token_count: int, device_count: int
) -> WorkItems:
    """A work item for each device."""
    device_sizes = group_sizes.reshape(device_count, -1)
    return WorkItems(
        step_ids=np.zeros(device_count, np.int64),
        layer_ids=np.full(device_count, layer),
        device_ids=np.arange(device_count),
        slot_experts=np.arange(len(group_sizes)).reshape(device_count, -1),
        group_sizes=device_sizes,
        expert_row_offsets=np.zeros_like(device_sizes),
        token_counts=np.full(device_count, token_count),
        request_counts=np.ones(device_count, np.int64),
        device_count=device_count,
    )


def plan_expert_runner(
    deployments: Sequence[Deployment],
    token_count: int,
    device_count: int,
    options: ExecutionOptions,
    driver_bytes: int,
) -> RunPlan:
    """For `deployments` of one model, if routing is balanced. Raises `InputError` if it cannot run.

    The pools have an actor for each cube core of the largest chip, and memory for the largest weights.
    """
    for deployment in deployments:
        check_packable_widths(deployment)
    model = deployments[0].model
    group_sizes = np.full(model.experts, ceil_div(token_count * model.top_k, model.experts))
    work_items = build_layer_work_items(model.moe_layers[0], group_sizes, token_count, device_count)
    memory = build_memory_model(
        work_items, max(deployments, key=attrgetter("expert_bytes")), has_appends=False
    )
    # An executor has one gate_up weight in float32, twice while it is concatenated, and then quantized.
    weight_bytes = 3 * 4 * 2 * model.hidden * max(model.expert_width, model.shared_width)
    plan = RunPlan(
        deployment=max(deployments, key=attrgetter("chip.cube_cores")),
        options=options,
        memory=replace(memory, hint="raise --ep, or pass fewer prompts or modes"),
        checks_all_cells=False,
        executor_bytes=EXECUTOR_PROCESS_BYTES + _TORCH_BYTES + weight_bytes,
        driver_bytes=driver_bytes + weight_bytes + _estimate_store_bytes(memory.work_items, model.hidden),
    )
    check_plan(plan)
    return plan


def _estimate_store_bytes(work_items: WorkItems, row_length: int) -> int:
    """A layer's rows and outputs, in bf16."""
    row_count = int(work_items.group_sizes.sum() + work_items.shared_row_counts.sum())
    return _MIN_OBJECT_STORE_BYTES + 2 * 2 * row_count * row_length


@contextmanager
def open_expert_runner(directory: Path, plan: RunPlan) -> Iterator[ExpertRunner]:
    work_items = plan.memory.work_items
    with open_session(plan, _estimate_store_bytes(work_items, plan.deployment.model.hidden)) as session:
        yield ExpertRunner(directory.resolve(), work_items.device_count, session.dispatcher)
