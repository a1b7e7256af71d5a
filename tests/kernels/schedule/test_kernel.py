import pytest

from aicore_kernels.schedule.kernel import compute_zero_fill_ranges


@pytest.mark.parametrize(
    ("element_count", "element_bytes", "expected"),
    [
        (40, 2, [[0, 16], [16, 32], [32, 40], [40, 40]]),
        (100, 4, [[0, 32], [32, 64], [64, 96], [96, 100]]),
        (0, 2, [[0, 0]] * 4),
    ],
)
def test_zero_fill_ranges_are_aligned_to_32_bytes(element_count, element_bytes, expected):
    assert compute_zero_fill_ranges(element_count, element_bytes, core_count=4).tolist() == expected
