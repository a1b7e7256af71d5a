"""The run time of `place` and `sweep` on DeepSeek-V3, and the search's results on held-out granite steps.

Needs the traces under MOE_RUNNER_DATA.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import BenchmarkResult, run_command
from moe_runner import load_trace, place
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.placement import Placement
from moe_runner.placement.eplb import compute_eplb_layout
from moe_runner.placement.search import search_layout
from moe_runner.timing.trace_times import estimate_trace_times
from moe_workloads.traces.trace import Trace

GRANITE_DEVICE_COUNT = 8


def measure_commands(trace_directory):
    table_path = trace_directory / "dsv3_sglang_decode_in1000out1000.json"
    place(Trace.from_counts(np.arange(16).reshape(2, 1, 8)), model="mixtral-8x7b", ep=2)  # compiles
    with tempfile.TemporaryDirectory() as directory:
        # A trace with steps is searched twice: for the comparison, and for the output file.
        trace_path = Path(directory, "steps.npy")
        np.save(trace_path, load_trace(table_path, model="deepseek-v3", batch=4096, steps=200).counts)
        options = ("--ep", 32, "--redundant", 32, "--out", Path(directory, "map.json"))
        seconds, _, _ = run_command("place", trace_path, "--model", "deepseek-v3", *options)
    yield BenchmarkResult(
        "place", "DeepSeek-V3, 58 layers, 200 steps, EP32, 32 redundant", "CLI", seconds, target="20 s"
    )
    options = ("--batch", 4096, "--steps", 200, "--ep", "8,16,32,64,128,256")
    seconds, _, _ = run_command("sweep", table_path, "--model", "deepseek-v3", *options)
    yield BenchmarkResult(
        "sweep", "DeepSeek-V3, 58 layers, 200 steps, EP 8 to 256", "CLI", seconds, target="15 s"
    )


def compute_imbalance(counts, layout):
    """With an expert's rows split exactly evenly over its replicas, as EPLB itself assumes."""
    loads = [
        (counts[:, layer_index] / np.bincount(layer_layout.ravel()))[:, layer_layout].sum(axis=2)
        for layer_index, layer_layout in enumerate(layout)
    ]
    return (np.max(loads, axis=2) / np.mean(loads, axis=2)).mean()


def compare_imbalance(trace, layout, eplb_layout):
    imbalance = compute_imbalance(trace.counts, layout)
    eplb_imbalance = compute_imbalance(trace.counts, eplb_layout)
    excess_reduction = 1 - (imbalance - 1) / (eplb_imbalance - 1)
    return f"{imbalance:.3f}, EPLB {eplb_imbalance:.3f}, {excess_reduction:.0%} less excess"


def compare_times(trace, layout, eplb_layout, deployment):
    def estimate_time_us(layout):
        return estimate_trace_times(trace, deployment, Placement(layout)).time_us

    layer_layout = np.arange(trace.experts).reshape(GRANITE_DEVICE_COUNT, -1)
    contiguous_layout = np.tile(layer_layout, (trace.layers, 1, 1))
    time_us = estimate_time_us(layout)
    return (
        f"{time_us / estimate_time_us(eplb_layout) - 1:+.1%} against EPLB, "
        f"{time_us / estimate_time_us(contiguous_layout) - 1:+.1%} against contiguous"
    )


def measure_search_quality(trace_directory):
    traces = {name: load_trace(trace_directory / f"granite_{name}.csv") for name in ("chat", "code")}
    train_counts = np.concatenate([trace.counts[1:49] for trace in traces.values()])
    test_traces = {name: trace.select_steps(slice(49, None)) for name, trace in traces.items()}
    granite_deployment = make_deployment("granite-3.1-1b")
    for deployment, redundant_count in ((None, 8), (granite_deployment, 8), (granite_deployment, 0)):
        start_time = time.perf_counter()
        layout = search_layout(train_counts, GRANITE_DEVICE_COUNT, redundant_count, deployment=deployment)
        seconds = time.perf_counter() - start_time
        eplb_layout = compute_eplb_layout(train_counts.sum(axis=0), GRANITE_DEVICE_COUNT, redundant_count)
        details = []
        for name, trace in test_traces.items():
            if deployment:
                details.append(f"{name} {compare_times(trace, layout, eplb_layout, deployment)}")
            else:
                details.append(f"{name} {compare_imbalance(trace, layout, eplb_layout)}")
        yield BenchmarkResult(
            f"search for {'modelled time' if deployment else 'tokens'}",
            f"granite, EP{GRANITE_DEVICE_COUNT}, {redundant_count} redundant, held-out steps",
            "Python",
            seconds,
            target="at most 1% slower than either" if deployment else "40% less excess imbalance than EPLB",
            detail="; ".join(details),
        )


def run_benchmarks():
    if "MOE_RUNNER_DATA" in os.environ:
        trace_directory = Path(os.environ["MOE_RUNNER_DATA"], "traces")
        yield from measure_commands(trace_directory)
        yield from measure_search_quality(trace_directory)
