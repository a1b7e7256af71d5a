"""Filtering and counting of routes. A *route* is the top-k expert ids of one token."""

from dataclasses import dataclass

import numpy as np

from moe_common.arrays import BoolArray, SignedIntArray
from moe_common.errors import InputError
from moe_workloads.limits import MAX_TOP_K, check_trace_size

# Public traces of real text repeat a route at most 8 consecutive times, even within a single layer.
MIN_DUMMY_TOKENS = 64


@dataclass(frozen=True)
class Routes:
    expert_ids: SignedIntArray  # int16 [tokens, layers, width], ascending within a route; -1 where unused
    is_kept: BoolArray  # [tokens]; False for padding and for dropped dummy tokens
    top_k: int
    dummy_token_count: int
    notes: tuple[str, ...]


def clean_routes(topk_ids: SignedIntArray, keep_dummy: bool) -> Routes:
    """Sort range-checked ids [tokens, layers, width], and detect padding and start-up dummy batches."""
    token_count, layer_count, width = topk_ids.shape
    if width > MAX_TOP_K:
        raise InputError(
            f"{width} ids per token exceed the limit of {MAX_TOP_K}; if these are counts, pass --kind counts"
        )
    check_trace_size(step_count=1, layer_count=layer_count, expert_count=1)
    expert_ids = topk_ids.astype(np.int16, order="C")
    expert_ids.sort(axis=2)
    notes = []

    is_unwritten = _find_unwritten_routes(expert_ids)
    expert_ids[is_unwritten] = -1
    # Layers that are entirely unwritten are reported when the empty layers are dropped.
    if unwritten_count := int(is_unwritten[:, ~is_unwritten.all(axis=0)].sum()):
        notes.append(f"Dropped {unwritten_count:,} unwritten routes, which list expert 0 {width} times.")

    is_duplicate = (expert_ids[..., 1:] == expert_ids[..., :-1]) & (expert_ids[..., 1:] >= 0)
    if is_duplicate.any():
        token, layer, _ = np.unravel_index(is_duplicate.argmax(), is_duplicate.shape)
        raise InputError(
            f"token {token} lists one expert twice in layer {layer}: {topk_ids[token, layer].tolist()}; "
            "if these are counts, pass --kind counts"
        )

    is_kept = np.asarray((expert_ids[..., -1] >= 0).any(axis=1))
    if not is_kept.any():
        raise InputError("no token is routed to any expert; the ids are all padding")
    if not is_kept.all():
        notes.append(f"Dropped {token_count - is_kept.sum():,} padding tokens, which have no expert.")

    is_dummy = is_kept & _find_repeated_routes(expert_ids)
    dummy_token_count = int(is_dummy.sum())
    if dummy_token_count:
        summary = f"{dummy_token_count:,} tokens in runs of {MIN_DUMMY_TOKENS} or more identical routes"
        if keep_dummy:
            notes.append(f"Kept {summary}, which look like start-up dummy batches.")
        else:
            notes.append(f"Dropped {summary} (start-up dummy batches); --keep-dummy keeps them.")
            is_kept &= ~is_dummy
        if not is_kept.any():
            raise InputError(f"all {summary} look like start-up dummy batches; pass --keep-dummy to use them")

    # The -1s sort first, so the leading columns may be unused.
    first_used_column = next(column for column in range(width) if expert_ids[..., column].max() >= 0)
    return Routes(
        expert_ids=expert_ids,
        is_kept=is_kept,
        top_k=width - first_used_column,
        dummy_token_count=dummy_token_count,
        notes=tuple(notes),
    )


def _find_unwritten_routes(sorted_ids: SignedIntArray) -> BoolArray:
    """Mask [tokens, layers] of all-zero routes: vLLM's buffer is zero-initialized."""
    token_count, _, width = sorted_ids.shape
    is_zero: BoolArray = (sorted_ids[..., 0] == 0) & (sorted_ids[..., -1] == 0)
    if width == 1:  # a top-1 route can be expert 0, but not for every token of a layer
        is_zero &= is_zero.all(axis=0) & (token_count >= MIN_DUMMY_TOKENS and not is_zero.all())
    return is_zero


def _find_repeated_routes(sorted_ids: SignedIntArray) -> BoolArray:
    """Mask [tokens] of runs of at least `MIN_DUMMY_TOKENS` tokens with identical routes in all layers."""
    differs_from_previous = (sorted_ids[1:] != sorted_ids[:-1]).any(axis=(1, 2))
    run_starts = np.flatnonzero(np.r_[True, differs_from_previous])
    run_lengths = np.diff(run_starts, append=len(sorted_ids))
    return np.repeat(run_lengths >= MIN_DUMMY_TOKENS, run_lengths)


def count_routes(
    expert_ids: SignedIntArray, step_indices: SignedIntArray, step_count: int, expert_count: int
) -> SignedIntArray:
    """Counts [steps, layers, experts] of `expert_ids` [tokens, layers, width] by `step_indices` [tokens]."""
    layer_count = expert_ids.shape[1]
    check_trace_size(step_count, layer_count, expert_count, entry_count=expert_ids.size)
    counts = np.empty((step_count, layer_count, expert_count), np.int32)
    bins_per_step = expert_count + 1  # the first bin collects the -1s
    offsets = step_indices.astype(np.int64)[:, None] * bins_per_step + 1
    for layer in range(layer_count):
        bin_indices = offsets + expert_ids[:, layer]
        histogram = np.bincount(bin_indices.ravel(), minlength=step_count * bins_per_step)
        counts[:, layer] = histogram.reshape(step_count, bins_per_step)[:, 1:]
    return counts
