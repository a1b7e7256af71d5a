"""Starts the process that forks the embedded Ray's workers. Imports no Ray, so that it can start early."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from moe_runner.execution.environment import override_environment
from moe_runner.execution.ray_internals import worker_fork

MAX_RAY_DIRECTORY_BYTES = 43
"""A socket path has at most 107 bytes, and Ray appends 64 to the path of its directory."""

PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: bind to loopback, probe no route
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the default from 2.56; earlier versions warn without it
    "RAY_worker_maximum_startup_concurrency": "32",
    "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",  # a small /dev/shm is a warning at any store size
    # Nothing reads the metrics, and every worker would spend CPU time on them.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    # None unsets a variable that configures another cluster.
    "RAY_ADDRESS": None,
    "RAY_AUTH_TOKEN_PATH": None,
    "RAY_ENABLE_K8S_TOKEN_AUTH": None,
    "RAY_GCS_SERVER_PORT": None,
    "RAY_JOB_CONFIG_JSON_ENV_VAR": None,
    "RAY_OVERRIDE_RESOURCES": None,
    "RAY_REDIS_ADDRESS": None,
    "RAY_RUNTIME_ENV_HOOK": None,
}


class ForkServer(NamedTuple):
    directory: str
    """Private. It has the server's socket, and Ray's files."""
    process: "subprocess.Popen[bytes] | None"
    """None outside Linux."""
    is_prestarted: bool = False


_unused_server: ContextVar[ForkServer | None] = ContextVar("unused_server", default=None)


@contextmanager
def prestart_fork_server(module_names: Sequence[str]) -> Iterator[None]:
    """Start a server for the next embedded Ray of the block, unless there is one."""
    if _unused_server.get():
        yield
        return
    with open_fork_server(module_names) as server:
        token = _unused_server.set(server._replace(is_prestarted=True))
        try:
            yield
        finally:
            _unused_server.reset(token)


def send_warm_up(warm_up: Callable[[], None]) -> None:
    """Have the prestarted server, if any, call `warm_up` once. It must be picklable and start no threads."""
    server = _unused_server.get()
    if server and server.process and server.process.stdin:
        path = Path(server.directory, worker_fork.WARM_UP_NAME)
        if not path.exists():
            path.write_bytes(pickle.dumps(warm_up))
            with suppress(BrokenPipeError):  # Ray's start then reports that no worker starts
                os.write(server.process.stdin.fileno(), worker_fork.WARM_UP_REQUEST)


@contextmanager
def open_fork_server(module_names: Sequence[str]) -> Iterator[ForkServer]:
    """The prestarted server, or else a new one."""
    if server := _unused_server.get():
        _unused_server.set(None)
        yield server
        return
    directory = create_temporary_directory()
    try:
        if sys.platform != "linux":
            yield ForkServer(directory, None)
            return
        with _start_server(directory, module_names) as process:
            try:
                yield ForkServer(directory, process)
            finally:
                process.kill()  # it may still be compiling
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _start_server(directory: str, module_names: Sequence[str]) -> "subprocess.Popen[bytes]":
    with socket.socket(socket.AF_UNIX) as listener, override_environment(PRIVATE_ENVIRONMENT):
        listener.bind(f"{directory}/{worker_fork.SOCKET_NAME}")
        listener.listen()  # requests queue while the server imports
        arguments = ["serve", directory, str(listener.fileno()), *worker_fork.COMMON_MODULES, *module_names]
        return subprocess.Popen(
            [sys.executable, "-P", worker_fork.__file__, *arguments],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(get_import_path())},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            process_group=0,  # so that the terminal's Ctrl-C does not reach it
        )


def create_temporary_directory() -> str:
    """A private directory whose path is short enough for Ray's sockets in a `ray` subdirectory."""
    path_bytes = len(os.fsencode(tempfile.gettempdir())) + len("/moe-12345678/ray")
    return tempfile.mkdtemp(prefix="moe-", dir=None if path_bytes <= MAX_RAY_DIRECTORY_BYTES else "/tmp")


def get_import_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]
