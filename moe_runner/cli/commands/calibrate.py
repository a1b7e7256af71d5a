from pathlib import Path
from typing import Annotated

import typer

from moe_runner.cli import trace_options
from moe_runner.console import print_note


def run_command(
    measured: Annotated[
        Path,
        typer.Argument(
            help="The table of `estimate` with duration_us, that of `estimate-step` with measured_step_ms, "
            "or a profiler's kernel_details.csv or op_summary."
        ),
    ],
    chip: Annotated[str, typer.Option(help="The preset or TOML file that was measured.")],
    out: Annotated[Path, typer.Option(help="The chip file (TOML) to write.")],
    group_list: Annotated[
        str | None, typer.Option(help="Group sizes of a profile's grouped matmuls, such as 8,0,5,3.")
    ] = None,
    encoding: trace_options.Encoding = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file at --out.")] = False,
) -> None:
    """Fit a chip file to measured kernels or steps, and print the error before and after."""
    from moe_runner.api.calibrate import calibrate
    from moe_runner.reports.tabular import write_table

    result = calibrate(measured, chip, out, group_list=group_list, encoding=encoding, force=force)
    for note in result.notes:
        print_note(note)
    print("Error in percent. Before: the initial chip. After: cross-validated on held-out shapes or steps.")
    write_table(result.errors.rename(columns=lambda name: name.removesuffix("_percent")))
    print_note(f"wrote {out}; use it with --chip {out}")
