"""Reference computations and checks on layouts."""

import numpy as np


def compute_device_loads(counts, layout):
    """[steps, devices] from one layer's `counts` [steps, experts], split exactly evenly over replicas."""
    return (counts / np.bincount(layout.ravel()))[:, layout].sum(axis=2)


def compute_imbalance(counts, layout):
    """Mean of max/mean device load for `counts` [steps, layers, experts] and [layers, devices, slots]."""
    loads = np.array([compute_device_loads(counts[:, index], layout[index]) for index in range(len(layout))])
    return (loads.max(axis=2) / loads.mean(axis=2)).mean()


def draw_redundant_count(rng, expert_count, device_count):
    """A random count for which a layout with distinct experts on each device exists."""
    slot_count = int(rng.integers(int(np.ceil(expert_count / device_count)), expert_count + 1))
    return slot_count * device_count - expert_count


def assert_valid_layout(layout, expert_count):
    """`layout` [devices, slots] has every expert, and no device has two replicas of one."""
    assert set(layout.flat) == set(range(expert_count))
    for device_experts in layout:
        assert len(set(device_experts)) == len(device_experts)
