"""Compares `npu_grouped_matmul` with the fastest PyTorch baseline, on equal threads and uncached weights."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.arithmetic import select_arithmetic
from aicore_kernels.matmul.codegen.builder import I32, I64, POINTER, FunctionBuilder, Variable, VectorType
from aicore_kernels.matmul.codegen.compiler import load_function_address
from aicore_kernels.matmul.codegen.target import get_host_target
from aicore_kernels.quantize.quantizers import quantize_rows, quantize_weights
from aicore_kernels.torch_api import float8_e8m0fnu, npu_grouped_matmul, pack_weight
from aicore_kernels.torch_api.matmul import SPLIT_K, SPLIT_M
from aicore_kernels.torch_api.tensors import FORMAT_TAGS, to_tensor
from benchmarks.harness import BenchmarkResult, keep_freed_memory, measure_best_seconds
from benchmarks.torch_baselines import list_implementations, multiply_groups
from moe_common.arrays import ceil_div
from moe_workloads.example import EXAMPLE_TRACE
from moe_workloads.loading import load_trace

MODES = {
    "w8a8": ("int8", "channel"),
    "fp8-block": ("e4m3", "block"),
    "hif8-block": ("hif8", "block"),
    "mxfp8": ("e4m3", "mx"),
    "mxfp4": ("e2m1", "mx"),
    "e5m2 per-channel": ("e5m2", "channel"),
    "e1m2 MX": ("e1m2", "mx"),
}
"""(format, scaling)"""
SHAPES = {
    "Qwen3-30B gate/up": (2048, 1536),
    "DeepSeek-V3 down": (2048, 7168),
    "GLM-4.5 down": (1536, 5120),
    "odd": (2880, 1112),
}
"""(K, N)"""
WEIGHT_BYTES = 384 * 2**20
PEAK_ITERATION_COUNT = 5_000_000


class GroupPattern(NamedTuple):
    label: str
    group_sizes: list[int]
    """Repeated over the experts."""
    packed_target: str = ""
    unpacked_target: str = ""


def _count_accumulators(target):
    return 12 if target.lane_count == 8 else 24


def _emit_peak_loop(module, target, format_name):
    """`entry(buffer, iteration_count)` repeats independent multiply-adds on registers."""
    arithmetic = select_arithmetic(format_name, format_name, target)
    builder = FunctionBuilder(module, "entry", (POINTER, I64))
    buffer, iteration_count = builder.arguments
    operand = buffer.load(VectorType(I32, target.lane_count))
    vector_type = VectorType(arithmetic.accumulator_type, target.lane_count)
    accumulators = [Variable((buffer + 64 * i).load(vector_type)) for i in range(_count_accumulators(target))]
    is_fused = target.has_byte_dot or arithmetic.accumulator_type != I32
    with builder.emit_loop(0, iteration_count):
        for accumulator in accumulators:
            # A separate multiplication must depend on the accumulator, or LLVM hoists it out of the loop.
            value = accumulator.load()
            accumulator.store(arithmetic.multiply_add(value, operand, operand if is_fused else value))
    for i, accumulator in enumerate(accumulators):
        (buffer + 64 * i).store(accumulator.load())
    builder.emit_return()


def measure_peak_flops(format_name):
    """Operations per second of the kernels' multiply-add instruction, on all threads."""
    target = get_host_target()
    thread_count = torch.get_num_threads()
    function_type = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
    peak_loop = function_type(load_function_address(_emit_peak_loop, format_name))
    buffers = np.zeros((thread_count, 2048), np.uint8)
    with ThreadPoolExecutor(thread_count) as executor:

        def run_on_all_threads():
            list(executor.map(lambda buffer: peak_loop(buffer.ctypes.data, PEAK_ITERATION_COUNT), buffers))

        seconds = measure_best_seconds({"peak": run_on_all_threads})["peak"]
    arithmetic = select_arithmetic(format_name, format_name, target)
    products_per_instruction = target.lane_count * arithmetic.elements_per_word / arithmetic.steps_per_word
    instruction_count = thread_count * PEAK_ITERATION_COUNT * _count_accumulators(target)
    return 2 * products_per_instruction * instruction_count / seconds


def measure_read_bandwidth():
    """Bytes per second, on all threads."""
    data = torch.ones(2**26, dtype=torch.int64)
    return data.nbytes / measure_best_seconds({"sum": data.sum})["sum"]


def _replicate_expert(tensor, expert_count):
    """Concatenate replicas of one expert [1, ...], preserving the storage order."""
    if tensor.ndim > 2 and tensor.stride(1) < tensor.stride(2):
        return _replicate_expert(tensor.transpose(1, 2), expert_count).transpose(1, 2)
    return torch.cat([tensor.view(torch.uint8)] * expert_count).view(tensor.dtype)


def _build_options(format_name, scaling, group_sizes, group_type):
    scale_tag = float8_e8m0fnu if scaling == "mx" else None
    return {
        "x_dtype": FORMAT_TAGS.get(format_name),
        "weight_dtype": FORMAT_TAGS.get(format_name),
        "scale_dtype": scale_tag,
        "per_token_scale_dtype": scale_tag,
        "group_list": torch.tensor(group_sizes),
        "group_list_type": 1,
        "group_type": group_type,
        "split_item": 2,
        "output_dtype": torch.bfloat16,
    }


def _run_grouped_matmul(x, weight, options):
    return npu_grouped_matmul([x], [weight], **options)[0]


def _select_baselines(candidate_implementations, run_implementation, group_sizes, trial_group_count):
    """`run_implementation` bound to the two that are fastest on the first `trial_group_count` groups."""
    trials = {
        name: partial(run_implementation, implementation, group_sizes=group_sizes[:trial_group_count])
        for name, implementation in candidate_implementations.items()
    }
    seconds = measure_best_seconds(trials, 2)
    fastest_names = sorted(seconds, key=seconds.get)[:2]
    return {
        name: partial(run_implementation, candidate_implementations[name], group_sizes=group_sizes)
        for name in fastest_names
    }


def _measure_with_baselines(variants, baselines):
    """(seconds of each variant and baseline, name of the fastest baseline). Their outputs must agree."""
    first_variant = next(iter(variants.values()))
    expected = first_variant().float()
    for name, baseline in baselines.items():
        error = (baseline().float() - expected).norm()
        assert error < 0.02 * expected.norm(), f"the output of {name} differs from npu_grouped_matmul's"
    seconds = measure_best_seconds(baselines | variants, 4)
    return seconds, min(baselines, key=seconds.get)


def benchmark_split_m(mode_name, shape_name, patterns, weight_bytes=WEIGHT_BYTES):
    format_name, scaling = MODES[mode_name]
    k, n = SHAPES[shape_name]
    rng = np.random.default_rng(0)
    max_expert_count = ceil_div(weight_bytes * 8, k * n * FORMATS[format_name].bits)
    codes, scales = quantize_weights(rng.standard_normal((1, k, n), np.float32), format_name, scaling)
    all_weights = _replicate_expert(to_tensor(codes, format_name), max_expert_count)
    all_weight_scales = _replicate_expert(torch.from_numpy(scales), max_expert_count)
    peak_flops = measure_peak_flops(format_name)
    peak_bandwidth = measure_read_bandwidth()
    for pattern in patterns:
        # Large groups are compute-bound, so fewer experts give a sufficient duration.
        expert_count = (
            max_expert_count if np.mean(pattern.group_sizes) < 100 else max(max_expert_count // 6, 4)
        )
        group_sizes = np.resize(pattern.group_sizes, expert_count).tolist()
        weight = all_weights[:expert_count]
        weight_scale = all_weight_scales[:expert_count]
        codes, scales = quantize_rows(
            rng.standard_normal((sum(group_sizes), k), np.float32), format_name, scaling
        )
        x = to_tensor(codes, format_name)
        x_scale = torch.from_numpy(scales)
        options = _build_options(format_name, scaling, group_sizes, SPLIT_M)
        options |= {"scale": [weight_scale], "per_token_scale": [x_scale]}
        variants = {
            "packed": partial(_run_grouped_matmul, x, pack_weight(weight), options),
            "unpacked": partial(_run_grouped_matmul, x, weight, options),
        }
        run_implementation = partial(
            multiply_groups, x=x, x_scale=x_scale, weight=weight, weight_scale=weight_scale
        )
        baselines = _select_baselines(
            list_implementations(format_name, scaling, k),
            run_implementation,
            group_sizes,
            trial_group_count=3,
        )
        seconds, baseline_name = _measure_with_baselines(variants, baselines)
        read_bytes = weight.nbytes * np.count_nonzero(group_sizes) / expert_count
        for variant, target in {"packed": pattern.packed_target, "unpacked": pattern.unpacked_target}.items():
            flops = 2 * len(x) * k * n / seconds[variant]
            bandwidth = read_bytes / seconds[variant]
            yield BenchmarkResult(
                f"{mode_name}, {variant}",
                case=f"{shape_name}, {pattern.label}",
                interface="torch_api",
                seconds=seconds[variant],
                baseline=baseline_name,
                baseline_seconds=seconds[baseline_name],
                target=target,
                detail=(
                    f"{flops / 1e9:.0f} GOP/s ({flops / peak_flops:.0%} of peak); "
                    f"{bandwidth / 1e9:.0f} GB/s ({bandwidth / peak_bandwidth:.0%} of read bandwidth)"
                ),
            )


def benchmark_split_k(group_sizes, label, target, m=2048, n=1536):
    rng = np.random.default_rng(0)
    k = sum(group_sizes)
    block_count = k // 128 + len(group_sizes)
    x = torch.from_numpy(rng.standard_normal((k, m))).to(torch.float8_e4m3fn).T
    weight = torch.from_numpy(rng.standard_normal((k, n))).to(torch.float8_e4m3fn)
    x_scale = torch.rand(block_count, m).T
    weight_scale = torch.rand(block_count, n // 128)
    options = _build_options("e4m3", "block", group_sizes, SPLIT_K)
    options |= {"scale": [weight_scale], "per_token_scale": [x_scale]}

    def run_implementation(implementation, group_sizes):
        out = torch.empty(len(group_sizes), m, n, dtype=torch.bfloat16)
        start = 0
        for group_index, size in enumerate(group_sizes):
            group = slice(start, start + size)
            first_block = start // 128 + group_index
            blocks = slice(first_block, first_block + ceil_div(size, 128))
            out[group_index] = implementation(
                x[:, group], x_scale[:, blocks], weight[group], weight_scale[blocks]
            )
            start += size
        return out

    variants = {"split-K": partial(_run_grouped_matmul, x, weight, options)}
    baselines = _select_baselines(
        list_implementations("e4m3", "block", k=1), run_implementation, group_sizes, trial_group_count=2
    )
    seconds, baseline_name = _measure_with_baselines(variants, baselines)
    return BenchmarkResult(
        "fp8-block, split-K",
        case=f"{m}x{n}, {label}",
        interface="torch_api",
        seconds=seconds["split-K"],
        baseline=baseline_name,
        baseline_seconds=seconds[baseline_name],
        target=target,
    )


def run_benchmarks(mode_names=MODES, shape_names=SHAPES):
    keep_freed_memory()
    decode_group_sizes = load_trace(EXAMPLE_TRACE).counts[50, 12].tolist()
    for mode_name in mode_names:
        compute_bound_target = "1.8x" if mode_name == "w8a8" else "1.1x or 90% of peak"
        mode_shape_names = shape_names if mode_name in ("w8a8", "fp8-block") else list(shape_names)[:1]
        for shape_name in mode_shape_names:
            patterns = [
                GroupPattern("1-4 rows", [1, 2, 3, 4], packed_target="6x", unpacked_target="2x"),
                GroupPattern("about 32 rows", [32, 27, 38, 31], packed_target="2x", unpacked_target="1x"),
                GroupPattern("256 rows", [256], packed_target=compute_bound_target, unpacked_target="1x"),
            ]
            if shape_name == "odd":
                patterns.append(
                    GroupPattern("a granite decode step", decode_group_sizes, unpacked_target="1x")
                )
            yield from benchmark_split_m(mode_name, shape_name, patterns)
        cached_pattern = GroupPattern("one expert in cache, 2 rows", [2])
        yield from benchmark_split_m(mode_name, "Qwen3-30B gate/up", [cached_pattern], weight_bytes=1)
    yield benchmark_split_k([1, 2, 3, 4] * 4, "K of 1-4", target="2x")
    yield benchmark_split_k([32, 27, 38, 31] * 2, "K about 32", target="1x")
    yield benchmark_split_k([256, 300, 1000, 517], "K of 256-1000", target="1x")
