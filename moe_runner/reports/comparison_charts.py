"""The charts that compare several runs. Each function takes the runs by their unique names."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from moe_runner.reports.comparability import sum_move_us
from moe_runner.reports.plotting import MOVE_COLUMN, Chart, create_figure, escape_label, plot_breakdown
from moe_runner.reports.summary_text import describe_step_scope
from moe_runner.runs.run_data import RunData


def build_comparison_charts(runs: Mapping[str, RunData]) -> list[Chart]:
    return [_build_breakdown_chart(runs), _build_layer_time_chart(runs), _build_utilization_chart(runs)]


def _build_breakdown_chart(runs: Mapping[str, RunData]) -> Chart:
    summaries = [run.summary for run in runs.values()]
    step_ms = [summary["time_us"] / summary["steps"] / 1e3 for summary in summaries]
    breakdown_ms = pd.DataFrame([summary["breakdown"] for summary in summaries]).mul(step_ms, axis=0)
    move_ms = [sum_move_us(run) / run.summary["steps"] / 1e3 for run in runs.values()]
    if any(move_ms):
        breakdown_ms[MOVE_COLUMN] = move_ms
    scopes = {describe_step_scope(run) for run in runs.values()}
    scope = scopes.pop() if len(scopes) == 1 else "a step, in each run's traced layers"
    return Chart(
        title="Where core time goes",
        caption="Shorter is faster.",
        figure=plot_breakdown(list(runs), breakdown_ms, f"modelled ms {scope}"),
    )


def _build_layer_time_chart(runs: Mapping[str, RunData]) -> Chart:
    lines = []
    for name, run in runs.items():
        layers = run.table("layers").set_index("layer")
        lines.append(_plot_series(name, layers["time_us"] / layers["steps"]))
    figure = create_figure(
        lines, x_title="layer", y_title="modelled us a step", height=360, yaxis_rangemode="tozero"
    )
    return Chart(
        title="Time by layer",
        caption="Dispatch, the slowest device and combine.",
        figure=figure,
        is_full_width=False,
    )


def _build_utilization_chart(runs: Mapping[str, RunData]) -> Chart:
    lines = [
        _plot_series(name, run.table("cores").groupby("core")["utilization"].mean())
        for name, run in runs.items()
    ]
    y_axis = {"range": [0, 1.03], "tickformat": ".0%"}
    return Chart(
        title="Utilization by core",
        caption="Modelled busy time over matmul time, as a mean over devices.",
        figure=create_figure(lines, x_title="cube core", y_title="busy", height=360, yaxis=y_axis),
        is_full_width=False,
    )


def _plot_series(name: str, series: pd.Series) -> go.Scatter:
    return go.Scatter(x=series.index, y=series, name=escape_label(name), mode="lines+markers", marker_size=4)
