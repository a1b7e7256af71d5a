"""Writing a trace as the native table."""

import gzip
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from moe_common.errors import InputError
from moe_common.files import check_output_path, write_output
from moe_workloads.traces.phases import escape_formula
from moe_workloads.traces.trace import Trace

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_CHUNK_CELLS = 2**20
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n]')  # a spreadsheet may split at any of these delimiters


def check_trace_output_path(path: str | Path, force: bool = False, inputs: Iterable[object] = ()) -> None:
    """`check_output_path` that also requires the extension of a table. Call it before long work."""
    if _get_table_suffix(path) not in (*_DELIMITERS, ".jsonl", ".parquet"):
        raise InputError(
            f"cannot write a trace to {path}; use the extension .csv, .csv.gz, .parquet or .jsonl"
        )
    check_output_path(path, force, inputs)


def write_trace(trace: Trace, path: str | Path, force: bool = False) -> None:
    """Write CSV, Parquet or JSON Lines, depending on the extension. A summed trace gets no step column."""
    check_trace_output_path(path, force)
    if trace.summed:
        trace = _sum_steps(trace)
    suffix = _get_table_suffix(path)
    if suffix in _DELIMITERS:
        trace = replace(trace, phases=np.array([escape_formula(phase) for phase in trace.phases.tolist()]))
    with write_output(path, force) as temporary_path, ExitStack() as stack:
        file: Any = stack.enter_context(temporary_path.open("wb"))
        if temporary_path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=4, fileobj=file, mtime=0))
        writer = None
        for table in _iterate_table_chunks(trace):
            if suffix == ".jsonl":
                file.writelines(f"{json.dumps(row)}\n".encode() for row in table.to_pylist())
                continue
            if writer is None:
                writer = stack.enter_context(_open_table_writer(file, table.schema, suffix, trace))
            writer.write_table(table)


def _get_table_suffix(path: str | Path) -> str:
    """The lowercase extension without `.gz`, the only compression that is written."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def _sum_steps(trace: Trace) -> Trace:
    phase = trace.phases[0] if (trace.phases == trace.phases[0]).all() else ""
    totals = Trace.from_counts(trace.totals, layer_ids=trace.layer_ids, phases=phase)
    return replace(totals, provenance=trace.provenance)


def _open_table_writer(file: Any, schema: pa.Schema, suffix: str, trace: Trace) -> Any:
    if suffix == ".parquet":
        from pyarrow.parquet import ParquetWriter

        return ParquetWriter(file, schema, compression="zstd")
    delimiter = _DELIMITERS[suffix]
    file.write(f"{delimiter.join(schema.names)}\n".encode())  # pyarrow would quote the column names
    # "needed" quotes every string, whatever it contains.
    quoting = "needed" if any(map(_NEEDS_QUOTES.search, set(trace.phases.tolist()))) else "none"
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
    return pyarrow.csv.CSVWriter(file, schema, write_options=options)


def _iterate_table_chunks(trace: Trace) -> Iterator[pa.Table]:
    """Yield the rows in chunks of consecutive steps, of about `_CHUNK_CELLS` counts each."""
    label_cells = max(1, max(map(len, trace.phases.tolist())) // 16)  # each row repeats its label
    steps_per_chunk = max(1, _CHUNK_CELLS // (trace.layers * trace.experts * label_cells))
    has_phases = (trace.phases != "").any()
    for start in range(0, trace.steps, steps_per_chunk):
        chunk = trace.select_steps(slice(start, start + steps_per_chunk))
        has_row = chunk.counts > 0
        # A row for the last expert preserves the expert count, and recorded pairs that have no tokens.
        has_row[..., -1] |= chunk.recorded
        step_indices, layer_indices, expert_ids = np.nonzero(has_row)
        columns: dict[str, Any] = {}
        if not trace.summed:
            columns["step"] = chunk.step_ids[step_indices]
        if has_phases:
            columns["phase"] = pa.array(chunk.phases.tolist()).take(step_indices)
        if chunk.requests is not None:
            columns["requests"] = chunk.requests.astype(np.int32)[step_indices]
        columns["layer"] = chunk.layer_ids.astype(np.int32)[layer_indices]
        columns["expert"] = expert_ids.astype(np.int32)
        columns["tokens"] = chunk.counts[has_row]
        if trace.provenance != "recorded":  # filters and converters keep a column, but not metadata
            columns["provenance"] = pa.repeat(trace.provenance, len(expert_ids))
        yield pa.table(columns)
