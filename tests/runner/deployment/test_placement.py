import numpy as np
import pytest

from moe_runner.deployment.placement import compute_group_sizes, compute_slot_row_ranges
from moe_runner.deployment.slots import EMPTY_SLOT


@pytest.mark.parametrize("replica_rule", ["even", "rank"])
@pytest.mark.parametrize("seed", range(10))
def test_replicas_partition_expert_rows_by_replica_rule(replica_rule, seed):
    rng = np.random.default_rng(seed)
    expert_count = 6
    device_count = 8
    counts = rng.integers(0, 10 ** rng.integers(1, 10), (20, expert_count))
    slot_experts = np.concatenate([np.arange(expert_count), rng.integers(EMPTY_SLOT, expert_count, 18)])
    layout = rng.permutation(slot_experts).reshape(device_count, 3)

    first_rows, row_counts = compute_slot_row_ranges(counts, layout, replica_rule)

    assert not row_counts[:, layout == EMPTY_SLOT].any()
    for expert in range(expert_count):
        replica_rows = row_counts[:, layout == expert]
        replica_count = replica_rows.shape[1]
        sender_counts = np.bincount(np.arange(device_count) % replica_count, minlength=replica_count)
        expected_fractions = sender_counts / device_count if replica_rule == "rank" else 1 / replica_count
        np.testing.assert_array_equal(replica_rows.sum(axis=1), counts[:, expert])
        assert abs(replica_rows - counts[:, [expert]] * expected_fractions).max() < 1
        expected_first_rows = replica_rows.cumsum(axis=1) - replica_rows
        np.testing.assert_array_equal(first_rows[:, layout == expert], expected_first_rows)
    # A step's result does not depend on the other steps of the call.
    np.testing.assert_array_equal(compute_group_sizes(counts[5:7], layout, replica_rule), row_counts[5:7])


@pytest.mark.parametrize("replica_count", [2, 3, 8])
def test_single_row_is_distributed_uniformly_over_replicas(replica_count):
    counts = np.random.default_rng(0).integers(0, 9, (4000, replica_count + 1))
    counts[:, 0] = 1
    layout = np.array([[0, device + 1] for device in range(replica_count)])
    mean_rows = compute_group_sizes(counts, layout).mean(axis=0)[layout == 0]
    np.testing.assert_allclose(mean_rows, 1 / replica_count, rtol=0.25)
