"""The result of `evaluate`, with its text and its charts."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from moe_common.formatting import format_count
from moe_runner.reports.plotting import Chart, create_figure, escape_label
from moe_runner.reports.tabular import align_cells
from moe_workloads.traces.trace import Trace

WORST_EXPERT_COUNT = 5
"""For each mode, in the summary."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    checkpoint: str
    prompts: int
    tokens: int
    ep: int
    perplexity: float
    """Of the unquantized model."""
    modes: pd.DataFrame
    """quant, chip, kl_divergence, top1_agreement, perplexity, layer_error, time_us, memory_gib"""
    layers: pd.DataFrame
    """quant, layer, error, shared_error, routing_agreement"""
    experts: pd.DataFrame
    """quant, layer, expert, tokens, error"""
    trace: Trace
    """The unquantized model's routing, with each prompt as one prefill step."""
    notes: list[str]
    model_errors: list[str]
    """The time model's error, for each mode."""

    @property
    def worst_experts(self) -> pd.DataFrame:
        """The rows of `experts` with the largest errors, by mode."""
        groups = self.experts.groupby("quant", sort=False)
        return pd.concat(
            [rows.nlargest(WORST_EXPERT_COUNT, "error") for _, rows in groups], ignore_index=True
        )

    @property
    def summary(self) -> dict[str, Any]:
        """What `evaluate --json` prints."""
        tables = {"modes": self.modes, "layers": self.layers, "worst_experts": self.worst_experts}
        return {
            **{name: getattr(self, name) for name in ("checkpoint", "prompts", "tokens", "ep", "perplexity")},
            **{
                name: table.astype(object).where(table.notna(), None).to_dict("records")
                for name, table in tables.items()
            },
            "notes": self.notes,
            "model_errors": self.model_errors,
        }

    def __repr__(self) -> str:
        tables = [
            "\n".join(align_cells(table)) for table in (format_mode_table(self), format_worst_table(self))
        ]
        return "\n\n".join([f"{self.checkpoint}\n{describe_scope(self)}.", *tables, MODE_TABLE_LEGEND])


MODE_TABLE_LEGEND = (
    "KL (nats a token) and top-1 compare with the unquantized model. Error is the\n"
    "relative L2 of an MoE block's output. MoE ms and GiB a device are modelled."
)


def describe_scope(evaluation: Evaluation) -> str:
    return (
        f"{format_count(evaluation.tokens, 'token')} in {format_count(evaluation.prompts, 'prompt')}, "
        f"EP{evaluation.ep}, unquantized perplexity {evaluation.perplexity:.2f}"
    )


def format_mode_table(evaluation: Evaluation) -> pd.DataFrame:
    modes = evaluation.modes
    return pd.DataFrame(
        {
            "mode": modes["quant"],
            "KL": modes["kl_divergence"].map("{:.5f}".format),
            "top-1": modes["top1_agreement"].map("{:.1%}".format),
            "perplexity": modes["perplexity"].map("{:.2f}".format),
            "mean error": modes["layer_error"].map("{:.2%}".format),
            "chip": modes["chip"],
            "MoE ms": (modes["time_us"] / 1e3).map("{:,.1f}".format),
            "GiB": modes["memory_gib"].map("{:.2f}".format),
        }
    )


def format_worst_table(evaluation: Evaluation) -> pd.DataFrame:
    layers = evaluation.layers.loc[evaluation.layers.groupby("quant", sort=False)["error"].idxmax()]
    experts = evaluation.worst_experts.drop_duplicates("quant")
    return pd.DataFrame(
        {
            "mode": layers["quant"].tolist(),
            "worst layer": [f"{row.layer}: {row.error:.1%}" for row in layers.itertuples()],
            "worst expert": [
                f"{row['expert']} of layer {row['layer']}: {row['error']:.1%} "
                f"on {format_count(row['tokens'], 'token')}"
                for row in experts.to_dict("records")
            ],
        }
    )


def build_evaluation_charts(evaluation: Evaluation) -> list[Chart]:
    curves = [
        go.Scatter(
            x=rows["layer"],
            y=rows["error"],
            name=quant,
            mode="lines+markers",
            hovertemplate="layer %{x}: %{y:.2%}",
        )
        for quant, rows in evaluation.layers.groupby("quant", sort=False)
    ]
    points = [
        go.Scatter(
            x=[row["time_us"] / 1e3],
            y=[row["kl_divergence"]],
            name=f"{row['quant']} on {escape_label(row['chip'])}",
            mode="markers",
            marker_size=12,
            hovertemplate="%{x:,.1f} ms, %{y:.5f} nats",
        )
        for row in evaluation.modes.to_dict("records")
    ]
    return [
        Chart(
            title="Error of each MoE block",
            caption="Against the unquantized block on the same input, without earlier layers' errors.",
            figure=create_figure(
                curves,
                x_title="layer",
                y_title="relative error (L2)",
                height=420,
                yaxis={"type": "log", "tickformat": ".1%"},
            ),
        ),
        Chart(
            title="Divergence and time",
            caption="The KL divergence is measured. The time is modelled, for the MoE layers of all prompts.",
            figure=create_figure(
                points,
                x_title="modelled ms",
                y_title="KL divergence, nats a token",
                height=420,
                xaxis={"rangemode": "tozero"},
                yaxis={"type": "log", "tickformat": ".2~g"},
            ),
        ),
    ]
