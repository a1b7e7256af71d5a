"""Reads a table from delimited text, a workbook, Parquet or JSON. All tables from users are read here."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.file_io import delimited, json_tables, parquet
from moe_workloads.file_io.columns import NUMBER_PATTERN, Table
from moe_workloads.file_io.headers import Header, TypeLookup, resolve_columns, select_titles
from moe_workloads.file_io.text import get_content_suffix, is_json_lines, make_encoding_error

INDEX_COLUMN = "index"

Result = TypeVar("Result")


def read_table(
    path: str | Path,
    required_columns: Sequence[str] = (),
    *,
    aliases: Mapping[str, str] | None = None,
    get_type: TypeLookup | None = None,
    encoding: str | None = None,
) -> Table:
    """Read the table whose header has `required_columns`, spelled as by `normalize_column_name`.

    `aliases` maps alternative names to those names. Without `get_type`, all columns are read, and the
    cells of delimited text are strings.
    """
    path = Path(path)
    header = find_header(path, lambda columns: set(required_columns) <= set(columns), aliases, encoding)
    if header is None:
        headers = _list_header_candidates(path, aliases, encoding)
        if any("\ufffd" in title for candidate in headers[:2] for title in candidate.titles):
            raise make_encoding_error(path, encoding)
        candidates = [set(candidate.columns) for candidate in headers]
        best_match = max(
            candidates, key=lambda columns: len(columns.intersection(required_columns)), default=set()
        )
        missing = [column for column in required_columns if column not in best_match]
        raise InputError(
            f"{path} has no column {', '.join(missing)}; the header needs {', '.join(required_columns)}"
        )
    return read_rows(path, header, get_type)


def find_header(
    path: Path,
    predicate: Callable[[list[str]], bool],
    aliases: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> Header | None:
    """The first row whose columns satisfy `predicate`, under any supported delimiter."""
    candidates = _list_header_candidates(path, aliases, encoding)
    return next((header for header in candidates if predicate(header.columns)), None)


def infer_matrix_header(path: Path, encoding: str | None = None) -> Header | None:
    """A synthetic header if the file is delimited text without column names, else None.

    Comments and titles are skipped. So is the row `,0,1,2,...` that pandas writes above an index column,
    which gets the name `INDEX_COLUMN`. A Parquet file qualifies if its columns are named 0, 1, 2, ...
    """
    if parquet.is_parquet(path):
        titles = parquet.read_titles(path)
        is_numbered = titles and titles == list(map(str, range(len(titles))))
        return Header(titles, titles) if is_numbered else None
    if _is_json(path):
        return None
    lines = delimited.read_first_lines(path, encoding)
    title_lines: list[str] = []
    for line_number, line in lines.items():
        if delimited.is_comment(line):
            continue
        header = _build_matrix_header(line, line_number, encoding)
        if header is None:
            title_lines.append(line)
            continue
        separator = header.delimiter.strip() or None
        cell_counts = [sum(map(bool, title.strip().split(separator))) for title in title_lines]
        has_names = any(count > 1 if separator else count == len(header.titles) for count in cell_counts)
        return None if has_names or (title_lines and len(header.titles) < 2) else header
    return None


def _build_matrix_header(line: str, line_number: int, encoding: str | None) -> Header | None:
    """The header of a matrix that begins with `line`; None if `line` is not a row of numbers."""
    delimiter, cells = delimited.split_line(line)[0]
    cells = [cell.strip() for cell in cells]
    titles = [f"column {index + 1}" for index in range(len(cells))]
    if not cells[-1]:  # a trailing delimiter
        cells.pop()
        titles[-1] = ""
    numbers = [cell for cell in cells if re.match(NUMBER_PATTERN, cell)]
    column_numbers = list(map(str, range(len(cells))))
    if len(cells) > 1 and cells[1:] in (column_numbers[:-1], column_numbers[1:]):
        if cells[0] in ("", "Unnamed: 0") and cells[1] == "0":
            titles[0] = INDEX_COLUMN
            return Header(titles, titles, line_number, delimiter, encoding)
        is_row = len(numbers) == len(cells)  # unlike layer,0,1,2
    else:  # one invalid cell is reported when the rows are read
        is_row = len(numbers) == len(cells) or len(numbers) == len(cells) - 1 > 3
    return Header(titles, titles, line_number - 1, delimiter, encoding) if numbers and is_row else None


def read_matrix(path: Path, low: int, high: int, encoding: str | None = None) -> SignedIntArray:
    """Read a table without column names as integers [rows, columns] from `low` to `high`."""
    header = infer_matrix_header(path, encoding)
    if header is None:
        raise InputError(f"{path} does not start with a row of numbers")
    table = read_rows(path, header, lambda _: pa.int64())
    columns = [column for column in table.titles if column != INDEX_COLUMN]
    return np.stack([table.read_integers(column, low, high) for column in columns], axis=1)


def read_rows(path: Path, header: Header, get_type: TypeLookup | None = None) -> Table:
    """Read the rows below a header from `find_header`. Without `get_type`, all columns are read."""
    titles = select_titles(path, header, get_type)
    if header.line_number is not None:
        table = delimited.read_rows(path, header, titles, get_type)
    elif parquet.is_parquet(path):
        table = parquet.read_rows(path, header, titles)
    else:
        table = json_tables.read_rows(path, header, titles)
    if not len(table):
        raise InputError(f"{path} has a header but no rows")
    return table


def map_blocks(
    path: Path, header: Header, get_type: TypeLookup, function: Callable[[Table], Result]
) -> list[Result]:
    """Apply `function` to each block of rows, so that a large file is never entirely in memory.

    JSON, and a file with a blank or irregular cell, is read as a single block.
    """
    results = []
    with suppress(pa.ArrowException, OSError):
        for block in _iterate_blocks(path, header, get_type):
            if any(column.null_count for column in block.data.columns):
                break
            results.append(function(block))
        else:
            if results:
                return results
    return [function(read_rows(path, header, get_type))]


def _iterate_blocks(path: Path, header: Header, get_type: TypeLookup) -> Iterator[Table]:
    titles = select_titles(path, header, get_type)
    row_count = 0
    if header.line_number is not None:
        for data in delimited.iterate_blocks(path, header, titles, get_type):
            if len(data):
                yield Table(path, data, titles, first_line_number=header.line_number + 1 + row_count)
            row_count += len(data)
    elif parquet.is_parquet(path):
        for data in parquet.iterate_blocks(path, header, titles, get_type):
            yield Table(path, data, titles, line_numbers=np.arange(row_count, row_count + len(data)) + 1)
            row_count += len(data)


def _is_json(path: Path) -> bool:
    return get_content_suffix(path) == ".json" or is_json_lines(path)


def _list_header_candidates(
    path: Path, aliases: Mapping[str, str] | None, encoding: str | None
) -> list[Header]:
    if parquet.is_parquet(path):
        titles = parquet.read_titles(path)
    elif _is_json(path):
        titles = json_tables.read_titles(path, encoding)
    else:
        return delimited.list_header_candidates(path, aliases, encoding)
    return [Header(titles, resolve_columns(titles, aliases), encoding=encoding)]
