"""Exit codes, and what the program imports."""

import subprocess
import sys

import pytest

import moe_runner
from moe_common.errors import InputError
from moe_runner import driver
from moe_runner.cli import app


def make_replay_raise(monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(driver, "replay", raise_error)


@pytest.mark.parametrize(
    ("error_type", "expected_exit_code"),
    [(InputError, 2), (FileNotFoundError, 2), (RuntimeError, 1), (OSError, 1), (MemoryError, 1)],
)
def test_error_is_printed_with_its_exit_code(cli, monkeypatch, error_type, expected_exit_code):
    make_replay_raise(monkeypatch, error_type("the cause"))
    result = cli("replay")
    assert result.exit_code == expected_exit_code
    assert result.stderr == "error: the cause\n"


def test_internal_value_error_is_not_reported_as_invalid_input(cli, monkeypatch):
    make_replay_raise(monkeypatch, ValueError("operands could not be broadcast together"))
    with pytest.raises(ValueError, match="broadcast"):
        cli("replay")


def test_help_imports_no_numeric_library():
    script = (
        "import atexit, sys; from moe_runner.cli import main;"
        "libraries = {'numpy', 'pandas', 'torch', 'numba', 'ray'};"
        "atexit.register(lambda: print(sorted(libraries & set(sys.modules))));"
        "main(['replay', '--help'])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "Usage" in output
    assert output.splitlines()[-1] == "[]"


@pytest.mark.parametrize("command_name", [command.name for command in app.registered_commands])
def test_each_command_is_a_python_function(command_name):
    assert callable(getattr(moe_runner, command_name.replace("-", "_")))
