"""Heuristics that detect incomplete or misinterpreted counts."""

from dataclasses import replace

import numpy as np

from moe_common.arrays import BoolArray
from moe_workloads.limits import MAX_SINGLE_STEP_ASSIGNMENTS, MAX_STEP_TOKENS
from moe_workloads.traces.routes import MIN_DUMMY_TOKENS
from moe_workloads.traces.trace import Trace

_ASSUMED_TOP_K = 8


def annotate_anomalies(trace: Trace) -> Trace:
    """Add a note for each anomaly, and mark the trace as summed if a step exceeds `MAX_STEP_TOKENS`."""
    assignments = trace.counts.sum(axis=2)
    notes = []
    if not trace.experts_known:
        notes.append(f"Inferred {trace.experts} experts from the highest id; --model sets the actual count.")
    if not assignments.any():
        notes.append("Warning: the trace routes no tokens.")
    if not trace.recorded.all():
        notes.append(
            f"{(~trace.recorded).sum():,} of {trace.recorded.size:,} (step, layer) pairs are missing: "
            "results cover the other pairs, not complete steps."
        )
    if not trace.summed and assignments.max() > MAX_STEP_TOKENS * (trace.top_k or _ASSUMED_TOP_K):
        trace = replace(trace, summed=True)
        notes.append(
            f"A step with {assignments.max():,} assignments per layer is too large for a batch; "
            "interpreted it as a sum of steps."
        )
    if trace.top_k and not trace.summed:
        max_counts = trace.counts.max(axis=2).astype(np.int64)
        is_inconsistent = (assignments % trace.top_k > 0) | (max_counts * trace.top_k > assignments)
        if is_inconsistent.any():
            notes.append(
                f"Warning: in {is_inconsistent.sum():,} of {is_inconsistent.size:,} (step, layer) pairs the "
                f"counts cannot come from an integer number of tokens with {trace.top_k} distinct experts "
                "each. Possible causes are dropped tokens, a missing rank or another model."
            )
    return trace.add_notes(*notes)


def find_dummy_steps(trace: Trace) -> BoolArray:
    """Mask [steps] of steps with at least `MIN_DUMMY_TOKENS` tokens, all with one route in each layer."""
    max_counts = trace.counts.max(axis=2).astype(np.int64)
    assignments = trace.counts.sum(axis=2)
    # A cheap filter first, so that only candidate steps need another pass over the counts.
    max_route_size = min(16, trace.experts // 4)
    is_concentrated = (max_counts >= MIN_DUMMY_TOKENS) & (assignments <= max_route_size * max_counts)
    candidates = np.flatnonzero((is_concentrated | (assignments == 0)).all(axis=1))
    route_sizes = np.count_nonzero(trace.counts[candidates], axis=2)
    has_equal_counts = assignments[candidates] == route_sizes * max_counts[candidates]
    is_dummy = np.zeros(trace.steps, bool)
    is_dummy[candidates] = has_equal_counts.all(axis=1) & (route_sizes > 1).any(axis=1)
    return is_dummy


def mark_oversized_step_as_summed(trace: Trace) -> Trace:
    """Detect a sum over a run that was saved with a step axis, as [1, layers, experts]."""
    if trace.summed or trace.steps > 1:
        return trace
    max_assignments = trace.totals.sum(axis=1).max()
    if max_assignments <= MAX_SINGLE_STEP_ASSIGNMENTS:
        return trace
    return replace(trace, summed=True).add_notes(
        f"Interpreted the only step, with {max_assignments:,} assignments per layer, as a sum of steps."
    )
