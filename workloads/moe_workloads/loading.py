"""`load_trace`: read a trace, validate it against a model, and give it steps to replay."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import numpy as np

from moe_common.errors import InputError, check_choice
from moe_workloads.limits import MAX_LAYERS
from moe_workloads.models import Model, load_model
from moe_workloads.readers.detection import read_trace_files
from moe_workloads.readers.source import ReaderOptions
from moe_workloads.traces.anomalies import annotate_anomalies
from moe_workloads.traces.phases import compute_phase_key, match_phase
from moe_workloads.traces.sampling import check_batch, resample_trace, split_into_steps
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.validation import align_with_model, subtract_first_layer

_MAX_DUPLICATE_RANKS = 2**16

TraceSources = str | Path | Sequence[str | Path] | Trace


class FormatOptions(TypedDict, total=False):
    """The keywords of `load_trace` that say how files are read."""

    kind: str | None
    axes: str | None
    group_list_type: int | None
    duplicate_ranks: int | None
    cumulative: bool | None
    first_layer: int | None
    encoding: str | None
    keep_dummy: bool


class ReadOptions(FormatOptions, total=False):
    """The keywords of `load_trace` that callers forward as `**read_options: Unpack[ReadOptions]`."""

    batch: int | None
    steps: int | None
    phase: str | None


def load_trace(
    sources: TraceSources,
    *,
    model: str | Path | Model | None = None,
    batch: int | None = None,
    steps: int | None = None,
    phase: str | None = None,
    kind: str | None = None,
    axes: str | None = None,
    group_list_type: int | None = None,
    duplicate_ranks: int | None = None,
    cumulative: bool | None = None,
    first_layer: int | None = None,
    encoding: str | None = None,
    keep_dummy: bool = False,
    seed: int = 0,
    allow_summed: bool = False,
) -> Trace:
    """Read trace files or directories in any supported format, or validate a `Trace`.

    `batch` is the token count per step: a stream of ids is split into such steps, and any other trace is
    resampled with `seed`. A trace without steps requires `batch`, unless `allow_summed` is set. `steps` is
    the number of leading steps to keep, or of steps to sample from a summed table. `kind` ("ids" or "counts")
    and `group_list_type` (0, 1 or 2) disambiguate the file. Its counts are divided by `duplicate_ranks`, and
    are running totals over steps if `cumulative` is set. `first_layer` is the trace's number for the
    model's first layer. `phase` selects the steps with that label, or labels a trace that has none. The
    result's `notes` list every assumption.
    """
    if kind is not None:
        check_choice("--kind", kind, ("ids", "counts"))
    if group_list_type is not None:
        check_choice("--group-list-type", group_list_type, (0, 1, 2))
    _check_range("--first-layer", first_layer, 1 - MAX_LAYERS, 1)
    _check_range("--duplicate-ranks", duplicate_ranks, 1, _MAX_DUPLICATE_RANKS)
    check_batch(batch, steps)
    model = None if model is None else load_model(model)
    options = ReaderOptions(
        model=model,
        kind=kind,
        axes=axes,
        group_list_type=group_list_type,
        duplicate_ranks=duplicate_ranks,
        cumulative=cumulative,
        first_layer=first_layer,
        encoding=encoding,
        keep_dummy=keep_dummy,
    )
    trace = subtract_first_layer(_read_sources(sources, options), first_layer or 0)
    if model is not None:
        trace = align_with_model(trace, model, is_zero_based=first_layer is not None)
    trace = annotate_anomalies(trace)
    if phase is not None:
        trace = _select_phase(trace, phase)

    if not trace.summed:
        trace = _truncate_steps(trace, steps)
        return trace if batch is None else resample_trace(trace, batch, seed=seed)
    if batch is None:
        if not allow_summed:
            raise InputError(
                f"the trace {_describe_summed_trace(trace)}; "
                "pass --batch TOKENS, the token count of one step over all devices"
            )
        return _truncate_steps(trace, steps)
    if trace.routes is None:
        return resample_trace(trace, batch, steps=steps, seed=seed)
    return _truncate_steps(split_into_steps(trace, trace.routes, batch), steps)


def _check_range(option: str, value: int | None, low: int, high: int) -> None:
    if value is not None and value not in range(low, high + 1):
        raise InputError(f"{option} {value!r} is out of range; give an integer from {low:,} to {high:,}")


def list_source_paths(sources: TraceSources | None) -> list[Path]:
    """The files and directories that `sources` names."""
    if sources is None or isinstance(sources, Trace):
        return []
    return [Path(sources)] if isinstance(sources, str | Path) else list(map(Path, sources))


def _read_sources(sources: TraceSources, options: ReaderOptions) -> Trace:
    if isinstance(sources, Trace):
        return sources
    paths = list_source_paths(sources)
    if not paths:
        raise InputError("no trace was specified; pass a file or a directory")
    return read_trace_files(paths, options)


def _select_phase(trace: Trace, phase: str) -> Trace:
    labels = np.unique(trace.phases).tolist()
    if labels == [""]:
        check_choice("--phase", compute_phase_key(phase), ("decode", "prefill"))
        return replace(trace, phases=np.full(trace.steps, compute_phase_key(phase)))
    is_selected = match_phase(trace.phases, phase)
    if not is_selected.any():
        raise InputError(
            f"--phase {phase!r} matches no step; the trace has {', '.join(map(repr, labels[:8]))}"
        )
    return trace.select_steps(is_selected)


def _truncate_steps(trace: Trace, max_steps: int | None) -> Trace:
    if max_steps is None or max_steps >= trace.steps:
        return trace
    note = f"Kept the first {max_steps:,} of {trace.steps:,} steps."
    return trace.select_steps(slice(max_steps)).add_notes(note)


def _describe_summed_trace(trace: Trace) -> str:
    cause = "is a sum of many steps" if trace.routes is None else "has no step boundaries"
    max_assignments = trace.counts.sum(axis=2).max()
    if trace.top_k:
        return f"{cause} ({max_assignments // trace.top_k:,} tokens per layer)"
    return f"{cause} ({max_assignments:,} assignments per layer)"
