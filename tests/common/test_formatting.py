import numpy as np
import pytest

from moe_common.formatting import format_count, format_ranges


def test_format_count_agrees_in_number():
    assert [format_count(count, "step") for count in (0, 1, 1024)] == ["0 steps", "1 step", "1,024 steps"]


@pytest.mark.parametrize(
    ("numbers", "max_ranges", "expected"),
    [
        ([], 8, ""),
        (np.array([0, 1, 2, 5, 7, 8]), 3, "0-2, 5, 7-8"),
        ([0, 1, 2, 5, 7, 8], 2, "0-2, 5, ..."),
        ([0, 2, 4], None, "0, 2, 4"),
    ],
)
def test_format_ranges(numbers, max_ranges, expected):
    assert format_ranges(numbers, max_ranges) == expected
