"""`npu_scatter_list_`, validation included, against a loop of torch slice copies; and the quantizers."""

from functools import partial
from typing import NamedTuple

import torch

from aicore_kernels.torch_api.quantize import npu_dynamic_block_quant, npu_dynamic_quant
from aicore_kernels.torch_api.scatter import npu_scatter_list_
from benchmarks.harness import BenchmarkResult, measure_best_seconds


class ScatterCase(NamedTuple):
    name: str
    cache_shape: tuple[int, ...]
    axis: int
    """Counted on updates."""
    token_count: int
    request_count: int = 256


CASES = (
    ScatterCase("1 token, 8 heads x 128", (8, 256, 128), axis=2, token_count=1),
    ScatterCase("1 token, latent 576", (1, 256, 576), axis=2, token_count=1),
    ScatterCase("1 token, BSND 5 heads x 72", (255, 5, 72), axis=1, token_count=1),
    ScatterCase("1 token, last axis, 2 heads x 64", (2, 64, 256), axis=3, token_count=1),
    ScatterCase("16 tokens, 8 heads x 128", (8, 256, 128), axis=2, token_count=16),
    ScatterCase("200 tokens, 8 heads x 128", (8, 256, 128), axis=2, token_count=200),
    ScatterCase("200 tokens, last axis, 2 heads x 64", (2, 64, 256), axis=3, token_count=200),
    ScatterCase("8,000 tokens, 8 heads x 128", (8, 8192, 128), axis=2, token_count=8000, request_count=2),
)


def measure_scatter(case):
    torch.manual_seed(0)
    cache_axis = case.axis - 1
    actual_caches = [torch.zeros(case.cache_shape, dtype=torch.bfloat16) for _ in range(case.request_count)]
    expected_caches = [torch.zeros_like(cache) for cache in actual_caches]
    update_shape = list(case.cache_shape)
    update_shape[cache_axis] = case.token_count
    updates = torch.randn(case.request_count, *update_shape, dtype=torch.bfloat16)
    indices = torch.randint(case.cache_shape[cache_axis] - case.token_count + 1, (case.request_count,))

    def run_scatter_list():
        npu_scatter_list_(actual_caches, indices, updates, axis=case.axis)

    def copy_slices():
        for cache, start, update in zip(expected_caches, indices.tolist(), updates.unbind(), strict=True):
            cache.narrow(cache_axis, start, case.token_count).copy_(update)

    round_count = 100 if case.token_count <= 16 else 15
    seconds = measure_best_seconds({"torch_api": run_scatter_list, "baseline": copy_slices}, round_count)
    if not all(map(torch.equal, actual_caches, expected_caches)):
        raise RuntimeError(f"scatter_list differs from slicing for {case.name}")
    return BenchmarkResult(
        "scatter_list",
        case=f"{case.request_count} requests, {case.name}",
        interface="torch_api",
        seconds=seconds["torch_api"],
        baseline="torch slice copies",
        baseline_seconds=seconds["baseline"],
        target="3x" if case.token_count == 1 else "1x",
    )


def quantize_int8_with_torch(x):
    scale = x.abs().amax(-1, keepdim=True).float() / 127
    return (x / scale).round_().to(torch.int8), scale


def quantize_e4m3_with_torch(x):
    blocks = x.view(-1, 128)
    scale = blocks.abs().amax(-1, keepdim=True).float() / 448
    return (blocks / scale).to(torch.float8_e4m3fn), scale


def measure_quantizer(name, quantize, quantize_with_torch):
    x = torch.randn(512, 7168, dtype=torch.bfloat16)
    functions = {"torch_api": partial(quantize, x), "baseline": partial(quantize_with_torch, x)}
    seconds = measure_best_seconds(functions, 15)
    return BenchmarkResult(
        "quantize",
        case=f"512 x 7168 bf16, {name}",
        interface="torch_api",
        seconds=seconds["torch_api"],
        baseline="torch ops",
        baseline_seconds=seconds["baseline"],
    )


def run_benchmarks():
    for case in CASES:
        yield measure_scatter(case)
    yield measure_quantizer("int8 per token", npu_dynamic_quant, quantize_int8_with_torch)
    quantize_e4m3 = partial(npu_dynamic_block_quant, dst_type=torch.float8_e4m3fn)
    yield measure_quantizer("e4m3 per 1x128", quantize_e4m3, quantize_e4m3_with_torch)
