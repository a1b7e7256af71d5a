"""Fit a chip's constants to a user's measured kernels."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import tomli_w

from moe_common.arrays import FloatArray
from moe_common.errors import InputError
from moe_common.formatting import format_count
from moe_runner.chips.chip import Chip
from moe_runner.chips.constants import TIMING_BOUNDS
from moe_runner.timing import fitting
from moe_runner.timing.operations import Operation, estimate_operation_times
from moe_runner.timing.profiler import is_profiler_file, read_profiler_file
from moe_runner.timing.shapes import (
    OPERATION_COLUMNS,
    TableSource,
    open_operation_table,
    read_durations,
    read_operations,
)
from moe_workloads.file_io.columns import Table

CALIBRATED_SUFFIX = "-calibrated"
MAX_PLAUSIBLE_ERROR_PERCENT = 30
"""A larger median error suggests the wrong chip or the wrong unit."""

_ERROR_COLUMNS = (
    "op",
    "quant",
    "kind",
    "rows",
    "before_median_percent",
    "before_p90_percent",
    "after_median_percent",
    "after_p90_percent",
)


@dataclass(frozen=True)
class Calibration:
    chip: Chip
    """Fitted to all the rows."""
    errors: pd.DataFrame
    """Median and p90 error in percent: of the initial chip (before), and cross-validated (after)."""
    notes: tuple[str, ...]
    measurement_count: int


def calibrate_kernels(
    measured: TableSource, initial_chip: Chip, group_list: str | None, encoding: str | None
) -> Calibration:
    operations, measured_us, notes = _read_measurements(measured, initial_chip, group_list, encoding)
    before_us = estimate_operation_times(initial_chip, operations)
    fold_indices = fitting.assign_shape_folds(operations)
    if fold_indices.any():
        after_us = fitting.predict_held_out_times(initial_chip, operations, measured_us, fold_indices)
        validation = fitting.summarize_errors_by_kind(operations, after_us, measured_us)
    else:
        after_us = np.full_like(before_us, np.nan)
        validation = ()
        notes.append("all rows have one (n, k), so the fit cannot be cross-validated; measure more shapes")
    name = get_calibrated_name(initial_chip)
    fitted_chip = fitting.fit_chip(initial_chip, operations, measured_us)
    fitted_chip = replace(fitted_chip, name=name, fitted_on=name, validation=validation, step_corrections=())
    if initial_chip.step_corrections:
        notes.append(
            "the corrections of whole steps applied to the old constants; calibrate to the steps again"
        )

    errors = _build_error_table(operations, before_us, after_us, measured_us)
    overall_errors = errors.iloc[-1]
    if overall_errors["after_median_percent"] > overall_errors["before_median_percent"]:
        notes.append(
            f"the cross-validated error exceeds that of {initial_chip.name} unchanged. That is expected if "
            f"{initial_chip.name} was fitted to these rows; otherwise keep it, or measure more shapes"
        )
    if overall_errors["after_median_percent"] > MAX_PLAUSIBLE_ERROR_PERCENT:
        notes.append(
            f"the cross-validated median error exceeds {MAX_PLAUSIBLE_ERROR_PERCENT}%; "
            "check --chip, and that the durations are in microseconds"
        )
    return Calibration(fitted_chip, errors, tuple(notes), measurement_count=len(operations))


def get_calibrated_name(chip: Chip) -> str:
    return chip.name.removesuffix(CALIBRATED_SUFFIX) + CALIBRATED_SUFFIX


def _read_measurements(
    source: TableSource, chip: Chip, group_list: str | None, encoding: str | None
) -> tuple[list[Operation], FloatArray, list[str]]:
    """(Operations, their microseconds, notes on skipped rows)."""
    if not isinstance(source, pd.DataFrame) and is_profiler_file(Path(source), encoding):
        operations, durations_us, notes = read_profiler_file(Path(source), group_list, encoding)
        if not operations:
            reason = (
                "; ".join(notes) or "it needs MatMul, BatchMatMul, QuantBatchMatmul or GroupedMatmul rows"
            )
            raise InputError(f"{source} has no usable matmul: {reason}")
        return operations, durations_us, notes
    if group_list is not None:
        raise InputError("--group-list applies only to a profiler file; this table has a group_list column")
    table = open_operation_table(source, (*OPERATION_COLUMNS, "duration_us"), encoding)
    table, notes = select_chip_rows(table, chip)
    return read_operations(table, [chip] * len(table)), read_durations(table), notes


def select_chip_rows(table: Table, chip: Chip) -> tuple[Table, list[str]]:
    """(The rows whose `chip` cell, if any, names `chip` as a preset or a file, a note on the others)."""
    if not len(table):
        raise InputError("the table has no rows")
    if "chip" not in table:
        return table, []
    names = table.read_strings("chip")
    stems = [Path(name).name.lower().removesuffix(".toml").removesuffix(CALIBRATED_SUFFIX) for name in names]
    is_selected = np.array(stems) == chip.name.removesuffix(CALIBRATED_SUFFIX).lower()
    if not is_selected.any():
        raise InputError(
            f"{table.path} has rows of {', '.join(sorted(set(names))[:8])} and none of {chip.name}; "
            "change --chip, or delete the chip column to use every row"
        )
    notes = (
        [] if is_selected.all() else [f"skipped {(~is_selected).sum()} rows of other chips than {chip.name}"]
    )
    return table.select_rows(is_selected), notes


def _build_error_table(
    operations: list[Operation], before_us: FloatArray, after_us: FloatArray, measured_us: FloatArray
) -> pd.DataFrame:
    """A row for each kind of operation, then one for all."""

    def compute_errors(indices: list[int]) -> tuple[float, ...]:
        before = fitting.compute_error_percentiles(before_us[indices], measured_us[indices])
        after = fitting.compute_error_percentiles(after_us[indices], measured_us[indices])
        return before + after

    rows = [
        (op, quant, "grouped" if is_grouped else "dense", len(indices), *compute_errors(indices))
        for (op, quant, is_grouped), indices in fitting.group_by_kind(operations).items()
    ]
    rows.append(("all", "", "", len(operations), *compute_errors(list(range(len(operations))))))
    return pd.DataFrame(rows, columns=list(_ERROR_COLUMNS))


def format_chip_file(calibration: Calibration) -> str:
    chip = calibration.chip
    measurements = format_count(calibration.measurement_count, "measurement")
    header = f"# Written by `moe-runner calibrate` from {measurements}. Use it with --chip FILE.\n"
    names_at_bound = [
        name
        for name, value in chip.timing._asdict().items()
        if np.isclose(value, TIMING_BOUNDS[name], rtol=0.01).any()
    ]
    if names_at_bound:
        header += (
            f"# At a bound, so a published specification below may be wrong: {', '.join(names_at_bound)}\n"
        )
    return header + tomli_w.dumps(chip.to_dict())
