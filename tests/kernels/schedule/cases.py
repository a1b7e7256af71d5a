"""Kernels and random launches for the scheduler's tests."""

import numpy as np

from aicore_kernels.group_list import Groups
from aicore_kernels.schedule.kernel import Kernel

# (architecture, number format, scaling)
FAMILIES = {
    "gb": ("950", "e4m3", "block"),
    "plain": ("950", "int8", "channel"),
    "mx": ("950", "e4m3", "mx"),
    "fp4": ("950", "e2m1", "mx"),
    "910b": ("910b", "int8", "channel"),
}


def build_kernel(family, *, core_count, n, k=1024, **options):
    arch, format_name, scaling = FAMILIES[family]
    return Kernel(
        arch=arch,
        core_count=core_count,
        activation_format=format_name,
        weight_format=format_name,
        scaling=scaling,
        n=n,
        k=k,
        **options,
    )


def generate_launch(rng, family):
    """(kernel, groups, m), covering ragged and empty groups, layouts, padding, sparse lists and tuning."""
    entry_count = int(rng.choice([1, 2, 3, 8, 20]))
    size_limit = rng.choice([2, 30, 300, 2600 // entry_count + 1])
    sizes = rng.integers(0, size_limit, entry_count)
    sizes[rng.random(entry_count) >= 0.8] = 0
    split_k = family != "910b" and rng.random() < 0.2
    m = int(rng.integers(1, 1400)) if split_k else int(sizes.sum() + rng.choice([0, 0, 500]))
    kernel = build_kernel(
        family,
        core_count=int(rng.choice([1, 3, 8, 20, 24, 32])),
        n=int(rng.choice([rng.integers(1, 700), rng.integers(1, 2600), 256, 2048])),
        k=7168,
        weight_transposed=not split_k and bool(rng.integers(2)),
        weight_nz=not split_k and rng.random() < 0.7,
        split_k=split_k,
        out_format=str(rng.choice(["bf16", "fp16", "int32"])),
        tile=(48, 80) if rng.random() < 0.1 else None,
        tokens_per_expert=min(m, int(rng.choice([0, 0, 20, 128, 200, 600]))),
    )
    groups = Groups.from_sizes(sizes)
    if not split_k and rng.random() < 0.3:  # a sparse list, whose empty entries come last
        groups = Groups(rng.permutation(entry_count), sizes[np.argsort(sizes == 0, kind="stable")])
    return kernel, groups, m
