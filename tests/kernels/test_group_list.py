import numpy as np
import pytest

from aicore_kernels.group_list import describe_vendor_difference, parse_group_list, read_group_list
from moe_common.errors import InputError


@pytest.mark.parametrize(("values", "list_type"), [([3, 3, 8, 10], 0), ([3, 0, 5, 2], 1)])
def test_cumulative_and_size_lists_give_equal_groups(values, list_type):
    groups = read_group_list(values, list_type)
    assert groups.expert_ids.tolist() == [0, 1, 2, 3]
    assert groups.sizes.tolist() == [3, 0, 5, 2]
    assert groups.offsets.tolist() == [0, 3, 3, 8]


def test_sparse_list_keeps_entry_order_and_allows_padding():
    groups = read_group_list([[2, 64], [0, 32], [0, 0]], 2, expert_count=3, axis_length=100)
    assert groups.expert_ids[:2].tolist() == [2, 0]
    assert groups.offsets.tolist() == [0, 64, 96]


@pytest.mark.parametrize(
    ("values", "list_type", "limits", "message"),
    [
        ([3, 2, 8], 0, {}, r"group_list\[1\]=2 is less than the cumulative size 3.*type 1"),
        ([3, -1], 1, {}, r"group_list\[1\]=-1 is negative"),
        (np.array([2**63], np.uint64), 1, {}, "too large"),
        ([2**31 - 1] * 2, 1, {}, "adds up to 4294967294"),
        ([0] * 256, 1, {"expert_count": 8}, "256 entries .* 8 experts"),
        ([1], 1, {"expert_count": 2}, "1 entries .* 2 experts"),
        ([3, 8, 10], 1, {"axis_length": 10}, "adds up to 21.*type 0"),
        ([1.5], 1, {}, "float64"),
        ([], 1, {}, "0 entries"),
        ([0] * 1025, 1, {}, "1025 entries"),
        ([1], 3, {}, "type 3"),
        ([1, 2], 2, {}, r"needs \(entries, 2\)"),
        ([[1, 2]], 1, {}, r"needs \(entries,\)"),
        ([[1, 2], [3]], 2, {}, "is ragged"),
        ([[4, 2]], 2, {"expert_count": 4}, "names expert 4; give ids from 0 to 3"),
        ([[1, 2], [1, 3]], 2, {}, "expert 1 more than once"),
        ([[0, 0], [1, 3]], 2, {}, "non-empty entries first"),
    ],
)
def test_invalid_list_raises(values, list_type, limits, message):
    with pytest.raises(InputError, match=message):
        read_group_list(values, list_type, **limits)


@pytest.mark.parametrize("text", ["300,0,40", "300 0  40", "[300, 0, 40]", " 300,0,40, "])
def test_parser_accepts_commas_spaces_and_brackets(text):
    assert parse_group_list(text, 1).sizes.tolist() == [300, 0, 40]


@pytest.mark.parametrize(
    ("text", "list_type"),
    [("", 1), ("3,,4", 1), ("1.5", 1), ("1 024", 1), ("2:64", 1), ("64", 2), ("9" * 30, 1)],
)
def test_malformed_text_raises(text, list_type):
    with pytest.raises(InputError, match="group list entry"):
        parse_group_list(text, list_type)


def test_vendor_differs_only_if_nonempty_expert_0_is_not_first():
    assert "index 1" in describe_vendor_difference(parse_group_list("2:64,0:32,1:16", 2))
    assert describe_vendor_difference(parse_group_list("2:64,0:32", 2), "910b") is None
    assert describe_vendor_difference(parse_group_list("0:64,2:32,1:16", 2)) is None
    assert describe_vendor_difference(parse_group_list("2:64,0:0", 2)) is None
