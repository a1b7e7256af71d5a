"""Arrays of counts, top-k ids or group lists, with or without keys, in any container."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError, prefix_errors
from moe_workloads.file_io.columns import normalize_column_name
from moe_workloads.file_io.tables import infer_matrix_header
from moe_workloads.integers import parse_integers
from moe_workloads.limits import MAX_COUNT, MAX_STEP_ID
from moe_workloads.readers.assembly import assemble_trace
from moe_workloads.readers.axes import infer_axes
from moe_workloads.readers.axes_option import apply_axes, parse_axes
from moe_workloads.readers.fields import parse_integer_field
from moe_workloads.readers.group_lists import GROUP_LIST_TYPE_HINT, decode_dense_lists, decode_sparse_lists
from moe_workloads.readers.matrices import read_matrices
from moe_workloads.readers.parts import (
    Labels,
    Part,
    drop_constant_indices,
    has_layer_range,
    parse_name_indices,
    parse_path_indices,
)
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat
from moe_workloads.traces.trace import Trace

_KEY_PATTERN_BY_KIND = {
    "ids": re.compile(
        r"(top_?k|top|experts?)_(expert_)?(ids?|idx|index|indices)|ids|routes|selected_experts"
    ),
    "counts": re.compile(r"((logical|expert|token|moe)_)?(counts?|loads?)|tokens_per_expert|group_lists?"),
}
_KEYS_BY_LABEL = {
    "step": ("step", "steps", "step_ids", "step_id"),
    "layer_ids": ("layer_ids", "layers", "layer"),
    "phases": ("phases", "phase"),
    "requests": ("requests",),
}
_IGNORED_KEY = re.compile(r".*(input_ids|token_ids|weights?|logits|scores|probs|mask|positions|prompts?)")
_AXIS_BY_SCALAR_KEY = {
    "layer": "layers",
    "layer_id": "layers",
    "layer_idx": "layers",
    "step": "steps",
    "rank": "ranks",
}
_LAYER_KEY = re.compile(r"(?:.*layers?_?)?(?P<layer>\d{1,12})(?:_[a-z_]+)?")
_PLACEMENT_ERROR = "is an expert placement, not a trace; pass it as --placement together with a trace"


def _is_array_file(source: Source, options: ReaderOptions) -> bool:
    if source.container == "table":  # a table without a header is ambiguous, so it requires --kind
        is_described = options.kind is not None or options.axes is not None
        return is_described and infer_matrix_header(source.path, options.encoding) is not None
    return source.container == "document"


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0)) or (isinstance(value, list | tuple) and len(value) > 0)


def _read_array_files(sources: Sequence[Source], options: ReaderOptions) -> Trace:
    stated_axes = None
    if options.axes is not None:
        kind, stated_axes = parse_axes(options.axes)
        if options.kind not in (None, kind):
            raise InputError(f"--axes {options.axes} describes {kind}, but --kind is {options.kind}")
        options = replace(options, kind=kind)
    parts = drop_constant_indices(_read_parts(sources, options))
    if stated_axes is None:
        parts = [_split_launches(part, options) for part in parts]
    for part in parts:
        if part.array.ndim != parts[0].array.ndim or len({part.kind, parts[0].kind} - {None}) > 1:
            raise InputError(
                f"{parts[0].location} has {parts[0].kind or 'an array'} of {list(parts[0].array.shape)}, but "
                f"{part.location} has {part.kind or 'one'} of {list(part.array.shape)}; "
                "pass the arrays of one trace"
            )
    if stated_axes is None:
        kind, axes = infer_axes(parts, options)
    else:
        parts, axes = apply_axes(parts, kind, stated_axes)
    if kind == "counts" and not any(part.kind for part in parts):
        _check_not_cumulative(parts)
    return assemble_trace(parts, kind, axes, options)


def _read_parts(sources: Sequence[Source], options: ReaderOptions) -> list[Part]:
    table_paths = [source.path for source in sources if source.container == "table"]
    matrices = iter(read_matrices(table_paths, options.kind, options) if table_paths else [])
    parts = []
    for source, indices in zip(sources, parse_path_indices([source.path for source in sources]), strict=True):
        content = next(matrices) if source.container == "table" else source.document
        with prefix_errors(source.path):
            file_parts = _split_content(content, options)
        parts += [
            replace(
                part,
                location=f"{source.path}{part.location}",
                indices={**indices, **part.indices},
                has_layer_range=has_layer_range(
                    part.location if "layers" in part.indices else source.path.name
                ),
            )
            for part in file_parts
        ]
    return parts


def _split_content(content: Any, options: ReaderOptions) -> list[Part]:
    """The parts in one file. Their locations are relative to it."""
    if not isinstance(content, dict):
        return _split_values(content, key="", labels={}, options=options)
    arrays = {normalize_column_name(str(key)): value for key, value in content.items() if _is_array(value)}
    if {"physical_to_logical_map", "layer_list"} & set(arrays) and "logical_count" not in arrays:
        raise InputError(f"this {_PLACEMENT_ERROR}")
    labels = {
        label: arrays.pop(key) for label, keys in _KEYS_BY_LABEL.items() for key in keys if key in arrays
    }
    arrays = {key: value for key, value in arrays.items() if not _IGNORED_KEY.fullmatch(key)}
    if "group_list_type" in content and options.group_list_type is None:
        options = replace(options, group_list_type=parse_integer_field(content, "group_list_type", high=2))

    kinds = [options.kind] if options.kind else list(_KEY_PATTERN_BY_KIND)
    trace_keys = [key for key in arrays if _get_key_kind(key) in kinds]
    indices_by_key = {key: _parse_key_indices(key) for key in arrays}
    if not trace_keys and arrays and all(indices_by_key.values()):
        return _split_keys(arrays, indices_by_key, labels, options)
    if len(trace_keys or arrays) != 1:
        key_names = ", ".join(str(key)[:30] for key in list(trace_keys or content)[:12]) or "no keys"
        raise InputError(
            f"cannot determine which array is the trace among: {key_names}; name one topk_ids or counts "
            "(--kind selects between those two), or save a table's columns as CSV or Parquet"
        )
    [key] = trace_keys or arrays
    indices = {
        axis: parse_integer_field(content, scalar_key, MAX_STEP_ID)
        for scalar_key, axis in _AXIS_BY_SCALAR_KEY.items()
        if _is_integer(content.get(scalar_key))
    }
    return [replace(part, indices=indices) for part in _split_values(arrays[key], key, labels, options)]


def _is_integer(value: Any) -> bool:
    return not _is_array(value) and str(value.item() if hasattr(value, "item") else value).isdecimal()


def _parse_key_indices(key: str) -> dict[str, int]:
    """A key that is only a number names a layer."""
    match = _LAYER_KEY.fullmatch(key)
    return parse_name_indices(key) or ({"layers": int(match["layer"])} if match else {})


def _split_keys(
    arrays: dict[str, Any], indices_by_key: dict[str, dict[str, int]], labels: Labels, options: ReaderOptions
) -> list[Part]:
    """The parts under keys such as `layer_3`, `step_0` or `request_7`."""
    if len({tuple(indices.items()) for indices in indices_by_key.values()}) < len(arrays):
        raise InputError(
            f"several of the keys {', '.join(list(arrays)[:6])} name the same part; keep one array each"
        )
    if labels and all(set(indices) == {"requests"} for indices in indices_by_key.values()):
        return _split_values(list(arrays.values()), "ids", labels, options)
    if any("layers" in indices for indices in indices_by_key.values()):
        labels = {label: values for label, values in labels.items() if label != "layer_ids"}
    arrays = {key: values for key, values in arrays.items() if len(values)}  # such as a dense layer's
    if not arrays or any(isinstance(values[0], list) and not values[0] for values in arrays.values()):
        raise InputError("each layer needs ids [tokens, top-k], or counts [experts] or [steps, experts]")
    parts = []
    for key, values in arrays.items():
        with prefix_errors(key):
            part = _parse_part(values, key, labels, options)
        parts.append(replace(part, location=f", key {key}", indices=indices_by_key[key]))
    return parts


def _get_key_kind(key: str) -> str | None:
    return next((kind for kind, pattern in _KEY_PATTERN_BY_KIND.items() if pattern.fullmatch(key)), None)


def _split_values(values: Any, key: str, labels: Labels, options: ReaderOptions) -> list[Part]:
    """The part for an array or a nested list, or the parts of a list of one 3-D array per request."""
    if not (
        isinstance(values, list | tuple)
        and values
        and all(getattr(array, "ndim", 0) == 3 for array in values)
    ):
        return [_parse_part(values, key, labels, options)]
    parts = [_parse_part(array, key, labels, options) for array in values if min(array.shape)]
    if not parts:
        raise InputError("the file contains no array of numbers")
    if not labels:
        return [replace(part, location=f", entry {index}") for index, part in enumerate(parts)]
    if len({part.array.shape[1:] for part in parts}) > 1:
        raise InputError("the arrays differ in layers or top-k; give [tokens, layers, top-k] per request")
    return [replace(parts[0], array=np.concatenate([part.array for part in parts]))]


def _parse_part(values: Any, key: str, labels: Labels, options: ReaderOptions) -> Part:
    """`key` is "" if the array has none. Group lists are converted to counts."""
    kind = options.kind or _get_key_kind(key)
    is_group_list = options.group_list_type is not None or "group_list" in key
    if kind == "counts" or is_group_list:
        array = parse_integers(values, "count", 0, MAX_COUNT)
    else:
        array = parse_integers(values, "value", -1, MAX_COUNT)
    if not array.size or not array.ndim:
        raise InputError("the file contains no array of numbers")
    if is_group_list:
        return Part("", _decode_group_lists(array, options), labels=labels, kind="counts", is_group_list=True)
    if _get_key_kind(key) != "counts" and options.axes is None and kind != "ids" and _is_placement(array):
        raise InputError(
            f"this 0/1 array of {list(array.shape)} (devices, layers, experts) {_PLACEMENT_ERROR}"
        )
    return Part("", array, labels=labels, kind=kind)


def _decode_group_lists(array: SignedIntArray, options: ReaderOptions) -> SignedIntArray:
    """Counts [..., experts] of lists [..., experts], or for type 2 of lists [..., entries, 2]."""
    list_type = options.group_list_type
    if list_type is None:
        raise InputError(f"the type of the group lists is not specified; {GROUP_LIST_TYPE_HINT}")
    if options.axes is not None and parse_axes(options.axes)[1][-1] != "experts":
        raise InputError(f"the last axis of group lists is experts, unlike that of --axes {options.axes}")
    if list_type == 2 and array.ndim > 1 and array.shape[-1] == 2:
        expert_count = options.expert_count or min(int(array[..., 0].max()), options.max_expert_id) + 1
        counts = decode_sparse_lists(array.reshape(-1, *array.shape[-2:]), expert_count)
        return counts.reshape(*array.shape[:-2], -1)
    counts = decode_dense_lists(array.reshape(-1, array.shape[-1]), list_type, lambda index: f"list {index}")
    return counts.reshape(array.shape)


def _split_launches(part: Part, options: ReaderOptions) -> Part:
    """Reshape group lists [launches, experts], which cycle through the layers, to have a layer axis."""
    if not part.is_group_list or part.array.ndim > 2 or part.indices.keys() & {"layers", "steps"}:
        return part
    lists = np.atleast_2d(part.array)
    layer_count = len(options.model.moe_layers) if options.model else 1
    if len(lists) % layer_count:
        layer_count = 1
    return replace(part, array=lists.reshape(-1, layer_count, lists.shape[1]))


def _check_not_cumulative(parts: Sequence[Part]) -> None:
    increments = [np.diff(part.array.reshape(-1, part.array.shape[-1])[:4096]) for part in parts]
    if all((values >= 0).all() for values in increments) and any(values.any() for values in increments):
        raise InputError(
            f"{parts[0].location}: no row decreases, so these may be cumulative counts; "
            f"{GROUP_LIST_TYPE_HINT}"
        )


def _is_placement(array: SignedIntArray) -> bool:
    """Whether `array` is a 0/1 mask [devices, layers, experts] of all experts, with mean replicas below 2."""
    if array.ndim != 3 or len(array) < 2 or array.min() < 0 or array.max() != 1:
        return False
    replica_counts = array.sum(axis=0)
    return bool(replica_counts.min() >= 1 and replica_counts.mean() < 2)


ARRAY_FORMAT = TraceFormat("array", _is_array_file, _read_array_files)
