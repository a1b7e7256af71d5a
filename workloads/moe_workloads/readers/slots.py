"""Converts counts of physical slots to counts of experts."""

from typing import Any

import numpy as np

from moe_common.arrays import IntArray, SignedIntArray
from moe_common.errors import InputError
from moe_workloads.traces.shared_experts import has_shared_load

LAYER_LIST_KEY = "layer_list"


def list_device_experts(layers: Any) -> list[list[Any]]:
    """Unvalidated expert ids [layers][devices][slots] from the `layer_list` of vllm-ascend or MindIE."""
    try:
        return [[device["device_expert"] for device in layer["device_list"]] for layer in layers]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"each layer needs a device_list, and each device a device_expert ({error!r})"
        ) from error


def sum_slots_by_expert(slot_counts: SignedIntArray, slot_experts: SignedIntArray) -> IntArray:
    """[steps, layers, experts] from `slot_counts` [steps, layers, slots] and a map [layers, slots]."""
    counts = np.zeros((*slot_counts.shape[:2], int(slot_experts.max()) + 1), np.int64)
    for layer_index, experts in enumerate(slot_experts):
        np.add.at(counts[:, layer_index].T, experts, slot_counts[:, layer_index].T.astype(np.int64))
    return counts


def has_shared_slots(counts: SignedIntArray, expert_count: int, top_k: int) -> bool:
    """Whether each rank's last slot in `counts` [steps, layers, ranks, slots] is a fused shared expert."""
    rank_count, slot_count = counts.shape[2:]
    return rank_count * (slot_count - 1) == expert_count and has_shared_load(
        counts[..., :-1].sum(axis=(2, 3)), counts[..., -1].sum(axis=2), top_k, ids_per_token=1
    )
