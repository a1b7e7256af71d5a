"""What an executor does with a task: generate operands, launch each stage, and verify every operator."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.quantize import Quantized, quantize_activations, quantize_rows
from aicore_kernels.quantize.reference import find_mismatched_rows
from moe_common.arrays import Bf16Array, BoolArray, IntArray
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import Scope
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.arena import Arena
from moe_runner.execution.backends.interface import (
    ActorClient,
    Backend,
    ExecutionMetrics,
    MatmulLaunch,
    StageLaunches,
)
from moe_runner.execution.chains import RowGroups, Stage, group_rows, list_chains, schedule_task_tiles
from moe_runner.execution.kv_append import KvAppends
from moe_runner.execution.operands import (
    OperandSource,
    attach_activations,
)
from moe_runner.execution.verify import find_coverage_errors, find_mismatched_tiles


@dataclass(frozen=True)
class ExecutorSettings:
    """What the driver sends once to each executor."""

    checks_all_cells: bool
    """Whether matmuls get the float64 check of every cell, rather than checksums and a sample."""
    backend: Backend


@dataclass(frozen=True)
class TaskInput:
    deployment: Deployment
    work_items: WorkItems
    """All of one layer."""
    source: OperandSource


@dataclass
class TaskResult:
    digests: list[str]
    """[items], as are the next three."""
    shared_digests: list[str]
    """Empty if the model has no shared expert and no latent projections."""
    tile_counts: IntArray
    mismatch_counts: IntArray
    core_tile_counts: IntArray
    """[cube cores]"""
    metrics: ExecutionMetrics
    outputs: list[Bf16Array] = field(default_factory=list)
    """Each chain's rows, if the operand source asks for them."""
    cpu_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The executor's, by activity."""

    @contextmanager
    def measure_activity(self, activity: str) -> Iterator[None]:
        start_time = time.thread_time()
        yield
        self.cpu_seconds[activity] += time.thread_time() - start_time


@dataclass
class ChainState:
    stages: list[Stage]
    groups: RowGroups
    rows: Bf16Array
    """The input of the next stage; after the last, the chain's output."""


def run_task(
    settings: ExecutorSettings, actors: ActorClient, arena: Arena, task: TaskInput
) -> tuple[TaskResult, list[ChainState]]:
    """The chains' output rows are allocated in `arena`."""
    deployment, work_items = task.deployment, task.work_items
    work_item_count, core_count = len(work_items), deployment.chip.cube_cores
    result = TaskResult(
        digests=[],
        shared_digests=[],
        tile_counts=np.zeros(work_item_count, np.int64),
        mismatch_counts=np.zeros(work_item_count, np.int64),
        core_tile_counts=np.zeros(core_count, np.int64),
        metrics=ExecutionMetrics(core_seconds=np.zeros(core_count), measured_us=np.zeros(work_item_count)),
    )
    chains = []
    with result.measure_activity("operands"):
        appends = task.source.load_appends(work_items, deployment)
        for stages in list_chains(deployment):
            operator = stages[0].matmul
            groups = group_rows(work_items, operator.scope)
            rows = task.source.load_rows(operator, work_items, groups, arena.allocate_array)
            chains.append(ChainState(stages, groups, rows))

    for stage_index in range(len(chains[0].stages)):
        active_chains = [chain for chain in chains if stage_index < len(chain.stages) and len(chain.rows)]
        _run_stage(
            settings,
            actors,
            arena,
            task,
            active_chains,
            stage_index,
            None if stage_index else appends,
            result,
        )

    with result.measure_activity("verification"):
        result.digests = _compute_digests(chains[:1], appends)
        result.shared_digests = _compute_digests(chains[1:], appends=None) if chains[1:] else []
    if task.source.returns_outputs:
        result.outputs = [chain.rows.copy() for chain in chains]
    return result, chains


def _run_stage(
    settings: ExecutorSettings,
    actors: ActorClient,
    arena: Arena,
    task: TaskInput,
    chains: list[ChainState],
    stage_index: int,
    appends: KvAppends | None,
    result: TaskResult,
) -> None:
    """Advance `chains` by one stage, with one call to each actor. The next stage reuses its memory."""
    work_items = task.work_items
    stages = [chain.stages[stage_index] for chain in chains]
    outputs = [
        arena.allocate_array((len(chain.rows), stage.matmul.kernel.n), np.uint16)
        for chain, stage in zip(chains, stages, strict=True)
    ]
    with arena.open_scope():
        launches = []
        for chain, stage, output in zip(chains, stages, outputs, strict=True):
            with result.measure_activity("operands"):
                layer = int(work_items.layer_ids[0])
                operands = task.source.load_weights(
                    stage.matmul, layer, chain.groups.experts, arena.allocate_array
                )
            operands = settings.backend.round_scales(operands)
            operands = attach_activations(operands, *_run_vector_operator(stage, chain.rows, arena))
            schedule = schedule_task_tiles(task.deployment, stage.matmul, chain.groups)
            launches.append(MatmulLaunch(stage.matmul, operands, chain.groups, schedule, output))

        result.mismatch_counts += settings.backend.run_launches(
            actors, arena, StageLaunches(work_items, launches, appends), result.metrics
        )

        for chain, stage, launch in zip(chains, stages, launches, strict=True):
            schedule = launch.schedule
            result.tile_counts += np.bincount(schedule.work_item_indices, minlength=len(work_items))
            result.core_tile_counts += np.bincount(schedule.cores, minlength=len(result.core_tile_counts))
            with result.measure_activity("verification"):
                result.mismatch_counts += _count_vector_mismatches(stage, chain, launch.operands)
                result.mismatch_counts += _count_matmul_mismatches(
                    launch, work_items, settings.checks_all_cells
                )
            chain.rows = launch.output


def _run_vector_operator(stage: Stage, rows: Bf16Array, arena: Arena) -> Quantized:
    operator, kernel = stage.vector, stage.matmul.kernel
    if operator is None:
        return rows, None
    number_format = FORMATS[kernel.activation_format]
    out = arena.allocate_array(
        (len(rows), kernel.k // number_format.values_per_element), number_format.storage
    )
    if operator.activation is None:
        return quantize_rows(rows, number_format.name, kernel.scaling, out=out)
    return quantize_activations(
        rows,
        number_format.name,
        kernel.scaling,
        activation=operator.activation,
        is_gated=operator.is_gated,
        out=out,
    )


def _count_vector_mismatches(stage: Stage, chain: ChainState, operands: MatmulOperands) -> IntArray:
    """[items]: 1 if the x and scales that the matmul received are wrong in a row of the item."""
    if stage.vector is None:
        return np.zeros(len(chain.groups.sizes), np.int64)
    is_mismatched = find_mismatched_rows(
        chain.rows,
        operands.x,
        operands.x_scale,
        operands.x_format,
        operands.scaling,
        activation=stage.vector.activation,
        is_gated=stage.vector.is_gated,
    )
    return _flag_work_items(chain.groups, is_mismatched)


def _count_matmul_mismatches(launch: MatmulLaunch, work_items: WorkItems, check_all_cells: bool) -> IntArray:
    """[items]: tiles with a wrong value or expert, plus one unless each cell is covered exactly once."""
    tiles, _, work_item_indices = launch.schedule
    is_mismatched = find_mismatched_tiles(launch.operands, tiles, launch.output, check_all_cells)
    if launch.operator.scope is Scope.ROUTED:  # the reference uses the tile's own expert
        row_work_items, row_slots, _ = launch.groups.locate_rows()
        row_experts = work_items.slot_experts[row_work_items, row_slots]
        tile_experts = launch.groups.experts[tiles["expert"]]
        is_mismatched |= (row_experts[tiles["m0"]] != tile_experts) | (
            row_experts[tiles["m1"] - 1] != tile_experts
        )
    mismatch_counts = np.bincount(work_item_indices[is_mismatched], minlength=len(launch.groups.sizes))
    return mismatch_counts + _flag_work_items(
        launch.groups, find_coverage_errors(tiles, *launch.output.shape)
    )


def _flag_work_items(groups: RowGroups, is_row_flagged: BoolArray) -> IntArray:
    """[items]: 1 if the item has a flagged row, otherwise 0."""
    flags_before_row = np.append(0, is_row_flagged.cumsum())
    has_flag = flags_before_row[groups.row_offsets + groups.sizes] > flags_before_row[groups.row_offsets]
    return np.asarray(has_flag.any(axis=1), np.int64)


def _compute_digests(chains: list[ChainState], appends: KvAppends | None) -> list[str]:
    """SHA-256 of each work item's output rows in group list order, followed by its KV cache if given."""
    digests = [hashlib.sha256() for _ in chains[0].groups.sizes]
    for chain in chains:
        starts, sizes = chain.groups.row_offsets.tolist(), chain.groups.sizes.tolist()
        for digest, group_starts, group_sizes in zip(digests, starts, sizes, strict=True):
            for start, size in zip(group_starts, group_sizes, strict=True):
                if size:
                    digest.update(chain.rows[start : start + size].data)
    if appends is not None:
        for work_item_index, digest in enumerate(digests):
            digest.update(appends.get_work_item_cache(work_item_index).data)
    return [digest.hexdigest() for digest in digests]
