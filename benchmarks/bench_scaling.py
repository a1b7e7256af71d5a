"""How `replay` scales over this machine's CPUs and, at the address in MOE_RUNNER_ADDRESS, over a cluster."""

import os
import tempfile

import psutil

import moe_runner
from benchmarks.harness import BenchmarkResult
from benchmarks.replay_cases import DEEPSEEK_LONG, DEEPSEEK_STEP, GRANITE, QWEN_LONG, run_replay


def measure_cpu_scaling(case, arguments):
    """Two CPUs against all; on a machine with two, one against both."""
    cpu_count = len(psutil.Process().cpu_affinity())
    low_count = 2 if cpu_count > 2 else 1
    (low, low_summary), (high, summary) = (
        run_replay(*arguments, cpus=count) for count in (low_count, cpu_count)
    )
    assert summary["output_digest"] == low_summary["output_digest"]
    parallel_seconds = (low.seconds - high.seconds) / (1 / low_count - 1 / cpu_count)  # Amdahl's law
    serial_seconds = high.seconds - parallel_seconds / cpu_count
    task_speedup = low_summary["host_seconds"]["tasks"] / summary["host_seconds"]["tasks"]
    return BenchmarkResult(
        work="replay",
        case=str(case),
        interface=f"{cpu_count} CPUs",
        seconds=high.seconds,
        baseline=f"{low_count} CPUs",
        baseline_seconds=low.seconds,
        target="6x for 16 against 2",
        detail=f"tasks alone {task_speedup:.1f}x; serial {serial_seconds:.1f} s, "
        f"{serial_seconds / (serial_seconds + parallel_seconds):.1%} of the time on one CPU",
    )


def count_network_bytes():
    counters = psutil.net_io_counters(pernic=True)
    return sum(counter.bytes_sent + counter.bytes_recv for name, counter in counters.items() if name != "lo")


def measure_cluster(case, arguments, address):
    """Run it on a head without CPUs, so that all work is remote."""
    embedded, _ = run_replay(*arguments)
    run_directory = arguments[0].with_suffix(".run")
    start_bytes = count_network_bytes()
    metrics, summary = run_replay(*arguments, "--address", address, "--out", run_directory)
    link_bytes = count_network_bytes() - start_bytes
    run = moe_runner.open_run(run_directory)
    weight_bytes = run.workload.trace.counts.any(axis=0).sum() * run.workload.deployment.expert_bytes
    seconds = summary["host_seconds"]
    # Without Ray's own processes and the executors' other work, so the driver's fraction is an upper bound.
    cpu_seconds = seconds["operands"] + seconds["verification"] + run.table("host_cores")["host_cpu_s"].sum()
    return BenchmarkResult(
        work="replay",
        case=str(case),
        interface=f"a cluster; nodes that execute: {summary['nodes']}",
        seconds=metrics.seconds,
        baseline="embedded Ray",
        baseline_seconds=embedded.seconds,
        target="link 2%, driver 5%",
        detail=f"link {link_bytes / 1e6:.0f} MB, {link_bytes / weight_bytes:.2%} of the weights; driver "
        f"{seconds['driver']:.2f} CPU s, {seconds['driver'] / cpu_seconds:.1%}; "
        f"start-up {seconds['start_up']:.1f} s",
    )


def run_benchmarks():
    run_replay("--verify", "checksum")  # fills the compilation caches
    with tempfile.TemporaryDirectory() as directory:
        if address := os.environ.get("MOE_RUNNER_ADDRESS"):
            for case in QWEN_LONG, DEEPSEEK_STEP:
                yield measure_cluster(case, case.write_arguments(directory), address)
        else:
            for case in GRANITE, DEEPSEEK_STEP, DEEPSEEK_LONG._replace(layer_count=8):
                yield measure_cpu_scaling(case, case.write_arguments(directory))
