"""Tables in Parquet and Feather files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from moe_common.errors import InputError
from moe_workloads.file_io.columns import Table
from moe_workloads.file_io.headers import Header, TypeLookup
from moe_workloads.file_io.streams import is_compressed, open_bytes
from moe_workloads.file_io.text import get_content_suffix

BLOCK_ROW_COUNT = 2**18
_FEATHER_SUFFIXES = (".feather", ".arrow")


def is_parquet(path: Path) -> bool:
    return get_content_suffix(path) in (".parquet", ".pq", *_FEATHER_SUFFIXES)


def read_titles(path: Path) -> list[str]:
    with _open_parquet(path) as file:
        return list(file.schema_arrow.names)


def read_rows(path: Path, header: Header, titles: dict[str, str]) -> Table:
    """Read the columns in `titles`, with the types that the file stores."""
    with _open_parquet(path) as file:
        data = file.read([header.get_title(column) for column in titles])
        data.validate(full=True)  # reading does not check that strings are UTF-8
        return Table(path, _convert_columns(data.rename_columns(list(titles))), titles)


def iterate_blocks(
    path: Path, header: Header, titles: dict[str, str], get_type: TypeLookup
) -> Iterator[pa.Table]:
    """Yield `BLOCK_ROW_COUNT` rows at a time. Raises pyarrow's error for a corrupt block."""
    column_by_title = {header.get_title(column): column for column in titles}
    dictionary_titles = [
        title for title, column in column_by_title.items() if pa.types.is_dictionary(get_type(column))
    ]
    with _open_parquet(path, dictionary_titles) as file:
        batches = file.iter_batches(BLOCK_ROW_COUNT, columns=list(column_by_title))
    for batch in batches:
        for array in batch.columns:
            values = array.dictionary if pa.types.is_dictionary(array.type) else array
            values.validate(full=True)  # a dictionary's indices would cost a pass over the rows
        yield _convert_columns(pa.table(batch).rename_columns(list(titles)))


def _convert_columns(data: pa.Table) -> pa.Table:
    """Cast the types that pyarrow's compute functions, or Python's `datetime`, do not fully support."""
    for index, column in enumerate(data.columns):
        if pa.types.is_float16(column.type):
            data = data.set_column(index, data.column_names[index], column.cast(pa.float64()))
        elif pa.types.is_temporal(column.type) or column.type in (pa.large_string(), pa.string_view()):
            data = data.set_column(index, data.column_names[index], column.cast(pa.string()))
    return data


@contextmanager
def _open_parquet(path: Path, dictionary_titles: Sequence[str] = ()) -> Iterator[Any]:
    """Yield a `ParquetFile`. pyarrow's errors in the block become `InputError`."""
    from pyarrow import feather, parquet

    source = path
    if is_compressed(path):
        with open_bytes(path) as file:
            source = pa.BufferReader(file.read())
    is_feather = get_content_suffix(path) in _FEATHER_SUFFIXES
    try:
        if is_feather:  # rare, so it is converted instead of having a reader of its own
            buffer = pa.BufferOutputStream()
            data = feather.read_table(source)
            data.validate(full=True)
            parquet.write_table(data, buffer, compression="none")
            source = pa.BufferReader(buffer.getvalue())
        yield parquet.ParquetFile(source, read_dictionary=dictionary_titles)
    except (pa.ArrowException, OSError, UnicodeError, KeyError) as error:
        format_name = "Feather" if is_feather else "Parquet"
        raise InputError(f"{path} is truncated or is not {format_name} ({error})") from None
