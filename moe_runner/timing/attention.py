"""Modelled time of the attention kernels and indexers of one layer, without its projections."""

import numpy as np
from numpy.typing import ArrayLike

from moe_common.arrays import FloatArray, IntArray, ceil_div
from moe_runner.chips.chip import Chip
from moe_runner.deployment.attention_cache import get_cache_layout
from moe_runner.deployment.batches import Batches
from moe_workloads.models.attention import Attention

CUBE_FLOPS_PER_CYCLE = 2 * 16**3
"""Of one core, with 16-bit operands."""
LINEAR_CHUNK_TOKENS = 64
"""A linear layer's prefill computes scores within chunks of this length."""


def estimate_attention_times(chip: Chip, attention: Attention, batches: Batches) -> dict[str, FloatArray]:
    """Microseconds [steps] by launch name, on a device that has the heads of `attention`."""
    layout = get_cache_layout(attention, batches.serving.kv_quant)
    request_counts, token_counts = batches.group_request_counts, batches.group_token_counts
    if attention.kind == "linear":
        chunk_lengths = np.minimum(batches.query_lengths, LINEAR_CHUNK_TOKENS)
        score_counts: FloatArray = (token_counts * attention.heads * chunk_lengths).astype(np.float64)
        state_flops = 6.0 * token_counts * attention.heads * attention.head_dim * attention.value_dim
        flops = state_flops + 2.0 * score_counts * (attention.head_dim + attention.value_dim)
        state_bytes = 2.0 * request_counts * layout.state_bytes  # read and written
        return {"recurrence": estimate_attention_kernel(chip, flops, score_counts, state_bytes)}

    entry_counts: FloatArray = np.multiply(batches.context_lengths, layout.entries_per_token)
    window_counts = _count_visible_entries(batches, batches.context_lengths, attention.window)
    visible_counts = _count_visible_entries(batches, entry_counts, attention.index_top_k or np.inf)
    score_flops = _count_score_flops(attention, batches)
    if not attention.index_top_k:
        score_counts = token_counts * attention.heads * (window_counts + visible_counts)
        cache_bytes = request_counts * (
            entry_counts * layout.entry_bytes + layout.compute_bounded_bytes(batches.context_lengths)
        )
        query_bytes = token_counts * attention.heads * score_flops  # 16-bit queries and outputs
        flops = score_counts * score_flops
        return {"attention": estimate_attention_kernel(chip, flops, score_counts, cache_bytes + query_bytes)}

    key_counts = token_counts * _count_visible_entries(batches, entry_counts, np.inf)
    index_bytes = request_counts * entry_counts * layout.index_entry_bytes
    return {
        "indexer": _estimate_indexer(chip, attention, key_counts, index_bytes),
        "attention": _estimate_sparse_kernel(
            chip, attention.heads, score_flops, token_counts, window_counts + visible_counts
        ),
    }


def estimate_attention_kernel(
    chip: Chip, flops: ArrayLike, score_counts: ArrayLike, traffic_bytes: ArrayLike
) -> FloatArray:
    """Microseconds of a kernel that streams `traffic_bytes`, and splits its work evenly over the cores."""
    compute_us = _count_core_cycles(chip, flops, score_counts) / (chip.cube_cores * chip.clock_mhz)
    return np.asarray(
        chip.step_timing.attention_launch_us
        + np.maximum(compute_us, _estimate_read_time(chip, traffic_bytes))
    )


def _estimate_sparse_kernel(
    chip: Chip, head_count: int, score_flops: IntArray, token_counts: IntArray, entry_counts: FloatArray
) -> FloatArray:
    """Each query has its own `entry_counts` entries, so one core gathers them and computes all its heads."""
    timing = chip.step_timing
    entry_cycles = np.maximum(
        timing.gather_cycles, _count_core_cycles(chip, head_count * score_flops, head_count)
    )
    wave_counts = ceil_div(token_counts, chip.cube_cores)
    return np.asarray(timing.attention_launch_us + wave_counts * entry_counts * entry_cycles / chip.clock_mhz)


def _estimate_indexer(
    chip: Chip, attention: Attention, key_counts: FloatArray, cache_bytes: FloatArray
) -> FloatArray:
    """`key_counts` is the number of (query, key) pairs."""
    timing = chip.step_timing
    cube_cycles = attention.index_heads * attention.index_dim / CUBE_FLOPS_PER_CYCLE  # in 8 bits
    key_cycles = cube_cycles + timing.index_cycles
    compute_us = key_counts * key_cycles / (chip.cube_cores * chip.clock_mhz)
    return np.asarray(timing.index_launch_us + compute_us + _estimate_read_time(chip, cache_bytes))


def _count_core_cycles(chip: Chip, flops: ArrayLike, score_counts: ArrayLike) -> FloatArray:
    timing = chip.step_timing
    cube_cycles = np.divide(flops, CUBE_FLOPS_PER_CYCLE * timing.attention_cube_efficiency)
    return np.asarray(np.maximum(cube_cycles, np.multiply(score_counts, timing.softmax_cycles)))


def _estimate_read_time(chip: Chip, cache_bytes: ArrayLike) -> FloatArray:
    return np.asarray(np.divide(cache_bytes, 1e3 * chip.hbm_gbps * chip.step_timing.attention_hbm_efficiency))


def _count_visible_entries(batches: Batches, entry_counts: IntArray | FloatArray, limit: float) -> FloatArray:
    """The mean number of a request's `entry_counts` that a query attends to, at most `limit`."""
    limited_counts = np.minimum(entry_counts, limit)
    causal_counts = limited_counts * (1 - limited_counts / (2 * np.maximum(entry_counts, 1)))
    return np.asarray(np.where(batches.is_prefill, causal_counts, limited_counts))


def _count_score_flops(attention: Attention, batches: Batches) -> IntArray:
    """For one head of a query and one entry. MLA works on the latent, except in a dense prefill."""
    flops = np.full(len(batches.is_prefill), 2 * (attention.head_dim + attention.value_dim))
    if attention.kind == "mla":
        flops[~batches.is_prefill | bool(attention.index_top_k)] = 2 * (
            2 * attention.kv_rank + attention.rope_dim
        )
    return flops
