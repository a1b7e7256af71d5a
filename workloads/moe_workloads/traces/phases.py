"""Phase labels. They keep their spelling, and compare equal under case and Unicode normalization."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import BoolArray
from moe_common.errors import InputError

MAX_PHASE_LENGTH = 1_024
"""In characters. A NumPy string array stores every step's label at the length of the longest."""

_STANDARD_PHASES = ("prefill", "decode", "mixed")
_FORMULA_START = re.compile(r"'*[=+\-@]")


def compute_phase_key(label: str) -> str:
    """The string by which labels are compared: `Decode` and `DECODE` have the key `decode`."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", label).casefold()).strip()


def match_phase(phases: NDArray[np.str_], label: str) -> BoolArray:
    """Mask [steps] of the `phases` [steps] that equal `label` in any spelling."""
    key = compute_phase_key(label)
    return np.isin(phases, [phase for phase in set(phases.tolist()) if compute_phase_key(phase) == key])


def unify_phases(values: Iterable[object]) -> list[str]:
    """`values` as labels with one spelling per key: a standard phase's if it occurs, else the first."""
    labels = [_parse_label(value) for value in values]
    keys = {label: compute_phase_key(label) for label in dict.fromkeys(labels)}
    spellings = {phase: phase for phase in _STANDARD_PHASES if phase in keys}
    for label, key in keys.items():
        spellings.setdefault(key, label)
    return [spellings[keys[label]] for label in labels]


def escape_formula(label: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `label`, or `unescape_formula` would change it."""
    return f"'{label}" if _FORMULA_START.match(label) else label


def unescape_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA_START.match(cell) else cell


def _parse_label(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list | tuple | dict | np.ndarray):
        raise InputError("a phase is a list; pass one label per step")
    label = (value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)).strip()
    if len(label) > MAX_PHASE_LENGTH:
        raise InputError(
            f"the phase {label[:40]!r}... has {len(label):,} characters; the limit is {MAX_PHASE_LENGTH:,}"
        )
    # No UTF-8 table can store a lone surrogate, and NumPy drops a trailing NUL.
    return label.encode(errors="backslashreplace").decode().replace("\0", r"\x00")
