"""`plan`, and the cost of the whole step in estimating a long trace, against the first release."""

import tempfile
from pathlib import Path

from benchmarks.bench_execution import RELEASE_COMMIT, extract_release
from benchmarks.harness import BenchmarkResult, run_command
from moe_workloads.generation.synthesis import synth

PLAN_CASES = (
    ("deepseek-v3", "a3", 320, "10 s"),
    ("deepseek-v4-pro", "950dt", 384, ""),
    ("qwen3-30b-a3b", "910b2", 16, ""),
)


def measure_plan(model, chip, max_devices, target):
    arguments = ("plan", "--model", model, "--chip", chip, "--max-devices", max_devices, "--tpot-ms", 50)
    seconds = min(run_command(*arguments, samples_memory=False).seconds for _ in range(2))
    return BenchmarkResult("plan", f"{model}, up to {max_devices} x {chip}", "CLI", seconds, target=target)


def compare_estimation_with_release(directory):
    trace_path = directory / "trace.parquet"
    synth("deepseek-v3", batch=1024, steps=1000, out=trace_path)
    arguments = ("replay", trace_path, "--model", "deepseek-v3", "--ep", 32, "--execute", 0, "--force")
    environments = {"current": None, "release": extract_release(directory)}
    seconds = {name: [] for name in environments}
    for _ in range(4):  # the first round fills the compilation caches
        for name, env in environments.items():
            metrics = run_command(*arguments, "--out", directory / name, env=env, samples_memory=False)
            seconds[name].append(metrics.seconds)
    return BenchmarkResult(
        work="replay --execute 0",
        case="DeepSeek-V3, 1,000 steps, EP32",
        interface="CLI",
        seconds=min(seconds["current"]),
        baseline=f"{RELEASE_COMMIT}, without the whole step",
        baseline_seconds=min(seconds["release"]),
        target="0.77x",
    )


def run_benchmarks():
    for case in PLAN_CASES:
        yield measure_plan(*case)
    with tempfile.TemporaryDirectory() as directory:
        yield compare_estimation_with_release(Path(directory))
