"""A distribution of one layer's expert loads, from which the search draws *scenarios*: synthetic steps.

Balancing the training steps themselves would overfit their noise. The distribution keeps what generalizes
(each expert's mean and variance, and the correlations) and widens it for traffic that drifts.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import FloatArray, IntArray
from moe_runner.placement.annealing import compile_fastmath

DRIFT_SCALE = 1.2
"""The standard deviation of the scenarios relative to that of the training steps."""
ADDED_VARIANCE_FRACTION = 0.1
"""This fraction of the mean variance is added to every expert's, since a constant load may still change."""


@dataclass(frozen=True)
class LoadDistribution:
    """A multivariate normal fitted to the steps of one size class, such as decode or prefill."""

    normalized_counts: FloatArray
    """[steps, experts]: the training steps, scaled to the same total."""
    mean: FloatArray
    cholesky_factor: FloatArray
    """[experts, experts]: transforms standard normal draws into deviations from the mean."""

    def draw_scenarios(self, scenario_count: int, rng: np.random.Generator) -> FloatArray:
        """[experts, scenarios], in antithetic pairs. Values may be negative."""
        expert_count = len(self.mean)
        basis = _build_normal_basis(scenario_count // 2, expert_count)
        draws = basis.take(rng.permutation(expert_count), axis=1) * rng.choice([-1, 1], expert_count)
        deviations = _multiply_transposed(self.cholesky_factor, draws)
        return np.asarray(self.mean[:, None] + np.hstack([deviations, -deviations]))

    def map_to_empirical_quantiles(self, scenarios: FloatArray) -> FloatArray:
        """Replace each expert's values by its training counts of the same rank, which preserves zeros."""
        scenario_count = scenarios.shape[1]
        ranks = (2 * np.arange(scenario_count) + 1) * len(self.normalized_counts) // (2 * scenario_count)
        quantiles = np.sort(self.normalized_counts, axis=0)[ranks]
        mapped_scenarios = np.empty_like(scenarios)
        np.put_along_axis(mapped_scenarios, scenarios.argsort(), quantiles.T, axis=1)
        return mapped_scenarios


def assign_size_classes(step_totals: NDArray[np.integer]) -> IntArray:
    """The class index of each step. A class spans a factor of four in size; empty steps get -1."""
    has_tokens = step_totals > 0
    class_indices = np.full(len(step_totals), -1)
    if has_tokens.any():
        log2_sizes = np.log2(step_totals[has_tokens] / np.median(step_totals[has_tokens]))
        _, class_indices[has_tokens] = np.unique(np.round(log2_sizes / 2), return_inverse=True)
    return class_indices


def fit_load_distribution(counts: NDArray[np.integer]) -> LoadDistribution:
    """Fit to `counts` [steps, experts], which has no empty step."""
    step_count = len(counts)
    step_totals = counts.sum(axis=1, keepdims=True)
    normalized_counts = counts * (step_totals.mean() / step_totals)
    # Outliers, such as the first tokens of every reply, get low weights: they would dominate the covariance.
    mean = normalized_counts.mean(axis=0)
    for _ in range(3):
        squared_distances = np.square(normalized_counts - mean).sum(axis=1)
        weights = 1 / (squared_distances + 0.1 * squared_distances.mean() + 1e-9)
        weights /= weights.sum()
        mean = np.einsum("s,se->e", weights, normalized_counts)
    deviations = np.ascontiguousarray((normalized_counts - mean).T * np.sqrt(weights))
    covariance = _multiply_transposed(deviations, deviations)
    variances = covariance.diagonal().copy()
    covariance *= _compute_shrinkage_factor(covariance, step_count)
    counting_variances = (mean + 1e-3) / step_count  # the only spread that is known from very few steps
    np.fill_diagonal(covariance, variances + ADDED_VARIANCE_FRACTION * variances.mean() + counting_variances)
    return LoadDistribution(normalized_counts, mean, DRIFT_SCALE * _compute_cholesky_factor(covariance))


def _compute_shrinkage_factor(covariance: FloatArray, step_count: int) -> float:
    """The fraction of the squared correlations that sampling noise does not explain."""
    standard_deviations = np.sqrt(covariance.diagonal()) + 1e-9
    squared_correlations = np.square(covariance / standard_deviations / standard_deviations[:, None])
    varying_expert_count = squared_correlations.trace()
    observed_sum = max(squared_correlations.sum() - varying_expert_count, 1e-12)
    noise_sum = varying_expert_count * (varying_expert_count - 1) / max(step_count - 1, 1)
    return float(np.clip(1 - noise_sum / observed_sum, 0, 1))


@lru_cache(16)
def _build_normal_basis(draw_count: int, expert_count: int) -> FloatArray:
    """[draws, experts] normal draws of variance 1, exactly uncorrelated if `draw_count >= expert_count`."""
    draws = np.random.default_rng(0).standard_normal((draw_count, expert_count))
    if draw_count >= expert_count:
        draws, _ = np.linalg.qr(draws)
    return np.ascontiguousarray(draws / np.sqrt(np.square(draws).mean(axis=0)))


# Layers already run in threads. For these two functions BLAS would start more threads, whose busy-waiting
# doubles the CPU time.
@compile_fastmath
def _multiply_transposed(a: FloatArray, b: FloatArray) -> FloatArray:
    """a @ b.T"""
    out = np.empty((len(a), len(b)))
    for i in range(len(a)):
        for j in range(len(b)):
            total = 0.0
            for k in range(a.shape[1]):
                total += a[i, k] * b[j, k]
            out[i, j] = total
    return out


@compile_fastmath
def _compute_cholesky_factor(matrix: FloatArray) -> FloatArray:
    factor = np.zeros_like(matrix)
    for i in range(len(matrix)):
        for j in range(i + 1):
            residual = matrix[i, j]
            for k in range(j):
                residual -= factor[i, k] * factor[j, k]
            factor[i, j] = residual / factor[j, j] if j < i else np.sqrt(residual)
    return factor
