"""`moe-runner report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moe_common.errors import InputError
from moe_runner.console import create_stdout_console, escape_control_characters, print_json, print_note
from moe_runner.runs.schema import DIFFERENCE_KINDS, TABLES

if TYPE_CHECKING:
    from moe_runner.api.report import RunCheck
    from moe_runner.api.run import Run


def _make_filter_option(noun: str) -> Any:
    return typer.Option(metavar="LIST", help=f"Only these {noun}, such as 0-3,7.", rich_help_panel="Filters")


def _make_gate_option(help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help_text, metavar=metavar, rich_help_panel="Gate: exit with 1 if a check fails")


def run_command(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run directories; several are compared.")
    ],
    table: Annotated[str | None, typer.Option(help=f"One of {', '.join(TABLES)}.")] = None,
    columns: Annotated[
        bool, typer.Option("--columns", help="Describe the table's columns and units instead.")
    ] = False,
    table_format: Annotated[
        str | None,
        typer.Option(
            "--format", help="terminal, csv, json, parquet or markdown. By default from the suffix of --out."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write the table to this file.")] = None,
    html: Annotated[
        Path | None, typer.Option(help="Write the report as one HTML file that works offline.")
    ] = None,
    timeline: Annotated[Path | None, typer.Option(help="Write the tiles as a trace for Perfetto.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace existing output files.")] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print summaries and checks as one JSON object.")
    ] = False,
    step: Annotated[str | None, _make_filter_option("steps")] = None,
    layer: Annotated[str | None, _make_filter_option("layers")] = None,
    device: Annotated[str | None, _make_filter_option("devices")] = None,
    phase: Annotated[
        list[str] | None, typer.Option(help="Only these phases, such as decode.", rich_help_panel="Filters")
    ] = None,
    baseline: Annotated[
        Path | None, _make_gate_option("A run whose modelled time must not be exceeded.")
    ] = None,
    tolerance: Annotated[
        float | None, _make_gate_option("Fraction by which the baseline may be exceeded; 0.01 by default.")
    ] = None,
    allow_different: Annotated[
        list[str] | None,
        _make_gate_option(
            f"Intended differences from the baseline: any of {', '.join(DIFFERENCE_KINDS)}.", metavar="A,B"
        ),
    ] = None,
    max_imbalance: Annotated[float | None, _make_gate_option("Maximum mean device imbalance.")] = None,
    min_busy_share: Annotated[
        float | None, _make_gate_option("Minimum busy time of the cores over layer time, from 0 to 1.")
    ] = None,
    min_utilization: Annotated[
        float | None, _make_gate_option("Minimum core utilization within matmuls, from 0 to 1.")
    ] = None,
) -> None:
    """Show finished runs: a summary, tables, an HTML page, a timeline, or checks for CI."""
    from moe_runner.api.report import report
    from moe_runner.reports.tabular import write_table

    prints_table = bool(table or table_format or columns) and out is None
    if json and prints_table:
        raise InputError("--json prints the summary; for a table as JSON use --format json")
    result = report(
        runs,
        table=table,
        columns=columns,
        format=table_format,
        out=out,
        html=html,
        timeline=timeline,
        force=force,
        step=step,
        layer=layer,
        device=device,
        phase=phase or None,
        baseline=baseline,
        tolerance=tolerance,
        max_imbalance=max_imbalance,
        min_busy_share=min_busy_share,
        min_utilization=min_utilization,
        allow_different=allow_different,
    )
    for note in result.notes:
        print_note(note)
    if html:
        print_note(f"Wrote {html}")
    if timeline:
        print_note(f"Wrote {timeline}; open it at https://ui.perfetto.dev")
    if json:
        print_json(result.summary)
    elif result.table is not None and out is None:
        write_table(result.table, table_format)
    elif not (out or html or timeline or result.checks):
        _print_overview(result.runs)
    _print_checks(result.checks, use_stderr=json or prints_table)  # keeps stdout parseable
    if not result.passed:
        failure_count = sum(not check.passed for check in result.checks)
        raise RuntimeError(f"{failure_count} of {len(result.checks)} checks failed")


def _print_overview(runs: list["Run"]) -> None:
    """The summary and findings of one run, or the comparison of several."""
    from moe_runner.reports.comparison import compare, transpose_comparison
    from moe_runner.reports.tabular import write_table
    from moe_runner.reports.terminal import render_summary, wrap_text

    if len(runs) > 1:
        write_table(transpose_comparison(compare(runs)))
        return
    run = runs[0]
    for note in run.record["notes"]:
        print_note(note)
    create_stdout_console().print(render_summary(run), soft_wrap=True)
    print()
    for finding in run.findings():
        print(wrap_text(f"- {finding}"))


def _print_checks(checks: list["RunCheck"], use_stderr: bool) -> None:
    for check in checks:
        line = f"{'pass' if check.passed else 'FAIL'} {check.run}: {check.text}"
        if use_stderr:
            print_note(line)
        else:
            print(escape_control_characters(line))
