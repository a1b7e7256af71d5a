"""Compares W4A8 with W8A8 at 1-4 rows an expert, and the servers' plain layouts with packed weights."""

from functools import partial

import torch

from aicore_kernels.torch_api import npu_grouped_matmul, pack_weight, quantize_input, quantize_weight
from benchmarks.bench_matmul import SHAPES, WEIGHT_BYTES
from benchmarks.harness import BenchmarkResult, keep_freed_memory, measure_best_seconds

COMPARISONS = (
    ("w4a8, packed", "w8a8, packed", "1.5x"),
    ("w4a8, unpacked", "w8a8, unpacked", "1.5x"),
    ("w8a8, unpacked", "w8a8, packed", ""),
)
"""(variant, baseline, target)"""


def _build_variants(quant, k, n, group_sizes):
    """The call on weights stored (G, K, N) and on their packed copy. The experts are replicas of one."""
    expert_count = len(group_sizes)
    x = quantize_input(torch.randn(int(group_sizes.sum()), k), quant)
    expert = quantize_weight(torch.randn(1, k, n), quant)
    weight = torch.cat([expert.codes] * expert_count)
    options = {name: [torch.cat(tensors * expert_count)] for name, tensors in expert.arguments.items()}
    options |= {"group_list": group_sizes, "group_list_type": 1, "group_type": 0, "split_item": 2}
    multiply = partial(npu_grouped_matmul, [x.codes], output_dtype=torch.bfloat16, **x.arguments, **options)
    return {
        f"{quant}, packed": partial(multiply, [pack_weight(weight)]),
        f"{quant}, unpacked": partial(multiply, [weight]),
    }


def run_benchmarks():
    keep_freed_memory()
    torch.manual_seed(0)
    for shape_name, (k, n) in SHAPES.items():
        group_sizes = torch.arange(1, 5).repeat(WEIGHT_BYTES // (4 * k * n))
        variants = _build_variants("w8a8", k, n, group_sizes) | _build_variants("w4a8", k, n, group_sizes)
        seconds = measure_best_seconds(variants, rounds=10)
        for variant, baseline, target in COMPARISONS:
            yield BenchmarkResult(
                variant,
                case=f"{shape_name}, 1-4 rows",
                interface="torch_api",
                seconds=seconds[variant],
                baseline=baseline,
                baseline_seconds=seconds[baseline],
                target=target,
                detail=f"{len(group_sizes) * k * n / seconds[variant] / 1e9:.0f} G weights/s",
            )
