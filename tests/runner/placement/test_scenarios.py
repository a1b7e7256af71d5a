import numpy as np
import pytest

from moe_runner.placement.scenarios import DRIFT_SCALE, fit_load_distribution


def test_scenarios_preserve_means_correlations_and_idle_fraction():
    rng = np.random.default_rng(0)
    deviations = rng.integers(-20, 21, 400)
    rare_counts = rng.poisson(0.7, 400)
    counts = np.column_stack([100 + deviations, 100 - deviations, rare_counts])
    distribution = fit_load_distribution(counts)
    scenarios = distribution.draw_scenarios(512, rng)

    np.testing.assert_allclose(scenarios.mean(axis=1), counts.mean(axis=0), atol=1)
    expected_covariance = distribution.cholesky_factor @ distribution.cholesky_factor.T
    np.testing.assert_allclose(np.cov(scenarios, bias=True), expected_covariance, atol=1e-6 * DRIFT_SCALE)
    assert np.corrcoef(scenarios)[0, 1] < -0.8
    *_, rare_scenarios = distribution.map_to_empirical_quantiles(scenarios)
    assert (rare_scenarios == 0).mean() == pytest.approx((rare_counts == 0).mean(), abs=0.01)


def test_distribution_matches_correlations_and_deviations_of_steps():
    counts = np.random.default_rng(0).multinomial(4000, [0.5, 0.3, 0.1, 0.1], 2000)
    factor = fit_load_distribution(counts).cholesky_factor
    standard_deviations = np.linalg.norm(factor, axis=1)
    correlations = factor @ factor.T / np.outer(standard_deviations, standard_deviations)
    np.testing.assert_allclose(np.corrcoef(counts.T), correlations, atol=0.15)
    np.testing.assert_allclose(standard_deviations, counts.std(axis=0), rtol=0.3)
