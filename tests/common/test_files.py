import json
import os
import signal
import stat
import subprocess
import sys

import pytest

from moe_common.errors import InputError
from moe_common.files import check_output_path, write_output

WRITE_SCRIPT = """
import os, signal, sys
from moe_common.files import write_output

print("before")
with write_output(sys.argv[1], force=True) as path:
    path.write_text("output\\n")
    if len(sys.argv) > 2:
        os.kill(os.getpid(), int(sys.argv[2]))
print("after")
"""


def write_text(path, text, force=False):
    with write_output(path, force) as temporary_path:
        temporary_path.write_text(text)


def test_existing_file_is_replaced_only_with_force(tmp_path):
    write_text(tmp_path / "a.csv", "first")
    with pytest.raises(FileExistsError, match="--force"):
        write_text(tmp_path / "a.csv", "second")
    assert (tmp_path / "a.csv").read_text() == "first"
    write_text(tmp_path / "a.csv", "second", force=True)
    assert (tmp_path / "a.csv").read_text() == "second"


def test_failed_write_keeps_the_previous_file(tmp_path):
    write_text(tmp_path / "a.csv", "first")
    with pytest.raises(OSError, match="full"), write_output(tmp_path / "a.csv", force=True) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("full")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.csv": "first"}


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_stop_signal_leaves_no_partial_file(tmp_path, signal_number):
    command = [sys.executable, "-c", WRITE_SCRIPT, tmp_path / "a.csv", str(signal_number.value)]
    # `nohup` makes its children ignore SIGHUP.
    process = subprocess.run(command, preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL))
    assert process.returncode == 128 + signal_number
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_replaced_file_keeps_its_mode_and_is_private_while_written(tmp_path, mode):
    path = tmp_path / "a.csv"
    path.touch()
    path.chmod(mode)
    with write_output(path, force=True) as temporary_path:
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_new_file_gets_the_default_mode(tmp_path):
    (tmp_path / "reference").touch()
    write_text(tmp_path / "a.csv", "")
    assert (tmp_path / "a.csv").stat().st_mode == (tmp_path / "reference").stat().st_mode


@pytest.mark.parametrize(("log_mode", "previous_text"), [("a", "log\n"), ("w", "")])
@pytest.mark.parametrize("output_path", ["/dev/stdout", "/dev/fd/1", "link.csv"])
def test_redirected_stdout_is_appended_to(tmp_path, output_path, log_mode, previous_text):
    (tmp_path / "link.csv").symlink_to("/dev/stdout")
    (tmp_path / "log").write_text("log\n")
    with (tmp_path / "log").open(log_mode) as log:
        subprocess.run(
            [sys.executable, "-c", WRITE_SCRIPT, output_path], stdout=log, cwd=tmp_path, check=True
        )
    assert (tmp_path / "log").read_text() == f"{previous_text}before\noutput\nafter\n"


def test_file_behind_stdout_is_not_replaced(tmp_path):
    (tmp_path / "log").write_text("log\n")
    with (tmp_path / "log").open("a") as log:
        command = [sys.executable, "-c", WRITE_SCRIPT, tmp_path / "log"]
        process = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, text=True)
    assert "is redirected to" in process.stderr
    assert (tmp_path / "log").read_text() == "log\nbefore\n"


def test_named_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        write_text(tmp_path / "pipe", "", force=True)


@pytest.mark.parametrize("input_name", ["traces/a.csv", "traces", "symlink.csv"])
@pytest.mark.parametrize(
    "output_name", ["traces/a.csv", "symlink.csv", "hardlink.csv", "linked_directory/a.csv"]
)
def test_input_is_not_an_output_through_any_link(tmp_path, input_name, output_name):
    write_text(tmp_path / "traces" / "a.csv", "input")
    (tmp_path / "symlink.csv").symlink_to("traces/a.csv")
    (tmp_path / "hardlink.csv").hardlink_to(tmp_path / "traces" / "a.csv")
    (tmp_path / "linked_directory").symlink_to("traces")
    with pytest.raises(InputError, match="is the same file as the input"):
        check_output_path(tmp_path / output_name, force=True, inputs=[None, "950pr", tmp_path / input_name])


def test_only_the_files_of_a_run_are_protected(tmp_path):
    for name in ("cores.parquet", "export.parquet"):
        write_text(tmp_path / name, "table")
    write_text(tmp_path / "run.json", json.dumps({"tables": ["cores"]}))
    for name in ("cores.parquet", "run.json"):
        with pytest.raises(InputError, match="is part of the run"):
            write_text(tmp_path / name, "other", force=True)
    write_text(tmp_path / "export.parquet", "other", force=True)
    assert (tmp_path / "export.parquet").read_text() == "other"
