"""JSON Lines or tables with one line per token, per token and layer, or per layer with all of its tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError, prefix_errors
from moe_workloads.integers import parse_integers
from moe_workloads.limits import MAX_LAYERS, MAX_STEP_ID
from moe_workloads.readers.id_tables import KEYS_BY_FIELD, find_id_header, read_id_columns
from moe_workloads.readers.layer_rows import build_trace_from_layer_rows
from moe_workloads.readers.parts import parse_varying_labels
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat, make_multi_file_reader
from moe_workloads.traces.phases import unify_phases
from moe_workloads.traces.trace import Trace

Columns = dict[str, list[Any]]
"""For `location` and each field of `KEYS_BY_FIELD` that the file has, one value per row."""


def _find_ids_key(record: dict[str, Any]) -> str | None:
    return next((key for key in KEYS_BY_FIELD["ids"] if isinstance(record.get(key), list)), None)


def _has_token_lines(source: Source, options: ReaderOptions) -> bool:
    if source.container == "table":
        return find_id_header(source.path, options) is not None
    return source.is_record_list and any(map(_find_ids_key, source.iterate_first_records()))


def _read_files(sources: Sequence[Source], options: ReaderOptions) -> Trace:
    """Merge the files if their paths supply a layer or step that their lines lack."""
    name_labels = parse_varying_labels([source.path for source in sources])
    named_fields = {field for labels in name_labels for field in labels}
    if not named_fields or named_fields <= _read_file_columns(sources[0], options).keys():
        return make_multi_file_reader(_read_file)(sources, options)
    merged: Columns = {}
    for source, labels in zip(sources, name_labels, strict=True):
        columns = _read_file_columns(source, options)
        columns = {field: [value] * len(columns["ids"]) for field, value in labels.items()} | columns
        if merged and merged.keys() != columns.keys():
            raise InputError(
                f"only one of {sources[0].path} and {source.path} has {min(merged.keys() ^ columns.keys())} "
                "in its name or lines; pass only the files of one trace"
            )
        for field, values in columns.items():
            merged.setdefault(field, []).extend(values)
    return _build_trace(merged, options)


def _read_file(source: Source, options: ReaderOptions) -> Trace:
    return _build_trace(_read_file_columns(source, options), options)


def _read_file_columns(source: Source, options: ReaderOptions) -> Columns:
    header = find_id_header(source.path, options) if source.container == "table" else None
    return read_id_columns(source.path, header, options) if header else _read_json_columns(source)


def _build_trace(columns: Columns, options: ReaderOptions) -> Trace:
    if "layer" in columns:
        columns = _expand_token_batches(columns)
    locations = columns["location"]
    ids = _parse_column(columns["ids"], locations, "expert id", low=-1, high=options.max_expert_id)
    layers = _parse_labels(columns, "layer", high=MAX_LAYERS - 1)
    steps = _parse_labels(columns, "step", high=MAX_STEP_ID)
    token_indices = _parse_labels(columns, "token_idx", high=MAX_STEP_ID)

    notes = []
    if token_indices is not None:
        _, request_indices = np.unique(
            [str(name) for name in columns.get("request", [""])], return_inverse=True
        )
        request_indices = np.broadcast_to(request_indices, token_indices.shape)
        row_layers = np.zeros_like(token_indices) if layers is None else layers
        if steps is not None:
            _check_duplicate_lines(ids, token_indices, [row_layers, request_indices, steps], locations)
        else:
            steps = _infer_steps(token_indices, row_layers, request_indices, locations)
            if steps is not None:
                notes.append("Treated each restart of token_idx as a new step.")
    phases = None
    if steps is not None and "phase" in columns:
        phases = _list_step_phases(steps, columns["phase"])

    if layers is None:
        trace = Trace.from_topk(
            ids, steps, experts=options.expert_count, phases=phases, keep_dummy=options.keep_dummy
        )
    elif ids.ndim == 2:
        trace = build_trace_from_layer_rows(
            ids, row_layers=layers, row_steps=steps, options=options, phases=phases
        )
    else:
        raise InputError(f"{locations[0]}: the ids of one layer must be [top-k] or [tokens, top-k]")
    return replace(trace, notes=(*notes, *trace.notes))


def _read_json_columns(source: Source) -> Columns:
    """Collect the known fields of the route lines. Others, such as prompts and token ids, are ignored."""
    key_by_field: dict[str, str] = {}
    absent_keys: set[str] = set()
    columns: Columns = {}
    for location, record in source.iterate_records():
        if record.get("type") != "route" and _find_ids_key(record) is None:
            if "layer" in key_by_field and key_by_field["layer"] in record and "type" not in record:
                raise InputError(f"{location}: {key_by_field['ids']} is missing or is not a list")
            continue  # a metadata line
        if not key_by_field:
            key_by_field = _select_keys(record)
            columns = {field: [] for field in ("location", *key_by_field)}
            absent_keys = {key for field in KEYS_BY_FIELD.keys() - columns for key in KEYS_BY_FIELD[field]}
        if extra_keys := record.keys() & absent_keys:
            raise InputError(
                f"{columns['location'][0]}: {min(extra_keys)} is missing, although later lines have it"
            )
        columns["location"].append(location)
        for field, key in key_by_field.items():
            if key not in record:
                raise InputError(f"{location}: {key} is missing, although earlier lines have it")
            columns[field].append(record[key])
    return columns


def _select_keys(first_record: dict[str, Any]) -> dict[str, str]:
    """Map each field that the first route line has to its key."""
    key_by_field = {"ids": _find_ids_key(first_record) or "topk_ids"}
    for field, keys in KEYS_BY_FIELD.items():
        for key in keys:
            if key in first_record:
                key_by_field.setdefault(field, key)
    return key_by_field


def _expand_token_batches(columns: Columns) -> Columns:
    """If each line has the ids [tokens, top_k] of one layer, expand it to one row per token."""
    first_ids = next((ids for ids in columns["ids"] if ids), None)
    if not (isinstance(first_ids, list) and isinstance(first_ids[0], list)):
        return columns
    batches = [ids if isinstance(ids, list) else [ids] for ids in columns["ids"]]
    expanded = {"ids": [route for batch in batches for route in batch]}
    for field, values in columns.items():
        if field not in ("ids", "token_idx"):
            expanded[field] = [value for value, batch in zip(values, batches, strict=True) for _ in batch]
    return expanded


def _parse_labels(columns: Columns, field: str, high: int) -> SignedIntArray | None:
    """The integers [rows] of `field`, or None if the file lacks it."""
    if field not in columns:
        return None
    labels = _parse_column(columns[field], columns["location"], field, low=0, high=high)
    if labels.ndim > 1:
        raise InputError(f"{columns['location'][0]}: give one {field} per line, not a list")
    return labels


def _parse_column(values: list[Any], locations: list[str], name: str, low: int, high: int) -> SignedIntArray:
    """`parse_integers`, with an error that names the first invalid line."""
    try:
        return parse_integers(values, name, low, high)
    except InputError:
        pass
    start, end = 0, len(values)
    while end - start > 1:  # binary search; including the first value detects a change of shape
        middle = (start + end) // 2
        try:
            parse_integers([values[0], *values[start:middle]], name, low, high)
            start = middle
        except InputError:
            end = middle
    with prefix_errors(locations[start]):
        value = parse_integers(values[start], name, low, high)
        raise InputError(f"{value.size} values where the first line has {np.size(values[0])}")


def _check_duplicate_lines(
    ids: SignedIntArray, token_indices: SignedIntArray, labels: list[SignedIntArray], locations: list[str]
) -> None:
    """Raise if lines with equal `token_indices` and `labels` all have equal `ids` too.

    If any of them differ in `ids`, these keys do not identify a token.
    """
    keys = [token_indices, *labels]
    order = np.lexsort(keys)
    is_repeated = np.all([np.diff(key[order]) == 0 for key in keys], axis=0)
    is_repeated &= token_indices[order[:-1]] > 0  # every request of a dummy batch has token_idx 0
    original_rows = order[:-1][is_repeated]
    repeated_rows = order[1:][is_repeated]
    if repeated_rows.size and np.array_equal(ids[original_rows], ids[repeated_rows]):
        raise InputError(f"{locations[repeated_rows[0]]}: duplicate of an earlier line; remove it")


def _infer_steps(
    token_indices: SignedIntArray,
    layers: SignedIntArray,
    request_indices: SignedIntArray,
    locations: list[str],
) -> SignedIntArray | None:
    """Step ids [rows] that increase at each restart of `token_indices` within a layer.

    None if `token_indices` count within a request or a stream, and not within a batch.
    """
    steps = np.zeros(len(token_indices), np.int64)
    has_restart = False
    for layer in np.unique(layers):
        rows = np.flatnonzero(layers == layer)
        steps[rows[1:]] = np.cumsum(np.diff(token_indices[rows]) <= 0)
        rows = rows[np.argsort(request_indices[rows], kind="stable")]
        is_same_request = np.diff(request_indices[rows]) == 0
        increments = np.diff(token_indices[rows])
        duplicate_rows = rows[1:][is_same_request & (increments == 0) & (token_indices[rows[1:]] > 0)]
        if duplicate_rows.size:
            raise InputError(
                f"{locations[duplicate_rows[0]]}: duplicate token_idx; remove the line, or add a step key"
            )
        has_restart |= bool((is_same_request & (increments <= 0)).any())
    return steps if has_restart else None


def _list_step_phases(row_steps: SignedIntArray, row_phases: list[Any]) -> list[str]:
    """The phase of each distinct step in ascending order; `mixed` if its rows differ."""
    phase_by_step: dict[int, str] = {}
    for step, phase in set(zip(row_steps.tolist(), unify_phases(row_phases), strict=True)):
        phase_by_step[step] = "mixed" if step in phase_by_step else phase
    return [phase_by_step[step] for step in sorted(phase_by_step)]


TOKEN_LINES_FORMAT = TraceFormat("JSON Lines or table of tokens", _has_token_lines, _read_files)
