import os
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from moe_common.errors import InputError
from moe_runner.cli import main

# A shell's background job ignores SIGINT, and the drivers that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def find_embedded_ray_error():
    """Why the installed Ray cannot be embedded, or None."""
    from moe_runner.execution.ray_internals.support import check_embedded_support

    try:
        check_embedded_support()
    except InputError as error:
        return str(error)


def pytest_runtest_setup(item):
    if item.get_closest_marker("embedded_ray") and (error := find_embedded_ray_error()):
        pytest.skip(error)


@pytest.fixture(scope="session")
def data_directory():
    """The directory of third-party traces, measurements and operator cases, which are not distributed."""
    if "MOE_RUNNER_DATA" not in os.environ:
        pytest.skip("MOE_RUNNER_DATA is not set")
    return Path(os.environ["MOE_RUNNER_DATA"]).resolve()


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """A function that runs `moe-runner ARGS...` in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_command(*args):
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        output = capsys.readouterr()
        return CommandResult(exit_code=exit_info.value.code, stdout=output.out, stderr=output.err)

    return run_command


@pytest.fixture(scope="session")
def shared_ray_stack():
    """Owns the Ray of `shared_ray`. A module that needs a different Ray calls `close()` to stop this one."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def shared_ray(shared_ray_stack):
    """Starts Ray unless it is running, and leaves it running for later modules. `ray_session` uses it."""
    import ray

    from moe_runner.deployment.deployment import make_deployment
    from moe_runner.execution.prestart import preload_kernels, prestart_workers
    from moe_runner.execution.ray_start import ray_session
    from tests.runner.execution.two_nodes import join_two_nodes

    if not ray.is_initialized():
        if find_embedded_ray_error():
            shared_ray_stack.enter_context(join_two_nodes())
        else:
            shared_ray_stack.enter_context(prestart_workers(address=None))
            preload_kernels(make_deployment("granite-3.1-1b"))
            shared_ray_stack.enter_context(ray_session(object_store_bytes=2**31))
