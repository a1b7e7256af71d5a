from pathlib import Path
from typing import Annotated

import typer

from moe_runner.cli import trace_options
from moe_runner.console import print_note


def run_command(
    shapes: Annotated[
        Path,
        typer.Argument(help="Table of chip, op, dtype, group_list, n, k; optionally out_dtype, weight_sets."),
    ],
    chip: Annotated[str | None, typer.Option(help="Use this preset or TOML file for every row.")] = None,
    encoding: trace_options.Encoding = None,
) -> None:
    """Print a table of matmul shapes as CSV, with the modelled time added as predicted_us."""
    from moe_runner.reports.tabular import write_table
    from moe_runner.timing.estimation import add_estimates, open_shape_table

    table = open_shape_table(shapes, chip, encoding)
    frame = add_estimates(table.to_frame(), table, chip)  # cells are printed as they were typed
    for note in frame.attrs["notes"]:
        print_note(note)
    write_table(frame, "csv")
