"""Shared experts that a server fuses into the routed ones, as extra ids after the last routed expert.

Every token has one extra id for each shared expert. A shared expert with replicas has several ids.
"""

from dataclasses import replace
from math import lgamma, log

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_common.formatting import format_ranges
from moe_workloads.models import Model
from moe_workloads.traces.duplicates import sample_distinct_rows
from moe_workloads.traces.trace import Trace

SHARED_EXPERT_NOTE = "Dropped the fused shared expert: it is not a routed expert."
_EXPERT_COUNT_MULTIPLE = 4  # divides the routed expert count of published models


def list_shared_id_counts(model: Model) -> list[int]:
    """How many extra ids a token can have: one in all, or one for each shared expert of a routed width."""
    if not model.shared_width:
        return []
    return sorted({1, max(1, model.shared_width // model.expert_width)})


def has_shared_load(routed: SignedIntArray, extra: SignedIntArray, top_k: int, ids_per_token: int) -> bool:
    """Whether every token has `ids_per_token` extra ids, given both kinds of assignments [steps, layers]."""
    return bool(extra.any()) and np.array_equal(extra * top_k, routed * ids_per_token)


def remove_shared_experts(trace: Trace, model: Model) -> Trace | None:
    """`trace` without its ids from `model.experts`, or None if those are not the model's shared experts."""
    if trace.experts <= model.experts:
        return None
    counts = trace.counts[..., : model.experts]
    routed = counts.sum(axis=2)
    extra = trace.counts[..., model.experts :].sum(axis=2)
    if not any(
        trace.top_k in (None, model.top_k + id_count)
        and has_shared_load(routed, extra, model.top_k, id_count)
        for id_count in list_shared_id_counts(model)
    ):
        return None
    routes = trace.routes
    if routes is not None:
        routes = np.sort(np.where(routes < model.experts, routes, -1))[..., -model.top_k :]
    trace = replace(
        trace, counts=np.ascontiguousarray(counts), routes=routes, top_k=model.top_k, experts_known=True
    )
    return trace.add_notes(SHARED_EXPERT_NOTE)


def check_no_shared_experts(trace: Trace) -> None:
    """For a trace without a model: raise if its last ids have the load of a fused shared expert."""
    rows = sample_distinct_rows(trace.counts)
    if len(rows) < (1 if trace.top_k else 2):  # without top-k, only a constant ratio is evidence
        return
    for extra_count in range(1, trace.experts // 5 + 1):
        routed_count = trace.experts - extra_count
        if routed_count % _EXPERT_COUNT_MULTIPLE == 0 and _are_shared_ids(rows, extra_count, trace.top_k):
            raise InputError(
                f"every token is routed to expert {format_ranges(range(routed_count, trace.experts))}, like "
                f"a shared expert that is fused in after {routed_count} routed experts; pass --model, "
                "which tells them apart"
            )


def _are_shared_ids(rows: SignedIntArray, extra_count: int, top_k: int | None) -> bool:
    """Whether the last ids of `rows` [rows, experts] have a constant load fraction, and not by chance."""
    expert_count = rows.shape[1]
    totals = rows.sum(axis=1)
    extra = rows[:, -extra_count:].sum(axis=1)
    ratio = int(totals[0] // max(extra[0], 1))
    if ratio < 2 or (top_k or ratio) % ratio or not np.array_equal(extra * ratio, totals):
        return False
    is_balanced = ratio * extra_count == expert_count
    has_one_route = ((rows == 0) | (rows == rows.max(axis=1, keepdims=True))).all()
    if is_balanced or (has_one_route and extra.max() > 1):
        return False
    fraction = extra_count / expert_count
    log_probability = sum(  # binomial
        lgamma(total + 1)
        - lgamma(count + 1)
        - lgamma(total - count + 1)
        + count * log(fraction)
        + (total - count) * log(1 - fraction)
        for total, count in zip(totals.tolist(), extra.tolist(), strict=True)
    )
    # One extra id makes the expert count odd, which is evidence in itself.
    return bool(log_probability < log(0.02 if extra_count == 1 else 1e-6))
