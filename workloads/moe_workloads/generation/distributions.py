"""Distributions of tokens over experts, from which `synth` samples: a pattern, or an existing trace."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moe_common.arrays import FloatArray, SignedIntArray
from moe_common.errors import InputError, check_choice
from moe_workloads.limits import MAX_STEP_ID
from moe_workloads.models import Model
from moe_workloads.traces.phases import match_phase
from moe_workloads.traces.sampling import estimate_load_fractions
from moe_workloads.traces.trace import Trace

PATTERNS = ("uniform", "zipf", "drift")
DEFAULT_SKEW = 0.5
MAX_SKEW = 16


@dataclass(frozen=True)
class ExpertDistribution:
    compute_weights: Callable[[SignedIntArray], FloatArray]
    """Maps ascending step indices [n] to sampling weights [n, MoE layers, experts]."""
    notes: list[str]


def create_pattern_distribution(
    model: Model,
    pattern: str,
    *,
    skew: float | None,
    period: int | None,
    step_count: int,
    rng: np.random.Generator,
) -> ExpertDistribution:
    """Zipf weights with a random ranking per layer. "uniform" has skew 0; "drift" reranks every period."""
    check_choice("--pattern", pattern, PATTERNS, hint="pass --like TRACE")
    if skew is None:
        skew = 0 if pattern == "uniform" else DEFAULT_SKEW
    elif pattern == "uniform" or not 0 <= skew <= MAX_SKEW:
        raise InputError(f"--skew {skew} requires --pattern zipf or drift, and a value from 0 to {MAX_SKEW}")
    if period is None:
        period = max(step_count - 1, 1)
    elif pattern != "drift" or not 1 <= period <= MAX_STEP_ID:
        raise InputError(f"--period {period} requires --pattern drift, and a value from 1 to {MAX_STEP_ID:,}")
    ranked_weights = np.tile(np.arange(1.0, model.experts + 1) ** -skew, (len(model.moe_layers), 1))
    base_seed = int(rng.integers(2**32))

    def shuffle_weights(period_index: int) -> FloatArray:
        """Weights [layers, experts] at the start of a period."""
        return np.random.default_rng([base_seed, period_index]).permuted(ranked_weights, axis=1)

    def compute_weights(step_indices: SignedIntArray) -> FloatArray:
        elapsed_steps = step_indices if pattern == "drift" else np.zeros_like(step_indices)
        period_indices, step_offsets = np.divmod(elapsed_steps, period)
        first_period = period_indices[0]
        boundaries = range(first_period, period_indices[-1] + 2)
        boundary_weights = np.stack([shuffle_weights(period_index) for period_index in boundaries])
        start_weights = boundary_weights[period_indices - first_period]
        end_weights = boundary_weights[period_indices - first_period + 1]
        progress = (step_offsets / period)[:, None, None]
        return np.asarray((1 - progress) * start_weights + progress * end_weights)

    description = f"{pattern} with skew {skew:g}" if skew else pattern
    return ExpertDistribution(compute_weights, notes=[f"Synthetic routing: {description}."])


def create_empirical_distribution(
    model: Model, source: Trace, *, phase: str, step_count: int, rng: np.random.Generator
) -> ExpertDistribution:
    """The load fractions of `source`, rescaled to `step_count` steps and to the model's layers and experts.

    If `source` has steps of `phase`, only those are used.
    """
    notes = [*source.notes, "Synthetic routing: resampled from the expert loads of the --like trace."]
    is_in_phase = match_phase(source.phases, phase)
    if is_in_phase.any() and not is_in_phase.all():
        source = source.select_steps(is_in_phase)
        notes.append(f"Used its {source.steps:,} {phase} steps.")
    source = source.drop_empty_layers()
    if not source.assignments:
        raise InputError("the --like trace routes no tokens, so it has no expert loads to resample")
    layer_count = len(model.moe_layers)
    if source.layers != layer_count or source.experts != model.experts:
        notes.append(
            f"Rescaled its {source.layers} layers x {source.experts} experts to {layer_count} x "
            f"{model.experts}, preserving the load distribution from hottest to coldest."
        )

    source_layers = np.arange(layer_count) * source.layers // layer_count
    totals = source.totals
    mean_fractions = totals / totals.sum(axis=1, keepdims=True)
    step_fractions = estimate_load_fractions(source)
    experts_by_load = np.argsort(totals, axis=1)[source_layers]
    permutations = rng.permuted(np.tile(np.arange(model.experts), (layer_count, 1)), axis=1)

    def compute_weights(step_indices: SignedIntArray) -> FloatArray:
        fractions = step_fractions[step_indices * source.steps // step_count].astype(np.float64)
        fractions = np.where(fractions.any(axis=2, keepdims=True), fractions, mean_fractions)
        fractions = fractions[:, source_layers]
        if source.experts == model.experts:
            return fractions
        sorted_fractions = np.take_along_axis(fractions, experts_by_load[None], axis=2)
        return np.take_along_axis(_rebin_experts(sorted_fractions, model.experts), permutations[None], axis=2)

    return ExpertDistribution(compute_weights, notes)


def _rebin_experts(fractions: FloatArray, expert_count: int) -> FloatArray:
    """Convert `fractions` [steps, layers, source experts] to `expert_count` bins of equal width.

    The cumulative sum is interpolated linearly at the bin edges, which preserves the total.
    """
    edge_indices, edge_remainders = np.divmod(np.arange(expert_count + 1) * fractions.shape[2], expert_count)
    fractions = np.pad(fractions, ((0, 0), (0, 0), (0, 1)))
    exclusive_sums = fractions.cumsum(axis=2) - fractions
    partial_bins = fractions[..., edge_indices] * edge_remainders / expert_count
    edge_sums = exclusive_sums[..., edge_indices] + partial_bins
    return np.asarray(np.diff(edge_sums).clip(min=0))
