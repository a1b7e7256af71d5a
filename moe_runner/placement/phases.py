"""The phases that `place` and `sweep` evaluate separately."""

from dataclasses import replace

import numpy as np

from moe_workloads.traces.phases import compute_phase_key
from moe_workloads.traces.trace import Trace

MAX_EVALUATED_PHASES = 64
"""More labels than this identify requests or steps, and each has too few steps for a holdout."""
SERVING_PHASES = ("prefill", "decode")


def merge_excess_phases(trace: Trace) -> Trace:
    """If `trace` has over `MAX_EVALUATED_PHASES` labels, remove all but `SERVING_PHASES`."""
    labels = np.unique(trace.phases)
    if len(labels) <= MAX_EVALUATED_PHASES:
        return trace
    serving_labels = [label for label in labels if compute_phase_key(label) in SERVING_PHASES]
    phases = np.where(np.isin(trace.phases, serving_labels), trace.phases, "")
    return replace(trace, phases=phases).add_notes(
        f"The trace has {len(labels):,} phase labels, more than {MAX_EVALUATED_PHASES}; steps that are "
        "labelled neither prefill nor decode are evaluated as one unlabelled phase."
    )


def list_phases(trace: Trace) -> list[str]:
    """The sorted labels of the steps that route tokens."""
    return list(map(str, np.unique(trace.phases[trace.counts.any(axis=(1, 2))])))


def format_phase(phase: str) -> str:
    """The label on one line, for a message."""
    return (phase if phase.isprintable() else repr(phase)) or "unknown"
