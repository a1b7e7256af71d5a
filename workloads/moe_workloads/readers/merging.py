"""Merges the traces of several files into one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moe_common.arrays import compute_offsets
from moe_common.errors import InputError
from moe_common.formatting import format_ranges
from moe_workloads.limits import check_trace_size
from moe_workloads.traces.phases import compute_phase_key
from moe_workloads.traces.trace import Trace, combine_provenances


def add_traces(traces: Sequence[Trace]) -> Trace:
    """Sum the counts per step, for ranks that routed different tokens."""
    if len(traces) == 1:
        return traces[0]
    merged = _sum_by_step_and_layer(traces)
    unit = "layer" if merged.summed else "step"
    return merged.add_notes(f"Summed the counts of {len(traces)} files per {unit}.")


def join_traces(traces: Sequence[Trace]) -> Trace:
    """Concatenate token streams, add sums, interleave parts of one run, or concatenate separate runs."""
    if len(traces) == 1:
        return traces[0]
    if len({(trace.summed, trace.routes is None) for trace in traces}) > 1:
        raise InputError("only some of the files have steps; pass those with and without steps separately")
    streams = [trace.routes for trace in traces if trace.routes is not None]
    if streams:
        if len({(tuple(trace.layer_ids), trace.top_k) for trace in traces}) > 1:
            raise InputError("the files differ in layers or top-k; pass those of one recording")
        top_k = traces[0].top_k or 0
        routes = np.concatenate([stream[..., -top_k:] for stream in streams])  # padding is sorted first
        merged = replace(_sum_by_step_and_layer(traces), routes=routes)
        return merged.add_notes(f"Concatenated {len(traces)} token streams in file order.")
    if traces[0].summed:
        return add_traces(traces)
    merged = _sum_by_step_and_layer(traces)
    if merged.recorded.sum() == sum(int(trace.recorded.sum()) for trace in traces):
        return merged.add_notes(
            f"Treated {len(traces)} files as parts of one run: their (step, layer) pairs are disjoint."
        )
    if np.count_nonzero(merged.counts) == sum(np.count_nonzero(trace.counts) for trace in traces):
        # Separate runs would have tokens for the same expert somewhere. Each part repeats a step's requests.
        return _sum_by_step_and_layer(traces, combine_requests=np.maximum).add_notes(
            f"Treated {len(traces)} files as parts of one run: no two have tokens for the same step, layer "
            "and expert."
        )
    _check_runs_are_complete(traces)
    return concatenate_traces(traces).add_notes(
        f"The {len(traces)} files have step numbers in common, so they were treated as consecutive runs and "
        "their steps were renumbered. To sum them as ranks, put rank0, rank1, ... in their names."
    )


def _check_runs_are_complete(traces: Sequence[Trace]) -> None:
    """Raise if files that overlap are also split by layer or by expert range, so that none is complete."""
    traces = [trace for trace in traces if trace.counts.any()]
    ids_by_axis = {
        "layers": [trace.layer_ids for trace in traces],
        "experts": [np.flatnonzero(trace.counts.any(axis=(0, 1))) for trace in traces],
    }
    for axis_name, file_ids in ids_by_axis.items():
        lowest_ids = min(file_ids, key=lambda ids: ids[-1])
        highest_ids = max(file_ids, key=lambda ids: ids[0])
        if lowest_ids[-1] < highest_ids[0]:
            raise InputError(
                f"the files are split by {axis_name} ({format_ranges(lowest_ids)} in one, "
                f"{format_ranges(highest_ids)} in another), but some repeat a step, layer and expert; pass "
                "the files of one run, or put rank0, rank1, ... in their names to sum them"
            )


def concatenate_traces(traces: Sequence[Trace]) -> Trace:
    """Concatenate along the step axis, and renumber the steps from 0."""
    step_offsets = compute_offsets(np.array([trace.steps for trace in traces]))
    renumbered_traces = [
        trace.replace_step_ids(np.arange(trace.steps) + offset)
        for trace, offset in zip(traces, step_offsets, strict=True)
    ]
    return _sum_by_step_and_layer(renumbered_traces)


def _sum_by_step_and_layer(traces: Sequence[Trace], combine_requests: np.ufunc = np.add) -> Trace:
    """A trace over the union of the step and layer ids, in which overlapping counts are summed."""
    expert_count = max(trace.experts for trace in traces)
    conflicting_counts = {trace.experts for trace in traces if trace.experts_known} - {expert_count}
    if conflicting_counts:
        raise InputError(
            f"the files have {conflicting_counts.pop()} and {expert_count} experts; pass those of one model"
        )
    top_k_values = {trace.top_k for trace in traces if trace.top_k}
    if len(top_k_values) > 1:
        raise InputError(f"the files have top-k {sorted(top_k_values)}; pass those of one model")
    step_ids = np.unique(np.concatenate([trace.step_ids for trace in traces]))
    layer_ids = np.unique(np.concatenate([trace.layer_ids for trace in traces]))
    check_trace_size(len(step_ids), len(layer_ids), expert_count, sum(trace.counts.size for trace in traces))

    counts = np.zeros((len(step_ids), len(layer_ids), expert_count), np.int64)
    recorded = np.zeros(counts.shape[:2], bool)
    phases = np.full(len(step_ids), "", object)
    # Per step and layer: ranks add their requests, but the files of other layers repeat the same requests.
    request_counts = np.zeros(counts.shape[:2], np.int64)
    for trace in traces:
        step_indices = np.searchsorted(step_ids, trace.step_ids)
        pair_indices = np.ix_(step_indices, np.searchsorted(layer_ids, trace.layer_ids))
        counts[..., : trace.experts][pair_indices] += trace.counts
        recorded[pair_indices] |= trace.recorded
        phases[step_indices] = list(map(_merge_phases, phases[step_indices], trace.phases.tolist()))
        if trace.requests is not None:
            file_requests = trace.requests[:, None] * trace.recorded
            request_counts[pair_indices] = combine_requests(request_counts[pair_indices], file_requests)

    has_requests = all(trace.requests is not None for trace in traces)
    merged = Trace.from_counts(
        counts,
        step_ids=step_ids,
        layer_ids=layer_ids,
        phases=phases.tolist(),
        requests=request_counts.max(axis=1).clip(min=1) if has_requests else None,
        recorded=recorded,
    )
    merged = replace(
        merged,
        provenance=combine_provenances(trace.provenance for trace in traces),
        summed=any(trace.summed for trace in traces),
        top_k=top_k_values.pop() if top_k_values else None,
        layers_named=any(trace.layers_named for trace in traces),
        experts_known=any(trace.experts_known for trace in traces),
        dummy_tokens=sum(trace.dummy_tokens for trace in traces),
    )
    notes = [note for trace in traces for note in trace.notes]
    if any(trace.provenance != merged.provenance for trace in traces):
        notes.append(f"Some of the files are {merged.provenance}, so the entire trace counts as such.")
    return merged.add_notes(*notes)


def _merge_phases(first: str, second: str) -> str:
    """The phase of a step that two files label; "" is unknown."""
    if first and second and compute_phase_key(first) != compute_phase_key(second):
        return "mixed"
    return first or second
