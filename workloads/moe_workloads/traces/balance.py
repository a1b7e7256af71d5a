"""Imbalance: max/mean of the loads within one step and layer."""

from functools import cache
from math import comb

import numpy as np
from numpy.typing import ArrayLike

from moe_common.arrays import FloatArray
from moe_common.errors import InputError


def compute_imbalance(loads: ArrayLike) -> FloatArray:
    """max/mean along the last axis of `loads` [..., n]; NaN where all loads are zero."""
    loads = np.asarray(loads)
    mean_loads = loads.mean(axis=-1, dtype=np.float64)
    return np.asarray(loads.max(axis=-1) / np.where(mean_loads > 0, mean_loads, np.nan))


def compute_mean_imbalance(loads: ArrayLike) -> float:
    """Mean imbalance of the nonzero rows of `loads` [..., n]; 1 if there are none."""
    imbalances = compute_imbalance(loads)
    imbalances = imbalances[~np.isnan(imbalances)]
    return float(imbalances.mean()) if imbalances.size else 1.0


def get_default_ep(expert_count: int) -> int:
    """The largest divisor of `expert_count` up to 8."""
    return max(ep for ep in range(1, 9) if expert_count % ep == 0)


def check_ep(expert_count: int, ep: int) -> None:
    """Raise unless the device count `ep` divides `expert_count`."""
    if ep < 1 or expert_count % ep:
        divisors = ", ".join(str(n) for n in range(1, expert_count + 1) if expert_count % n == 0)
        raise InputError(f"--ep {ep} does not divide the {expert_count} experts; choose from {divisors}")


def compute_uniform_imbalance(
    assignments: ArrayLike, expert_count: int, top_k: int, device_count: int | None = None
) -> float:
    """Expected `compute_mean_imbalance` when each token selects `top_k` experts uniformly at random.

    `assignments` [...] is the total of each step and layer. The imbalance is over experts, or over
    `device_count` devices with equal expert counts. It is analytic, and within a few percent of simulation.
    """
    assignments = np.asarray(assignments).ravel()
    token_counts = np.maximum(1, np.round(assignments[assignments > 0] / top_k))
    bin_count = min(device_count or expert_count, expert_count)
    if not token_counts.size or bin_count == 1:
        return 1.0
    # The excess over 1 scales as 1/sqrt(tokens), so large batches extrapolate from a power of sqrt(2).
    rounded_counts = np.round(2 ** (np.round(2 * np.log2(token_counts)) / 2)).clip(max=8192)
    reference_counts = np.where(token_counts <= 64, token_counts, rounded_counts)
    distinct_counts, distinct_indices = np.unique(reference_counts, return_inverse=True)
    excesses = np.array(
        [_compute_uniform_excess(int(count), expert_count, top_k, bin_count) for count in distinct_counts]
    )
    return float(1 + (excesses[distinct_indices] * np.sqrt(reference_counts / token_counts)).mean())


@cache
def _compute_uniform_excess(token_count: int, expert_count: int, top_k: int, bin_count: int) -> float:
    """Expected max/mean - 1, from the exact distribution of the load of one bin (an expert or a device)."""
    bin_size = expert_count // bin_count
    max_hits = min(bin_size, top_k)
    # One token's assignments to the bin are hypergeometric. The FFT convolves them over all tokens.
    token_pmf = [
        comb(bin_size, hits) * comb(expert_count - bin_size, top_k - hits) / comb(expert_count, top_k)
        for hits in range(max_hits + 1)
    ]
    max_load = token_count * max_hits
    fft_size = 2 ** max_load.bit_length()
    load_pmf = np.fft.irfft(np.fft.rfft(token_pmf, fft_size) ** token_count, fft_size)[:max_load]
    independent_max = (1 - np.cumsum(load_pmf).clip(0, 1) ** bin_count).sum()
    mean_load = token_count * top_k * bin_size / expert_count
    # Loads with a fixed sum are negatively correlated, which raises their maximum over that of independent
    # loads. This correction is exact for large batches.
    expected_max = mean_load + (independent_max - mean_load) * np.sqrt(bin_count / (bin_count - 1))
    return float(np.clip(expected_max, np.ceil(mean_load), max_load) / mean_load - 1)
