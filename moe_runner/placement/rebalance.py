"""Periodic rebalancing, as a server with a dynamic balancer does it, and the time to move the weights."""

from dataclasses import replace

import numpy as np

from moe_common.arrays import BoolArray, IntArray
from moe_common.errors import InputError
from moe_runner.chips.links import Links
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import Placement, PlacementPeriod
from moe_runner.deployment.slots import EMPTY_SLOT, SlotExperts
from moe_runner.placement.eplb import compute_eplb_layout
from moe_runner.timing.links import estimate_transfer_time
from moe_workloads.traces.trace import Trace


def plan_rebalancing(
    trace: Trace, deployment: Deployment, initial_placement: Placement, rebalance_every: int | None
) -> list[PlacementPeriod]:
    """The placement of each period of `rebalance_every` steps; a single period if `rebalance_every` is None.

    Global EPLB computes each later placement from the load of the preceding period alone, with the slot
    count of `initial_placement` and distinct experts on each device.
    """
    if rebalance_every is not None and rebalance_every < 1:
        raise InputError(f"--rebalance-every {rebalance_every} is out of range; give 1 or more steps")
    period_length = rebalance_every or trace.steps
    periods = [PlacementPeriod(slice(0, min(period_length, trace.steps)), initial_placement)]
    for start in range(period_length, trace.steps, period_length):
        loads = trace.counts[periods[-1].step_slice].sum(axis=0, dtype=np.int64)
        step_slice = slice(start, min(start + period_length, trace.steps))
        periods.append(_plan_period(step_slice, periods[-1].placement, loads, deployment))
    return periods


def _plan_period(
    step_slice: slice, old_placement: Placement, loads: IntArray, deployment: Deployment
) -> PlacementPeriod:
    """Rebalance for `loads` [layers, experts]. A layer without load keeps its layout."""
    device_count = old_placement.device_count
    redundant_count = device_count * old_placement.slot_count - loads.shape[1]
    eplb_layout = compute_eplb_layout(loads, device_count, redundant_count, distinct_replicas=True)
    old_layout = old_placement.experts
    new_layout = old_layout.copy()
    moved_expert_count = 0
    move_us = 0.0
    for layer_index in np.flatnonzero(loads.any(axis=1)):
        new_layout[layer_index] = align_devices(old_layout[layer_index], eplb_layout[layer_index])
        layer_moved_count, layer_move_us = estimate_weight_moves(
            old_layout[layer_index], new_layout[layer_index], deployment.chip.links, deployment.expert_bytes
        )
        moved_expert_count += layer_moved_count
        move_us += layer_move_us
    placement = replace(old_placement, experts=new_layout, notes=())
    return PlacementPeriod(step_slice, placement, moved_expert_count, move_us)


def align_devices(old_layout: SlotExperts, new_layout: SlotExperts) -> SlotExperts:
    """`new_layout` [devices, slots] with its devices permuted to minimize the experts that move."""
    from scipy.optimize import linear_sum_assignment

    expert_count = int(max(old_layout.max(), new_layout.max())) + 1
    overlap_counts = _build_expert_mask(old_layout, expert_count)[:, new_layout].sum(axis=-1)
    _, permutation = linear_sum_assignment(overlap_counts, maximize=True)
    return np.asarray(new_layout[permutation])


def estimate_weight_moves(
    old_layout: SlotExperts, new_layout: SlotExperts, links: Links, expert_bytes: int
) -> tuple[int, float]:
    """(experts copied, time in us) to change one layer from `old_layout` to `new_layout` [devices, slots].

    A device fetches each missing expert in equal parts from the devices of its node that have it, or else
    from all devices that have it. The busiest sender or receiver determines the time.
    """
    expert_count = int(max(old_layout.max(), new_layout.max())) + 1
    had_expert = _build_expert_mask(old_layout, expert_count)
    receivers, experts = np.nonzero(_build_expert_mask(new_layout, expert_count) & ~had_expert)
    if not len(receivers):
        return 0, 0.0
    device_nodes = np.arange(len(old_layout)) // links.devices_per_node
    is_source = had_expert[:, experts].T  # [transfers, devices]
    is_local_source = is_source & (device_nodes == device_nodes[receivers, None])
    is_local_transfer = is_local_source.any(axis=1)
    is_sender = np.where(is_local_transfer[:, None], is_local_source, is_source)
    transfer_us = estimate_transfer_time(
        links, is_local_transfer * expert_bytes, ~is_local_transfer * expert_bytes
    )
    receive_us = np.bincount(receivers, weights=transfer_us)
    send_us = (transfer_us / is_sender.sum(axis=1)) @ is_sender
    latency_us = 0.0 if is_local_transfer.all() else links.cross_latency_us
    return len(receivers), float(max(receive_us.max(), send_us.max())) + latency_us


def _build_expert_mask(layout: SlotExperts, expert_count: int) -> BoolArray:
    """[devices, experts]: whether the device has the expert."""
    has_expert = np.zeros((len(layout), expert_count + 1), bool)  # EMPTY_SLOT indexes the extra column
    np.put_along_axis(has_expert, layout, True, axis=1)
    return has_expert[:, :EMPTY_SLOT]
