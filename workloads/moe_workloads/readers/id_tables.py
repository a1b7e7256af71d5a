"""Tables of top-k ids with a list per cell, a column per choice, or a row per choice."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.file_io.columns import Table
from moe_workloads.file_io.headers import Header
from moe_workloads.file_io.tables import find_header, read_rows
from moe_workloads.limits import MAX_LAYERS, MAX_STEP_ID
from moe_workloads.readers.axis_evidence import compute_duplicate_fraction
from moe_workloads.readers.source import ReaderOptions

KEYS_BY_FIELD = {  # in order of precedence
    "ids": ("topk_ids", "topk_idx", "topk_indices", "expert_ids", "selected_experts", "experts"),
    "layer": ("layer", "layer_id", "layer_idx", "layer_index"),
    "step": ("step", "step_id", "step_idx", "forward_pass_id", "iter", "iteration"),
    "token_idx": ("token_idx", "token_index"),
    "request": ("req_id", "request_id"),
    "phase": ("phase",),
}
"""The keys of JSON Lines, and the columns of tables."""

_ALIASES = {key: field for field, keys in KEYS_BY_FIELD.items() for key in keys if key != field}
_ALIASES |= {"expert_id": "expert", "expert_idx": "expert"}
_TOKEN_COLUMNS = ("token_idx", "token", "token_id", "position")
_CHOICE_COLUMN = re.compile(r"(?:top_?k?|choice|k|id|expert_id|topk_id|expert_ids|topk_ids)_?(\d{1,2})")
_EXPERT_COLUMN = re.compile(r"(?:expert|exp|e)?_?(\d{1,2})")  # in the native table, these are counts
_COUNT_COLUMN = re.compile(r"(.*_)?(counts?|tokens|assignments|loads?|hits|group_list)")
_HIGHEST_BY_LABEL = {"layer": MAX_LAYERS - 1, "step": MAX_STEP_ID, "token_idx": MAX_STEP_ID}


def find_id_header(path: Path, options: ReaderOptions) -> Header | None:
    if options.kind == "counts" or options.group_list_type is not None:
        return None
    return find_header(
        path, lambda columns: bool(_list_id_columns(columns, options)), _ALIASES, options.encoding
    )


def _list_id_columns(columns: Sequence[str], options: ReaderOptions) -> list[str]:
    if options.kind != "ids" and any(map(_COUNT_COLUMN.fullmatch, columns)):
        return []
    has_token = not set(_TOKEN_COLUMNS).isdisjoint(columns)
    if "expert" in columns:
        is_route = "token_idx" in columns or (has_token and options.kind == "ids")
        return ["expert"] if is_route else []
    has_label = has_token or "layer" in columns or "step" in columns
    if "ids" in columns and (has_label or options.kind == "ids"):
        return ["ids"]
    choice_columns = list(filter(_CHOICE_COLUMN.fullmatch, columns))
    if len(choice_columns) > 1 or (choice_columns and has_label):
        return choice_columns
    expert_columns = list(filter(_EXPERT_COLUMN.fullmatch, columns))
    model = options.model
    is_top_k = model is not None and model.experts != len(expert_columns) == model.top_k
    is_named = has_label or not all(map(str.isdigit, expert_columns))
    return expert_columns if is_named and (options.kind == "ids" or is_top_k) else []


def read_id_columns(path: Path, header: Header, options: ReaderOptions) -> dict[str, list[Any]]:
    """For `location` and each field of `KEYS_BY_FIELD` that the table has, one value per route."""
    id_columns = _list_id_columns(header.columns, options)
    column_types = dict.fromkeys(("ids", "request", "phase", *_TOKEN_COLUMNS), pa.string())
    column_types |= dict.fromkeys({*_HIGHEST_BY_LABEL, *id_columns} - {"ids"}, pa.int64())
    table = read_rows(path, header, column_types.get)
    if id_columns == ["ids"]:
        routes = _read_lists(table)
    else:
        ids = np.stack([table.read_integers(name, -1, options.max_expert_id) for name in id_columns], axis=1)
        if id_columns == ["expert"]:
            table, ids = _group_choices(table, ids)
        elif options.kind is None and compute_duplicate_fraction(ids) > 0.1:
            raise InputError(f"{path}: rows repeat a value, unlike top-k ids; check --model, or pass --kind")
        routes = ids.tolist()
    is_top_1 = options.model.top_k == 1 if options.model else options.kind == "ids"
    if len(routes[0]) == 1 and not is_top_1:
        raise InputError(
            f"{table.describe_location(0)}: a token has only one expert; list a token's experts together, "
            "or for top-1 routing pass its --model"
        )
    columns = {"ids": routes, "location": list(map(table.describe_location, range(len(table))))}
    for name, high in _HIGHEST_BY_LABEL.items():
        if name in table:
            columns[name] = table.read_integers(name, 0, high).tolist()
    return columns | {name: table.read_strings(name) for name in ("request", "phase") if name in table}


def _group_choices(table: Table, ids: SignedIntArray) -> tuple[Table, SignedIntArray]:
    """Join the adjacent rows of each token and layer. -> (their first rows, ids [routes, top_k])."""
    labels = np.array([table.read_strings(name) for name in table.titles if name != "expert"], object)
    is_start = np.r_[True, (labels[:, 1:] != labels[:, :-1]).any(axis=0)]
    starts = np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(table))
    if (is_different := lengths != lengths[0]).any():
        raise InputError(
            f"{table.describe_location(starts[is_different][0])}: {lengths[is_different][0]} adjacent rows "
            f"for a token, where the first has {lengths[0]}; sort the rows by step, token and layer"
        )
    return table.select_rows(is_start), ids.reshape(len(starts), -1)


def _read_lists(table: Table) -> list[Any]:
    """Parse cells such as `1 5`, `1;5`, `[1, 5]` or `tensor([1, 5])`, unless the file stores lists."""
    if pa.types.is_nested(table.data["ids"].type):
        return [ids or [] for ids in table.data["ids"].to_pylist()]
    rows = []
    for row_index, cell in enumerate(table.read_strings("ids")):
        text = re.sub(r"^(tensor|array)|np\.u?int\d+|(device|dtype)=.*", "", cell)
        numbers = re.findall(r"[^\s,;|\[\]()]+", text)
        is_balanced = text.count("[") == text.count("]") <= 1
        if not (
            numbers and is_balanced and all(re.fullmatch(r"-?\d{1,9}(\.0*)?", number) for number in numbers)
        ):
            table.reject_cell(row_index, "ids", "is not the ids of one token; write them as 1 5 or [1, 5]")
        rows.append([int(float(number)) for number in numbers])
    return rows
