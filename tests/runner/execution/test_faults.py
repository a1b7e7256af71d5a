"""Replays with faults injected while they run."""

import json
import os
import re
import sys

import numpy as np
import psutil
import pytest

from moe_runner import open_run
from tests.runner.execution.processes import REPOSITORY_ROOT, get_command_line, resume_driver, start_python
from tests.runner.execution.two_nodes import list_actor_processes, start_two_nodes
from tests.runner.small_runs import write_tiny_replay_inputs

# Pauses after the given numbers of finished tasks, with others in flight, until the test injects a fault.
PAUSING_DRIVER = """
import functools, json, sys
from unittest.mock import patch

from moe_runner.cli import main
from moe_runner.execution import dispatch, nodes, pool, tasks
from tests.runner.execution.ray_drivers import prefer_head_node

prefer_head_node()
run_tasks = dispatch.Dispatcher.run_tasks

def run_tasks_with_pauses(*args):
    for finished_count, finished_task in enumerate(run_tasks(*args), start=1):
        yield finished_task
        pause(finished_count)

prepare_node = nodes._prepare_node
pauses = json.loads(sys.argv[1])

def pause(finished_count):
    if finished_count in pauses:
        pauses.remove(finished_count)
        print("paused", file=sys.__stdout__, flush=True)
        input()

with (
    patch.object(nodes, "_prepare_node", lambda *args: pause(0) or prepare_node(*args)),
    patch.object(dispatch.Dispatcher, "run_tasks", run_tasks_with_pauses),
    patch.object(pool, "Patience", functools.partial(pool.Patience, frozen_s=6)),
    patch.object(tasks, "MAX_TASK_BYTES", 1),
    patch.object(tasks.MemoryModel, "estimate_weight_bytes", lambda *_: 0),  # one work item a task
):
    main(sys.argv[2:])
"""


@pytest.fixture
def replay_command(tmp_path):
    """32 items in two layers."""
    inputs = write_tiny_replay_inputs(tmp_path, np.random.default_rng(0).integers(1, 20, (16, 2, 4)))
    return ("replay", *inputs, "--ep", 1, "--execute", "all", "--actors", 4, "--tile", "16x16")


@pytest.fixture
def expected_digest(shared_ray, cli, replay_command):
    return json.loads(cli(*replay_command, "--json").stdout)["output_digest"]


def find_process(parent, title):
    return next(child for child in parent.children() if get_command_line(child).startswith(title))


def run_with_faults(command, faults, env, cwd):
    """`faults` has a function of the driver's process for each task count -> (exit code, stderr)."""
    env = env | {"PYTHONPATH": os.pathsep.join([*sys.path, str(REPOSITORY_ROOT)])}
    arguments = (json.dumps(list(faults)), *command, "--out", "run")
    with start_python("-c", PAUSING_DRIVER, *arguments, env=env, cwd=cwd) as driver:
        for inject_fault in faults.values():
            assert driver.stdout.readline() == "paused\n", driver.stderr.read()
            inject_fault(psutil.Process(driver.pid))
            resume_driver(driver)
        _, stderr = driver.communicate(timeout=200)
    return driver.returncode, stderr


def test_digest_is_unchanged_by_killed_and_frozen_actors_and_executors_and_a_lost_node(
    replay_command, expected_digest, tmp_path
):
    with start_two_nodes() as cluster:

        def kill_actor_and_executor(_):
            find_process(cluster.head_raylet, "ray::Actor").kill()
            find_process(cluster.worker_raylet, "ray::Executor").kill()

        def freeze_actor_and_executor(_):
            find_process(cluster.worker_raylet, "ray::Actor").suspend()
            find_process(cluster.head_raylet, "ray::Executor").suspend()

        faults = {
            2: freeze_actor_and_executor,
            12: kill_actor_and_executor,
            22: lambda _: cluster.kill_worker_node(),
        }
        command = (*replay_command, "--address", cluster.address)
        exit_code, stderr = run_with_faults(command, faults, cluster.env, tmp_path)

    assert exit_code == 0, stderr
    run = open_run(tmp_path / "run")
    assert run.summary["output_digest"] == expected_digest
    assert run.summary["mismatches"] == 0
    assert run.summary["nodes"] == 2
    notes = "\n".join(run.notes)
    for pattern in (
        "Actor .* died",
        "Actor .* did not answer for 6 s",
        "Executor .* did not answer",
        "Node .* was lost",
    ):
        assert re.search(pattern, notes), notes


@pytest.mark.parametrize("finished_count", [0, 3])
def test_run_moves_to_the_head_if_its_only_node_is_lost(
    replay_command, expected_digest, tmp_path, finished_count
):
    with start_two_nodes(head_cpu_count=0) as cluster:

        def kill_worker_node(_):
            assert not list_actor_processes(cluster.head_raylet)
            cluster.kill_worker_node()

        command = (*replay_command, "--address", cluster.address)
        exit_code, stderr = run_with_faults(
            command, {finished_count: kill_worker_node}, cluster.env, tmp_path
        )
    assert exit_code == 0, stderr
    assert open_run(tmp_path / "run").summary["output_digest"] == expected_digest


@pytest.mark.embedded_ray
def test_killed_raylet_is_named_and_the_run_resumes(cli, replay_command, expected_digest, tmp_path):
    def kill_raylet(driver):
        for child in driver.children(recursive=True):
            if get_command_line(child).startswith("ray::Executor"):  # or they could finish this short run
                child.suspend()
        next(child for child in driver.children() if child.name() == "raylet").kill()

    exit_code, stderr = run_with_faults(replay_command, {24: kill_raylet}, env={}, cwd=tmp_path)
    assert exit_code == 1
    assert "raylet" in stderr.splitlines()[-1]
    assert "--out run --resume" in stderr
    resumed = cli(*replay_command, "--out", "run", "--resume", "--json")
    assert "1 of 2 layers were already executed" in resumed.stderr
    assert json.loads(resumed.stdout)["output_digest"] == expected_digest
