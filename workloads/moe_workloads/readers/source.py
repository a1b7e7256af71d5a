"""The interface of a reader: its input files, the user's options, and the record that registers it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from moe_common.arrays import ceil_div
from moe_common.errors import InputError, prefix_errors
from moe_workloads.file_io.text import get_content_suffix, is_json_lines, read_json, read_json_lines
from moe_workloads.limits import MAX_EXPERTS
from moe_workloads.models import Model
from moe_workloads.readers.containers import BINARY_LOADERS, load_binary
from moe_workloads.readers.merging import add_traces, join_traces
from moe_workloads.traces.duplicates import (
    DUPLICATE_RANKS_HINT,
    describe_identical_counts,
    find_identical_counts,
)
from moe_workloads.traces.trace import Trace

_DETECTION_RECORD_COUNT = 20
_RANK_PATTERN = re.compile(r"(?<![a-z])rank[-_ ]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class ReaderOptions:
    """The options of `load_trace` that affect how a file is read."""

    model: Model | None = None
    kind: str | None = None
    axes: str | None = None
    group_list_type: int | None = None
    duplicate_ranks: int | None = None
    cumulative: bool | None = None
    first_layer: int | None = None
    encoding: str | None = None
    keep_dummy: bool = False

    @property
    def expert_count(self) -> int | None:
        return self.model.experts if self.model else None

    @property
    def max_expert_id(self) -> int:
        return (self.expert_count or MAX_EXPERTS) - 1


@dataclass(frozen=True)
class Source:
    """One input file. Its content is cached, because every format inspects it during detection."""

    path: Path
    encoding: str | None = None

    @cached_property
    def container(self) -> Literal["document", "json_lines", "table"]:
        """A `document` is JSON or a binary array file, loaded at once. A `table` is Parquet or other text."""
        if is_json_lines(self.path, encoding=self.encoding):
            return "json_lines"
        return "document" if get_content_suffix(self.path) in (".json", *BINARY_LOADERS) else "table"

    @cached_property
    def document(self) -> Any:
        """The content if `container` is `document`, else None."""
        if self.container != "document":
            return None
        if get_content_suffix(self.path) == ".json":
            return read_json(self.path, encoding=self.encoding)
        return load_binary(self.path)

    @property
    def is_record_list(self) -> bool:
        return self.container == "json_lines" or isinstance(self.document, list)

    def iterate_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield (location for error messages, object) for each object in JSON Lines or in the document."""
        if self.container == "json_lines":
            unit = "line"
            values = read_json_lines(self.path, encoding=self.encoding)
        else:
            unit = "entry"
            values = enumerate(self.document if isinstance(self.document, list) else [self.document])
        for number, value in values:
            if isinstance(value, dict):
                yield f"{self.path}, {unit} {number}", value

    def iterate_first_records(self) -> Iterator[dict[str, Any]]:
        """The records from which the format is detected."""
        return (record for _, record in islice(self.iterate_records(), _DETECTION_RECORD_COUNT))

    @cached_property
    def keys(self) -> set[str]:
        """The keys of the first records."""
        return {key for record in self.iterate_first_records() for key in record}

    @property
    def rank(self) -> int | None:
        """The rank in the path, as in `counts_rank3.csv` or `rank3/counts.csv`."""
        match = _RANK_PATTERN.search(self.path.name) or _RANK_PATTERN.fullmatch(self.path.parent.name)
        return int(match[1]) if match else None


Reader = Callable[[Sequence[Source], ReaderOptions], Trace]


@dataclass(frozen=True)
class TraceFormat:
    name: str
    matches: Callable[[Source, ReaderOptions], bool]
    read: Reader


def make_multi_file_reader(
    read_file: Callable[[Source, ReaderOptions], Trace],
    merge_traces: Callable[[Sequence[Trace]], Trace] | None = None,
) -> Reader:
    """A reader that calls `read_file` on each file and merges the traces.

    By default, it joins the files of each rank and sums the ranks, if the paths of counts name ranks, and
    otherwise uses `join_traces`. With `add_traces`, a file whose path names no rank is a rank too.
    """

    def read_files(sources: Sequence[Source], options: ReaderOptions) -> Trace:
        traces = []
        for source in sources:
            with prefix_errors(source.path):
                traces.append(read_file(source, options))
        names = [source.path.name for source in sources]
        has_ranks = all(source.rank is not None for source in sources)
        if has_ranks and merge_traces in (None, add_traces) and all(trace.routes is None for trace in traces):
            traces_by_rank = defaultdict(list)
            for source, trace in zip(sources, traces, strict=True):
                traces_by_rank[f"rank {source.rank}"].append(trace)
            merged = sum_ranks(list(traces_by_rank), list(map(join_traces, traces_by_rank.values())), options)
        elif merge_traces is add_traces:
            merged = sum_ranks(names, traces, options)
        else:
            groups = find_identical_counts(names, [trace.counts for trace in traces])
            merged = (merge_traces or join_traces)(traces).add_notes(*map(describe_identical_counts, groups))
        return replace(merged, source=traces[0].source)

    return read_files


def sum_ranks(names: Sequence[str], rank_traces: Sequence[Trace], options: ReaderOptions) -> Trace:
    """`add_traces`, except that ranks which recorded the same tokens require `--duplicate-ranks`."""
    merged = add_traces(rank_traces)
    if options.duplicate_ranks is not None:  # the counts of every format are divided after reading
        if len(rank_traces) > 1 and merged.requests is not None:
            return replace(merged, requests=ceil_div(merged.requests, options.duplicate_ranks))
        return merged
    groups = find_identical_counts(names, [trace.counts for trace in rank_traces])
    for group in groups:
        if not merged.summed and not group.may_be_chance:
            raise InputError(
                f"{', '.join(group.names)} have identical counts, so {len(group.names)} ranks recorded the "
                f"same tokens; {DUPLICATE_RANKS_HINT.format(len(group.names))}"
            )
    return merged.add_notes(*map(describe_identical_counts, groups))
