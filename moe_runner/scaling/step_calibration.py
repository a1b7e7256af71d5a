"""Corrects a chip's whole steps by a user's measured ones: one factor for each server and phase."""

from dataclasses import replace

import numpy as np
import pandas as pd

from moe_common.errors import InputError, prefix_errors
from moe_runner.chips.chip import Chip, StepCorrection
from moe_runner.deployment.backbone import describe_coverage_gap
from moe_runner.scaling.step_table import STEP_COLUMNS, estimate_spec, read_step_specs
from moe_runner.timing.calibration import Calibration, get_calibrated_name, select_chip_rows
from moe_runner.timing.fitting import compute_error_percentiles
from moe_runner.timing.shapes import TableSource, open_operation_table, read_durations
from moe_runner.timing.step import get_correction_factors

MEASURED_COLUMN = "measured_step_ms"
MAX_FACTOR = 10
"""A larger ratio either way means that the row does not describe what was measured."""
MAX_PLAUSIBLE_FACTOR = 2


def calibrate_steps(source: TableSource, chip: Chip, encoding: str | None) -> Calibration:
    table, notes = select_chip_rows(
        open_operation_table(source, (*STEP_COLUMNS, MEASURED_COLUMN), encoding), chip
    )
    measured_ms = read_durations(table, MEASURED_COLUMN, unit="milliseconds")
    rows = []
    for row_index, spec in enumerate(read_step_specs(table, chip)):
        with prefix_errors(table.describe_location(row_index)):
            if gap := describe_coverage_gap(spec.deployment.model):
                raise InputError(f"{gap}; describe it in a TOML file, or delete the row")
            before_ms = estimate_spec(spec).step_ms
            uncorrected_ms = before_ms / get_correction_factors(spec.deployment, spec.batches)[0]
            ratio = measured_ms[row_index] / uncorrected_ms
            if not 1 / MAX_FACTOR <= ratio <= MAX_FACTOR:
                raise InputError(
                    f"{MEASURED_COLUMN} {measured_ms[row_index]:g} is {ratio:.3g} times the modelled "
                    f"{uncorrected_ms:.4g}; check its unit, and that requests covers all devices"
                )
        rows.append(
            (spec.deployment.serving.server.name, spec.phase, before_ms / measured_ms[row_index], ratio)
        )

    corrections = {(entry.server, entry.phase): entry for entry in chip.step_corrections}
    error_rows = []
    for _, group in pd.DataFrame(rows, columns=["server", "phase", "before", "ratio"]).groupby(
        ["server", "phase"]
    ):
        server, phase, ratios = group["server"].iloc[0], group["phase"].iloc[0], group["ratio"].to_numpy()
        factor = round(float(np.median(ratios)), 4)
        corrections[server, phase] = StepCorrection(server, phase, factor, rows=len(ratios))
        after = (np.nan, np.nan)
        if len(ratios) > 1:
            held_out_factors = [np.median(np.delete(ratios, index)) for index in range(len(ratios))]
            after = compute_error_percentiles(np.array(held_out_factors), ratios)
        else:
            notes.append(f"{server} {phase} has one row, so its factor cannot be cross-validated")
        if not 1 / MAX_PLAUSIBLE_FACTOR <= factor <= MAX_PLAUSIBLE_FACTOR:
            notes.append(f"Warning: the factor of {server} {phase} is {factor:.2f}; check the rows' settings")
        before = compute_error_percentiles(group["before"].to_numpy(), np.ones(len(group)))
        error_rows.append((server, phase, len(ratios), factor, *before, *after))
    error_columns = [
        f"{stage}_{statistic}_percent" for stage in ("before", "after") for statistic in ("median", "p90")
    ]
    name = get_calibrated_name(chip)
    fitted_on = name if chip.fitted_on == chip.name else chip.fitted_on
    return Calibration(
        chip=replace(chip, name=name, fitted_on=fitted_on, step_corrections=tuple(corrections.values())),
        errors=pd.DataFrame(error_rows, columns=["server", "phase", "rows", "factor", *error_columns]),
        notes=tuple(notes),
        measurement_count=len(rows),
    )
