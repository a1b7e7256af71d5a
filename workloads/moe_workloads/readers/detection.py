"""Lists the files of a trace, detects their format and calls its reader."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from moe_common.errors import InputError, prefix_errors
from moe_workloads.file_io.streams import get_content_name
from moe_workloads.file_io.text import get_content_suffix
from moe_workloads.models import Model
from moe_workloads.readers import (
    arrays,
    group_lists,
    megatron,
    mindie,
    native,
    responses,
    sglang,
    token_lines,
)
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat
from moe_workloads.traces.cumulative import (
    check_totals_over_experts,
    check_totals_over_steps,
    subtract_previous_steps,
)
from moe_workloads.traces.duplicates import DUPLICATE_RANKS_HINT, divide_counts, find_common_factor
from moe_workloads.traces.shared_experts import (
    check_no_shared_experts,
    list_shared_id_counts,
    remove_shared_experts,
)
from moe_workloads.traces.trace import Trace

TRACE_FORMATS = (  # in order of precedence
    sglang.STAT_FORMAT,
    sglang.PER_TOKEN_FORMAT,
    sglang.PER_PASS_FORMAT,
    responses.RESPONSE_FORMAT,
    megatron.COUNTS_FORMAT,
    megatron.ROUTES_FORMAT,
    mindie.MINDIE_FORMAT,
    token_lines.TOKEN_LINES_FORMAT,
    group_lists.GROUP_LIST_FORMAT,
    native.TABLE_FORMAT,
    arrays.ARRAY_FORMAT,
)
_FORMATS_WITH_VARIANTS = (native.TABLE_FORMAT, arrays.ARRAY_FORMAT)  # `Trace.source` names the variant
_TRACE_SUFFIXES = (
    *(".csv", ".tsv", ".parquet", ".pq", ".feather", ".arrow", ".json", ".jsonl", ".ndjson"),
    *(".npy", ".npz", ".pt", ".pth", ".safetensors"),
)
_FALLBACK_SUFFIXES = (".log", ".txt", ".dat", ".xlsx")  # read only if a directory has no other trace file
_AUXILIARY_FILE = re.compile(
    r"(model_gen_)?config\.json|(decode|prefill)_(topk_\d+(_bak)?|\d+_bak)\.csv(\.\w+)?|router_state.*\.pt"
)


def read_trace_files(paths: Sequence[Path], options: ReaderOptions) -> Trace:
    """Read files and directories of one format, and merge them by that format's rule."""
    files = [file for path in paths for file in _list_files(path)]
    trace_files = [file for file in files if not _AUXILIARY_FILE.fullmatch(file.name)]
    sources = [Source(file, options.encoding) for file in trace_files or files]
    path_by_format = {_detect_format(source, options): source.path for source in sources}
    if len(path_by_format) > 1:
        examples = [f"{path} ({trace_format.name})" for trace_format, path in path_by_format.items()]
        raise InputError(f"{' and '.join(examples)} are in different formats; pass files of one format")
    [trace_format] = path_by_format
    if options.axes is not None and trace_format != arrays.ARRAY_FORMAT:
        raise InputError(f"--axes applies to arrays, but the format of {paths[0]} is {trace_format.name}")
    trace = _read_routed_experts(trace_format, sources, options)
    with prefix_errors(paths[0]):
        trace = _resolve_counts(trace, trace_format, options)
    if trace_format in _FORMATS_WITH_VARIANTS:
        return replace(trace, source=f"{trace_format.name}: {trace.source}")
    return replace(trace, source=trace_format.name)


def _read_routed_experts(trace_format: TraceFormat, sources: list[Source], options: ReaderOptions) -> Trace:
    """Readers reject ids beyond the model's, naming the line. That error stands unless the ids are shared."""
    try:
        return trace_format.read(sources, options)
    except InputError:
        model = options.model
        if model is None or not model.shared_width:
            raise
        for fused_model in _list_fused_models(model):
            with suppress(InputError):
                trace = trace_format.read(sources, replace(options, model=fused_model))
                if routed_trace := remove_shared_experts(trace, model):
                    return routed_trace
        raise


def _list_fused_models(model: Model) -> list[Model | None]:
    """Models that admit the extra ids of shared experts, and None for counts with any number of columns."""
    fused_models = [
        replace(model, top_k=model.top_k + id_count, experts=2 * model.experts)
        for id_count in list_shared_id_counts(model)
    ]
    return [*fused_models, None]


def _resolve_counts(trace: Trace, trace_format: TraceFormat, options: ReaderOptions) -> Trace:
    """Apply the options that say what the numbers are. Without them, check that they are plain counts."""
    if options.model is None:
        check_no_shared_experts(trace)
    if options.cumulative:
        trace = subtract_previous_steps(trace)
    elif options.cumulative is None and not trace.summed and trace_format in _FORMATS_WITH_VARIANTS:
        trace = check_totals_over_steps(trace)
    is_untyped = options.group_list_type is None and trace.source != "group lists"
    if is_untyped and trace_format in _FORMATS_WITH_VARIANTS and trace.top_k is None:
        trace = check_totals_over_experts(trace)
    if options.duplicate_ranks is not None:
        return divide_counts(trace, options.duplicate_ranks)
    # SGLang's readers raise. Elsewhere a common factor usually means that the author scaled the counts.
    if not trace.summed and (factor := find_common_factor(trace.counts)) > 1:
        return trace.add_notes(
            f"Warning: every count is a multiple of {factor}. If that many ranks counted the same tokens, "
            f"{DUPLICATE_RANKS_HINT.format(factor)}."
        )
    return trace


def _list_files(path: Path) -> list[Path]:
    """`path` itself, or the trace files of a directory in natural sort order."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"{path}: no such file or directory (a pipe must be saved to a file first)")
    files = _list_directory(path)
    if not files:
        raise InputError(f"{path} contains no trace files ({' '.join(_TRACE_SUFFIXES)})")
    return files


def _list_directory(directory: Path) -> list[Path]:
    """The trace files of `directory` or, if it has none, those of its subdirectories."""
    if (directory / "tokens_per_expert").is_dir():  # where Megatron logs within its save directory
        return _list_directory(directory / "tokens_per_expert")
    entries = sorted(
        (entry for entry in directory.iterdir() if entry.name[0] not in ".~" and entry.name != "config.json"),
        key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry.name),
    )
    subdirectories = mindie.list_phase_directories(directory)
    if not subdirectories:
        if files := _select_trace_files(directory, [entry for entry in entries if entry.is_file()]):
            return files
        subdirectories = [entry for entry in entries if entry.is_dir() and not entry.is_symlink()]
    return [file for subdirectory in subdirectories for file in _list_directory(subdirectory)]


def _select_trace_files(directory: Path, files: list[Path]) -> list[Path]:
    if (directory / mindie.CONFIG_FILE_NAME).is_file():  # any other JSON file is the dump's static map
        files = [file for file in files if get_content_suffix(file) != ".json"]
    # A compressed copy next to its original would repeat every step.
    names = {file.name.lower() for file in files}
    files = [
        file for file in files if (name := get_content_name(file)) == file.name.lower() or name not in names
    ]
    return [file for file in files if get_content_suffix(file) in _TRACE_SUFFIXES] or [
        file for file in files if get_content_suffix(file) in _FALLBACK_SUFFIXES
    ]


def _detect_format(source: Source, options: ReaderOptions) -> TraceFormat:
    with prefix_errors(source.path):
        if not source.path.stat().st_size:
            raise InputError("the file is empty")
        for trace_format in TRACE_FORMATS:
            if trace_format.matches(source, options):
                return trace_format
        keys = ", ".join(sorted(str(key)[:30] for key in source.keys)[:12])
        raise InputError(f"no routing among the keys {keys}; give step, layer, expert, tokens, or topk_ids")
