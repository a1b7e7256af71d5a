"""The Ray actor class of every pool.

This module is pickled by value and imports only Ray (which brings psutil) and the standard library, so that a
node without the package can still report that it is missing.
"""

import os
import socket
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from typing import Any

import psutil
import ray

ActorIncarnation = tuple[str, int, float, bool]
"""Identifies one process of an actor: (node id, process id, its start time, whether it is a restart).

A plain tuple, because a class of this module would be pickled by value with every result.
"""


def get_installed_version() -> str | None:
    try:
        return metadata.version("moe-runner")
    except metadata.PackageNotFoundError:
        return None


class Actor:
    """Calls the functions that it receives, one at a time, and keeps no state between calls."""

    def __init__(self, driver_version: str | None) -> None:
        node_version = get_installed_version()
        if node_version != driver_version:
            node_package = f"moe-runner {node_version}" if node_version else "no moe-runner"
            raise RuntimeError(
                f"node {socket.gethostname()} ({ray.util.get_node_ip_address()}) has {node_package}, "
                f"but the driver has {driver_version}; "
                f"install moe-runner {driver_version} in the Python that runs Ray on every node"
            )
        context = ray.get_runtime_context()
        with warnings.catch_warnings(action="ignore"):  # Ray calls a deprecated function internally
            is_restart = context.was_current_actor_reconstructed
        self.incarnation = (context.get_node_id(), os.getpid(), psutil.Process().create_time(), is_restart)

    @ray.method(concurrency_group="calls")
    def call_function(self, function: Callable[..., Any], *args: Any) -> tuple[ActorIncarnation, Any]:
        return self.incarnation, function(*args)

    @ray.method(max_task_retries=0)  # Ray would announce each retry on stdout, even after the pool has closed
    def check_health(self) -> ActorIncarnation:
        """Runs in a separate thread, so a busy actor responds and a frozen one does not."""
        return self.incarnation


class Executor(Actor):
    """Only the name differs, which Ray shows as the process title."""


def kill_frozen_actor(handle: Any, pid: int, start_time: float) -> None:
    """Runs on the actor's node, since `ray.kill` of older Ray versions needs the process to respond."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.create_time() == start_time:
            process.kill()
            return
    ray.kill(handle, no_restart=False)  # a later process of the actor, which never responded
