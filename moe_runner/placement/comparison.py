"""Scores several placements on the same steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from moe_common.arrays import FloatArray, IntArray
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import Placement, PlacementPeriod, compute_group_sizes
from moe_runner.deployment.workload import Workload
from moe_runner.placement.limits import extend_capacity
from moe_runner.timing.step import summarize_whole_steps
from moe_runner.timing.trace_times import estimate_workload_times
from moe_workloads.traces.balance import compute_mean_imbalance
from moe_workloads.traces.trace import Trace

# Row labels of the comparison table, other than policy names. Users' scripts match them.
PERFECT_BALANCE_LABEL = "perfect balance"
NO_REPLICAS_LABEL = "eplb without copies"
CONTIGUOUS_REPLICAS_LABEL = "contiguous with copies"
SEPARATE_FIT_LABEL = "fitted to this traffic"

MIN_SIGNIFICANT_SAVING = 0.02
"""A smaller saving is within the error of the time model."""


@dataclass(frozen=True)
class Saving:
    fraction: float
    """Of the baseline's cost; negative if the placement costs more."""
    error_margin: float
    """Twice the standard error of `fraction` over the steps."""

    @property
    def is_significant(self) -> bool:
        return self.fraction > max(MIN_SIGNIFICANT_SAVING, self.error_margin)


@dataclass(frozen=True)
class PlacementScores:
    """The results of several placements on one set of steps. The first placement is the baseline."""

    table: pd.DataFrame
    """A row for each placement, and one for perfect balance; see `Plan.comparison`."""
    step_costs: dict[str, FloatArray]
    """[steps] by label: time in us, or without times the sum over layers of the busiest device's rows."""
    has_times: bool

    @property
    def has_whole_steps(self) -> bool:
        return bool(self.table["full_step_ms"].notna().all())

    def compute_reported_saving(self, label: str, baseline_label: str) -> float:
        """The saved fraction of the whole step if there is one, or else of the costs."""
        if not self.has_times:
            return self.compute_saving(label, baseline_label).fraction
        times = self.table.set_index("placement")["full_step_ms" if self.has_whole_steps else "layer_ms"]
        return float(1 - times[label] / times[baseline_label])

    def compute_saving(self, label: str, baseline_label: str) -> Saving:
        baseline_costs = self.step_costs[baseline_label]
        savings = baseline_costs - self.step_costs[label]
        total_cost = max(baseline_costs.sum(), 1e-12)
        fraction = savings.sum() / total_cost
        step_count = len(savings)
        residuals = savings - fraction * baseline_costs
        standard_error = residuals.std() * step_count / np.sqrt(max(step_count - 1, 1)) / total_cost
        return Saving(float(fraction), error_margin=float(2 * standard_error))


def score_placements(
    placements: Mapping[str, Placement],
    train_traces: Mapping[str, Trace],
    test_trace: Trace,
    deployment: Deployment,
) -> PlacementScores:
    """Score each placement under its own replica rule. Both mappings are keyed by row label.

    A summed `test_trace` has no times, and a partial one has no `step_ms`.
    """
    has_times = not test_trace.summed
    rows, total_us, balanced_us, whole_steps = [], [], [], []
    step_costs = {}
    for label, placement in placements.items():
        train_rows = _compute_device_rows(train_traces[label], placement)
        test_rows = _compute_device_rows(test_trace, placement)
        if has_times:
            extended = extend_capacity(deployment, int(test_rows.max()))
            period = PlacementPeriod(slice(0, test_trace.steps), placement)
            workload = Workload(test_trace, extended, [period], placement.replica_rule)
            times = estimate_workload_times(workload)
            whole_steps.append(summarize_whole_steps(workload, times.layer_times, placement.device_count))
            total_us.append(times.time_us)
            step_costs[label] = times.layer_times.groupby("step")["time_us"].sum().to_numpy()
            balanced_us.append(times.layer_times["balanced_us"].to_numpy())
        else:
            step_costs[label] = test_rows.max(axis=2).sum(axis=1).astype(np.float64)
        rows.append(
            {
                "placement": label,
                "redundant": placement.count_redundant_replicas(test_trace.experts),
                "fitted_imbalance": compute_mean_imbalance(train_rows),
                "imbalance": compute_mean_imbalance(test_rows),
                "slowest_tokens": test_rows.max(axis=2)[test_trace.recorded].mean(),
            }
        )
    rows.append(
        {
            "placement": PERFECT_BALANCE_LABEL,
            "fitted_imbalance": 1.0,
            "imbalance": 1.0,
            "slowest_tokens": test_rows.mean(axis=2)[test_trace.recorded].mean(),
        }
    )
    table = pd.DataFrame(rows).astype({"redundant": "Int64"})
    total_ms = np.full(len(table), np.nan)
    if has_times:
        # Replicas add work, so each layer of perfect balance uses the placement that has the least.
        total_ms = np.array([*total_us, np.min(balanced_us, axis=0).sum()]) / 1e3
    table["step_ms"] = np.nan if test_trace.partial else total_ms / test_trace.steps
    table["layer_ms"] = total_ms / test_trace.recorded.sum()
    table["saving"] = 1 - total_ms / total_ms[0]
    return PlacementScores(_add_whole_steps(table, whole_steps), step_costs, has_times)


def _add_whole_steps(table: pd.DataFrame, summaries: list[dict[str, Any]]) -> pd.DataFrame:
    """`summaries` are those of the placements, if they have times. The last row is perfect balance."""
    if not summaries or summaries[0]["full_step_us"] is None:
        return table.assign(full_step_ms=np.nan, tpot_ms=np.nan, full_step_saving=np.nan)
    full_step_ms = [summary["full_step_us"] / 1e3 for summary in summaries]
    full_step_ms.append(
        full_step_ms[0] * (1 - _compute_moe_fraction(summaries[0]) * table["saving"].iloc[-1])
    )
    relative_times = np.array(full_step_ms) / full_step_ms[0]
    tpot_ms = [(summary["tpot_us"] or np.nan) / 1e3 for summary in summaries]
    return table.assign(
        full_step_ms=full_step_ms,
        tpot_ms=[*tpot_ms, tpot_ms[0] * relative_times[-1]],
        full_step_saving=1 - relative_times,
    )


def _compute_moe_fraction(summary: dict[str, Any]) -> float:
    parts = summary["step_parts"]
    return float(parts["moe"] / (summary["full_step_us"] - parts["calibration"]))


def _compute_device_rows(trace: Trace, placement: Placement) -> IntArray:
    """Row counts [steps, layers, devices]."""
    layer_rows = [
        compute_group_sizes(trace.counts[:, layer_index], layout, placement.replica_rule).sum(axis=2)
        for layer_index, layout in enumerate(placement.experts)
    ]
    return np.stack(layer_rows, axis=1)
