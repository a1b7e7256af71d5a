"""Modelled time of transfers and collectives on a chip's links."""

import numpy as np
from numpy.typing import ArrayLike

from moe_common.arrays import FloatArray, ceil_div
from moe_runner.chips.links import LINK_PRESETS, Links

COLLECTIVE_LATENCY_US = 2.9
COLLECTIVE_PEER_US = 0.55
"""Added for each device of a collective. Both were fitted on A3."""

_PRESET_VALIDATION = {
    "a2": "nominal link rates; not validated",
    "a3": "fitted to published timings for 8 to 288 devices",
    "950": "fitted to published timings for 4 and 8 devices; not validated between nodes",
    "950dt": "fitted to published large-batch rates for 8 to 128 devices; latencies not validated",
}


def describe_link_validation(links: Links) -> str:
    """The measurements, if any, that validate the dispatch and combine times on `links`."""
    for name, preset in LINK_PRESETS.items():
        if preset == links:
            return _PRESET_VALIDATION[name]
    return "user-defined link parameters"


def estimate_transfer_time(links: Links, node_bytes: ArrayLike, cross_bytes: ArrayLike) -> FloatArray:
    """Microseconds for one device to send or receive `node_bytes` in its node and `cross_bytes` outside."""
    time_ns = np.divide(node_bytes, links.node_gbps) + np.divide(cross_bytes, links.cross_gbps)
    return np.asarray(time_ns / 1e3)


def estimate_all_gather_time(links: Links, device_count: int, shard_bytes: ArrayLike) -> FloatArray:
    """Microseconds to gather `shard_bytes` from each device on all of them. Reduce-scatter takes as long.

    Devices of equal index first exchange their shards between nodes, and then each node gathers those.
    """
    shard_bytes = np.asarray(shard_bytes, np.float64)
    if device_count == 1:
        return np.zeros_like(shard_bytes)
    node_count = ceil_div(device_count, links.devices_per_node)
    node_shard_count = (device_count - node_count) / links.collective_speedup
    latency_us = COLLECTIVE_LATENCY_US + COLLECTIVE_PEER_US * (
        min(device_count, links.devices_per_node) + node_count
    )
    if node_count > 1:
        latency_us += links.cross_latency_us
    byte_us = estimate_transfer_time(links, node_shard_count, node_count - 1)
    return np.asarray(latency_us + shard_bytes * byte_us)


def estimate_all_to_all_time(links: Links, row_counts: ArrayLike, top_k: int) -> FloatArray:
    """Microseconds [...] without latency, if the devices receive `row_counts` [..., devices] of one byte.

    Counts do not identify the sender, so every device sends an equal fraction of every device's rows; local
    rows take no time. The exchange lasts as long as its slowest sender or receiver.
    """
    row_counts = np.asarray(row_counts, np.float64)
    device_count = row_counts.shape[-1]
    rows_per_sender = row_counts / device_count
    node_indices = np.arange(device_count) // links.devices_per_node
    node_sizes = np.bincount(node_indices)[node_indices]
    is_hierarchical = links.hierarchical and device_count > links.devices_per_node
    if not is_hierarchical and node_sizes[0] == node_sizes[-1]:  # no sender is slower than every receiver
        row_us = estimate_transfer_time(links, node_sizes[0] - 1, device_count - node_sizes[0])
        return np.asarray(rows_per_sender.max(axis=-1) * row_us)

    node_starts = np.arange(0, device_count, links.devices_per_node)
    node_rows = np.add.reduceat(rows_per_sender, node_starts, axis=-1)
    sent_rows = node_rows.sum(axis=-1, keepdims=True)
    if is_hierarchical:
        # A device sends each token to its peer in every node that needs it, which forwards the rows.
        node_tokens = estimate_node_token_counts(node_rows, top_k)
        cross_tokens = node_tokens[..., node_indices] * (device_count - node_sizes) / node_sizes
        receive_us = estimate_transfer_time(links, row_counts * (node_sizes - 1) / node_sizes, cross_tokens)
        return np.asarray(receive_us.max(axis=-1))
    same_node_rows = node_rows[..., node_indices]
    receive_us = rows_per_sender * estimate_transfer_time(links, node_sizes - 1, device_count - node_sizes)
    send_us = estimate_transfer_time(links, same_node_rows - rows_per_sender, sent_rows - same_node_rows)
    return np.asarray(np.maximum(receive_us, send_us).max(axis=-1))


def estimate_node_token_counts(node_rows: FloatArray, top_k: int) -> FloatArray:
    """The tokens [..., nodes] that have an expert in each node, if their `top_k` choices are independent."""
    total_rows = node_rows.sum(axis=-1, keepdims=True)
    node_fractions = node_rows / np.where(total_rows > 0, total_rows, 1)
    return np.asarray(total_rows / top_k * (1 - (1 - node_fractions) ** top_k))
