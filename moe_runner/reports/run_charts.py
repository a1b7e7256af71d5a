"""The charts of one run."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from moe_common.arrays import ceil_div
from moe_runner.reports.gantt import build_gantt_chart
from moe_runner.reports.labels import format_label
from moe_runner.reports.plotting import (
    COMPONENT_COLOURS,
    PALETTE,
    Chart,
    create_figure,
    escape_label,
    plot_breakdown,
)
from moe_runner.runs.run_data import RunData
from moe_runner.runs.selection import UNKNOWN_PHASE
from moe_runner.runs.totals import MAX_PHASES
from moe_runner.timing.components import TimeComponent

MAX_LINE_POINTS = 2000
"""A line over more steps than this shows the means of consecutive steps."""

_ALL_PHASES = "all"


def build_run_charts(run: RunData) -> list[Chart]:
    charts = [
        _build_breakdown_chart(run),
        _build_utilization_chart(run),
        _build_expert_load_chart(run),
        _build_imbalance_cost_chart(run),
        _build_step_imbalance_chart(run),
        build_gantt_chart(run),
    ]
    return [chart for chart in charts if chart]


def _build_breakdown_chart(run: RunData) -> Chart:
    summaries = [(_ALL_PHASES, run.summary)]
    if len(run.summary["phases"]) > 1:
        summaries += run.summary["phases"].items()
    phases = [format_label(phase) for phase, _ in summaries]
    breakdown = pd.DataFrame([summary["breakdown"] for _, summary in summaries])
    return Chart(
        title="Where core time goes",
        caption="Every cube core's time in the MoE layers, in components that sum to 100%.",
        figure=plot_breakdown(phases, breakdown, "fraction of modelled core time", is_fraction=True),
    )


def _build_utilization_chart(run: RunData) -> Chart:
    figure = _plot_heatmap(
        run.table("cores").pivot(index="device", columns="core", values="utilization"),
        x_title="cube core",
        y_title="device",
        value_template="%{z:.1%} busy",
        zmax=1,
        colorscale="Viridis",
        colorbar={"title": "busy", "tickformat": ".0%", "thickness": 14},
    )
    return Chart(
        title="Which cores idle",
        caption="Each cube core's modelled busy time over its device's matmul time. Dark cores lack tiles.",
        figure=figure,
    )


def _build_expert_load_chart(run: RunData) -> Chart:
    loads = run.table("experts").pivot(index="layer", columns="expert", values="load")
    # Without clipping, one outlier would give all other experts the same colour.
    max_load = max(2.0, float(np.nanquantile(loads, 0.995)))
    figure = _plot_heatmap(
        loads,
        x_title="expert",
        y_title="layer",
        value_template="%{z:.2f}x",
        zmax=max_load,
        colorscale=[
            (0, "#2166ac"),
            (1 / max_load, "#f7f7f7"),
            ((1 + max_load) / 2 / max_load, "#ef8a62"),
            (1, "#8b0f1f"),
        ],
        colorbar={"title": "load", "ticksuffix": "x", "thickness": 14},
    )
    return Chart(
        title="Which experts are hot",
        caption="An expert's tokens relative to the step's mean over experts, averaged. White is the mean.",
        figure=figure,
    )


def _plot_heatmap(
    grid: pd.DataFrame, *, x_title: str, y_title: str, value_template: str, **style: Any
) -> go.Figure:
    heatmap = go.Heatmap(
        z=grid.to_numpy(np.float32),
        x=grid.columns.astype(str).tolist(),
        y=grid.index.astype(str).tolist(),
        zmin=0,
        hovertemplate=f"{y_title} %{{y}}, {x_title} %{{x}}: {value_template}<extra></extra>",
        hoverongaps=False,
        xgap=1 if len(grid.columns) <= 64 else 0,
        ygap=1 if len(grid.index) <= 64 else 0,
        **style,
    )
    return create_figure(
        [heatmap],
        x_title=x_title,
        y_title=y_title,
        height=int(np.clip(110 + 14 * len(grid), 240, 560)),
        xaxis=_make_category_axis(len(grid.columns)),
        yaxis=_make_category_axis(len(grid.index)) | {"autorange": "reversed"},
        margin_t=10,
    )


def _make_category_axis(id_count: int) -> dict[str, Any]:
    """An axis with at most 16 ticks. Ids are categories, since selected ids need not be consecutive."""
    tick_interval = 2 ** max(0, int(np.ceil(np.log2(id_count / 16))))
    return {"type": "category", "dtick": tick_interval, "showgrid": False, "tickangle": 0}


def _build_imbalance_cost_chart(run: RunData) -> Chart:
    layers = run.table("layers")
    bars = go.Bar(
        x=layers["layer"].astype(str).tolist(),
        y=((layers["time_us"] - layers["balanced_us"]) / layers["steps"]).to_numpy(),
        customdata=layers[["straggler", "straggler_share"]].to_numpy(),
        marker_color=COMPONENT_COLOURS[TimeComponent.WAITING],
        hovertemplate="layer %{x}: %{y:.1f} us; "
        "device %{customdata[0]} is slowest in %{customdata[1]:.0%}<extra></extra>",
    )
    figure = create_figure(
        [bars],
        x_title="layer",
        y_title="modelled us a step",
        height=340,
        xaxis={"type": "category", "tickangle": 0, "dtick": ceil_div(len(layers), 12)},
        yaxis_rangemode="tozero",
    )
    return Chart(
        title="What imbalance costs, by layer",
        caption="Modelled time that equally busy devices would save in each layer.",
        figure=figure,
        is_full_width=False,
    )


def _build_step_imbalance_chart(run: RunData) -> Chart:
    steps = run.table("steps")
    has_phases = (steps["phase"] != "").any() and steps["phase"].nunique() <= MAX_PHASES
    steps["phase"] = steps["phase"].replace("", UNKNOWN_PHASE) if has_phases else _ALL_PHASES
    level = "device" if run.settings["ep"] > 1 else "expert"
    lines = []
    for colour, (phase, phase_steps) in zip(PALETTE, steps.groupby("phase", sort=False), strict=False):
        prefix = f"{escape_label(format_label(str(phase)))} " if has_phases else ""
        lines.append(
            _plot_steps(phase_steps, f"{level}_imbalance", f"{prefix}tokens", colour, "solid", "circle")
        )
        if level == "device":
            lines.append(
                _plot_steps(phase_steps, "time_imbalance", f"{prefix}time", colour, "dot", "x-thin-open")
            )
    max_imbalance = np.nanmax([1.1, *steps[[f"{level}_imbalance", "time_imbalance"]].max()])
    y_extent = max_imbalance - 1
    figure = create_figure(
        lines,
        x_title="step",
        y_title=f"max/mean over {level}s",
        height=340,
        showlegend=True,
        yaxis={"range": [1 - y_extent / 20, max_imbalance + y_extent / 10]},
    )
    for colour, summary in zip(PALETTE, run.summary["phases"].values() or [run.summary], strict=False):
        line_style = {"color": colour, "dash": "dash", "width": 1}
        figure.add_hline(summary[f"uniform_{level}_imbalance"], line=line_style, opacity=0.6)
    return Chart(
        title="Imbalance over steps",
        caption="Of tokens and modelled time. Dashed: tokens under uniform routing.",
        figure=figure,
        is_full_width=False,
    )


def _plot_steps(
    steps: pd.DataFrame, column: str, name: str, colour: str, dash: str, symbol: str
) -> go.Scatter:
    """`column` over the `steps` of one phase, which are indexed by their rows in the steps table."""
    step_count = len(steps)
    window_size = ceil_div(step_count, MAX_LINE_POINTS)
    points = steps[["step", column]].groupby(np.arange(step_count) // window_size).mean()
    # A line between steps that are not consecutive would cross the steps of another phase.
    is_consecutive = step_count > 1 and steps.index[-1] - steps.index[0] == step_count - 1
    return go.Scatter(
        x=points["step"].to_numpy(),
        y=points[column].to_numpy(),
        name=name,
        mode="lines" if is_consecutive else "markers",
        line={"color": colour, "dash": dash, "width": 1.6},
        marker={"color": colour, "symbol": symbol, "size": 8 if step_count < 50 else 4},
    )
