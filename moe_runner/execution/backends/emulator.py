"""The emulating back end: Ray actors compute the tiles and scatter slices of the AI cores."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from aicore_kernels.matmul.compute import load_kernel_addresses
from aicore_kernels.matmul.operands import MatmulOperands
from moe_common.arrays import IntArray
from moe_runner.deployment.deployment import Deployment
from moe_runner.execution.arena import Arena
from moe_runner.execution.backends.interface import (
    ActorClient,
    BackendUnavailableError,
    ExecutionMetrics,
    MatmulLaunch,
    StageLaunches,
)
from moe_runner.execution.cluster import Node
from moe_runner.execution.core_compute import MatmulJob, ScatterJob, import_core_modules, run_core_jobs
from moe_runner.execution.fan_out import assemble_blocks, assign_actors, assign_tiles, assign_vector_cores
from moe_runner.execution.kv_append import finish_appends
from moe_runner.execution.options import ExecutionOptions, uses_embedded_ray
from moe_runner.execution.pool import Pool


@dataclass(frozen=True)
class EmulatorBackend:
    notes: list[str] = field(default_factory=list)

    def round_scales(self, operands: MatmulOperands) -> MatmulOperands:
        return operands

    def run_launches(
        self, actors: ActorClient, arena: Arena, launches: StageLaunches, metrics: ExecutionMetrics
    ) -> IntArray:
        matmul_jobs = [self._build_matmul_job(launch, actors.size, arena) for launch in launches.matmuls]
        busy_actors = {actor for job in matmul_jobs for actor in job.assignment.list_actors()}
        scatter_job = None
        if launches.appends is not None:
            batch = launches.appends.batch
            scatter_job = ScatterJob(batch, assign_vector_cores(batch, actors.size))
            busy_actors.update(scatter_job.actor_cores)

        reference = arena.put_value((matmul_jobs, scatter_job))
        actor_slices = actors.gather(
            [actors.submit(actor, run_core_jobs, reference, actor) for actor in busy_actors]
        )

        for launch, job in zip(launches.matmuls, matmul_jobs, strict=True):
            assemble_blocks(launch.output, job.assignment.tiles, job.blocks)
            np.add.at(metrics.core_seconds, job.assignment.cores, job.cpu_seconds)
        if launches.appends is None:
            return np.zeros(len(launches.work_items), np.int64)
        return finish_appends(launches.appends, filter(None, actor_slices))

    def _build_matmul_job(self, launch: MatmulLaunch, actor_count: int, arena: Arena) -> MatmulJob:
        load_kernel_addresses(
            launch.operands
        )  # compiles once, so that the actors find the object code cached
        tiles, cores, work_item_indices = launch.schedule
        actors = assign_actors(cores, work_item_indices, launch.operator.kernel.core_count, actor_count)
        assignment = assign_tiles(tiles, cores, actors, actor_count)
        return MatmulJob(
            operands=launch.operands,
            assignment=assignment,
            blocks=arena.allocate_array((assignment.cell_bounds[-1],), launch.output.dtype),
            cpu_seconds=arena.allocate_array(assignment.cores.shape, np.float64),
        )


def check_emulator_support(deployment: Deployment, options: ExecutionOptions) -> None:
    if options.actors and uses_embedded_ray(options.address):  # otherwise the node count is not yet known
        _check_actor_count(options.actors, 1, deployment.chip.cube_cores)


def _check_actor_count(actor_count: int, node_count: int, core_count: int) -> None:
    total_core_count = node_count * core_count
    if actor_count > total_core_count and actor_count % total_core_count:
        lower_multiple = actor_count - actor_count % total_core_count
        nodes = f" on each of {node_count} nodes" if node_count > 1 else ""
        raise BackendUnavailableError(
            f"--actors {actor_count} is more than the chip's {core_count} cores{nodes}, so it must be a "
            f"multiple of {total_core_count}; give {lower_multiple} or {lower_multiple + total_core_count}"
        )


def assign_core_actors(
    deployment: Deployment, options: ExecutionOptions, nodes: Sequence[Node]
) -> dict[Node, int]:
    """An actor for each cube core on every node that has CPUs, or `options.actors` in equal parts."""
    used_nodes = ([node for node in nodes if node.cpu_count] or nodes[:1])[: options.nodes][: options.actors]
    actor_count = options.actors or deployment.chip.cube_cores * len(used_nodes)
    _check_actor_count(actor_count, len(used_nodes), deployment.chip.cube_cores)
    return {node: len(range(index, actor_count, len(used_nodes))) for index, node in enumerate(used_nodes)}


def create_emulator(deployment: Deployment, actors: Pool) -> EmulatorBackend:
    actors.gather(actors.broadcast(import_core_modules))  # so that the actors' start is timed as start-up
    return EmulatorBackend()
