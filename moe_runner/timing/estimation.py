"""Modelled times for a table of shapes."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from moe_common.errors import InputError, prefix_errors
from moe_runner.chips.chip import Chip, load_chip
from moe_runner.deployment.deployment import list_assumptions
from moe_runner.timing.operations import estimate_operation_times
from moe_runner.timing.shapes import OPERATION_COLUMNS, TableSource, open_operation_table, read_operations
from moe_workloads.file_io.columns import Table


def estimate(
    shapes: TableSource, chip: str | Path | Chip | None = None, *, encoding: str | None = None
) -> pd.DataFrame:
    """The rows of `shapes` with `predicted_us` added; `attrs["notes"]` lists the assumptions.

    The columns are `chip, op, dtype, group_list, n, k`, and optionally `out_dtype, weight_sets, capacity`.
    `chip` overrides the column of that name. A file's columns of numbers are returned as numbers.
    """
    table = open_shape_table(shapes, chip, encoding)
    frame = shapes if isinstance(shapes, pd.DataFrame) else parse_numeric_columns(table)
    return add_estimates(frame, table, chip)


def open_shape_table(shapes: TableSource, chip: str | Path | Chip | None, encoding: str | None) -> Table:
    return open_operation_table(shapes, OPERATION_COLUMNS if chip else ("chip", *OPERATION_COLUMNS), encoding)


def add_estimates(frame: pd.DataFrame, table: Table, chip: str | Path | Chip | None) -> pd.DataFrame:
    """A copy of `frame`, which has the rows of `table`, with `predicted_us` and notes."""
    row_chips = [load_chip(chip)] * len(table) if chip else _load_row_chips(table)
    operations = read_operations(table, row_chips)
    predicted_us: list[float] = []
    notes: list[str] = []
    for row_index, (row_chip, operation) in enumerate(zip(row_chips, operations, strict=True)):
        with prefix_errors(table.describe_location(row_index)):
            [time_us] = estimate_operation_times(row_chip, [operation]).tolist()
        predicted_us.append(round(time_us, 3))
        notes.extend(list_assumptions(row_chip, operation.mode))

    frame = frame.assign(predicted_us=predicted_us)
    if chip and row_chips and "chip" in table:
        frame[table.titles["chip"]] = row_chips[0].name
    frame.attrs["notes"] = tuple(dict.fromkeys(notes))
    return frame


def parse_numeric_columns(table: Table) -> pd.DataFrame:
    """The table, with each text column converted whose cells are all numbers or blank."""
    frame = table.to_frame()
    for column, title in table.titles.items():
        if column in ("chip", "group_list") or not pd.api.types.is_string_dtype(frame[title]):
            continue
        if frame[title].str.match(r"\s*(0\d|\d{16})").any():  # identifiers, which a float would alter
            continue
        with suppress(InputError):
            values = table.read_floats(column)
            is_integer = (np.abs(values) < 2**53) & (values == np.floor(values))
            frame[title] = (
                values.astype(np.int64) if is_integer.all() and not column.endswith("_us") else values
            )
    return frame


def _load_row_chips(table: Table) -> list[Chip]:
    load_cached_chip = cache(load_chip)
    chips = []
    for row_index, name in enumerate(table.read_strings("chip")):
        with prefix_errors(table.describe_location(row_index)):
            chips.append(load_cached_chip(name))
    return chips
