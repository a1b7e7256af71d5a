import pytest

from moe_common.errors import InputError
from moe_runner.deployment.slots import build_fixed_layout, compute_slots_per_device


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("contiguous", [[0, 1], [2, 3], [4, 5]]), ("round-robin", [[0, 3], [1, 4], [2, 5]])],
)
def test_fixed_layout_follows_policy(policy, expected):
    assert build_fixed_layout(policy, expert_count=6, device_count=3).tolist() == expected


@pytest.mark.parametrize(
    ("device_count", "redundant_count", "message"),
    [
        (32, 20, "use --redundant 0 or 32"),
        (384, 0, "128 redundant"),
        (7, 0, "--ep 7 does not divide the 256 experts; choose from 1, 2, 4"),
        (385, 129, "1 to 384"),
        (0, 0, "--ep 0"),
        (8, -8, "give 0 to 2048"),
        (2, 258, "at most 256"),
    ],
)
def test_invalid_device_or_redundant_count_raises(device_count, redundant_count, message):
    with pytest.raises(InputError, match=message):
        compute_slots_per_device(256, device_count, redundant_count)
