"""Pools on a two-node cluster."""

import hashlib
import time

import numpy as np
import psutil
import pytest
import ray

from tests.runner.execution.processes import (
    REPOSITORY_ROOT,
    create_private_home,
    read_report,
    resume_driver,
    start_driver,
    wait_until,
)
from tests.runner.execution.two_nodes import list_actor_processes, start_two_nodes

HIDE_PACKAGE_SCRIPT = f"""
import importlib.metadata, sys

sys.path[:] = [entry for entry in sys.path if entry != {str(REPOSITORY_ROOT)!r}]
discover = importlib.metadata.Distribution.discover
importlib.metadata.Distribution.discover = lambda **query: (
    distribution for distribution in discover(**query) if distribution.name != "moe-runner"
)
"""


@pytest.fixture(scope="module")
def cluster():
    with start_two_nodes(node_timeout_s=15) as cluster:
        yield cluster


def compute_batch_digest(batch_index):
    """The expected digest of a batch of the driver `run_blocking_batches`."""
    return hashlib.sha256(np.outer(range(4), np.arange(2**17) + batch_index)).hexdigest()


@pytest.mark.parametrize(
    ("has_address", "expected_node_count"),
    [pytest.param(False, 1, marks=pytest.mark.embedded_ray), (True, 2)],
)
def test_cluster_is_joined_only_with_address_and_is_left_running(cluster, has_address, expected_node_count):
    arguments = [cluster.address] if has_address else []
    env = {**cluster.env, "RAY_ADDRESS": cluster.address}
    with start_driver("report_cluster", *arguments, env=env) as driver:
        assert read_report(driver)["node_count"] == expected_node_count
        stdout, _ = driver.communicate("\n", timeout=120)
        assert stdout == "[7]\n"
    wait_until(lambda: not list_actor_processes(cluster.head_raylet, cluster.worker_raylet))
    assert cluster.head_raylet.status() != psutil.STATUS_ZOMBIE
    assert cluster.worker_raylet.status() != psutil.STATUS_ZOMBIE


@pytest.mark.skipif(not hasattr(ray.exceptions, "AuthenticationError"), reason="this Ray has no tokens")
def test_wrong_token_is_rejected(cluster, tmp_path):
    env = {**cluster.env, **create_private_home(tmp_path / "home"), "RAY_AUTH_TOKEN": "wrong"}
    with start_driver("report_join_errors", cluster.address, env=env) as driver:
        report = read_report(driver)
    assert cluster.address in report["message"]
    assert "token" in report["message"]
    assert not report["is_ray_running"]


def test_actor_waiting_for_slow_transfer_is_not_restarted(cluster):
    with start_driver("transfer_result_between_nodes", cluster.address, env=cluster.env) as driver:
        assert read_report(driver) == "ready"
        cluster.worker_raylet.suspend()
        resume_driver(driver)
        time.sleep(3.5)  # longer than the driver's frozen_s
        cluster.worker_raylet.resume()
        report = read_report(driver)
    assert report["length"] == 2**17
    assert report["notes"] == []


def test_results_are_unchanged_by_killed_actor_frozen_actor_and_lost_node(tmp_path):
    with (
        start_two_nodes() as cluster,
        start_driver("run_blocking_batches", cluster.address, tmp_path, env=cluster.env) as driver,
    ):
        report = read_report(driver)
        raylet_pids, actor_pids = report["raylet_pids"], report["actor_pids"]
        assert sorted(raylet_pids) == sorted([cluster.head_raylet.pid, cluster.worker_raylet.pid] * 2)
        actor_processes = list_actor_processes(cluster.head_raylet, cluster.worker_raylet)
        assert {process.pid for process in actor_processes} == set(actor_pids)
        head_actor_index = raylet_pids.index(cluster.head_raylet.pid)
        worker_actor_index = raylet_pids.index(cluster.worker_raylet.pid)

        faults = [
            (head_actor_index, psutil.Process.kill, "died"),
            (worker_actor_index, psutil.Process.suspend, "did not answer for 8 s"),
        ]
        for batch_index, (actor_index, inject_fault, cause) in enumerate(faults):
            actor_pid = actor_pids[actor_index]
            wait_until((tmp_path / f"{batch_index}-awaited-by-{actor_pid}").exists)
            inject_fault(psutil.Process(actor_pid))
            (tmp_path / str(batch_index)).touch()
            report = read_report(driver)
            assert report["digest"] == compute_batch_digest(batch_index)
            assert len(report["notes"]) == batch_index + 1
            assert report["notes"][-1].startswith(f"Actor {actor_index} {cause};")

        assert read_report(driver) == "submitted"
        cluster.kill_worker_node()
        (tmp_path / "2").touch()
        resume_driver(driver)
        assert read_report(driver)["digest"] == compute_batch_digest(2)
        report = read_report(driver)
    assert report["digest"] == compute_batch_digest(0)  # recomputed: half of it was on the lost node
    expected_notes = [
        f"Actor {index} lost its node" for index in (worker_actor_index, worker_actor_index + 1)
    ]
    assert [note.split(";")[0] for note in report["notes"][len(faults) :]] == expected_notes


@pytest.mark.parametrize(
    ("file_name", "content", "node_package"),
    [
        ("moe_runner-0.0.1.dist-info/METADATA", "Name: moe-runner\nVersion: 0.0.1\n", "moe-runner 0.0.1"),
        ("sitecustomize.py", HIDE_PACKAGE_SCRIPT, "no moe-runner"),
    ],
    ids=["another version", "no package"],
)
def test_error_names_node_with_wrong_package_version(tmp_path, file_name, content, node_package):
    site_directory = tmp_path / "site"
    path = site_directory / file_name
    path.parent.mkdir(parents=True)
    path.write_text(content)
    with (
        start_two_nodes(worker_env={"PYTHONPATH": str(site_directory)}) as cluster,
        start_driver("report_actor_error", cluster.address, env=cluster.env, cwd=tmp_path) as driver,
    ):
        message = read_report(driver)
    assert f"(127.0.0.1) has {node_package}, but the driver has" in message
    assert "install moe-runner" in message
