"""What an executor sends to an NPU actor. Only the actor imports torch."""

from collections.abc import Hashable
from dataclasses import dataclass

from aicore_kernels.modes import QuantMode
from moe_common.arrays import Bf16Array, IntArray


@dataclass(frozen=True)
class DeviceSettings:
    mode: QuantMode
    has_bf16_scales: bool
    l2_bytes: int


@dataclass(frozen=True)
class GroupedLaunch:
    """One matmul of one work item."""

    weight_key: Hashable
    """Equal for launches with the same weights."""
    weight_indices: list[int]
    """[slots]: each slot's index in the task's weights."""
    group_sizes: list[int]
    row_indices: IntArray
    """The rows of the task's x, in group list order."""
    buffer_row_count: int
    """M: x is padded to this many rows."""


@dataclass(frozen=True)
class ScatterLaunch:
    var: Bf16Array
    """[B, H, V, D]"""
    updates: Bf16Array
    """[B, H, S, D]"""
    starts: IntArray
    """[B], as is `lengths`."""
    lengths: IntArray
