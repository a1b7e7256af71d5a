"""`moe-runner synth`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from moe_runner import console
from moe_runner.cli import trace_options


@trace_options.add_format_options
def run_command(
    model: trace_options.ModelName,
    out: trace_options.TraceOutputPath,
    batch: Annotated[int, typer.Option(help="Tokens per step.")] = 256,
    steps: Annotated[int, typer.Option(help="Number of steps.")] = 32,
    pattern: Annotated[str | None, typer.Option(metavar="uniform|zipf|drift", help="Default: zipf.")] = None,
    skew: Annotated[float | None, typer.Option(help="Zipf exponent. Default: 0.5.")] = None,
    period: Annotated[int | None, typer.Option(help="Steps between the expert rankings of drift.")] = None,
    like: Annotated[
        list[Path] | None, typer.Option(metavar="TRACE", help="Resample a real trace of any model.")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(help="Requests per step. Default: one per token (decode).")
    ] = None,
    seed: trace_options.Seed = 0,
    force: trace_options.Force = False,
    **format_options: Any,
) -> None:
    """Generate a trace: uniform, Zipf, drifting, or resampled from a real trace."""
    from moe_workloads.generation.synthesis import synth

    trace = synth(
        model,
        batch=batch,
        steps=steps,
        pattern=pattern,
        skew=skew,
        period=period,
        like=like or None,
        requests=requests,
        seed=seed,
        out=out,
        force=force,
        **format_options,
    )
    for note in (*trace.notes, f"Wrote {out}: {trace.size_description}."):
        console.print_note(note)
