"""Dumps of SGLang's expert distribution recorder. Its early CSV files are native tables without steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError, prefix_errors
from moe_workloads.integers import parse_integers
from moe_workloads.limits import MAX_COUNT, MAX_EXPERTS, MAX_STEP_ID, check_trace_size
from moe_workloads.readers.fields import get_field, get_field_shape, parse_integer_field
from moe_workloads.readers.merging import add_traces, concatenate_traces, join_traces
from moe_workloads.readers.ranks import check_rank_spacing
from moe_workloads.readers.slots import sum_slots_by_expert
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat, make_multi_file_reader
from moe_workloads.traces.anomalies import find_dummy_steps, mark_oversized_step_as_summed
from moe_workloads.traces.duplicates import DUPLICATE_RANKS_HINT, find_common_factor
from moe_workloads.traces.shared_experts import SHARED_EXPERT_NOTE
from moe_workloads.traces.trace import Trace

_SLOT_MAP_KEY = "last_physical_to_logical_map"
_VERIFY_MODE = 5  # the verification pass of speculative decoding
_PHASE_BY_FORWARD_MODE = {1: "prefill", 2: "decode", 3: "mixed", _VERIFY_MODE: "decode"}


class _RankDump(NamedTuple):
    """One rank's `per_pass` or `per_token` dump."""

    records: list[dict[str, Any]]
    pass_ids: SignedIntArray  # [records]
    slot_experts: SignedIntArray  # [layers, slots]


def _has_key(source: Source, key: str) -> bool:
    return isinstance(source.document, dict) and key in source.document


def _is_stat_dump(source: Source, options: ReaderOptions) -> bool:
    return _has_key(source, "logical_count")


def _is_rank_dump(source: Source, options: ReaderOptions) -> bool:
    return _has_key(source, "records")


def _is_per_token_dump(source: Source, options: ReaderOptions) -> bool:
    records = source.document["records"] if _is_rank_dump(source, options) else None
    first_record = records[0] if isinstance(records, list) and records else None
    return isinstance(first_record, dict) and "topk_ids_of_layer" in first_record


def _read_stat_dump(source: Source, options: ReaderOptions) -> Trace:
    trace = mark_oversized_step_as_summed(Trace.from_counts(source.document["logical_count"]))
    if not trace.summed and trace.counts[-1].any() and trace.steps > 1:
        trace = trace.add_notes("If the recorder's buffer wrapped around, these steps are not in time order.")
    trace = trace.drop_empty_layers().drop_empty_steps("unused rows of the recorder's buffer")
    _check_common_factor(trace, options)
    return _drop_dummy_steps(trace, options)


def _check_common_factor(trace: Trace, options: ReaderOptions) -> None:
    """Without an all-to-all backend, every rank records all tokens, and the dump is their sum."""
    if trace.summed or options.duplicate_ranks is not None:
        return
    factor = find_common_factor(trace.counts[~find_dummy_steps(trace)])
    if factor > 1:
        raise InputError(
            f"every count is a multiple of {factor}, as when {factor} tensor-parallel ranks record the same "
            f"tokens; {DUPLICATE_RANKS_HINT.format(factor)}"
        )


def _merge_stat_dumps(traces: Sequence[Trace]) -> Trace:
    """A stat dump is already summed over the ranks, so several dumps are consecutive recordings."""
    if len(traces) == 1 or any(trace.summed for trace in traces):
        return join_traces(traces)
    return concatenate_traces(traces).add_notes(f"Treated {len(traces)} dumps as consecutive recordings.")


def _drop_dummy_steps(trace: Trace, options: ReaderOptions) -> Trace:
    is_dummy = find_dummy_steps(trace)
    if not is_dummy.any():
        return trace
    description = f"{is_dummy.sum():,} steps in which all tokens have the same route (start-up dummy batches)"
    trace = replace(trace, dummy_tokens=int(trace.counts[is_dummy].max(axis=(1, 2)).sum()))
    if options.keep_dummy or is_dummy.all():
        return trace.add_notes(f"Kept {description}.")
    return trace.select_steps(~is_dummy).add_notes(f"Dropped {description}; --keep-dummy keeps them.")


def _read_rank_dumps(sources: Sequence[Source], options: ReaderOptions) -> Trace:
    is_per_token = _is_per_token_dump(sources[0], options)
    read_files = make_multi_file_reader(_read_per_token if is_per_token else _read_per_pass, add_traces)
    trace = read_files(sources, options).drop_empty_layers().drop_empty_steps("idle passes")
    with prefix_errors(sources[0].path):
        check_rank_spacing(sorted({rank for source in sources for rank in _list_ranks(source)}))
        _check_common_factor(trace, options)
    if not is_per_token:  # `Trace.from_topk` has already dropped dummy tokens
        trace = _drop_dummy_steps(trace, options)
    if len(sources) == 1:
        trace = trace.add_notes("This is one rank's dump; pass the directory to sum all ranks.")
    return trace.add_notes(
        "Mapped slots to experts with the final slot map, which is wrong for passes before a rebalance."
    )


def _list_ranks(source: Source) -> list[int]:
    records = source.document["records"][:1]
    return [parse_integer_field(record, "rank", MAX_STEP_ID) for record in records if "rank" in record]


def _parse_rank_dump(source: Source) -> _RankDump:
    records = source.document["records"]
    if (
        not isinstance(records, list)
        or not records
        or not all(isinstance(record, dict) for record in records)
    ):
        raise InputError("the dump has no records; send requests between starting and dumping the recorder")
    slot_experts = parse_integers(get_field(source.document, _SLOT_MAP_KEY), "expert id", 0, MAX_EXPERTS - 1)
    if slot_experts.ndim != 2 or not slot_experts.size:
        raise InputError(f"{_SLOT_MAP_KEY} has shape {list(slot_experts.shape)}, not [layers, slots]")
    pass_ids = np.array([parse_integer_field(record, "forward_pass_id", MAX_STEP_ID) for record in records])
    return _RankDump(records, pass_ids, slot_experts)


def _read_per_pass(source: Source, options: ReaderOptions) -> Trace:
    records, pass_ids, slot_experts = _parse_rank_dump(source)
    step_ids, step_indices = np.unique(pass_ids, return_inverse=True)
    layer_count = len(slot_experts)
    expert_count = int(slot_experts.max()) + 1
    check_trace_size(len(step_ids), layer_count, expert_count, len(records) * slot_experts.size)
    counts = np.zeros((len(step_ids), *slot_experts.shape), np.int64)
    for record, step_index in zip(records, step_indices, strict=True):
        slot_counts = parse_integers(get_field(record, "global_physical_count"), "count", 0, MAX_COUNT)
        if slot_counts.shape != slot_experts.shape:
            raise InputError(
                f"global_physical_count has shape {list(slot_counts.shape)}, but {_SLOT_MAP_KEY} has "
                f"{list(slot_experts.shape)}"
            )
        counts[step_index] += slot_counts
    return Trace.from_counts(sum_slots_by_expert(counts, slot_experts), step_ids=step_ids)


def _read_per_token(source: Source, options: ReaderOptions) -> Trace:
    """Read only the routes and the batch metadata; `input_ids` contains the users' prompts."""
    records, pass_ids, slot_experts = _parse_rank_dump(source)
    layer_count, slot_count = slot_experts.shape
    expert_count = int(slot_experts.max()) + 1
    # The extra column maps the padding slot -1 to the expert id -1.
    expert_lookup = np.pad(slot_experts, ((0, 0), (0, 1)), constant_values=-1).astype(np.int16)
    routes = []
    notes = []
    phases = {}
    request_counts: Counter[int] = Counter()
    for record, step in zip(records, pass_ids.tolist(), strict=True):
        slots = parse_integers(get_field(record, "topk_ids_of_layer"), "slot", -1, MAX_EXPERTS - 1)
        if slots.ndim != 3 or len(slots) != layer_count:
            raise InputError(
                f"topk_ids_of_layer has shape {list(slots.shape)}, not [{layer_count}, tokens, 8]"
            )
        if slots.max(initial=0) >= slot_count:
            slots = _mask_shared_slots(slots, slot_count)
            notes.append(SHARED_EXPERT_NOTE)
        routes.append(expert_lookup[np.arange(layer_count)[:, None], slots.swapaxes(0, 1)])
        token_count = int((slots >= 0).any(axis=(0, 2)).sum())
        if token_count:
            phases[step] = _parse_phase(record)
            request_counts[step] += _count_requests(record, phases[step], token_count)
    if not request_counts:  # an idle data-parallel rank
        counts = np.zeros((1, layer_count, expert_count), np.int32)
        return Trace.from_counts(counts, step_ids=pass_ids[:1], requests=1, recorded=False)
    widths = sorted({ids.shape[2] for ids in routes})
    if len(widths) > 1:
        raise InputError(f"topk_ids_of_layer has {widths} ids per token; all records need the same number")
    token_steps = np.repeat(pass_ids, [len(ids) for ids in routes])
    step_ids = np.unique(token_steps).tolist()
    return Trace.from_topk(
        np.concatenate(routes),
        token_steps,
        experts=expert_count,
        phases=[phases.get(step, "") for step in step_ids],
        requests=[max(1, request_counts[step]) for step in step_ids],
        keep_dummy=options.keep_dummy,
    ).add_notes(*notes)


def _mask_shared_slots(slots: SignedIntArray, slot_count: int) -> SignedIntArray:
    """Replace the fused shared expert, which follows the map's slots in every route, by padding."""
    is_shared = slots >= slot_count
    if np.ptp(is_shared.sum(axis=2)[(slots >= 0).any(axis=2)]):
        raise InputError(f"slot {slots.max()} is out of range; {_SLOT_MAP_KEY} has {slot_count} slots")
    return np.where(is_shared, -1, slots)


def _parse_phase(record: dict[str, Any]) -> str:
    if record.get("forward_mode") is None:
        return ""
    return _PHASE_BY_FORWARD_MODE.get(parse_integer_field(record, "forward_mode", MAX_STEP_ID), "")


def _count_requests(record: dict[str, Any], phase: str, token_count: int) -> int:
    if phase == "decode" and record.get("positions") is not None and record["forward_mode"] == _VERIFY_MODE:
        # A request's draft tokens have consecutive positions, or equal ones in a tree.
        positions = parse_integers(record["positions"], "position", 0, MAX_STEP_ID).ravel()[:token_count]
        return 1 + int(np.isin(np.diff(positions), (0, 1), invert=True).sum())
    if phase == "decode" or record.get("extend_seq_lens") is None:
        return token_count
    shape = get_field_shape(record, "extend_seq_lens")
    return shape[0] if shape else 1


STAT_FORMAT = TraceFormat(
    "SGLang stat", _is_stat_dump, make_multi_file_reader(_read_stat_dump, _merge_stat_dumps)
)
PER_TOKEN_FORMAT = TraceFormat("SGLang per_token", _is_per_token_dump, _read_rank_dumps)
PER_PASS_FORMAT = TraceFormat("SGLang per_pass", _is_rank_dump, _read_rank_dumps)
