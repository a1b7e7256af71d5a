"""`moe-runner sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moe_common.errors import InputError
from moe_common.files import check_output_path
from moe_runner.cli import chip_options, serving_options, trace_options
from moe_runner.console import escape_control_characters, print_json, print_note

if TYPE_CHECKING:
    import pandas as pd


def _make_axis_option(help_text: str) -> Any:
    return typer.Option(
        help=help_text, metavar="A,B,...", rich_help_panel="Axes: every combination is a point"
    )


def _make_ray_option(*names: str, help_text: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Ray")


@trace_options.add_format_options
@serving_options.add_serving_options
def run_command(
    traces: trace_options.Traces,
    model: trace_options.ModelName,
    ep: Annotated[
        str | None,
        _make_axis_option("Device counts. By default the powers of two that divide the expert count."),
    ] = None,
    chip: Annotated[str, _make_axis_option("Chip presets or TOML files.")] = "950pr",
    quant: Annotated[
        str | None, _make_axis_option("Quantization modes. By default one for each chip.")
    ] = None,
    batch: Annotated[
        str | None, _make_axis_option("Tokens per step over all devices. By default as recorded.")
    ] = None,
    placement: Annotated[
        str, _make_axis_option("contiguous, round-robin, eplb, eplb-hierarchical, search, or files.")
    ] = "contiguous",
    redundant: Annotated[str, _make_axis_option("Extra slots of a layer; 1x is one on each device.")] = "0",
    rebalance_every: Annotated[str, _make_axis_option("Steps between rebalances by EPLB; 0 is never.")] = "0",
    scaling: Annotated[
        str, _make_axis_option("strong, or weak: --batch applies to the smallest --ep, and grows with it.")
    ] = "strong",
    objective: Annotated[str, typer.Option(metavar="time|tokens", help="What search minimizes.")] = "time",
    replica_rule: Annotated[
        str | None,
        typer.Option(metavar="even|rank", help="How senders select a replica; rank for vllm-ascend's file."),
    ] = None,
    holdout: Annotated[
        float, typer.Option(help="With fitted placements, estimate this last fraction of the steps.")
    ] = 0.5,
    table_format: Annotated[
        str | None, typer.Option("--format", help="All columns as csv, json, markdown or parquet.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write all columns to this file.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write charts to this self-contained page.")] = None,
    force: trace_options.Force = False,
    json_output: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    seed: trace_options.Seed = 0,
    ray: Annotated[
        bool | None,
        _make_ray_option("--ray/--no-ray", help_text="Estimate in Ray tasks. By default for a large sweep."),
    ] = None,
    address: Annotated[str | None, _make_ray_option(help_text="HOST:PORT of a Ray cluster to join.")] = None,
    execute: Annotated[
        bool, _make_ray_option("--execute", help_text="Also execute items, and measure the runner.")
    ] = False,
    actors: Annotated[
        str | None, _make_ray_option(help_text="Actor counts to execute on, such as 1,2,4.")
    ] = None,
    nodes: Annotated[
        str | None,
        _make_ray_option(help_text="Node counts to execute on, such as 1,2. By default all nodes."),
    ] = None,
    items: Annotated[int, _make_ray_option(help_text="Items of each point to execute.")] = 256,
    capacity: chip_options.Capacity = None,
    steps: trace_options.Steps = None,
    **options: Any,
) -> None:
    """Estimate a trace over device counts, chips, modes, batches and placements; find where scaling stops."""
    from moe_runner.api.sweep import sweep
    from moe_runner.reports.tabular import resolve_table_format, write_table
    from moe_runner.scaling.axes import split_names_or_paths
    from moe_workloads.models import get_model_path

    is_terminal_format = resolve_table_format(table_format, out) == "terminal"
    table_uses_stdout = not is_terminal_format and out is None
    if json_output and table_uses_stdout:
        raise InputError(
            f"--json and --format {table_format} both write to stdout; remove one, or give --out"
        )
    if out and html and out.resolve() == html.resolve():
        raise InputError(f"--out and --html both name {out}; give two files")
    if items < 1:
        raise InputError(f"--items {items} is out of range; give 1 or more")
    axis_files = [*split_names_or_paths("--chip", chip), *split_names_or_paths("--placement", placement)]
    for path in filter(None, (out, html)):
        check_output_path(path, force, [*traces, get_model_path(model), *axis_files])
    table = sweep(
        traces,
        model=model,
        ep=ep,
        chip=chip,
        quant=quant,
        batch=batch,
        placement=placement,
        redundant=redundant,
        rebalance_every=rebalance_every,
        scaling=scaling,
        objective=objective,
        replica_rule=replica_rule,
        holdout=holdout,
        capacity=capacity,
        ray=ray,
        address=address,
        execute=items if execute else 0,
        actors=actors,
        nodes=nodes,
        seed=seed,
        steps=steps,
        **options,
    )
    for note in table.attrs["notes"]:
        print_note(note)
    if out or table_uses_stdout:
        write_table(table, table_format, out, force)
    if html:
        from moe_runner.reports.page import render_sweep_page, write_page

        write_page(render_sweep_page(table), html, force)
    _print_summary(table, json_output, table_uses_stdout)
    if not table["feasible"].any():
        raise InputError(f"no point can run; the first: {table['reason'].iloc[0]}")


def _print_summary(table: "pd.DataFrame", json_output: bool, table_uses_stdout: bool) -> None:
    from moe_runner.reports.tabular import write_table
    from moe_runner.scaling.summary import (
        build_overview_tables,
        describe_infeasible_points,
        list_sweep_findings,
    )

    findings = list_sweep_findings(table)
    if json_output:
        points = table.astype(object).where(table.notna(), None).to_dict("records")
        print_json({"points": points, "findings": findings, "notes": table.attrs["notes"]})
        return
    lines = [*describe_infeasible_points(table), *findings]
    if table_uses_stdout:
        for line in lines:
            print_note(line)
        return
    for overview in build_overview_tables(table):
        write_table(overview)
        print()
    for line in lines:
        print(escape_control_characters(line))
