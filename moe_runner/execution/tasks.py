"""Groups work items into execution tasks of one layer and a range of devices, and sizes their memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from moe_common.arrays import IntArray, split_by_key
from moe_common.errors import InputError
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.chains import Stage, list_chains
from moe_runner.execution.kv_append import estimate_append_bytes

MAX_TASK_BYTES = 768 * 2**20
"""Larger tasks make fewer calls, but each executor must first have that much memory zeroed and mapped."""
MIN_TASK_BYTES = 32 * 2**20
"""Below this, a task's calls cost more than another busy executor gains."""

_WORK_ITEM_OVERHEAD_BYTES = 2**14


@dataclass(frozen=True)
class ExecutionTask:
    layer: int
    work_item_indices: IntArray
    memory_bytes: int


@dataclass(frozen=True)
class MemoryModel:
    """What an executor needs for any subset of `work_items` that are of one layer."""

    work_items: WorkItems
    row_bytes: IntArray
    """[items]: rows, tile tables and KV caches."""
    expert_bytes: int
    """The largest matmul of one expert, since a stage reuses the memory of the previous one's weights."""
    shared_bytes: int
    hint: str = "raise --ep, lower --batch, or only estimate the trace with --execute 0"
    """How to need less memory."""

    def estimate_weight_bytes(self, indices: IntArray) -> int:
        is_active = self.work_items.group_sizes[indices] > 0
        expert_count = len(np.unique(self.work_items.slot_experts[indices][is_active]))
        return expert_count * self.expert_bytes + self.shared_bytes

    def find_largest_work_item(self) -> tuple[int, int]:
        """(index, bytes)"""
        expert_counts = np.count_nonzero(self.work_items.group_sizes, axis=1)
        byte_counts = self.row_bytes + expert_counts * self.expert_bytes + self.shared_bytes
        return int(byte_counts.argmax()), int(byte_counts.max())

    def check_free_memory(self, free_bytes: int, reserved_bytes: int, location: str = "") -> None:
        """Raise `InputError` if the largest work item does not fit beside `reserved_bytes`."""
        index, byte_count = self.find_largest_work_item()
        if byte_count + reserved_bytes > free_bytes:
            keys = ", ".join(
                f"{name} {values[index]}" for name, values in self.work_items.key_columns.items()
            )
            group_sizes = self.work_items.group_sizes[index]
            raise InputError(
                f"the item of {keys} ({group_sizes.sum():,} rows, {np.count_nonzero(group_sizes)} experts) "
                f"needs about {(byte_count + reserved_bytes) / 1e9:.1f} GB of memory to execute and "
                f"{free_bytes / 1e9:.1f} GB is free{location}; {self.hint}"
            )


def build_memory_model(
    work_items: WorkItems, deployment: Deployment, has_appends: bool = True
) -> MemoryModel:
    routed_chain, *shared_chains = list_chains(deployment)
    row_bytes = work_items.group_sizes.sum(axis=1, dtype=np.int64) * _estimate_row_bytes(routed_chain)
    row_bytes += work_items.shared_row_counts * sum(map(_estimate_row_bytes, shared_chains))
    if has_appends:
        row_bytes += estimate_append_bytes(work_items, deployment)

    def compute_weight_bytes(chain: list[Stage]) -> int:
        kernels = [stage.matmul.kernel for stage in chain]
        return max(deployment.mode.compute_weight_bytes(kernel.k, kernel.n) for kernel in kernels)

    return MemoryModel(
        work_items=work_items,
        row_bytes=row_bytes + _WORK_ITEM_OVERHEAD_BYTES,
        expert_bytes=compute_weight_bytes(routed_chain),
        shared_bytes=sum(map(compute_weight_bytes, shared_chains)),
    )


def _estimate_row_bytes(chain: list[Stage]) -> int:
    """The input and every output, and for one stage x and the blocks, all at up to 16 bits a value."""
    kernels = [stage.matmul.kernel for stage in chain]
    stage_values = max(kernel.k + kernel.n for kernel in kernels)
    return 2 * (kernels[0].k + sum(kernel.n for kernel in kernels) + stage_values)


def plan_tasks(
    memory: MemoryModel, min_task_count: float, executor_budget_bytes: int, max_bytes: int
) -> list[ExecutionTask]:
    """Tasks in (layer, device, step) order: at least `min_task_count`, unless they would be tiny.

    All executors can run at once if each takes `executor_budget_bytes`. A task exceeds that only to keep one
    device's steps together, and exceeds `max_bytes` only if it is one work item.
    """
    work_items = memory.work_items
    order = np.lexsort((work_items.step_ids, work_items.device_ids, work_items.layer_ids))
    layers = split_by_key(order, work_items.layer_ids[order])
    total_bytes = int(memory.row_bytes.sum()) + sum(map(memory.estimate_weight_bytes, layers))
    balanced_bytes = max(int(total_bytes / min_task_count), MIN_TASK_BYTES)
    target_bytes = min(balanced_bytes, MAX_TASK_BYTES, executor_budget_bytes)
    return [task for indices in layers for task in _bisect_task(memory, indices, target_bytes, max_bytes)]


def _bisect_task(
    memory: MemoryModel, indices: IntArray, target_bytes: int, max_bytes: int
) -> Iterator[ExecutionTask]:
    """Halve the work items `indices` until the parts fit: by device first, and then by step."""
    weight_bytes = memory.estimate_weight_bytes(indices)
    memory_bytes = weight_bytes + int(memory.row_bytes[indices].sum())
    device_starts = np.flatnonzero(np.diff(memory.work_items.device_ids[indices])) + 1
    if len(device_starts):
        limit_bytes, middle = target_bytes, device_starts[len(device_starts) // 2]
    else:  # both halves of one device generate the same weights, which only many rows amortize
        limit_bytes, middle = min(max(target_bytes, 2 * weight_bytes), max_bytes), len(indices) // 2
    if memory_bytes <= limit_bytes or len(indices) == 1:
        yield ExecutionTask(int(memory.work_items.layer_ids[indices[0]]), indices, memory_bytes)
    else:
        yield from _bisect_task(memory, indices[:middle], target_bytes, max_bytes)
        yield from _bisect_task(memory, indices[middle:], target_bytes, max_bytes)
