"""Statistics of a trace's counts: imbalance by phase and by layer, hot and dead experts, and drift."""

from typing import Any

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_workloads.traces.balance import compute_imbalance, compute_mean_imbalance, compute_uniform_imbalance
from moe_workloads.traces.trace import Trace

TableRows = list[dict[str, Any]]
MAX_HOT_EXPERTS = 10
MAX_DRIFT_WINDOWS = 8


def summarize_balance(trace: Trace, ep: int) -> dict[str, Any]:
    """Imbalance within steps, of the totals, and under uniform routing (None if top-k is unknown)."""
    assignments = trace.counts.sum(axis=2)
    totals = trace.totals

    def compute_baseline(bin_count: int) -> float | None:
        if not trace.top_k:
            return None
        return compute_uniform_imbalance(assignments, trace.experts, trace.top_k, bin_count)

    return {
        "assignments": int(assignments.sum()),
        "expert_imbalance": compute_mean_imbalance(trace.counts),
        "device_imbalance": compute_mean_imbalance(_compute_device_loads(trace.counts, ep)),
        "totals_expert_imbalance": compute_mean_imbalance(totals),
        "totals_device_imbalance": compute_mean_imbalance(_compute_device_loads(totals, ep)),
        "uniform_expert_imbalance": compute_baseline(trace.experts),
        "uniform_device_imbalance": compute_baseline(ep),
    }


def summarize_phases(trace: Trace, ep: int) -> TableRows:
    """One row per phase, in order of first appearance."""
    rows = []
    phases = np.where(trace.phases == "", "unknown", trace.phases)
    for phase in dict.fromkeys(phases.tolist()):
        is_in_phase = phases == phase
        phase_trace = trace if is_in_phase.all() else trace.select_steps(is_in_phase)
        tokens_per_step = None
        if trace.top_k:
            tokens_per_step = float(phase_trace.counts.sum(axis=2).max(axis=1).mean() / trace.top_k)
        rows.append(
            {
                "phase": phase,
                "steps": phase_trace.steps,
                "tokens_per_step": tokens_per_step,
                **summarize_balance(phase_trace, ep),
            }
        )
    return rows


def summarize_layers(trace: Trace, ep: int) -> TableRows:
    """One row per layer: the mean and percentiles of its imbalance, and its hottest and dead experts."""
    expert_imbalances = compute_imbalance(trace.counts)
    device_loads = _compute_device_loads(trace.counts, ep)
    rows = []
    for layer_index, totals in enumerate(trace.totals):
        imbalances = expert_imbalances[:, layer_index]
        imbalances = imbalances[~np.isnan(imbalances)] if totals.any() else np.ones(1)
        p50, p90, p99, maximum = np.percentile(imbalances, [50, 90, 99, 100]).tolist()
        rows.append(
            {
                "layer": int(trace.layer_ids[layer_index]),
                "expert_imbalance": float(imbalances.mean()),
                "p50": p50,
                "p90": p90,
                "p99": p99,
                "max": maximum,
                "device_imbalance": compute_mean_imbalance(device_loads[:, layer_index]),
                "totals_expert_imbalance": compute_mean_imbalance(totals),
                "hottest_expert": int(totals.argmax()),
                "dead_experts": np.flatnonzero(totals == 0).tolist(),
            }
        )
    return rows


def find_hot_experts(trace: Trace) -> TableRows:
    """The experts with the highest load relative to their layer's mean.

    `hottest_in` is the fraction of nonempty steps in which the expert has the highest load of its layer.
    """
    totals = trace.totals
    relative_loads = totals * trace.experts / np.maximum(totals.sum(axis=1, keepdims=True), 1)
    row_count = min(MAX_HOT_EXPERTS, int(np.count_nonzero(totals)))
    rows = []
    for flat_index in np.argsort(-relative_loads, axis=None, kind="stable")[:row_count]:
        layer_index, expert = divmod(int(flat_index), trace.experts)
        max_counts = trace.counts[:, layer_index].max(axis=1)
        is_hottest = trace.counts[:, layer_index, expert] == max_counts
        rows.append(
            {
                "layer": int(trace.layer_ids[layer_index]),
                "expert": expert,
                "tokens": int(totals[layer_index, expert]),
                "times_mean": float(relative_loads[layer_index, expert]),
                "hottest_in": float(is_hottest[max_counts > 0].mean()),
            }
        )
    return rows


def measure_drift(trace: Trace) -> TableRows:
    """The change in load fractions over consecutive windows of the most frequent phase.

    `shift` is the fraction of assignments that would have to change expert to match the first window (total
    variation distance, averaged over layers). `noise` is the expected shift from sampling noise alone.
    """
    phases, step_counts = np.unique(trace.phases, return_counts=True)
    step_indices = np.flatnonzero(trace.phases == phases[step_counts.argmax()])
    if len(step_indices) < 2:
        return []
    rows = []
    first_loads = None
    for window in np.array_split(step_indices, min(MAX_DRIFT_WINDOWS, len(step_indices))):
        counts = trace.counts[window]
        loads = counts.sum(axis=0)
        if first_loads is None:
            first_loads = loads
            shift = noise = 0.0
        else:
            shift, noise = _compare_loads(loads, first_loads, trace.top_k or 1)
        rows.append(
            {
                "first_step": int(trace.step_ids[window[0]]),
                "last_step": int(trace.step_ids[window[-1]]),
                "expert_imbalance": compute_mean_imbalance(counts),
                "shift": shift,
                "noise": noise,
            }
        )
    return rows


def _compare_loads(loads: SignedIntArray, first_loads: SignedIntArray, top_k: int) -> tuple[float, float]:
    """(shift, noise) between two windows' loads [layers, experts], over the layers with tokens in both."""
    has_tokens = loads.any(axis=1) & first_loads.any(axis=1)
    if not has_tokens.any():
        return 0.0, 0.0
    loads = loads[has_tokens]
    first_loads = first_loads[has_tokens]
    totals = loads.sum(axis=1, keepdims=True)
    first_totals = first_loads.sum(axis=1, keepdims=True)
    shift = np.abs(loads / totals - first_loads / first_totals).sum(axis=1).mean() / 2
    pooled_fractions = (loads + first_loads) / (totals + first_totals)
    variance = pooled_fractions * (1 - pooled_fractions * top_k).clip(min=0) * (1 / totals + 1 / first_totals)
    noise = np.sqrt(variance / (2 * np.pi)).sum(axis=1).mean()
    return float(shift), float(noise)


def _compute_device_loads(counts: SignedIntArray, ep: int) -> SignedIntArray:
    """Assignments [..., ep] of `counts` [..., experts] under contiguous placement."""
    return np.asarray(counts.reshape(*counts.shape[:-1], ep, -1).sum(axis=-1))
