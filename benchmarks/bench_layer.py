"""Compares vllm-ascend's call sequence, from gating to combine, with the fastest plain PyTorch layer."""

from functools import partial
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from aicore_kernels.torch_api import install_as_torch_npu
from benchmarks.harness import BenchmarkResult, keep_freed_memory, measure_best_seconds
from benchmarks.server_layers import prepare_layer, quantize_checkpoint_weight, run_vllm_ascend_layer
from benchmarks.torch_layer import list_implementations, run_expert, run_torch_layer
from moe_common.arrays import ceil_div


class LayerShape(NamedTuple):
    name: str
    expert_count: int
    k: int
    hidden_size: int
    expert_width: int


class Step(NamedTuple):
    name: str
    token_count: int
    round_count: int
    target: str


QWEN3_30B = LayerShape("Qwen3-30B", expert_count=128, k=8, hidden_size=2048, expert_width=768)
MODES = ("w8a8", "w4a8", "w4a16", "mxfp8", "w4a8-mx")
STEPS = (
    Step("decode", 1, round_count=10, target="2x"),
    Step("decode", 16, round_count=3, target="2x"),
    Step("decode", 64, round_count=3, target="2x"),
    Step("prefill", 1024, round_count=2, target="1x"),
)
MAX_RELATIVE_DIFFERENCE = 0.15
"""Between the two layers' outputs. Most baselines do not quantize activations."""


def _replicate_expert(expert_count, tensor):
    """[1, ...] -> [expert_count, ...] with the same layout. Separate copies keep the weights out of cache."""
    strides = (tensor.numel(), *tensor.stride()[1:])
    return torch.empty_strided((expert_count, *tensor.shape[1:]), strides, dtype=tensor.dtype).copy_(tensor)


def _convert_expert(implementation, checkpoint):
    return [
        (implementation.convert_codes(codes[0]), implementation.convert_scale(scale[0], codes.shape[2]))
        for codes, scale in checkpoint
    ]


def _select_baseline(implementations, checkpoint, rows):
    """The name of the fastest implementation for one expert with `rows`."""
    functions = {
        name: partial(run_expert, implementation.multiply, _convert_expert(implementation, checkpoint), rows)
        for name, implementation in implementations.items()
    }
    seconds = measure_best_seconds(functions, rounds=3)
    return min(seconds, key=seconds.get)


def _time_layers(layers, shape, step):
    """Best seconds of each layer, by name. Each round has other logits, and so other experts."""
    x = torch.randn(step.token_count, shape.hidden_size).bfloat16()
    logits = torch.randn(step.round_count, step.token_count, shape.expert_count)
    outputs = {}

    def run_next_round(name, logits_iterator):
        outputs[name] = layers[name](x, next(logits_iterator), shape.k).float()

    functions = {name: partial(run_next_round, name, iter(logits)) for name in layers}
    seconds = measure_best_seconds(functions, step.round_count)
    difference = (outputs["kernels"] - outputs["torch"]).norm() / outputs["torch"].norm()
    if not difference < MAX_RELATIVE_DIFFERENCE:
        raise RuntimeError(f"the layers' outputs differ by {difference:.1%} with {step.token_count} tokens")
    return seconds


def benchmark_mode(mode, shape, steps):
    matrix_shapes = (2 * shape.expert_width, shape.hidden_size), (shape.hidden_size, shape.expert_width)
    checkpoint = [quantize_checkpoint_weight(torch.randn(1, n, k) / k**0.5, mode) for n, k in matrix_shapes]
    layer = prepare_layer("vllm-ascend", mode, *checkpoint)
    layer = tree_map_only(torch.Tensor, partial(_replicate_expert, shape.expert_count), layer)
    implementations = list_implementations(mode)
    for step in steps:
        rows = torch.randn(ceil_div(step.token_count * shape.k, shape.expert_count), shape.hidden_size)
        baseline = _select_baseline(implementations, checkpoint, rows.bfloat16())
        expert = _convert_expert(implementations[baseline], checkpoint)
        experts = [tree_map_only(torch.Tensor, torch.clone, expert) for _ in range(shape.expert_count)]
        layers = {
            "kernels": partial(run_vllm_ascend_layer, layer),
            "torch": partial(run_torch_layer, implementations[baseline].multiply, experts),
        }
        seconds = _time_layers(layers, shape, step)
        del layers, experts  # before the next step allocates its own
        yield BenchmarkResult(
            work=f"{mode} layer",
            case=f"{shape.name}, {step.name}, T={step.token_count}",
            interface="torch_npu",
            seconds=seconds["kernels"],
            baseline=baseline,
            baseline_seconds=seconds["torch"],
            target=step.target,
        )


def run_benchmarks(shape=QWEN3_30B, steps=STEPS):
    keep_freed_memory()
    install_as_torch_npu()
    torch.manual_seed(0)
    for mode in MODES:
        yield from benchmark_mode(mode, shape, steps)
