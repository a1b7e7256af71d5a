"""Tables with one JSON object per row, in JSON Lines or in a JSON list."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from moe_common.errors import InputError
from moe_workloads.file_io.columns import Table
from moe_workloads.file_io.delimited import open_arrow_stream
from moe_workloads.file_io.headers import MAX_HEADER_LINE, Header
from moe_workloads.file_io.text import is_json_lines, open_text, read_json, read_json_lines


def read_titles(path: Path, encoding: str | None) -> list[str]:
    """The keys of the first objects, in order of appearance."""
    first_rows = islice(_iterate_rows(path, encoding), MAX_HEADER_LINE)
    return list(dict.fromkeys(key for _, row in first_rows for key in row))


def read_rows(path: Path, header: Header, titles: dict[str, str]) -> Table:
    """Read the columns in `titles`. Objects that have none of them are skipped."""
    keys = [header.get_title(column) for column in titles]
    has_lines = is_json_lines(path, header.encoding)
    if has_lines:
        # After an error the file is read row by row, which can name the line.
        with suppress(pa.ArrowException, OSError, KeyError, UnicodeError):
            table = _read_with_pyarrow(path, header, keys, titles)
            if table is not None:
                return table
    rows = {
        number: row for number, row in _iterate_rows(path, header.encoding) if not row.keys().isdisjoint(keys)
    }
    columns = [["" if row.get(key) is None else str(row[key]) for row in rows.values()] for key in keys]
    try:
        data = pa.table(columns, list(titles))
    except UnicodeEncodeError as error:
        raise InputError(f"{path}: {error.object[:40]!a} is not valid Unicode; correct the escape") from None
    first_line_number = 1 if has_lines else None
    return Table(path, data, titles, first_line_number, line_numbers=np.array(list(rows)))


def _read_with_pyarrow(path: Path, header: Header, keys: list[str], titles: dict[str, str]) -> Table | None:
    """The fast path for JSON Lines. None unless each line that is not blank is one row with all `keys`."""
    import pyarrow.json

    data = pyarrow.json.read_json(open_arrow_stream(path, header)).select(keys)
    with open_text(path, encoding=header.encoding) as file:
        has_content = np.fromiter((not line.isspace() for line in file), bool)
    if has_content.sum() != len(data) or any(column.null_count for column in data.columns):
        return None
    if any(pa.types.is_timestamp(column.type) for column in data.columns):  # inferred from a label
        return None
    data = data.rename_columns(list(titles))
    return Table(path, data, titles, first_line_number=1, line_numbers=np.flatnonzero(has_content) + 1)


def _iterate_rows(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (line number, object), or for a JSON list (row number, object). Other values become {}."""
    if is_json_lines(path, encoding):
        rows = read_json_lines(path, encoding)
    else:
        content = read_json(path, encoding)
        rows = enumerate(content if isinstance(content, list) else [], 1)
    return ((number, row if isinstance(row, dict) else {}) for number, row in rows)
