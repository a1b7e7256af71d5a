import json

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner.deployment.slots import FIXED_POLICIES, build_fixed_layout, find_duplicate_replicas
from moe_runner.placement.eplb import compute_cold_replica_layout, compute_eplb_layout
from tests.runner.placement.layouts import assert_valid_layout, compute_imbalance, draw_redundant_count


def read_deepseek_loads(data_directory, phase):
    """[MoE layers, experts]; the first three layers are dense."""
    path = data_directory / f"traces/dsv3_sglang_{phase}_in1000out1000.json"
    return np.array(json.loads(path.read_text())["logical_count"])[3:]


def test_layout_matches_published_example():
    loads = [
        [90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86],
        [20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27],
    ]
    layout = compute_eplb_layout(loads, device_count=8, redundant_count=4, group_count=4, node_count=2)
    assert layout.reshape(2, 16).tolist() == [
        [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1],
        [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1],
    ]


def test_imbalance_on_deepseek_tables_matches_documented_values(data_directory):
    decode_loads = read_deepseek_loads(data_directory, "decode")
    prefill_loads = read_deepseek_loads(data_directory, "prefill")
    layout = compute_eplb_layout(decode_loads, device_count=32, redundant_count=32)
    assert compute_imbalance(decode_loads[None], layout) == pytest.approx(1.007, abs=5e-4)
    assert compute_imbalance(prefill_loads[None], layout) == pytest.approx(1.48, abs=5e-3)
    assert find_duplicate_replicas(layout).any(axis=1).sum() == 22


def test_distinct_replicas_keep_deepseek_decode_balanced(data_directory):
    loads = read_deepseek_loads(data_directory, "decode")
    layout = compute_eplb_layout(loads, device_count=32, redundant_count=32, distinct_replicas=True)
    assert not find_duplicate_replicas(layout).any()
    assert compute_imbalance(loads[None], layout) < 1.015


def test_distinct_replicas_limit_hot_expert_to_one_replica_per_device():
    loads = [[90, 4, 3, 3]]
    published_layout = compute_eplb_layout(loads, device_count=2, redundant_count=2)
    distinct_layout = compute_eplb_layout(loads, device_count=2, redundant_count=2, distinct_replicas=True)
    assert (published_layout == 0).sum() == 3
    assert (distinct_layout == 0).sum(axis=2).tolist() == [[1, 1]]


def test_hierarchical_layout_keeps_each_group_on_one_node():
    loads = np.random.default_rng(0).integers(0, 99, (5, 32))
    layout = compute_eplb_layout(
        loads, device_count=8, redundant_count=8, group_count=8, node_count=2, distinct_replicas=True
    )
    experts_per_group = 4
    for first_node_groups, second_node_groups in layout.reshape(5, 2, -1) // experts_per_group:
        assert set(first_node_groups).isdisjoint(second_node_groups)


@pytest.mark.parametrize("seed", range(40))
def test_eplb_cold_replica_and_fixed_layouts_are_valid(seed):
    rng = np.random.default_rng(seed)
    expert_count = int(rng.integers(2, 14))
    device_count = int(rng.integers(2, 20))
    redundant_count = draw_redundant_count(rng, expert_count, device_count)
    loads = (rng.pareto(0.7, (3, expert_count)) * rng.integers(0, 3, (3, 1))).astype(int)
    layer_layouts = [
        *compute_eplb_layout(loads, device_count, redundant_count, distinct_replicas=True),
        *compute_cold_replica_layout(loads, device_count, redundant_count),
    ]
    for policy in FIXED_POLICIES:
        layer_layouts.append(build_fixed_layout(policy, expert_count, device_count, redundant_count))
    for layout in layer_layouts:
        assert layout.size == expert_count + redundant_count
        assert_valid_layout(layout, expert_count)


def test_node_count_that_does_not_divide_group_count_raises():
    with pytest.raises(InputError, match="3 groups of 12 experts over 2 nodes"):
        compute_eplb_layout(np.ones((1, 12)), device_count=4, group_count=3, node_count=2)
