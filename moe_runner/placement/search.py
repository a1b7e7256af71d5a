"""Searches for the layout that minimizes the slowest device's time per step, on traffic like the trace's."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from moe_common.arrays import Float32Array
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.slots import SlotExperts, build_fixed_layout
from moe_runner.placement.eplb import compute_cold_replica_layout, compute_eplb_layout
from moe_runner.placement.objective import CountArray, estimate_layout_time, fit_cost_terms
from moe_runner.placement.rounds import ScenarioSet, draw_scenario_set, run_annealing_round
from moe_runner.placement.scenarios import assign_size_classes

MOVES_PER_SLOT_PAIR = 60
"""In a full annealing run."""
MAX_RUN_EVALUATIONS = 40_000_000
"""Moves times columns. A layer too large for a full run gets one cooler run from each initial layout."""
MAX_LAYER_EVALUATIONS = 200_000_000
MAX_RUNS = 16
MAX_THREADS = 16
MAX_INITIAL_SLOWDOWN = 1.15
"""An initial layout is discarded if its time exceeds the best one's by more than this factor."""
REFINEMENT_COLUMNS = 1024
REFINEMENT_ROUNDS = 2
COOLING_SCHEDULE = (*zip(np.geomspace(0.1, 0.015, 6), np.geomspace(3, 1, 6), strict=True), (0.0, 1.0))
"""(temperature, spread) of each round. A high spread lets replicas move while the means are still uneven."""


@dataclass(frozen=True)
class _SearchBudget:
    run_count: int
    scenario_count: int
    """For each cost term, in the cooling rounds."""
    round_move_count: int
    refinement_scenario_count: int
    refinement_move_count: int
    temperature_scale: float


def search_layout(
    counts: CountArray,
    device_count: int,
    redundant_count: int = 0,
    *,
    deployment: Deployment | None = None,
    replica_rule: str = "even",
    seed: int = 0,
    advance_progress: Callable[[float], None] = lambda _: None,
) -> SlotExperts:
    """[layers, devices, slots] for `counts` [steps, layers, experts], with distinct experts on each device.

    Minimizes the mean modelled layer time on `deployment`, or without one the mean of the maximum row count
    of a device. `advance_progress` is called after each layer.
    """
    _, layer_count, expert_count = counts.shape
    contiguous_layout = build_fixed_layout("contiguous", expert_count, device_count, redundant_count)
    if device_count == 1 or contiguous_layout.shape[1] == expert_count:
        return np.tile(contiguous_layout, (layer_count, 1, 1))
    loads = counts.sum(axis=0, dtype=np.int64)
    initial_layouts = [compute_eplb_layout(loads, device_count, redundant_count, distinct_replicas=True)]
    if deployment and redundant_count:
        initial_layouts.append(compute_cold_replica_layout(loads, device_count, redundant_count))

    def place_layer(layer_index: int) -> SlotExperts:
        layer_counts = counts[:, layer_index]
        best_layout = _search_layer(
            layer_counts,
            [_sort_slots_by_load(layout[layer_index], layer_counts) for layout in initial_layouts],
            contiguous_layout,
            deployment,
            replica_rule,
            rng=np.random.default_rng([seed, layer_index]),
        )
        advance_progress(1)
        return best_layout

    executor = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
    try:
        return np.array(list(executor.map(place_layer, range(layer_count))))
    finally:
        executor.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the queued layers


def _search_layer(
    counts: CountArray,
    initial_layouts: list[SlotExperts],
    contiguous_layout: SlotExperts,
    deployment: Deployment | None,
    replica_rule: str,
    rng: np.random.Generator,
) -> SlotExperts:
    """The best of the initial, annealed and contiguous layouts for one layer's `counts` [steps, experts]."""
    class_indices = assign_size_classes(counts.sum(axis=1))
    class_counts = [counts[class_indices == index] for index in range(class_indices.max() + 1)]
    if not class_counts:
        return contiguous_layout

    def estimate_times(deployment: Deployment, layouts: list[SlotExperts]) -> list[float]:
        return [estimate_layout_time(deployment, class_counts, layout, replica_rule) for layout in layouts]

    if deployment:
        initial_times = estimate_times(deployment, initial_layouts)
        kept_indices = np.flatnonzero(np.array(initial_times) <= MAX_INITIAL_SLOWDOWN * min(initial_times))
        initial_layouts = [initial_layouts[index] for index in kept_indices]
        initial_times = [initial_times[index] for index in kept_indices]
    terms = []
    for step_counts in class_counts:
        terms += fit_cost_terms(step_counts, [*initial_layouts, contiguous_layout], deployment, replica_rule)
    replica_fractions = _compute_replica_fractions(len(contiguous_layout), replica_rule)
    budget = _compute_budget(
        expert_count=counts.shape[1],
        total_slot_count=contiguous_layout.size,
        class_count=len(class_counts),
        term_count=len(terms),
        initial_layout_count=len(initial_layouts),
    )

    def draw_scenarios(scenario_count: int) -> ScenarioSet:
        return draw_scenario_set(terms, replica_fractions, scenario_count, rng)

    refinement_scenarios = draw_scenarios(budget.refinement_scenario_count)
    annealed_layouts = []
    for run_index in range(budget.run_count):
        cooling_scenarios = refinement_scenarios
        if budget.scenario_count != budget.refinement_scenario_count:
            cooling_scenarios = draw_scenarios(budget.scenario_count)
        layout = initial_layouts[run_index % len(initial_layouts)].copy()
        _run_annealing(layout, cooling_scenarios, refinement_scenarios, budget, rng)
        annealed_layouts.append(_sort_slots_by_load(layout, counts))

    candidates = [*initial_layouts, *annealed_layouts, contiguous_layout]
    if deployment:
        scores = initial_times + estimate_times(deployment, [*annealed_layouts, contiguous_layout])
    else:
        validation_scenarios = refinement_scenarios
        if budget.run_count > 1:
            validation_scenarios = draw_scenarios(4 * budget.refinement_scenario_count)
        scores = [validation_scenarios.compute_objective(layout) for layout in candidates]
    return candidates[int(np.argmin(scores))]


def _compute_budget(
    *, expert_count: int, total_slot_count: int, class_count: int, term_count: int, initial_layout_count: int
) -> _SearchBudget:
    # Scenarios come in antithetic pairs, so their counts are even.
    scenario_count = 2 * int(np.clip(expert_count, 64, 256) / np.sqrt(class_count))
    refinement_scenario_count = max(scenario_count, REFINEMENT_COLUMNS // term_count // 2 * 2)
    column_count = scenario_count * term_count
    full_move_count = MOVES_PER_SLOT_PAIR * total_slot_count**2
    move_count = min(full_move_count, MAX_RUN_EVALUATIONS // column_count)
    if move_count == full_move_count:
        run_count = min(MAX_RUNS, MAX_LAYER_EVALUATIONS // (move_count * column_count))
    else:
        run_count = initial_layout_count
    return _SearchBudget(
        run_count=run_count,
        scenario_count=scenario_count,
        round_move_count=move_count // 8,
        refinement_scenario_count=refinement_scenario_count,
        refinement_move_count=max(2000, move_count // 16 * scenario_count // refinement_scenario_count),
        temperature_scale=np.sqrt(move_count / full_move_count),
    )


def _run_annealing(
    layout: SlotExperts,
    cooling_scenarios: ScenarioSet,
    refinement_scenarios: ScenarioSet,
    budget: _SearchBudget,
    rng: np.random.Generator,
) -> None:
    """One run on `layout` in place: the cooling schedule, then greedy refinement on more scenarios."""
    for temperature, spread in COOLING_SCHEDULE:
        run_annealing_round(
            layout,
            cooling_scenarios,
            budget.round_move_count,
            rng,
            temperature=budget.temperature_scale * temperature,
            spread=spread,
        )
    for _ in range(REFINEMENT_ROUNDS):
        run_annealing_round(
            layout, refinement_scenarios, budget.refinement_move_count, rng, is_refinement=True
        )


def _compute_replica_fractions(device_count: int, replica_rule: str) -> Float32Array:
    """`SlotCostModel.replica_fractions`."""
    replica_counts = np.maximum(np.arange(device_count + 1), 1)
    # Under the rank rule the first replicas serve one more sender, and any replica may be among them.
    part_counts = replica_counts if replica_rule == "even" else device_count
    return np.asarray(np.ceil(part_counts / replica_counts) / part_counts, np.float32)


def _sort_slots_by_load(layout: SlotExperts, counts: CountArray) -> SlotExperts:
    """Descending within each device: tiles are assigned in slot order, so short ones fill the last wave."""
    replica_loads = counts.sum(axis=0) / np.bincount(layout.ravel())
    return np.take_along_axis(layout, np.argsort(-replica_loads[layout], kind="stable"), axis=1)
