"""Token-by-token simulation of uniform routing: the reference for the sampler and the analytic imbalance."""

import numpy as np

from moe_workloads.traces.balance import compute_mean_imbalance

TRIAL_COUNT = 1500
CASE_FIELDS = ("token_count", "expert_count", "top_k", "device_count")
CASES = [(1, 8, 2, 8), (32, 32, 8, 32), (32, 32, 8, 8), (25, 60, 4, 60), (8, 256, 8, 32), (200, 8, 2, 2)]


def simulate_uniform_counts(token_count, expert_count, top_k):
    """Counts [TRIAL_COUNT, experts]."""
    ranks = np.random.default_rng(0).random((TRIAL_COUNT, token_count, expert_count)).argsort()
    return (ranks < top_k).sum(axis=1)


def compute_device_imbalance(counts, device_count):
    return compute_mean_imbalance(counts.reshape(len(counts), device_count, -1).sum(axis=2))
