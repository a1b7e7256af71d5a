"""Assembles a trace from the counts that each expert-parallel rank logged for its local experts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError, prefix_errors
from moe_common.formatting import format_ranges
from moe_workloads.limits import check_trace_size
from moe_workloads.readers.slots import has_shared_slots
from moe_workloads.readers.source import ReaderOptions
from moe_workloads.traces.duplicates import describe_identical_counts, find_identical_counts
from moe_workloads.traces.shared_experts import SHARED_EXPERT_NOTE
from moe_workloads.traces.trace import Trace


class RankCounts(NamedTuple):
    """The counts of one rank in one step and layer."""

    location: str
    step: int
    layer: int
    rank: int
    counts: SignedIntArray  # [local experts]


def check_ranks(ranks: Sequence[int], local_expert_count: int, options: ReaderOptions) -> None:
    """Raise unless the ascending `ranks` form one expert-parallel group."""
    check_rank_spacing(ranks)
    _check_expert_count(len(ranks), local_expert_count, options)


def _check_expert_count(rank_count: int, local_expert_count: int, options: ReaderOptions) -> None:
    model = options.model
    if model and local_expert_count * rank_count != model.experts:
        raise InputError(
            f"{local_expert_count} entries for a rank that has {model.experts / rank_count:g} experts "
            f"({model.experts} of {model.name} over {rank_count} ranks); pass every rank of one "
            "expert-parallel group, each listing only its local experts"
        )


def check_rank_spacing(ranks: Sequence[int]) -> None:
    """Raise unless the ascending `ranks` are distinct and equally spaced, as those of one group are."""
    differences = set(np.diff(ranks))
    if 0 in differences:
        raise InputError("a rank has several files; pass those of one recording")
    if len(differences) > 1:
        raise InputError(
            f"ranks {format_ranges(ranks)} have a gap; pass every rank of one expert-parallel group"
        )


def concatenate_local_experts(
    counts: SignedIntArray, options: ReaderOptions
) -> tuple[SignedIntArray, list[str]]:
    """Counts [steps, layers, experts] and notes from `counts` [steps, layers, ranks, local experts]."""
    model = options.model
    notes = []
    if model and model.shared_width and has_shared_slots(counts, model.experts, model.top_k):
        counts = counts[..., :-1]
        notes.append(SHARED_EXPERT_NOTE)
    _check_expert_count(counts.shape[2], counts.shape[3], options)
    return counts.reshape(*counts.shape[:2], -1), notes


def check_distinct_ranks(names: Sequence[str], counts: SignedIntArray, options: ReaderOptions) -> list[str]:
    """Raise if ranks in `counts` [steps, layers, ranks, local experts] are copies. Returns warnings."""
    if options.duplicate_ranks == 1:
        return []
    groups = find_identical_counts(names, [counts[:, :, index] for index in range(len(names))])
    for group in groups:
        if not group.may_be_chance:
            raise InputError(
                f"{', '.join(group.names)} have identical counts, like replicas of the same experts; "
                "pass the ranks of one expert-parallel group, or --duplicate-ranks 1 to keep them all"
            )
    return list(map(describe_identical_counts, groups))


def concatenate_ranks(entries: Sequence[RankCounts], options: ReaderOptions) -> Trace:
    """Concatenate the ranks' experts in rank order. Each pipeline stage may have different ranks."""
    ranks_by_layer: dict[int, set[int]] = defaultdict(set)
    for entry in entries:
        ranks_by_layer[entry.layer].add(entry.rank)
    local_expert_count = len(entries[0].counts)
    rank_count = max(map(len, ranks_by_layer.values()))
    rank_indices = {}
    for layer, ranks in ranks_by_layer.items():
        with prefix_errors(entries[0].location):
            check_rank_spacing(sorted(ranks))
        rank_indices[layer] = {rank: index for index, rank in enumerate(sorted(ranks))}
    step_ids, step_indices = np.unique([entry.step for entry in entries], return_inverse=True)
    layer_ids, layer_indices = np.unique([entry.layer for entry in entries], return_inverse=True)
    expert_count = rank_count * local_expert_count
    check_trace_size(len(step_ids), len(layer_ids), expert_count, len(entries) * local_expert_count)

    counts = np.zeros((len(step_ids), len(layer_ids), rank_count, local_expert_count), np.int64)
    is_logged = np.zeros(counts.shape[:3], bool)
    for entry, step_index, layer_index in zip(entries, step_indices, layer_indices, strict=True):
        index = (step_index, layer_index, rank_indices[entry.layer][entry.rank])
        if len(entry.counts) != local_expert_count:
            raise InputError(
                f"{entry.location}: {len(entry.counts)} entries for a rank that has "
                f"{local_expert_count} experts"
            )
        if is_logged[index]:
            raise InputError(f"{entry.location}: duplicate step, layer and rank; log each once")
        counts[index] = entry.counts
        is_logged[index] = True
    recorded = is_logged.all(axis=2)
    is_incomplete = is_logged.any(axis=2) & ~recorded
    if is_incomplete.any():
        step_index, layer_index = np.argwhere(is_incomplete)[0]
        raise InputError(
            f"step {step_ids[step_index]}, layer {layer_ids[layer_index]} has only "
            f"{is_logged[step_index, layer_index].sum()} of {rank_count} ranks; "
            "a file is missing or truncated"
        )
    with prefix_errors(entries[0].location):
        expert_counts, notes = concatenate_local_experts(counts, options)
        if rank_count > 1:
            notes.append(f"Concatenated {rank_count} ranks of {local_expert_count} consecutive experts each.")
            notes += check_distinct_ranks([f"rank {index}" for index in range(rank_count)], counts, options)
    return Trace.from_counts(
        expert_counts, step_ids=step_ids, layer_ids=layer_ids, recorded=recorded, notes=notes
    )
