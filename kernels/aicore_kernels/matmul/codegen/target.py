"""The CPU that code is generated for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from moe_common.errors import InputError

CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    lane_count: int
    """32-bit lanes in a vector. With 4, the generator uses no CPU-specific intrinsic."""

    @property
    def has_byte_dot(self) -> bool:
        """VNNI: adds four products of an unsigned and a signed byte to each lane."""
        return {16: "avx512vnni", 8: "avxvnni"}.get(self.lane_count) in self.features

    @property
    def has_byte_permute(self) -> bool:
        """VBMI: a lookup in a table of 128 bytes."""
        return self.lane_count == 16 and "avx512vbmi" in self.features

    @property
    def has_bf16_dot(self) -> bool:
        """Adds two bf16 products to each fp32 lane."""
        return self.has_byte_permute and "avx512bf16" in self.features


def detect_targets() -> dict[str, Target]:
    """The instruction sets that this CPU supports, fastest first."""
    triple = llvm.get_process_triple()
    cpu = llvm.get_host_cpu_name()
    features = frozenset(name for name, is_present in llvm.get_host_cpu_features().items() if is_present)
    base_features = frozenset(
        name for name in features if not name.startswith(("avx512", "avx10", "avxvnni", "amx"))
    )
    targets = {}
    if {"avx512bw", "avx512vl"} <= features:
        basic_features = base_features | {"avx512f", "avx512bw", "avx512vl"}
        targets["avx512"] = Target(triple, cpu, features, lane_count=16)
        targets["avx512-basic"] = Target(triple, cpu, basic_features, lane_count=16)
    if "avxvnni" in features:
        targets["avx2-vnni"] = Target(triple, cpu, base_features | {"avxvnni"}, lane_count=8)
    if {"avx2", "fma", "f16c"} <= features:
        targets["avx2"] = Target(triple, cpu, base_features, lane_count=8)
    targets["portable"] = Target(triple, cpu, base_features, lane_count=4)
    return targets


def get_host_target() -> Target:
    """The target named by AICORE_KERNELS_TARGET, or by default the fastest."""
    return _select_target(os.environ.get("AICORE_KERNELS_TARGET"))


@cache
def _select_target(name: str | None) -> Target:
    targets = detect_targets()
    if name and name not in targets:
        raise InputError(
            f"AICORE_KERNELS_TARGET={name} is not supported on this CPU; choose from {', '.join(targets)}"
        )
    return targets[name or next(iter(targets))]
