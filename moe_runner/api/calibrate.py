"""`calibrate`: fit a chip file to a user's measured kernels or steps."""

from pathlib import Path

import pandas as pd

from moe_common.errors import InputError
from moe_common.files import check_output_path, write_output
from moe_runner.chips.chip import Chip, load_chip
from moe_runner.scaling.step_calibration import MEASURED_COLUMN, calibrate_steps
from moe_runner.timing.calibration import Calibration, calibrate_kernels, format_chip_file
from moe_runner.timing.shapes import TableSource
from moe_workloads.file_io.columns import normalize_column_name
from moe_workloads.file_io.tables import find_header


def calibrate(
    measured: TableSource,
    chip: str | Path | Chip,
    out: str | Path | None = None,
    *,
    group_list: str | None = None,
    encoding: str | None = None,
    force: bool = False,
) -> Calibration:
    """Fit the constants of `chip` to `measured`, and write the result to the TOML file `out`.

    `measured` is `estimate`'s table with `duration_us`; `estimate_step`'s with `measured_step_ms`; or an
    Ascend profiler file, whose grouped rows need `group_list`. Constants that affect no row are kept.
    """
    initial_chip = load_chip(chip)
    if out is not None:
        check_output_path(out, force, [measured, chip])
    if _is_step_table(measured, encoding):
        if group_list is not None:
            raise InputError("--group-list applies only to a profiler file; this is a table of steps")
        result = calibrate_steps(measured, initial_chip, encoding)
    else:
        result = calibrate_kernels(measured, initial_chip, group_list, encoding)
    if out is not None:
        with write_output(out, force) as temporary_path:
            temporary_path.write_text(format_chip_file(result), encoding="utf-8")
    return result


def _is_step_table(source: TableSource, encoding: str | None) -> bool:
    def has_step_columns(columns: list[str]) -> bool:
        return MEASURED_COLUMN in columns or {"ep", "requests"} <= set(columns)

    if isinstance(source, pd.DataFrame):
        return has_step_columns([normalize_column_name(str(title)) for title in source.columns])
    return find_header(Path(source), has_step_columns, encoding=encoding) is not None
