"""Megatron-LM's tokens-per-expert logs and routing traces: JSON Lines, one file for each rank."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from moe_common.arrays import ceil_div
from moe_common.errors import InputError, prefix_errors
from moe_common.formatting import format_ranges
from moe_workloads.integers import parse_integers
from moe_workloads.limits import MAX_COUNT, MAX_LAYERS, MAX_STEP_ID
from moe_workloads.readers.fields import get_field, parse_integer_field
from moe_workloads.readers.layer_rows import build_trace_from_layer_rows
from moe_workloads.readers.merging import add_traces
from moe_workloads.readers.ranks import RankCounts, concatenate_ranks
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat, make_multi_file_reader
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.validation import FIRST_LAYER_HINT

_MAX_MICROBATCHES = 2**16
"""Until all ranks are read, a step id is `iteration * _MAX_MICROBATCHES + microbatch_index`."""


class _DecoderRecord(NamedTuple):
    location: str
    fields: dict[str, Any]
    first_step: int  # the step id of the iteration's first microbatch
    layer: int


def _iterate_decoder_records(source: Source, iteration_key: str) -> Iterator[_DecoderRecord]:
    for location, fields in source.iterate_records():
        with prefix_errors(location):
            if _get_scalar(fields, "block", default="decoder") != "decoder":
                continue
            iteration = parse_integer_field(fields, iteration_key, MAX_STEP_ID // _MAX_MICROBATCHES - 1)
            layer = parse_integer_field(fields, "layer", MAX_LAYERS - 1)
        yield _DecoderRecord(location, fields, first_step=iteration * _MAX_MICROBATCHES, layer=layer)


def _get_scalar(fields: dict[str, Any], key: str, default: object) -> Any:
    value = fields.get(key, default)
    if isinstance(value, np.ndarray) and value.size != 1:  # a comparison with it has no truth value
        raise InputError(f"{key} has {value.size} values; give one value")
    return value


def _renumber_steps(trace: Trace) -> Trace:
    """Use the iteration numbers as step ids, or count from 0 if an iteration has several microbatches."""
    iterations, microbatch_indices = np.divmod(trace.step_ids, _MAX_MICROBATCHES)
    step_ids = np.arange(trace.steps) if microbatch_indices.any() else iterations
    return trace.replace_step_ids(step_ids).add_notes(
        "Each microbatch is one step; multi-token prediction blocks are excluded.",
        "Megatron numbers layers within a pipeline stage: pass the ranks of one expert-parallel group.",
    )


def _check_first_stage(trace: Trace, sources: Sequence[Source], options: ReaderOptions) -> None:
    """Raise if the layers may be those of a later pipeline stage, or a sum over the stages."""
    model = options.model
    ranks = {source.rank for source in sources}
    if model is None or options.first_layer is not None or None in ranks:
        return
    if trace.layers >= len(model.moe_layers) or trace.layer_ids[0] > model.moe_layers[0]:
        return
    stage_count = ceil_div(model.layers, int(trace.layer_ids[-1]) + 1)
    if stage_count > 1 and (0 not in ranks or len(ranks) % stage_count == 0):  # the first stage has rank 0
        raise InputError(
            f"{sources[0].path}: the ranks have only layers {format_ranges(trace.layer_ids)} of "
            f"{model.name}, and every pipeline stage numbers its layers from 0; pass the ranks of one "
            "stage, with --first-layer 0 for the first, or --first-layer -N for one that starts at layer N"
        )


def _is_counts_log(source: Source, options: ReaderOptions) -> bool:
    return "tpe" in source.keys


def _read_counts(sources: Sequence[Source], options: ReaderOptions) -> Trace:
    entries = []
    for file_index, source in enumerate(sources):
        rank = file_index if source.rank is None else source.rank
        for record in _iterate_decoder_records(source, "iter"):
            with prefix_errors(record.location):
                counts = parse_integers(get_field(record.fields, "tpe"), "count", 0, MAX_COUNT)
                if counts.ndim != 2 or not counts.size:
                    raise InputError(f"tpe has shape {list(counts.shape)}, not [microbatches, local experts]")
            for step, row in enumerate(counts, record.first_step):
                entries.append(RankCounts(record.location, step, record.layer, rank, counts=row))
    if not entries:
        raise InputError(f"{sources[0].path} has no decoder blocks")
    trace = concatenate_ranks(entries, options)
    _check_first_stage(trace, sources, options)
    return _renumber_steps(trace)


def _is_routing_trace(source: Source, options: ReaderOptions) -> bool:
    return {"top_indices", "layer"} <= source.keys


def _read_routes(sources: Sequence[Source], options: ReaderOptions) -> Trace:
    read_files = make_multi_file_reader(_read_rank_routes, add_traces)
    trace = _renumber_steps(read_files(sources, options))
    _check_first_stage(trace, sources, options)
    with prefix_errors(sources[0].path):
        return _renumber_layers(trace, options)


def _renumber_layers(trace: Trace, options: ReaderOptions) -> Trace:
    """Hooks number layers from 0 and the inference recorder from 1, and a record does not say which."""
    if options.first_layer is not None or trace.layer_ids[0] == 0:
        return trace
    if options.model is None:
        return trace.add_notes(
            "Layers have the file's numbers, which start at 1 in Megatron's inference traces; "
            "--model or --first-layer converts them."
        )
    if not np.isin(trace.layer_ids - 1, options.model.moe_layers).all():
        return trace
    if np.isin(trace.layer_ids, options.model.moe_layers).all():
        raise InputError(
            f"layers {format_ranges(trace.layer_ids)} fit {options.model.name} if numbered from 0, as by "
            f"Megatron's hooks, or from 1, as in its inference traces; {FIRST_LAYER_HINT}"
        )
    return replace(trace, layer_ids=trace.layer_ids - 1).add_notes(
        "Subtracted 1 from the layer numbers: Megatron's inference traces count from 1."
    )


def _read_rank_routes(source: Source, options: ReaderOptions) -> Trace:
    routes, steps, layers = [], [], []
    microbatch_counts: Counter[tuple[int, int, str]] = Counter()
    for record in _iterate_decoder_records(source, "step"):
        with prefix_errors(record.location):
            top_indices = get_field(record.fields, "top_indices")
            ids = parse_integers(top_indices, "expert id", -1, options.max_expert_id)
            if not ids.size:
                continue
            if ids.ndim != 2 or len(ids) != _get_scalar(record.fields, "num_tokens", default=len(ids)):
                raise InputError(f"top_indices has shape {list(ids.shape)}, not [num_tokens, topk]")
        key = (record.first_step, record.layer, str(record.fields.get("rank")))
        routes.append(ids.astype(np.int16))
        steps.append(record.first_step + microbatch_counts[key])
        layers.append(record.layer)
        microbatch_counts[key] += 1
    if len({ids.shape[1] for ids in routes}) != 1:
        raise InputError("the file needs decoder blocks that route tokens, all with the same topk")
    token_counts = [len(ids) for ids in routes]
    return build_trace_from_layer_rows(
        np.concatenate(routes),
        row_layers=np.repeat(layers, token_counts),
        row_steps=np.repeat(steps, token_counts),
        options=options,
    )


COUNTS_FORMAT = TraceFormat("Megatron tokens per expert", _is_counts_log, _read_counts)
ROUTES_FORMAT = TraceFormat("Megatron routing trace", _is_routing_trace, _read_routes)
