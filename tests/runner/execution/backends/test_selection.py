import subprocess
import sys
from importlib.util import find_spec

import pytest

from moe_runner.execution.backends.selection import BACKENDS
from moe_runner.execution.options import BACKEND_CHOICES

requires_no_torch_npu = pytest.mark.skipif(bool(find_spec("torch_npu")), reason="torch_npu is installed")

# Runs a command, then prints which of Ray and torch it imported.
IMPORT_REPORTING_SCRIPT = """
import atexit, sys
from moe_runner.cli import main

atexit.register(lambda: print("imported", *sorted({"ray", "torch"} & sys.modules.keys())))
main(sys.argv[1:])
"""


def run_replay_in_subprocess(*args):
    command = [sys.executable, "-c", IMPORT_REPORTING_SCRIPT, "replay", "--execute", "1", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_backend_choices_match_backend_table():
    assert sorted(BACKEND_CHOICES) == sorted(["auto", *BACKENDS])


@requires_no_torch_npu
def test_auto_selects_emulator_without_importing_torch():
    process = run_replay_in_subprocess("--actors", "1")
    assert process.returncode == 0
    assert process.stdout.endswith("imported ray\n")
    assert "auto chose emulate: this machine has no NPU" in process.stderr


@requires_no_torch_npu
def test_npu_backend_without_devices_exits_with_2():
    process = run_replay_in_subprocess("--backend", "npu")
    assert process.returncode == 2
    assert process.stdout == "imported ray\n"
    assert "no NPU" in process.stderr


def test_auto_exits_with_2_and_every_reason_if_no_backend_can_run(shared_ray, cli):
    result = cli("replay", "--execute", 1, "--tile", "16x16", "--actors", 33)
    assert result.exit_code == 2
    assert "no back end can run" in result.stderr
    assert "npu: an NPU schedules its own tiles" in result.stderr
    assert "emulate: --actors 33 is more than the chip's 32 cores" in result.stderr
