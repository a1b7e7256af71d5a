from pathlib import Path
from typing import Annotated, Any

import typer

from moe_runner.cli import chip_options, serving_options, trace_options
from moe_runner.console import create_stdout_console, print_json, print_note

_PLACEMENT_PANEL = "Devices and placement"
_EXECUTION_PANEL = "Execution"


@trace_options.add_format_options
@serving_options.add_serving_options
def run_command(
    typer_context: typer.Context,
    traces: trace_options.OptionalTraces = None,
    model: trace_options.OptionalModelName = None,
    chip: chip_options.Chip = "950pr",
    quant: chip_options.Quant = None,
    capacity: chip_options.Capacity = None,
    tile: chip_options.Tile = None,
    scheduler: chip_options.Scheduler = "vendor",
    kv_layout: chip_options.KvLayout = "BNSD",
    ep: Annotated[
        int | None,
        typer.Option(
            help="Devices. By default the largest divisor of the expert count up to 8.",
            rich_help_panel=_PLACEMENT_PANEL,
        ),
    ] = None,
    placement: Annotated[
        str,
        typer.Option(
            help="contiguous, round-robin, or a file of SGLang, vllm-ascend or omni-infer.",
            rich_help_panel=_PLACEMENT_PANEL,
        ),
    ] = "contiguous",
    replica_rule: Annotated[
        str | None,
        typer.Option(
            help="How rows reach an expert's replicas: even, or rank (the default for a vllm-ascend file).",
            rich_help_panel=_PLACEMENT_PANEL,
        ),
    ] = None,
    rebalance_every: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Place the experts again every N steps.", rich_help_panel=_PLACEMENT_PANEL
        ),
    ] = None,
    execute: Annotated[
        str,
        typer.Option(
            metavar="N|all",
            help="Items to execute; all are estimated. 0 starts no Ray.",
            rich_help_panel=_EXECUTION_PANEL,
        ),
    ] = "8",
    backend: Annotated[
        str, typer.Option(help="auto, emulate or npu.", rich_help_panel=_EXECUTION_PANEL)
    ] = "auto",
    actors: Annotated[
        int | None,
        typer.Option(
            help="Ray actors. By default one for each cube core, on every node.",
            rich_help_panel=_EXECUTION_PANEL,
        ),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            help="Join this Ray cluster instead of starting a private Ray.", rich_help_panel=_EXECUTION_PANEL
        ),
    ] = None,
    verify: Annotated[
        str,
        typer.Option(
            metavar="auto|checksum|full",
            help="Check matmuls in float64 (full), or by checksums and a sample. auto: full if small.",
            rich_help_panel=_EXECUTION_PANEL,
        ),
    ] = "auto",
    batch: trace_options.Batch = None,
    steps: trace_options.Steps = None,
    seed: trace_options.Seed = 0,
    out: Annotated[
        Path | None, typer.Option(help="The run directory. By default a new one under ./runs.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the run in --out once this one is complete.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the interrupted run in --out.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as one JSON object.")] = False,
    **options: Any,
) -> None:
    """Estimate a trace's time and execute a sample on Ray actors. With no trace, the bundled example."""
    from moe_runner.execution.prestart import prestart_workers

    if execute != "0":  # before the slow imports
        typer_context.with_resource(prestart_workers(address))

    from moe_runner.driver import MismatchError, replay
    from moe_runner.reports.terminal import render_summary
    from moe_runner.runs.directory import describe_resume, generate_run_path, is_unfinished

    if out is None and not resume:
        out = generate_run_path()
    mismatch_error = None
    try:
        run = replay(
            traces or None,
            model,
            chip=chip,
            quant=quant,
            ep=ep,
            placement=placement,
            replica_rule=replica_rule,
            rebalance_every=rebalance_every,
            capacity=capacity,
            tile=tile,
            scheduler=scheduler,
            kv_layout=kv_layout,
            execute=execute,
            backend=backend,
            actors=actors,
            address=address,
            verify=verify,
            seed=seed,
            out=out,
            force=force,
            resume=resume,
            batch=batch,
            steps=steps,
            **options,
        )
    except MismatchError as error:
        run, mismatch_error = error.run, error
    except (KeyboardInterrupt, RuntimeError, OSError) as error:
        if out is not None and is_unfinished(out) and not isinstance(error, FileExistsError):
            print_note(describe_resume(out, force))
        raise
    for note in run.notes:
        print_note(note)
    if as_json:
        print_json(run.summary | {"notes": run.notes, "out": str(out)})
    else:
        create_stdout_console().print(render_summary(run), soft_wrap=True)
    print_note(f"Saved in {out}. For charts: moe-runner report {out} --html report.html")
    if mismatch_error:
        raise mismatch_error
