import numpy as np
import pytest

from moe_common.errors import InputError
from moe_workloads.loading import load_trace
from moe_workloads.traces.duplicates import divide_counts, find_common_factor, find_identical_counts
from moe_workloads.traces.trace import Trace


@pytest.mark.parametrize(
    "counts", [[[[4, 2, 0, 2]]], [[[10, 20, 30, 40]]], [[[2, 0, 2, 0]]] * 50, [[[0, 0]]]]
)
def test_chance_explains_the_common_factor_of_few_distinct_counts(counts):
    assert find_common_factor(np.array(counts)) == 1


@pytest.mark.parametrize("top_k", [1, 8])
def test_common_factor_of_one_step_of_one_token_is_found(top_k):
    counts = np.random.default_rng(0).random((1, 4, 256)).argsort() < top_k
    assert find_common_factor(2 * counts) == 2


def test_independent_tokens_have_no_significant_factor():
    rng = np.random.default_rng(0)
    traces = rng.multinomial(4, [0.4, 0.3, 0.2, 0.1], size=(1000, 1, 2))
    assert any(np.gcd.reduce(counts, axis=None) > 1 for counts in traces)
    assert all(find_common_factor(counts) == 1 for counts in traces)


@pytest.mark.parametrize(("row", "expected"), [([1, 3], True), ([64] * 8, True), ([41, 37, 29, 23], False)])
def test_small_or_uniform_counts_may_be_identical_by_chance(row, expected):
    [group] = find_identical_counts(["a", "b"], [np.array([[row]])] * 2)
    assert group.may_be_chance == expected


def test_rank_count_must_divide_the_counts():
    with pytest.raises(InputError, match="greatest common divisor is 2"):
        divide_counts(Trace.from_counts([[[4, 6]]]), 4)


def test_scaled_array_loads_as_written(tmp_path):
    counts = 8 * np.random.default_rng(0).integers(0, 50, (4, 2, 128))
    np.savez(tmp_path / "t.npz", counts=counts)
    np.testing.assert_array_equal(load_trace(tmp_path).counts, counts)
    np.testing.assert_array_equal(load_trace(tmp_path, duplicate_ranks=8).counts, counts // 8)
