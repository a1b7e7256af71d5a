"""A Gantt chart of the tiles of a run's slowest work item."""

from itertools import cycle

import pandas as pd
import plotly.graph_objects as go

from moe_common.arrays import ceil_div
from moe_runner.reports.plotting import PALETTE, Chart, create_figure
from moe_runner.runs.detail import SHARED_EXPERT_ID
from moe_runner.runs.run_data import RunData

MAX_BARS = 8000
"""With more bars a browser is slow, and a tile is narrower than a pixel."""
MAX_LEGEND_ENTRIES = 18

_HOVER_TEMPLATE = "%{hovertext}<extra></extra>"
_EXPERT_COLOURS = PALETTE[:6]
_SHARED_EXPERT_COLOUR = "#8c8c8c"
_CHARACTER_WIDTH = 0.0065
"""As a fraction of the chart's width."""


def build_gantt_chart(run: RunData) -> Chart | None:
    """None if the slowest item has no tiles."""
    step, layer, device = _find_slowest_work_item(run)
    item = run.select(step=step, layer=layer, device=device)
    tiles = item.table("tiles")
    if tiles.empty:
        return None
    launches = item.table("launches")
    work_item_start_us = launches["start_us"].min()
    item_us = launches["time_us"].sum()
    span_us = (
        launches["start_us"] + launches["time_us"]
    ).max() - work_item_start_us  # may contain the exchanges
    core_count = run.record["chip"]["cube_cores"]
    caption = (
        f"Step {step}, layer {layer}, device {device}: {item.summary['assignments']:,} rows in "
        f"{len(tiles):,} tiles, {item_us:,.1f} us. The grey strip shows its launches."
    )
    if len(tiles) > MAX_BARS:
        bars = _merge_consecutive_tiles(tiles)
        caption += " A core's consecutive tiles of one expert are drawn as one."
    else:
        bounds = tiles[["m0", "m1", "n0", "n1"]].to_numpy().tolist()
        bars = tiles.assign(label=[f"rows {m0}-{m1}, columns {n0}-{n1}" for m0, m1, n0, n1 in bounds])
    expert_traces = _plot_experts(bars, work_item_start_us)
    figure = create_figure(
        [_plot_launches(launches, work_item_start_us, span_us, core_count), *expert_traces],
        x_title="modelled us from the start of the item",
        y_title="cube core",
        height=520,
        barmode="overlay",
        showlegend=len(expert_traces) <= MAX_LEGEND_ENTRIES,
        xaxis_range=[0, span_us],
        yaxis={
            "range": [core_count, -2 - core_count / 16],
            "tickvals": list(range(0, core_count, ceil_div(core_count, 8))),
            "showgrid": False,
        },
    )
    return Chart(title="The slowest item, tile by tile", caption=caption, figure=figure)


def _find_slowest_work_item(run: RunData) -> list[int]:
    """The step, layer and device of the slowest selected item."""
    if len(run.selection.devices) < run.settings["ep"]:
        slowest = run.table("items").nlargest(1, "item_us")[["step", "layer", "device"]]
    else:
        slowest = run.table("layer_times").nlargest(1, "slowest_item_us")[["step", "layer", "slowest_device"]]
    return slowest.iloc[0].tolist()


def _merge_consecutive_tiles(tiles: pd.DataFrame) -> pd.DataFrame:
    """One bar for each sequence of tiles with the same launch, core and expert."""
    keys = tiles[["launch", "core", "expert"]]
    starts_sequence = (keys != keys.shift()).any(axis=1)
    sequences = tiles.groupby(starts_sequence.cumsum())
    bars = sequences.agg(dict.fromkeys(keys.columns, "first") | {"start_us": "min", "end_us": "max"})
    return bars.assign(label=sequences.size().astype(str) + " tiles")


def _plot_experts(bars: pd.DataFrame, work_item_start_us: float) -> list[go.Bar]:
    outline = {"color": "white", "width": 0.6 if len(bars) < 3000 else 0.15}
    traces = []
    groups = bars.groupby(["expert", bars["launch"].astype(str).str.startswith("latent_")])
    for ((expert, is_latent), expert_bars), colour in zip(groups, cycle(_EXPERT_COLOURS)):
        is_shared = expert == SHARED_EXPERT_ID
        dense_name = "latent projections" if is_latent else "shared expert"
        name = dense_name if is_shared else f"expert {expert}"
        traces.append(
            go.Bar(
                base=(expert_bars["start_us"] - work_item_start_us).tolist(),
                x=(expert_bars["end_us"] - expert_bars["start_us"]).to_numpy(),
                y=expert_bars["core"].to_numpy(),
                orientation="h",
                width=0.85,
                name=name,
                marker={"color": _SHARED_EXPERT_COLOUR if is_shared else colour, "line": outline},
                hovertext=[f"{name}: {label}" for label in expert_bars["label"]],
                hovertemplate=_HOVER_TEMPLATE,
            )
        )
    return traces


def _plot_launches(
    launches: pd.DataFrame, work_item_start_us: float, span_us: float, core_count: int
) -> go.Bar:
    """A strip above core 0 with a bar for each launch, labelled where the name fits."""
    names = launches["launch"].tolist()
    times_us = launches["time_us"].to_numpy()
    bar_widths = times_us / span_us
    return go.Bar(
        base=(launches["start_us"] - work_item_start_us).tolist(),
        x=times_us,
        y=[-1.2 - core_count / 32] * len(names),
        orientation="h",
        width=core_count / 20,
        marker={"color": "#d0d7de", "line": {"color": "white", "width": 1.5}},
        text=[
            name if bar_width > _CHARACTER_WIDTH * len(name) else ""
            for name, bar_width in zip(names, bar_widths, strict=True)
        ],
        textposition="inside",
        insidetextanchor="middle",
        textangle=0,
        showlegend=False,
        hovertext=[f"{name}: {time_us:.1f} us" for name, time_us in zip(names, times_us, strict=True)],
        hovertemplate=_HOVER_TEMPLATE,
    )
