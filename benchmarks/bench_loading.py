"""Loading a 15-million-row DeepSeek-V3 table, compared with pyarrow alone and with a tenth of the steps."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import BenchmarkResult

STEP_COUNT = 1000
ROUND_COUNT = 3

# Each load runs in a new process, so that its peak memory is measured in isolation. Imports are not timed.
MEASUREMENT_SCRIPT = """
import json, sys, threading, time
import pandas, psutil, pyarrow.csv, pyarrow.parquet
from moe_workloads.loading import load_trace

path, loader = sys.argv[1:]
read_with_pyarrow = pyarrow.csv.read_csv if path.endswith(".csv") else pyarrow.parquet.read_table
rss_samples = [psutil.Process().memory_info().rss]

def sample_memory():
    while True:
        rss_samples.append(psutil.Process().memory_info().rss)
        time.sleep(0.01)

threading.Thread(target=sample_memory, daemon=True).start()
start = time.perf_counter()
result = read_with_pyarrow(path) if loader == "pyarrow" else load_trace(path, model="deepseek-v3")
seconds = time.perf_counter() - start
print(json.dumps({"seconds": seconds, "peak_mib": (max(rss_samples) - rss_samples[0]) / 2**20}))
"""


class Measurement(NamedTuple):
    seconds: float
    peak_mib: float


def measure_loads(cases):
    """The minimum time and minimum peak memory of each (path, loader). The cases are interleaved."""
    samples_by_case = {case: [] for case in cases}
    for _ in range(ROUND_COUNT):
        for case, samples in samples_by_case.items():
            output = subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT, *case])
            samples.append(Measurement(**json.loads(output)))
    return [
        Measurement(
            seconds=min(sample.seconds for sample in samples),
            peak_mib=min(sample.peak_mib for sample in samples),
        )
        for samples in samples_by_case.values()
    ]


def run_benchmarks():
    from moe_workloads.generation.synthesis import synth
    from moe_workloads.traces.writing import write_trace

    trace = synth("deepseek-v3", batch=4096, steps=STEP_COUNT)
    row_count = (trace.counts > 0).sum()
    with tempfile.TemporaryDirectory() as directory:
        for extension in ("csv", "parquet"):
            large_path = Path(directory, f"large.{extension}")
            small_path = Path(directory, f"small.{extension}")
            write_trace(trace, large_path)
            write_trace(trace.select_steps(slice(STEP_COUNT // 10)), small_path)
            large, baseline, small = measure_loads(
                [(large_path, "load_trace"), (large_path, "pyarrow"), (small_path, "load_trace")]
            )
            yield BenchmarkResult(
                work="loading",
                case=f"DeepSeek-V3, {STEP_COUNT:,} steps, {row_count / 1e6:.1f} million rows, {extension}",
                interface="load_trace",
                seconds=large.seconds,
                baseline="bare pyarrow read",
                baseline_seconds=baseline.seconds,
                target=f"at most 1.5x + 1 s ({1.5 * baseline.seconds + 1:.2f} s)",
                detail=f"peak {large.peak_mib:,.0f} MiB; bare {baseline.peak_mib:,.0f} MiB",
            )
            time_ratio = large.seconds / small.seconds
            memory_ratio = large.peak_mib / small.peak_mib
            yield BenchmarkResult(
                work="loading",
                case=f"ten times the steps, {extension}",
                interface="load_trace",
                seconds=large.seconds,
                baseline=f"{STEP_COUNT // 10} steps",
                baseline_seconds=small.seconds,
                target="at most 10x the time and memory",
                detail=f"{time_ratio:.1f}x the time, {memory_ratio:.1f}x the memory",
            )
