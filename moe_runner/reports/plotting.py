"""Colours, layout and Plotly helpers that all charts use."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from moe_runner.timing.components import TimeComponent

# Okabe and Ito's palette, which is distinguishable with colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8c8c8c")
COMPONENT_COLOURS = {
    TimeComponent.COMPUTE: "#009E73",
    TimeComponent.PADDING: "#F0E442",
    TimeComponent.MEMORY: "#0072B2",
    TimeComponent.VECTOR: "#56B4E9",
    TimeComponent.LAST_WAVE: "#E69F00",
    TimeComponent.WAITING: "#D55E00",
    TimeComponent.COMMUNICATION: "#CC79A7",
    TimeComponent.LAUNCH: "#9aa0a6",
}
MOVE_COLUMN = "moving weights"
"""The optional column of a breakdown for the pauses of rebalancing."""

_MOVE_COLOUR = "#444444"
_MIN_LABELLED_FRACTION = 0.03
"""A bar segment shorter than this fraction of the longest bar has no label."""
_LAYOUT = {
    "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#1f2328"},
    "colorway": PALETTE,
    "plot_bgcolor": "white",
    "margin": {"l": 60, "r": 20, "t": 30, "b": 50},
    "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.02, "x": 0, "traceorder": "normal"},
    "xaxis": {"gridcolor": "#e8eaed", "automargin": True, "zeroline": False},
    "yaxis": {"gridcolor": "#e8eaed", "automargin": True, "zeroline": False},
}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    figure: go.Figure
    is_full_width: bool = True
    """Otherwise the chart takes half the page's width."""


def escape_label(label: object) -> str:
    """Plotly interprets HTML tags in labels, so names from the user must be escaped."""
    return html.escape(str(label), quote=False)


def create_figure(
    traces: Sequence[Any], *, x_title: str, y_title: str, height: int, **layout: Any
) -> go.Figure:
    figure = go.Figure(traces, {"template": {"layout": _LAYOUT}, "height": height})
    return figure.update_layout(xaxis_title=x_title, yaxis_title=y_title, **layout)


def plot_breakdown(
    labels: Sequence[object], breakdown: pd.DataFrame, x_title: str, *, is_fraction: bool = False
) -> go.Figure:
    """A stacked bar for each label and row of `breakdown`, whose values are milliseconds or fractions.

    `breakdown` has a column for each `TimeComponent`, and optionally `MOVE_COLUMN`.
    """
    totals = breakdown.sum(axis=1).to_numpy()
    min_labelled_value = _MIN_LABELLED_FRACTION * totals.max()
    bars = []
    for column in breakdown.columns:
        values = breakdown[column].to_numpy()
        component = None if column == MOVE_COLUMN else TimeComponent(column)
        bars.append(
            go.Bar(
                x=values,
                y=np.arange(len(labels)),
                orientation="h",
                name=component.description if component else column,
                marker_color=COMPONENT_COLOURS[component] if component else _MOVE_COLOUR,
                text=[
                    f"{value / total:.0%}" if value > min_labelled_value else ""
                    for value, total in zip(values, totals, strict=True)
                ],
                textposition="inside",
                insidetextanchor="middle",
                textangle=0,
                hovertemplate="%{x:.2%}" if is_fraction else "%{x:.4g} ms",
            )
        )
    bar_height = 40 if len(labels) < 12 else 24
    return create_figure(
        bars,
        x_title=x_title,
        y_title="",
        height=130 + bar_height * len(labels),
        barmode="stack",
        hoverlabel_namelength=-1,
        xaxis={"tickformat": ".0%", "range": [0, 1]} if is_fraction else {},
        yaxis={
            "tickvals": list(range(len(labels))),
            "ticktext": [f"{escape_label(label)} " for label in labels],
            "autorange": "reversed",
        },
    )
