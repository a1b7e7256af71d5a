"""A task's operator chains: the routed experts, the shared expert and the latent projections.

A chain takes generated rows through its stages. All items of the task go through a stage together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from aicore_kernels.matmul.tile_table import TileTable, convert_schedule
from aicore_kernels.schedule.strips import COUNT, schedule_launches
from aicore_kernels.schedule.tiles import expand_strips
from moe_common.arrays import IntArray, compute_offsets
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import MatmulOperator, Operator, Scope, VectorOperator
from moe_runner.deployment.work_items import WorkItems


class Stage(NamedTuple):
    """A matmul, and the vector operator that produces its x unless that is the stage's bf16 input."""

    vector: VectorOperator | None
    matmul: MatmulOperator


@dataclass(frozen=True)
class RowGroups:
    """The group lists of a chain. Its rows are sorted by expert, so that each expert's are contiguous."""

    experts: IntArray
    """Those that have rows, ascending. A shared chain has the one expert 0."""
    weight_indices: IntArray
    """[items, slots], as are the others: the slot's index in `experts`, or any index if it is idle."""
    sizes: IntArray
    row_offsets: IntArray

    @property
    def row_count(self) -> int:
        return int(self.sizes.sum())

    def locate_rows(self) -> tuple[IntArray, IntArray, IntArray]:
        """[rows] each: the row's item, its slot, and its index in that group."""
        flat_indices = np.flatnonzero(self.sizes)
        flat_indices = flat_indices[np.argsort(self.row_offsets.flat[flat_indices])]
        row_groups = np.repeat(flat_indices, self.sizes.flat[flat_indices])
        work_item_indices, slots = np.divmod(row_groups, self.sizes.shape[1])
        return work_item_indices, slots, np.arange(len(row_groups)) - self.row_offsets.flat[row_groups]


class ScheduledTiles(NamedTuple):
    tiles: TileTable
    cores: IntArray
    """[tiles]: the cube core that owns each tile."""
    work_item_indices: IntArray
    """[tiles]: its work item, as an index within the task."""


def list_chains(deployment: Deployment) -> list[list[Stage]]:
    """The stages of each chain that the model has, with the routed experts first."""
    operator_lists = (
        deployment.select_operators(Scope.ROUTED),
        deployment.pre_dispatch_operators,
        deployment.shared_expert_operators,
        deployment.post_combine_operators,
    )
    return [_split_stages(operators) for operators in operator_lists if operators]


def _split_stages(operators: Sequence[Operator]) -> list[Stage]:
    return [
        Stage(previous if isinstance(previous, VectorOperator) else None, operator)
        for previous, operator in zip([None, *operators], operators, strict=False)
        if isinstance(operator, MatmulOperator)
    ]


def group_rows(work_items: WorkItems, scope: Scope) -> RowGroups:
    if scope is Scope.ROUTED:
        sizes, slot_experts = work_items.group_sizes.astype(np.int64), work_items.slot_experts
    else:
        sizes = work_items.shared_row_counts[:, None]
        slot_experts = np.zeros_like(sizes)
    order = np.argsort(slot_experts, axis=None, kind="stable")
    row_offsets = np.empty_like(sizes)
    row_offsets.flat[order] = compute_offsets(sizes.flat[order])
    experts = np.unique(slot_experts[sizes > 0]).astype(np.int64)
    weight_indices = np.searchsorted(experts[:-1], slot_experts)
    return RowGroups(experts=experts, weight_indices=weight_indices, sizes=sizes, row_offsets=row_offsets)


def schedule_task_tiles(
    deployment: Deployment, operator: MatmulOperator, groups: RowGroups
) -> ScheduledTiles:
    """The tiles of one matmul in all the task's work items. Redundant ones write nothing, and are dropped."""
    buffer_row_counts = deployment.get_buffer_row_counts(groups.sizes.sum(axis=1), operator.scope)
    launch_strips = schedule_launches(operator.kernel, groups.sizes, buffer_row_counts)
    strips = np.concatenate(launch_strips)
    work_item_indices = (
        np.arange(len(launch_strips)).repeat(list(map(len, launch_strips))).repeat(strips[:, COUNT])
    )
    schedule = expand_strips(strips, operator.kernel.core_count)
    if schedule["redundant"].any():
        is_owner = schedule["redundant"] == 0
        schedule, work_item_indices = schedule[is_owner], work_item_indices[is_owner]
    group_indices = (work_item_indices, schedule["entry"])
    tiles = convert_schedule(
        schedule, groups.weight_indices[group_indices], groups.row_offsets[group_indices]
    )
    return ScheduledTiles(tiles, np.ascontiguousarray(schedule["core"]), work_item_indices)
