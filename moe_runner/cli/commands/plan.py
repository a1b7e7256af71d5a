"""`moe-runner plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moe_runner.cli import chip_options, serving_options, trace_options
from moe_runner.console import escape_control_characters, print_json, print_note

if TYPE_CHECKING:
    from moe_runner.reports.plan import ClusterPlan


@trace_options.add_format_options
@serving_options.add_serving_options
def run_command(
    model: trace_options.ModelName,
    tpot_ms: Annotated[float, typer.Option(metavar="MS", help="The target: time per output token.")],
    traces: trace_options.OptionalTraces = None,
    chip: chip_options.Chip = "950pr",
    quant: chip_options.Quant = None,
    max_devices: Annotated[int, typer.Option(metavar="N", help="The largest cluster to consider.")] = 384,
    ep: Annotated[int | None, typer.Option(metavar="N", help="Devices. By default searched.")] = None,
    placement: Annotated[
        str, typer.Option(metavar="eplb|contiguous", help="How experts are placed.")
    ] = "eplb",
    redundant: Annotated[
        str | None,
        typer.Option(
            metavar="N|Nx", help="Extra slots of a layer; 1x is one on each device. By default searched."
        ),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write charts to this self-contained page.")] = None,
    force: trace_options.Force = False,
    json_output: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **options: Any,
) -> None:
    """Find how many devices, and what batch, give the most tokens per device within a time per token."""
    from moe_runner.api.plan import plan

    result = plan(
        traces or None,
        model=model,
        tpot_ms=tpot_ms,
        chip=chip,
        quant=quant,
        max_devices=max_devices,
        ep=ep,
        placement=placement,
        redundant=redundant,
        html=html,
        force=force,
        **options,
    )
    if json_output:
        print_json(result.to_dict())
    else:
        _print_plan(result)
    for note in result.notes:
        print_note(note)
    if result.best is None:
        raise typer.Exit(1)


def _print_plan(plan: "ClusterPlan") -> None:
    from moe_runner.reports.plan import format_frontier_lines, format_plan_title, list_plan_findings
    from moe_runner.reports.terminal import wrap_text

    for paragraph in (format_plan_title(plan), *list_plan_findings(plan)):
        print(wrap_text(paragraph))
    if plan.candidates.empty:
        return
    print("\nThe frontier, modelled:", *format_frontier_lines(plan), "", sep="\n")
    print(wrap_text(f"Error to expect: {plan.model_error}."))
    if plan.launch_flags:
        print(escape_control_characters(f"Launch {plan.settings['server']} with: {plan.launch_flags}"))
