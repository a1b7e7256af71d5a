import numpy as np

from moe_runner.reports.stragglers import describe_persistence


def test_random_stragglers_are_rarely_reported_as_persistent():
    rng = np.random.default_rng(0)
    for device_count, step_count in ((2, 40), (8, 96), (256, 32)):
        samples = [rng.integers(0, device_count, step_count) for _ in range(200)]
        sentences = [describe_persistence(slowest_devices, device_count) for slowest_devices in samples]
        assert sum("It persists" in sentence for sentence in sentences) <= 3


def test_persistence_is_undecided_with_too_few_steps():
    assert "too few" in describe_persistence(np.zeros(3, int), device_count=8)


def test_significance_depends_on_device_count():
    # Device 0 recurs in 2 of 4 steps: p is 0.00009 with 256 devices, and 0.079 with 8.
    slowest_devices = np.array([0, 0, 0, 0, 0, 1, 1, 0])
    assert "It persists" in describe_persistence(slowest_devices, device_count=256)
    assert "not shown" in describe_persistence(slowest_devices, device_count=8)
