import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner.chips.links import Links
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.placement import compute_group_sizes
from moe_runner.placement.rebalance import align_devices, estimate_weight_moves, plan_rebalancing
from moe_runner.placement.resolution import resolve_placement
from moe_workloads.traces.trace import Trace

DEPLOYMENT = make_deployment("mixtral-8x7b")


def plan_periods(step_counts, period_length):
    """Periods for one layer's `step_counts` [steps, experts], starting from contiguous on four devices."""
    trace = Trace.from_counts(np.array(step_counts)[:, None])
    initial_placement = resolve_placement("contiguous", trace, DEPLOYMENT.model, ep=4)
    return plan_rebalancing(trace, DEPLOYMENT, initial_placement, period_length)


def test_each_placement_is_fitted_to_preceding_period_only():
    early_counts = [9, 9, 9, 9, 1, 1, 1, 1]
    late_counts = [1, 1, 1, 1, 1, 1, 9, 9]
    periods = plan_periods([early_counts] * 4 + [late_counts], period_length=2)
    assert [period.step_slice for period in periods] == [slice(0, 2), slice(2, 4), slice(4, 5)]
    group_sizes = compute_group_sizes(np.array([early_counts]), periods[1].placement.experts[0])
    assert group_sizes.sum(axis=2).tolist() == [[10] * 4]
    # The last period moves nothing, because it is not fitted to `late_counts`.
    assert [period.moved_expert_count for period in periods] == [0, 4, 0]
    one_transfer_us = DEPLOYMENT.expert_bytes / DEPLOYMENT.chip.links.node_gbps / 1e3
    assert periods[1].move_us == pytest.approx(one_transfer_us)
    assert periods[2].move_us == 0


@pytest.mark.parametrize("period_length", [None, 3, 99])
def test_period_that_covers_trace_never_rebalances(period_length):
    assert [period.step_slice for period in plan_periods([[1] * 8] * 3, period_length)] == [slice(0, 3)]


def test_zero_period_length_raises():
    with pytest.raises(InputError, match="--rebalance-every 0"):
        plan_periods([[1] * 8], period_length=0)


def test_align_devices_inverts_device_permutation():
    layout = np.arange(12).reshape(4, 3)
    np.testing.assert_array_equal(align_devices(layout, layout[[2, 0, 3, 1]]), layout)


@pytest.mark.parametrize(
    ("new_layout", "expected_count", "expected_us"),
    [
        ([[0, 4], [0, 5], [2, 6], [3, 7]], 1, 10),
        # Device 0 sends expert 0 within its node, and to both devices of the other node.
        ([[0, 4], [0, 5], [0, 6], [0, 7]], 3, 10 + 2 * 100 + 3),
    ],
)
def test_move_time_depends_on_link_and_busiest_sender(new_layout, expected_count, expected_us):
    links = Links(
        devices_per_node=2,
        node_gbps=100.0,
        cross_gbps=10.0,
        dispatch_latency_us=0.0,
        combine_latency_us=0.0,
        cross_latency_us=3.0,
    )
    old_layout = np.array([[0, 4], [1, 5], [2, 6], [3, 7]])
    moved_count, move_us = estimate_weight_moves(old_layout, np.array(new_layout), links, expert_bytes=10**6)
    assert moved_count == expected_count
    assert move_us == pytest.approx(expected_us)
