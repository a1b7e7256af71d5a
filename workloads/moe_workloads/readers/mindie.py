"""MindIE's expert hot-spot dumps: cumulative counts in `decode_<rank>.csv` and `prefill_<rank>.csv`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError, prefix_errors
from moe_common.formatting import format_ranges
from moe_workloads.file_io.tables import infer_matrix_header, read_matrix
from moe_workloads.file_io.text import read_json
from moe_workloads.integers import parse_integers
from moe_workloads.limits import MAX_COUNT, MAX_EXPERTS, MAX_LAYERS, MAX_STEP_ID, MAX_TOP_K, check_trace_size
from moe_workloads.readers.fields import get_field, parse_integer_field
from moe_workloads.readers.merging import concatenate_traces
from moe_workloads.readers.ranks import check_distinct_ranks, check_rank_spacing, concatenate_local_experts
from moe_workloads.readers.slots import (
    LAYER_LIST_KEY,
    has_shared_slots,
    list_device_experts,
    sum_slots_by_expert,
)
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat
from moe_workloads.traces.shared_experts import SHARED_EXPERT_NOTE
from moe_workloads.traces.trace import Trace

CONFIG_FILE_NAME = "model_gen_config.json"
_MAP_KEY = "eplb_expert_map_file"
_PHASES = ("prefill", "decode")
_DUMP_FILE_NAME = re.compile(r"(?:prefill|decode)_(?P<rank>\d+)\.csv(?:\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class _DumpConfig:
    layer_count: int  # including a draft layer
    expert_count: int | None
    top_k: int | None
    passes_per_snapshot: int | None
    shared_rank_count: int  # the first ranks, which have only the shared expert
    map_path: Path | None  # the static placement that the dump was recorded under


def list_phase_directories(directory: Path) -> list[Path]:
    """The subdirectories `prefill` and `decode`, if they contain dumps."""
    return [
        directory / phase
        for phase in _PHASES
        if any(_DUMP_FILE_NAME.fullmatch(path.name) for path in directory.glob(f"{phase}/{phase}_*"))
    ]


def _is_dump(source: Source, options: ReaderOptions) -> bool:
    if not _DUMP_FILE_NAME.fullmatch(source.path.name):
        return False
    return infer_matrix_header(source.path, encoding=options.encoding) is not None


def _read_dumps(sources: Sequence[Source], options: ReaderOptions) -> Trace:
    traces = []
    for phase in _PHASES:
        paths = [source.path for source in sources if source.path.name.lower().startswith(phase)]
        if paths:
            traces.append(_read_phase(sorted(paths, key=_parse_rank), phase, options))
    return concatenate_traces(traces).drop_empty_steps("no new tokens")


def _read_config(dump_path: Path, options: ReaderOptions) -> _DumpConfig:
    """Read the config in the directory of `dump_path`. The layer count defaults to the model's."""
    config_path = dump_path.with_name(CONFIG_FILE_NAME)
    config = read_json(config_path) if config_path.is_file() else {}
    if options.model and isinstance(config, dict):
        config.setdefault("num_moe_layers", len(options.model.moe_layers))
    if not isinstance(config, dict) or "num_moe_layers" not in config:
        raise InputError(
            f"{dump_path}: the layer count is unknown; put {CONFIG_FILE_NAME} in its directory, "
            "or pass --model"
        )

    def parse_optional_field(key: str, high: int) -> int | None:
        return parse_integer_field(config, key, high) if key in config else None

    with prefix_errors(config_path):
        return _DumpConfig(
            layer_count=parse_integer_field(config, "num_moe_layers", MAX_LAYERS, low=1),
            expert_count=parse_optional_field("num_of_experts", MAX_EXPERTS),
            top_k=parse_optional_field("num_of_selected_experts", MAX_TOP_K),
            passes_per_snapshot=parse_optional_field("collection_Interval", MAX_STEP_ID),
            shared_rank_count=parse_optional_field("num_dangling_shared_experts", MAX_EXPERTS) or 0,
            map_path=_find_map(str(config[_MAP_KEY]), config_path) if config.get(_MAP_KEY) else None,
        )


def _find_map(server_path: str, config_path: Path) -> Path:
    """The config has the path on the server, but the map may have been copied along with the dump."""
    file_name = PurePosixPath(server_path).name
    directories = config_path.resolve().parents[:3]  # the phase, the dump and the dump's parent
    candidates = [directory / name for name in (server_path, file_name) for directory in directories]
    for path in (directories[0] / file_name, *candidates):
        if path.is_file():
            return path
    raise InputError(
        f"the columns are slots of the static map {server_path[:200]!r} ({_MAP_KEY}), which was not found; "
        f"copy it to {config_path.parent}"
    )


def _read_phase(paths: list[Path], phase: str, options: ReaderOptions) -> Trace:
    """Read the dumps of one phase; `paths` are in rank order. Only rank 0 writes the config."""
    config = _read_config(paths[0], options)
    routed_paths = [path for path in paths if _parse_rank(path) >= config.shared_rank_count]
    if not routed_paths:
        raise InputError(f"{paths[0]}: this rank has only the shared expert; pass every rank")
    ranks = [_parse_rank(path) for path in routed_paths]
    slot_counts = _read_ranks(routed_paths, config.layer_count, options.encoding)
    with prefix_errors(routed_paths[0]):
        check_rank_spacing(ranks)
    if config.map_path is not None:
        with prefix_errors(config.map_path):
            counts, notes = _apply_map(slot_counts, ranks, config.map_path, config)
    else:
        with prefix_errors(routed_paths[0]):
            counts, notes = _concatenate_slots(slot_counts, config, options)
            notes += check_distinct_ranks([path.name for path in routed_paths], slot_counts, options)
    if len(routed_paths) < len(paths):
        notes.append(f"Dropped ranks {format_ranges(range(ranks[0]))}, which have only the shared expert.")
    trace = Trace.from_counts(counts, phases=phase, notes=notes)
    return replace(trace, summed=config.passes_per_snapshot != 1).add_notes(
        "Subtracted consecutive snapshots (the first counts from zero) and concatenated the ranks' experts.",
        f"A snapshot covers {config.passes_per_snapshot or 'an unknown number of'} forward passes.",
    )


def _concatenate_slots(
    slot_counts: SignedIntArray, config: _DumpConfig, options: ReaderOptions
) -> tuple[SignedIntArray, list[str]]:
    """Counts [snapshots, layers, experts] and notes for the default placement."""
    notes = []
    if config.expert_count and has_shared_slots(slot_counts, config.expert_count, config.top_k or 0):
        slot_counts = slot_counts[..., :-1]
        notes.append(SHARED_EXPERT_NOTE)
    rank_count, slot_count = slot_counts.shape[2:]
    if config.expert_count not in (None, rank_count * slot_count):
        raise InputError(
            f"{rank_count} ranks x {slot_count} columns do not match the {config.expert_count} experts of "
            f"{CONFIG_FILE_NAME}; pass every rank, and if there are redundant experts, name their static "
            f"map in {_MAP_KEY}"
        )
    counts, shared_notes = concatenate_local_experts(slot_counts, options)
    return counts, notes + shared_notes


def _apply_map(
    slot_counts: SignedIntArray, ranks: list[int], map_path: Path, config: _DumpConfig
) -> tuple[SignedIntArray, list[str]]:
    """Counts [snapshots, layers, experts] and notes from `slot_counts` [snapshots, layers, ranks, slots]."""
    content = read_json(map_path)
    layers = list_device_experts(get_field(content if isinstance(content, dict) else {}, LAYER_LIST_KEY))
    routed_layers = [devices[config.shared_rank_count :] for devices in layers[: config.layer_count]]
    slot_experts = parse_integers(routed_layers, "expert id", 0, MAX_EXPERTS - 1)
    if slot_experts.shape != slot_counts.shape[1:] or ranks[-1] != len(layers[0]) - 1:
        raise InputError(
            f"the map has [layers, ranks, slots] = {list(slot_experts.shape)}, but the dump has "
            f"{list(slot_counts.shape[1:])} in ranks {format_ranges(ranks)}; pass every rank, and the map "
            "that the dump was recorded under"
        )
    slot_experts = slot_experts.reshape(config.layer_count, -1)
    id_count = int(slot_experts.max()) + 1
    expert_count = config.expert_count or id_count
    check_trace_size(len(slot_counts), config.layer_count, id_count, slot_counts.size)
    for layer_index, experts in enumerate(slot_experts):
        if (missing_experts := np.setdiff1d(np.arange(expert_count), experts)).size:
            raise InputError(f"MoE layer {layer_index} has no slot for expert {missing_experts[0]}")
    counts = sum_slots_by_expert(slot_counts.reshape(len(slot_counts), *slot_experts.shape), slot_experts)
    notes = [f"Mapped slots to experts with {map_path}."]
    if id_count > expert_count:
        notes.append(SHARED_EXPERT_NOTE)
    return counts[..., :expert_count], notes


def _read_ranks(paths: list[Path], layer_count: int, encoding: str | None) -> SignedIntArray:
    """Counts [snapshots, layers, ranks, slots] since the previous snapshot."""
    rank_counts = [_read_snapshots(path, layer_count, encoding) for path in paths]
    snapshot_count, _, slot_count = rank_counts[0].shape
    for path, counts in zip(paths, rank_counts, strict=True):
        if counts.shape != rank_counts[0].shape:
            raise InputError(
                f"{path} has {len(counts)} snapshots of {counts.shape[2]} experts, but {paths[0].name} has "
                f"{snapshot_count} of {slot_count}; truncate them to the same length"
            )
    return np.stack(rank_counts, axis=2)


def _read_snapshots(path: Path, layer_count: int, encoding: str | None) -> SignedIntArray:
    """Counts [snapshots, layers, local experts] since the previous snapshot."""
    cumulative = read_matrix(path, 0, MAX_COUNT, encoding=encoding)
    if len(cumulative) % layer_count:
        raise InputError(
            f"{path}: {len(cumulative)} rows are not a multiple of {layer_count} layers; "
            "the file may be truncated"
        )
    counts = np.diff(cumulative.reshape(-1, layer_count, cumulative.shape[1]), axis=0, prepend=0)
    if (counts < 0).any():
        row_index, column_index = np.argwhere(counts.reshape(cumulative.shape) < 0)[0]
        column = cumulative[:, column_index]
        raise InputError(
            f"{path}, row {row_index + 1}: the cumulative count in column {column_index + 1} decreases from "
            f"{column[row_index - layer_count]} to {column[row_index]}; "
            f"check that there are {layer_count} layers"
        )
    return counts


def _parse_rank(path: Path) -> int:
    return int(_DUMP_FILE_NAME.sub(r"\g<rank>", path.name))


MINDIE_FORMAT = TraceFormat("MindIE", _is_dump, _read_dumps)
