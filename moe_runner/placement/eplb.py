"""DeepSeek's expert-parallel load balancer (EPLB), written from its description."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_common.arrays import FloatArray, IntArray
from moe_common.errors import InputError
from moe_runner.deployment.slots import SlotExperts, compute_slots_per_device


def compute_eplb_layout(
    loads: ArrayLike,
    device_count: int,
    redundant_count: int = 0,
    *,
    group_count: int = 1,
    node_count: int = 1,
    distinct_replicas: bool = False,
) -> SlotExperts:
    """[layers, devices, slots] from the experts' summed `loads` [layers, experts].

    Groups of consecutive experts are distributed over the nodes. Within a node, the experts with the highest
    load per replica get the redundant slots, and the replicas are distributed over the devices. One node is
    the global policy. As published, two replicas of an expert may be assigned to one device;
    `distinct_replicas` prevents that.
    """
    expert_loads = np.asarray(loads, np.float64)
    layer_count, expert_count = expert_loads.shape
    slot_count = compute_slots_per_device(expert_count, device_count, redundant_count)
    _check_hierarchy(expert_count, device_count, group_count, node_count)
    if distinct_replicas and slot_count > expert_count // node_count:
        raise InputError(
            f"{slot_count} slots per device cannot have distinct experts when a node has "
            f"{expert_count // node_count}; lower --redundant or --nodes"
        )
    group_loads = expert_loads.reshape(layer_count, group_count, -1).sum(axis=-1)
    node_groups = _pack_bins(group_loads, node_count)

    # Each (layer, node) is an independent problem, and one row of the arrays below.
    group_experts = np.arange(expert_count).reshape(group_count, -1)
    node_experts = group_experts[node_groups].reshape(layer_count * node_count, -1)
    node_loads = np.take_along_axis(np.repeat(expert_loads, node_count, axis=0), node_experts, axis=1)
    devices_per_node = device_count // node_count
    replica_experts, replica_loads = _replicate_experts(
        node_loads,
        slot_count=devices_per_node * slot_count,
        max_replica_count=devices_per_node if distinct_replicas else np.inf,
    )
    replica_experts = np.take_along_axis(node_experts, replica_experts, axis=1)
    layout = _assign_replicas(replica_experts, replica_loads, devices_per_node, distinct_replicas)
    return layout.reshape(layer_count, device_count, slot_count)


def compute_cold_replica_layout(
    loads: NDArray[np.integer], device_count: int, redundant_count: int
) -> SlotExperts:
    """EPLB's packing with the opposite choice of replicas: the least used experts get the redundant slots.

    When time is dominated by weight reads, a replica that rarely gets a row is the cheapest one to add.
    """
    layer_count, expert_count = loads.shape
    redundant_experts = np.argsort(loads, kind="stable").repeat(device_count - 1, axis=1)[:, :redundant_count]
    replica_experts = np.hstack([np.tile(np.arange(expert_count), (layer_count, 1)), redundant_experts])
    replica_counts = np.array([np.bincount(experts) for experts in replica_experts])
    replica_loads = np.take_along_axis(loads / replica_counts, replica_experts, axis=1)
    return _assign_replicas(replica_experts, replica_loads, device_count, distinct_replicas=True)


def _check_hierarchy(expert_count: int, device_count: int, group_count: int, node_count: int) -> None:
    if (
        min(group_count, node_count) < 1
        or expert_count % group_count
        or group_count % node_count
        or device_count % node_count
    ):
        raise InputError(
            f"hierarchical EPLB cannot distribute {group_count} groups of {expert_count} experts over "
            f"{node_count} nodes of {device_count} devices: --groups must divide the expert count, and "
            "--nodes the group count and the device count"
        )


def _replicate_experts(
    loads: FloatArray, slot_count: int, max_replica_count: float
) -> tuple[IntArray, FloatArray]:
    """The expert index and the load of each replica, both [rows, slots], from `loads` [rows, experts]."""
    row_count, expert_count = loads.shape
    rows = np.arange(row_count)
    replica_experts = np.tile(np.arange(slot_count), (row_count, 1))
    replica_counts = np.ones_like(loads)
    for slot in range(expert_count, slot_count):
        experts = np.where(replica_counts < max_replica_count, loads / replica_counts, -1).argmax(axis=1)
        replica_experts[:, slot] = experts
        replica_counts[rows, experts] += 1
    return replica_experts, np.take_along_axis(loads / replica_counts, replica_experts, axis=1)


def _assign_replicas(
    replica_experts: IntArray, replica_loads: FloatArray, device_count: int, distinct_replicas: bool
) -> SlotExperts:
    """[rows, devices, slots] from the expert and the load of each replica, both [rows, replicas]."""
    rows = np.arange(len(replica_experts))[:, None, None]
    slot_replicas = _pack_bins(replica_loads, device_count)
    layout: SlotExperts = replica_experts[rows, slot_replicas]
    if distinct_replicas:
        for row_layout, slot_loads in zip(layout, replica_loads[rows, slot_replicas], strict=True):
            _separate_replicas(row_layout, slot_loads)
    return layout


def _pack_bins(loads: FloatArray, bin_count: int) -> IntArray:
    """Element indices [rows, bins, elements / bins] from `loads` [rows, elements].

    In order of descending load, each element goes to the least loaded bin that is not full.
    """
    row_count, element_count = loads.shape
    bin_capacity = element_count // bin_count
    bin_elements = np.tile(np.arange(element_count).reshape(bin_count, bin_capacity), (row_count, 1, 1))
    if bin_capacity == 1:
        return bin_elements
    rows = np.arange(row_count)
    bin_sizes = np.zeros((row_count, bin_count), np.int64)
    bin_loads = np.zeros((row_count, bin_count))
    for elements in np.argsort(-loads, kind="stable").T:
        bins = np.where(bin_sizes < bin_capacity, bin_loads, np.inf).argmin(axis=1)
        bin_elements[rows, bins, bin_sizes[rows, bins]] = elements
        bin_sizes[rows, bins] += 1
        bin_loads[rows, bins] += loads[rows, elements]
    return bin_elements


def _separate_replicas(layout: SlotExperts, slot_loads: FloatArray) -> None:
    """Swap slots in place until no device has two replicas of an expert. Both arrays are [devices, slots].

    Each swap minimizes the higher load of its two devices.
    """
    device_offsets = np.arange(len(layout))[:, None] * (layout.max() + 1)
    while True:
        keys = device_offsets + layout
        is_duplicate = np.bincount(keys.ravel())[keys] > 1
        if not is_duplicate.any():
            return
        device, slot = np.unravel_index(is_duplicate.argmax(), layout.shape)
        can_receive = ~(layout == layout[device, slot]).any(axis=1)[:, None]
        # Taking another device's duplicate in exchange also lowers their count, so a swap always exists.
        can_send = is_duplicate | ~np.isin(layout, layout[device])
        load_changes = slot_loads - slot_loads[device, slot]
        device_loads = slot_loads.sum(axis=1)
        peak_loads = np.maximum(device_loads[device] + load_changes, device_loads[:, None] - load_changes)
        target = np.unravel_index(np.where(can_receive & can_send, peak_loads, np.inf).argmin(), layout.shape)
        for array in (layout, slot_loads):
            array[device, slot], array[target] = array[target], array[device, slot]
