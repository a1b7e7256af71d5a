"""The result of `plan`, as text, JSON and charts."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from moe_common.arrays import ceil_div
from moe_common.formatting import format_count
from moe_runner.reports.plotting import Chart, create_figure
from moe_runner.reports.tabular import align_cells
from moe_runner.scaling.planner import THROUGHPUT

MAX_TERMINAL_POINTS = 10
NEAR_BEST_MARGIN = 0.05


@dataclass(frozen=True, repr=False)
class ClusterPlan:
    settings: dict[str, Any]
    candidates: pd.DataFrame
    """Rows of `PLAN_COLUMNS`, which all fit in memory."""
    best: dict[str, Any] | None
    """The candidate with the most tokens per device that meets the target; None if none does."""
    closest: dict[str, Any] | None
    """Only without `best`: the candidate with the lowest `tpot_ms`, if any fits in memory."""
    launch_flags: str | None
    """Of `best`."""
    model_error: str
    notes: tuple[str, ...]
    memory_error: str | None = None
    """Why the largest cluster does not fit, if there are no candidates."""

    @property
    def frontier(self) -> pd.DataFrame:
        return self.candidates[self.candidates["on_frontier"].astype(bool)]

    def to_dict(self) -> dict[str, Any]:
        """The object that `moe-runner plan --json` prints."""
        return self.settings | {
            "best": self.best,
            "closest": self.closest,
            "candidates": self.candidates.to_dict("records"),
            "launch_flags": self.launch_flags,
            "model_error": self.model_error,
            "findings": list_plan_findings(self),
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        return "\n".join([format_plan_title(self), *list_plan_findings(self)])


def format_plan_title(plan: ClusterPlan) -> str:
    return "{model} on {chip}, {quant}, {server}, context {context:,}, target {tpot_ms:g} ms".format_map(
        plan.settings
    )


def list_plan_findings(plan: ClusterPlan) -> list[str]:
    if plan.best is None:
        failure = f"Nothing meets {plan.settings['tpot_ms']:g} ms a token"
        if plan.closest is None:
            return [f"{failure}: no deployment fits in memory. {plan.memory_error}"]
        return [f"{failure}. Closest: {_describe_point(plan.closest)}"]
    findings = [f"Best: {_describe_point(plan.best)}"]
    candidates = plan.candidates[plan.candidates["meets_target"]]
    candidates = candidates.sort_values(["ep", THROUGHPUT], ascending=[True, False])
    smallest = candidates.iloc[0]
    near_best = candidates[candidates[THROUGHPUT] >= (1 - NEAR_BEST_MARGIN) * plan.best[THROUGHPUT]].iloc[0]
    if smallest["ep"] < near_best["ep"] < plan.best["ep"]:
        findings.append(f"{near_best['ep']} devices come within {NEAR_BEST_MARGIN:.0%} of that rate.")
    if smallest["ep"] < plan.best["ep"]:
        findings.append(
            f"The smallest cluster that meets the target has {format_count(smallest['ep'], 'device')}, at "
            f"{smallest[THROUGHPUT]:,.0f} tokens/s a device."
        )
    return findings


def format_candidate_table(candidates: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "devices": candidates["ep"],
            "TP": candidates["attention_tp"],
            "requests": candidates["requests"].map("{:,}".format),
            "extra": candidates["redundant"],
            "draft": candidates["draft_tokens"],
            "ms/token": candidates["tpot_ms"].map("{:,.1f}".format),
            "tok/s/dev": candidates[THROUGHPUT].map("{:,.0f}".format),
            "GiB": candidates["memory_gib"].map("{:.0f}".format),
            "limit": candidates["limit"],
            "mostly": candidates["largest_part"],
        }
    )


def format_frontier_lines(plan: ClusterPlan) -> list[str]:
    """Evenly spaced points of the frontier, and the best point."""
    frontier = plan.frontier
    stride = ceil_div(len(frontier), MAX_TERMINAL_POINTS - 2)
    is_shown = pd.Series(range(len(frontier)), frontier.index) % stride == 0
    is_shown.iloc[-1] = True
    if plan.best is not None:
        is_shown |= frontier["tpot_ms"] == plan.best["tpot_ms"]
    return list(align_cells(format_candidate_table(frontier[is_shown]).astype(str)))


def select_best_by_device_count(plan: ClusterPlan) -> pd.DataFrame:
    candidates = plan.candidates[plan.candidates["meets_target"].astype(bool)]
    return candidates.sort_values(THROUGHPUT).drop_duplicates("ep", keep="last").sort_values("ep")


def build_plan_charts(plan: ClusterPlan) -> list[Chart]:
    if plan.candidates.empty:
        return []

    def plot_points(points: pd.DataFrame, x_column: str, name: str, mode: str, **style: Any) -> go.Scatter:
        descriptions = [
            _describe_point(point).replace(": ", "<br>").replace("; ", "<br>")
            for point in points.to_dict("records")
        ]
        return go.Scatter(
            x=points[x_column],
            y=points[THROUGHPUT],
            name=name,
            mode=mode,
            hovertext=descriptions,
            hoverinfo="text",
            **style,
        )

    curves = [
        plot_points(plan.frontier, "tpot_ms", "frontier", "lines+markers"),
        plot_points(
            plan.candidates.drop(plan.frontier.index),
            "tpot_ms",
            "other candidates",
            "markers",
            marker_color="#8c8c8c",
        ),
    ]
    if plan.best is not None:
        curves.append(
            plot_points(
                pd.DataFrame([plan.best]),
                "tpot_ms",
                "best",
                "markers",
                marker={"size": 14, "color": "#D55E00"},
            )
        )
    y_title = "output tokens/s a device"
    frontier = create_figure(
        curves,
        x_title="modelled ms an output token",
        y_title=y_title,
        height=420,
        xaxis_rangemode="tozero",
        yaxis_rangemode="tozero",
    )
    frontier.add_vline(plan.settings["tpot_ms"], line_dash="dash", annotation_text="target")
    charts = [
        Chart(
            "Latency and throughput",
            "On the frontier, more throughput costs latency.",
            frontier,
        )
    ]
    if plan.best is not None:
        points = select_best_by_device_count(plan)
        x_axis = {"type": "log", "tickvals": points["ep"].tolist()}
        figure = create_figure(
            [plot_points(points, "ep", "best", "lines+markers")],
            x_title="devices",
            y_title=y_title,
            height=340,
            xaxis=x_axis,
            yaxis_rangemode="tozero",
        )
        charts.append(
            Chart("Cluster size", "The best point of each device count that meets the target.", figure)
        )
    return charts


def _describe_point(point: dict[Any, Any]) -> str:
    return (
        f"{format_count(point['ep'], 'device')}, {format_count(point['requests'], 'request')}, attention TP "
        f"{point['attention_tp']}, {format_count(point['redundant'], 'redundant expert')}, "
        f"{format_count(point['draft_tokens'], 'draft token')}: {point['tpot_ms']:,.1f} ms a token and "
        f"{point[THROUGHPUT]:,.0f} output tokens/s a device; a step takes {point['full_step_ms']:,.1f} ms, "
        f"{point['moe_ms']:,.1f} of them in the MoE layers; {point['memory_gib']:.1f} GiB a device; "
        f"limited by {point['limit']}."
    )
