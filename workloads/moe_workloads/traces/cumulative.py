"""Running totals, over steps or over experts, in a file that should contain counts."""

from dataclasses import replace

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.traces.trace import Trace

_MIN_STEPS = 4
_MIN_INCREASES = 24
_MAX_FINAL_GROWTH = 1.75
"""Ratio of the last two steps' assignments: 4/3 for a running total of 4 steps, 2 if the batch doubles."""
_SAMPLED_STEP_COUNT = 4


def subtract_previous_steps(trace: Trace) -> Trace:
    """Apply `--cumulative`. The difference after a missing (step, layer) pair is unknown, and is dropped."""
    if trace.summed:
        raise InputError("--cumulative requires running totals for each step, but the trace has no steps")
    counts = np.diff(_forward_fill_counts(trace), axis=0, prepend=np.zeros_like(trace.counts[:1]))
    if (counts < 0).any():
        step, layer, expert = np.argwhere(counts < 0)[0]
        raise InputError(
            f"the count of expert {expert} in layer {trace.layer_ids[layer]} decreases at step "
            f"{trace.step_ids[step]}, so it is not a running total; omit --cumulative"
        )
    counts[1:][~trace.recorded[:-1]] = 0
    trace = replace(trace, counts=counts).drop_empty_steps("no new tokens")
    return trace.add_notes("Subtracted consecutive steps (the first counts from zero).")


def _forward_fill_counts(trace: Trace) -> SignedIntArray:
    """Counts [steps, layers, experts], in which a missing pair repeats its layer's last recorded step."""
    if trace.recorded.all():
        return trace.counts
    step_indices = np.maximum.accumulate(np.where(trace.recorded, np.arange(trace.steps)[:, None], 0))
    return trace.counts[step_indices, np.arange(trace.layers)]


def check_totals_over_steps(trace: Trace) -> Trace:
    """Raise if the counts look like running totals. Warn if a growing batch size is as likely."""
    counts = _forward_fill_counts(trace)
    if trace.steps < _MIN_STEPS or (counts[1] < counts[0]).any() or (counts[1:] < counts[:-1]).any():
        return trace
    assignments = counts.sum(axis=(1, 2))
    if np.count_nonzero(np.diff(assignments)) < _MIN_STEPS - 1:
        return trace
    message = (
        "no count decreases from step to step; pass --cumulative if the counts are running totals, "
        "or --no-cumulative if the batch grows"
    )
    is_scaled_copy = np.allclose(counts[-2] * (assignments[-1] / assignments[-2]), counts[-1], rtol=0, atol=1)
    has_few_increases = np.count_nonzero(counts[1:] > counts[:-1]) < _MIN_INCREASES
    is_batch_growing = assignments[-1] > _MAX_FINAL_GROWTH * assignments[-2]
    if has_few_increases or is_batch_growing or (is_scaled_copy and assignments[-1] > assignments[-2]):
        return trace.add_notes(f"Warning: {message}.")
    raise InputError(message)


def check_totals_over_experts(trace: Trace) -> Trace:
    """Raise if the rows look like cumulative group lists. Warn if they may be sorted or linear counts."""
    counts = trace.counts[:_SAMPLED_STEP_COUNT]
    increases = np.diff(counts)
    if (increases < 0).any() or np.count_nonzero(increases) < _MIN_INCREASES:
        return trace
    message = (
        "counts never decrease from expert to expert; pass --group-list-type 0 if they are cumulative "
        "group lists, or --group-list-type 1 if they are counts"
    )
    # Plain counts have the same sum in all layers of a step.
    has_unequal_sums = np.ptp(counts.sum(axis=2), axis=1).any()
    is_linear = (np.ptp(increases, axis=2) <= 1).all()
    # A table with a row per expert, whose expert count is unknown, cannot contain group lists.
    if has_unequal_sums and not is_linear and trace.experts_known:
        raise InputError(message)
    return trace.add_notes(f"Warning: {message}.")
