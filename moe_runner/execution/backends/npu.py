"""The NPU back end: an actor for each device launches the operators through torch_npu, and times them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from aicore_kernels.formats import decode, encode
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.scatter_slices import core_slices
from moe_common.arrays import Bf16Array, IntArray, concatenate_ranges
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import Scope
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.arena import Arena, ArenaReference, load_value
from moe_runner.execution.backends.interface import ActorClient, ExecutionMetrics, MatmulLaunch, StageLaunches
from moe_runner.execution.backends.npu_launches import DeviceSettings, GroupedLaunch, ScatterLaunch
from moe_runner.execution.kv_append import KvAppends, count_cache_rows, finish_appends


class _DeviceJob(NamedTuple):
    """One launch of one work item."""

    work_item_index: int
    launch: GroupedLaunch | ScatterLaunch
    operands: MatmulOperands | None
    output: Bf16Array
    """In the arena: the task's output rows, or the launch's updated cache."""


@dataclass(frozen=True)
class NpuBackend:
    deployment: Deployment
    device_names: list[str]
    """One for each actor of the node."""

    @property
    def notes(self) -> list[str]:
        device_names = ", ".join(sorted(set(self.device_names)))
        return [f"measured on {device_names}, and modelled for {self.deployment.chip.name}"]

    @property
    def settings(self) -> DeviceSettings:
        chip, mode = self.deployment.chip, self.deployment.mode
        needs_bf16_scales = chip.arch == "910b" and mode.scaling == "channel"  # for bf16 output
        return DeviceSettings(mode=mode, has_bf16_scales=needs_bf16_scales, l2_bytes=chip.l2_bytes)

    def round_scales(self, operands: MatmulOperands) -> MatmulOperands:
        if not self.settings.has_bf16_scales or operands.weight_scale is None:
            return operands
        return replace(operands, weight_scale=decode(encode(operands.weight_scale, "bf16"), "bf16"))

    def run_launches(
        self, actors: ActorClient, arena: Arena, launches: StageLaunches, metrics: ExecutionMetrics
    ) -> IntArray:
        work_items = launches.work_items
        for matmul in launches.matmuls:
            jobs = [
                _DeviceJob(
                    index,
                    self._build_grouped_launch(work_items, matmul, index),
                    matmul.operands,
                    matmul.output,
                )
                for index in np.flatnonzero(matmul.groups.sizes.any(axis=1)).tolist()
            ]
            durations_us = self._run_jobs(actors, arena, work_items, jobs)
            if matmul.operator.scope is Scope.ROUTED:  # servers run the others with a dense kernel instead
                for job, duration_us in zip(jobs, durations_us, strict=True):
                    metrics.measured_us[job.work_item_index] += duration_us
                    metrics.measurements.append(
                        self._describe_launch(work_items, matmul, job.work_item_index)
                        | {"duration_us": duration_us}
                    )
        if launches.appends is None:
            return np.zeros(len(work_items), np.int64)
        return self._run_appends(actors, arena, work_items, launches.appends, metrics)

    def _run_appends(
        self,
        actors: ActorClient,
        arena: Arena,
        work_items: WorkItems,
        appends: KvAppends,
        metrics: ExecutionMetrics,
    ) -> IntArray:
        launches = _build_scatter_launches(appends)
        jobs = [
            _DeviceJob(index, launch, None, arena.allocate_array(launch.var.shape, launch.var.dtype))
            for index, launch in zip(appends.launch_work_item_indices.tolist(), launches, strict=True)
        ]
        durations_us = self._run_jobs(actors, arena, work_items, jobs)
        np.add.at(metrics.measured_us, appends.launch_work_item_indices, durations_us)
        emulated_slices = core_slices(appends.batch, np.arange(self.deployment.chip.vector_cores))
        mismatch_counts = finish_appends(appends, [emulated_slices])
        for job, launch in zip(jobs, launches, strict=True):
            mismatch_counts[job.work_item_index] += not np.array_equal(job.output, launch.var)
            launch.var[:] = job.output  # the digest is of what the device wrote
        return mismatch_counts

    def _run_jobs(
        self, actors: ActorClient, arena: Arena, work_items: WorkItems, jobs: list[_DeviceJob]
    ) -> list[float]:
        """Run each job on the NPU of its work item -> their microseconds."""
        indices_by_actor = defaultdict(list)
        for index, job in enumerate(jobs):
            indices_by_actor[self._get_actor(work_items, job.work_item_index)].append(index)
        reference = arena.put_value(jobs)
        calls = [
            actors.submit(actor, run_device_jobs, reference, indices, self.settings)
            for actor, indices in indices_by_actor.items()
        ]
        durations_us: dict[int, float] = {}
        for indices, actor_durations_us in zip(indices_by_actor.values(), actors.gather(calls), strict=True):
            durations_us.update(zip(indices, actor_durations_us, strict=True))
        return [durations_us[index] for index in range(len(jobs))]

    def _get_actor(self, work_items: WorkItems, work_item_index: int) -> int:
        return int(work_items.device_ids[work_item_index]) % len(self.device_names)

    def _build_grouped_launch(
        self, work_items: WorkItems, matmul: MatmulLaunch, work_item_index: int
    ) -> GroupedLaunch:
        groups = matmul.groups
        # An idle slot may get another expert's weights, which are never read.
        group_sizes, weight_indices = groups.sizes[work_item_index], groups.weight_indices[work_item_index]
        layer = int(work_items.layer_ids[work_item_index])
        return GroupedLaunch(
            weight_key=(layer, matmul.operator.name, *groups.experts[weight_indices].tolist()),
            weight_indices=weight_indices.tolist(),
            group_sizes=group_sizes.tolist(),
            row_indices=concatenate_ranges(groups.row_offsets[work_item_index], group_sizes),
            buffer_row_count=int(
                self.deployment.get_buffer_row_counts(group_sizes.sum(), matmul.operator.scope)
            ),
        )

    def _describe_launch(
        self, work_items: WorkItems, matmul: MatmulLaunch, work_item_index: int
    ) -> dict[str, Any]:
        """A row of the `measurements` table, without its duration."""
        group_sizes = matmul.groups.sizes[work_item_index]
        # To `calibrate`, a list of one group would mean the dense kernel.
        group_list = [*group_sizes, 0] if len(group_sizes) == 1 else group_sizes
        return {
            **{name: int(values[work_item_index]) for name, values in work_items.key_columns.items()},
            "launch": matmul.operator.name,
            "npu": self.device_names[self._get_actor(work_items, work_item_index)],
            "op": "matmul",
            "dtype": self.deployment.mode.name,
            "n": matmul.operator.kernel.n,
            "k": matmul.operator.kernel.k,
            "capacity": int(self.deployment.get_buffer_row_counts(group_sizes.sum())),
            "group_list": " ".join(map(str, group_list)),
        }


def get_device_name() -> str:
    """Runs in an NPU actor, as does `run_device_jobs`. Only there is torch imported."""
    from moe_runner.execution.backends import npu_device

    return npu_device.get_device_name()


def run_device_jobs(
    reference: ArenaReference, job_indices: list[int], settings: DeviceSettings
) -> list[float]:
    """Write the outputs of these elements of a shared list of `_DeviceJob` -> their microseconds."""
    from moe_runner.execution.backends import npu_device

    jobs = load_value(reference)
    durations_us = []
    for _, launch, operands, output in (jobs[index] for index in job_indices):
        if isinstance(launch, ScatterLaunch):
            output[:], duration_us = npu_device.run_scatter_list(launch, settings)
        else:
            output[launch.row_indices], duration_us = npu_device.run_grouped_matmul(
                operands, launch, settings
            )
        durations_us.append(duration_us)
    return durations_us


def _build_scatter_launches(appends: KvAppends) -> list[ScatterLaunch]:
    """Each launch's arguments. `var` is a view of `appends.cache`."""
    batch = appends.batch
    tilings = [launch.tiling for launch in appends.launches]
    launches = []
    for tiling, offsets, row_bounds in zip(tilings, batch.launches, batch.row_bounds, strict=True):
        shape = (tiling.batch_size, tiling.outer_size, -1, tiling.inner_size)
        cache_rows = slice(offsets["var_row_offset"], offsets["var_row_offset"] + count_cache_rows(tiling))
        entries = slice(offsets["entry_offset"], offsets["entry_offset"] + tiling.batch_size)
        launches.append(
            ScatterLaunch(
                var=appends.cache[cache_rows].reshape(shape),
                updates=batch.updates[row_bounds[0] : row_bounds[-1]].reshape(shape),
                starts=batch.starts[entries],
                lengths=batch.lengths[entries],
            )
        )
    return launches
