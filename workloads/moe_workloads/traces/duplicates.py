"""Counts that several ranks recorded for the same tokens, as tensor-parallel ranks do.

Probabilities assume that every distribution of a layer's assignments over its experts is equally likely.
That allows for skewed routing, and is valid for any batch size.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import lgamma, log
from typing import NamedTuple

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.traces.trace import Trace

DUPLICATE_RANKS_HINT = "pass --duplicate-ranks {} to divide the counts, or --duplicate-ranks 1 to keep them"
_MAX_LOG_PROBABILITY = log(1e-4)
_MAX_SAMPLE_ROWS = 1024


class IdenticalCounts(NamedTuple):
    names: list[str]  # of files or ranks
    may_be_chance: bool


def find_common_factor(counts: SignedIntArray) -> int:
    """The greatest common divisor of `counts` [steps, layers, experts], or 1 if chance can explain it."""
    # The first step usually rules out a common factor, which avoids a pass over all counts.
    if np.gcd.reduce(counts[:1], axis=None) == 1:
        return 1
    factor = int(np.gcd.reduce(counts, axis=None))
    if factor <= 1:
        return 1
    expert_count = counts.shape[-1]
    log_probability = sum(
        _compute_log_outcome_count(total // factor, expert_count)
        - _compute_log_outcome_count(total, expert_count)
        for total in sample_distinct_rows(counts).sum(axis=1).tolist()
    )
    return factor if log_probability < _MAX_LOG_PROBABILITY else 1


def find_identical_counts(names: Sequence[str], counts: Sequence[SignedIntArray]) -> list[IdenticalCounts]:
    """The groups of `names` whose `counts` [steps, layers, experts] are identical and not all zero."""
    if len(names) < 2:
        return []
    indices_by_digest = defaultdict(list)
    for index, values in enumerate(counts):
        if values.any():
            indices_by_digest[hashlib.sha256(values.tobytes()).digest()].append(index)
    return [
        IdenticalCounts([names[index] for index in indices], _can_repeat_by_chance(counts[indices[0]]))
        for indices in indices_by_digest.values()
        if len(indices) > 1
    ]


def describe_identical_counts(group: IdenticalCounts) -> str:
    names = ", ".join(group.names)
    return f"Warning: {names} have identical counts, so the same tokens may be counted repeatedly."


def _can_repeat_by_chance(counts: SignedIntArray) -> bool:
    """Whether a rank with other tokens could have the same `counts` [steps, layers, experts]."""
    rows = sample_distinct_rows(counts)
    totals = rows[np.ptp(rows, axis=1) > 1].sum(axis=1)  # forced load balancing makes uniform rows
    log_probability = -sum(_compute_log_outcome_count(total, rows.shape[1]) for total in totals.tolist())
    return log_probability >= _MAX_LOG_PROBABILITY


def sample_distinct_rows(counts: SignedIntArray) -> SignedIntArray:
    """The distinct rows [rows, experts] among the first that have tokens. A repetition is no new evidence."""
    rows = counts.reshape(-1, counts.shape[-1])
    return np.unique(rows[np.flatnonzero(rows.any(axis=1))[:_MAX_SAMPLE_ROWS]], axis=0)


def _compute_log_outcome_count(assignment_count: int, expert_count: int) -> float:
    """The logarithm of the number of distributions of `assignment_count` over `expert_count` experts."""
    return lgamma(assignment_count + expert_count) - lgamma(assignment_count + 1) - lgamma(expert_count)


def divide_counts(trace: Trace, rank_count: int) -> Trace:
    """Apply `--duplicate-ranks rank_count`."""
    if rank_count == 1:
        return trace
    if trace.routes is not None:
        raise InputError(
            f"--duplicate-ranks {rank_count} divides counts, but this is a stream of expert ids; "
            "omit the option, and pass the file of one rank"
        )
    factor = int(np.gcd.reduce(trace.counts, axis=None))
    if factor % rank_count:
        raise InputError(
            f"--duplicate-ranks {rank_count} does not divide every count; "
            f"their greatest common divisor is {factor}"
        )
    trace = replace(trace, counts=trace.counts // rank_count, dummy_tokens=trace.dummy_tokens // rank_count)
    return trace.add_notes(f"Divided the counts by {rank_count}: that many ranks counted the same tokens.")
