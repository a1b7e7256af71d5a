"""Estimates one point of a sweep: its placement and modelled metrics, or the reason why it cannot run."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from moe_common.arrays import BoolArray, ceil_div
from moe_common.errors import InputError
from moe_runner.deployment.batches import build_batches
from moe_runner.deployment.deployment import Deployment, make_deployment
from moe_runner.deployment.memory import GIB, estimate_device_memory
from moe_runner.deployment.placement import Placement
from moe_runner.deployment.serving import ServingOptions, make_serving
from moe_runner.deployment.slots import compute_slots_per_device
from moe_runner.deployment.workload import Workload
from moe_runner.placement.phases import list_phases
from moe_runner.placement.policies import POLICIES, Planner
from moe_runner.placement.rebalance import plan_rebalancing
from moe_runner.placement.resolution import resolve_placement
from moe_runner.placement.traffic import Traffic, TrainTestSplit, load_traffic, split_by_holdout
from moe_runner.scaling.batches import Batch, resample_phases
from moe_runner.scaling.grid import SweepPoint
from moe_runner.timing.step import STEP_METRICS, summarize_whole_steps
from moe_runner.timing.trace_times import TraceTimes, estimate_workload_times
from moe_workloads.limits import MAX_STEP_TOKENS
from moe_workloads.loading import ReadOptions
from moe_workloads.models import Model
from moe_workloads.traces.trace import Trace

SUMMARY_COLUMNS = (
    "steps",
    "tokens",
    "device_imbalance",
    "time_imbalance",
    "busy_share",
    "core_utilization",
    "mac_efficiency",
)
"""Copied from the summary of a point's `TraceTimes`."""


@dataclass(frozen=True)
class SweepConfig:
    """The settings that are common to all points."""

    trace: Trace
    model: Model
    step_count: int | None
    holdout: float | None
    """The fraction of the steps to estimate, after fitting placements to the rest; None estimates all."""
    objective: str
    replica_rule: str | None
    capacity: int | None
    serving_options: ServingOptions
    seed: int

    def make_deployment(self, point: SweepPoint, placement: Placement | None = None) -> Deployment:
        serving = make_serving(placement.server if placement else None, **self.serving_options)
        serving.check_device_count(point.ep)
        return make_deployment(self.model, point.chip, point.quant, self.capacity, serving=serving)

    def load_split(self, batch: Batch | None) -> TrainTestSplit:
        read_options = ReadOptions(batch=None if isinstance(batch, tuple) else batch, steps=self.step_count)
        traffic = load_traffic(self.trace, self.model, self.seed, read_options)
        if isinstance(batch, tuple):
            sample_trace = partial(resample_phases, batch)
            traffic = replace(
                traffic, trace=sample_trace(traffic.source, self.seed), sample_trace=sample_trace
            )
        if self.holdout is None:
            return TrainTestSplit(train=traffic, test=traffic, test_description=traffic.describe_size())
        return split_by_holdout(traffic, self.holdout)


@dataclass(frozen=True)
class SweepResult:
    point: SweepPoint
    rows: list[dict[str, Any]]
    """One for each phase. Keys are among `SWEEP_COLUMNS`."""
    placement: Placement | None = None
    """None if the point cannot run in any phase."""
    notes: tuple[str, ...] = ()


def estimate_point(
    config: SweepConfig, point: SweepPoint, split: TrainTestSplit | None = None
) -> SweepResult:
    """One placement serves all phases; each is then estimated, and checked for memory, on its own steps.

    `split` is `config.load_split(point.batch)`; pass it to reuse it for several points.
    """
    split = split or config.load_split(point.batch)
    trace = split.test.trace
    estimates = [_PhaseEstimate(config, point, trace, phase) for phase in list_phases(trace)]
    rows = [estimate.row for estimate in estimates]
    try:
        _check_trace_length(config, point, trace)
        deployment = config.make_deployment(point)
        if point.placement in POLICIES:
            slot_count = compute_slots_per_device(config.model.experts, point.ep, point.redundant)
            for estimate in estimates:  # fails before a long search
                estimate.check_memory(deployment, slot_count, max_row_count=0)
            if not any(row["feasible"] for row in rows):
                return SweepResult(point, rows)
            placement = _fit_placement(config, point, deployment, split.train)
        else:
            placement = resolve_placement(point.placement, trace, config.model, point.ep)
            for row in rows:
                row["redundant"] = placement.count_redundant_replicas(config.model.experts)
        workload = _build_workload(config, point, trace, placement)
    except InputError as error:
        for estimate in estimates:
            estimate.reject(str(error))
        return SweepResult(point, rows)
    for estimate in estimates:
        estimate.add_times(workload)
    if not any(row["feasible"] for row in rows):
        return SweepResult(point, rows)
    return SweepResult(point, rows, placement, notes=(*placement.notes, *deployment.notes))


class _PhaseEstimate:
    """Builds the `row` of one point and phase. It is feasible until it is rejected."""

    def __init__(self, config: SweepConfig, point: SweepPoint, trace: Trace, phase: str) -> None:
        self.step_mask: BoolArray = trace.phases == phase
        self.steps = trace.select_steps(self.step_mask)
        self.device_count = point.ep
        token_counts = ceil_div(self.steps.counts.sum(axis=2, dtype=np.int64).max(axis=1), config.model.top_k)
        self.row = vars(point) | {
            "phase": phase,
            "chip": point.chip.name,
            "batch": round(token_counts.mean()),
            "placement": Path(point.placement).name,
            "feasible": True,
            "reason": "",
            "hbm_gib": point.chip.hbm_bytes / GIB,
        }
        if isinstance(point.batch, tuple) and (batch := dict(point.batch)[phase]) > MAX_STEP_TOKENS:
            self.row["batch"] = batch
            self.reject(f"its batch of {batch:,} tokens exceeds {MAX_STEP_TOKENS:,}; give a smaller --batch")

    def reject(self, reason: str) -> None:
        if self.row["feasible"]:
            self.row.update(feasible=False, reason=reason)

    def check_memory(self, deployment: Deployment, slot_count: int, max_row_count: int) -> None:
        """Also sets the memory columns, so that a point that does not fit reports them."""
        batches = build_batches(self.steps, deployment.model.top_k, self.device_count, deployment.serving)
        memory = estimate_device_memory(deployment, slot_count, batches, max_row_count)
        self.row["weights_gib"] = memory.moe_weight_bytes / GIB
        self.row["memory_gib"] = memory.used_bytes / GIB
        self.row["max_context"] = memory.kv_room_tokens // max(int(batches.group_request_counts.max()), 1)
        if memory.capacity_error:
            self.reject(memory.capacity_error)

    def add_times(self, workload: Workload) -> None:
        if not self.row["feasible"]:
            return
        try:
            times = estimate_workload_times(workload, workload.trace.recorded & self.step_mask[:, None])
        except InputError as error:  # a device's rows exceed --capacity
            self.reject(str(error))
            return
        self.check_memory(workload.deployment, workload.slot_count, int(times.work_item_row_counts.max()))
        if self.row["feasible"]:
            self.row.update(_compute_time_columns(workload, times))


def rebuild_workload(config: SweepConfig, result: SweepResult, placement: Placement) -> Workload:
    """The workload of the feasible phases. `result` omits it, because it contains the trace."""
    point = result.point
    trace = config.load_split(point.batch).test.trace
    is_feasible = np.isin(trace.phases, [row["phase"] for row in result.rows if row["feasible"]])
    trace = replace(trace, recorded=trace.recorded & is_feasible[:, None])
    return _build_workload(config, point, trace, placement)


def _build_workload(config: SweepConfig, point: SweepPoint, trace: Trace, placement: Placement) -> Workload:
    deployment = config.make_deployment(point, placement)
    periods = plan_rebalancing(trace, deployment, placement, point.rebalance_every or None)
    return Workload(trace, deployment, periods, config.replica_rule or placement.replica_rule)


def _check_trace_length(config: SweepConfig, point: SweepPoint, test_trace: Trace) -> None:
    if point.rebalance_every >= test_trace.steps:
        raise InputError(
            f"it would never rebalance, as the estimated step count is {test_trace.steps:,}; "
            "lower --rebalance-every, or give a longer trace"
        )
    routes = config.trace.routes
    if (
        config.trace.summed
        and routes is not None
        and isinstance(point.batch, int)
        and point.batch > len(routes)
    ):
        raise InputError(f"the trace's {len(routes):,} tokens do not fill one batch of {point.batch:,}")


def _fit_placement(
    config: SweepConfig, point: SweepPoint, deployment: Deployment, train: Traffic
) -> Placement:
    planner = Planner(
        deployment=deployment,
        device_count=point.ep,
        redundant_count=point.redundant,
        objective=config.objective,
        replica_rule=config.replica_rule or "even",
        seed=config.seed,
    )
    return planner.fit_placement(point.placement, train)


def _compute_time_columns(workload: Workload, times: TraceTimes) -> dict[str, Any]:
    """`times` covers one phase. The per-step columns are omitted if one of its steps lacks a MoE layer."""
    summary = times.compute_summary()
    step_count, pair_count = summary["steps"], len(times.layer_times)
    # Rebalancing counts the steps of all phases, so each step accounts for an equal part of the pauses.
    move_us = sum(period.move_us for period in workload.periods) * step_count / workload.trace.steps
    time_us = summary["time_us"] + move_us
    component_us = {name: fraction * summary["time_us"] for name, fraction in summary["breakdown"].items()}
    component_us["move"] = move_us
    columns = {
        **{name: summary[name] for name in SUMMARY_COLUMNS},
        **{f"{name}_share": value / time_us for name, value in component_us.items()},
        "time_us": time_us,
        "layer_us": time_us / pair_count,
        "balanced_layer_us": summary["balanced_us"] / pair_count,
        "compute_bound": component_us["compute"] + component_us["padding"] > component_us["memory"],
    }
    if pair_count < step_count * len(workload.deployment.model.moe_layers):
        return columns
    tokens_per_s = summary["tokens"] / time_us * 1e6
    whole_steps = summarize_whole_steps(workload, times.layer_times, workload.device_count)
    return columns | {
        **{name: whole_steps[name] for name in STEP_METRICS if whole_steps[name] is not None},
        **{f"{name}_us": value / step_count for name, value in component_us.items()},
        "step_us": time_us / step_count,
        "balanced_step_us": summary["balanced_us"] / step_count,
        "tokens_per_s": tokens_per_s,
        "tokens_per_s_per_device": tokens_per_s / workload.device_count,
    }
