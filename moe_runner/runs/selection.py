"""Filters by step, layer, device and phase."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import BoolArray, IntArray
from moe_common.errors import InputError
from moe_common.formatting import format_ranges
from moe_workloads.traces.phases import match_phase
from moe_workloads.traces.trace import Trace

IdFilter = int | str | Iterable[int] | None
"""One id, several ids, or a string such as `0-3,7`. None selects all."""
PhaseFilter = str | Iterable[str] | None
"""One label or several. A string that is not itself a label of the run is split at commas."""

UNKNOWN_PHASE = "unknown"
"""The name that filters and summaries use for steps without a phase label."""

_MAX_LISTED_PHASES = 20
_RANGE_PATTERN = re.compile(r"\s*(?P<first>\d{1,18})\s*(?:[-\N{EN DASH}]\s*(?P<last>\d{1,18})\s*)?")


@dataclass(frozen=True)
class Selection:
    pairs: BoolArray
    """[steps, layers]: whether the (step, layer) pair is selected."""
    devices: IntArray
    filters: tuple[str, ...] = ()
    """A description of each applied filter, such as `layer 0-3`."""

    def apply_filters(
        self, trace: Trace, step: IdFilter, layer: IdFilter, device: IdFilter, phase: PhaseFilter
    ) -> "Selection":
        """The intersection of this selection with the filters."""
        descriptions = list(self.filters)

        def filter_axis(axis_name: str, ids: IntArray, id_filter: IdFilter) -> BoolArray:
            if id_filter is None:
                return np.ones(len(ids), bool)
            mask = _match_ids(axis_name, ids, id_filter)
            descriptions.append(f"{axis_name} {format_ranges(np.sort(ids[mask]))}")
            return mask

        step_mask = filter_axis("step", trace.step_ids, step)
        layer_mask = filter_axis("layer", trace.layer_ids, layer)
        device_mask = filter_axis("device", self.devices, device)
        if phase is not None:
            step_phases = np.where(trace.phases == "", UNKNOWN_PHASE, trace.phases)
            phase_mask = _match_phases(step_phases, phase)
            step_mask &= phase_mask
            descriptions.append(f"phase {', '.join(dict.fromkeys(step_phases[phase_mask]))}")
        pairs = self.pairs & step_mask[:, None] & layer_mask
        if not pairs.any() or not device_mask.any():
            raise InputError(f"no item of the run matches {' and '.join(descriptions)}; relax a filter")
        return Selection(pairs=pairs, devices=self.devices[device_mask], filters=tuple(descriptions))


def _match_ids(axis_name: str, ids: IntArray, id_filter: int | str | Iterable[int]) -> BoolArray:
    """Which of `ids` [n] the filter selects. Each of its terms must select at least one."""
    terms: Iterable[int | str]
    if isinstance(id_filter, str):
        terms = id_filter.split(",")
    elif isinstance(id_filter, Iterable):
        terms = id_filter
    else:
        terms = [id_filter]
    mask = np.zeros(len(ids), bool)
    for term in terms:
        match = _RANGE_PATTERN.fullmatch(str(term))
        if not match:
            raise InputError(
                f"--{axis_name} {term} cannot be parsed; give integers and ranges, such as 0-3,7"
            )
        is_in_range = (ids >= int(match["first"])) & (ids <= int(match["last"] or match["first"]))
        if not is_in_range.any():
            valid_ids = format_ranges(np.sort(ids))
            raise InputError(f"--{axis_name} {term} is not in the run, whose {axis_name}s are {valid_ids}")
        mask |= is_in_range
    return mask


def _match_phases(step_phases: NDArray[np.str_], phase_filter: str | Iterable[str]) -> BoolArray:
    """Which of `step_phases` [steps] the filter selects. Each of its labels must select at least one."""
    mask = np.zeros(len(step_phases), bool)
    for term in [phase_filter] if isinstance(phase_filter, str) else map(str, phase_filter):
        for label in [term] if match_phase(step_phases, term).any() else term.split(","):
            is_match = match_phase(step_phases, label)
            if not is_match.any():
                choices = ", ".join(np.unique(step_phases)[:_MAX_LISTED_PHASES])
                raise InputError(f"--phase {label.strip()} is not in the run; choose from {choices}")
            mask |= is_match
    return mask
