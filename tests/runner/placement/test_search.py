from itertools import permutations

import numpy as np
import pytest

from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.placement import Placement
from moe_runner.placement.eplb import compute_eplb_layout
from moe_runner.placement.search import search_layout
from moe_runner.timing.trace_times import estimate_trace_times
from moe_workloads.loading import load_trace
from moe_workloads.traces.trace import Trace
from tests.runner.placement.layouts import (
    assert_valid_layout,
    compute_device_loads,
    compute_imbalance,
    draw_redundant_count,
)


def compute_excess_imbalance(counts, layout):
    return compute_imbalance(counts, layout) - 1


def test_search_separates_correlated_experts():
    """All experts have the same sum, so EPLB cannot distinguish them."""
    counts = np.array([[[90, 10, 90, 10]], [[10, 90, 10, 90]]] * 8)
    eplb_layout = compute_eplb_layout(counts.sum(axis=0), device_count=2)
    assert compute_excess_imbalance(counts, eplb_layout) == pytest.approx(0.8)
    assert compute_excess_imbalance(counts, search_layout(counts, device_count=2)) == 0


def test_search_replicates_expert_with_highest_variance():
    counts = np.full((40, 1, 5), 50)
    varying_expert = 4
    counts[:, 0, varying_expert] = [0, 80] * 20
    eplb_layout = compute_eplb_layout(counts.sum(axis=0), device_count=2, redundant_count=1)
    assert (eplb_layout == varying_expert).sum() == 1
    assert (search_layout(counts, device_count=2, redundant_count=1) == varying_expert).sum() == 2


def test_hot_expert_gets_one_replica_per_device():
    layout = search_layout(np.array([[[90, 4, 3, 3]]]), device_count=2, redundant_count=2)
    assert (layout == 0).sum(axis=2).tolist() == [[1, 1]]


@pytest.mark.parametrize("seed", range(3))
def test_search_is_within_one_percent_of_exhaustive_optimum(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.uniform(20, 200, 6) * rng.lognormal(0, 0.2, (200, 6)))

    def compute_mean_max_load(layout):
        return compute_device_loads(counts, layout).max(axis=1).mean()

    optimum = min(compute_mean_max_load(np.reshape(order, (3, 2))) for order in permutations(range(6)))
    [layout] = search_layout(counts[:, None], device_count=3)
    assert compute_mean_max_load(layout) < 1.01 * optimum


@pytest.mark.parametrize("seed", range(12))
def test_search_is_valid_and_deterministic_on_random_traces(seed):
    rng = np.random.default_rng(seed)
    expert_count = int(rng.integers(2, 9))
    device_count = int(rng.integers(1, 7))
    step_count = int(rng.integers(1, 9))
    redundant_count = draw_redundant_count(rng, expert_count, device_count)
    rates = rng.pareto(1, (step_count, 2, expert_count)) * rng.choice([0, 1, 300], (step_count, 2, 1))
    counts = rng.poisson(rates)
    options = {
        "deployment": make_deployment("mixtral-8x7b") if seed % 2 else None,
        "replica_rule": "even" if seed % 3 else "rank",
    }
    layout = search_layout(counts, device_count, redundant_count, **options)
    assert layout.shape == (2, device_count, (expert_count + redundant_count) // device_count)
    for layer_layout in layout:
        assert_valid_layout(layer_layout, expert_count)
    np.testing.assert_array_equal(search_layout(counts, device_count, redundant_count, **options), layout)


def test_time_objective_balances_active_experts_when_tokens_are_equal():
    deployment = make_deployment("mixtral-8x7b")
    counts = np.array([8, 0, 0, 0, 2, 2, 2, 2])
    trace = Trace.from_counts(counts[None, None])
    contiguous_times = estimate_trace_times(trace, deployment, Placement(np.arange(8).reshape(1, 2, 4)))
    one_expert_us, four_experts_us = contiguous_times.devices["item_us"]
    assert contiguous_times.work_item_row_counts.tolist() == [[8, 8]]
    assert four_experts_us > 2 * one_expert_us

    layout = search_layout(trace.counts, device_count=2, deployment=deployment)
    assert sorted(np.count_nonzero(counts[layout[0]], axis=1)) == [2, 3]
    search_times = estimate_trace_times(trace, deployment, Placement(layout))
    assert search_times.time_us < 0.85 * contiguous_times.time_us


def test_search_has_lower_imbalance_than_eplb_on_held_out_granite_steps(data_directory):
    traces = [load_trace(data_directory / f"traces/granite_{name}.csv") for name in ("chat", "code")]
    train_counts = np.concatenate([trace.counts[1:49] for trace in traces])
    test_counts = np.concatenate([trace.counts[49:97] for trace in traces])
    layout = search_layout(train_counts, device_count=8, redundant_count=8)
    eplb_layout = compute_eplb_layout(train_counts.sum(axis=0), device_count=8, redundant_count=8)
    eplb_excess = compute_excess_imbalance(test_counts, eplb_layout)
    assert compute_excess_imbalance(test_counts, layout) < 0.6 * eplb_excess


@pytest.mark.parametrize("batch", [64, 16384])
def test_search_time_is_within_one_percent_of_best_baseline_on_deepseek(data_directory, batch):
    deployment = make_deployment("deepseek-v3")
    table = load_trace(data_directory / "traces/dsv3_sglang_decode_in1000out1000.json", allow_summed=True)
    table = table.select_layers([0, 27, 50])
    train_trace = load_trace(table, model="deepseek-v3", batch=batch, steps=100, seed=0)
    test_trace = load_trace(table, model="deepseek-v3", batch=batch, steps=100, seed=1)

    def estimate_time_us(layout):
        return estimate_trace_times(test_trace, deployment, Placement(layout)).time_us

    layout = search_layout(train_trace.counts, device_count=32, redundant_count=32, deployment=deployment)
    eplb_us = estimate_time_us(compute_eplb_layout(table.counts[0], device_count=32, redundant_count=32))
    contiguous_us = estimate_time_us(np.tile(np.arange(256).reshape(32, 8), (3, 1, 1)))
    assert estimate_time_us(layout) < 1.01 * min(eplb_us, contiguous_us)
