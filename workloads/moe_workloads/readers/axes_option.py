"""`--axes`: the axis order of arrays as the user states it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from moe_common.errors import InputError, check_choice
from moe_workloads.readers.parts import AXES_BY_KIND, Axes, Part, split_part

_AXIS_NAMES = ("steps", "layers", "experts", "tokens", "top_k", "ranks", "requests")


def parse_axes(text: str) -> tuple[str, Axes]:
    """-> (kind, axis names) of an `--axes` value."""
    spellings = {name.replace("_", "").removesuffix("s"): name for name in _AXIS_NAMES}
    words = re.findall(r"[^\s,;\[\]()]+", text.lower())
    axes = tuple(spellings.get(re.sub(r"[-_]|s$", "", word), word) for word in words)
    for name in axes:
        check_choice("--axes", name, _AXIS_NAMES)
    is_ids = "top_k" in axes
    if len(set(axes)) < len(axes) or is_ids == ("experts" in axes) or is_ids != ("tokens" in axes):
        raise InputError(
            f"--axes {text!r} must name each axis once, with experts (counts) or with tokens and top_k (ids)"
        )
    return "ids" if is_ids else "counts", axes


def apply_axes(parts: Sequence[Part], kind: str, axes: Axes) -> tuple[list[Part], Axes]:
    """Index the parts by the `axes` that are not in `AXES_BY_KIND`, or not in the arrays. -> the others."""
    parts = list(parts)
    if len(axes) == parts[0].array.ndim + 1 and len(parts) > 1:
        file_axis = next((name for name in axes if name in parts[0].indices), axes[0])
        if file_axis in ("experts", "top_k"):
            raise InputError(f"arrays that are split by {file_axis} are not supported; stack them into one")
        if file_axis not in parts[0].indices and file_axis != "tokens":
            parts = [
                replace(part, indices={**part.indices, file_axis: number})
                for part, number in zip(parts, _list_file_numbers(parts), strict=True)
            ]
        axes = tuple(name for name in axes if name != file_axis)
    if len(axes) != parts[0].array.ndim:
        raise InputError(
            f"{parts[0].location}: --axes names {len(axes)} axes, but the shape is "
            f"{list(parts[0].array.shape)}"
        )
    if "layers" in axes and len({part.indices.get("layers") for part in parts}) == 1:
        parts = [
            replace(part, indices={name: index for name, index in part.indices.items() if name != "layers"})
            for part in parts
        ]
    for name in set(axes) - set(AXES_BY_KIND[kind]):
        parts = [piece for part in parts for piece in split_part(part, axes.index(name), name)]
        axes = tuple(other_name for other_name in axes if other_name != name)
    return parts, axes


def _list_file_numbers(parts: Sequence[Part]) -> list[int]:
    """The only number that differs between the parts' names; otherwise their indices."""
    numbers = [re.findall(r"\d{1,15}", part.location) for part in parts]
    columns = [list(map(int, column)) for column in zip(*numbers, strict=False) if len(set(column)) > 1]
    return columns[0] if len(columns) == 1 and len(set(columns[0])) == len(parts) else list(range(len(parts)))
