"""Starts, inspects and stops the Python subprocesses of the Ray tests."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[3]


def create_private_home(home_directory):
    """Environment variables for a new HOME. Its one file stops stock Ray from querying a metadata address."""
    home_directory.mkdir()
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home_directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }


@contextmanager
def start_python(*args, env, cwd=REPOSITORY_ROOT):
    """Run Python with piped streams in a new process group. Afterwards it is killed with its descendants."""
    base_env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    base_env["RAY_worker_niceness"] = "0"  # on a busy host, Ray's default of 15 would starve health checks
    with subprocess.Popen(
        [sys.executable, *map(str, args)],
        env=base_env | env,
        cwd=cwd,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_process_tree(psutil.Process(process.pid))


def start_driver(function_name, *args, env, cwd=REPOSITORY_ROOT):
    """Run a function of ray_drivers.py."""
    return start_python(Path(__file__).with_name("ray_drivers.py"), function_name, *args, env=env, cwd=cwd)


def resume_driver(process):
    print(file=process.stdin, flush=True)


def read_report(process):
    """The next line of the process's stdout, parsed as JSON."""
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return json.loads(line)


def get_command_line(process):
    """Empty if the process has exited."""
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def kill_process_tree(root_process):
    processes = [root_process, *root_process.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(get_command_line, processes)))


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_s} s"
        time.sleep(0.02)
