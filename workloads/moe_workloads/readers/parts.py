"""`Part`: one array of a trace that may be split over files or keys, and what its name says about it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.readers.fields import get_field_shape

Axes = tuple[str, ...]
Labels = dict[str, Any]
"""Arrays that a file stores beside the trace, keyed like the keyword arguments of `Trace.from_topk`."""

AXES_BY_KIND = {"counts": ("steps", "layers", "experts"), "ids": ("tokens", "layers", "top_k")}

_WORDS_BY_AXIS = {
    "layers": "layers?|blocks?|blk",
    "steps": "steps?|iter|iteration",
    "ranks": "rank|device|gpu|npu",
    "requests": "req|request|prompt",
    "experts": "experts?",
}
_PATTERN_BY_AXIS = {
    axis: re.compile(rf"(?<![a-z])(?:{words})(?:_?idx?)?[-_ .=]?(\d{{1,15}})(?!\d)", re.IGNORECASE)
    for axis, words in _WORDS_BY_AXIS.items()
}
_LAYER_RANGE = re.compile(r"layers?[-_]?\d+(-|_?to_?)\d|layers[-_]?\d+_\d", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    location: str
    """The file, and the key if it has several parts."""
    array: SignedIntArray
    indices: Mapping[str, int] = field(default_factory=dict)
    """The part's number along each axis of `_WORDS_BY_AXIS` that its name gives."""
    labels: Labels = field(default_factory=dict)
    kind: str | None = None
    """`ids` or `counts`, if an option or the array's key states it."""
    has_layer_range: bool = False
    """Whether `indices["layers"]` is the first of several layers."""
    is_group_list: bool = False

    @property
    def is_single_layer(self) -> bool:
        return "layers" in self.indices and not self.has_layer_range

    def transpose(self, axes: Axes, kind: str) -> SignedIntArray:
        """A view of the array, whose axes are `axes`, in the order of `AXES_BY_KIND`; others have size 1."""
        names = [*axes, *(name for name in AXES_BY_KIND[kind] if name not in axes)]
        array = self.array.reshape(self.array.shape + (1,) * (3 - len(axes)))
        return array.transpose([names.index(name) for name in AXES_BY_KIND[kind]])


def parse_name_indices(name: str) -> dict[str, int]:
    """`{"steps": 2, "layers": 10}` for `step2_layer_10.npy`."""
    matches = {axis: pattern.search(name) for axis, pattern in _PATTERN_BY_AXIS.items()}
    return {axis: int(match[1]) for axis, match in matches.items() if match}


def parse_path_indices(paths: Sequence[Path]) -> list[dict[str, int]]:
    """The numbers in each file's name, in the directories that differ, and in a directory like `layer_3`."""
    absolute_paths = [path.absolute() for path in paths]
    root = Path(os.path.commonpath([path.parent for path in absolute_paths]))
    root_indices = parse_name_indices(root.name) if _PATTERN_BY_AXIS["layers"].fullmatch(root.name) else {}
    return [
        root_indices
        | {
            axis: index
            for name in path.relative_to(root).parts
            for axis, index in parse_name_indices(name).items()
        }
        for path in absolute_paths
    ]


def parse_varying_labels(paths: Sequence[Path]) -> list[dict[str, int]]:
    """For each file, the `layer` and `step` in its path, if these differ between the files."""
    path_indices = parse_path_indices(paths)
    axes = [axis for axis in ("layers", "steps") if len({indices.get(axis) for indices in path_indices}) > 1]
    return [{axis[:-1]: indices[axis] for axis in axes if axis in indices} for indices in path_indices]


def has_layer_per_row(part: Part, kind: str) -> bool:
    """Whether `part` is ids [rows, top_k] with one row, and one layer label, per token and layer."""
    return (
        kind == "ids"
        and part.array.ndim == 2
        and get_field_shape(part.labels, "layer_ids") == (len(part.array),)
    )


def has_layer_range(name: str) -> bool:
    return _LAYER_RANGE.search(name) is not None


def drop_constant_indices(parts: Sequence[Part]) -> list[Part]:
    """Keep the indices that differ between parts, and a common layer. Raise if only some parts have one."""
    kept_axes = []
    for axis in _WORDS_BY_AXIS:
        values = {part.indices.get(axis) for part in parts}
        if None in values and len(values) > 1 and axis in ("layers", "steps"):
            locations = {axis in part.indices: part.location for part in parts}
            raise InputError(
                f"{locations[True]} names a {axis[:-1]}, but {locations[False]} does not; "
                "pass only the files of one trace"
            )
        # `layers_24` may be the layer count, unlike `layer_24` and `model.layers.24`.
        is_layer = axis == "layers" and not re.search(r"(?i)(layer|block)s[-_]?\d+\D*$", parts[0].location)
        if None not in values and (len(values) > 1 or is_layer):
            kept_axes.append(axis)
    return [replace(part, indices={axis: part.indices[axis] for axis in kept_axes}) for part in parts]


def split_part(part: Part, axis_index: int, axis: str) -> list[Part]:
    """One part for each index along `axis`, which is at `axis_index` of the array."""
    return [
        replace(
            part, location=f"{part.location}[{index}]", array=array, indices={**part.indices, axis: index}
        )
        for index, array in enumerate(np.moveaxis(part.array, axis_index, 0))
    ]


def group_parts(parts: Sequence[Part]) -> list[list[Part]]:
    """Group the parts that are different layers of the same tokens. Steps and layers are ascending.

    If several parts have the same indices, the n-th ones of all layers belong together.
    """
    occurrence_counts: Counter[tuple[Any, ...]] = Counter()
    groups = defaultdict(list)
    for part in parts:
        key = tuple(part.indices.get(axis) for axis in ("steps", "ranks", "requests"))
        occurrence_counts[key, part.indices.get("layers")] += 1
        groups[key, occurrence_counts[key, part.indices.get("layers")]].append(part)
    if len({count for _, count in groups}) > 1 and len(set(map(len, groups.values()))) > 1:
        raise InputError(
            f"{parts[-1].location}: the layers differ in their number of arrays; one is missing or repeated"
        )
    sorted_groups = [
        sorted(group, key=lambda part: part.indices.get("layers", 0)) for group in groups.values()
    ]
    return sorted(sorted_groups, key=lambda group: group[0].indices.get("steps", 0))
