"""Tables in delimited text: CSV with commas, semicolons, tabs, pipes or spaces."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from moe_common.errors import InputError
from moe_workloads.file_io.columns import Table
from moe_workloads.file_io.headers import MAX_HEADER_LINE, Header, TypeLookup, resolve_columns
from moe_workloads.file_io.streams import is_compressed
from moe_workloads.file_io.text import BYTE_ORDER_MARK, make_encoding_error, open_text

BLOCK_BYTES = 2**23
_DELIMITERS = ",;\t|"
_COMMENT = re.compile(r"\s*#(?!DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)")  # not a spreadsheet's error value
_SPACE_SEPARATED_TITLES = re.compile(r"[^=:\[]*")  # not a log line


def open_arrow_stream(path: Path, header: Header) -> pa.NativeFile:
    """Open a file as UTF-8 for pyarrow's text parsers."""
    if is_compressed(path) or header.encoding or header.delimiter == " ":
        with open_text(path, encoding=header.encoding) as file:
            return pa.BufferReader(_read_utf8_lines(file, header, size=-1))
    try:
        return pa.input_stream(str(path), compression=None)
    except UnicodeEncodeError:
        raise InputError(f"the path {str(path)!a} is not UTF-8; rename the file") from None


def _read_utf8_lines(file: TextIO, header: Header, size: int) -> bytes:
    """About `size` bytes of complete lines, or all of them if `size` is -1."""
    if header.encoding:
        block = (file.read(size) + file.readline()).encode()
    else:  # only the columns that are read must be UTF-8
        block = file.buffer.read(size) + file.buffer.readline()
    if header.delimiter != " ":
        return block
    lines = block.removeprefix(BYTE_ORDER_MARK.encode()).splitlines()
    return b"".join(b" ".join(line.partition(b"#")[0].split()) + b"\n" for line in lines)


def read_first_lines(path: Path, encoding: str | None) -> dict[int, str]:
    """The lines that may be a header, by line number, without blank ones."""
    with open_text(path, errors="strict" if encoding else "replace", encoding=encoding) as file:
        text = file.read(2**20).removeprefix(BYTE_ORDER_MARK)
    if "\0" in text:
        raise make_encoding_error(path, encoding)
    lines = enumerate(text.split("\n", MAX_HEADER_LINE)[:MAX_HEADER_LINE], 1)
    return {number: line for number, line in lines if line.strip()}


def split_line(line: str) -> list[tuple[str, list[str]]]:
    """(delimiter, cells) for the two delimiters that give the most cells. Spaces rank below all others."""
    if len(line) >= csv.field_size_limit():
        splits = [(delimiter, line.split(delimiter)) for delimiter in _DELIMITERS]
    else:
        splits = [(delimiter, next(csv.reader([line], delimiter=delimiter))) for delimiter in _DELIMITERS]
    splits.sort(key=lambda split: -len(split[1]))
    if len(splits[0][1]) == 1 and len(line.split()) > 1:
        splits.insert(0, (" ", line.split()))
    return splits[:2]


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def list_header_candidates(
    path: Path, aliases: Mapping[str, str] | None, encoding: str | None
) -> list[Header]:
    """Each of the first lines under each of its likely delimiters, in order of precedence."""
    lines = read_first_lines(path, encoding)
    splits = {number: split_line(line) for number, line in lines.items()}
    row_numbers = [number for number, line in lines.items() if not is_comment(line)]
    candidates = []
    for number, line in lines.items():
        next_row = next((splits[row_number][0] for row_number in row_numbers if row_number > number), None)
        # numpy.savetxt writes its header as a comment, whose delimiter need not be that of the rows.
        comment_splits = split_line(line.lstrip("# ") or "#")[:1] if is_comment(line) else []
        for delimiter, titles in comment_splits + splits[number]:
            fits_next_row = next_row is not None and len(titles) == len(next_row[1])
            if delimiter == " " and not (fits_next_row and _SPACE_SEPARATED_TITLES.fullmatch(line)):
                continue
            if next_row and fits_next_row and is_comment(line):
                delimiter = next_row[0]
            header = Header(titles, resolve_columns(titles, aliases), number, delimiter, encoding)
            candidates.append((is_comment(line) or delimiter == " ", header))
    return [header for _, header in sorted(candidates, key=lambda candidate: candidate[0])]


def iterate_blocks(
    path: Path, header: Header, titles: dict[str, str], get_type: TypeLookup
) -> Iterator[pa.Table]:
    """Yield the typed rows of about `BLOCK_BYTES` at a time. Raises pyarrow's error for an irregular row."""
    with open_text(path, encoding=header.encoding) as file:
        while block := _read_utf8_lines(file, header, BLOCK_BYTES):
            yield _parse_csv(pa.BufferReader(block), header, titles, get_type)
            header = replace(header, line_number=0)  # later blocks have no lines to skip


def read_rows(path: Path, header: Header, titles: dict[str, str], get_type: TypeLookup | None) -> Table:
    """Read the columns in `titles` with the types of `get_type` if possible, and otherwise as strings."""
    first_line_number = (header.line_number or 0) + 1
    if get_type is not None:
        try:
            data = _parse_csv(open_arrow_stream(path, header), header, titles, get_type)
            table = Table(path, data, titles, first_line_number)
            numeric_columns = [column for column in data.columns if not pa.types.is_dictionary(column.type)]
            if not any(column.null_count for column in numeric_columns):
                return table
            is_blank = numeric_columns[0].is_null()
            if all(column.is_null().equals(is_blank) for column in numeric_columns):
                return table.select_rows(~is_blank.to_numpy())
        except (pa.ArrowException, OSError):
            pass  # parsing as strings either succeeds or names the line

    data, skipped_line_numbers = _parse_as_strings(path, header, titles)
    line_numbers = np.arange(len(data) + len(skipped_line_numbers)) + first_line_number
    line_numbers = line_numbers[~np.isin(line_numbers, skipped_line_numbers)]
    is_blank = np.ones(len(data), bool)
    is_repeated_header = np.ones(len(data), bool)
    for column, title in titles.items():
        is_blank &= pc.equal(data[column], "").to_numpy()
        is_repeated_header &= pc.equal(data[column], title).to_numpy()
    if header.columns[0] in titles and header.titles[0].strip() != "#":
        is_blank |= pc.starts_with(data[header.columns[0]], "# ").to_numpy()  # a comment with delimiters
    table = Table(path, data, titles, first_line_number, line_numbers)
    return table.select_rows(~(is_blank | is_repeated_header))


def _parse_as_strings(path: Path, header: Header, titles: dict[str, str]) -> tuple[pa.Table, list[int]]:
    """-> (cells without surrounding whitespace, line numbers of the skipped blank and comment lines)."""
    skipped_line_numbers = []
    ragged_rows = []

    def handle_invalid_row(row: Any) -> str:
        if not (text := row.text.strip(' \t,;"\x1a')) or is_comment(text):
            skipped_line_numbers.append(row.number)
            return "skip"
        ragged_rows.append(row)
        return "error"

    stream = open_arrow_stream(path, header)
    try:
        data = _parse_csv(stream, header, titles, lambda _: pa.string(), handle_invalid_row)
    except (pa.ArrowException, OSError) as error:
        if ragged_rows:
            raise InputError(
                f"{path}, line {ragged_rows[0].number}: {ragged_rows[0].actual_columns} cells where the "
                f"header has {len(header.titles)}; the row is truncated, or is not part of the table"
            ) from None
        if "Empty CSV" in str(error) or "skip initial" in str(error):
            raise InputError(f"{path} has a header but no rows") from None
        if "UTF8" in str(error):
            raise make_encoding_error(path, header.encoding) from None
        raise InputError(f"{path} is truncated or corrupt ({error})") from None
    trimmed_columns = [pc.utf8_trim_whitespace(column) for column in data.columns]
    return pa.table(trimmed_columns, list(titles)), skipped_line_numbers


def _parse_csv(
    stream: pa.NativeFile,
    header: Header,
    titles: dict[str, str],
    get_type: TypeLookup,
    handle_invalid_row: Callable[[Any], str] | None = None,
) -> pa.Table:
    has_handler = handle_invalid_row is not None
    names = [column if column in titles else f"#{index}" for index, column in enumerate(header.columns)]
    return pyarrow.csv.read_csv(
        stream,
        pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=header.line_number,
            use_threads=not has_handler,  # the handler receives row numbers only from a single thread
        ),
        pyarrow.csv.ParseOptions(
            delimiter=header.delimiter,
            ignore_empty_lines=False,
            newlines_in_values=has_handler,
            invalid_row_handler=handle_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            include_columns=list(titles),
            column_types={column: get_type(column) for column in titles},
            null_values=[""],
        ),
    )
