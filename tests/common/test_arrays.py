import math

import numpy as np
import pytest

from moe_common.arrays import (
    ceil_div,
    compute_offsets,
    concatenate_ranges,
    divide_or_zero,
    round_up,
    split_by_key,
)


@pytest.mark.parametrize("divisor", [1, 3, 16])
def test_ceil_div_and_round_up_match_math_ceil(divisor):
    expected = [math.ceil(value / divisor) for value in range(-20, 40)]
    assert [ceil_div(value, divisor) for value in range(-20, 40)] == expected
    assert ceil_div(np.arange(-20, 40), divisor).tolist() == expected
    assert round_up(np.arange(-20, 40), divisor).tolist() == [count * divisor for count in expected]


def test_offsets_do_not_overflow_narrow_lengths():
    assert compute_offsets(np.array([100, 0, 100, 100], np.int8)).tolist() == [0, 100, 100, 200]


def test_concatenate_ranges_skips_empty_ranges():
    assert concatenate_ranges(np.array([7, 99, 2]), np.array([2, 0, 3])).tolist() == [7, 8, 2, 3, 4]


def test_split_by_key_splits_at_every_change():
    segments = split_by_key(np.arange(5), np.array([4, 4, 1, 4, 4]))
    assert [segment.tolist() for segment in segments] == [[0, 1], [2], [3, 4]]
    assert split_by_key(np.arange(0), np.arange(0)) == []


@pytest.mark.filterwarnings("error")
def test_divide_or_zero_gives_zero_for_a_zero_denominator():
    assert divide_or_zero(np.array([1, 0, 3]), np.array([2, 0, 0])).tolist() == [0.5, 0, 0]
