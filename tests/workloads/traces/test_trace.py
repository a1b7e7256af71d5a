import pytest

from moe_common.errors import InputError
from moe_workloads.traces.trace import Trace

# 100 dummy tokens with the route {2, 3}, then 8 real tokens.
IDS_WITH_DUMMY_BATCH = [[2, 3], [3, 2]] * 50 + [[0, 1]] * 8


def test_from_topk_ignores_padding():
    assert Trace.from_topk([[0, 1], [-1, -1]]).counts.tolist() == [[[1, 1]]]


def test_from_topk_drops_dummy_batch():
    assert Trace.from_topk(IDS_WITH_DUMMY_BATCH, experts=4).counts.tolist() == [[[8, 8, 0, 0]]]


def test_from_topk_counts_dummy_batch_with_keep_dummy():
    assert Trace.from_topk(IDS_WITH_DUMMY_BATCH, keep_dummy=True).counts.tolist() == [[[8, 8, 100, 100]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recorded": [True, False, True]}, r"recorded must be a boolean mask of shape \[2, 1\]"),
        ({"recorded": [[True], []]}, "recorded must be a boolean mask"),
        ({"phases": ["decode", ["decode"]]}, "a phase is a list"),
        ({"requests": [1, 2, 3]}, "requests has 3 values for 2 steps"),
        ({"step_ids": [4, 4]}, "2 steps require 2 distinct step numbers, not 1"),
    ],
)
def test_from_counts_rejects_invalid_step_metadata(arguments, message):
    with pytest.raises(InputError, match=message):
        Trace.from_counts([[[1, 1]], [[2, 0]]], **arguments)
