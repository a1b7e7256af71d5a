"""Starts the embedded Ray's workers as forks of one process that has already imported Ray and NumPy.

A new Python worker spends most of its start-up time and memory on those imports, and a pool has 32 workers.
This file runs as a script in two roles. The server imports the modules, then forks on request. The client is
what Ray launches instead of a worker: it sends its arguments and environment to the server, and exits. Ray
gets a worker's process id from the worker itself, so it accepts the fork.

Imports are local, because the client starts once for every worker.
"""

import marshal
import os
import sys
from _socket import AF_UNIX, socket

SOCKET_NAME = "fork"
"""Next to Ray's temporary directory, in a directory that only its owner can access."""
WARM_UP_NAME = "warm_up"
"""In that directory: a pickled function, which the server calls when it reads `WARM_UP_REQUEST`."""
WARM_UP_REQUEST = b"w"
WORKER_MODULE = "ray._private.workers.default_worker"
COMMON_MODULES = (
    WORKER_MODULE,
    "numpy",
    "pyarrow.json",
    "pydantic.v1",
    "ray._common.pydantic_compat",
    "ray._common.usage.usage_lib",
    "ray._private.arrow_serialization",
    "ray._private.authentication_test_utils",
)
"""What every worker imports before its first call."""


def request_worker(arguments: list[str]) -> None:
    option = next(argument for argument in arguments if argument.startswith("--temp-dir="))
    ray_directory = option.removeprefix("--temp-dir=")
    connection = socket(AF_UNIX)
    connection.connect(f"{ray_directory}/../{SOCKET_NAME}")
    connection.sendall(marshal.dumps((arguments, dict(os.environ))))


def serve_requests(directory: str, listener_fd: int, module_names: list[str]) -> None:
    """Fork a worker for each request. Clean up when stdin closes, which means that the driver was killed.

    With stock workers no request names the raylet, so the driver writes its process id to stdin.
    """
    import gc
    import pickle
    import select
    import shutil
    import signal
    from contextlib import suppress
    from importlib import import_module
    from pathlib import Path
    from socket import socket

    import psutil

    # A fork does not inherit threads, so the libraries must start none.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"
    gc.disable()  # imports create little garbage
    for module_name in module_names:
        with suppress(Exception):  # the call that needs the module reports the import error
            import_module(module_name)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket(fileno=listener_fd)
    raylet_agents: list[psutil.Process] = []  # they would outlive the raylet by a minute
    while True:
        readable_files, _, _ = select.select([sys.stdin, listener], [], [])
        if sys.stdin in readable_files:
            message = os.read(sys.stdin.fileno(), 32)
            if not message:
                break
            if message.startswith(WARM_UP_REQUEST):
                with suppress(Exception):  # the first task reports it
                    pickle.loads(Path(directory, WARM_UP_NAME).read_bytes())()
            if raylet_pid := message.removeprefix(WARM_UP_REQUEST):
                with suppress(psutil.Error):
                    raylet_agents = psutil.Process(int(raylet_pid)).children()
            continue
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as stream:
            try:
                arguments, environment = marshal.loads(stream.read())
            except EOFError:  # the client was killed while it was sending
                continue
        if not raylet_agents:
            with suppress(psutil.Error):
                raylet_agents = psutil.Process(int(environment["RAY_RAYLET_PID"])).children()
        gc.freeze()  # the collector would otherwise write to, and so copy, every shared page
        if os.fork() == 0:
            gc.enable()
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _run_worker(arguments, environment)
            return
    for process in raylet_agents + psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(directory, ignore_errors=True)


def _run_worker(arguments: list[str], environment: dict[str, str]) -> None:
    import runpy
    from contextlib import suppress
    from pathlib import Path

    from ray._private.authentication_test_utils import reset_auth_token_state

    # As for Ray's regular workers: a separate process group to kill, and the highest OOM score.
    os.setpgid(0, 0)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.environ.update(environment)
    reset_auth_token_state()  # also makes Ray read its settings from the new environment
    sys.argv[1:] = arguments
    sys.modules.pop(WORKER_MODULE)
    runpy.run_module(WORKER_MODULE, run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve_requests(directory=sys.argv[2], listener_fd=int(sys.argv[3]), module_names=sys.argv[4:])
    else:
        request_worker(sys.argv[1:])
