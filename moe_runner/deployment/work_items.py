"""The work items that the driver passes to the executor."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import IntArray, Integers, ceil_div


def count_shared_rows(token_counts: Integers, device_ids: Any, device_count: int) -> Integers:
    """Counts do not identify the sender, so token t is taken to be on device t modulo `device_count`."""
    row_counts: Integers = ceil_div(token_counts - device_ids, device_count)
    return row_counts


@dataclass(frozen=True)
class WorkItems:
    """Steps and layers are identified by the trace's ids, not by indices."""

    step_ids: NDArray[np.integer]
    layer_ids: NDArray[np.integer]
    device_ids: NDArray[np.integer]
    slot_experts: NDArray[np.integer]
    """[items, slots]: the expert in each slot of the device."""
    group_sizes: NDArray[np.integer]
    """[items, slots]: the group list, as row counts."""
    expert_row_offsets: NDArray[np.integer]
    """[items, slots]: offset of the slot's rows among its expert's rows of that step and layer."""
    token_counts: NDArray[np.integer]
    """[items]: the step's tokens over all devices."""
    request_counts: NDArray[np.integer]
    """[items]: the step's requests over all devices."""
    device_count: int

    def __len__(self) -> int:
        return len(self.step_ids)

    @property
    def key_columns(self) -> dict[str, NDArray[np.integer]]:
        """The table columns that identify a work item."""
        return {"step": self.step_ids, "layer": self.layer_ids, "device": self.device_ids}

    @property
    def shared_row_counts(self) -> IntArray:
        """[items]: rows of the operators of `Scope.SHARED`."""
        return count_shared_rows(self.token_counts.astype(np.int64), self.device_ids, self.device_count)

    def select(self, indices: NDArray[np.integer]) -> Self:
        arrays = {name: value[indices] for name, value in vars(self).items() if name != "device_count"}
        return replace(self, **arrays)
