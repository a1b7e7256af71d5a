"""Integer rounding for compiled code, which cannot call `moe_common.arrays`."""

from typing import cast

import numpy as np

from aicore_kernels.jit import cached_jit

INT64_ZERO = cast(int, np.int64(0))
"""Initializes counters. For the literal 0, Numba would compile each function they are passed to twice."""


@cached_jit()
def ceil_div(dividend: int, divisor: int) -> int:
    """For dividend >= 0 and divisor > 0. Most entries need no division, and unsigned division is faster."""
    if dividend <= divisor:
        return int(dividend > 0)
    return np.int64(np.uint64(dividend + divisor - 1) // np.uint64(divisor))  # type: ignore[return-value]


@cached_jit()
def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple
