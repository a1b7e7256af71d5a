"""The NPU back end on the test double of torch_npu, with a Ray that declares two NPUs."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray

from moe_common.errors import InputError
from moe_runner.deployment.deployment import CHIP_MODES, make_deployment
from moe_runner.execution import executor
from moe_runner.execution.backends import npu_device
from moe_runner.execution.execute import execute_work_items
from moe_runner.execution.options import ExecutionOptions
from moe_runner.execution.pool import open_pool
from moe_runner.execution.ray_start import ray_session
from tests.runner.execution.processes import start_python, wait_until
from tests.runner.execution.small_work_items import SMALL_MODEL, make_work_items
from tests.runner.small_runs import write_tiny_replay_inputs

pytestmark = pytest.mark.skipif(bool(find_spec("torch_npu")), reason="torch would load the real torch_npu")

NPU_OPTIONS = ExecutionOptions(backend="npu")
AUTO_OPTIONS = ExecutionOptions(backend="auto", actors=1)
EMULATE_OPTIONS = ExecutionOptions(backend="emulate", actors=1)

# The launch durations of the double.
MATMUL_US = 40
SCATTER_US = 3

DOUBLE_DIRECTORY = Path(__file__).parent / "npu_double"
TWO_NPU_DRIVER = """
import sys
from moe_runner.cli import main
from moe_runner.execution.ray_start import ray_session

with ray_session(object_store_bytes=2**28, resources={"NPU": 2}, preload=["torch"]):
    main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def settings_path(shared_ray_stack, tmp_path_factory):
    """Run a Ray whose actors import the double, instead of the shared Ray -> the double's settings file."""
    shared_ray_stack.close()
    path = tmp_path_factory.mktemp("npu") / "settings.json"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NPU_DOUBLE_SETTINGS", str(path))
        monkeypatch.syspath_prepend(DOUBLE_DIRECTORY)
        # Without the preload, each actor would import torch separately.
        with ray_session(
            object_store_bytes=2**29, resources={"NPU": 2}, preload=[npu_device.__name__, executor.__name__]
        ):
            yield path


@pytest.fixture
def configure_double(settings_path, tmp_path_factory):
    """A function that configures the double for new actors, and returns the directory of their call logs."""

    def write_settings(device_name="Ascend950PR", fault=None):
        log_directory = tmp_path_factory.mktemp("log")
        settings = {"device_name": device_name, "fault": fault, "log_directory": str(log_directory)}
        settings_path.write_text(json.dumps(settings))
        return log_directory

    return write_settings


def read_call_log(log_directory):
    return pd.concat(pd.read_json(path, lines=True).assign(npu=path.name) for path in log_directory.iterdir())


@pytest.mark.parametrize("quant", CHIP_MODES["950"])
def test_digest_matches_emulator_and_launches_are_timed(configure_double, quant):
    log_directory = configure_double()
    work_items = make_work_items(layer_ids=[3])
    deployment = make_deployment(SMALL_MODEL, quant=quant)
    result = execute_work_items(work_items, deployment, NPU_OPTIONS)
    assert result.resources.backend == "npu"
    assert result.resources.actor_count == 2
    assert result.mismatch_count == 0
    assert result.output_digest == execute_work_items(work_items, deployment, EMULATE_OPTIONS).output_digest

    matmul_calls = read_call_log(log_directory).query("event == 'matmul'")
    assert set(matmul_calls["npu"]) == {"0", "1"}
    assert set(matmul_calls["is_nz"]) == {quant == "w8a8"}

    # The double is slow at the first launch of a shape, and twice as fast if L2 was not flushed.
    np.testing.assert_allclose(result.measurements["duration_us"], MATMUL_US)
    matmul_counts = np.where(result.items["tiles"] > 0, 2, 0)
    scatter_counts = np.where(work_items.token_counts > 0, SMALL_MODEL.kv_tensors, 0)
    expected_us = matmul_counts * MATMUL_US + scatter_counts * SCATTER_US
    np.testing.assert_allclose(result.items["measured_us"], expected_us)


def test_ungated_latent_experts_match_emulator(configure_double):
    configure_double()
    work_items = make_work_items(layer_ids=[3]).select(np.array([0]))
    deployment = make_deployment(replace(SMALL_MODEL, latent_size=136, gated=False, activation="relu2"))
    result = execute_work_items(work_items, deployment, ExecutionOptions(backend="npu", actors=1))
    assert result.mismatch_count == 0
    assert result.output_digest == execute_work_items(work_items, deployment, EMULATE_OPTIONS).output_digest
    assert result.measurements[["launch", "n", "k"]].to_numpy().tolist() == [
        ["up", 150, 136],
        ["down", 136, 150],
    ]


def test_shared_expert_matches_emulator_and_is_not_measured(configure_double):
    configure_double()
    work_items = make_work_items(layer_ids=[3]).select(np.array([0, 1]))
    deployment = make_deployment(replace(SMALL_MODEL, shared_width=64), capacity=512)
    result = execute_work_items(work_items, deployment, NPU_OPTIONS)
    assert result.mismatch_count == 0
    assert result.shared_digest == execute_work_items(work_items, deployment, EMULATE_OPTIONS).shared_digest
    assert result.measurements["launch"].tolist() == ["gate_up", "down"] * 2


def test_910b_with_replicas_padding_and_paged_cache_uploads_weights_once(configure_double):
    log_directory = configure_double("Ascend910B2")
    work_items = make_work_items(layout=np.array([[6, 0, 1, 2, 3], [0, 7, 4, 5, 6]]), layer_ids=[0])
    work_items = replace(work_items, token_counts=work_items.token_counts + 1)  # unequal request lengths
    deployment = make_deployment(SMALL_MODEL, "910b2", capacity=512, kv_layout="PA_NZ")
    assert execute_work_items(work_items, deployment, NPU_OPTIONS).mismatch_count == 0

    calls = read_call_log(log_directory)
    assert set(calls["row_count"].dropna()) == {512}
    assert calls["has_lengths"].any()
    uploaded_shapes = calls["shape"].dropna().tolist()
    for operator in deployment.routed_matmuls:
        assert uploaded_shapes.count([5, operator.kernel.k, operator.kernel.n]) == work_items.device_count


@pytest.mark.parametrize("fault", ["matmul", "scatter"])
def test_wrong_device_output_is_a_mismatch(configure_double, fault):
    configure_double(fault=fault)
    work_items = make_work_items(layer_ids=[0]).select(np.array([0]))
    result = execute_work_items(work_items, make_deployment(SMALL_MODEL, quant="w8a8"), AUTO_OPTIONS)
    assert result.resources.backend == "npu"
    assert result.mismatch_count == 2  # gate/up and down, or K and V


@pytest.mark.parametrize(
    ("settings", "tile", "reason"),
    [
        ({"fault": "import"}, None, "torch_npu does not start .*libhccl"),
        ({"device_name": "Ascend910B3"}, None, "an Ascend910B3, not a 950pr; give its preset"),
        ({"device_name": "Ascend310P3"}, None, "only the 910B, A3 and 950"),
        ({}, "16x16", "cannot follow --tile"),
    ],
)
def test_auto_selects_emulator_if_npu_backend_is_unavailable(configure_double, settings, tile, reason):
    configure_double(**settings)
    work_items = make_work_items().select(np.array([8]))
    deployment = make_deployment(SMALL_MODEL, tile=tile)
    with pytest.raises(InputError, match=reason) as error_info:
        execute_work_items(work_items, deployment, ExecutionOptions(backend="npu", actors=1))
    result = execute_work_items(work_items, deployment, AUTO_OPTIONS)
    assert result.resources.backend == "emulate"
    assert "measured_us" not in result.items
    assert result.notes[0].removeprefix("--backend auto chose emulate: ") in str(error_info.value)


def test_w4a8_runs_on_the_emulator(configure_double):
    configure_double("Ascend910B2")
    result = execute_work_items(
        make_work_items(layer_ids=[0]), make_deployment(SMALL_MODEL, "910b2", "w4a8"), AUTO_OPTIONS
    )
    assert "chose emulate: an NPU sums w4a8 in fp16" in result.notes[0]
    assert result.mismatch_count == 0


def test_more_actors_than_npus_are_rejected(configure_double):
    configure_double()
    options = ExecutionOptions(backend="npu", actors=3)
    with pytest.raises(InputError, match="--actors 3 is more than the 2 NPUs"):
        execute_work_items(make_work_items(), make_deployment(SMALL_MODEL), options)


def test_run_is_rejected_if_other_jobs_use_all_npus(configure_double):
    configure_double()
    with open_pool(2, resources={"NPU": 1}) as other_pool:
        other_pool.gather(other_pool.broadcast(int))
        wait_until(lambda: not ray.available_resources().get("NPU"))
        with pytest.raises(InputError, match="other jobs use 2 of the 2 NPUs"):
            execute_work_items(make_work_items(), make_deployment(SMALL_MODEL), NPU_OPTIONS)


def test_resumed_run_keeps_backend_and_measurements(configure_double, tmp_path):
    all_work_items = make_work_items()
    work_items = all_work_items.select(all_work_items.step_ids == 1)

    def execute_with_journal(options):
        return execute_work_items(
            work_items, make_deployment(SMALL_MODEL), options, journal_directory=tmp_path
        )

    configure_double()
    expected = execute_with_journal(AUTO_OPTIONS)
    (tmp_path / "layer-3.json").unlink()
    with pytest.raises(InputError, match="used --backend npu, not emulate"):
        execute_with_journal(EMULATE_OPTIONS)
    configure_double(fault="import")
    with pytest.raises(InputError, match="torch_npu does not start"):
        execute_with_journal(AUTO_OPTIONS)
    configure_double()
    resumed = execute_with_journal(AUTO_OPTIONS)
    pd.testing.assert_frame_equal(resumed.measurements, expected.measurements)
    pd.testing.assert_frame_equal(resumed.items, expected.items)


def test_calibrate_accepts_measurements_of_replay(configure_double, cli, tmp_path):
    configure_double()
    inputs = write_tiny_replay_inputs(tmp_path, np.random.default_rng(0).integers(1, 20, (3, 2, 4)))
    result = cli("replay", *inputs, "--ep", 2, "--execute", "all", "--out", "run")
    assert result.exit_code == 0
    assert "auto chose npu: 2 NPUs" in result.stderr
    assert "Measured on npu" in result.stdout

    assert cli("report", "run", "--table", "measurements", "--out", "measured.csv").exit_code == 0
    measurements = pd.read_csv("measured.csv")
    assert measurements["launch"].tolist() == ["gate_up", "down"] * 12
    assert (measurements["time_us"] > 0).all()

    assert cli("calibrate", "measured.csv", "--chip", "950pr", "--out", "calibrated.toml").exit_code == 0
    assert "from 24 measurements" in (tmp_path / "calibrated.toml").read_text()


@pytest.mark.parametrize(("visible_devices", "expected_ids"), [(None, {"0", "1"}), ("5,3", {"3", "5"})])
def test_actors_use_distinct_npus_if_ray_leaves_all_visible(
    configure_double, tmp_path, visible_devices, expected_ids
):
    log_directory = configure_double()
    env = {"RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "1", "PYTHONPATH": str(DOUBLE_DIRECTORY)}
    if visible_devices:
        env["ASCEND_RT_VISIBLE_DEVICES"] = visible_devices
    inputs = write_tiny_replay_inputs(tmp_path, np.ones((1, 2, 4), int))
    arguments = ("replay", *inputs, "--ep", 2, "--backend", "npu")
    with start_python("-c", TWO_NPU_DRIVER, *arguments, env=env, cwd=tmp_path) as driver:
        _, stderr = driver.communicate(timeout=200)
    assert driver.returncode == 0, stderr
    assert set(read_call_log(log_directory)["npu"]) == expected_ids
