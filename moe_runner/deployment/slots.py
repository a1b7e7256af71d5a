"""The fixed layouts, and the limits on devices and slots that every placement must satisfy."""

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import BoolArray, IntArray, ceil_div
from moe_common.errors import InputError

MAX_DEVICES = 384
MAX_REDUNDANT = 2048
FIXED_POLICIES = ("contiguous", "round-robin")
EMPTY_SLOT = -1
"""Marks an unused slot, which receives no rows. Only placements from files have any."""

SlotExperts = IntArray
"""Expert ids, [devices, slots] for one layer or [layers, devices, slots] for several."""


def check_device_count(device_count: int) -> None:
    if not 1 <= device_count <= MAX_DEVICES:
        raise InputError(f"--ep {device_count} is out of range; give 1 to {MAX_DEVICES} devices")


def compute_slots_per_device(expert_count: int, device_count: int, redundant_count: int = 0) -> int:
    """Servers give every device the same slot count, so `device_count` must divide the total."""
    check_device_count(device_count)
    if not 0 <= redundant_count <= MAX_REDUNDANT:
        raise InputError(f"--redundant {redundant_count} is out of range; give 0 to {MAX_REDUNDANT}")
    total_slot_count = expert_count + redundant_count
    slot_count, remainder = divmod(total_slot_count, device_count)
    if remainder and not redundant_count:
        divisors = [n for n in range(1, min(expert_count, MAX_DEVICES) + 1) if expert_count % n == 0]
        raise InputError(
            f"--ep {device_count} does not divide the {expert_count} experts; choose from "
            f"{', '.join(map(str, divisors))}, or fill the devices with {device_count - remainder} "
            "redundant experts (--redundant in place and sweep)"
        )
    if ceil_div(total_slot_count, device_count) > expert_count:
        raise InputError(
            f"--redundant {redundant_count} does not fit on {device_count} devices without two replicas "
            f"of an expert on one device; give at most {expert_count * (device_count - 1)}"
        )
    if remainder:
        rounded_down = redundant_count - remainder
        valid_counts = [count for count in (rounded_down, rounded_down + device_count) if count >= 0]
        raise InputError(
            f"{expert_count} experts and {redundant_count} redundant make {total_slot_count} slots, which "
            f"--ep {device_count} does not divide; use --redundant {' or '.join(map(str, valid_counts))}"
        )
    return slot_count


def build_fixed_layout(
    policy: str, expert_count: int, device_count: int, redundant_count: int = 0
) -> SlotExperts:
    """[devices, slots] of a policy that ignores load. Redundant slots replicate the experts that follow."""
    slot_count = compute_slots_per_device(expert_count, device_count, redundant_count)
    first_experts = np.arange(device_count)[:, None] * expert_count // device_count
    contiguous_layout = (first_experts + np.arange(slot_count)) % expert_count
    if policy == "contiguous":
        return contiguous_layout
    # Round-robin is the contiguous layout of the experts sorted by `expert mod device_count`.
    return np.argsort(np.arange(expert_count) % device_count, kind="stable")[contiguous_layout]


def find_duplicate_replicas(layout: SlotExperts) -> BoolArray:
    """[..., devices]: whether a device has two replicas of one expert."""
    sorted_experts = np.sort(layout)
    previous, current = sorted_experts[..., :-1], sorted_experts[..., 1:]
    return np.asarray(((current == previous) & (current != EMPTY_SLOT)).any(axis=-1))


def check_layout(layout: SlotExperts, expert_count: int, layer_ids: NDArray[np.integer], source: str) -> None:
    """Raise `InputError` if `layout` [layers, devices, slots] has an unknown expert or omits one."""
    for layer_id, slot_experts in zip(layer_ids, layout, strict=True):
        unknown_experts = slot_experts[(slot_experts < EMPTY_SLOT) | (slot_experts >= expert_count)]
        if unknown_experts.size:
            raise InputError(
                f"{source}: layer {layer_id} names expert {unknown_experts[0]}, but the model has experts "
                f"0 to {expert_count - 1}; check --model"
            )
        replica_counts = np.bincount(slot_experts[slot_experts != EMPTY_SLOT], minlength=expert_count)
        missing_experts = np.flatnonzero(replica_counts == 0)
        if missing_experts.size:
            raise InputError(
                f"{source}: layer {layer_id} assigns expert {missing_experts[0]} to no device "
                f"({missing_experts.size} of {expert_count} are missing); every expert needs a slot, so "
                "check the file and --model"
            )
