"""The NPU back end on real devices: `MOE_RUNNER_CHIP=910b2 pytest -m npu`."""

import os

import pytest

from moe_runner import calibrate, replay
from moe_runner.chips.chip import load_chip
from moe_runner.deployment.deployment import CHIP_MODES
from moe_runner.kv_cache import KV_LAYOUTS

pytestmark = pytest.mark.npu

CHIP_NAME = os.environ.get("MOE_RUNNER_CHIP", "910b2")


@pytest.mark.parametrize("quant", [name for name in CHIP_MODES[load_chip(CHIP_NAME).arch] if name != "w4a8"])
def test_matmuls_match_reference_and_calibrate_accepts_measurements(quant):
    run = replay(chip=CHIP_NAME, quant=quant, backend="npu")
    assert run.summary["backend"] == "npu"
    assert run.summary["mismatches"] == 0
    assert (run.executed.query("assignments > 0")["measured_us"] > 0).all()
    measurements = run.table("measurements")
    assert calibrate(measurements, CHIP_NAME).errors["rows"].iloc[-1] == len(measurements)


@pytest.mark.parametrize("kv_layout", KV_LAYOUTS)
def test_scatter_list_matches_reference(kv_layout):
    run = replay(chip=CHIP_NAME, kv_layout=kv_layout, capacity=2**15, execute=2, backend="npu")
    assert run.summary["mismatches"] == 0
