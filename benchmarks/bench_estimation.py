"""Estimating a long DeepSeek-V3 trace, against a Python loop over its tiles; and reporting on the run."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkResult, measure_best_seconds, run_command
from moe_runner import replay
from moe_runner.deployment.deployment import make_deployment
from moe_runner.timing.operator_times import estimate_mlp_times
from moe_workloads.generation.synthesis import synth
from tests.runner.timing.reference import estimate_reference_launch

MODEL = "deepseek-v3"
DEVICE_COUNT = 32
BATCH_SIZE = 1024
STEP_COUNT = 1000
SAMPLED_WORK_ITEM_COUNT = 300
BASELINE = "Python loop over tiles (one thread; a sample, scaled)"


def get_group_sizes(trace):
    """[work items, slots] under contiguous placement."""
    return trace.counts.reshape(-1, trace.experts // DEVICE_COUNT)


def describe_case(trace):
    matmul_count = 2 * len(get_group_sizes(trace))
    return (
        f"DeepSeek-V3, {trace.steps:,} steps of {BATCH_SIZE:,} tokens, EP{DEVICE_COUNT}: "
        f"{matmul_count:,} matmuls"
    )


def measure_reference_seconds(deployment, group_sizes):
    """The reference's time for `group_sizes` [items, slots], scaled from a sample on which it must agree."""
    sample = group_sizes[np.random.default_rng(0).choice(len(group_sizes), SAMPLED_WORK_ITEM_COUNT)]
    resident_bytes = deployment.compute_resident_bytes(slot_count=group_sizes.shape[1])
    actual_us = estimate_mlp_times(deployment, sample).operator_us
    seconds = 0.0
    for operator in deployment.routed_matmuls:
        has_swiglu = operator.name == "gate_up" and deployment.fuses_swiglu
        start = time.perf_counter()
        launches = [
            estimate_reference_launch(
                deployment.chip, operator.kernel, sizes, sum(sizes), resident_bytes, has_swiglu=has_swiglu
            )
            for sizes in sample.tolist()
        ]
        seconds += time.perf_counter() - start
        np.testing.assert_allclose(
            actual_us[operator.name], [launch.time_us for launch in launches], rtol=1e-9
        )
    return seconds * len(group_sizes) / SAMPLED_WORK_ITEM_COUNT


def benchmark_replay_command(trace, trace_path, run_directory, baseline_seconds):
    options = ("--model", MODEL, "--ep", DEVICE_COUNT, "--execute", 0, "--json", "--force")
    seconds, peak_bytes, stdout = min(
        run_command("replay", trace_path, *options, "--out", run_directory) for _ in range(3)
    )
    assert json.loads(stdout)["total_items"] == len(get_group_sizes(trace))
    return BenchmarkResult(
        work="Estimation",
        case=describe_case(trace),
        interface="replay --execute 0",
        seconds=seconds,
        baseline=BASELINE,
        baseline_seconds=baseline_seconds,
        target="200x, 2 GB" if trace.steps == STEP_COUNT else "",
        detail=f"peak {peak_bytes / 1e9:.2f} GB",
    )


def benchmark_replay_function(trace, baseline_seconds):
    functions = {"replay": lambda: replay(trace, MODEL, ep=DEVICE_COUNT, execute=0)}
    return BenchmarkResult(
        work="Estimation",
        case=describe_case(trace),
        interface="moe_runner.replay",
        seconds=measure_best_seconds(functions, 2)["replay"],
        baseline=BASELINE,
        baseline_seconds=baseline_seconds,
    )


def benchmark_reports(run_directory, case):
    html_path = run_directory / "report.html"
    seconds, _, _ = run_command("report", run_directory, "--html", html_path)
    yield BenchmarkResult(
        work="Report",
        case=case,
        interface="report --html",
        seconds=seconds,
        target="10 s, 10 MB",
        detail=f"{html_path.stat().st_size / 1e6:.1f} MB",
    )
    seconds, _, _ = run_command("report", run_directory, "--table", "cores", "--step", "1-100")
    yield BenchmarkResult(
        work="Report", case="100 steps of that run", interface="report --table cores --step", seconds=seconds
    )


def benchmark_single_thread(group_sizes, chip, scheduler):
    deployment = make_deployment(MODEL, chip, scheduler=scheduler)
    functions = {"estimate": lambda: estimate_mlp_times(deployment, group_sizes, thread_count=1)}
    seconds = measure_best_seconds(functions, 3)["estimate"]
    has_reference = scheduler == "vendor"
    return BenchmarkResult(
        work="Estimation",
        case=f"{chip}, {scheduler} scheduler, one thread",
        interface="estimate_mlp_times",
        seconds=seconds,
        baseline=BASELINE if has_reference else "",
        baseline_seconds=measure_reference_seconds(deployment, group_sizes) if has_reference else None,
        detail=f"{2 * len(group_sizes) / seconds:,.0f} matmuls per second",
    )


def run_benchmarks():
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory, "run")
        for step_count in (STEP_COUNT // 10, STEP_COUNT):
            trace_path = Path(directory, f"{step_count}.parquet")
            trace = synth(MODEL, batch=BATCH_SIZE, steps=step_count, out=trace_path)
            group_sizes = get_group_sizes(trace)
            baseline_seconds = measure_reference_seconds(make_deployment(MODEL), group_sizes)
            yield benchmark_replay_command(trace, trace_path, run_directory, baseline_seconds)
        # The remaining cases use the longer trace.
        yield benchmark_replay_function(trace, baseline_seconds)
        yield from benchmark_reports(run_directory, describe_case(trace))
    for chip, scheduler in ("950pr", "vendor"), ("910b2", "vendor"), ("950pr", "balanced"):
        yield benchmark_single_thread(group_sizes[: len(group_sizes) // 10], chip, scheduler)
