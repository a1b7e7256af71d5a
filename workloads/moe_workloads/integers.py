"""Validation of the integers in user input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.limits import MAX_CELLS


def parse_integers(values: Any, name: str, low: int, high: int) -> SignedIntArray:
    """Convert an array, tensor or nested list to signed integers from `low` to `high`, inclusive.

    `name` is the singular noun for one value. An error reports the first invalid value and its index.
    """
    if isinstance(values, list | tuple) and values and _is_tensor(values[0]):
        values = [parse_integers(tensor, name, low, high) for tensor in values]
    if _is_tensor(values):
        values = _convert_tensor(values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name}s differ in length; the file may be truncated") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"each {name} must be an integer from {low} to {high:,}, not text or null")
    if array.dtype.kind == "f":
        array = array.astype(np.float64, copy=False)
    _check_values(array, name, low, high)
    if array.dtype.kind == "i":
        return array
    return array.astype(np.int16 if high < 2**15 else np.int64)


def describe_integer_error(value: float, low: int, high: int) -> str:
    """Why `value` is not an integer from `low` to `high`, as the text that follows it in a message."""
    if not np.isfinite(value):
        cause = "is not a number"
    elif value % 1:
        cause = "is a fraction"
    elif value < 0 <= low:
        cause = "is negative"
    else:
        cause = "is out of range"
    return f"{cause}; it must be an integer from {low} to {high:,}"


def _is_tensor(value: Any) -> bool:
    """Detect a torch tensor without importing torch."""
    return hasattr(value, "detach")


def _convert_tensor(tensor: Any) -> Any:
    """Convert a torch tensor on any device to a NumPy array."""
    if tensor.numel() > MAX_CELLS:  # with strides of 0, a small file can declare any shape
        raise InputError(f"shape {list(tensor.shape)} exceeds the limit of {MAX_CELLS:,} values")
    if tensor.is_floating_point():
        tensor = tensor.double()  # NumPy has no bfloat16
    return tensor.detach().cpu().to_dense().numpy()


def _check_values(array: NDArray[Any], name: str, low: int, high: int) -> None:
    if not array.size:
        return
    is_float = array.dtype.kind == "f"
    if not is_float and low <= int(array.min()) and int(array.max()) <= high:
        return
    is_valid = (array >= low) & (array <= high)
    if is_float:
        is_valid &= array == np.floor(array)
    if not is_valid.all():
        index = [int(coordinate) for coordinate in np.unravel_index(is_valid.argmin(), array.shape)]
        value = array[tuple(index)]
        location = f" at {index}" if index else ""
        raise InputError(f"{name} {value}{location} {describe_integer_error(value, low, high)}")
