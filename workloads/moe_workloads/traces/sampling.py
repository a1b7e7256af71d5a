"""Sampling of token counts, and conversion of a trace to another batch size.

An expert's *load fraction* is its fraction of the assignments of one step and layer. *Sampling weights* are
load fractions that need not be normalized.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from moe_common.arrays import Float32Array, FloatArray, IntArray, SignedIntArray, ceil_div
from moe_common.errors import InputError
from moe_workloads.limits import MAX_STEP_TOKENS, check_trace_size
from moe_workloads.traces.routes import count_routes
from moe_workloads.traces.trace import Trace, combine_provenances

DEFAULT_STEP_COUNT = 32
CHUNK_CELLS = 2**20  # counts sampled at once; it bounds memory, and changing it changes the random draws
_FIXED_POINT_ONE = 2**36  # probabilities are fixed-point, so that they sum to exactly top-k


def check_batch(batch: int | None, steps: int | None) -> None:
    """Raise if `--batch` or `--steps` is out of range."""
    if batch is not None and not 1 <= batch <= MAX_STEP_TOKENS:
        raise InputError(f"--batch {batch} is out of range; pass 1 to {MAX_STEP_TOKENS:,} tokens per step")
    if steps is not None and steps < 1:
        raise InputError(f"--steps {steps} is out of range; pass 1 or more")


def create_rng(seed: int) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except ValueError:
        raise InputError(f"--seed {seed} is out of range; pass 0 or more") from None


def sample_counts(
    sampling_weights: ArrayLike, token_count: int, top_k: int, rng: np.random.Generator
) -> SignedIntArray:
    """Sample counts [..., experts] of tokens that each select `top_k` distinct experts.

    Each count is exactly Binomial(`token_count`, the expert's inclusion probability). Rows of
    `sampling_weights` [..., experts] that are all zero get no tokens. Time is independent of `token_count`.
    """
    sampling_weights = np.asarray(sampling_weights)
    expert_count = sampling_weights.shape[-1]
    weight_rows = sampling_weights.reshape(-1, expert_count)
    counts = np.zeros(weight_rows.shape, np.int32)
    nonzero_rows = np.flatnonzero(weight_rows.any(axis=1))
    chunk_size = max(1, CHUNK_CELLS // expert_count)
    for start in range(0, len(nonzero_rows), chunk_size):
        row_indices = nonzero_rows[start : start + chunk_size]
        probabilities = _compute_inclusion_probabilities(weight_rows[row_indices].astype(np.float64), top_k)
        counts[row_indices] = _sample_rows(probabilities, token_count, top_k, rng)
    return counts.reshape(sampling_weights.shape)


def _compute_inclusion_probabilities(sampling_weights: FloatArray, top_k: int) -> FloatArray:
    """Probability [rows, experts] that an expert is in a token's top-k, proportional to its weight.

    Probabilities are capped at 1. The surplus goes to the other experts, equally if all their weights are 0.
    """
    is_capped = np.zeros(sampling_weights.shape, bool)
    while True:
        uncapped_weights = np.where(is_capped, 0, sampling_weights)
        uncapped_weights = np.where(uncapped_weights.any(axis=1, keepdims=True), uncapped_weights, ~is_capped)
        weight_sums = np.maximum(uncapped_weights.sum(axis=1), np.finfo(float).tiny)
        scales = (top_k - is_capped.sum(axis=1)) / weight_sums
        probabilities = np.where(is_capped, 1, uncapped_weights * scales[:, None])
        if not (probabilities > 1).any():
            return probabilities
        is_capped |= probabilities > 1


def _sample_rows(
    probabilities: FloatArray, token_count: int, top_k: int, rng: np.random.Generator
) -> SignedIntArray:
    """Chromy's sequential sampling of counts [rows, experts], for all tokens at once.

    Experts are visited in random order. After each, a token's number of selected experts is the floor or the
    ceiling of the cumulative probability. So a batch's state is one number: its tokens at the ceiling.
    """
    row_count, expert_count = probabilities.shape
    expert_order = rng.permuted(np.broadcast_to(np.arange(expert_count), probabilities.shape), axis=1)
    ordered_probabilities = np.take_along_axis(probabilities, expert_order, axis=1).T
    increments = (ordered_probabilities * (_FIXED_POINT_ONE - 1)).astype(np.int64, order="C")
    # The fractional part of the cumulative probability. It starts at the rounding error, so it ends at 0.
    fraction = top_k * _FIXED_POINT_ONE - increments.sum(axis=0)
    ceiling_count = np.zeros(row_count, np.int64)
    ordered_counts = np.empty((expert_count, row_count), np.int32)
    for position, increment in enumerate(increments):
        has_carry = fraction + increment >= _FIXED_POINT_ONE
        next_fraction = (fraction + increment) % _FIXED_POINT_ONE
        floor_count = token_count - ceiling_count
        # With a carry, all tokens at the floor select this expert, and those at the ceiling do so at random.
        # Without one, only tokens at the floor do, at random.
        probability = np.where(
            has_carry, next_fraction / np.maximum(fraction, 1), increment / (_FIXED_POINT_ONE - fraction)
        )
        drawn_count = rng.binomial(np.where(has_carry, ceiling_count, floor_count), probability)
        ordered_counts[position] = np.where(has_carry, floor_count + drawn_count, drawn_count)
        ceiling_count = np.where(has_carry, drawn_count, ceiling_count + drawn_count)
        fraction = next_fraction
    counts = np.empty((row_count, expert_count), np.int32)
    np.put_along_axis(counts, expert_order, ordered_counts.T, axis=1)
    return counts


def estimate_load_fractions(trace: Trace) -> Float32Array:
    """Load fractions [steps, layers, experts] without sampling noise; zero where a layer has no tokens.

    Sampling from the raw counts of a small step would apply that noise twice. So each step is shrunk towards
    the mean of its phase, until only the variance that independent tokens cannot explain remains.
    """
    load_fractions = np.zeros(trace.counts.shape, np.float32)
    for phase in np.unique(trace.phases):
        step_indices = np.flatnonzero(trace.phases == phase)
        for layer in range(trace.layers):
            counts = trace.counts[step_indices, layer].astype(np.float64)
            has_tokens = counts.any(axis=1)
            if has_tokens.any():
                nonempty_steps = step_indices[has_tokens]
                load_fractions[nonempty_steps, layer] = _shrink_to_mean(counts[has_tokens], trace.top_k)
    return load_fractions


def _shrink_to_mean(counts: FloatArray, top_k: int | None) -> FloatArray:
    """Load fractions [steps, experts] of one layer's nonempty steps, shrunk towards their mean."""
    step_totals = counts.sum(axis=1, keepdims=True)
    mean_fractions = counts.sum(axis=0) / step_totals.sum()
    deviations = counts / step_totals - mean_fractions
    if not top_k:  # use the largest top-k that is consistent with the counts
        top_k = int((step_totals[:, 0] // counts.max(axis=1)).min())
    noise_variance = (len(counts) - 1) * (mean_fractions * (1 - top_k * mean_fractions)).clip(min=0).sum()
    observed_variance = (step_totals * deviations**2).sum()
    scale = np.sqrt(1 - noise_variance / observed_variance) if observed_variance > noise_variance else 0
    return np.asarray(mean_fractions + scale * deviations)


def resample_trace(
    trace: Trace, batch: int, *, top_k: int | None = None, steps: int | None = None, seed: int = 0
) -> Trace:
    """Sample a trace of `batch` tokens per step from the load fractions of `trace`.

    Each output step is sampled from one source step (or sum), which preserves phases and drift. The `steps`
    output steps are spread evenly over the source steps. The default is one each, and at least 32 in total
    for a summed trace. `top_k` is required only if the trace was loaded without a model.
    """
    check_batch(batch, steps)
    top_k = top_k or trace.top_k
    if top_k is None:
        raise InputError("sampling steps requires the model's top-k; pass --model")
    if steps is None:
        steps = max(trace.steps, DEFAULT_STEP_COUNT) if trace.summed else trace.steps
    check_trace_size(steps, trace.layers, trace.experts)
    source_indices = np.arange(steps) * trace.steps // steps
    source = trace.select_steps(source_indices)

    origin = "sums; real steps are usually less balanced" if trace.summed else "trace's steps"
    notes = [
        f"Sampled {steps:,} steps of {batch:,} tokens (seed {seed}) from the expert loads of the {origin}."
    ]
    if (source.counts.max(axis=2).astype(np.int64) * top_k > source.counts.sum(axis=2)).any():
        notes.append(f"Experts with over 1/{top_k} of a layer's assignments were capped at one per token.")
    return replace(
        source,
        counts=sample_counts(estimate_load_fractions(trace)[source_indices], batch, top_k, create_rng(seed)),
        step_ids=source.step_ids if steps == trace.steps else np.arange(steps),
        requests=_scale_request_counts(source, batch, top_k),
        provenance=combine_provenances([trace.provenance, "sampled"]),
        summed=False,
        top_k=top_k,
        routes=None,
    ).add_notes(*notes)


def _scale_request_counts(trace: Trace, batch: int, top_k: int) -> IntArray | None:
    """Request counts [steps] that preserve the mean request length at `batch` tokens per step, if known."""
    if trace.requests is None or trace.summed:
        return None
    token_counts = np.maximum(trace.counts.sum(axis=2).max(axis=1) / top_k, 1)
    return np.asarray(np.clip(np.round(trace.requests * batch / token_counts), 1, batch), np.int64)


def split_into_steps(trace: Trace, routes: SignedIntArray, batch: int) -> Trace:
    """Split a trace's stream of `routes` [tokens, layers, top_k] into consecutive steps of `batch` tokens."""
    token_count = len(routes)
    step_count = ceil_div(token_count, batch)
    counts = count_routes(routes, np.arange(token_count) // batch, step_count, trace.experts)
    note = f"Split {token_count:,} tokens, in file order, into {step_count:,} steps of {batch:,}"
    if token_count % batch:
        note += f"; the last has {token_count % batch:,}"
    return replace(
        trace.select_steps(np.zeros(step_count, np.int64)),
        counts=counts,
        step_ids=np.arange(step_count),
        recorded=counts.max(axis=2) > 0,
        requests=None,
        summed=False,
        routes=None,
    ).add_notes(f"{note}.")
