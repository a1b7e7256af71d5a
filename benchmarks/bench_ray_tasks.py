"""The whole `replay` command against plain Ray tasks that run PyTorch, in every mode."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import moe_runner
from aicore_kernels.matmul.reference import decode_to_float64
from aicore_kernels.modes import QUANT_MODES
from benchmarks import ray_tasks_baseline
from benchmarks.bench_layer import MAX_RELATIVE_DIFFERENCE
from benchmarks.harness import BenchmarkResult, measure_best_seconds, run_command
from benchmarks.replay_cases import QWEN_LONG, run_replay
from moe_runner.execution.arena import Arena
from moe_runner.execution.backends.emulator import EmulatorBackend
from moe_runner.execution.executor import InlineClient
from moe_runner.execution.operands import SeededOperands
from moe_runner.execution.pipeline import ExecutorSettings, TaskInput, run_task

CASE = QWEN_LONG._replace(layer_count=4)


def select_implementation(trace_path, quant):
    """The fastest PyTorch implementation for the first work item on one thread, after checking its output."""
    chip = ray_tasks_baseline.select_chip(quant)
    workload = moe_runner.replay(
        trace_path, CASE.model, chip=chip, ep=CASE.ep, quant=quant, execute=0
    ).workload
    deployment, work_items = workload.deployment, workload.build_work_items(*np.zeros((3, 1), np.int64))
    operators, mode = deployment.routed_matmuls, deployment.mode
    layer, experts, sizes = (
        work_items.layer_ids[0],
        work_items.slot_experts[0],
        work_items.group_sizes[0].tolist(),
    )
    x = ray_tasks_baseline.generate_rows(operators, layer, work_items.step_ids[0], experts, sizes)
    candidates = {}
    for name in ray_tasks_baseline.list_implementation_names(mode):
        implementation = ray_tasks_baseline.Implementation(quant, name)
        weights = ray_tasks_baseline.generate_weights(
            implementation, operators, layer, experts, is_unpacked=True
        )
        candidates[name] = partial(
            ray_tasks_baseline.run_expert_mlp, implementation, operators, weights, x, sizes
        )
    seconds = measure_best_seconds(candidates, 3)
    name = min(seconds, key=seconds.get)

    settings = ExecutorSettings(checks_all_cells=False, backend=EmulatorBackend())
    _, [chain] = run_task(
        settings, InlineClient(1), Arena(2**30), TaskInput(deployment, work_items, SeededOperands(0))
    )
    expected, actual = decode_to_float64(chain.rows, "bf16"), decode_to_float64(candidates[name](), "bf16")
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    # Without quantized activations, the output differs by their rounding error too.
    max_error = MAX_RELATIVE_DIFFERENCE if name.startswith(ray_tasks_baseline.LAYER_PREFIX) else 0.06
    assert relative_error < max_error, (
        f"baseline {name} has a relative error of {relative_error:.3f} in {quant}"
    )
    return name


def compare_with_ray_tasks(arguments, quant):
    name = select_implementation(arguments[0], quant)
    mode_arguments = ["--quant", quant, "--chip", ray_tasks_baseline.select_chip(quant)]
    run_replay(*mode_arguments, "--verify", "checksum")  # fills the compilation caches
    before, summary = run_replay(*arguments, *mode_arguments)
    baseline = run_command(
        *(arguments[0], CASE.model, CASE.ep, quant, name),
        module=ray_tasks_baseline.__name__,
        env={"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])},
        samples_memory=False,
    )
    after, _ = run_replay(*arguments, *mode_arguments)
    return BenchmarkResult(
        work=f"replay, {quant}",
        case=str(CASE),
        interface="CLI",
        seconds=(before.seconds + after.seconds) / 2,
        baseline=f"Ray tasks, {name}",
        baseline_seconds=baseline.seconds,
        target="3x",
        detail=f"{summary['executed_items']:,} items",
    )


def run_benchmarks():
    torch.set_num_threads(1)  # as in a Ray task
    with tempfile.TemporaryDirectory() as directory:
        arguments = CASE.write_arguments(directory)
        for quant in QUANT_MODES:
            yield compare_with_ray_tasks(arguments, quant)
