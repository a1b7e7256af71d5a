"""One grouped matmul launch: its tiles on their cores, and when each runs."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from aicore_kernels.formats import FORMATS
from aicore_kernels.group_list import (
    SPARSE_LIST,
    Groups,
    describe_vendor_difference,
    parse_group_list,
    read_group_list,
)
from aicore_kernels.schedule.kernel import CUBE_BLOCK_SIZE, MAX_CORES, Kernel, compute_zero_fill_ranges
from aicore_kernels.schedule.strips import BaseTile, select_base_tile
from aicore_kernels.schedule.tiles import build_tile_schedule
from moe_common.arrays import round_up
from moe_common.errors import InputError, check_choice
from moe_runner.chips.chip import Chip, load_chip
from moe_runner.deployment.deployment import (
    TileShape,
    list_assumptions,
    make_kernel,
    resolve_mode,
    resolve_tile,
)
from moe_runner.timing.shapes import OUT_DTYPES, list_out_dtypes
from moe_runner.timing.tile_times import TileTimes, estimate_tile_times

WEIGHT_LAYOUTS = {"KN": (False, False), "NK": (True, False), "KN-NZ": (False, True), "NK-NZ": (True, True)}
"""Name -> (`Kernel.weight_transposed`, `Kernel.weight_nz`)."""


@dataclass(frozen=True)
class ScheduledMatmul:
    chip: Chip
    quant: str
    kernel: Kernel
    groups: Groups
    m: int
    """Rows of x, or the M of a split-K launch."""
    tiles: pd.DataFrame
    """`TILE_COLUMNS`, by core and then in execution order."""
    times: TileTimes | None
    """With cold weights. None for a split-K launch, whose time is not modelled."""
    vendor_us: float | None
    """Duration under the vendor's schedule; None unless `tile` or `scheduler` selects another."""
    notes: tuple[str, ...]

    @property
    def base_tile(self) -> BaseTile:
        return select_base_tile(self.kernel, self.m, len(self.groups.sizes))

    @property
    def idle_cores(self) -> list[int]:
        return sorted(set(range(self.kernel.core_count)) - set(self.tiles["core"]))

    @property
    def padded_row_count(self) -> int:
        """Row count of a split-M launch with each group padded to a multiple of the cube block."""
        return int(round_up(self.groups.sizes, CUBE_BLOCK_SIZE).sum())

    @property
    def zero_fill_ranges(self) -> pd.DataFrame:
        """The element range of a K=0 group's output that each core zeroes; empty without such a group."""
        kernel = self.kernel
        element_count = self.m * kernel.n if kernel.split_k and not self.groups.sizes.all() else 0
        element_bytes = FORMATS[kernel.out_format].bits // 8
        starts, ends = compute_zero_fill_ranges(element_count, element_bytes, kernel.core_count).T
        cores = np.flatnonzero(ends > starts)
        return pd.DataFrame({"core": cores, "start": starts[cores], "end": ends[cores]})


def schedule(
    group_list: str | ArrayLike,
    n: int,
    k: int,
    *,
    group_list_type: int = 1,
    chip: str | Path | Chip = "950pr",
    cores: int | None = None,
    quant: str | None = None,
    capacity: int | None = None,
    tile: str | TileShape | None = None,
    scheduler: str = "vendor",
    weight_layout: str | None = None,
    out_dtype: str = "bf16",
    tuning_config: int = 0,
    split_k: int | None = None,
) -> ScheduledMatmul:
    """Schedule x [rows, k] times weights [experts, k, n], and estimate its time.

    `tuning_config` is an expert's expected row count. `split_k` is the M of a launch whose groups split K.
    """
    chip = load_chip(chip)
    if cores is not None:
        if not 1 <= cores <= MAX_CORES:
            raise InputError(f"--cores {cores} is out of range; give 1 to {MAX_CORES}")
        chip = replace(chip, cube_cores=cores)
    mode = resolve_mode(chip, quant)
    kernel = make_kernel(chip, mode, n, k, tile=resolve_tile(chip, tile), scheduler=scheduler)
    kernel = replace(kernel, out_format=out_dtype, tokens_per_expert=tuning_config)
    if split_k is not None:
        kernel = replace(kernel, split_k=True, weight_transposed=False, weight_nz=False)
    if weight_layout is not None:
        check_choice("--weight-layout", weight_layout.upper(), WEIGHT_LAYOUTS)
        is_transposed, is_nz = WEIGHT_LAYOUTS[weight_layout.upper()]
        kernel = replace(kernel, weight_transposed=is_transposed, weight_nz=is_nz)
    _check_kernel_support(kernel, mode.name)
    if isinstance(group_list, str):
        groups = parse_group_list(group_list, group_list_type)
    else:
        groups = read_group_list(group_list, group_list_type)

    times = vendor_us = None
    if split_k is None:
        m = _resolve_row_count(groups, capacity)
        times = estimate_tile_times(chip, kernel, groups, m)
        tiles = times.tiles
        vendor_kernel = replace(kernel, tile=None, scheduler="vendor")
        if vendor_kernel != kernel:
            vendor_us = estimate_tile_times(chip, vendor_kernel, groups, m).launch_end_us
    else:
        if group_list_type == SPARSE_LIST or capacity is not None:
            raise InputError("--split-k requires --group-list-type 0 or 1, and no --capacity")
        m = split_k
        _check_split_k_shape(groups, m, k)
        tiles = build_tile_schedule(kernel, groups, m)

    notes = list(list_assumptions(chip, mode))
    if vendor_difference := describe_vendor_difference(groups, chip.arch):
        notes.append(vendor_difference)
    if tuning_config:
        notes.append("with a tuning config the vendor may also lower the tile height, which is not emulated")
    return ScheduledMatmul(
        chip=chip,
        quant=mode.name,
        kernel=kernel,
        groups=groups,
        m=m,
        tiles=pd.DataFrame(tiles),
        times=times,
        vendor_us=vendor_us,
        notes=tuple(notes),
    )


def _check_kernel_support(kernel: Kernel, quant: str) -> None:
    """Raise for a combination of options that the device has no kernel for."""
    is_fp16 = quant == "bf16" and kernel.out_format == "fp16"  # the bf16 mode stands for both 16-bit formats
    out_dtypes = list_out_dtypes("fp16" if is_fp16 else kernel.activation_format)
    if kernel.out_format in OUT_DTYPES and kernel.out_format not in out_dtypes:
        raise InputError(
            f"--out-dtype {kernel.out_format} is not an output of {quant}; "
            f"choose from {', '.join(out_dtypes)}"
        )
    check_choice("--out-dtype", kernel.out_format, out_dtypes)
    if kernel.tokens_per_expert and kernel.arch != "910b":
        raise InputError(f"--tuning-config {kernel.tokens_per_expert} has no effect on a 950; omit it")
    if kernel.weight_format == "e2m1" and (kernel.k % 2 or kernel.k == 2):
        raise InputError(f"--k {kernel.k} is invalid for {quant}; give an even number above 2")
    if FORMATS[kernel.weight_format].bits == 4 and kernel.n % 2 and not kernel.weight_transposed:
        raise InputError(f"--n {kernel.n} is invalid for {quant} weights stored (K, N); give an even number")
    if kernel.split_k and quant in ("w8a8", "mxfp4", "w4a8", "w4a8-mx"):
        raise InputError(f"--quant {quant} has no split-K kernel; use fp8-block, hif8-block, mxfp8 or bf16")
    if kernel.split_k and (kernel.weight_transposed or kernel.weight_nz):
        raise InputError("split-K weights are stored KN; omit --weight-layout")
    if kernel.weight_nz and kernel.scaling == "block":
        raise InputError(f"{quant} weights cannot be NZ on a device; use --weight-layout KN or NK")


def _resolve_row_count(groups: Groups, capacity: int | None) -> int:
    """Row count of x in a split-M launch."""
    if capacity is None:
        return groups.total_size
    if capacity < max(groups.total_size, 1):
        raise InputError(
            f"--capacity {capacity} is too small for the group list's {groups.total_size} rows; increase it"
        )
    return capacity


def _check_split_k_shape(groups: Groups, m: int, k: int) -> None:
    if m < 1:
        raise InputError(f"--split-k {m} is not a row count; give the M of each group's output")
    if groups.total_size > k:
        raise InputError(
            f"the group list splits K and sums to {groups.total_size}, more than --k {k}; increase --k"
        )
