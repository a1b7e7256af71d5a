"""What the search minimizes: a cost for each slot, fitted to the time model, that is summed over a device."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import lsq_linear, nnls

from moe_common.arrays import FloatArray, ceil_div
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import compute_group_sizes
from moe_runner.deployment.slots import SlotExperts
from moe_runner.placement.limits import extend_capacity
from moe_runner.placement.scenarios import LoadDistribution, fit_load_distribution
from moe_runner.timing.exchange import estimate_exchange_times
from moe_runner.timing.operator_times import estimate_mlp_times

CountArray = NDArray[np.integer]

BLOCK_HEIGHTS = np.array([2.0**31, 16, 128, 256], np.float32)
"""A slot's time is linear in its row count and in ceil(rows / height) for each block height.

Any active slot has exactly one block of the first height; the others are cube blocks and tiles.
"""
SAMPLED_WORK_ITEM_COUNT = 4096
"""Work items of a layer that are estimated to fit the coefficients, and to compare layouts."""


@dataclass(frozen=True)
class CostTerm:
    """One maximum over devices within the objective, for one size class of steps."""

    distribution: LoadDistribution
    coefficients: FloatArray
    """[len(BLOCK_HEIGHTS) + 1]: a slot's cost per full or partial block of each height, then per row."""

    @property
    def has_block_costs(self) -> bool:
        return bool(self.coefficients[:-1].any())


def fit_cost_terms(
    counts: CountArray, layouts: list[SlotExperts], deployment: Deployment | None, replica_rule: str
) -> list[CostTerm]:
    """The terms for one size class, from its `counts` [steps, experts].

    Without `deployment`, the only term is the maximum row count of a device. With one, the terms are the
    exchange time, which that row count determines, and the time of the slowest work item.
    """
    distribution = fit_load_distribution(counts)
    row_coefficients = np.append(np.zeros(len(BLOCK_HEIGHTS)), 1.0)
    if deployment is None:
        return [CostTerm(distribution, row_coefficients)]
    device_count = len(layouts[0])
    one_and_two_rows = np.ones((2, device_count)).cumsum(axis=0)
    exchange_us_per_row = np.diff(_estimate_exchange_us(deployment, one_and_two_rows))
    return [
        CostTerm(distribution, row_coefficients * exchange_us_per_row),
        CostTerm(distribution, _fit_work_item_coefficients(counts, layouts, deployment, replica_rule)),
    ]


def estimate_layout_time(
    deployment: Deployment, class_counts: list[CountArray], layout: SlotExperts, replica_rule: str
) -> float:
    """The part of a layer's modelled time that depends on `layout`, in us, summed over all steps.

    `class_counts` has the counts [steps, experts] of each size class. Each class is sampled separately, so
    that a rare prefill step is neither missed nor overweighted.
    """
    total_us = 0.0
    for counts in class_counts:
        sampled_counts = _subsample_steps(counts, work_items_per_step=len(layout) * len(class_counts))
        group_sizes = compute_group_sizes(sampled_counts, layout, replica_rule)
        slowest_item_us = _estimate_work_item_us(deployment, group_sizes).max(axis=1)
        step_us = slowest_item_us + _estimate_exchange_us(deployment, group_sizes.sum(axis=2))
        total_us += len(counts) * float(step_us.mean())
    return total_us


def _fit_work_item_coefficients(
    counts: CountArray, layouts: list[SlotExperts], deployment: Deployment, replica_rule: str
) -> FloatArray:
    """`CostTerm.coefficients` in us, by non-negative least squares on the work items of `layouts`."""
    device_count, slot_count = layouts[0].shape
    sampled_counts = _subsample_steps(counts, work_items_per_step=device_count * len(layouts))
    layout_sizes = [compute_group_sizes(sampled_counts, layout, replica_rule) for layout in layouts]
    # Group lists with an idle slot determine the cost of being active, even if every expert always is.
    sizes_with_idle_slot = layout_sizes[0] * (np.arange(slot_count) > 0)
    group_sizes = np.concatenate([*layout_sizes, sizes_with_idle_slot])
    item_us = _estimate_work_item_us(deployment, group_sizes).ravel()
    work_item_sizes = group_sizes.reshape(-1, slot_count)
    block_counts = [np.ceil(work_item_sizes / height).sum(axis=1) for height in BLOCK_HEIGHTS]
    features = np.stack([*block_counts, work_item_sizes.sum(axis=1)], axis=-1)
    centered_features, centered_us = features - features.mean(axis=0), item_us - item_us.mean()
    try:
        coefficients, _ = nnls(centered_features, centered_us)
    except np.linalg.LinAlgError:  # SciPy 1.13 fails on linearly dependent features
        coefficients = lsq_linear(centered_features, centered_us, bounds=(0, np.inf), method="bvls").x
    return np.asarray(coefficients)


def _subsample_steps(counts: CountArray, work_items_per_step: int) -> CountArray:
    """Evenly spaced steps that have about `SAMPLED_WORK_ITEM_COUNT` work items."""
    return counts[:: ceil_div(len(counts) * work_items_per_step, SAMPLED_WORK_ITEM_COUNT)]


def _estimate_work_item_us(deployment: Deployment, group_sizes: CountArray) -> FloatArray:
    """[steps, devices] from `group_sizes` [steps, devices, slots]."""
    work_item_sizes = group_sizes.reshape(-1, group_sizes.shape[2])
    deployment = extend_capacity(deployment, int(work_item_sizes.sum(axis=1).max()))
    return estimate_mlp_times(deployment, work_item_sizes, thread_count=1).time_us.reshape(
        group_sizes.shape[:2]
    )


def _estimate_exchange_us(deployment: Deployment, device_rows: NDArray[np.number]) -> FloatArray:
    """[steps]: dispatch plus combine, from `device_rows` [steps, devices]."""
    return np.asarray(np.sum(estimate_exchange_times(deployment, device_rows), axis=0))
