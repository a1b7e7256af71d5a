"""Whole `replay` commands against the first release, their memory, and one launch on the pool."""

import io
import os
import subprocess
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import torch

import moe_runner
from aicore_kernels.torch_api import npu_grouped_matmul, pack_weight, quantize_input, quantize_weight
from benchmarks.harness import BenchmarkResult, measure_best_seconds
from benchmarks.replay_cases import DEEPSEEK_LONG, DEEPSEEK_STEP, GRANITE, QWEN_LONG, QWEN_SHORT, run_replay
from moe_runner.execution.ray_start import ray_session

RELEASE_COMMIT = "8c6e054"
RELEASE_TARGETS = {GRANITE: "1x", QWEN_SHORT: "2x", QWEN_LONG: "2x", DEEPSEEK_STEP: "2x", DEEPSEEK_LONG: "2x"}
ROUND_COUNT = 2


def extract_release(directory):
    """Write the release's source from this repository -> the environment in which Python imports it."""
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return {
        "PYTHONPATH": os.pathsep.join(str(Path(directory, name)) for name in ("", "kernels", "workloads"))
    }


def compare_with_release(case, arguments, release_env, target):
    summaries = {}

    def run_version(version, env):
        _, summaries[version] = run_replay(*arguments, env=env, cpus=2)

    versions = {"current": None, "release": release_env}
    seconds = measure_best_seconds(
        {name: partial(run_version, name, env) for name, env in versions.items()}, ROUND_COUNT
    )
    assert summaries["current"]["output_digest"] == summaries["release"]["output_digest"]
    activities = ", ".join(
        f"{name} {value:.2g} s" for name, value in summaries["current"]["host_seconds"].items()
    )
    return BenchmarkResult(
        work="replay on two CPUs",
        case=case,
        interface="CLI",
        seconds=seconds["current"],
        baseline="0.1.0",
        baseline_seconds=seconds["release"],
        target=target,
        detail=f"{summaries['current']['executed_items']:,} items; {activities}",
    )


def measure_memory(case, arguments):
    metrics, _ = run_replay(*arguments, samples_memory=True)
    detail = f"peak {metrics.peak_bytes / 1e9:.1f} GB"
    return BenchmarkResult(
        work="replay, memory", case=case, interface="CLI", seconds=metrics.seconds, detail=detail
    )


def benchmark_commands():
    with tempfile.TemporaryDirectory() as directory:
        release_env = extract_release(directory)
        for env in None, release_env:  # fills the compilation caches
            run_replay("--execute", 200, env=env)
        yield compare_with_release("the demo", [], release_env, target="1x")
        for case, target in RELEASE_TARGETS.items():
            yield compare_with_release(str(case), case.write_arguments(directory), release_env, target)
        yield measure_memory("the demo", [])
        yield measure_memory("the demo, --execute 0", ["--execute", 0])
        for case in GRANITE._replace(layer_count=6), GRANITE, DEEPSEEK_STEP:
            yield measure_memory(str(case), case.write_arguments(directory))


def compare_with_in_process(quant, rows_per_expert):
    x = quantize_input(torch.randn(8 * rows_per_expert, 7168), quant)
    weight = quantize_weight(torch.randn(1, 7168, 4096).expand(8, -1, -1), quant)
    packed_weight = pack_weight(weight.codes)
    options = {
        **x.arguments,
        **weight.arguments,
        "group_list": torch.tensor([rows_per_expert] * 8),
        "group_list_type": 1,
        "group_type": 0,
        "split_item": 2,
        "output_dtype": torch.bfloat16,
    }
    for actor_count in (32, torch.get_num_threads()):
        with moe_runner.open_cores(actors=actor_count) as cores:
            candidates = {
                "pool": partial(cores.npu_grouped_matmul, [x.codes], [packed_weight], **options),
                "in process": partial(npu_grouped_matmul, [x.codes], [packed_weight], **options),
            }
            seconds = measure_best_seconds(candidates, 6)
        yield BenchmarkResult(
            work=f"One launch, {quant}",
            case=f"DeepSeek-V3 gate/up, 8 experts of {rows_per_expert} rows",
            interface=f"{actor_count} actors",
            seconds=seconds["pool"],
            baseline="in process",
            baseline_seconds=seconds["in process"],
            target="0.85x",
        )


def benchmark_launches():
    with ray_session(object_store_bytes=2**31):
        for quant in "fp8-block", "w8a8":
            yield from compare_with_in_process(quant, rows_per_expert=2048)


def run_benchmarks():
    yield from benchmark_commands()
    yield from list(benchmark_launches())  # finish first, as stdout is redirected while Ray runs
