"""Logs of the group lists that a server passed to the grouped matmul."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from moe_common.arrays import FloatArray, SignedIntArray
from moe_common.errors import InputError, prefix_errors
from moe_workloads.file_io.headers import Header
from moe_workloads.file_io.tables import find_header, read_rows
from moe_workloads.file_io.text import BYTE_ORDER_MARK, get_content_suffix, open_text
from moe_workloads.integers import parse_integers
from moe_workloads.limits import MAX_COUNT, MAX_LAYERS, MAX_STEP_ID, check_trace_size
from moe_workloads.readers.fields import parse_integer_field
from moe_workloads.readers.parts import parse_varying_labels
from moe_workloads.readers.ranks import RankCounts, concatenate_ranks
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat
from moe_workloads.traces.trace import Trace

GROUP_LIST_TYPE_HINT = "pass --group-list-type 0 (cumulative counts), 1 (counts) or 2 (expert, count pairs)"

_LABEL_MAXIMA = {"step": MAX_STEP_ID, "layer": MAX_LAYERS - 1, "rank": MAX_STEP_ID, "group_list_type": 2}
_ALIASES = {"layer_id": "layer", "layer_idx": "layer", "device": "rank", "ep_rank": "rank", "iter": "step"}
_COUNT_KEYS = ("counts", "tokens", "tokens_per_expert")  # these keys imply type 1
_LOG_LABEL = re.compile(r"(?<![a-z])(step|iter|layer|rank|group_list_type)(?:_idx?)?[\W_]{0,3}(\d+)", re.I)
_NAMED_LIST = re.compile(r"group_list(?!_type)[^\[\n]{0,40}(\[.*)", re.I | re.S)
_UNNAMED_LIST = re.compile(r"(?:^|[\s=:(])(\[[-\d\s,.\[\]]*)(?:$|\)|(?:device|dtype)=)")
_UNBRACKETED_LIST = re.compile(r"\ufeff?\s*-?\d(?:[-\d\s,;:.]|e[-+]\d)*")

Record = dict[str, Any]
"""`group_list`, and any keys of `_LABEL_MAXIMA`."""


def decode_dense_lists(
    lists: SignedIntArray, list_type: int, describe_row: Callable[[int], str]
) -> SignedIntArray:
    """Convert `lists` [rows, experts] of type 0 (cumulative counts) or 1 (counts) to counts."""
    if list_type == 2:
        raise InputError("--group-list-type 2 needs (expert, count) pairs, not one number per expert")
    counts = np.diff(lists, prepend=0) if list_type == 0 else lists
    if (counts < 0).any():
        row_index, entry_index = np.argwhere(counts < 0)[0]
        row = lists[row_index]
        raise InputError(
            f"{describe_row(row_index)}: the cumulative count decreases from {row[entry_index - 1]} to "
            f"{row[entry_index]} at entry {entry_index}; if these are counts, pass --group-list-type 1"
        )
    return counts


def decode_sparse_lists(pairs: SignedIntArray, expert_count: int) -> SignedIntArray:
    """Convert type 2 lists [rows, entries, 2] to counts [rows, experts]. A pair with count 0 is padding."""
    check_trace_size(len(pairs), 1, expert_count, pairs.size)
    pair_experts, pair_counts = np.moveaxis(pairs, -1, 0)
    row_indices, entry_indices = np.nonzero(pair_counts)
    expert_ids = parse_integers(pair_experts[row_indices, entry_indices], "expert id", 0, expert_count - 1)
    counts = np.zeros((len(pairs), expert_count), np.int64)
    counts[row_indices, expert_ids] = pair_counts[row_indices, entry_indices]
    if np.count_nonzero(counts) < len(row_indices):
        raise InputError("a type 2 group list names one expert twice; give each expert one pair")
    return counts


def _has_group_lists(source: Source, options: ReaderOptions) -> bool:
    if source.container == "json_lines" and not source.keys:  # each line is a list
        return True
    if source.container != "table":
        return source.is_record_list and any(map(_normalize_record, source.iterate_first_records()))
    if find_header(source.path, _is_group_list_header, encoding=options.encoding):
        return True
    if (
        options.kind
        or options.axes
        or find_header(source.path, _is_native_header, _ALIASES, options.encoding)
    ):
        return False
    is_log = (
        get_content_suffix(source.path) in (".log", ".txt", ".out") or options.group_list_type is not None
    )
    return is_log and next(_iterate_log_records(source.path, options.encoding), None) is not None


def _is_group_list_header(columns: list[str]) -> bool:
    return "group_list" in columns and not any(column.isdigit() for column in columns)


def _is_native_header(columns: list[str]) -> bool:
    return "layer" in columns or "ep_0" in columns


def _read_group_lists(sources: Sequence[Source], options: ReaderOptions) -> Trace:
    entries = []
    notes = []
    name_labels = parse_varying_labels([source.path for source in sources])
    for file_index, source in enumerate(sources):
        default_rank = 0 if name_labels[file_index] else file_index
        if source.rank is not None:
            default_rank = source.rank
        list_counts: Counter[tuple[int, int | None]] = Counter()
        for location, record in _iterate_records(source, options):
            with prefix_errors(location):
                record_labels, values = _parse_record(record, options)
            labels = name_labels[file_index] | record_labels
            rank = labels.get("rank", default_rank)
            layer = labels.get("layer")
            default_step = list_counts[rank, layer]
            list_counts[rank, layer] += 1
            if layer is None:
                layers = options.model.moe_layers if options.model else (0,)
                if "step" in record_labels:
                    layers = layers[:1]
                default_step, layer_index = divmod(default_step, len(layers))
                layer = layers[layer_index]
                notes.append(
                    f"The lists name no layer; assumed that they cycle through {len(layers)} MoE layers."
                )
            if "step" not in labels:
                notes.append("The lists name no step; treated each repetition of a layer as a new step.")
            entries.append(RankCounts(location, labels.get("step", default_step), layer, rank, counts=values))
    if not entries:
        raise InputError(f"{sources[0].path} contains no group list")

    has_sparse_lists = any(entry.counts.ndim == 2 for entry in entries)
    if has_sparse_lists:
        entries = _decode_sparse_entries(entries, options)
    trace = concatenate_ranks(entries, options).add_notes(*notes).drop_empty_layers()
    return replace(trace, experts_known=options.model is not None or not has_sparse_lists)


def _decode_sparse_entries(entries: list[RankCounts], options: ReaderOptions) -> list[RankCounts]:
    """Convert each `counts` that consists of (expert, count) pairs [entries, 2] to [local experts]."""
    sparse_lists = [entry.counts for entry in entries if entry.counts.ndim == 2]
    if options.expert_count:
        local_expert_count = options.expert_count // len({entry.rank for entry in entries})
    else:
        max_expert_id = max(int(pairs[:, 0].max(initial=0)) for pairs in sparse_lists)
        local_expert_count = min(max_expert_id, options.max_expert_id) + 1
    check_trace_size(len(sparse_lists), 1, local_expert_count, len(sparse_lists))
    decoded_entries = []
    for entry in entries:
        if entry.counts.ndim == 2:
            with prefix_errors(entry.location):
                entry = entry._replace(counts=decode_sparse_lists(entry.counts[None], local_expert_count)[0])
        decoded_entries.append(entry)
    return decoded_entries


def _iterate_records(source: Source, options: ReaderOptions) -> Iterator[tuple[str, Record]]:
    """Yield (location, record) for each group list in a JSON file, a table or a text log."""
    if source.keys:
        for location, json_record in source.iterate_records():
            if record := _normalize_record(json_record):
                yield location, record
    elif source.container == "table" and (
        header := find_header(source.path, _is_group_list_header, _ALIASES, options.encoding)
    ):
        yield from _iterate_table_records(source.path, header)
    else:
        yield from _iterate_log_records(source.path, options.encoding)


def _normalize_record(record: dict[str, Any]) -> Record | None:
    """`record` with its list under `group_list`, or None if it has no list."""
    if "group_list" in record:
        return record
    if "layer" in record:
        for key in _COUNT_KEYS:
            if isinstance(record.get(key), list):
                return record | {"group_list": record[key], "group_list_type": 1}
    return None


def _iterate_table_records(path: Path, header: Header) -> Iterator[tuple[str, Record]]:
    table = read_rows(path, header)
    label_columns = {
        name: table.read_integers(name, 0, high) for name, high in _LABEL_MAXIMA.items() if name in table
    }
    for row_index, group_list in enumerate(table.data["group_list"].to_pylist()):
        labels = {name: column[row_index] for name, column in label_columns.items()}
        yield table.describe_location(row_index), {"group_list": group_list, **labels}


def _iterate_log_records(path: Path, encoding: str | None) -> Iterator[tuple[str, Record]]:
    """Parse lines such as `step=0 layer=3 group_list=tensor([3, 3, 8], device='npu:0')`, or only a list."""
    with open_text(path, errors="replace", encoding=encoding) as file:
        lines = enumerate(file, 1)
        for line_number, line in lines:
            location = f"{path}, line {line_number}"
            if match := _NAMED_LIST.search(line) or _UNNAMED_LIST.search(line):
                continuation = _read_continuation(lines, _count_open_brackets(match[1]))
                list_match = re.match(r"[^a-zA-Z)]*\]|.*", match[1] + continuation)
                labels = _parse_log_labels(line + continuation, location)
                yield location, {"group_list": list_match[0] if list_match else "", **labels}
            elif _UNBRACKETED_LIST.fullmatch(line):
                yield location, {"group_list": line.removeprefix(BYTE_ORDER_MARK)}


def _count_open_brackets(text: str) -> int:
    return text.count("[") - text.count("]")


def _read_continuation(lines: Iterator[tuple[int, str]], open_bracket_count: int) -> str:
    """Consume `lines` until the brackets are closed; torch prints a long tensor on several lines."""
    continuation = []
    while open_bracket_count > 0 and (numbered_line := next(lines, None)):
        _, line = numbered_line
        continuation.append(line)
        open_bracket_count += _count_open_brackets(line)
    return "".join(continuation)


def _parse_log_labels(text: str, location: str) -> dict[str, int]:
    labels = {}
    for name, digits in _LOG_LABEL.findall(text):
        try:
            labels[name.lower()] = int(digits)
        except ValueError:  # Python limits the number of digits
            raise InputError(f"{location}: {name} has {len(digits):,} digits and is out of range") from None
    return labels


def _parse_record(record: Record, options: ReaderOptions) -> tuple[dict[str, int], SignedIntArray]:
    """-> (labels, counts [experts] or, for type 2, pairs [entries, 2])."""
    aliased_labels = {
        name: record[alias] for alias, name in _ALIASES.items() if isinstance(record.get(alias), int)
    }
    record = aliased_labels | record
    labels = {
        name: parse_integer_field(record, name, high)
        for name, high in _LABEL_MAXIMA.items()
        if name in record
    }
    list_type = labels.get("group_list_type", options.group_list_type)
    if list_type is None:
        raise InputError(
            f"the type of the group list is not specified; {GROUP_LIST_TYPE_HINT}, "
            "or for a plain array --kind"
        )
    if options.group_list_type not in (None, list_type):
        raise InputError(f"the list has group_list_type {list_type}; omit --group-list-type")
    group_list = record["group_list"]
    if isinstance(group_list, str):
        group_list = _parse_list_text(group_list)
    values = parse_integers(group_list, "entry", 0, MAX_COUNT)
    if list_type == 2:
        if values.size % 2:
            raise InputError(f"{values.size} numbers cannot form (expert, count) pairs")
        return labels, values.reshape(-1, 2)
    if values.ndim != 1 or not values.size:
        raise InputError(f"a list of type {list_type} has one number per expert; pairs are type 2")
    return labels, decode_dense_lists(values[None], list_type, lambda _: "group_list")[0]


def _parse_list_text(text: str) -> FloatArray:
    """Parse `[3, 3, 8]` or `3 3 8` to [entries], and `[[2, 64], [0, 32]]` or `2:64,0:32` to [entries, 2]."""
    if "..." in text:
        raise InputError("the list is abbreviated with '...'; log group_list.tolist() instead")
    if _count_open_brackets(text):
        raise InputError("the list has unbalanced brackets; the file may be truncated")
    try:
        values = np.array(re.findall(r"[^\s,;:\[\]]+", text), np.float64)
    except ValueError:
        raise InputError("the group list contains a value that is not a number") from None
    has_pairs = re.search(r"\[\s*\[|:", text) and values.size % 2 == 0
    return values.reshape(-1, 2) if has_pairs else values


GROUP_LIST_FORMAT = TraceFormat("group lists", _has_group_lists, _read_group_lists)
