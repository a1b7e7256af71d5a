from dataclasses import replace

import numpy as np
import pytest

from moe_runner.deployment import workload
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.operators import Scope
from moe_runner.deployment.placement import compute_group_sizes
from moe_runner.kv_cache import compute_request_lengths, compute_scatter_core_bytes
from moe_runner.placement.rebalance import plan_rebalancing
from moe_runner.placement.resolution import resolve_placement
from moe_runner.timing.components import COMPONENT_COLUMNS
from moe_runner.timing.exchange import estimate_exchange_times
from moe_runner.timing.model import CORE_BUSY_US
from moe_runner.timing.operator_times import estimate_mlp_times, estimate_scatter_times
from moe_runner.timing.trace_times import estimate_trace_times
from moe_workloads.traces.trace import Trace
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace
from tests.runner.timing.cases import REPLICATED_PLACEMENT

_, DEVICE_COUNT, SLOT_COUNT = REPLICATED_PLACEMENT.experts.shape


def estimate_single_work_item(deployment, group_sizes, token_count, request_count, device):
    """(Microseconds of one work item, busy microseconds [cores])."""
    routed = estimate_mlp_times(deployment, [group_sizes], is_dispatched=True)
    shared = estimate_mlp_times(
        deployment,
        [[len(range(device, token_count, DEVICE_COUNT))]],
        scope=Scope.SHARED,
        resident_bytes=deployment.compute_resident_bytes(SLOT_COUNT),
    )
    lengths = compute_request_lengths(token_count, request_count, DEVICE_COUNT, device)
    core_bytes = compute_scatter_core_bytes(deployment.model, deployment.chip, deployment.kv_layout, lengths)
    scatter = estimate_scatter_times(deployment.chip, core_bytes)
    time_us = routed.time_us[0] + shared.time_us[0] + scatter.time_us.sum()
    return time_us, routed.core_totals[0, CORE_BUSY_US] + shared.core_totals[0, CORE_BUSY_US]


def estimate_work_items_sequentially(trace, deployment, periods, replica_rule):
    """(Layer microseconds [recorded pairs], busy microseconds [devices, cores])."""
    layer_us = []
    core_busy_us = np.zeros((DEVICE_COUNT, deployment.chip.cube_cores))
    for step, layer in np.argwhere(trace.recorded):
        [period] = [period for period in periods if period.step_slice.start <= step < period.step_slice.stop]
        counts = trace.counts[step, layer]
        [group_sizes] = compute_group_sizes(counts[None], period.placement.experts[layer], replica_rule)
        token_count = counts.sum() // deployment.model.top_k
        item_us = np.zeros(DEVICE_COUNT)
        for device in range(DEVICE_COUNT):
            item_us[device], busy_us = estimate_single_work_item(
                deployment, group_sizes[device], token_count, trace.requests[step], device
            )
            core_busy_us[device] += busy_us
        exchange_us = estimate_exchange_times(
            deployment, group_sizes.sum(axis=1), trace.phases[step] == "prefill"
        )
        layer_us.append(item_us.max() + sum(exchange_us))
    return layer_us, core_busy_us


@pytest.mark.parametrize(
    ("chip", "replica_rule", "rebalance_interval"), [("950pr", "even", None), ("910b2", "rank", 3)]
)
def test_chunked_times_match_sequential_work_item_times(monkeypatch, chip, replica_rule, rebalance_interval):
    monkeypatch.setattr(workload, "MAX_CHUNK_WORK_ITEMS", 24)  # two steps, so that a chunk spans two periods
    deployment = make_deployment(TINY_MODEL, chip)
    trace = make_tiny_trace(7)
    trace.recorded[2, 1] = False
    trace.counts[2, 1] = 0
    periods = plan_rebalancing(trace, deployment, REPLICATED_PLACEMENT, rebalance_interval)
    expected_layer_us, expected_busy_us = estimate_work_items_sequentially(
        trace, deployment, periods, replica_rule
    )

    times = estimate_trace_times(trace, deployment, periods, replica_rule=replica_rule)
    np.testing.assert_allclose(times.layer_times["time_us"], expected_layer_us)
    np.testing.assert_allclose(times.cores["busy_us"], expected_busy_us.ravel())
    assert (times.layer_times["balanced_us"] < times.layer_times["time_us"]).all()
    assert times.devices["assignments"].sum() == trace.assignments

    component_columns = list(COMPONENT_COLUMNS)
    np.testing.assert_allclose(times.layer_times[component_columns].sum(axis=1), expected_layer_us)
    np.testing.assert_allclose(times.devices[component_columns].sum(axis=1), sum(expected_layer_us))
    assert (times.layer_times[component_columns] >= 0).all(axis=None)

    summary = times.compute_summary()
    assert sum(summary["breakdown"].values()) == pytest.approx(1)
    assert summary["assignments"] == trace.assignments
    assert summary["core_utilization"] == pytest.approx(
        expected_busy_us.sum() / times.cores["matmul_us"].sum()
    )
    assert summary["mac_efficiency"] == pytest.approx(times.cores["mac_efficiency"].mean())


def estimate_count_times(counts, device_count):
    """Estimate `counts` [steps, layers, experts] with top-1 routing and contiguous placement."""
    layer_count = len(counts[0])
    trace = Trace.from_counts(counts, layer_ids=TINY_MODEL.moe_layers[:layer_count])
    model = replace(TINY_MODEL, experts=trace.experts, top_k=1, shared_width=0)
    placement = resolve_placement("contiguous", trace, model, device_count)
    return estimate_trace_times(trace, make_deployment(model), placement)


@pytest.mark.parametrize("second_layer_counts", [[90, 10], [10, 90]])
def test_imbalance_is_computed_per_layer(second_layer_counts):
    times = estimate_count_times([[[90, 10], second_layer_counts]], device_count=2)
    assert times.compute_summary()["device_imbalance"] == pytest.approx(1.8)


def test_padded_rows_and_padding_time_are_reported_separately():
    times = estimate_count_times([[[1, 127, 128, 129]]], device_count=1)
    summary = times.compute_summary()
    assert times.devices["padded_rows"].tolist() == [416]
    assert summary["padded_row_share"] == pytest.approx(31 / 416)
    assert 0 < summary["breakdown"]["padding"] < summary["padded_row_share"] / 4


@pytest.mark.filterwarnings("error")
def test_empty_devices_and_steps_cause_no_division_by_zero():
    times = estimate_count_times([[[0, 0, 5, 0]], [[0, 0, 0, 0]]], device_count=2)
    assert times.compute_summary()["device_imbalance"] == 2  # the mean excludes the empty step
    assert times.devices["core_utilization"][0] == 0
    assert times.devices["core_utilization"][1] > 0
    assert np.isfinite(times.cores.to_numpy(float)).all()


def test_slowest_device_rotates_among_tied_devices():
    times = estimate_count_times(np.full((8, 1, 4), 2), device_count=4)
    assert times.devices["slowest_count"].tolist() == [2, 2, 2, 2]
