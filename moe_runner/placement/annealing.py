"""The compiled inner loop of the placement search: simulated annealing over one layer's slots.

A *column* is one scenario (sampled expert row counts) under one cost term. A device's load in a column is
the sum of its slots' costs, and its penalty is about `sum(weight * exp(load * slope + offset))` over the
columns. The sum of all penalties is a smooth approximation of the maximum load, and a move changes only those
of its devices.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from moe_common.arrays import BoolArray, Float32Array, FloatArray, IntArray
from moe_runner.deployment.slots import SlotExperts

REASSIGN_PROBABILITY = 0.1
"""The probability that a move reassigns a replicated expert's slot instead of swapping it."""

# The rows of `penalty_parameters` [3, columns].
SLOPE, OFFSET, WEIGHT = range(3)
# The uniform random numbers of one move.
DRAWS_PER_MOVE = 4
SLOT_DRAW, TARGET_DRAW, ACCEPTANCE_DRAW, MOVE_TYPE_DRAW = range(DRAWS_PER_MOVE)

compile_fastmath: Any = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


class SlotCostModel(NamedTuple):
    """Determines the cost of one replica of each expert in each column."""

    row_counts: Float32Array
    """[experts, columns]: rows of all replicas of the expert."""
    dither: Float32Array
    """[experts, columns]: uniform in [0, 1), for stochastic rounding of a replica's row count."""
    replica_fractions: Float32Array
    """[devices + 1]: the fraction of its expert's rows that a replica gets, by replica count."""
    block_heights: Float32Array
    coefficients: Float32Array
    """[len(block_heights) + 1, columns]: the cost per full or partial block of each height, then per row."""


class _AnnealingState(NamedTuple):
    """What is derived from the layout, and updated with each accepted move."""

    replica_costs: Float32Array
    """[experts, columns]."""
    loads: Float32Array
    """[devices, columns]."""
    penalties: FloatArray
    """[devices]."""
    has_expert: BoolArray
    """[devices, experts]."""
    replica_counts: IntArray
    """[experts]."""


class _TrialBuffers(NamedTuple):
    """The values that a reassignment would give, allocated once for all moves."""

    old_expert_cost: Float32Array
    new_expert_cost: Float32Array
    loads: Float32Array
    penalties: FloatArray


@compile_fastmath
def anneal_layout(
    layout: SlotExperts,
    cost_model: SlotCostModel,
    penalty_parameters: Float32Array,
    temperature: float,
    draws: FloatArray,
) -> None:
    """Try one move for each row of `draws` [moves, DRAWS_PER_MOVE], on `layout` [devices, slots] in place.

    A move swaps two slots, or reassigns a redundant slot to another expert. No move puts two replicas of an
    expert on one device.
    """
    slot_count = layout.shape[1]
    expert_count, column_count = cost_model.row_counts.shape
    zeros = np.zeros(column_count, np.float32)
    state = _build_state(layout, cost_model, penalty_parameters, zeros)
    costs, loads, penalties, has_expert, replica_counts = state
    trial = _TrialBuffers(
        old_expert_cost=np.empty_like(zeros),
        new_expert_cost=np.empty_like(zeros),
        loads=np.empty_like(loads),
        penalties=np.zeros_like(penalties),
    )

    for move in range(len(draws)):
        device, slot = divmod(int(draws[move, SLOT_DRAW] * layout.size), slot_count)
        old_expert = layout[device, slot]
        max_increase = -temperature * np.log(1 - draws[move, ACCEPTANCE_DRAW])
        if replica_counts[old_expert] == 1 or draws[move, MOVE_TYPE_DRAW] > REASSIGN_PROBABILITY:
            # Most moves are swaps, so they are written inline: a call would reference-count every array.
            peer, peer_slot = divmod(int(draws[move, TARGET_DRAW] * layout.size), slot_count)
            new_expert = layout[peer, peer_slot]
            if has_expert[device, new_expert] or has_expert[peer, old_expert]:
                continue
            max_penalty = penalties[device] + penalties[peer] + max_increase
            penalty = _compute_penalty(
                loads[device], costs[new_expert], costs[old_expert], penalty_parameters
            )
            if penalty > max_penalty:
                continue
            peer_penalty = _compute_penalty(
                loads[peer], costs[old_expert], costs[new_expert], penalty_parameters
            )
            if penalty + peer_penalty > max_penalty:
                continue
            for i in range(column_count):
                change = costs[new_expert, i] - costs[old_expert, i]
                loads[device, i] += change
                loads[peer, i] -= change
            penalties[device] = penalty
            penalties[peer] = peer_penalty
            _replace_expert(layout, has_expert, peer, peer_slot, old_expert)
        else:
            new_expert = int(draws[move, TARGET_DRAW] * expert_count)
            if has_expert[device, new_expert]:
                continue
            increase = _evaluate_reassignment(
                state, trial, cost_model, penalty_parameters, zeros, device, old_expert, new_expert
            )
            if increase > max_increase:
                continue
            _commit_reassignment(state, trial, old_expert, new_expert)
        _replace_expert(layout, has_expert, device, slot, new_expert)


@compile_fastmath
def compute_costs_and_loads(
    layout: SlotExperts, cost_model: SlotCostModel
) -> tuple[Float32Array, Float32Array]:
    """The cost of one replica of each expert [experts, columns], and the loads [devices, columns]."""
    expert_count, column_count = cost_model.row_counts.shape
    replica_counts = np.zeros(expert_count, np.int64)
    for slot_expert in layout.flat:
        replica_counts[slot_expert] += 1
    costs = np.empty_like(cost_model.row_counts)
    for expert in range(expert_count):
        _compute_replica_cost(cost_model, expert, replica_counts[expert], costs[expert])
    loads = np.zeros((len(layout), column_count), np.float32)
    for device in range(len(layout)):
        for expert in layout[device]:
            for i in range(column_count):
                loads[device, i] += costs[expert, i]
    return costs, loads


@compile_fastmath
def _build_state(
    layout: SlotExperts, cost_model: SlotCostModel, penalty_parameters: Float32Array, zeros: Float32Array
) -> _AnnealingState:
    costs, loads = compute_costs_and_loads(layout, cost_model)
    penalties = np.zeros(len(layout))
    has_expert = np.zeros((len(layout), len(costs)), np.bool_)
    replica_counts = np.zeros(len(costs), np.int64)
    for device in range(len(layout)):
        penalties[device] = _compute_penalty(loads[device], zeros, zeros, penalty_parameters)
        for expert in layout[device]:
            has_expert[device, expert] = True
            replica_counts[expert] += 1
    return _AnnealingState(costs, loads, penalties, has_expert, replica_counts)


@compile_fastmath
def _evaluate_reassignment(
    state: _AnnealingState,
    trial: _TrialBuffers,
    cost_model: SlotCostModel,
    penalty_parameters: Float32Array,
    zeros: Float32Array,
    slot_device: int,
    old_expert: int,
    new_expert: int,
) -> float:
    """The penalty increase if `new_expert` replaced `old_expert` on `slot_device`. Fills `trial`.

    Both replica counts change, and with them the load of every device that has either expert.
    """
    costs, loads, penalties, has_expert, replica_counts = state
    old_expert_cost, new_expert_cost, trial_loads, trial_penalties = trial
    _compute_replica_cost(cost_model, old_expert, replica_counts[old_expert] - 1, old_expert_cost)
    _compute_replica_cost(cost_model, new_expert, replica_counts[new_expert] + 1, new_expert_cost)
    increase = 0.0
    for device in range(len(loads)):
        if has_expert[device, old_expert] or has_expert[device, new_expert]:
            had_old = np.float32(has_expert[device, old_expert])
            has_old = np.float32(has_expert[device, old_expert] and device != slot_device)
            had_new = np.float32(has_expert[device, new_expert])
            has_new = np.float32(has_expert[device, new_expert] or device == slot_device)
            for i in range(len(zeros)):
                removed = had_old * costs[old_expert, i] + had_new * costs[new_expert, i]
                trial_loads[device, i] = (
                    loads[device, i] - removed + has_old * old_expert_cost[i] + has_new * new_expert_cost[i]
                )
            trial_penalties[device] = _compute_penalty(trial_loads[device], zeros, zeros, penalty_parameters)
            increase += trial_penalties[device] - penalties[device]
    return increase


@compile_fastmath
def _commit_reassignment(
    state: _AnnealingState, trial: _TrialBuffers, old_expert: int, new_expert: int
) -> None:
    """Copy `trial` into `state`. The caller updates `has_expert` afterwards."""
    device_count, column_count = state.loads.shape
    for device in range(device_count):
        if state.has_expert[device, old_expert] or state.has_expert[device, new_expert]:
            state.penalties[device] = trial.penalties[device]
            for i in range(column_count):
                state.loads[device, i] = trial.loads[device, i]
    for i in range(column_count):
        state.replica_costs[old_expert, i] = trial.old_expert_cost[i]
        state.replica_costs[new_expert, i] = trial.new_expert_cost[i]
    state.replica_counts[old_expert] -= 1
    state.replica_counts[new_expert] += 1


@compile_fastmath
def _replace_expert(layout: SlotExperts, has_expert: BoolArray, device: int, slot: int, expert: int) -> None:
    has_expert[device, layout[device, slot]] = False
    has_expert[device, expert] = True
    layout[device, slot] = expert


@compile_fastmath
def _compute_replica_cost(
    cost_model: SlotCostModel, expert: int, replica_count: int, out: Float32Array
) -> None:
    """Write the cost [columns] of one of the `replica_count` replicas of `expert` into `out`."""
    row_counts, dither, replica_fractions, block_heights, coefficients = cost_model
    fraction = replica_fractions[replica_count]
    for i in range(len(out)):
        out[i] = coefficients[-1, i] * row_counts[expert, i] * fraction
    for term in range(len(block_heights)):
        for i in range(len(out)):
            rounded_rows = np.floor(row_counts[expert, i] * fraction + dither[expert, i])
            out[i] += coefficients[term, i] * np.ceil(rounded_rows / block_heights[term])


@compile_fastmath
def _compute_penalty(
    load: Float32Array, added: Float32Array, removed: Float32Array, parameters: Float32Array
) -> np.float32:
    """The penalty of a device with `load + added - removed`, each [columns]."""
    total = np.float32(0)
    for i in range(len(load)):
        exponent = (load[i] + added[i] - removed[i]) * parameters[SLOPE, i] + parameters[OFFSET, i]
        total += parameters[WEIGHT, i] * _approximate_exp(exponent)
    return total


@compile_fastmath
def _approximate_exp(x: np.float32) -> np.float32:
    """(1 + x/16)^16, which vectorizes where exp does not; clamped to stay monotonic and finite."""
    y = min(max(np.float32(1) + x * np.float32(1 / 16), np.float32(0.05)), np.float32(50))
    y *= y
    y *= y
    y *= y
    return y * y
