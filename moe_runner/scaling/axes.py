"""Parses the axes of a sweep. An axis is one value, an iterable of values, or a comma-separated string."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from aicore_kernels.modes import QUANT_MODES
from moe_common.errors import InputError, check_choice
from moe_runner.chips.chip import Chip, load_chip
from moe_runner.placement.policies import FITTED_POLICIES, POLICIES
from moe_workloads.models import Model

T = TypeVar("T")
Axis: TypeAlias = T | Iterable[T] | str

SCALING_MODES = ("strong", "weak")
DEFAULT_DEVICE_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
"""Those that divide the expert count are used."""
_INTEGER_PATTERN = r"0|[1-9][0-9]{0,11}"
"""Leading zeros are rejected, so that "4,096" is not read as 4 and 96."""


@dataclass(frozen=True)
class SweepAxes:
    """The distinct values of each axis. Fields are named after the columns of the sweep's table."""

    ep: Sequence[int]
    """Ascending."""
    chip: Sequence[Chip]
    quant: Sequence[str | None]
    """None is the chip's default mode."""
    batch: Sequence[int | None]
    """None is the steps as recorded."""
    placement: Sequence[str]
    """Policy names and file paths."""
    redundant: Sequence[str]
    """`N` for each layer, or `Nx` for each device."""
    rebalance_every: Sequence[int]
    scaling: Sequence[str]

    @property
    def has_fitted_policy(self) -> bool:
        return any(name in FITTED_POLICIES for name in self.placement)


def parse_axes(
    model: Model,
    *,
    ep: Axis[int] | None,
    chip: Axis[str | Path | Chip],
    quant: Axis[str] | None,
    batch: Axis[int] | None,
    placement: Axis[str | Path],
    redundant: Axis[int | str],
    rebalance_every: Axis[int],
    scaling: Axis[str],
) -> SweepAxes:
    """The keyword arguments are those of `sweep`."""
    if ep is None:
        ep = [count for count in DEFAULT_DEVICE_COUNTS if model.experts % count == 0]
    return SweepAxes(
        ep=sorted(parse_integers("--ep", ep, minimum=1)),
        chip=[load_chip(name) for name in split_names_or_paths("--chip", chip)],
        quant=[None] if quant is None else parse_choices("--quant", quant, QUANT_MODES),
        batch=[None] if batch is None else parse_integers("--batch", batch, minimum=1),
        placement=_parse_placements(placement),
        redundant=_parse_redundant_counts(redundant),
        rebalance_every=parse_integers("--rebalance-every", rebalance_every, minimum=0),
        scaling=parse_choices("--scaling", scaling, SCALING_MODES),
    )


def parse_integers(option: str, axis: Axis[int], minimum: int) -> list[int]:
    values = _split_values(option, axis)
    for value in values:
        if not re.fullmatch(_INTEGER_PATTERN, str(value)) or int(value) < minimum:
            raise InputError(f"{option} has {value!r}; give integers from {minimum}, such as 8,16,32")
    return [int(value) for value in values]


def parse_choices(option: str, axis: Axis[str], choices: Iterable[str]) -> list[str]:
    values = list(dict.fromkeys(str(value).lower() for value in _split_values(option, axis)))
    for value in values:
        check_choice(option, value, choices)
    return values


def _parse_redundant_counts(axis: Axis[int | str]) -> list[str]:
    values = list(dict.fromkeys(map(str, _split_values("--redundant", axis))))
    for value in values:
        if not re.fullmatch(f"(?:{_INTEGER_PATTERN})x?", value):
            raise InputError(f"--redundant has {value!r}; give integers from 0, such as 0,32 or 1x")
    return values


def parse_redundant_count(redundant: int | str, device_count: int) -> int:
    """A layer's extra slots, from their count or from `Nx`, the count of each device."""
    value, *other_values = _parse_redundant_counts(redundant)
    if other_values:
        raise InputError(f"--redundant {redundant} has several values; give one, such as 32 or 1x")
    return int(value.removesuffix("x")) * (device_count if value.endswith("x") else 1)


def _parse_placements(axis: Axis[str | Path]) -> list[str]:
    names = [str(name) for name in split_names_or_paths("--placement", axis)]
    for name in names:
        if name not in POLICIES and not Path(name).is_file():
            raise FileNotFoundError(f"--placement {name} is neither a file nor one of {', '.join(POLICIES)}")
    return names


def split_names_or_paths(option: str, axis: Any) -> list[Any]:
    """The path of an existing file is one value, even if it contains commas."""
    if isinstance(axis, str) and os.path.isfile(axis):  # noqa: PTH113 (Path raises on a long string)
        return [axis]
    return _split_values(option, axis)


def _split_values(option: str, axis: Any) -> list[Any]:
    """The distinct values, in order."""
    if isinstance(axis, str):
        axis = [value.strip() for value in axis.split(",") if value.strip()]
    values = list(dict.fromkeys(axis)) if isinstance(axis, Iterable) else [axis]
    if not values:
        raise InputError(f"{option} is empty; give one value, or several separated by commas")
    return values
