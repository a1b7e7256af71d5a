import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner.chips.chip import load_chip
from moe_runner.deployment.deployment import make_deployment
from moe_runner.timing import operator_times
from moe_runner.timing.components import TimeComponent
from moe_runner.timing.model import CORE_BUSY_US, CORE_TILE_COUNT, CORE_USEFUL_US
from moe_runner.timing.operator_times import estimate_mlp_times, estimate_scatter_times
from tests.runner.timing.cases import parametrize_deployments
from tests.runner.timing.reference import estimate_reference_launch

SLOT_COUNT = 4


def make_ragged_group_sizes(work_item_count):
    """[items, slots] of mixed magnitudes. The first item and a fifth of the groups are empty."""
    rng = np.random.default_rng(0)
    size_limits = rng.choice([2, 20, 200, 1200], (work_item_count, 1))
    group_sizes = rng.integers(0, size_limits, (work_item_count, SLOT_COUNT))
    group_sizes[0] = 0
    return np.where(rng.random(group_sizes.shape) < 0.8, group_sizes, 0)


@parametrize_deployments
def test_mlp_times_match_reference_on_the_executed_tiles(options):
    deployment = make_deployment(**options)
    chip = deployment.chip
    resident_bytes = deployment.compute_resident_bytes(SLOT_COUNT)
    group_sizes = make_ragged_group_sizes(16)
    actual = estimate_mlp_times(deployment, group_sizes, bin_indices=np.arange(len(group_sizes)))

    for work_item_index, work_item_sizes in enumerate(group_sizes.tolist()):
        m = deployment.capacity or sum(work_item_sizes)
        expected_busy_us = np.zeros(chip.cube_cores)
        expected_tile_counts = np.zeros(chip.cube_cores)
        for operator in deployment.routed_matmuls:
            tiles = deployment.schedule_matmul(operator, work_item_sizes)
            has_swiglu = operator.name == "gate_up" and operator.kernel.scaling in ("channel", "mx")
            expected = estimate_reference_launch(
                chip, operator.kernel, work_item_sizes, m, resident_bytes, tiles.tolist(), has_swiglu
            )
            assert actual.operator_us[operator.name][work_item_index] == pytest.approx(
                expected.time_us, rel=1e-10
            )
            expected_busy_us += expected.core_busy_us
            expected_tile_counts += np.bincount(tiles["core"], minlength=chip.cube_cores)
        np.testing.assert_allclose(
            actual.core_totals[work_item_index, CORE_BUSY_US], expected_busy_us, rtol=1e-10
        )
        np.testing.assert_array_equal(
            actual.core_totals[work_item_index, CORE_TILE_COUNT], expected_tile_counts
        )


@parametrize_deployments
def test_components_sum_to_the_total_time(options):
    times = estimate_mlp_times(make_deployment(**options), make_ragged_group_sizes(200))
    np.testing.assert_allclose(sum(times.component_us.values()), times.time_us, rtol=1e-12)
    assert (times.busy_us <= times.matmul_us * (1 + 1e-12)).all()


@parametrize_deployments
def test_compute_time_is_the_mac_count_at_peak_rate(options):
    deployment = make_deployment(**options)
    chip, model = deployment.chip, deployment.model
    group_sizes = make_ragged_group_sizes(200)
    macs_per_cycle = {"bf16": 4096, "mxfp4": 16384}.get(deployment.mode.name, 8192)
    mac_counts = 3 * model.hidden * model.expert_width * group_sizes.sum(axis=1)
    expected_us = mac_counts / (macs_per_cycle * chip.clock_mhz * chip.cube_cores)
    times = estimate_mlp_times(deployment, group_sizes)
    np.testing.assert_allclose(times.component_us[TimeComponent.COMPUTE], expected_us, rtol=1e-12)
    assert times.core_totals[:, CORE_USEFUL_US].mean() == pytest.approx(expected_us.sum())


def test_mlp_times_do_not_depend_on_thread_count(monkeypatch):
    monkeypatch.setattr(operator_times, "BATCH_WORK_ITEM_COUNT", 16)
    deployment = make_deployment("qwen3-30b-a3b")
    group_sizes = make_ragged_group_sizes(300)
    bin_indices = np.arange(300) // 7 % 5
    expected = estimate_mlp_times(deployment, group_sizes, bin_indices=bin_indices, thread_count=1)
    actual = estimate_mlp_times(deployment, group_sizes, bin_indices=bin_indices, thread_count=3)
    np.testing.assert_equal(vars(actual), vars(expected))


def test_padding_time_counts_only_the_cube_time_of_padded_rows():
    times = estimate_mlp_times(make_deployment("deepseek-v3"), [[1, 127, 128, 129]])
    [padding_us] = times.component_us[TimeComponent.PADDING]
    [compute_us] = times.component_us[TimeComponent.COMPUTE]
    assert times.padded_row_counts.tolist() == [416]
    assert padding_us / compute_us == pytest.approx(31 / 385)
    assert padding_us / times.time_us[0] < 0.5 * 31 / 416


@pytest.mark.parametrize("chip", ["950pr", "950dt", "910b2"])
def test_decode_time_grows_with_active_experts_at_equal_row_count(chip):
    times = estimate_mlp_times(make_deployment("deepseek-v3", chip), [[8, 0, 0, 0], [2, 2, 2, 2]])
    one_expert_us, four_experts_us = times.time_us
    assert 1.5 * one_expert_us < four_experts_us < 4 * one_expert_us


def test_empty_work_item_takes_only_launch_cost():
    times = estimate_mlp_times(make_deployment("granite-3.1-1b"), [[0, 0]])
    assert times.time_us[0] > 0
    assert times.time_us[0] == pytest.approx(times.component_us[TimeComponent.LAUNCH][0])
    assert times.matmul_us[0] == 0
    assert times.tile_counts[0] == 0


def test_zero_work_items_give_empty_arrays():
    times = estimate_mlp_times(make_deployment("granite-3.1-1b"), np.zeros((0, 2), int))
    assert times.time_us.shape == (0,)


def test_weights_that_fit_l2_are_not_read_from_hbm():
    deployment = make_deployment("qwen3-30b-a3b")
    group_sizes = [[2] * 16]
    [warm_us] = estimate_mlp_times(deployment, group_sizes, resident_bytes=8e7).time_us
    [cold_us] = estimate_mlp_times(deployment, group_sizes, resident_bytes=8e9).time_us
    assert warm_us < 0.8 * cold_us
    assert cold_us > 16 * deployment.expert_bytes / (1e3 * deployment.chip.hbm_gbps)


def test_balanced_scheduler_increases_core_utilization():
    vendor = estimate_mlp_times(make_deployment("granite-3.1-1b", scheduler="vendor"), [[200]])
    balanced = estimate_mlp_times(make_deployment("granite-3.1-1b", scheduler="balanced"), [[200]])
    assert balanced.time_us[0] < 0.9 * vendor.time_us[0]
    assert balanced.busy_us[0] / balanced.matmul_us[0] > vendor.busy_us[0] / vendor.matmul_us[0]


def test_scatter_time_is_bounded_by_the_slowest_core_or_by_hbm():
    chip = load_chip("950pr")
    times = estimate_scatter_times(chip, [[0] * 64, [2**20] + [0] * 63, [2**14] * 64, [2**24] * 64])
    span_us = times.time_us - times.launch_cost_us
    empty_us, one_core_us, all_cores_us, hbm_bound_us = span_us
    assert empty_us == 0
    assert one_core_us > 10 * all_cores_us
    assert hbm_bound_us == pytest.approx(2**30 / (1e3 * chip.hbm_gbps * chip.timing.hbm_efficiency))
    np.testing.assert_allclose(times.busy_us.max(axis=1), span_us)


@pytest.mark.parametrize(
    ("options", "group_sizes", "error_type", "message"),
    [
        ({"capacity": 10}, [[5, 6]], InputError, "11 rows, more than --capacity 10"),
        ({}, [[2**31 - 1, 0]], InputError, "the limit is"),
        ({}, [[5, -1]], ValueError, "group_sizes must be non-negative"),
    ],
)
def test_invalid_group_sizes_are_rejected(options, group_sizes, error_type, message):
    with pytest.raises(error_type, match=message):
        estimate_mlp_times(make_deployment("deepseek-v3", **options), group_sizes)
