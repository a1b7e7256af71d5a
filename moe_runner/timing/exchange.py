"""Modelled time of a layer's dispatch and combine, by the collective that the server selects."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_common.arrays import FloatArray, ceil_div
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.memory import compute_exchange_row_bytes
from moe_runner.timing.launches import estimate_vector_time
from moe_runner.timing.links import estimate_all_gather_time, estimate_all_to_all_time

MAX_KERNEL_TOKENS = 512
"""Tokens of one device that the dispatch and combine kernels accept."""
MIN_A2_KERNEL_DEVICES = 16
MAX_A2_KERNEL_EXPERTS = 24


class Exchange(IntEnum):
    KERNELS = 0
    """The dispatch and combine kernels for decode batches (MC2)."""
    ALL_TO_ALL = 1
    ALL_GATHER = 2
    """Every device receives every token, and a reduce-scatter returns the sums."""


def select_exchanges(
    deployment: Deployment, device_count: int, device_token_counts: ArrayLike, is_prefill: ArrayLike
) -> NDArray[np.integer]:
    """The `Exchange` of each batch. The rules for all-gather are those of vllm-ascend."""
    model, chip = deployment.model, deployment.chip
    small_exchange, large_exchange = Exchange.KERNELS, Exchange.ALL_TO_ALL
    if deployment.serving.server.uses_all_gather:
        if chip.links.hierarchical or (chip.arch == "950" and device_count <= model.top_k):
            large_exchange = Exchange.ALL_GATHER
        has_a2_kernels = device_count >= max(MIN_A2_KERNEL_DEVICES, model.experts / MAX_A2_KERNEL_EXPERTS)
        if chip.links.hierarchical and not has_a2_kernels:
            small_exchange = Exchange.ALL_GATHER
    is_large = np.logical_or(is_prefill, np.greater(device_token_counts, MAX_KERNEL_TOKENS))
    return np.where(is_large, large_exchange, small_exchange)


def estimate_exchange_times(
    deployment: Deployment, row_counts: ArrayLike, is_prefill: ArrayLike = False
) -> tuple[FloatArray, FloatArray]:
    """Dispatch and combine microseconds [...] of layers whose devices receive `row_counts` [..., devices].

    Both are 0 for one device, and for a layer without assignments. Overlap is not subtracted.
    """
    model, links = deployment.model, deployment.chip.links
    row_counts = np.asarray(row_counts)
    device_count = row_counts.shape[-1]
    sent_row_counts = ceil_div(np.rint(row_counts.sum(axis=-1)).astype(np.int64), device_count)
    token_counts = ceil_div(sent_row_counts, model.top_k)
    exchanges = select_exchanges(deployment, device_count, token_counts, is_prefill)
    byte_us = estimate_all_to_all_time(links, row_counts, model.top_k)
    byte_us = np.where(exchanges == Exchange.KERNELS, byte_us / links.kernel_speedup, byte_us)
    cross_latency_us = links.cross_latency_us if device_count > links.devices_per_node else 0.0

    def estimate_direction(latency_us: float, row_bytes: int) -> FloatArray:
        all_gather_us = estimate_all_gather_time(links, device_count, token_counts * row_bytes)
        all_to_all_us = latency_us + cross_latency_us + byte_us * row_bytes
        return np.where(exchanges == Exchange.ALL_GATHER, all_gather_us, all_to_all_us)

    dispatch_bytes, combine_bytes = compute_exchange_row_bytes(deployment.mode, model.expert_input_size)
    dispatch_us = estimate_direction(links.dispatch_latency_us, dispatch_bytes)
    if deployment.serving.server.fuses_quantization and deployment.mode.scaling != "none":
        # The kernel quantizes each row that it sends; the collectives follow a quantization of the tokens.
        quantized_counts = np.where(exchanges == Exchange.KERNELS, sent_row_counts, token_counts)
        _, quantize_us = estimate_vector_time(
            deployment.chip, quantized_counts, model.expert_input_size, dispatch_bytes
        )
        dispatch_us = dispatch_us + quantize_us
    has_traffic = (sent_row_counts > 0) & (device_count > 1)
    return has_traffic * dispatch_us, has_traffic * estimate_direction(
        links.combine_latency_us, combine_bytes
    )
