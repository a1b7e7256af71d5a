"""The summary and the aggregated tables of a run, from its counts and its estimated times."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from moe_common.arrays import divide_or_zero
from moe_runner.deployment.workload import Workload
from moe_runner.runs.selection import UNKNOWN_PHASE, Selection
from moe_runner.timing.components import COMPONENT_COLUMNS, TimeComponent
from moe_runner.timing.step import summarize_whole_steps
from moe_runner.timing.trace_times import IMBALANCE_COLUMNS, TraceTimes, summarize_layer_times
from moe_workloads.traces.balance import compute_uniform_imbalance

MAX_PHASES = 8
"""More distinct labels than this are not treated as phases, and a summary does not list them."""

_QUANTILES = {"p50": 0.5, "p90": 0.9, "max": 1.0}


def summarize_run(workload: Workload, times: TraceTimes) -> dict[str, Any]:
    """The modelled metrics of `replay --json`."""
    layer_times = times.layer_times
    phase_groups = layer_times.groupby(layer_times["phase"].replace("", UNKNOWN_PHASE), sort=False)
    phase_summaries = {}
    if phase_groups.ngroups <= MAX_PHASES:
        phase_summaries = {
            phase: _summarize_rows(workload, rows, len(times.devices)) for phase, rows in phase_groups
        }
    vector_sums = times.vector_cores[["busy_us", "scatter_us"]].sum()
    return {
        "provenance": workload.trace.provenance,
        "experts": workload.deployment.model.experts,
        "total_items": len(layer_times) * len(times.devices),
        **_summarize_rows(workload, layer_times, len(times.devices)),
        "vector_core_utilization": float(divide_or_zero(vector_sums["busy_us"], vector_sums["scatter_us"])),
        "phases": phase_summaries,
    }


def add_busy_share(
    record: Mapping[str, Any], tables: Mapping[str, pa.Table]
) -> tuple[Mapping[str, Any], Mapping[str, pa.Table]]:
    """A stored run with `busy_share` in its summaries and tables, derived from its times if it lacks it."""
    summary = record["summary"]
    if "busy_share" in summary:
        return record, tables
    layer_times = tables["layer_times"].to_pandas()
    busy_us = layer_times["busy_us"]
    phase_busy_us = busy_us.groupby(layer_times["phase"].replace("", UNKNOWN_PHASE)).sum()
    phases = {
        phase: metrics | {"busy_share": float(phase_busy_us.get(phase, 0) / metrics["time_us"])}
        for phase, metrics in summary["phases"].items()
    }
    summary = summary | {"busy_share": float(busy_us.sum() / summary["time_us"]), "phases": phases}
    columns = {name: tables[name]["busy_us"].to_numpy() / summary["time_us"] for name in ("cores", "devices")}
    columns["layers"] = build_layer_table(layer_times)["busy_share"].to_numpy()
    extended_tables = {
        name: tables[name].append_column("busy_share", pa.array(values)) for name, values in columns.items()
    }
    return {**record, "summary": summary}, {**tables, **extended_tables}


def build_layer_table(layer_times: pd.DataFrame) -> pd.DataFrame:
    groups = layer_times.groupby("layer")
    step_counts = groups.size()
    slowest_counts = layer_times.groupby(["layer", "slowest_device"]).size().unstack(fill_value=0)
    table = _aggregate_groups(groups)
    table.insert(0, "steps", step_counts)
    table["straggler"] = slowest_counts.idxmax(axis=1)
    table["straggler_share"] = slowest_counts.max(axis=1) / step_counts
    for column in ("expert_imbalance", "device_imbalance"):
        for suffix, quantile in _QUANTILES.items():
            table[f"{column}_{suffix}"] = groups[column].quantile(quantile)
    return table.reset_index()


def build_step_table(layer_times: pd.DataFrame) -> pd.DataFrame:
    groups = layer_times.groupby("step", sort=False)
    table = groups.agg(phase=("phase", "first"), layers=("layer", "size"), tokens=("tokens", "max"))
    return table.join(_aggregate_groups(groups)).reset_index()


def build_expert_table(workload: Workload, selection: Selection) -> pd.DataFrame:
    """A row for each layer and expert that is on a selected device during a selected step."""
    trace = workload.trace
    expert_ids = np.arange(trace.experts)
    layer_tables = []
    for layer_index in np.flatnonzero(selection.pairs.any(axis=0)):
        step_indices = np.flatnonzero(selection.pairs[:, layer_index])
        periods = [workload.periods[index] for index in np.unique(workload.period_indices[step_indices])]
        slot_experts = [period.placement.experts[layer_index, selection.devices] for period in periods]
        counts = trace.counts[step_indices, layer_index]
        counts = counts[counts.any(axis=1)]  # a step without tokens has no relative load
        relative_loads = counts / counts.mean(axis=1, keepdims=True)
        is_hottest = counts == counts.max(axis=1, keepdims=True)
        columns = {
            "layer": trace.layer_ids[layer_index],
            "expert": expert_ids,
            "assignments": counts.sum(axis=0, dtype=np.int64),
            "load": divide_or_zero(relative_loads.sum(axis=0), len(counts)),
            "hottest_share": divide_or_zero(is_hottest.sum(axis=0), len(counts)),
            "empty_share": 1 - divide_or_zero((counts > 0).sum(axis=0), len(counts)),
        }
        layer_tables.append(pd.DataFrame(columns)[np.isin(expert_ids, slot_experts)])
    return pd.concat(layer_tables, ignore_index=True)


def _summarize_rows(
    workload: Workload, layer_times: pd.DataFrame, selected_device_count: int
) -> dict[str, Any]:
    """The metrics that a summary has both for the run and for each phase."""
    model = workload.deployment.model
    summary = summarize_layer_times(layer_times)
    has_all_layers = len(layer_times) == summary["steps"] * len(model.moe_layers)
    assignment_counts = layer_times["tokens"].to_numpy() * model.top_k
    return summary | {
        **summarize_whole_steps(workload, layer_times, selected_device_count),
        "step_us": summary["step_us"] if has_all_layers else None,
        "uniform_expert_imbalance": compute_uniform_imbalance(assignment_counts, model.experts, model.top_k),
        "uniform_device_imbalance": compute_uniform_imbalance(
            assignment_counts, model.experts, model.top_k, workload.device_count
        ),
    }


def _aggregate_groups(groups: Any) -> pd.DataFrame:
    """Sums, ratios and mean imbalances for each group of `layer_times` rows."""
    sums = groups[["assignments", "time_us", "balanced_us", "busy_us", "matmul_us", *COMPONENT_COLUMNS]].sum()
    table: pd.DataFrame = sums[["assignments", "time_us", "balanced_us"]].assign(
        busy_share=divide_or_zero(sums["busy_us"], sums["time_us"]),
        core_utilization=divide_or_zero(sums["busy_us"], sums["matmul_us"]),
        mac_efficiency=divide_or_zero(sums[TimeComponent.COMPUTE.column], sums["time_us"]),
    )
    return table.join([groups[list(IMBALANCE_COLUMNS)].mean(), sums[list(COMPONENT_COLUMNS)]])
