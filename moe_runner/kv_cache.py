"""A work item's append to the KV cache, as the scatter_list launches that timing and execution use."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from aicore_kernels.layouts import LAYOUTS
from aicore_kernels.scatter.tiling import ScatterTiling, compute_scatter_tiling
from moe_common.arrays import IntArray, ceil_div
from moe_common.errors import check_choice

if TYPE_CHECKING:
    from moe_runner.chips.chip import Chip
    from moe_workloads.models import Model

KV_LAYOUTS = ("BNSD", "BSND", "PA_BnBsND", "PA_BnNBsD", "PA_NZ")
PAGE_TOKENS = 128
CACHE_ELEMENT_BYTES = 2
"""The cache stores 16-bit values in every quantization mode."""

_NZ_WIDTH = 16
_INDEX_BYTES = 4
_ENTRY_METADATA_BYTES = 2 * _INDEX_BYTES + 1
"""On-chip bytes for each tensor of the list: a start index, a length and a mask."""
_EXTRA_CACHE_TOKENS = 2
"""A real cache is much longer than the update, but the tiling depends only on its being longer."""


@dataclass(frozen=True)
class AppendLaunch:
    tiling: ScatterTiling
    lengths: IntArray
    """[entries]: tokens written to each tensor of the list; 0 is masked."""


def compute_request_lengths(token_count: int, request_count: int, device_count: int, device: int) -> IntArray:
    """New tokens of each request of `device`. Tokens are split evenly, and requests assigned round-robin."""
    if request_count <= 0:
        request_count = token_count
    min_length, remainder = divmod(token_count, max(request_count, 1))
    request_indices = np.arange(device, request_count, device_count)
    return np.asarray(min_length + (request_indices < remainder), np.int64)


def get_cache_entry_shape(model: "Model", kv_layout: str) -> tuple[int, int]:
    """(H, D) of one tensor of the list: its elements are stored [H, tokens, D]."""
    check_choice("--kv-layout", kv_layout, KV_LAYOUTS)
    layout = LAYOUTS[kv_layout]
    sizes = {"N": model.kv_heads, "D": model.kv_dim, "D1": ceil_div(model.kv_dim, _NZ_WIDTH), "D0": _NZ_WIDTH}
    token_axis = layout.stored_axes.index("Bs" if layout.is_paged else "S")
    outer_axes, inner_axes = layout.stored_axes[1:token_axis], layout.stored_axes[token_axis + 1 :]
    return math.prod(sizes[axis] for axis in outer_axes), math.prod(sizes[axis] for axis in inner_axes)


def compute_page_lengths(lengths: IntArray) -> IntArray:
    """Tokens written to each page. A trace has no context lengths, so each request starts a new page."""
    page_counts = ceil_div(lengths, PAGE_TOKENS)
    has_pages = page_counts > 0
    last_page_indices = page_counts.cumsum()[has_pages] - 1
    page_lengths = np.full(page_counts.sum(), PAGE_TOKENS)
    page_lengths[last_page_indices] = (lengths[has_pages] - 1) % PAGE_TOKENS + 1
    return page_lengths


def append_launches(model: "Model", chip: "Chip", kv_layout: str, lengths: IntArray) -> list[AppendLaunch]:
    """The launches that append `lengths` [requests] tokens: one each for K and V, none without tokens.

    A list whose metadata would exceed half of the on-chip buffer is split into several launches.
    """
    outer_size, inner_size = get_cache_entry_shape(model, kv_layout)
    is_paged = LAYOUTS[kv_layout].is_paged
    entry_lengths = compute_page_lengths(lengths) if is_paged else lengths
    max_entry_count = max(1, chip.ub_bytes // 2 // _ENTRY_METADATA_BYTES)
    launches = []
    for start in range(0, len(entry_lengths), max_entry_count):
        launch_lengths = entry_lengths[start : start + max_entry_count]
        max_length = int(launch_lengths.max())
        if not max_length:
            continue
        cache_length = max_length + _EXTRA_CACHE_TOKENS
        if is_paged:
            cache_length = min(cache_length, PAGE_TOKENS)
        tiling = compute_scatter_tiling(
            (outer_size, cache_length, inner_size),
            (len(launch_lengths), outer_size, max_length, inner_size),
            -2,
            CACHE_ELEMENT_BYTES,
            index_bytes=_INDEX_BYTES,
            has_lengths=bool(launch_lengths[launch_lengths > 0].min() < max_length),
            has_mask=not launch_lengths.all(),
            vector_core_count=chip.vector_cores,
            ub_bytes=chip.ub_bytes,
        )
        launches.append(AppendLaunch(tiling, launch_lengths))
    return launches * model.kv_tensors


def compute_scatter_core_bytes(model: "Model", chip: "Chip", kv_layout: str, lengths: IntArray) -> IntArray:
    """Bytes that each vector core copies in each launch of the append: [launches, vector cores]."""
    launches = append_launches(model, chip, kv_layout, lengths)
    core_bytes = [launch.tiling.compute_core_bytes(launch.lengths) for launch in launches]
    return np.array(core_bytes, np.int64).reshape(len(launches), chip.vector_cores)
