import pytest

from moe_workloads.traces.balance import compute_uniform_imbalance
from tests.workloads.traces import uniform_routing


@pytest.mark.parametrize(uniform_routing.CASE_FIELDS, uniform_routing.CASES)
def test_uniform_imbalance_matches_simulation(token_count, expert_count, top_k, device_count):
    simulated_counts = uniform_routing.simulate_uniform_counts(token_count, expert_count, top_k)
    expected = uniform_routing.compute_device_imbalance(simulated_counts, device_count)
    assignments = [token_count * top_k, 0]  # the empty step must not affect the mean
    actual = compute_uniform_imbalance(assignments, expert_count, top_k, device_count)
    assert actual == pytest.approx(expected, rel=0.02)
