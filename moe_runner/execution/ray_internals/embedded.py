"""The embedded Ray. It listens on loopback, contacts no outside address, and is removed afterwards."""

import logging
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants, services
from ray._private import utils as ray_utils
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.node import Node
from ray.job_config import JobConfig

from moe_common.errors import InputError
from moe_common.signals import STOP_SIGNALS, exit_on_signals, override_signal_handlers
from moe_runner.execution.ray_internals import worker_fork
from moe_runner.execution.ray_internals.fork_server import get_import_path, open_fork_server
from moe_runner.execution.ray_internals.private_settings import (
    apply_private_settings,
    do_nothing,
)
from moe_runner.execution.ray_internals.support import can_fork_workers

AGENTLESS_RAYLET_OPTIONS = (
    # The raylet exits with its agents, so a placeholder waits for the pipe from the raylet to close.
    "--dashboard_agent_command=sh -c cat",
    "--runtime_env_agent_command=sh -c cat",
    # With these given, the raylet does not wait for the agents to report them.
    "--dashboard_agent_listen_port=-1",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--runtime_env_agent_port=-1",
)
"""The agents serve the dashboard and runtime environments, and take longer to start than all the rest."""
WAIT_TIMEOUT_S = 10
"""For killed processes to exit, and for a new node to register."""


@contextmanager
def run_embedded_ray(
    object_store_bytes: int, resources: Mapping[str, float], preload: Sequence[str]
) -> Iterator[None]:
    """Run a private Ray for the block. However the block ends, none of its processes or files remain."""
    is_forking = can_fork_workers()  # otherwise the server only cleans up if the driver is killed
    with exit_on_signals(), open_fork_server(preload if is_forking else ()) as server:
        directory = server.directory
        try:
            with apply_private_settings(secrets.token_hex(32)), ExitStack() as startup_stack:
                reset_auth_token_state()  # Ray caches the token and its settings
                if is_forking:
                    # Only moe-runner's own actors run on a prestarted server, and they need no agent.
                    raylet_options = AGENTLESS_RAYLET_OPTIONS if server.is_prestarted else ()
                    startup_stack.enter_context(_enable_worker_forking(raylet_options))
                _start_ray(directory, object_store_bytes, resources)
            if server.process and not is_forking:
                _send_raylet_pid(server.process, directory)
            yield
        finally:
            # A second Ctrl-C must not interrupt the cleanup.
            with override_signal_handlers((signal.SIGINT, *STOP_SIGNALS), do_nothing):
                _stop_ray(directory)


def _send_raylet_pid(server: "subprocess.Popen[bytes]", directory: str) -> None:
    assert server.stdin
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet" and any(directory in argument for argument in child.cmdline()):
                os.write(server.stdin.fileno(), str(child.pid).encode())


@contextmanager
def _enable_worker_forking(raylet_options: Sequence[str]) -> Iterator[None]:
    """A raylet started in this block launches the client of the fork server instead of a worker."""
    start_raylet, start_ray_process = Node.start_raylet, services.start_ray_process

    def start_forking_raylet(node: Node, *args: Any) -> None:
        node._ray_params.worker_path = worker_fork.__file__
        start_raylet(node, *args)
        # Ray polls for the new node only once a second.
        _wait_until(lambda: bool(node.get_gcs_client().get_all_node_info(timeout=30)))

    def start_process(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == "raylet":
            command = [*command, *raylet_options]  # the last value of an option counts
        return start_ray_process(command, process_type, **options)

    with (
        patch.multiple(Node, start_raylet=start_forking_raylet),
        patch.multiple(services, start_ray_process=start_process),
        patch.multiple(services, _site_flags=lambda: ["-I", "-S"]),  # the client needs no packages
    ):
        yield


def _start_ray(directory: str, object_store_bytes: int, resources: Mapping[str, float]) -> None:
    try:
        _init_ray(
            address="local",
            num_cpus=min(
                ray_utils.get_num_cpus(), len(psutil.Process().cpu_affinity())
            ),  # Ray ignores affinity
            resources={**resources, "TPU": 0},  # TPU detection queries a metadata address
            object_store_memory=max(object_store_bytes, ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES),
            include_dashboard=False,
            # Actors import from the driver's path, not from the current directory.
            job_config=JobConfig(_py_driver_sys_path=get_import_path()),
            _temp_dir=f"{directory}/ray",  # Ray makes this directory accessible to every user
        )
    except ValueError as error:  # such as too little memory for the object store
        raise InputError(
            f"Ray cannot start with an object store of {object_store_bytes / 1e9:.1f} GB: {error}"
        ) from error


def _init_ray(**options: Any) -> None:
    """`ray.init` without informational logs, and without the two SIGTERM handlers that it never removes."""
    with (
        patch.multiple(ray_utils, set_sigterm_handler=do_nothing),
        patch.multiple(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
    ):
        ray.init(logging_level=logging.WARNING, log_to_driver=False, **options)


def _stop_ray(directory: str) -> None:
    def kill_node(node: Node, **_: object) -> None:  # a graceful stop is slower, and nothing needs saving
        _kill_child_processes(directory)
        node.live_processes()  # collects their exit codes

    try:
        with patch.multiple(Node, kill_all_processes=kill_node):
            ray.shutdown()
    finally:
        _kill_child_processes(directory)
        shutil.rmtree(directory, ignore_errors=True)
        reset_auth_token_state()


def _kill_child_processes(directory: str) -> None:
    """Kill the child processes that have `directory` in their command line, and their descendants.

    Unlike Ray's list of processes, this also covers an interrupted start.
    """
    target_processes = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(directory in argument for argument in child.cmdline()):
                child.suspend()  # so that it starts no further processes
                target_processes += [*child.children(recursive=True), child]
    for process in target_processes:
        with suppress(psutil.Error):
            process.kill()
    _wait_until(lambda: not any(map(_is_running, target_processes)))
    psutil.wait_procs(target_processes, timeout=0)  # reaps the direct children


def _wait_until(condition: Callable[[], bool]) -> None:
    """Poll `condition`. Returns without an error after `WAIT_TIMEOUT_S`."""
    deadline = time.monotonic() + WAIT_TIMEOUT_S
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
