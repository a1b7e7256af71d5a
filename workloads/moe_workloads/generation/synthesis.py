"""`synth`: synthetic traces, for models and batch sizes without a recorded trace."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.generation.distributions import (
    ExpertDistribution,
    create_empirical_distribution,
    create_pattern_distribution,
)
from moe_workloads.limits import check_trace_size
from moe_workloads.loading import FormatOptions, ReadOptions, TraceSources, list_source_paths, load_trace
from moe_workloads.models import Model, get_model_path, load_model
from moe_workloads.traces.sampling import (
    CHUNK_CELLS,
    DEFAULT_STEP_COUNT,
    check_batch,
    create_rng,
    sample_counts,
)
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.writing import check_trace_output_path, write_trace


def synth(
    model: str | Path | Model,
    *,
    batch: int = 256,
    steps: int = DEFAULT_STEP_COUNT,
    pattern: str | None = None,
    skew: float | None = None,
    period: int | None = None,
    like: TraceSources | None = None,
    requests: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    force: bool = False,
    **format_options: Unpack[FormatOptions],
) -> Trace:
    """Generate `steps` steps of `batch` tokens for every MoE layer of `model`; write them to `out` if set.

    Expert loads follow a `pattern` (default "zipf") or the trace `like`, which may be from another model.
    With "zipf", the load of the n-th hottest expert is proportional to n^-`skew` (default 0.5). With "drift",
    the loads also interpolate to a new ranking every `period` steps (default: once over the trace). The phase
    is prefill if `requests` is less than `batch`, and decode otherwise.
    """
    if out is not None:
        check_trace_output_path(out, force, [*list_source_paths(like), get_model_path(model)])
    model = load_model(model)
    check_batch(batch, steps)
    check_trace_size(steps, len(model.moe_layers), model.experts)
    requests = batch if requests is None else requests
    if not 1 <= requests <= batch:
        raise InputError(f"--requests {requests} is out of range; pass 1 to --batch ({batch})")

    phase = "decode" if requests == batch else "prefill"
    rng = create_rng(seed)
    if like is None:
        distribution = create_pattern_distribution(
            model, pattern or "zipf", skew=skew, period=period, step_count=steps, rng=rng
        )
    else:
        if any(option is not None for option in (pattern, skew, period)):
            raise InputError(
                "--like takes the expert loads from the trace; omit --pattern, --skew and --period"
            )
        source = _load_source_trace(like, model, **format_options)
        distribution = create_empirical_distribution(model, source, phase=phase, step_count=steps, rng=rng)

    counts = _sample_steps(distribution, model, token_count=batch, step_count=steps, rng=rng)
    trace = Trace.from_counts(
        counts, layer_ids=model.moe_layers, phases=phase, requests=requests, notes=distribution.notes
    )
    trace = replace(
        trace, source="synthetic", provenance="synthetic", top_k=model.top_k, model_layers=trace.layers
    )
    if out is not None:
        write_trace(trace, out, force)
    return trace


def _load_source_trace(sources: TraceSources, model: Model, **read_options: Unpack[ReadOptions]) -> Trace:
    try:
        return load_trace(sources, model=model, allow_summed=True, **read_options)
    except InputError:  # the trace is from another model, or it is invalid and the second call raises too
        return load_trace(sources, allow_summed=True, **read_options)


def _sample_steps(
    distribution: ExpertDistribution,
    model: Model,
    *,
    token_count: int,
    step_count: int,
    rng: np.random.Generator,
) -> SignedIntArray:
    """Token counts [steps, MoE layers, experts]."""
    counts = np.empty((step_count, len(model.moe_layers), model.experts), np.int32)
    steps_per_chunk = max(1, CHUNK_CELLS // counts[0].size)
    for start in range(0, step_count, steps_per_chunk):
        step_indices = np.arange(start, min(start + steps_per_chunk, step_count))
        sampling_weights = distribution.compute_weights(step_indices)
        counts[step_indices] = sample_counts(sampling_weights, token_count, model.top_k, rng)
    return counts
