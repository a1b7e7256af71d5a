import numpy as np
import pytest

import moe_runner
from aicore_kernels.group_list import Groups
from moe_runner.deployment.deployment import make_deployment
from moe_runner.timing.model import CORE_BUSY_US
from moe_runner.timing.operator_times import estimate_mlp_times
from moe_runner.timing.tile_times import estimate_tile_times
from tests.runner.timing.cases import parametrize_deployments


@parametrize_deployments
def test_tile_times_agree_with_operator_and_core_times(options):
    deployment = make_deployment(**options)
    chip = deployment.chip
    group_sizes = [300, 0, 7, 41]
    m = deployment.capacity or sum(group_sizes)
    resident_bytes = deployment.compute_resident_bytes(slot_count=len(group_sizes))
    expected = estimate_mlp_times(deployment, [group_sizes])

    core_busy_us = np.zeros(chip.cube_cores)
    for operator in deployment.routed_matmuls:
        has_swiglu = operator.name == "gate_up" and deployment.fuses_swiglu
        times = estimate_tile_times(
            chip, operator.kernel, Groups.from_sizes(group_sizes), m, resident_bytes, has_swiglu=has_swiglu
        )
        np.testing.assert_array_equal(times.tiles, deployment.schedule_matmul(operator, group_sizes))
        assert (times.end_us > times.start_us).all()
        assert times.end_us.max() == pytest.approx(times.launch_end_us)
        assert times.launch_end_us == pytest.approx(expected.operator_us[operator.name][0])
        core_busy_us += np.bincount(times.tiles["core"], times.end_us - times.start_us, chip.cube_cores)
    np.testing.assert_allclose(core_busy_us, expected.core_totals[0, CORE_BUSY_US])


def test_partial_wave_cost_matches_published_measurements():
    """catlass on 20 cores: 24 tiles of 128x256 take 72.5 us, and 20 of 256x128 take 48.6. Not in the fit."""
    options = {"group_list": [1024], "n": 576, "k": 6144, "chip": "910b3", "quant": "bf16"}
    two_waves = moe_runner.schedule(**options, tile="128x256").times
    one_wave = moe_runner.schedule(**options, tile="256x128").times
    assert len(two_waves.tiles) == 24
    assert len(one_wave.tiles) == 20
    assert two_waves.launch_end_us == pytest.approx(72.5, rel=0.2)
    assert one_wave.launch_end_us == pytest.approx(48.6, rel=0.2)
    assert two_waves.launch_end_us - one_wave.launch_end_us == pytest.approx(72.5 - 48.6, rel=0.2)
