"""HTML pages for runs, comparisons, sweeps and evaluations: single files that make no network request."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from plotly.offline import get_plotlyjs

from moe_common.files import write_output
from moe_runner.reports import evaluation as evaluation_text
from moe_runner.reports import plan as plan_text
from moe_runner.reports import summary_text
from moe_runner.reports.comparison import (
    compare,
    describe_incomparable_runs,
    list_comparison_notes,
    list_unique_names,
    transpose_comparison,
)
from moe_runner.reports.comparison_charts import build_comparison_charts
from moe_runner.reports.findings import list_findings
from moe_runner.reports.plotting import Chart
from moe_runner.reports.run_charts import build_run_charts
from moe_runner.reports.sweep_charts import build_sweep_charts
from moe_runner.reports.tabular import format_cells
from moe_runner.runs.run_data import RunData
from moe_runner.scaling import summary as scaling_table

_SCOPE_NOTE = "Core times, utilization and imbalance cover the MoE layers, and not attention or dense layers."
_SWEEP_SETTINGS = ("chip", "quant", "batch", "placement", "redundant", "scaling")
_SWEEP_TABLE_HEADINGS = (
    ("All points", "Modelled."),
    ("Execution", "Measured on this host, and unrelated to device time."),
)


def render_run_page(run: RunData) -> str:
    summary = run.summary
    imbalance_us = summary["time_us"] - summary["balanced_us"]
    warnings = [note for note in run.notes if note.startswith("Warning")]
    if summary["mismatches"]:
        warnings.append(summary_text.describe_execution(summary))
    return _render_page(
        title=summary_text.format_title(run),
        subtitle=summary_text.format_subtitle(run),
        charts=build_run_charts(run),
        metrics=[
            *_list_step_metrics(run),
            (f"{summary_text.compute_step_fraction(summary, imbalance_us):.1%}", "lost to imbalance"),
            (f"{summary['device_imbalance']:.2f}x", "device imbalance"),
            (f"{summary['core_utilization']:.0%}", "core utilization"),
            (f"{summary['mac_efficiency']:.1%}", "MAC efficiency"),
        ],
        findings=list_findings(run),
        warnings=warnings,
        tables=[("By phase", summary_text.format_phase_legend(run), summary_text.build_phase_table(run))],
        execution_results=_list_execution_results(run),
        assumptions=[_SCOPE_NOTE, summary_text.describe_memory(summary), *run.notes],
        model_errors=summary_text.list_model_errors(summary),
        settings=_collect_settings(run),
    )


def render_comparison_page(runs: Sequence[RunData]) -> str:
    named_runs = dict(zip(list_unique_names(runs), runs, strict=True))
    comparison = compare(runs)
    run_settings = [_collect_settings(run) for run in runs]
    common_settings = {
        name: value
        for name, value in run_settings[0].items()
        if all(settings.get(name) == value for settings in run_settings)
    }
    first_findings = _merge_lines(named_runs, lambda run: list_findings(run)[:1])
    table_caption = "Settings that differ, then modelled metrics."
    return _render_page(
        title=f"{len(runs)} runs compared",
        subtitle=summary_text.format_filters(runs[0]),
        charts=build_comparison_charts(named_runs),
        findings=_describe_relative_times(comparison) + first_findings,
        warnings=list_comparison_notes(runs) + describe_incomparable_runs(runs),
        tables=[("Side by side", table_caption, transpose_comparison(comparison))],
        execution_results=_merge_lines(named_runs, _list_execution_results),
        assumptions=[_SCOPE_NOTE, *_merge_lines(named_runs, lambda run: run.notes)],
        model_errors=_merge_lines(named_runs, lambda run: summary_text.list_model_errors(run.summary)),
        settings=common_settings,
    )


def render_sweep_page(frame: pd.DataFrame) -> str:
    """The page of a DataFrame from `sweep`, whose `attrs` have `title`, `notes` and `model_error`."""
    tables = scaling_table.build_overview_tables(frame)
    constant_columns = [name for name in _SWEEP_SETTINGS if frame[name].nunique() == 1]
    return _render_page(
        title=frame.attrs.get("title", "Sweep"),
        subtitle=f"{len(frame.drop_duplicates(['series', 'ep']))} points",
        charts=build_sweep_charts(frame),
        findings=scaling_table.list_sweep_findings(frame),
        warnings=scaling_table.describe_infeasible_points(frame),
        tables=[
            (heading, caption, table)
            for (heading, caption), table in zip(_SWEEP_TABLE_HEADINGS, tables, strict=False)
        ],
        assumptions=frame.attrs.get("notes", [_SCOPE_NOTE]),
        model_errors=frame.attrs.get("model_error", ["not validated"]),
        settings={name: frame[name].dropna().iloc[0] for name in constant_columns},
    )


def render_evaluation_page(evaluation: evaluation_text.Evaluation) -> str:
    return _render_page(
        title=f"Quantization of {evaluation.checkpoint}",
        subtitle=f"{evaluation_text.describe_scope(evaluation)}. Errors are measured",
        charts=evaluation_text.build_evaluation_charts(evaluation),
        tables=[
            ("Modes", evaluation_text.MODE_TABLE_LEGEND, evaluation_text.format_mode_table(evaluation)),
            ("Worst experts", "By the relative error of their output rows.", evaluation.worst_experts),
        ],
        assumptions=[_SCOPE_NOTE, *evaluation.notes],
        model_errors=evaluation.model_errors,
        settings={"checkpoint": evaluation.checkpoint, "ep": evaluation.ep},
    )


def render_plan_page(plan: plan_text.ClusterPlan) -> str:
    findings = plan_text.list_plan_findings(plan)
    if plan.launch_flags:
        findings.append(f"Launch {plan.settings['server']} with: {plan.launch_flags}")
    caption = "extra is the redundant experts of a layer, and mostly the largest part of the step."
    tables = {
        "The frontier": plan.frontier,
        "The best point of each device count": plan_text.select_best_by_device_count(plan),
    }
    return _render_page(
        title=plan_text.format_plan_title(plan),
        subtitle=f"Error to expect: {plan.model_error}",
        charts=plan_text.build_plan_charts(plan),
        findings=findings,
        tables=[
            (heading, caption, plan_text.format_candidate_table(rows))
            for heading, rows in tables.items()
            if len(rows)
        ],
        assumptions=plan.notes,
        model_errors=[plan.model_error],
        settings=plan.settings,
    )


def render_notebook_summary(run: RunData) -> str:
    return _load_template("notebook.html").render(
        title=summary_text.format_title(run),
        subtitle=summary_text.format_subtitle(run),
        table=summary_text.build_phase_table(run),
        legend=summary_text.format_phase_legend(run),
        lines=[
            *list_findings(run),
            *_list_execution_results(run),
            *run.notes,
            *(f"Model error for {error}." for error in summary_text.list_model_errors(run.summary)),
        ],
    )


def write_page(page: str, path: str | Path, force: bool = False) -> None:
    with write_output(path, force) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _list_step_metrics(run: RunData) -> list[tuple[str, str]]:
    summary = run.summary
    moe_ms = summary_text.format_ms(summary["time_us"] / summary["steps"])
    if summary.get("full_step_us") is None:
        return [(f"{moe_ms} ms", summary_text.describe_step_scope(run))]
    metrics = [
        (f"{summary_text.format_ms(summary['full_step_us'])} ms", f"a step, {moe_ms} in the MoE layers")
    ]
    if summary["tpot_us"] is not None:
        metrics.append((f"{summary_text.format_ms(summary['tpot_us'])} ms", "an output token"))
    return metrics


def _describe_relative_times(comparison: pd.DataFrame) -> list[str]:
    """A sentence for each run after the first, unless it has no relative time."""
    baseline_name = comparison["run"].iloc[0]
    basis = " on equal steps" if comparison["assignments"].nunique() > 1 else ""
    return [
        f"{name} takes {abs(relative_time - 1):.1%} {'less' if relative_time <= 1 else 'more'} "
        f"modelled time{basis} than {baseline_name}."
        for name, relative_time in zip(comparison["run"][1:], comparison["relative_time"][1:], strict=True)
        if not math.isnan(relative_time)
    ]


def _merge_lines(runs: Mapping[str, RunData], get_lines: Callable[[RunData], Iterable[str]]) -> list[str]:
    """Each distinct line of `runs` once, prefixed with the names of its runs unless all runs have it."""
    names_by_line = defaultdict(list)
    for name, run in runs.items():
        for line in get_lines(run):
            names_by_line[line].append(name)
    return [
        line if len(names) == len(runs) else f"{', '.join(names)}: {line}"
        for line, names in names_by_line.items()
    ]


def _list_execution_results(run: RunData) -> list[str]:
    lines = [summary_text.describe_execution(run.summary)]
    if measurements := summary_text.describe_measurements(run):
        lines.append(measurements)
    if host_seconds := run.summary["host_seconds"]:
        times = [f"{stage.replace('_', ' ')} {seconds:.1f} s" for stage, seconds in host_seconds.items()]
        lines.append(f"Host time, which is unrelated to device time: {', '.join(times)}.")
    return lines


def _collect_settings(run: RunData) -> dict[str, object]:
    chip = run.record["chip"]
    settings = run.settings | {
        "traces": ", ".join(run.settings["traces"]) or None,
        "cube cores": f"{chip['cube_cores']} at {chip['clock_mhz']:g} MHz",
        "HBM": f"{chip['hbm_bytes'] / 2**30:g} GiB at {chip['hbm_gbps']:g} GB/s",
        "time model": f"version {run.record['time_model_version']}",
        "moe-runner": run.record["moe_runner_version"],
    }
    return {name.replace("_", " "): value for name, value in settings.items() if value is not None}


@cache
def _load_template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("moe_runner.reports")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["format_cells"] = format_cells
    return environment.get_template(name)


def _render_page(charts: Sequence[Chart], **variables: Any) -> str:
    return _load_template("page.html").render(
        charts=charts,
        # Plotly escapes `<` in its JSON, so a name cannot close the script element.
        figure_jsons=[chart.figure.to_json() for chart in charts],
        plotly_js=get_plotlyjs(),
        **variables,
    )
