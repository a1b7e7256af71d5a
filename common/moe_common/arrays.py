"""Array type aliases, and index arithmetic."""

from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
SignedIntArray = NDArray[np.signedinteger[Any]]
"""Signed integers of any width."""
FloatArray = NDArray[np.float64]
Float32Array = NDArray[np.float32]
BoolArray = NDArray[np.bool_]
Bf16Array = NDArray[np.uint16]
"""bfloat16 values as their bits, since NumPy has no such dtype."""

Integers = TypeVar("Integers", int, NDArray[Any])


@overload
def ceil_div(dividend: int, divisor: int) -> int: ...
@overload
def ceil_div(dividend: NDArray[Any], divisor: int | NDArray[Any]) -> NDArray[Any]: ...
@overload
def ceil_div(dividend: int, divisor: NDArray[Any]) -> NDArray[Any]: ...
def ceil_div(dividend: Any, divisor: Any) -> Any:
    """`dividend / divisor` rounded up, for integers or signed integer arrays."""
    return -(-dividend // divisor)


def round_up(value: Integers, multiple: int) -> Integers:
    """The smallest multiple of `multiple` that is at least `value`."""
    rounded: Integers = ceil_div(value, multiple) * multiple
    return rounded


def compute_offsets(lengths: NDArray[np.integer]) -> IntArray:
    """Start index [n] of each segment when segments of `lengths` [n] are concatenated."""
    return np.asarray(lengths.cumsum(dtype=np.int64) - lengths)


def concatenate_ranges(starts: int | NDArray[np.integer], lengths: NDArray[np.integer]) -> IntArray:
    """`arange(start, start + length)` for each pair, concatenated: [lengths.sum()]."""
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - compute_offsets(lengths), lengths))


def split_by_key(values: NDArray[Any], keys: NDArray[np.integer]) -> list[NDArray[Any]]:
    """Split `values` [n] wherever `keys` [n] changes. Empty input gives no segments."""
    if not len(values):
        return []
    return np.split(values, np.flatnonzero(np.diff(keys)) + 1)


def divide_or_zero(numerator: Any, denominator: Any) -> Any:
    """`numerator / denominator` for scalars, arrays or Series, and 0 where `denominator` is not positive."""
    return numerator / np.where(np.asarray(denominator) > 0, denominator, np.inf)
