import numpy as np

from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.workload import Workload
from moe_runner.placement.rebalance import plan_rebalancing
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace
from tests.runner.timing.cases import REPLICATED_PLACEMENT

STEP_COUNT = 6
LAYER_COUNT, DEVICE_COUNT, SLOT_COUNT = REPLICATED_PLACEMENT.experts.shape


def make_rebalanced_workload():
    """Three placement periods of two steps."""
    trace = make_tiny_trace(STEP_COUNT)
    deployment = make_deployment(TINY_MODEL)
    return Workload(trace, deployment, plan_rebalancing(trace, deployment, REPLICATED_PLACEMENT, 2))


def build_all_work_items(workload):
    indices = np.indices((STEP_COUNT, LAYER_COUNT, DEVICE_COUNT))
    step_indices, layer_indices, device_ids = indices.reshape(3, -1)
    return workload.build_work_items(step_indices, layer_indices, device_ids)


def test_replicas_partition_the_rows_of_their_expert():
    workload = make_rebalanced_workload()
    work_items = build_all_work_items(workload)
    shape = (STEP_COUNT, LAYER_COUNT, DEVICE_COUNT * SLOT_COUNT)
    slot_experts = work_items.slot_experts.reshape(shape)
    group_sizes = work_items.group_sizes.reshape(shape)
    row_offsets = work_items.expert_row_offsets.reshape(shape)
    for (step, layer, expert), expected_row_count in np.ndenumerate(workload.trace.counts):
        is_replica = slot_experts[step, layer] == expert
        replica_sizes = group_sizes[step, layer, is_replica]
        assert replica_sizes.sum() == expected_row_count
        np.testing.assert_array_equal(
            row_offsets[step, layer, is_replica], replica_sizes.cumsum() - replica_sizes
        )


def test_work_items_use_the_placement_of_their_period():
    workload = make_rebalanced_workload()
    slot_experts = build_all_work_items(workload).slot_experts
    slot_experts = slot_experts.reshape(STEP_COUNT, LAYER_COUNT, DEVICE_COUNT, SLOT_COUNT)
    for step in range(STEP_COUNT):
        np.testing.assert_array_equal(slot_experts[step], workload.periods[step // 2].placement.experts)


def test_work_items_have_the_ids_and_token_counts_of_the_trace():
    work_items = build_all_work_items(make_rebalanced_workload())
    assert work_items.step_ids[-1] == 50
    assert work_items.layer_ids[-1] == 3
    assert work_items.token_counts[0] == 90
