"""Prints or saves a DataFrame. Each format escapes strings, which may come from a user's file."""

import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import TextIO

import pandas as pd
from rich.cells import cell_len

from moe_common.errors import InputError, check_choice
from moe_common.files import write_output
from moe_runner.console import escape_control_characters, print_note
from moe_runner.reports.labels import MAX_LABEL_WIDTH, escape_to_one_line, format_label

FORMATS = ("terminal", "csv", "json", "markdown", "parquet")
MAX_TERMINAL_ROWS = 2000
"""Aligning millions of rows would take minutes."""

_CHUNK_CELLS = 50_000
"""Cells converted to text at once, which bounds memory."""
_FORMAT_BY_SUFFIX = {".csv": "csv", ".json": "json", ".parquet": "parquet", ".md": "markdown"}
_KEY_COLUMNS = ("run", "step", "layer", "phase", "device", "core", "expert", "launch")
# The lookahead excludes signed numbers, which must remain numeric.
_SPREADSHEET_FORMULA = re.compile(r"(?![-+]?\d+\.?\d*\Z)(?:[\t\r]|\s*[=+\-@])")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def resolve_table_format(table_format: str | None, out: Path | None = None) -> str:
    """Validate `table_format`, or infer it from the suffix of `out`. Call it before long work."""
    if table_format is None:
        if out is None:
            return "terminal"
        suffix = out.suffix.lower() or ".csv"
        if suffix not in _FORMAT_BY_SUFFIX:
            raise InputError(
                f"--out {out} does not name a format; use one of the suffixes "
                f"{', '.join(_FORMAT_BY_SUFFIX)}, or pass --format"
            )
        return _FORMAT_BY_SUFFIX[suffix]
    check_choice("--format", table_format, FORMATS)
    if table_format == "parquet" and out is None:
        raise InputError("--format parquet is binary; give a file with --out")
    return table_format


def write_table(
    frame: pd.DataFrame,
    format: str | None = None,  # noqa: A002
    out: str | Path | None = None,
    force: bool = False,
) -> None:
    """Write `frame`, without its index, to stdout or to the file `out`. Prints a note if rows are omitted."""
    path = None if out is None else Path(out)
    table_format = resolve_table_format(format, path)
    if note := describe_truncation(frame, table_format):
        print_note(note)
    if path is None:
        _TEXT_WRITERS[table_format](frame, sys.stdout)
    else:
        save_table(frame, table_format, path, force)


def save_table(frame: pd.DataFrame, table_format: str, path: Path, force: bool) -> None:
    """Write `frame` to `path` in a format from `resolve_table_format`. Prints nothing."""
    with write_output(path, force) as temporary_path:
        if table_format == "parquet":
            _write_parquet(frame, temporary_path)
        else:
            with temporary_path.open("w", encoding="utf-8", errors="backslashreplace") as file:
                _TEXT_WRITERS[table_format](frame, file)


def describe_truncation(frame: pd.DataFrame, table_format: str) -> str | None:
    """A note if `table_format` omits rows of `frame`."""
    if table_format != "terminal" or len(frame) <= MAX_TERMINAL_ROWS:
        return None
    return f"showing the first {MAX_TERMINAL_ROWS:,} of {len(frame):,} rows; --format csv writes all rows"


def format_cells(frame: pd.DataFrame, escape: Callable[[str], str] = str) -> pd.DataFrame:
    """Convert every cell to a string for display. `escape` is applied to non-float cells and column names."""

    def format_cell(cell: object) -> str:
        if cell is None or cell is pd.NA or cell != cell:
            return "-"
        return _format_float(cell) if isinstance(cell, float) else escape(str(cell))

    return frame.astype(object).map(format_cell).rename(columns=lambda name: escape(str(name)))


def align_cells(cells: pd.DataFrame, min_width: int = 0) -> list[str]:
    """The header and the rows of a table of strings, right-aligned in terminal cells."""
    widths = [max(min_width, width) for width in _measure_columns(cells)]
    rows = [cells.columns, *cells.to_numpy()]
    return [" ".join(map(_pad_left, row, widths)) for row in rows]


def _measure_columns(cells: pd.DataFrame) -> list[int]:
    return [max(map(cell_len, (str(name), *column))) for name, column in cells.items()]


def _pad_left(text: str, width: int) -> str:
    return " " * (width - cell_len(text)) + text


def _pad_right(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def _iterate_chunks(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Consecutive rows. An empty table has one empty chunk."""
    row_count = max(1, _CHUNK_CELLS // max(1, len(frame.columns)))
    for start in range(0, max(1, len(frame)), row_count):
        yield frame.iloc[start : start + row_count]


def _format_float(value: float) -> str:
    """About four significant digits, without an exponent."""
    if value == 0:
        return f"{value:.0f}"
    if abs(value) < 1:
        return f"{value:.4f}"
    return f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}"


def _escape_csv(text: str) -> str:
    # A leading apostrophe makes a spreadsheet treat the cell as text.
    return escape_control_characters("'" + text if _SPREADSHEET_FORMULA.match(text) else text)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_to_one_line(text))


def _write_terminal(frame: pd.DataFrame, file: TextIO) -> None:
    cells = format_cells(frame.head(MAX_TERMINAL_ROWS), escape_to_one_line)
    if "phase" in cells:
        cells["phase"] = cells["phase"].map(format_label)
    if cells.empty:
        print(*cells.columns, file=file)
        return
    blocks = _split_columns(cells, shutil.get_terminal_size().columns) if file.isatty() else [cells]
    print("\n\n".join("\n".join(align_cells(block)) for block in blocks), file=file)


def _split_columns(cells: pd.DataFrame, max_width: int) -> list[pd.DataFrame]:
    """Split a table into blocks of at most `max_width` characters, each starting with the key columns."""
    widths = [1 + width for width in _measure_columns(cells)]
    key_names = list(takewhile(lambda name: name in _KEY_COLUMNS, cells.columns))
    key_count = max(1, len(key_names))
    blocks = [list(range(key_count))]
    for column_index in range(key_count, len(widths)):
        block_width = sum(widths[index] for index in blocks[-1])
        if len(blocks[-1]) > key_count and block_width + widths[column_index] > max_width:
            blocks.append(list(range(key_count)))
        blocks[-1].append(column_index)
    return [cells.iloc[:, column_indices] for column_indices in blocks]


def _write_csv(frame: pd.DataFrame, file: TextIO) -> None:
    escaped = frame.rename(columns=lambda name: _escape_csv(str(name)))
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            column = frame.iloc[:, index].map(
                lambda cell: _escape_csv(cell) if isinstance(cell, str) else cell
            )
            escaped.isetitem(index, column.array)
    escaped.to_csv(file, index=False, lineterminator="\n")


def _write_json(frame: pd.DataFrame, file: TextIO) -> None:
    file.write("[")
    for index, chunk in enumerate(_iterate_chunks(frame)):
        records = chunk.to_json(orient="records", double_precision=15)[1:-1]
        file.write(f",{records}" if index else records)
    file.write("]\n")


def _write_markdown(frame: pd.DataFrame, file: TextIO) -> None:
    """Columns are padded to their width in the first chunk; Markdown does not require equal widths."""
    is_numeric = [dtype.kind in "iuf" for dtype in frame.dtypes]
    pad_functions = [_pad_left if numeric else _pad_right for numeric in is_numeric]
    widths: list[int] = []

    def write_row(row: Iterable[str]) -> None:
        padded = [pad(cell, width) for pad, cell, width in zip(pad_functions, row, widths, strict=True)]
        file.write(f"| {' | '.join(padded)} |\n")

    for index, chunk in enumerate(_iterate_chunks(frame)):
        cells = format_cells(chunk, _escape_markdown)
        if index == 0:
            widths += [min(max(width, 2), MAX_LABEL_WIDTH) for width in _measure_columns(cells)]
            write_row(cells.columns)
            write_row(
                ":".rjust(width, "-") if numeric else ":".ljust(width, "-")
                for numeric, width in zip(is_numeric, widths, strict=True)
            )
        for row in cells.to_numpy():
            write_row(row)


def _write_parquet(frame: pd.DataFrame, path: Path) -> None:
    import pyarrow as pa  # the text formats do not need it

    try:
        frame.to_parquet(path, index=False)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:  # such as a column with both integers and strings
        raise InputError(f"--format parquet cannot store this table ({error}); use csv or json") from None


_TEXT_WRITERS = {
    "terminal": _write_terminal,
    "csv": _write_csv,
    "json": _write_json,
    "markdown": _write_markdown,
}
