"""The parameters of a grouped matmul that the host has before the group list is known."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from aicore_kernels.modes import Scaling
from moe_common.arrays import IntArray, ceil_div, round_up
from moe_common.errors import InputError, check_choice

ARCHITECTURES = ("950", "910b")
SCHEDULERS = ("vendor", "balanced")
CUBE_BLOCK_SIZE = 16
"""The cube pads a tile's rows and columns to a multiple of this."""
MAX_CORES = 1024
MAX_DIMENSION = 2**24
MAX_TILES = 2**22
"""Per launch."""

# The vendor's kernel families: block-scaled, per-channel and MX on the 950, and the 910B's.
FAMILY_GB, FAMILY_PLAIN, FAMILY_MX, FAMILY_910B = range(4)
_FAMILY_CODES = {"gb": FAMILY_GB, "plain": FAMILY_PLAIN, "mx": FAMILY_MX, "910b": FAMILY_910B}


class TailSplitRule(NamedTuple):
    """The tail split makes at most one piece per granularity, and rounds its size up to the alignment."""

    granularity_m: int
    granularity_n: int
    alignment_m: int
    alignment_n: int


class TilingRules(NamedTuple):
    """A `Kernel` as integers, for compiled code."""

    family: int
    core_count: int
    n: int
    k: int
    split_k: int
    is_balanced: int
    c0: int
    """Elements in 32 bytes of an operand."""
    weight_transposed: int
    weight_nz: int
    out_bits: int
    """16 for fp16 and bf16, 32 for int32, otherwise 0: the cases that the 910B's tiling distinguishes."""
    tokens_per_expert: int
    tile_m: int
    """0 selects the tile shape by the vendor's rules."""
    tile_n: int
    is_dense: int
    # The fields of `TailSplitRule`.
    granularity_m: int
    granularity_n: int
    alignment_m: int
    alignment_n: int


@dataclass(frozen=True)
class Kernel:
    """One grouped matmul, x [M, k] by weights [experts, k, n], on one chip."""

    arch: str
    core_count: int
    activation_format: str
    weight_format: str
    scaling: Scaling
    n: int
    k: int
    weight_transposed: bool = False
    """The weights are stored (N, K)."""
    weight_nz: bool = False
    split_k: bool = False
    out_format: str = "bf16"
    tile: tuple[int, int] | None = None
    """(rows, columns); overrides the vendor's tile shape."""
    scheduler: str = "vendor"
    tokens_per_expert: int = 0
    """`tuning_config[0]`; 0 is unset. Only the 910B reads it."""
    dense: bool = False
    """An ordinary matmul with one weight and no group list, tiled to occupy all cores."""

    def __post_init__(self) -> None:
        check_choice("architecture", self.arch, ARCHITECTURES)
        check_scheduler(self.scheduler)
        _check_range("core_count", self.core_count, 1, MAX_CORES)
        _check_range("n", self.n, 1, MAX_DIMENSION)
        _check_range("k", self.k, 0 if self.split_k else 1, MAX_DIMENSION)
        if self.tile is not None and not all(1 <= size <= MAX_DIMENSION for size in self.tile):
            raise InputError(f"tile {self.tile} is out of range; give sizes of 1 to {MAX_DIMENSION}")
        if self.tokens_per_expert < 0:
            raise InputError(f"tuning_config[0]={self.tokens_per_expert} is negative; 0 leaves it unset")

    @property
    def family(self) -> Literal["gb", "plain", "mx", "910b"]:
        if self.arch == "910b":
            return "910b"
        if self.scaling == "block":
            return "gb"
        return "mx" if self.scaling == "mx" else "plain"

    @cached_property
    def tiling_rules(self) -> TilingRules:
        c0 = 64 if self.activation_format in ("e2m1", "e1m2") else 32
        tile_m, tile_n = self.tile or (0, 0)
        return TilingRules(
            family=_FAMILY_CODES[self.family],
            core_count=int(self.core_count),
            n=int(self.n),
            k=int(self.k),
            split_k=int(self.split_k),
            is_balanced=int(self.scheduler == "balanced"),
            c0=c0,
            weight_transposed=int(self.weight_transposed),
            weight_nz=int(self.weight_nz),
            out_bits={"bf16": 16, "fp16": 16, "int32": 32}.get(self.out_format, 0),
            tokens_per_expert=int(self.tokens_per_expert),
            tile_m=int(tile_m),
            tile_n=int(tile_n),
            is_dense=int(self.dense),
            **self._select_tail_split_rule(c0)._asdict(),
        )

    def _select_tail_split_rule(self, c0: int) -> TailSplitRule:
        if self.split_k:
            granularity = 16 if self.family == "mx" else 128
            return TailSplitRule(granularity, granularity, alignment_m=128, alignment_n=128)
        if self.family == "mx":
            alignment_n = 16 if self.weight_transposed else c0
            return TailSplitRule(granularity_m=1, granularity_n=16, alignment_m=1, alignment_n=alignment_n)
        if self.weight_transposed:
            alignment_n = 16 if self.weight_nz else 1
            return TailSplitRule(granularity_m=16, granularity_n=16, alignment_m=1, alignment_n=alignment_n)
        return TailSplitRule(granularity_m=16, granularity_n=128, alignment_m=1, alignment_n=128)


def _check_range(parameter: str, value: int, minimum: int, maximum: int) -> None:
    if not minimum <= value <= maximum:
        raise InputError(f"{parameter}={value} is out of range; give {minimum} to {maximum}")


def check_scheduler(name: str) -> None:
    check_choice("scheduler", name, SCHEDULERS)


def compute_zero_fill_ranges(element_count: int, element_bytes: int, core_count: int) -> IntArray:
    """[core_count, 2]: the start and end of the output elements that each core zeroes for a group with K=0.

    Range sizes are multiples of 32 bytes, so a small output leaves the last cores an empty range.
    """
    elements_per_core = round_up(ceil_div(element_count, core_count), 32 // element_bytes)
    bounds = np.minimum(np.arange(core_count + 1, dtype=np.int64) * elements_per_core, element_count)
    return np.stack([bounds[:-1], bounds[1:]], axis=1)
