"""The native table, in long form (a row per step, layer and expert) or wide form (a column per expert)."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from moe_common.arrays import BoolArray, SignedIntArray, compute_offsets
from moe_common.errors import InputError, prefix_errors
from moe_workloads.file_io.columns import Table
from moe_workloads.file_io.headers import Header, resolve_columns
from moe_workloads.file_io.streams import is_compressed
from moe_workloads.file_io.tables import find_header, infer_matrix_header, map_blocks, read_rows, read_table
from moe_workloads.limits import MAX_COUNT, MAX_LAYERS, MAX_STEP_ID, check_trace_size
from moe_workloads.readers.column_names import ALIASES, FALLBACK_ALIASES
from moe_workloads.readers.group_lists import decode_dense_lists
from moe_workloads.readers.ranks import check_ranks
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat, make_multi_file_reader
from moe_workloads.traces.anomalies import find_dummy_steps
from moe_workloads.traces.phases import unescape_formula, unify_phases
from moe_workloads.traces.trace import PROVENANCES, Provenance, Trace, combine_provenances

_LONG_FORM_COLUMNS = ("layer", "expert", "tokens")
_LABEL_COLUMNS = ("step", "layer", "phase", "requests", "provenance")
# Narrow types save memory. If a value overflows its type, the file is parsed as strings, which is slower.
_COLUMN_TYPES = {
    "step": pa.int64(),
    "layer": pa.int32(),
    "expert": pa.int32(),
    "tokens": pa.int32(),
    "requests": pa.int32(),
    "phase": pa.dictionary(pa.int32(), pa.string()),
    "provenance": pa.dictionary(pa.int32(), pa.string()),
}
_EXPERT_COLUMN = re.compile(r"(?:expert|exp|ep|e)?_?(\d{1,12})")
_LAYER_NAME = r"(?i)^(?:model\.)?layers?[._ ]?(\d+)(?:\.[a-z].*)?$"  # layer_3, model.layers.3.mlp
_STEP_IN_FILE_NAME = re.compile(r"(?<![a-z])(?:step|iter|iteration)[-_ ]?(\d{1,15})", re.IGNORECASE)


class _PairIndex(NamedTuple):
    """The (step, layer) pair of each row of a table."""

    step_ids: SignedIntArray  # [steps], ascending
    layer_ids: SignedIntArray  # [layers], ascending
    pair_indices: SignedIntArray  # [rows], into [steps, layers] flattened

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.step_ids), len(self.layer_ids)


class _EncodedBlock(NamedTuple):
    """A block of long-form rows, with run-length encoded `_LABEL_COLUMNS`."""

    run_labels: Table  # the first row of each run
    run_lengths: SignedIntArray  # [runs]
    expert_ids: SignedIntArray  # [rows]
    token_counts: SignedIntArray  # [rows]

    def compute_flat_indices(self, pair_indices: SignedIntArray, expert_count: int) -> SignedIntArray:
        """Indices [rows] into [steps, layers, experts] flattened, from `pair_indices` [runs]."""
        return np.repeat(pair_indices.astype(np.int64) * expert_count, self.run_lengths) + self.expert_ids


def _is_wide_header(columns: list[str]) -> bool:
    expert_columns = [column for column in columns if _EXPERT_COLUMN.fullmatch(column)]
    has_layer = "layer" in columns or ("ep_0" in columns and columns[0] in ("", "unnamed_0"))
    return len(expert_columns) >= 2 and has_layer and "expert" not in columns


def _is_native_header(columns: list[str]) -> bool:
    return set(_LONG_FORM_COLUMNS) <= set(columns) or _is_wide_header(columns)


def _resolve_native_columns(titles: Sequence[str]) -> list[str]:
    columns = resolve_columns(titles, ALIASES)
    fallback_columns = resolve_columns(columns, FALLBACK_ALIASES)
    return fallback_columns if _is_native_header(fallback_columns) else columns


def _is_native_table(source: Source, options: ReaderOptions) -> bool:
    if source.container == "table":
        # This is the fallback for text, because its errors name the missing columns.
        may_be_matrix = options.kind is not None or options.axes is not None
        return not may_be_matrix or infer_matrix_header(source.path, encoding=options.encoding) is None
    return source.is_record_list and _is_native_header(_resolve_native_columns(list(map(str, source.keys))))


def _get_column_type(column: str) -> pa.DataType | None:
    return pa.int64() if _EXPERT_COLUMN.fullmatch(column) else _COLUMN_TYPES.get(column)


def _read_native_tables(sources: Sequence[Source], options: ReaderOptions) -> Trace:
    """Read and merge tables. Their file names may give the step, and the rank of local expert ids."""
    step_by_source = _parse_file_steps(sources)
    traces = {}
    for source in sources:
        with prefix_errors(source.path):
            traces[source] = _read_native_table(source, options, step_by_source.get(source))
    traces = _convert_local_expert_ids(traces, options)
    return make_multi_file_reader(lambda source, _: traces[source])(sources, options)


def _parse_file_steps(sources: Sequence[Source]) -> dict[Source, int]:
    """The steps of `step_0.csv`, `step_1.csv`, ... None at longer intervals, which may be sums."""
    matches = {source: _STEP_IN_FILE_NAME.search(source.path.name) for source in sources}
    steps = {source: int(match[1]) for source, match in matches.items() if match}
    are_consecutive = 1 in np.diff(sorted(steps.values()))
    return steps if len(steps) == len(matches) and are_consecutive else {}


def _convert_local_expert_ids(traces: dict[Source, Trace], options: ReaderOptions) -> dict[Source, Trace]:
    """If each rank's file has only as many experts as one rank, offset its ids by the rank."""
    ranks = sorted({source.rank for source in traces if source.rank is not None})
    local_count = max(trace.experts for trace in traces.values())
    if len(ranks) < 2 or local_count * len(ranks) != options.expert_count:
        return traces
    if any(source.rank is None for source in traces):
        return traces
    check_ranks(ranks, local_count, options)
    note = f"Treated the expert ids as local: {len(ranks)} ranks of {local_count} consecutive experts each."
    global_traces = {}
    for source, trace in traces.items():
        offset = ranks.index(source.rank or 0) * local_count
        counts = np.pad(trace.counts, ((0, 0), (0, 0), (offset, 0)))
        global_traces[source] = replace(trace, counts=counts, experts_known=False).add_notes(note)
    return global_traces


def _find_native_header(path: Path, encoding: str | None) -> Header:
    header = find_header(
        path, lambda columns: _is_native_header(_resolve_native_columns(columns)), encoding=encoding
    )
    if header is None:
        if infer_matrix_header(path, encoding=encoding):
            raise InputError(
                "the table has no header; add one such as step,layer,expert,tokens, or specify its content "
                "with --kind ids|counts or --group-list-type 0|1|2"
            )
        # This raises an error that names the missing columns.
        read_table(path, _LONG_FORM_COLUMNS, aliases=ALIASES | FALLBACK_ALIASES, encoding=encoding)
        raise InputError("no trace table found")
    return replace(header, columns=_resolve_native_columns(header.columns))


def _read_native_table(source: Source, options: ReaderOptions, file_step: int | None) -> Trace:
    """`file_step` is the step of a table without a step column; if it is None, such a table is a sum."""
    header = _find_native_header(source.path, options.encoding)
    if "expert" in header.columns:
        trace = replace(_read_long_form(source, header, options), source="a row per expert")
    else:
        trace = replace(_read_wide_form(source, header, options), source="a column per expert")
    if "step" not in header.columns and file_step is not None:
        trace = trace.replace_step_ids(np.array([file_step])).add_notes("Took the steps from the file names.")
    elif "step" not in header.columns:
        trace = replace(trace, summed=True, requests=None)
    elif dummy_step_count := int(find_dummy_steps(trace).sum()):
        trace = trace.add_notes(
            f"Warning: in {dummy_step_count:,} steps all tokens have the same route, as in dummy batches."
        )
    if trace.is_generated:
        trace = trace.add_notes(
            f"The table is marked as {trace.provenance}: its counts were drawn at random."
        )
    return trace.drop_empty_layers()


def _read_long_form(source: Source, header: Header, options: ReaderOptions) -> Trace:
    if options.group_list_type not in (None, 1):
        raise InputError("this table has a row per expert, not group lists; omit --group-list-type")
    blocks = map_blocks(source.path, header, _get_column_type, lambda table: _encode_block(table, options))
    run_labels = replace(
        blocks[0].run_labels,
        data=pa.concat_tables(block.run_labels.data for block in blocks),
        line_numbers=np.hstack([np.asarray(block.run_labels.line_numbers) for block in blocks]),
    )
    row_count = sum(len(block.token_counts) for block in blocks)
    expert_count = max(int(block.expert_ids.max()) for block in blocks) + 1
    index = _build_pair_index(run_labels, expert_count, entry_count=row_count)
    run_offsets = compute_offsets(np.array([len(block.run_labels) for block in blocks]))
    indexed_blocks = list(zip(blocks, np.split(index.pair_indices, run_offsets[1:]), strict=True))

    dtype = np.result_type(np.int32, *{block.token_counts.dtype for block in blocks})
    counts = np.zeros((*index.shape, expert_count), dtype)
    has_row = np.zeros(counts.shape, bool)
    for block, pair_indices in indexed_blocks:
        flat_indices = block.compute_flat_indices(pair_indices, expert_count)
        counts.reshape(-1)[flat_indices] = block.token_counts
        has_row.reshape(-1)[flat_indices] = True
    if np.count_nonzero(has_row) < row_count:
        row_keys = np.concatenate(
            [block.compute_flat_indices(pair_indices, expert_count) for block, pair_indices in indexed_blocks]
        )
        _reject_duplicate_row(
            read_rows(source.path, header, _get_column_type), row_keys, "step, layer and expert"
        )
    trace = _build_trace(run_labels, header, index, counts, recorded=np.asarray(has_row.any(axis=2)))
    return replace(trace, experts_known=False)


def _encode_block(table: Table, options: ReaderOptions) -> _EncodedBlock:
    model = options.model
    hint = f", as {model.name} has {model.experts} experts; check --model" if model else ""
    expert_ids = table.read_integer_column("expert", 0, options.max_expert_id, hint).to_numpy()
    token_counts = table.read_integer_column("tokens", 0, MAX_COUNT).to_numpy()
    # Adjacent rows nearly always have the same labels.
    label_columns = [column for column in _LABEL_COLUMNS if column in table]
    is_run_start = table.find_run_starts(label_columns)
    run_labels = replace(table, data=table.data.select(label_columns)).select_rows(is_run_start)
    for column in label_columns:
        if pa.types.is_dictionary(
            run_labels.data[column].type
        ):  # from Parquet, it retains megabytes per block
            run_labels = run_labels.replace_column(column, run_labels.data[column].cast(pa.string()))
    max_count = token_counts.max()
    count_dtype = next(dtype for dtype in (np.int16, np.int32, np.int64) if max_count <= np.iinfo(dtype).max)
    return _EncodedBlock(
        run_labels=run_labels,
        run_lengths=np.diff(np.flatnonzero(is_run_start), append=len(table)),
        expert_ids=expert_ids.astype(np.int16),
        token_counts=token_counts.astype(count_dtype),
    )


def _read_wide_form(source: Source, header: Header, options: ReaderOptions) -> Trace:
    if "layer" not in header.columns:  # omni-infer leaves the first title blank
        header = replace(header, columns=["layer", *header.columns[1:]])
    table = read_rows(source.path, header, _get_column_type)
    matches = filter(None, map(_EXPERT_COLUMN.fullmatch, table.titles))
    expert_columns = sorted((int(match[1]), match.string) for match in matches)
    expert_ids = [expert_id for expert_id, _ in expert_columns]
    expert_count = len(expert_ids)
    first_id = expert_ids[0]
    if first_id > 1 or expert_ids != list(range(first_id, first_id + expert_count)):
        raise InputError(
            f"{expert_count} expert columns range from {first_id} to {expert_ids[-1]}; "
            "give one for each expert"
        )
    index = _build_pair_index(table, expert_count, entry_count=len(table) * expert_count)
    rows = np.stack([table.read_integers(column, 0, MAX_COUNT) for _, column in expert_columns], axis=1)
    if options.group_list_type is not None:
        rows = decode_dense_lists(rows, options.group_list_type, table.describe_location)

    recorded = np.zeros(index.shape, bool)
    recorded.reshape(-1)[index.pair_indices] = True
    if recorded.sum() < len(table):
        _reject_duplicate_row(table, index.pair_indices, "step and layer")
    counts = np.zeros((*index.shape, expert_count), np.int64)
    counts.reshape(-1, expert_count)[index.pair_indices] = rows
    trace = _build_trace(table, header, index, counts, recorded)
    return trace.add_notes("Treated the expert columns as numbered from 1.") if first_id else trace


def _build_pair_index(table: Table, expert_count: int, entry_count: int) -> _PairIndex:
    """`expert_count` and `entry_count` are only used to check the size of the trace."""
    if table.data["layer"].type in (pa.string(), pa.large_string()):
        layer_numbers = pc.replace_substring_regex(table.data["layer"], _LAYER_NAME, r"\1")
        table = table.replace_column("layer", layer_numbers)
    layer_ids, layer_indices = _factorize_column(table.read_integer_column("layer", 0, MAX_LAYERS - 1))
    if "step" in table:
        step_ids, step_indices = _factorize_column(table.read_integer_column("step", 0, MAX_STEP_ID))
    else:
        step_ids = np.zeros(1, np.int64)
        step_indices = np.zeros_like(layer_indices)
    check_trace_size(len(step_ids), len(layer_ids), expert_count, entry_count)
    return _PairIndex(step_ids, layer_ids, pair_indices=step_indices * len(layer_ids) + layer_indices)


def _factorize_column(column: pa.ChunkedArray) -> tuple[SignedIntArray, SignedIntArray]:
    """`np.unique` with `return_inverse`, by hashing, so that an unsorted table needs no sort."""
    unique_values = pc.unique(column).sort()
    return unique_values.to_numpy(), pc.index_in(column, unique_values).to_numpy()


def _reject_duplicate_row(table: Table, row_keys: SignedIntArray, key_description: str) -> NoReturn:
    """Raise for the first row whose value of `row_keys` [rows] occurs in an earlier row."""
    row_indices = np.arange(len(row_keys), dtype=np.int32)
    first_row_by_key = np.zeros(int(row_keys.max()) + 1, np.int32)
    first_row_by_key[row_keys[::-1]] = row_indices[::-1]
    duplicate_index = int(np.argmax(first_row_by_key[row_keys] != row_indices))
    original_index = first_row_by_key[row_keys[duplicate_index]]
    fix = "remove one, or sum them" if "step" in table else "add a step column, or sum them"
    raise InputError(
        f"{table.describe_location(duplicate_index)}: duplicate of {table.describe_row(original_index)} in "
        f"{key_description}; {fix}"
    )


def _build_trace(
    table: Table, header: Header, index: _PairIndex, counts: SignedIntArray, recorded: BoolArray
) -> Trace:
    """Label `counts` [steps, layers, experts] with the phases, requests and provenance in `table`."""
    request_counts = None
    if _has_values(table, "requests"):
        row_requests = table.read_integers("requests", 0, 2**31 - 1)
        request_counts = _reduce_to_steps(table, "requests", row_requests, index).clip(min=1)
    trace = Trace.from_counts(
        counts,
        step_ids=index.step_ids,
        layer_ids=index.layer_ids,
        phases=_read_phases(table, header, index),
        requests=request_counts,
        recorded=recorded,
    )
    trace = replace(trace, provenance=_read_provenance(table))
    return _check_truncation(table, trace, last_pair_index=int(index.pair_indices[-1]))


def _read_phases(table: Table, header: Header, index: _PairIndex) -> list[str] | None:
    """The label of each step, if the table has any."""
    if not _has_values(table, "phase") or pa.types.is_nested(table.data["phase"].type):
        return None
    encoded = table.data["phase"].dictionary_encode().combine_chunks()
    cells = [*encoded.dictionary.to_pylist(), ""]
    if header.line_number is not None:
        cells = [unescape_formula(cell.strip()) for cell in cells]
    labels, label_codes = np.unique(np.array(unify_phases(cells), object), return_inverse=True)
    row_codes = label_codes.astype(np.int32)[encoded.indices.fill_null(-1).to_numpy()]  # null selects ""
    return list(labels[_reduce_to_steps(table, "phase", row_codes, index)])


def _read_provenance(table: Table) -> Provenance:
    """Other values than `PROVENANCES` are ignored, like any extra column."""
    if "provenance" not in table or pa.types.is_nested(table.data["provenance"].type):
        return "recorded"
    values = {str(value).strip().lower() for value in table.data["provenance"].unique().to_pylist()}
    return combine_provenances(provenance for provenance in PROVENANCES if provenance in values)


def _has_values(table: Table, column: str) -> bool:
    if column not in table or table.data[column].null_count == len(table):
        return False
    return not pa.types.is_string(table.data[column].type) or pc.max(table.data[column]).as_py() != ""


def _reduce_to_steps(table: Table, column: str, row_values: NDArray[Any], index: _PairIndex) -> NDArray[Any]:
    """Reduce `row_values` [rows] to [steps]. Raises if the rows of a step differ."""
    step_indices = index.pair_indices // len(index.layer_ids)
    step_values = np.zeros(len(index.step_ids), row_values.dtype)
    step_values[step_indices[::-1]] = row_values[::-1]  # the first row of each step is written last
    is_different = step_values[step_indices] != row_values
    if is_different.any():
        reason = f"differs from an earlier row of the same step; a step has one value of {column}"
        table.reject_cell(int(is_different.argmax()), column, reason)
    return step_values


def _check_truncation(table: Table, trace: Trace, last_pair_index: int) -> Trace:
    """Detect a file truncated between cells or digits: only its last step has layers with fewer tokens."""
    if table.first_line_number is None or is_compressed(table.path):  # these detect truncation themselves
        return trace
    step_index, layer_index = divmod(last_pair_index, trace.layers)
    layer_totals = trace.counts.sum(axis=2)
    is_uneven = layer_totals.min(axis=1) < layer_totals.max(axis=1)
    last_step_totals = layer_totals[step_index]
    is_truncated = (
        last_pair_index >= 4
        and is_uneven[step_index]
        and is_uneven.sum() == 1
        and len(set(last_step_totals[:layer_index])) <= 1
        and not last_step_totals[layer_index + 1 :].any()
    )
    if not is_truncated:
        return trace
    cause = f"step {trace.step_ids[step_index]} is incomplete from layer {trace.layer_ids[layer_index]}"
    with table.path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        if file.read() in b"\r\n":
            return trace.add_notes(f"Warning: {cause}; {table.path.name} may be truncated.")
    raise InputError(
        f"{table.describe_location(len(table) - 1)}: the file is truncated ({cause}); delete that step"
    )


TABLE_FORMAT = TraceFormat("table", _is_native_table, _read_native_tables)
