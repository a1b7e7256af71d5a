"""The columns of a sweep's table, and the computation of those that compare rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from moe_runner.scaling.points import SweepResult
from moe_runner.timing.components import TimeComponent

MIN_GAIN_PER_DOUBLING = 0.25
"""A series still scales if its throughput grows by this fraction for each doubling of the device count."""

SWEEP_COLUMNS = {
    "series": "The settings other than ep that differ within the sweep; a chart has a line for each",
    "ep": "Devices in the expert-parallel group",
    "chip": "Chip name",
    "quant": "Quantization mode",
    "batch": "Mean tokens of a step, over all devices",
    "placement": "Policy or file name",
    "redundant": "Slots beyond one for each expert, per layer",
    "rebalance_every": "Steps between rebalances; 0 is never",
    "scaling": "strong (the batch is constant) or weak (the batch grows with the devices)",
    "phase": "Label of the steps that the row covers; empty if they have none",
    "feasible": "False if the point cannot run in this phase; its modelled columns are then null",
    "reason": "Why it cannot run; empty if it can",
    "steps": "Steps estimated",
    "tokens": "Tokens of those steps",
    "full_step_us": "Modelled time of a whole step, attention and pauses to move weights included",
    "tpot_us": "Time per output token of a decode step",
    "output_tokens_per_s_per_device": "Output tokens of the decode steps per modelled second and device",
    "time_us": "Modelled time of those steps' MoE layers: the layer times, and pauses to move weights",
    "step_us": "time_us / steps",
    "balanced_step_us": "step_us if all devices were equally busy",
    "layer_us": "time_us per step and traced layer",
    "balanced_layer_us": "layer_us if all devices were equally busy",
    "tokens_per_s": "Tokens through the MoE layers per modelled second",
    "tokens_per_s_per_device": "tokens_per_s / ep",
    "speedup": "MoE throughput over that of the series' smallest feasible ep, in the same phase",
    "scaling_efficiency": "The same for throughput per device",
    "scales": "Whether every increase of ep up to this point raised throughput by 25% per doubling",
    "device_imbalance": "Mean over steps and layers of max/mean assignments over devices",
    "time_imbalance": "The same for modelled item times",
    "busy_share": "Busy time of a cube core / layer time",
    "core_utilization": "Busy time of the cube cores / duration of the matmuls",
    "mac_efficiency": "Time that the useful multiply-accumulates need at peak / layer time",
    **{component.column: f"Of step_us: {component.description}" for component in TimeComponent},
    "move_us": "Of step_us: pauses to move weights",
    **{f"{component}_share": f"Fraction of time_us: {component.description}" for component in TimeComponent},
    "move_share": "Fraction of time_us: pauses to move weights",
    "compute_bound": "Whether the cube cores compute (padding included) for longer than they wait on memory",
    "weights_gib": "Routed and shared experts and latent projections of one device, in all MoE layers",
    "memory_gib": "All weights, buffers, the KV cache of --context tokens per request, and the reserve",
    "hbm_gib": "Memory of the chip",
    "max_context": "Tokens of KV cache per request that fit in addition to everything else",
}
"""Every column of a sweep's DataFrame, in order, with its meaning. Times are modelled.

`step_us`, its components, `balanced_step_us` and the tokens per second are null if a step lacks a MoE layer.
The whole step is also null if the model's attention is not covered.
"""
ROW_KEY = ["phase", "series", "ep"]
"""The columns that identify a row, other than `EXECUTION_KEY`."""
EXECUTION_KEY = ["nodes", "actors"]

EXECUTION_COLUMNS = {
    "nodes": "Ray nodes that executed the point; there is a row for each count",
    "actors": "Core actors on those nodes together; there is a row for each count",
    "executors": "Executors on those nodes together",
    "executed_items": "Items executed",
    "host_seconds": "Measured wall time of executing them in steady state",
    "host_start_seconds": "Measured wall time of set-up: starting the actors, and a task on each executor",
    "host_speedup": "host_seconds at the lowest node and actor count / host_seconds",
    "host_efficiency": "host_speedup / (actors / the lowest actor count)",
    "mismatches": "Tiles and other launches that failed verification",
    "output_digest": "SHA-256 of the executed outputs; the same for every node and actor count",
}
"""The columns that `execute` adds."""


def build_sweep_table(results: Sequence[SweepResult]) -> pd.DataFrame:
    """The rows of `results`, by phase. The index is that of a row's result."""
    rows = [row for result in results for row in result.rows]
    point_indices = [index for index, result in enumerate(results) for _ in result.rows]
    table = pd.DataFrame(rows, columns=list(SWEEP_COLUMNS))
    table = table.astype(
        {"steps": "Int64", "tokens": "Int64", "max_context": "Int64", "compute_bound": "boolean"}
    )
    return add_scaling_columns(table).set_axis(point_indices).sort_values("phase", kind="stable")


def add_scaling_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Compute the columns that compare a point with the others of its series, in the same phase."""
    points = table[table["feasible"]].sort_values("ep", kind="stable")
    points = points.assign(throughput=points["tokens"].astype(float) / points["time_us"])
    series_keys = [points["phase"], points["series"]]
    by_series = points.groupby(series_keys)
    speedup = points["throughput"] / by_series["throughput"].transform("first")
    speedup_over_previous = points["throughput"] / by_series["throughput"].shift()
    doubling_count = np.log2(points["ep"] / by_series["ep"].shift())
    # Both sides are NaN for the first point of a series, which therefore scales.
    has_low_gain = speedup_over_previous < (1 + MIN_GAIN_PER_DOUBLING) ** doubling_count
    scales = (~has_low_gain).groupby(series_keys).cummin()
    return table.assign(
        speedup=speedup,
        scaling_efficiency=speedup * by_series["ep"].transform("first") / points["ep"],
        scales=scales.reindex(table.index, fill_value=False),
    )


def add_execution_columns(
    table: pd.DataFrame, summaries_by_point: Mapping[int, Sequence[dict[str, Any]]]
) -> pd.DataFrame:
    """Add `EXECUTION_COLUMNS`, repeating a point's feasible rows for each of its execution summaries.

    The index of `table` and the keys of `summaries_by_point` are point indices. A point's first summary has
    the fewest nodes and actors.
    """
    rows = []
    for point_index, summaries in summaries_by_point.items():
        baseline = summaries[0]
        for summary in summaries:
            speedup = baseline["host_seconds"]["tasks"] / summary["host_seconds"]["tasks"]
            host_columns = {
                "host_seconds": summary["host_seconds"]["tasks"],
                "host_start_seconds": summary["host_seconds"]["start_up"],
                "host_speedup": speedup,
                "host_efficiency": speedup * baseline["actors"] / summary["actors"],
            }
            rows.append(summary | host_columns | {"point": point_index, "feasible": True})
    executions = pd.DataFrame(rows, columns=["point", "feasible", *EXECUTION_COLUMNS])
    executions = executions.astype(
        dict.fromkeys([*EXECUTION_KEY, "executors", "executed_items", "mismatches"], "Int64")
    )
    table = table.assign(point=table.index).merge(executions, how="left", on=["point", "feasible"])
    return table.drop(columns="point")
