"""Builds a trace from parts whose kind and axis order are known."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError, prefix_errors
from moe_workloads.integers import parse_integers
from moe_workloads.limits import MAX_LAYERS, MAX_STEP_ID
from moe_workloads.readers.axis_evidence import count_equal_totals
from moe_workloads.readers.layer_rows import build_trace_from_layer_rows
from moe_workloads.readers.merging import add_traces, concatenate_traces, join_traces
from moe_workloads.readers.parts import AXES_BY_KIND, Axes, Labels, Part, group_parts, has_layer_per_row
from moe_workloads.readers.ranks import check_distinct_ranks, check_ranks
from moe_workloads.readers.source import ReaderOptions, sum_ranks
from moe_workloads.traces.anomalies import mark_oversized_step_as_summed
from moe_workloads.traces.duplicates import describe_identical_counts, find_identical_counts
from moe_workloads.traces.trace import Trace


def assemble_trace(parts: Sequence[Part], kind: str, axes: Axes, options: ReaderOptions) -> Trace:
    groups = group_parts(parts)
    traces = []
    traces_by_rank = defaultdict(list)
    for group in groups:
        with prefix_errors(group[0].location):
            traces.append(
                _convert_ids(group, axes, options) if kind == "ids" else _convert_counts(group, axes)
            )
        traces_by_rank[group[0].indices.get("ranks", 0)].append(traces[-1])

    if "steps" not in parts[0].indices:
        merge_traces = join_traces
    else:  # an array of several steps is a chunk of the run
        merge_traces = add_traces if all(trace.steps == 1 for trace in traces) else _join_chunks
    ranks = sorted(traces_by_rank)
    rank_traces = [merge_traces(traces_by_rank[rank]) for rank in ranks]
    rank_names = [f"rank {rank}" for rank in ranks]
    if kind == "counts" and _has_local_experts(rank_traces, parts[0].is_group_list, options):
        with prefix_errors(parts[0].location):
            check_ranks(ranks, rank_traces[0].experts, options)
            trace = _concatenate_experts(rank_names, rank_traces, options)
    elif rank_traces[0].routes is None:
        trace = sum_ranks(rank_names, rank_traces, options)
    else:
        trace = join_traces(rank_traces)
    if kind == "counts":
        trace = trace.drop_empty_layers().drop_empty_steps("no tokens (an unused buffer)")

    named_axes = ", ".join(parts[0].indices)
    subject = (
        "an array" if len(parts) == 1 else f"{len(parts):,} arrays{named_axes and f' (by {named_axes})'}"
    )
    note = f"Read {subject} of {list(parts[0].array.shape)} as {kind}: [{', '.join(axes)}]."
    identical_groups = []
    if "steps" not in parts[0].indices and (len(ranks) == 1 or trace.routes is not None):
        locations = [group[0].location.rpartition("/")[2] for group in groups]
        identical_groups = find_identical_counts(locations, [trace.counts for trace in traces])
    source = "group lists" if parts[0].is_group_list else traces[0].source
    return replace(trace, source=source).add_notes(note, *map(describe_identical_counts, identical_groups))


def _join_chunks(traces: Sequence[Trace]) -> Trace:
    return (
        join_traces(traces)
        if len({trace.step_ids[0] for trace in traces}) > 1
        else concatenate_traces(traces)
    )


def _collect_labels(group: Sequence[Part], views: Sequence[SignedIntArray]) -> Labels:
    """The labels of the first part, with the layer ids in the names of all."""
    if "layers" not in group[0].indices or (len(group) == 1 and "layer_ids" in group[0].labels):
        return group[0].labels
    layer_ids = [
        parse_integers(part.labels["layer_ids"], "layer", 0, MAX_LAYERS - 1).ravel()
        if "layer_ids" in part.labels
        else part.indices["layers"] + np.arange(view.shape[1])
        for part, view in zip(group, views, strict=True)
    ]
    for part in group[1:]:
        if not np.array_equal(part.labels.get("step", []), group[0].labels.get("step", [])):
            raise InputError(
                f"its steps differ from those of {part.location}; give all layers the same steps"
            )
    return group[0].labels | {"layer_ids": np.concatenate(layer_ids)}


def _convert_counts(group: Sequence[Part], axes: Axes) -> Trace:
    views = [part.transpose(axes, "counts") for part in group]
    for part, view in zip(group, views, strict=True):
        if view.shape[::2] != views[0].shape[::2]:
            raise InputError(
                f"the layers' counts differ in length: {list(group[0].array.shape)} here, and "
                f"{list(part.array.shape)} in {part.location}; one may be truncated"
            )
    counts = np.concatenate(views, axis=1) if len(views) > 1 else views[0]
    labels = _collect_labels(group, views)
    step_ids = labels.get("step")
    if step_ids is None and "steps" in group[0].indices and len(counts) == 1:
        step_ids = [group[0].indices["steps"]]
    trace = Trace.from_counts(
        counts if "steps" in axes or step_ids is not None else counts[0],
        step_ids=step_ids,
        layer_ids=labels.get("layer_ids"),
        phases=labels.get("phases"),
        requests=labels.get("requests"),
    )
    return trace if "step" in labels else mark_oversized_step_as_summed(trace)


def _convert_ids(group: Sequence[Part], axes: Axes, options: ReaderOptions) -> Trace:
    views = [part.transpose(axes, "ids") for part in group]
    if len({view.shape[2] for view in views}) > 1:
        raise InputError(
            f"the layers differ in top-k; each needs ids [{', '.join(AXES_BY_KIND['ids'][::2])}]"
        )
    labels = _collect_labels(group, views)
    step_index = group[0].indices.get("steps")
    if len(group) == 1 and has_layer_per_row(group[0], "ids"):
        ids = group[0].array
        row_layers = parse_integers(labels["layer_ids"], "layer", 0, MAX_LAYERS - 1)
    elif len(set(map(len, views))) > 1:
        layers = [view[:, index] for view in views for index in range(view.shape[1])]
        ids = np.concatenate(layers)
        row_layers = np.repeat(labels["layer_ids"], list(map(len, layers)))
    else:
        ids = np.concatenate(views, axis=1) if len(views) > 1 else views[0]
        if step_index is not None:
            labels = {"step": np.full(len(ids), step_index)} | labels
        return Trace.from_topk(ids, experts=options.expert_count, keep_dummy=options.keep_dummy, **labels)
    row_steps = None if step_index is None else np.full(len(ids), step_index)
    if "step" in labels:
        row_steps = parse_integers(labels["step"], "step", 0, MAX_STEP_ID)
    return build_trace_from_layer_rows(ids, row_layers=row_layers, row_steps=row_steps, options=options)


def _has_local_experts(rank_traces: Sequence[Trace], is_group_list: bool, options: ReaderOptions) -> bool:
    """Whether each rank counted all tokens for its own experts, and not its own tokens for all experts."""
    if len(rank_traces) == 1 or len({trace.counts.shape for trace in rank_traces}) > 1:
        return False
    if options.expert_count:
        return rank_traces[0].experts * len(rank_traces) == options.expert_count
    if is_group_list:
        return True
    totals = [trace.counts.sum(axis=2) for trace in rank_traces]
    # A rank may also list all experts, with zeros for those of other ranks.
    has_common_expert = (
        sum(trace.counts.any(axis=0).astype(int) for trace in rank_traces) > np.int_(1)
    ).any()
    has_unequal_rank = any(count_equal_totals(rank_totals) is None for rank_totals in totals)
    return bool(has_common_expert and has_unequal_rank and count_equal_totals(np.sum(totals, axis=0)))


def _concatenate_experts(
    rank_names: Sequence[str], rank_traces: Sequence[Trace], options: ReaderOptions
) -> Trace:
    first = rank_traces[0]
    for trace in rank_traces:
        if not (
            np.array_equal(trace.step_ids, first.step_ids)
            and np.array_equal(trace.layer_ids, first.layer_ids)
        ):
            raise InputError(
                "the ranks differ in steps or layers; pass the ranks of one expert-parallel group"
            )
    counts = np.stack([trace.counts for trace in rank_traces], axis=2)
    warnings = check_distinct_ranks(rank_names, counts, options)
    note = f"Concatenated {len(rank_traces)} ranks of {first.experts} consecutive experts each."
    return replace(first, counts=counts.reshape(first.steps, first.layers, -1)).add_notes(note, *warnings)
