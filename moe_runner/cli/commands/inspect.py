"""`moe-runner inspect`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich import box
from rich.table import Table

from moe_runner import console
from moe_runner.cli import trace_options

MAX_PRINTED_LAYERS = 8
MAX_PRINTED_HOT_EXPERTS = 5


class _Column(NamedTuple):
    key: str
    heading: str
    format_spec: str = ""


@trace_options.add_format_options
def run_command(
    traces: trace_options.Traces,
    model: trace_options.OptionalModelName = None,
    ep: Annotated[
        int | None, typer.Option(help="Device count, for device imbalance under contiguous placement.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Convert to the native table: .csv, .csv.gz or .parquet.")
    ] = None,
    all_layers: Annotated[
        bool, typer.Option("--all-layers", help="List every layer, not only the worst.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    force: trace_options.Force = False,
    seed: trace_options.Seed = 0,
    batch: trace_options.Batch = None,
    steps: trace_options.Steps = None,
    **format_options: Any,
) -> None:
    """Show the size and imbalance of a trace, or convert it."""
    from moe_runner.api.inspect import inspect

    inspection = inspect(
        traces,
        model=model,
        ep=ep,
        seed=seed,
        out=out,
        force=force,
        batch=batch,
        steps=steps,
        **format_options,
    )
    for note in inspection.notes:
        console.print_note(note)
    if out is not None:
        detail = " as totals, without a step column" if inspection.trace.summed else ""
        console.print_note(f"Wrote {out}{detail}.")
    if as_json:
        console.print_json(inspection.summary)
    else:
        _print_summary(inspection.summary, all_layers)


def _print_summary(summary: Mapping[str, Any], all_layers: bool) -> None:
    step_noun = "sums" if summary["summed"] else "steps"
    _print_overview(summary, step_noun)
    _print_phases(summary, step_noun)
    _print_layers(summary["per_layer"], all_layers)
    _print_hot_experts(summary["hot_experts"], step_noun)
    if summary["drift"]:
        _print_drift(summary["drift"])


def _print_overview(summary: Mapping[str, Any], step_noun: str) -> None:
    layer_text = str(summary["layers"])
    if summary["model_layers"]:
        layer_text += f" of {summary['model_layers']}"
    console.create_stdout_console().print(
        f"Format   {summary['format']}\n"
        f"Origin   {summary['provenance']}\n"
        f"Size     {step_noun}: {summary['steps']:,}, MoE layers: {layer_text}, "
        f"experts: {summary['experts']}, assignments: {summary['assignments']:,}\n"
        f"Experts  largest count {summary['largest_count']:,}; {summary['dead_experts']:,} of "
        f"{summary['layers'] * summary['experts']:,} receive no tokens",
        soft_wrap=True,
    )


def _print_phases(summary: Mapping[str, Any], step_noun: str) -> None:
    rows = list(summary["phases"])
    if len(rows) > 1:
        rows.append({**summary, "phase": "all", "tokens_per_step": None})
    columns = [
        _Column("phase", "phase"),
        _Column("steps", step_noun, ","),
        _Column("tokens_per_step", "tokens\neach", ",.0f"),
        _Column("expert_imbalance", f"experts\nin {step_noun}", ".3f"),
        _Column("totals_expert_imbalance", "in\ntotals", ".3f"),
        _Column("uniform_expert_imbalance", "if\nuniform", ".3f"),
        _Column("device_imbalance", f"devices\nin {step_noun}", ".3f"),
        _Column("totals_device_imbalance", "in\ntotals", ".3f"),
        _Column("uniform_device_imbalance", "if\nuniform", ".3f"),
    ]
    title = f"Imbalance (max/mean) over experts, and over {summary['ep']} devices placed contiguously"
    _print_table(title, columns, rows)


def _print_layers(layer_rows: list[dict[str, Any]], all_layers: bool) -> None:
    rows = [{**row, "dead_expert_count": len(row["dead_experts"])} for row in layer_rows]
    title = "Expert imbalance of each layer"
    if not all_layers and len(rows) > MAX_PRINTED_LAYERS:
        rows = sorted(rows, key=lambda row: row["expert_imbalance"], reverse=True)[:MAX_PRINTED_LAYERS]
        title = "Expert imbalance of the worst layers (--all-layers lists all)"
    columns = [
        _Column("layer", "layer"),
        _Column("expert_imbalance", "mean", ".3f"),
        _Column("p50", "p50", ".3f"),
        _Column("p90", "p90", ".3f"),
        _Column("p99", "p99", ".3f"),
        _Column("max", "max", ".3f"),
        _Column("totals_expert_imbalance", "totals", ".3f"),
        _Column("hottest_expert", "hottest"),
        _Column("dead_expert_count", "dead"),
    ]
    _print_table(title, columns, rows)


def _print_hot_experts(rows: list[dict[str, Any]], step_noun: str) -> None:
    columns = [
        _Column("layer", "layer"),
        _Column("expert", "expert"),
        _Column("tokens", "tokens", ","),
        _Column("times_mean", "x mean", ".2f"),
        _Column("hottest_in", f"hottest in ({step_noun})", ".0%"),
    ]
    _print_table("Hot experts", columns, rows[:MAX_PRINTED_HOT_EXPERTS])


def _print_drift(rows: list[dict[str, Any]]) -> None:
    columns = [
        _Column("first_step", "from step"),
        _Column("last_step", "to"),
        _Column("expert_imbalance", "imbalance", ".3f"),
        _Column("shift", "shift", ".1%"),
        _Column("noise", "noise", ".1%"),
    ]
    _print_table("Drift: fraction of assignments that changed expert since the first window", columns, rows)


def _print_table(title: str, columns: list[_Column], rows: Iterable[Mapping[str, Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column.heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(_format_cell(row[column.key], column.format_spec) for column in columns))
    console.create_stdout_console().print(f"\n{title}", table, sep="\n", soft_wrap=False)


def _format_cell(value: Any, format_spec: str) -> str:
    return "-" if value is None else console.escape_control_characters(format(value, format_spec))
