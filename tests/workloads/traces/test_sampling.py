import numpy as np
import pytest

from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.generation.synthesis import synth
from moe_workloads.loading import load_trace
from moe_workloads.traces.balance import compute_mean_imbalance
from moe_workloads.traces.sampling import resample_trace, sample_counts
from tests.workloads.traces import uniform_routing


@pytest.mark.parametrize("seed", range(20))
def test_each_token_selects_top_k_distinct_experts(seed):
    rng = np.random.default_rng(seed)
    expert_count = int(rng.integers(1, 70))
    top_k = int(rng.integers(1, expert_count + 1))
    token_count = int(rng.choice([1, 7, 4_000_000]))
    weights = rng.random((40, expert_count)) ** 8
    weights[rng.random(weights.shape) >= 0.7] = 0

    counts = sample_counts(weights, token_count, top_k, rng)

    np.testing.assert_array_equal(counts.sum(axis=1), np.where(weights.any(axis=1), token_count * top_k, 0))
    assert counts.min() >= 0
    assert counts.max() <= token_count
    # An expert with weight 0 is selected only if fewer than top_k experts have a positive weight.
    has_enough_experts = np.count_nonzero(weights, axis=1, keepdims=True) >= top_k
    assert not counts[has_enough_experts & (weights == 0)].any()


def test_counts_have_binomial_mean_and_variance():
    probabilities = np.array([1, 0.9, 0.5, 0.3, 0.2, 0.07, 0.03, 0])
    weights = np.tile(probabilities, (20_000, 1))
    counts = sample_counts(weights, token_count=50, top_k=3, rng=np.random.default_rng(0))
    np.testing.assert_allclose(counts.mean(axis=0), 50 * probabilities, atol=0.1)
    np.testing.assert_allclose(counts.var(axis=0), 50 * probabilities * (1 - probabilities), rtol=0.05)


@pytest.mark.parametrize(uniform_routing.CASE_FIELDS, uniform_routing.CASES)
def test_imbalance_of_uniform_samples_matches_simulation(token_count, expert_count, top_k, device_count):
    simulated_counts = uniform_routing.simulate_uniform_counts(token_count, expert_count, top_k)
    weights = np.ones(simulated_counts.shape)
    sampled_counts = sample_counts(weights, token_count, top_k, np.random.default_rng(1))
    expected = uniform_routing.compute_device_imbalance(simulated_counts, device_count)
    actual = uniform_routing.compute_device_imbalance(sampled_counts, device_count)
    assert actual == pytest.approx(expected, rel=0.02)


def test_resampling_at_same_batch_size_preserves_imbalance():
    decode_trace = load_trace(EXAMPLE_TRACE, model=EXAMPLE_MODEL).select_steps(slice(1, None))
    expected = compute_mean_imbalance(decode_trace.counts)
    actual = compute_mean_imbalance(resample_trace(decode_trace, batch=32).counts)
    assert actual == pytest.approx(expected, rel=0.02)


def test_resampling_to_large_batch_removes_sampling_noise():
    trace = synth(EXAMPLE_MODEL, pattern="uniform", batch=32, steps=200)
    assert compute_mean_imbalance(trace.counts) > 1.6
    assert compute_mean_imbalance(resample_trace(trace, batch=8192).counts) < 1.15
