"""Drivers and commands that join a two-node cluster."""

import json
import signal

import pytest
import ray

from tests.runner.execution.processes import read_report, resume_driver, start_driver, start_python
from tests.runner.execution.two_nodes import start_two_nodes


@pytest.fixture(scope="module")
def cluster():
    with start_two_nodes(node_timeout_s=15) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("is_joined", "expected_code"), [(False, -signal.SIGTERM), (True, 128 + signal.SIGTERM)]
)
def test_joining_leaves_no_sigterm_handler_or_other_state(cluster, is_joined, expected_code):
    with start_driver("join_until_stopped", cluster.address, env=cluster.env) as driver:
        assert read_report(driver) == {"changed_state_names": [], "is_embedded_imported": False}
        if is_joined:
            resume_driver(driver)
            assert read_report(driver) == "joined"
        driver.terminate()
        assert driver.wait(60) == expected_code
        assert "SIGTERM received" not in driver.stderr.read()  # Ray's crash report


def test_machine_that_is_not_a_node_is_rejected(cluster):
    with start_driver("report_join_error_without_raylet", cluster.address, env=cluster.env) as driver:
        report = read_report(driver)
    assert (
        f"not one of its nodes; run on one, or first `ray start --address {cluster.address}`"
        in report["message"]
    )
    assert not report["is_ray_running"]


@pytest.mark.skipif(not hasattr(ray.exceptions, "AuthenticationError"), reason="this Ray has no tokens")
@pytest.mark.parametrize("unset_names", [["RAY_AUTH_TOKEN"], ["RAY_AUTH_TOKEN", "RAY_AUTH_MODE"]])
def test_missing_token_is_rejected(cluster, unset_names):
    env = {name: value for name, value in cluster.env.items() if name not in unset_names}
    with start_driver("report_join_errors", cluster.address, env=env) as driver:
        assert "RAY_AUTH_TOKEN" in read_report(driver)["message"]


def test_replay_runs_on_joined_cluster(cluster, tmp_path):
    arguments = [
        "--address",
        cluster.address,
        "--actors",
        2,
        "--execute",
        1,
        "--out",
        tmp_path / "run",
        "--json",
    ]
    with start_python("-m", "moe_runner", "replay", *arguments, env=cluster.env) as driver:
        stdout, stderr = driver.communicate(timeout=300)
    assert driver.returncode == 0, stderr
    summary = json.loads(stdout)
    assert summary["executed_items"] == 1
    assert summary["mismatches"] == 0
