"""`estimate-step`: modelled step times and memory for a table of deployments."""

from pathlib import Path

import pandas as pd

from moe_common.errors import prefix_errors
from moe_runner.chips.chip import Chip
from moe_runner.deployment.backbone import describe_coverage_gap
from moe_runner.deployment.memory import GIB
from moe_runner.scaling.step_table import STEP_COLUMNS, estimate_spec, read_step_specs
from moe_runner.timing.estimation import parse_numeric_columns
from moe_runner.timing.shapes import TableSource, open_operation_table
from moe_workloads.file_io.columns import Table


def estimate_step(
    steps: TableSource, chip: str | Path | Chip | None = None, *, encoding: str | None = None
) -> pd.DataFrame:
    """The rows of `steps` with `predicted_step_ms` and `memory_gib` added; `attrs["notes"]` has the warnings.

    docs/planning.md lists the columns. `chip` overrides the column of that name.
    """
    table = open_step_table(steps, chip, encoding)
    frame = steps if isinstance(steps, pd.DataFrame) else parse_numeric_columns(table)
    return add_step_estimates(frame, table, chip)


def open_step_table(steps: TableSource, chip: str | Path | Chip | None, encoding: str | None) -> Table:
    return open_operation_table(steps, STEP_COLUMNS if chip else (*STEP_COLUMNS, "chip"), encoding)


def add_step_estimates(frame: pd.DataFrame, table: Table, chip: str | Path | Chip | None) -> pd.DataFrame:
    """A copy of `frame`, which has the rows of `table`, with the estimates and notes."""
    specs = read_step_specs(table, chip)
    step_ms, memory_gib, notes = [], [], []
    for row_index, spec in enumerate(specs):
        location = table.describe_location(row_index)
        with prefix_errors(location):
            estimate = estimate_spec(spec)
        step_ms.append(round(estimate.step_ms, 3))
        memory_gib.append(round(estimate.memory.used_bytes / GIB, 2))
        if gap := describe_coverage_gap(spec.deployment.model):
            notes.append(f"Warning: no step time, and memory_gib is a lower bound, as {gap}.")
        if error := estimate.memory.capacity_error:
            notes.append(f"Warning: {location} does not fit: {error}.")
    frame = frame.assign(predicted_step_ms=step_ms, memory_gib=memory_gib)
    if chip and specs and "chip" in table:
        frame[table.titles["chip"]] = specs[0].deployment.chip.name
    frame.attrs["notes"] = tuple(dict.fromkeys(notes))
    return frame
