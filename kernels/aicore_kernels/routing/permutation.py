"""The stable sort of slots by expert."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class SlotOrder(NamedTuple):
    row_slots: NDArray[np.intp]
    """[V]: the slot of each sorted row. V slots have an expert in the range."""
    slot_rows: NDArray[np.int32]
    """[T * k]: the sorted row of each slot; -1 if its expert is outside the range."""


def sort_slots(expert_ids: NDArray[np.integer], expert_range: tuple[int, int] | None = None) -> SlotOrder:
    """Stably sort the slots of `expert_ids` [T * k] whose id is in [first, end); by default, all of them."""
    row_slots = expert_ids.argsort(kind="stable")
    if expert_range is not None:
        first_row, end_row = expert_ids[row_slots].searchsorted(expert_range)
        row_slots = row_slots[first_row:end_row]
    slot_rows = np.full(len(expert_ids), -1, np.int32)
    slot_rows[row_slots] = np.arange(len(row_slots))
    return SlotOrder(row_slots, slot_rows)


def list_all_row_slots(
    expert_ids: NDArray[np.integer], expert_range: tuple[int, int] | None
) -> NDArray[np.int32]:
    """[T * k]: `row_slots`, then the slots above the range, sorted by id, and last those below it."""
    if expert_range is not None:
        expert_ids = np.where(expert_ids < expert_range[0], np.iinfo(expert_ids.dtype).max, expert_ids)
    return expert_ids.argsort(kind="stable").astype(np.int32)
