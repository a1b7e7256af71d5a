import numpy as np

from moe_runner.deployment.slots import build_fixed_layout
from moe_runner.placement.annealing import DRAWS_PER_MOVE, SlotCostModel, anneal_layout
from tests.runner.placement.layouts import compute_device_loads


def test_penalty_never_increases_at_zero_temperature():
    """This fails if the incrementally updated loads diverge from those of the layout."""
    rng = np.random.default_rng(0)
    expert_count = 10
    column_count = 32
    row_counts = rng.uniform(0, 30, (expert_count, 1)) + rng.uniform(0, 9, (expert_count, column_count))
    cost_model = SlotCostModel(
        row_counts=row_counts.astype(np.float32),
        dither=np.zeros_like(row_counts, np.float32),
        replica_fractions=1 / np.arange(5, dtype=np.float32).clip(min=1),
        block_heights=np.zeros(0, np.float32),
        coefficients=np.ones((1, column_count), np.float32),
    )
    slope, offset, weight = 0.1, -5, 1
    penalty_parameters = np.array([[slope], [offset], [weight]], np.float32).repeat(column_count, axis=1)
    layout = build_fixed_layout("contiguous", expert_count, device_count=4, redundant_count=6)
    penalties = []
    for _ in range(30):
        exponents = slope * compute_device_loads(row_counts.T, layout) + offset
        penalties.append(((1 + exponents / 16) ** 16).sum())
        draws = rng.random((30, DRAWS_PER_MOVE))
        anneal_layout(layout, cost_model, penalty_parameters, temperature=0.0, draws=draws)
    assert np.diff(penalties).max() < 1e-4 * penalties[-1]
    assert penalties[-1] < 0.9 * penalties[0]
