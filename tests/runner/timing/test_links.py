from dataclasses import replace

import numpy as np
import pytest

from moe_runner.chips.links import LINK_PRESETS, Links
from moe_runner.timing.links import (
    describe_link_validation,
    estimate_all_gather_time,
    estimate_all_to_all_time,
)

LINKS = Links(
    devices_per_node=4,
    node_gbps=100.0,
    cross_gbps=10.0,
    dispatch_latency_us=7.0,
    combine_latency_us=3.0,
    cross_latency_us=2.0,
)


@pytest.mark.parametrize("device_count", [2, 4, 5, 8, 11, 384])
def test_all_to_all_time_matches_sum_over_device_pairs(device_count):
    row_counts = np.random.default_rng(device_count).integers(900, 1000, (3, device_count))
    node_indices = np.arange(device_count) // 4
    us_per_byte = np.where(node_indices[:, None] == node_indices, 1e-5, 1e-4)
    np.fill_diagonal(us_per_byte, 0)
    pair_us = us_per_byte * row_counts[:, None, :] / device_count  # [layers, senders, receivers]
    expected_us = np.maximum(pair_us.sum(axis=1), pair_us.sum(axis=2)).max(axis=1)
    assert estimate_all_to_all_time(LINKS, row_counts, top_k=8) == pytest.approx(expected_us)


def test_hierarchical_time_matches_a_simulation_that_sends_each_token_once_to_a_node():
    rng = np.random.default_rng(0)
    destinations = rng.choice(12, (120_000, 6), p=np.linspace(1, 3, 12) / 24)
    senders = np.arange(len(destinations)) % 12
    received_us = np.zeros(12)
    for node in range(3):
        peers = 4 * node + senders % 4
        is_in_node = destinations // 4 == node
        np.add.at(received_us, peers[is_in_node.any(axis=1) & (senders // 4 != node)], 1e-4)
        np.add.at(received_us, destinations[is_in_node & (destinations != peers[:, None])], 1e-5)
    actual_us = estimate_all_to_all_time(
        replace(LINKS, hierarchical=True), np.bincount(destinations.ravel()), top_k=6
    )
    assert actual_us == pytest.approx(received_us.max(), rel=0.01)


@pytest.mark.parametrize(("device_count", "expected_us"), [(1, 0), (4, 3 * 10), (8, 6 * 10 + 100)])
def test_all_gather_sends_each_shard_once_between_nodes(device_count, expected_us):
    latency_us, total_us = estimate_all_gather_time(LINKS, device_count, [0, 10**6])
    assert total_us - latency_us == pytest.approx(expected_us)


def test_modified_links_are_not_described_as_fitted():
    assert "fitted" in describe_link_validation(LINK_PRESETS["a3"])
    assert "fitted" not in describe_link_validation(replace(LINK_PRESETS["a3"], node_gbps=1.0))
