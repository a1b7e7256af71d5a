"""Group lists: which rows (split-M) or which part of K (split-K) belong to which expert."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from moe_common.arrays import IntArray, compute_offsets
from moe_common.errors import InputError

CUMULATIVE_LIST, SIZES_LIST, SPARSE_LIST = 0, 1, 2
MAX_GROUP_ENTRIES = 1024
MAX_GROUP_TOTAL = 2**31 - 1  # the vendor's kernels narrow list values to int32


@dataclass(frozen=True)
class Groups:
    """A validated list. Rows of x and y follow the entries' order; weights follow their expert ids."""

    expert_ids: IntArray
    """[entries]: the expert of each entry."""
    sizes: IntArray
    """[entries]: rows (split-M) or elements of K (split-K)."""

    @classmethod
    def from_sizes(cls, sizes: ArrayLike) -> Self:
        """Entry i is expert i. Does not validate; use `read_group_list` for user input."""
        sizes = np.array(sizes, np.int64)
        return cls(np.arange(len(sizes), dtype=np.int64), sizes)

    @property
    def offsets(self) -> IntArray:
        """[entries]: the start of each entry along the split axis."""
        return compute_offsets(self.sizes)

    @property
    def total_size(self) -> int:
        return int(self.sizes.sum())


def read_group_list(
    values: ArrayLike, list_type: int, *, expert_count: int | None = None, axis_length: int | None = None
) -> Groups:
    """Validate a list of cumulative sizes (type 0), sizes (1) or [expert id, size] pairs (2).

    The keywords are limits: the number of weight matrices, and the length of the split axis.
    """
    array = _read_array(values, list_type)
    if expert_count is not None and (
        len(array) > expert_count or (len(array) < expert_count and list_type != SPARSE_LIST)
    ):
        raise InputError(
            f"group_list has {len(array)} entries but the weight has {expert_count} experts; "
            "give one entry for each expert on this device"
        )
    if list_type == SPARSE_LIST:
        groups = _read_pairs(array, expert_count)
    elif list_type == CUMULATIVE_LIST:
        groups = Groups.from_sizes(_compute_group_sizes(array))
    else:
        groups = Groups.from_sizes(array)
    limit = MAX_GROUP_TOTAL if axis_length is None else min(axis_length, MAX_GROUP_TOTAL)
    if groups.total_size > limit:
        may_be_cumulative = list_type == SIZES_LIST and (np.diff(array) >= 0).all() and array[-1] <= limit
        fix = (
            "if the values are cumulative, use group list type 0" if may_be_cumulative else "reduce the sizes"
        )
        raise InputError(f"group_list adds up to {groups.total_size}, more than the {limit} available; {fix}")
    return groups


def parse_group_list(text: str, list_type: int) -> Groups:
    """Parse and validate `300,0,40` or `300 0 40`, and `2:64,0:32` for type 2."""
    body = text.strip().strip("[]").strip().removesuffix(",")
    # An empty field yields an empty token, which is rejected.
    tokens = [token for field in body.split(",") for token in field.split() or [""]]
    is_sparse = list_type == SPARSE_LIST
    entries = [_parse_entry(token, is_sparse, is_first=index == 0) for index, token in enumerate(tokens)]
    return read_group_list(entries if is_sparse else np.ravel(entries), list_type)


def describe_vendor_difference(groups: Groups, arch: str = "950") -> str | None:
    """A warning if the vendor's kernel would compute an incorrect result for this list, otherwise None."""
    affected_entries = 1 + np.flatnonzero((groups.expert_ids[1:] == 0) & (groups.sizes[1:] > 0))
    if arch != "950" or not len(affected_entries):
        return None
    return (
        f"this sparse group list has expert 0 at index {affected_entries[0]}, where the vendor's "
        "Ascend 950 kernels do not advance their offsets and read the previous entry's weights and rows. "
        "The emulated result is correct, so a device would differ; list the ids in ascending order"
    )


def _parse_entry(token: str, is_sparse: bool, is_first: bool) -> list[int]:
    """[size], or [expert id, size] if `is_sparse`."""
    numbers = token.split(":")
    expected_count = 2 if is_sparse else 1
    if len(numbers) != expected_count or not all(number.removeprefix("-").isdecimal() for number in numbers):
        syntax = "expert:size pairs such as 2:64,0:32" if is_sparse else "integers such as 300,0,40"
        if not is_sparse and len(numbers) > 1:
            syntax += ", or use group list type 2 for pairs"
        raise InputError(f"group list entry {token[:40]!r} cannot be read; write {syntax}")
    if not is_sparse and not is_first and len(token) == 3 and token.startswith("0"):
        raise InputError(f"group list entry {token!r} looks like the end of 1,024; omit thousands separators")
    if max(map(len, numbers)) > 18:  # could overflow int64
        raise InputError(f"group list entry {token[:40]} is too large; the limit is {MAX_GROUP_TOTAL}")
    return [int(number) for number in numbers]


def _read_array(values: ArrayLike, list_type: int) -> IntArray:
    """Validate the shape, dtype and range of `values`."""
    if list_type not in (CUMULATIVE_LIST, SIZES_LIST, SPARSE_LIST):
        raise InputError(
            f"group list type {list_type} is unknown; use 0 (cumulative), 1 (sizes) or 2 (id, size pairs)"
        )
    entry_shape = (2,) if list_type == SPARSE_LIST else ()
    expected_shape = "(entries, 2)" if list_type == SPARSE_LIST else "(entries,)"
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"group_list is ragged; a type {list_type} list needs {expected_shape}") from None
    if array.ndim == 0 or array.shape[1:] != entry_shape:
        raise InputError(
            f"group_list has shape {array.shape}; a type {list_type} list needs {expected_shape}"
        )
    if not 1 <= len(array) <= MAX_GROUP_ENTRIES:
        raise InputError(f"group_list has {len(array)} entries; give 1 to {MAX_GROUP_ENTRIES}")
    if array.dtype.kind not in "iu":
        raise InputError(f"group_list has dtype {array.dtype}; give int64")
    invalid_indices = np.argwhere((array < 0) | (array > MAX_GROUP_TOTAL))
    if len(invalid_indices):
        index = tuple(invalid_indices[0])
        problem = "negative" if array[index] < 0 else "too large"
        raise InputError(
            f"group_list[{index[0]}]={array[index]} is {problem}; give values from 0 to {MAX_GROUP_TOTAL}"
        )
    return array.astype(np.int64)


def _compute_group_sizes(cumulative_sizes: IntArray) -> IntArray:
    sizes = np.diff(cumulative_sizes, prepend=0)
    if (sizes < 0).any():
        entry = int(np.argmax(sizes < 0))
        raise InputError(
            f"group_list[{entry}]={cumulative_sizes[entry]} is less than the cumulative size "
            f"{cumulative_sizes[entry - 1]} before it; if the values are sizes, use group list type 1"
        )
    return sizes


def _read_pairs(pairs: IntArray, expert_count: int | None) -> Groups:
    expert_ids, sizes = pairs.T.copy()
    unreachable_entries = 1 + np.flatnonzero((sizes[:-1] == 0) & (sizes[1:] > 0))
    if len(unreachable_entries):
        entry = unreachable_entries[0]
        raise InputError(
            f"group_list[{entry}] has {sizes[entry]} rows but follows an empty entry, where a device stops "
            "reading a type 2 list; put the non-empty entries first"
        )
    if expert_count is not None and (expert_ids >= expert_count).any():
        entry = np.argmax(expert_ids >= expert_count)
        raise InputError(
            f"group_list[{entry}] names expert {expert_ids[entry]}; give ids from 0 to {expert_count - 1}"
        )
    active_ids, entry_counts = np.unique(expert_ids[sizes > 0], return_counts=True)
    if (entry_counts > 1).any():
        repeated_id = active_ids[entry_counts.argmax()]
        raise InputError(f"group_list has expert {repeated_id} more than once; merge its entries")
    return Groups(expert_ids, sizes)
