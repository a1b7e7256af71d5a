"""`moe-runner place`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moe_runner.cli import chip_options, serving_options, trace_options
from moe_runner.console import escape_control_characters, print_json, print_note

if TYPE_CHECKING:
    from moe_runner.api.place import Plan


@trace_options.add_format_options
@serving_options.add_serving_options
def run_command(
    traces: trace_options.Traces,
    model: trace_options.ModelName,
    ep: Annotated[
        int | None,
        typer.Option(
            help="Device count. By default that of --current, or the expert count's largest divisor up to 8."
        ),
    ] = None,
    redundant: Annotated[int, typer.Option(help="Extra slots of a layer, over all devices.")] = 0,
    at_most: Annotated[
        bool, typer.Option("--at-most", help="Place no replicas if --redundant is slower or does not fit.")
    ] = False,
    policy: Annotated[
        str, typer.Option(help="search, eplb, eplb-hierarchical, contiguous or round-robin.")
    ] = "search",
    objective: Annotated[
        str | None,
        typer.Option(
            metavar="time|tokens", help="What search minimizes for the slowest device. By default time."
        ),
    ] = None,
    server_format: Annotated[
        str, typer.Option("--format", metavar="sglang|vllm-ascend", help="The server that --out is for.")
    ] = "sglang",
    out: Annotated[Path | None, typer.Option(help="Write the placement to this JSON file.")] = None,
    force: trace_options.Force = False,
    test: Annotated[
        list[Path] | None,
        typer.Option(metavar="TRACE", help="Evaluate on this trace. Repeat for several files."),
    ] = None,
    holdout: Annotated[
        float, typer.Option(help="Without --test, evaluate on this last fraction of the steps.")
    ] = 0.5,
    current: Annotated[
        str | None, typer.Option(metavar="FILE", help="Check the placement in use, and compare with it.")
    ] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Also fit a placement to each phase, or to --test.")
    ] = False,
    replica_rule: Annotated[
        str | None,
        typer.Option(
            metavar="even|rank", help="How senders select a replica. By default rank for vllm-ascend."
        ),
    ] = None,
    groups: Annotated[
        int | None, typer.Option(help="Expert groups of hierarchical EPLB. By default the model's.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(help="Nodes of hierarchical EPLB. By default the chip's.")
    ] = None,
    json_output: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    seed: trace_options.Seed = 0,
    chip: chip_options.Chip = "950pr",
    quant: chip_options.Quant = None,
    capacity: chip_options.Capacity = None,
    batch: trace_options.Batch = None,
    steps: trace_options.Steps = None,
    **options: Any,
) -> None:
    """Place experts on devices, compare with EPLB on held-out steps, and write a file for your server."""
    from moe_runner.api.place import place

    plan = place(
        traces,
        model=model,
        ep=ep,
        redundant=redundant,
        at_most=at_most,
        policy=policy,
        objective=objective,
        format=server_format,
        out=out,
        force=force,
        test=test or None,
        holdout=holdout,
        current=current,
        separate=separate,
        replica_rule=replica_rule,
        groups=groups,
        nodes=nodes,
        chip=chip,
        quant=quant,
        capacity=capacity,
        seed=seed,
        batch=batch,
        steps=steps,
        **options,
    )
    for note in plan.notes:
        print_note(note)
    if json_output:
        print_json(plan.to_dict())
        return
    _print_plan(plan)
    if out is not None:
        print(escape_control_characters(f"Wrote {out} for {server_format}."))


def _print_plan(plan: "Plan") -> None:
    from moe_runner.reports.tabular import write_table

    cluster = "{model} on {ep} x {chip}, {quant}".format_map(plan.settings)
    print(escape_control_characters(f"{cluster}. Times are modelled, on {plan.judged_on}."), end="\n\n")
    table = plan.comparison.drop(columns="steps").dropna(axis=1, how="all")
    if "full_step_ms" in table:
        table = table.drop(columns="saving").rename(
            columns={"full_step_saving": "saving", "step_ms": "moe_ms"}
        )
        leading_columns = [
            name
            for name in ("phase", "placement", "full_step_ms", "tpot_ms", "saving", "moe_ms")
            if name in table
        ]
        table = table[[*leading_columns, "redundant", "fitted_imbalance", "imbalance"]]
    elif plan.comparison["step_ms"].notna().all():
        table = table.drop(columns="layer_ms")
    if "saving" in table:
        table["saving"] = table["saving"].map("{:z.1%}".format)
    if not table["phase"].any():
        table = table.drop(columns="phase")
    write_table(table.rename(columns={"step_ms": "modelled_step_ms", "layer_ms": "modelled_layer_ms"}))
    print()
    for finding in plan.findings:
        print(escape_control_characters(finding))
