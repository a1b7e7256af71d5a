"""A table's header, and the selection of the columns to read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from moe_common.errors import InputError
from moe_workloads.file_io.columns import normalize_column_name

MAX_HEADER_LINE = 100
"""The number of lines, or of JSON objects, that are searched for column titles."""

TypeLookup = Callable[[str], pa.DataType | None]
"""Maps a column to the type to try first, or to None if the column is not to be read."""


@dataclass(frozen=True)
class Header:
    titles: list[str]
    """As the file spells them."""
    columns: list[str]
    """The titles, normalized and with aliases resolved."""
    line_number: int | None = None
    """None unless the file is delimited text."""
    delimiter: str = ","
    """A space stands for any run of whitespace."""
    encoding: str | None = None

    def get_title(self, column: str) -> str:
        return self.titles[self.columns.index(column)]


def resolve_columns(titles: Sequence[str], aliases: Mapping[str, str] | None) -> list[str]:
    """Normalize `titles` and resolve `aliases`, except aliases of a column that is itself present."""
    names = [normalize_column_name(title) for title in titles]
    active_aliases = {alias: column for alias, column in (aliases or {}).items() if column not in names}
    return [active_aliases.get(name, name) for name in names]


def select_titles(path: Path, header: Header, get_type: TypeLookup | None) -> dict[str, str]:
    """Map each column to read to its title, without surrounding whitespace."""
    titles: dict[str, str] = {}
    for column, title in zip(header.columns, header.titles, strict=True):
        if not column or (get_type is not None and get_type(column) is None):
            continue
        if column in titles:
            raise InputError(
                f"{path}, line {header.line_number or 1}: {titles[column]!r} and {title.strip()!r} both mean "
                f"{column}; keep one"
            )
        titles[column] = title.strip()
    return titles
