"""The result record and the timers of all benchmarks."""

import ctypes
import os
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil


@dataclass(frozen=True)
class BenchmarkResult:
    work: str
    case: str
    interface: str
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None
    target: str = ""
    detail: str = ""


def measure_best_seconds(functions, rounds=5):
    """Fastest time of each named function. They run interleaved, so that noise affects all alike."""
    best = dict.fromkeys(functions, float("inf"))
    for _ in range(rounds):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def keep_freed_memory():
    """Have glibc reuse large blocks. PyTorch's temporaries otherwise cost it page faults."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


class CommandMetrics(NamedTuple):
    seconds: float
    peak_bytes: int
    """Of all the command's processes, with shared pages counted once (PSS); 0 if not sampled."""
    stdout: str


def run_command(*args, module="moe_runner", env=None, cpus=None, samples_memory=True):
    """Run `python -m MODULE ARGS` in an empty directory, on the first `cpus` CPUs or on all."""
    command = [sys.executable, "-m", module, *map(str, args)]
    if cpus:
        command = ["taskset", "-c", ",".join(map(str, psutil.Process().cpu_affinity()[:cpus])), *command]
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
    ):
        start_time, peak_bytes = time.perf_counter(), 0
        process = psutil.Popen(
            command, cwd=directory, env=os.environ | (env or {}), stdout=stdout, stderr=stderr
        )
        while samples_memory and process.poll() is None:
            sample_start_time = time.perf_counter()
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in processes))
            with suppress(psutil.TimeoutExpired):  # sampling takes at most a tenth of one CPU
                process.wait(max(0.1, 10 * (time.perf_counter() - sample_start_time)))
                break
        exit_code = process.wait()
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if exit_code:
            raise RuntimeError(f"{' '.join(command)} failed: {stderr.read()}")
        return CommandMetrics(seconds, peak_bytes, stdout.read())


def get_measured_directory():
    """The directory of published measurements: the first argument, or `measured` under MOE_RUNNER_DATA."""
    directory = (
        Path(sys.argv[1]) if len(sys.argv) > 1 else Path(os.environ.get("MOE_RUNNER_DATA", "."), "measured")
    )
    if not directory.is_dir():
        sys.exit(f"{directory} is not a directory; give that of the measurements, or set MOE_RUNNER_DATA")
    return directory
