"""torch_npu's operators on Ray actors, one per AI core, with a table of metrics for each core."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import psutil
import torch
from numpy.typing import NDArray

from aicore_kernels.matmul.compute import load_kernel_addresses
from aicore_kernels.matmul.grouped_call import GroupedCall
from aicore_kernels.matmul.tile_table import convert_schedule
from aicore_kernels.matmul.weights import Weights
from aicore_kernels.scatter_slices import core_slices
from aicore_kernels.schedule.kernel import Kernel, check_scheduler, compute_zero_fill_ranges
from aicore_kernels.schedule.tiles import TileSchedule, build_tile_schedule
from aicore_kernels.torch_api.matmul import run_grouped_matmul
from aicore_kernels.torch_api.scatter import check_scatter_list, clone_tensors
from aicore_kernels.torch_api.weights import PackedWeight, is_nz_weight
from moe_common.arrays import FloatArray
from moe_common.errors import InputError
from moe_runner.chips.chip import Chip, load_chip
from moe_runner.deployment.deployment import TileShape, resolve_tile
from moe_runner.execution.core_compute import multiply_actor_tiles
from moe_runner.execution.fan_out import assemble_blocks, assign_actors, assign_tiles, assign_vector_cores
from moe_runner.execution.pool import ObjectHandle, Pool, open_pool
from moe_runner.execution.ray_start import ray_session


class MatmulResult(NamedTuple):
    outputs: list[torch.Tensor]
    cores: pd.DataFrame
    """core, tiles, cells, zeroed_cells (zero-filled cells of split-K groups with K=0), host_cpu_s"""
    tiles: pd.DataFrame
    """The schedule, with the columns of `moe-runner schedule --format csv`."""


class ScatterResult(NamedTuple):
    outputs: list[torch.Tensor]
    cores: pd.DataFrame
    """Per vector core: core, key, first_unit, units, bytes."""


@dataclass(frozen=True)
class CorePool:
    chip: Chip
    pool: Pool
    tile: TileShape | None
    scheduler: str
    _weight_handles: WeakKeyDictionary[Weights, ObjectHandle] = field(default_factory=WeakKeyDictionary)
    """Packed weights are immutable, so each is put into the object store only once."""

    def npu_grouped_matmul(
        self, x: Sequence[torch.Tensor], weight: Sequence[torch.Tensor | PackedWeight], **options: Any
    ) -> MatmulResult:
        """Takes the arguments of `torch_api.npu_grouped_matmul`."""
        core_count = self.chip.cube_cores
        schedules = []
        core_seconds = np.zeros(core_count)
        zeroed_cells = np.zeros(core_count, np.int64)

        def compute_output(
            call: GroupedCall, weight_transposed: bool, tokens_per_expert: int
        ) -> NDArray[Any]:
            out = call.allocate_output()
            kernel = self._make_kernel(call, weight_transposed, is_nz_weight(weight[0]), tokens_per_expert)
            schedule = build_tile_schedule(kernel, call.arguments.groups, out.shape[1])
            schedules.append(schedule)
            self._compute_tiles(call, schedule[schedule["redundant"] == 0], out, core_seconds)
            if call.arguments.split_k:
                starts, ends = compute_zero_fill_ranges(out[0].size, out.itemsize, core_count).T
                zeroed_cells[:] += (ends - starts) * call.matmuls.count(None)
            return out

        outputs = run_grouped_matmul(compute_output, x, weight, **options)
        tiles = np.concatenate(schedules)
        cell_counts = (tiles["m1"] - tiles["m0"]) * (tiles["n1"] - tiles["n0"])
        core_columns = {
            "core": range(core_count),
            "tiles": np.bincount(tiles["core"], minlength=core_count),
            "cells": np.bincount(tiles["core"], weights=cell_counts, minlength=core_count).astype(np.int64),
            "zeroed_cells": zeroed_cells,
            "host_cpu_s": core_seconds,
        }
        return MatmulResult(outputs, cores=pd.DataFrame(core_columns), tiles=pd.DataFrame(tiles))

    def npu_scatter_list_(self, tensors: Sequence[torch.Tensor], *args: Any, **options: Any) -> ScatterResult:
        """Takes the arguments of `torch_api.npu_scatter_list_`."""
        chip = self.chip
        call = check_scatter_list(
            tensors, *args, **options, vector_cores=chip.vector_cores, ub_bytes=chip.ub_bytes
        )
        batch = call.batch()
        batch_handle = self.pool.share(batch)
        calls = [
            self.pool.submit(actor, core_slices, batch_handle, vector_cores)
            for actor, vector_cores in assign_vector_cores(batch, self.pool.size).items()
        ]
        call.write_slices(self.pool.gather(calls))
        return ScatterResult(list(tensors), pd.DataFrame(call.core_table()))

    def npu_scatter_list(self, tensors: Sequence[torch.Tensor], *args: Any, **options: Any) -> ScatterResult:
        return self.npu_scatter_list_(clone_tensors(tensors), *args, **options)

    def _make_kernel(
        self, call: GroupedCall, weight_transposed: bool, is_nz: bool, tokens_per_expert: int
    ) -> Kernel:
        arguments = call.arguments
        chip = self.chip
        for format_name in (arguments.x.format, arguments.weights.format):
            if chip.arch == "910b" and format_name not in ("int4", "int8", "bf16", "fp16", "fp32"):
                raise InputError(f"chip {chip.name} has no {format_name} matmul; use int8, or chip='950pr'")
        return Kernel(
            arch=chip.arch,
            core_count=chip.cube_cores,
            activation_format=arguments.x.format,
            weight_format=arguments.weights.format,
            scaling=call.scaling,
            n=arguments.weights.n,
            k=arguments.weights.k,
            weight_transposed=weight_transposed,
            weight_nz=is_nz and call.scaling != "block",  # a device stores block-scaled weights in ND
            split_k=arguments.split_k,
            out_format=arguments.out_format,
            tile=self.tile,
            scheduler=self.scheduler,
            tokens_per_expert=tokens_per_expert,
        )

    def _compute_tiles(
        self, call: GroupedCall, schedule: TileSchedule, out: NDArray[Any], core_seconds: FloatArray
    ) -> None:
        groups = call.arguments.groups
        calls, targets = [], []
        for matmul_index, operands in enumerate(call.matmuls):
            if operands is None:
                continue
            if call.arguments.split_k:  # each group is a separate matmul with one weight
                matmul_schedule = schedule[schedule["entry"] == matmul_index]
                tiles = convert_schedule(matmul_schedule, experts=0, row_offsets=0)
            else:
                matmul_schedule = schedule
                entry_indices = schedule["entry"]
                tiles = convert_schedule(
                    schedule, groups.expert_ids[entry_indices], groups.offsets[entry_indices]
                )
            load_kernel_addresses(operands)  # compiles once, so that the actors find the object code cached
            weights_handle = self._weight_handles.get(operands.weights) or self.pool.share(operands.weights)
            if operands.weights.layout == "packed":
                self._weight_handles[operands.weights] = weights_handle
            cores = matmul_schedule["core"]
            actors = assign_actors(cores, 0, self.chip.cube_cores, self.pool.size)
            assignment = assign_tiles(tiles, cores, actors, self.pool.size)
            fields = self.pool.share(
                {name: value for name, value in vars(operands).items() if name != "weights"}
            )
            for actor in assignment.list_actors():
                part = assignment.select_actor(actor)
                calls.append(
                    self.pool.submit(actor, multiply_actor_tiles, weights_handle, fields, part, out.dtype)
                )
                targets.append((out[matmul_index], part))
        for (matmul_out, part), (blocks, cpu_seconds) in zip(targets, self.pool.gather(calls), strict=True):
            assemble_blocks(matmul_out, part.tiles, blocks)
            core_seconds[part.cores] += cpu_seconds


@contextmanager
def open_cores(
    chip: str | Path | Chip = "950pr",
    *,
    actors: int | None = None,
    address: str | None = None,
    tile: str | TileShape | None = None,
    scheduler: str = "vendor",
) -> Iterator[CorePool]:
    """Yield a pool of one chip's cores. By default, it runs on an embedded Ray with one actor per core."""
    chip = load_chip(chip)
    tile = resolve_tile(chip, tile)
    check_scheduler(scheduler)
    if actors is not None and not 1 <= actors <= chip.cube_cores:
        raise InputError(
            f"actors={actors} is out of range for {chip.cube_cores} cube cores; use 1 to {chip.cube_cores}"
        )
    store_bytes = psutil.virtual_memory().available // 4  # pages are committed on first write
    with (
        ray_session(address, object_store_bytes=store_bytes, preload=[multiply_actor_tiles.__module__]),
        open_pool(actors or chip.cube_cores) as pool,
    ):
        yield CorePool(chip, pool, tile, scheduler)
