import numpy as np
import pytest

import moe_runner
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.serving import make_serving
from moe_runner.timing.exchange import Exchange, estimate_exchange_times, select_exchanges
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace

KERNELS, ALL_TO_ALL, ALL_GATHER = Exchange


@pytest.mark.parametrize("row_counts", [[500], [0, 0, 0]], ids=["one-device", "no-rows"])
def test_exchange_without_traffic_takes_no_time(row_counts):
    assert estimate_exchange_times(make_deployment("deepseek-v3"), row_counts) == (0, 0)


@pytest.mark.parametrize(
    ("model", "server", "chip", "device_count", "decode_exchange", "prefill_exchange"),
    [
        ("deepseek-v3", "vllm-ascend", "910b2", 8, ALL_GATHER, ALL_GATHER),
        ("deepseek-v3", "vllm-ascend", "910b2", 16, KERNELS, ALL_GATHER),
        ("qwen3-30b-a3b", "vllm-ascend", "910b2", 8, ALL_GATHER, ALL_GATHER),
        ("deepseek-v3", "vllm-ascend", "a3", 8, KERNELS, ALL_TO_ALL),
        ("deepseek-v3", "vllm-ascend", "950pr", 8, KERNELS, ALL_GATHER),
        ("deepseek-v3", "vllm-ascend", "950pr", 16, KERNELS, ALL_TO_ALL),
        ("deepseek-v3", "sglang", "910b2", 8, KERNELS, ALL_TO_ALL),
    ],
)
def test_server_selects_its_collective(model, server, chip, device_count, decode_exchange, prefill_exchange):
    deployment = make_deployment(model, chip, serving=make_serving(server=server))
    actual = select_exchanges(deployment, device_count, [512, 513, 1], is_prefill=[False, False, True])
    assert actual.tolist() == [decode_exchange, prefill_exchange, prefill_exchange]


@pytest.mark.parametrize(("server", "depends_on_placement"), [("vllm-ascend", False), ("sglang", True)])
def test_only_all_gather_is_independent_of_the_placement(server, depends_on_placement):
    deployment = make_deployment("deepseek-v3", "910b2", serving=make_serving(server=server))
    row_counts = np.array([[8000] * 16, [38_000] + [6000] * 15])
    balanced_us, skewed_us = sum(estimate_exchange_times(deployment, row_counts, is_prefill=True))
    assert (skewed_us > balanced_us) == depends_on_placement


def replay_on_a3(**options):
    return moe_runner.replay(make_tiny_trace(), TINY_MODEL, **{"chip": "a3", "ep": 4, "execute": 0} | options)


@pytest.mark.parametrize(
    ("options", "fused_launches"),
    [
        ({"server": "vllm-ascend"}, {"quantize", "swiglu"}),
        ({"server": "sglang"}, {"quantize"}),
        ({"server": "sglang", "ep": 1}, set()),
        ({"server": "vllm-ascend", "quant": "bf16"}, set()),
    ],
)
def test_fused_operators_keep_their_rows_without_time(options, fused_launches):
    launch_us = replay_on_a3(**options).launches.groupby("launch", observed=True)["time_us"].sum()
    assert set(launch_us.index[launch_us == 0]) == fused_launches


def test_vendor_hides_communication_behind_the_shared_expert_in_decode_and_the_item_in_prefill():
    serial, overlapped = (replay_on_a3(server=server) for server in ("vllm-ascend", "vendor"))
    layers = serial.layer_times.set_index(["step", "layer"])
    shared_launches = serial.launches.query("device == 0 and launch.str.startswith('shared_')")
    shared_us = shared_launches.groupby(["step", "layer"])["time_us"].sum()
    concurrent_us = shared_us.where(layers["phase"] == "decode", layers["slowest_item_us"])
    efficiency = overlapped.workload.deployment.serving.server.overlap_efficiency
    expected_us = layers["time_us"] - efficiency * np.minimum(concurrent_us, layers["communication_us"])
    np.testing.assert_allclose(overlapped.layer_times["time_us"], expected_us)
