"""Argument checks shared by the operators of an MoE layer."""

from collections.abc import Collection
from numbers import Real
from typing import Any

import torch
from numpy.typing import NDArray

from aicore_kernels.torch_api.tensors import require_cpu_tensor, require_integers
from moe_common.errors import InputError

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int32, torch.int64)

Shape = tuple[int | str, ...]
"""An expected shape. A string names an axis of any length."""


def read_tensor(
    tensor: torch.Tensor, parameter: str, dtypes: Collection[torch.dtype], *shapes: Shape
) -> torch.Tensor:
    """`tensor`, detached, if it has one of `dtypes` and one of `shapes`. Without `shapes`, any is valid."""
    require_cpu_tensor(tensor, parameter)
    if tensor.dtype not in dtypes:
        raise InputError(f"{parameter} is {tensor.dtype}; pass {' or '.join(map(str, dtypes))}")
    if shapes and not any(_matches_shape(tensor.shape, shape) for shape in shapes):
        expected = " or ".join(str(shape).replace("'", "") for shape in shapes)
        raise InputError(f"{parameter} has shape {tuple(tensor.shape)}; pass {expected}")
    return tensor.detach() if tensor.requires_grad else tensor


def _matches_shape(actual: torch.Size, expected: Shape) -> bool:
    if len(actual) != len(expected):
        return False
    return all(isinstance(size, str) or size == actual[axis] for axis, size in enumerate(expected))


def read_integer(value: int | None, parameter: str, default: int, choices: Collection[int] = ()) -> int:
    """`value`, or `default` for None. If there are `choices`, it must be one of them."""
    if value is None:
        return default
    if not isinstance(value, int):  # the check against `Integral` is ten times slower
        require_integers(**{parameter: value})
    if choices and value not in choices:
        raise InputError(f"{parameter}={value} is not supported; choose from {', '.join(map(str, choices))}")
    return int(value)


def read_float(value: float | None, parameter: str, default: float) -> float:
    """`value`, or `default` for None."""
    if value is None:
        return default
    if not isinstance(value, float | Real):
        raise InputError(f"{parameter}={value!r:.40} is not a number; pass a float")
    return float(value)


def read_axis(axis: int | None, parameter: str, tensor: torch.Tensor) -> int:
    """`axis` of `tensor` as a non-negative index. None is the last axis."""
    axis = read_integer(axis, parameter, -1)
    if not -tensor.ndim <= axis < tensor.ndim:
        raise InputError(f"{parameter}={axis} is not an axis of input {tuple(tensor.shape)}")
    return axis % tensor.ndim


def check_index_range(indices: NDArray[Any], parameter: str, first: int, end: int) -> None:
    is_invalid = (indices < first) | (indices >= end)
    if is_invalid.any():
        raise InputError(f"{parameter} contains {indices[is_invalid][0]}; pass {first} to {end - 1}")


def reject_arguments(reason: str, **arguments: object) -> None:
    """Raise unless all `arguments` are None. `reason` completes "<parameter> is not supported"."""
    for parameter, value in arguments.items():
        if value is not None:
            raise InputError(f"{parameter} is not supported {reason}; pass None")
