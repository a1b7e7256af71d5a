"""The scaling curves of a sweep."""

from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import pandas as pd
import plotly.graph_objects as go

from moe_runner.reports.plotting import (
    MOVE_COLUMN,
    PALETTE,
    Chart,
    create_figure,
    escape_label,
    plot_breakdown,
)
from moe_runner.scaling.columns import EXECUTION_KEY, ROW_KEY
from moe_runner.scaling.summary import (
    compute_device_us_per_token,
    compute_whole_step_throughput,
    format_phase_prefix,
)
from moe_runner.timing.components import TimeComponent

MAX_BREAKDOWN_BARS = 48
MAX_CHARTED_PHASES = 8


class _Metric(NamedTuple):
    column: str
    title: str
    caption: str
    y_title: str


_WHOLE_STEP_METRICS = (
    _Metric("full_step_ms", "Latency", "Modelled time of a whole step.", "modelled ms a step"),
    _Metric(
        "throughput",
        "Throughput per device",
        "Output tokens in decode, prompt tokens in prefill.",
        "tokens per modelled second",
    ),
)
_STEP_METRICS = (
    _Metric("time_ms", "Latency", "Modelled time of a step in the MoE layers.", "modelled ms a step"),
    _Metric(
        "tokens_per_s_per_device",
        "Throughput per device",
        "Through the MoE layers.",
        "tokens per modelled second",
    ),
)
_LAYER_METRICS = (
    _Metric("time_ms", "Latency", "Modelled time of one traced layer.", "modelled ms a traced layer"),
    _Metric(
        "device_us",
        "Device time per token",
        "In one traced layer, summed over the devices; lower is better.",
        "modelled us a token and layer",
    ),
)
"""They replace `_STEP_METRICS` if the steps lack MoE layers."""
_COMMON_METRICS = (
    _Metric(
        "scaling_efficiency",
        "Scaling efficiency",
        "MoE throughput per device, relative to the line's first point.",
        "efficiency",
    ),
    _Metric("memory_gib", "Memory per device", "Weights, buffers, KV cache and the reserve.", "GiB"),
)
_AXIS_TITLES = {"ep": "devices (EP)", "batch": "tokens a step", "actors": "Ray actors", "nodes": "Ray nodes"}
_BATCH_SERIES_COLUMNS = ("chip", "quant", "placement", "redundant", "rebalance_every")
"""The settings that distinguish the curves when the x axis is the batch."""


def build_sweep_charts(frame: pd.DataFrame) -> list[Chart]:
    feasible_rows = frame[frame["feasible"]]
    if feasible_rows.empty:
        return []
    points = feasible_rows.drop_duplicates(ROW_KEY)  # a point has a row for each execution
    phases = points.groupby("phase")["steps"].max().nlargest(MAX_CHARTED_PHASES).index
    suffix = ""
    if len(phases) < points["phase"].nunique():
        suffix = f" Only the {len(phases)} phases with the most steps have charts."
    charts = [
        replace(chart, title=format_phase_prefix(phase, frame) + chart.title, caption=chart.caption + suffix)
        for phase in phases
        for chart in _build_phase_charts(points[points["phase"] == phase])
    ]
    if "actors" in feasible_rows:
        charts.append(_build_host_time_chart(feasible_rows.drop_duplicates(["series", "ep", *EXECUTION_KEY])))
    return charts


def _build_phase_charts(points: pd.DataFrame) -> list[Chart]:
    if points["step_us"].notna().all():
        unit, time_us, metrics = "step", points["step_us"], _STEP_METRICS
    else:
        unit, time_us, metrics = "traced layer", points["layer_us"], _LAYER_METRICS
    if points["full_step_us"].notna().all():
        metrics = _WHOLE_STEP_METRICS
        points = points.assign(
            full_step_ms=points["full_step_us"] / 1e3, throughput=compute_whole_step_throughput(points)
        )
    points = points.assign(time_ms=time_us / 1e3, device_us=compute_device_us_per_token(points))
    return [*_build_metric_charts(points, [*metrics, *_COMMON_METRICS]), _build_breakdown_chart(points, unit)]


def _build_metric_charts(points: pd.DataFrame, metrics: list[_Metric]) -> list[Chart]:
    """Curves over the device count, or over the batch if the sweep has several at one device count."""
    if points["ep"].nunique() == 1 and points["batch"].nunique() > 1:
        x_column = "batch"
        varying_columns = [name for name in _BATCH_SERIES_COLUMNS if points[name].nunique() > 1]
        labels = points.apply(
            lambda row: ", ".join(f"{name} {row[name]}" for name in varying_columns), axis=1
        )
        metrics = [metric for metric in metrics if metric.column != "scaling_efficiency"]
    else:
        x_column = "ep"
        labels = points["series"]
    return [
        Chart(
            title=metric.title,
            caption=metric.caption,
            figure=_plot_curves(points, labels, x_column, metric.column, metric.y_title),
            is_full_width=False,
        )
        for metric in metrics
    ]


def _build_breakdown_chart(points: pd.DataFrame, unit: str) -> Chart:
    """`unit` names what the column `time_ms` covers."""
    labels = _label_points(points).tolist()[:MAX_BREAKDOWN_BARS]
    caption = f"Every cube core's time in a {unit}'s MoE operators"
    if len(points) > MAX_BREAKDOWN_BARS:
        points = points.head(MAX_BREAKDOWN_BARS)
        caption += f", for the first {MAX_BREAKDOWN_BARS} points"
    fractions = pd.DataFrame({component: points[f"{component}_share"] for component in TimeComponent})
    if points["move_share"].any():
        fractions[MOVE_COLUMN] = points["move_share"]
    return Chart(
        title="Where core time goes",
        caption=f"{caption}.",
        figure=plot_breakdown(labels, fractions.mul(points["time_ms"], axis=0), f"modelled ms a {unit}"),
    )


def _build_host_time_chart(rows: pd.DataFrame) -> Chart:
    labels = _label_points(rows)
    x_column = "nodes" if rows["nodes"].nunique() > 1 else "actors"
    if rows.duplicated(["series", "ep", x_column]).any():  # both counts vary
        labels += ", " + rows["actors"].astype(str) + " actors"
    return Chart(
        title="Scaling of the emulation",
        caption="Measured wall time of the emulation in steady state, without set-up.",
        figure=_plot_curves(rows, labels, x_column, "host_seconds", "measured seconds"),
    )


def _label_points(rows: pd.DataFrame) -> pd.Series:
    """The device count of each row, and its series if there are several."""
    labels = "EP" + rows["ep"].astype(str)
    return labels + ", " + rows["series"] if rows["series"].nunique() > 1 else labels


def _plot_curves(
    points: pd.DataFrame, labels: pd.Series, x_column: str, y_column: str, y_title: str
) -> go.Figure:
    """A curve for each distinct value of `labels`, which has the index of `points`."""
    line_styles = cycle(
        {"color": colour, "dash": dash} for dash in ("solid", "dash", "dot") for colour in PALETTE
    )
    curves = []
    for label, curve_points in points.sort_index().groupby(labels, sort=False):
        sorted_points = curve_points.sort_values(x_column)
        curves.append(
            go.Scatter(
                x=sorted_points[x_column].to_numpy(float),
                y=sorted_points[y_column].to_numpy(float),
                name=escape_label(label),
                mode="lines+markers",
                line=next(line_styles),
            )
        )
    legend_row_count = min(len(curves) // 2, 8)
    return create_figure(
        curves,
        x_title=_AXIS_TITLES[x_column],
        y_title=y_title,
        height=340 + 20 * legend_row_count,
        xaxis={"type": "log", "tickvals": sorted(points[x_column].unique().tolist()), "tickformat": "d"},
        yaxis={"rangemode": "tozero", "tickformat": ".0%" if y_column == "scaling_efficiency" else ""},
        hoverlabel_namelength=-1,
    )
