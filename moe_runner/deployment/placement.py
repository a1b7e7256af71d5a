"""A placement, and the rows that each of its slots receives."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import IntArray
from moe_common.errors import check_choice
from moe_runner.deployment.slots import EMPTY_SLOT, SlotExperts

REPLICA_RULES = ("even", "rank")
"""even: an expert's rows are split equally over its replicas.
rank: sender r uses replica r mod the replica count (vllm-ascend)."""
HASH_MULTIPLIER = 2654435761
"""For multiplicative hashing: a prime near 2^32 divided by the golden ratio."""


@dataclass(frozen=True, eq=False)
class Placement:
    experts: SlotExperts
    """[layers, devices, slots]: the expert in each slot, or `EMPTY_SLOT`. Layers are those of the trace."""
    name: str = "custom"
    notes: tuple[str, ...] = ()
    replica_rule: str = "even"
    """The rule of the server that the placement file is for; `--replica-rule` overrides it."""
    server: str | None = None
    """The server that the file's format implies; `--server` overrides it."""

    @property
    def device_count(self) -> int:
        return int(self.experts.shape[1])

    @property
    def slot_count(self) -> int:
        """Slots of one device."""
        return int(self.experts.shape[2])

    def count_redundant_replicas(self, expert_count: int) -> int:
        """Replicas beyond one for each expert: the maximum over layers."""
        return int((self.experts != EMPTY_SLOT).sum(axis=(1, 2)).max()) - expert_count


@dataclass(frozen=True)
class PlacementPeriod:
    """Steps that run under one placement."""

    step_slice: slice
    """Indices along the trace's step axis."""
    placement: Placement
    moved_expert_count: int = 0
    """Expert weights copied between devices just before the period, over all layers."""
    move_us: float = 0.0
    """How long serving pauses for those transfers."""


def check_replica_rule(replica_rule: str) -> None:
    check_choice("--replica-rule", replica_rule, REPLICA_RULES)


def compute_group_sizes(
    counts: NDArray[np.integer], layout: SlotExperts, replica_rule: str = "even"
) -> IntArray:
    """Group lists [steps, devices, slots] from counts [steps, experts] and one layer's [devices, slots]."""
    _, group_sizes = compute_slot_row_ranges(counts, layout, replica_rule)
    return group_sizes


def compute_slot_row_ranges(
    counts: NDArray[np.integer], layout: SlotExperts, replica_rule: str = "even"
) -> tuple[IntArray, IntArray]:
    """First row and row count, each [steps, devices, slots], from counts [steps, experts] of one layer.

    An expert's replicas take consecutive ranges of its rows, in slot order. Counts do not identify the
    sender, so the rank rule assumes that all senders route identically.
    """
    check_replica_rule(replica_rule)
    counts = np.asarray(counts)
    slot_experts = np.asarray(layout).ravel()
    row_counts = counts[:, slot_experts].astype(np.int64)
    row_counts[:, slot_experts == EMPTY_SLOT] = 0
    first_rows = np.zeros_like(row_counts)
    slot_replica_counts = np.bincount(slot_experts - EMPTY_SLOT)[slot_experts - EMPTY_SLOT]
    replicated_slots = np.flatnonzero((slot_replica_counts > 1) & (slot_experts != EMPTY_SLOT))
    if replicated_slots.size:
        slots = replicated_slots[np.argsort(slot_experts[replicated_slots], kind="stable")]
        experts = slot_experts[slots]
        replica_counts = slot_replica_counts[slots]
        replica_indices = np.arange(len(slots)) - np.searchsorted(experts, experts)
        # Rows are split into equal parts: one for each replica, or under the rank rule for each sender.
        part_counts = replica_counts if replica_rule == "even" else np.full_like(replica_counts, len(layout))
        start_parts = _count_preceding_parts(replica_indices, replica_counts, part_counts)
        end_parts = _count_preceding_parts(replica_indices + 1, replica_counts, part_counts)
        # A hash selects the replicas that get the remainder. Always selecting the first would overload
        # low ranks, and would leave the other replicas of a rarely used expert idle.
        rounding_offsets = _hash_steps(counts, experts) % part_counts
        expert_rows = row_counts[:, slots]
        start_rows = (expert_rows * start_parts + rounding_offsets) // part_counts
        first_rows[:, slots] = start_rows
        row_counts[:, slots] = (expert_rows * end_parts + rounding_offsets) // part_counts - start_rows
    shape = (len(counts), *np.shape(layout))
    return first_rows.reshape(shape), row_counts.reshape(shape)


def _count_preceding_parts(
    replica_indices: IntArray, replica_counts: IntArray, part_counts: IntArray
) -> IntArray:
    """Parts of the replicas before `replica_indices`, when parts are assigned to replicas round-robin."""
    quotients, remainders = np.divmod(part_counts, replica_counts)
    return np.asarray(replica_indices * quotients + np.minimum(replica_indices, remainders))


def _hash_steps(counts: NDArray[np.integer], experts: IntArray) -> IntArray:
    """[steps, len(experts)]: a hash of each step's `counts` [steps, all experts] and each expert id."""
    step_hashes = counts.astype(np.int64) @ np.arange(1, counts.shape[1] + 1) % 2**24
    keys = (step_hashes[:, None] + 1) * (2 * experts + 1) % 2**31
    return np.asarray((keys * HASH_MULTIPLIER) >> 16)
