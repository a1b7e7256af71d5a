"""The batch size of a point: one for all steps, or under weak scaling one for each phase."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from moe_workloads.limits import MAX_STEP_TOKENS
from moe_workloads.models import Model
from moe_workloads.traces.sampling import resample_trace
from moe_workloads.traces.trace import Trace

PhaseBatches: TypeAlias = tuple[tuple[str, int], ...]
"""(phase, tokens per step) for each phase of a trace. Hashable, so that points can share their steps."""
Batch: TypeAlias = int | PhaseBatches


def compute_median_batch(trace: Trace, model: Model) -> Batch:
    """The median token count of a step in each phase, and at least 1."""
    token_counts = trace.counts.sum(axis=2, dtype=np.int64).max(axis=1) / model.top_k
    batches = tuple(
        (phase, max(1, round(float(np.median(token_counts[trace.phases == phase])))))
        for phase in np.unique(trace.phases).tolist()
    )
    return batches if len(batches) > 1 else batches[0][1]


def scale_batch(batch: Batch, device_count: int, base_device_count: int) -> Batch:
    """`batch` is that of `base_device_count` devices; the result has the same tokens per device."""
    if isinstance(batch, int):
        return round(batch * device_count / base_device_count)
    return tuple((phase, round(size * device_count / base_device_count)) for phase, size in batch)


def resample_phases(batches: PhaseBatches, trace: Trace, seed: int) -> Trace:
    """Sample each step of `trace` at the batch of its phase, which is capped at `MAX_STEP_TOKENS`."""
    counts = np.empty_like(trace.counts)
    requests = None if trace.requests is None else trace.requests.copy()
    notes: list[str] = []
    for phase, batch in batches:
        step_mask = trace.phases == phase
        if step_mask.any():
            sample = resample_trace(trace.select_steps(step_mask), min(batch, MAX_STEP_TOKENS), seed=seed)
            counts[step_mask] = sample.counts
            if requests is not None and sample.requests is not None:
                requests[step_mask] = sample.requests
            notes += sample.notes
    return replace(trace, counts=counts, requests=requests, provenance=sample.provenance).add_notes(*notes)
