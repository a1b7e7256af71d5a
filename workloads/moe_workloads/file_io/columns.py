"""`Table`: converts columns to validated numbers or strings, with errors that name the line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moe_common.arrays import BoolArray, FloatArray, SignedIntArray
from moe_common.errors import InputError
from moe_workloads.integers import describe_integer_error

if TYPE_CHECKING:
    import pandas as pd

NUMBER_PATTERN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)$"


def normalize_column_name(title: str) -> str:
    """Remove case, spacing and punctuation from a title: `Duration (us)` becomes `duration_us`."""
    return re.sub(r"[\W_]+", "_", title.lower()).strip("_")


@dataclass(frozen=True)
class Table:
    """Columns keyed by `normalize_column_name`. Errors name the file, the line and the value."""

    path: Path
    data: pa.Table
    """Strings, or numbers if the file stores types or the caller requested them."""
    titles: Mapping[str, str]
    """Each column's title as the file spells it."""
    first_line_number: int | None = None
    """None if the format has no lines; errors then name the row."""
    line_numbers: SignedIntArray | None = None
    """[rows]; None if the rows are consecutive."""

    def __len__(self) -> int:
        return int(self.data.num_rows)

    def __contains__(self, column: str) -> bool:
        return column in self.titles

    def describe_row(self, row_index: int) -> str:
        unit = "row" if self.first_line_number is None else "line"
        if self.line_numbers is None:
            return f"{unit} {(self.first_line_number or 1) + row_index}"
        return f"{unit} {self.line_numbers[row_index]}"

    def describe_location(self, row_index: int) -> str:
        return f"{self.path}, {self.describe_row(row_index)}"

    def reject_cell(self, row_index: int, column: str, reason: str) -> NoReturn:
        """Raise `InputError` with the cell's location, title and value, followed by `reason`."""
        value = self.data[column][int(row_index)].as_py()
        value_text = "(blank)" if value in (None, "") else repr(value)[:40]
        raise InputError(f"{self.describe_location(row_index)}: {self.titles[column]} {value_text} {reason}")

    def read_strings(self, column: str) -> list[str]:
        """Cells without surrounding whitespace; "" for blank cells."""
        return list(self._read_string_column(column).to_pylist())

    def read_floats(self, column: str, blank_values: Sequence[str] = ("",)) -> FloatArray:
        """Cells as float64 [rows]; NaN for cells whose text is in `blank_values`."""
        values = self.data[column]
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
            return np.asarray(values.cast(pa.float64(), safe=False).to_numpy())
        strings = self._read_string_column(column)
        if pc.any(pc.match_substring(strings, ",")).as_py():
            may_be_thousands = pc.match_substring_regex(strings, r"^[1-9]\d{0,2}(,\d{3})+$")
            # A cell such as 12,5 shows that the commas in this column are decimal separators.
            is_decimal = pc.and_not(pc.match_substring_regex(strings, r"^\d+,\d+$"), may_be_thousands)
            if not pc.any(is_decimal).as_py():
                reason = "has a comma that could be a decimal or a thousands separator; remove separators"
                self._check_cells(may_be_thousands, column, reason)
            strings = pc.replace_substring(strings, ",", ".")
        strings = pc.if_else(pc.is_in(strings, pa.array(blank_values, pa.string())), "nan", strings)
        try:
            return np.asarray(strings.cast(pa.float64()).to_numpy())
        except pa.ArrowInvalid as error:
            is_invalid = pc.invert(pc.match_substring_regex(strings, NUMBER_PATTERN))
            self._check_cells(is_invalid, column, "is not a number; write digits only, or delete the row")
            raise InputError(f"{self.path}: {error}") from None

    def read_integers(self, column: str, low: int = 0, high: int = 2**53, hint: str = "") -> SignedIntArray:
        """Cells as int64 [rows] from `low` to `high`; `12.0` is read as 12.

        `hint` is appended to the error for a value above `high`.
        """
        return np.asarray(self.read_integer_column(column, low, high, hint).to_numpy(), np.int64)

    def read_integer_column(
        self, column: str, low: int = 0, high: int = 2**53, hint: str = ""
    ) -> pa.ChunkedArray:
        """`read_integers` as a pyarrow column. A valid int32 or int64 column is not copied."""
        values = self.data[column]
        if pa.types.is_integer(values.type) and len(values) and not values.null_count:
            extremes = pc.min_max(values).as_py()
            if low <= extremes["min"] and extremes["max"] <= high:
                return values if values.type == pa.int32() else values.cast(pa.int64())
        numbers = self.read_floats(column)
        is_invalid = ~((numbers >= low) & (numbers <= high) & (numbers == np.floor(numbers)))
        if is_invalid.any():
            row_index = int(is_invalid.argmax())
            reason = describe_integer_error(numbers[row_index], low, high)
            if numbers[row_index] > high:
                reason += hint
            self.reject_cell(row_index, column, reason)
        if pa.types.is_string(values.type):
            is_ambiguous = pc.match_substring_regex(values, r"^[1-9]\d{0,2}[.,]000$")
            if pc.any(is_ambiguous).as_py() and pc.any(pc.match_substring_regex(values, r"^\d+$")).as_py():
                self._check_cells(is_ambiguous, column, "could be ones or thousands; remove separators")
        return pa.chunked_array([numbers.astype(np.int64)])

    def select_rows(self, mask: BoolArray) -> "Table":
        """The rows where `mask` [rows] is true. They keep their line numbers."""
        row_indices = np.flatnonzero(mask)
        if self.line_numbers is None:
            line_numbers = row_indices + (self.first_line_number or 1)
        else:
            line_numbers = self.line_numbers[row_indices]
        data = self.data if len(row_indices) == len(self) else self.data.filter(mask)
        return replace(self, data=data, line_numbers=line_numbers)

    def replace_column(self, column: str, values: pa.ChunkedArray) -> "Table":
        return replace(self, data=self.data.set_column(self.data.column_names.index(column), column, values))

    def find_run_starts(self, columns: Sequence[str]) -> BoolArray:
        """A mask [rows] that is true at least where one of `columns` differs from the previous row."""
        is_start = np.ones(len(self), bool)
        offset = 0
        for batch in self.data.select(columns).to_batches(2**16):
            arrays = batch.columns
            is_comparable = not any(pa.types.is_nested(array.type) or array.null_count for array in arrays)
            if len(batch) > 1 and is_comparable:
                arrays = [array.indices if pa.types.is_dictionary(array.type) else array for array in arrays]
                is_changed = reduce(pc.or_, (pc.not_equal(array[1:], array[:-1]) for array in arrays))
                is_start[offset + 1 : offset + len(batch)] = is_changed.to_numpy(zero_copy_only=False)
            offset += len(batch)
        return is_start

    def to_frame(self) -> "pd.DataFrame":
        """All columns, named by their titles."""
        frame: pd.DataFrame = self.data.rename_columns(list(self.titles.values())).to_pandas()
        return frame

    def _read_string_column(self, column: str) -> pa.ChunkedArray:
        title = self.titles[column]
        try:
            return pc.utf8_trim_whitespace(self.data[column].cast(pa.string())).fill_null("")
        except pa.ArrowNotImplementedError:
            raise InputError(f"{self.path}: {title} contains lists; give one value per row") from None
        except pa.ArrowInvalid as error:
            raise InputError(f"{self.path}: {title} cannot be read as UTF-8 text ({error})") from None

    def _check_cells(self, is_invalid: pa.ChunkedArray, column: str, reason: str) -> None:
        row_index = pc.index(is_invalid, True).as_py()
        if row_index >= 0:
            self.reject_cell(row_index, column, reason)
