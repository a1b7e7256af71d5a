"""Top-k expert selection with a defined tie order, which `torch.topk` lacks."""

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.jit import cached_jit
from moe_common.arrays import Float32Array


@cached_jit()
def _select_largest(keys: Float32Array, candidates: NDArray[np.int32], selected: NDArray[np.int32]) -> None:
    """Fill `selected` with the `candidates` of the largest `keys`, descending. The earlier one wins a tie."""
    count = 0
    for candidate in candidates:
        key = keys[candidate]
        if count < len(selected):
            count += 1
        elif key <= keys[selected[count - 1]]:
            continue
        position = count - 1
        while position > 0 and key > keys[selected[position - 1]]:
            selected[position] = selected[position - 1]
            position -= 1
        selected[position] = candidate


@cached_jit()
def select_experts(
    keys: Float32Array, k: int, group_count: int, selected_group_count: int, keys_per_group: int
) -> NDArray[np.int32]:
    """The ids [T, k] of each token's largest `keys` [T, E] within its best groups, in descending order.

    The experts form `group_count` equal consecutive groups, ranked by the sum of their `keys_per_group`
    largest keys. The lower index wins a tie. NaN ranks as +infinity, so the ids are always distinct.
    """
    token_count, expert_count = keys.shape
    group_size = expert_count // group_count
    expert_ids = np.empty((token_count, k), np.int32)
    all_ids = np.empty(expert_count, np.int32)
    for expert in range(expert_count):
        all_ids[expert] = expert
    candidates = np.empty(selected_group_count * group_size, np.int32)
    row = np.empty(expert_count, np.float32)
    group_keys = np.empty(group_count, np.float32)
    group_leaders = np.empty(keys_per_group, np.int32)
    selected_groups = np.empty(selected_group_count, np.int32)
    for token in range(token_count):
        for expert in range(expert_count):
            row[expert] = np.inf if np.isnan(keys[token, expert]) else keys[token, expert]
        if selected_group_count == group_count:
            _select_largest(row, all_ids, expert_ids[token])
            continue
        for group in range(group_count):
            _select_largest(row, all_ids[group * group_size : (group + 1) * group_size], group_leaders)
            group_keys[group] = 0
            for leader in group_leaders:
                group_keys[group] += row[leader]
        _select_largest(group_keys, all_ids[:group_count], selected_groups)
        candidate_count = 0
        for group in range(group_count):  # in ascending order, for the tie order
            if group in selected_groups:
                for expert in range(group * group_size, (group + 1) * group_size):
                    candidates[candidate_count] = expert
                    candidate_count += 1
        _select_largest(row, candidates, expert_ids[token])
    return expert_ids
