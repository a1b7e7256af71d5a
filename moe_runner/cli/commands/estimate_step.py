from pathlib import Path
from typing import Annotated

import typer

from moe_runner.cli import trace_options
from moe_runner.console import print_note


def run_command(
    steps: Annotated[
        Path,
        typer.Argument(
            help="Table of model, chip, ep, requests; optionally server, phase, context and more."
        ),
    ],
    chip: Annotated[str | None, typer.Option(help="Use this preset or TOML file for every row.")] = None,
    encoding: trace_options.Encoding = None,
) -> None:
    """Print a table of deployments as CSV, with predicted_step_ms and memory_gib added."""
    from moe_runner.api.estimate_step import add_step_estimates, open_step_table
    from moe_runner.reports.tabular import write_table

    table = open_step_table(steps, chip, encoding)
    frame = add_step_estimates(table.to_frame(), table, chip)  # cells are printed as they were typed
    for note in frame.attrs["notes"]:
        print_note(note)
    write_table(frame, "csv")
