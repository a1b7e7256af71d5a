"""Numbers as they appear in messages."""

from collections.abc import Iterable
from itertools import groupby, islice
from typing import Any


def format_count(count: int, noun: str) -> str:
    """`1 step`, `1,024 steps`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_ranges(numbers: Iterable[Any], max_ranges: int | None = 8) -> str:
    """Ascending integers as `0-2, 5`. Ranges beyond `max_ranges` become `...`."""
    # Consecutive integers have the same difference from their index.
    groups = groupby(enumerate(map(int, numbers)), key=lambda pair: pair[1] - pair[0])
    ranges = []
    for _, group in islice(groups, max_ranges):
        values = [value for _, value in group]
        ranges.append(f"{values[0]}-{values[-1]}" if len(values) > 1 else str(values[0]))
    if next(groups, None):
        ranges.append("...")
    return ", ".join(ranges)
