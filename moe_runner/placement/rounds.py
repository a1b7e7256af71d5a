"""One round of annealing: the scenarios that it evaluates, and the penalty that it minimizes."""

from dataclasses import dataclass

import numpy as np

from moe_common.arrays import Float32Array, FloatArray
from moe_runner.deployment.slots import SlotExperts
from moe_runner.placement.annealing import (
    DRAWS_PER_MOVE,
    SlotCostModel,
    anneal_layout,
    compute_costs_and_loads,
)
from moe_runner.placement.objective import BLOCK_HEIGHTS, CostTerm


@dataclass(frozen=True)
class ScenarioSet:
    """`scenario_count` columns for each cost term, concatenated."""

    cost_model: SlotCostModel
    deviations: Float32Array
    """[experts, columns]: the part of the row counts that a round's `spread` scales."""
    step_weights: FloatArray
    """[columns]: the number of training steps that a scenario represents."""
    scenario_count: int

    def compute_objective(self, layout: SlotExperts) -> float:
        """The weighted sum over columns of the maximum device load."""
        _, loads = compute_costs_and_loads(layout, self.cost_model)
        return float(loads.max(axis=0) @ self.step_weights)

    def average_within_terms(self, values: FloatArray) -> FloatArray:
        """Replace each of `values` [columns] by the mean over the columns of its cost term."""
        return np.asarray(values.reshape(-1, self.scenario_count).mean(axis=1).repeat(self.scenario_count))


def draw_scenario_set(
    terms: list[CostTerm], replica_fractions: Float32Array, scenario_count: int, rng: np.random.Generator
) -> ScenarioSet:
    term_row_counts, term_centers = [], []
    for term in terms:
        scenarios = term.distribution.draw_scenarios(scenario_count, rng)
        if term.has_block_costs:
            scenarios = term.distribution.map_to_empirical_quantiles(scenarios)
            term_centers.append(scenarios)
        else:
            term_centers.append(np.broadcast_to(term.distribution.mean[:, None], scenarios.shape))
        term_row_counts.append(scenarios)
    row_counts = np.hstack(term_row_counts, dtype=np.float32)
    term_coefficients = np.array([term.coefficients for term in terms], np.float32)
    coefficients = term_coefficients.T.repeat(scenario_count, axis=1)
    is_height_used = coefficients[:-1].any(axis=1)
    # Only block costs read the dither; without them any array of its type is sufficient.
    dither = rng.random(row_counts.shape, np.float32) if is_height_used.any() else row_counts
    step_weights = [len(term.distribution.normalized_counts) / scenario_count for term in terms]
    return ScenarioSet(
        cost_model=SlotCostModel(
            row_counts=row_counts,
            dither=dither,
            replica_fractions=replica_fractions,
            block_heights=BLOCK_HEIGHTS[is_height_used],
            coefficients=coefficients[np.append(is_height_used, True)],
        ),
        deviations=row_counts - np.hstack(term_centers, dtype=np.float32),
        step_weights=np.repeat(step_weights, scenario_count),
        scenario_count=scenario_count,
    )


def run_annealing_round(
    layout: SlotExperts,
    scenarios: ScenarioSet,
    move_count: int,
    rng: np.random.Generator,
    *,
    temperature: float = 0.0,
    spread: float = 1.0,
    is_refinement: bool = False,
) -> None:
    """Anneal `layout` in place, with the penalty scaled to the current standard deviation of the loads.

    The mean of log(sum(exp(slope * load))) / slope over scenarios is a soft maximum. A refinement round
    follows its tangent at the current layout. The other rounds normalize over all scenarios of a cost term,
    which allows larger changes.
    """
    row_counts = scenarios.cost_model.row_counts + np.float32(spread - 1) * scenarios.deviations
    cost_model = scenarios.cost_model._replace(row_counts=row_counts)
    _, float32_loads = compute_costs_and_loads(layout, cost_model)
    loads = float32_loads.astype(np.float64)
    mean_loads = loads.mean(axis=0)
    load_deviations = np.sqrt(scenarios.average_within_terms(loads.var(axis=0)))
    load_scales = load_deviations + 1e-3 * scenarios.average_within_terms(np.abs(mean_loads)) + 1e-9

    # Item times change in increments of one expert, so their maximum lies further out in the tail.
    has_block_costs = cost_model.coefficients[:-1].any(axis=0)
    sharpness = np.where(has_block_costs, 3, 1)
    if is_refinement:
        sharpness += 1
    slopes = sharpness / load_scales
    exp_sums = (np.maximum(1 + (loads - mean_loads) * slopes / 16, 0.05) ** 16).sum(axis=0)
    if not is_refinement:
        exp_sums = scenarios.average_within_terms(exp_sums)
    weights = scenarios.step_weights / slopes
    weights /= weights.sum() * exp_sums

    penalty_parameters = np.array([slopes, -mean_loads * slopes, weights], np.float32)
    draws = rng.random((move_count, DRAWS_PER_MOVE))
    anneal_layout(layout, cost_model, penalty_parameters, temperature / len(layout), draws)
