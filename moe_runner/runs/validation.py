"""Detects a `run.json` with invalid values, and tables that do not belong to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from moe_common.arrays import divide_or_zero
from moe_runner.timing.components import StepPart, TimeComponent
from moe_runner.timing.step import STEP_METRICS
from moe_workloads.models.model import ACTIVATIONS


@dataclass(frozen=True)
class _Nullable:
    """The schema of a value that may be null."""

    schema: Any


@dataclass(frozen=True)
class _Optional:
    """The schema of a key that earlier releases did not write."""

    schema: Any


@dataclass(frozen=True)
class _Values:
    """The schema of each value of an object with arbitrary keys."""

    schema: Any


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_positive_count(value: object) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _is_positive_number(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_text(value: object) -> bool:
    return isinstance(value, str)


# A schema is a predicate, a list with its elements' schema, a dict of required keys, or a record above.
_METRICS_SCHEMA = {
    **dict.fromkeys(("steps", "layers"), _is_positive_count),
    **dict.fromkeys(("tokens", "assignments"), _is_count),
    **dict.fromkeys(("expert_imbalance", "device_imbalance", "time_imbalance"), _is_number),
    **dict.fromkeys(("uniform_expert_imbalance", "uniform_device_imbalance"), _is_number),
    **dict.fromkeys(("core_utilization", "mac_efficiency", "padded_row_share", "balanced_us"), _is_number),
    "time_us": _is_positive_number,
    "busy_share": _Optional(_is_number),
    "step_us": _Nullable(_is_number),
    **dict.fromkeys(STEP_METRICS, _Optional(_Nullable(_is_number))),
    "step_parts": _Optional(_Nullable({part.value: _is_number for part in StepPart})),
    "step_error": _Optional(_Nullable(_is_text)),
    "breakdown": {component.value: _is_number for component in TimeComponent},
}
_RECORD_SCHEMA = {
    "moe_runner_version": _is_text,
    "time_model_version": _is_count,
    "settings": {
        **dict.fromkeys(("model", "chip", "quant", "placement"), _is_text),
        **dict.fromkeys(("replica_rule", "scheduler", "kv_layout"), _is_text),
        **dict.fromkeys(("batch", "capacity", "rebalance_every"), _Nullable(_is_count)),
        "traces": [_is_text],
        "ep": _is_positive_count,
        "tile": _Nullable(_is_text),
        **dict.fromkeys(("server", "kv_quant"), _Optional(_is_text)),
        **dict.fromkeys(("context", "attention_tp", "draft_tokens"), _Optional(_is_count)),
    },
    "model": {
        **dict.fromkeys(("experts", "top_k", "hidden", "expert_width", "layers"), _is_positive_count),
        **dict.fromkeys(("shared_width", "kv_heads", "kv_dim", "kv_tensors"), _is_count),
        "moe_layers": [_is_count],
        "latent_size": _Optional(_is_count),
        "gated": _Optional(lambda value: isinstance(value, bool)),
        "activation": _Optional(lambda value: value in ACTIVATIONS),
    },
    "chip": {  # `Chip` validates the others when it is deserialized
        **dict.fromkeys(("cube_cores", "clock_mhz", "hbm_bytes", "hbm_gbps"), _is_positive_number),
        "links": dict.fromkeys(("dispatch_latency_us", "combine_latency_us"), _is_number),
    },
    "fingerprints": dict.fromkeys(("counts", "placement"), _is_text),
    "summary": {
        **_METRICS_SCHEMA,
        **dict.fromkeys(("experts", "total_items"), _is_positive_count),
        **dict.fromkeys(("executed_items", "mismatches", "actors"), _is_count),
        **dict.fromkeys(("output_digest", "backend"), _Nullable(_is_text)),
        **dict.fromkeys(("shared_digest", "verification"), _Optional(_Nullable(_is_text))),
        **dict.fromkeys(("nodes", "executors"), _Optional(_is_count)),
        "vector_core_utilization": _is_number,
        "model_error": _is_text,
        "step_model_error": _Optional(_Nullable(_is_text)),
        "phases": _Values(_METRICS_SCHEMA),
        "host_seconds": _Values(_is_number),
        "what_if": _Nullable(dict.fromkeys(("gain", "vendor_time_us"), _is_number)),
        "rebalance": _Nullable(
            dict.fromkeys(("gain", "move_us", "moved_experts", "static_time_us"), _is_number)
        ),
        "memory": {
            **dict.fromkeys(("used_bytes", "hbm_bytes", "kv_room_tokens"), _is_number),
            "problem": _Nullable(_is_text),
        },
    },
    "notes": [_is_text],
}

REQUIRED_COLUMNS = {
    "counts": ("step", "layer", "phase", "recorded", "tokens"),
    "placement": ("from_step", "layer", "device", "slot", "expert"),
    "rebalances": ("step", "moved_experts", "move_us"),
    "cores": ("device", "core", "tiles", "busy_us", "matmul_us", "utilization"),
    "vector_cores": ("device", "core", "busy_us", "scatter_us"),
    "devices": ("device", "items", "busy_us", "matmul_us"),
    "layer_times": ("step", "layer", "tokens", "time_us", "dispatch_us"),
    "layers": ("layer", "steps", "time_us", "straggler"),
    "executed": ("step", "layer", "device", "mismatches"),
    "host_cores": ("core", "tiles", "host_cpu_s"),
}
"""The tables that every run has, with the columns that identify them."""


def find_invalid_key(record: Mapping[str, Any]) -> str | None:
    """The path of the first value that is missing or invalid, such as `summary.memory.used_bytes`."""
    return _find_invalid_path(record, _RECORD_SCHEMA, path="")


def is_table_consistent(name: str, table: pa.Table, record: Mapping[str, Any]) -> bool:
    """Whether `table` has the columns and totals of the run's table `name`. For runs without checksums."""
    required_columns = ("device", "launch", "rows") if name == "launches" else REQUIRED_COLUMNS.get(name, ())
    if not set(required_columns) <= set(table.column_names):
        return False
    summary = record["summary"]

    def sum_column(column: str) -> float:
        return float(table[column].to_numpy().sum())

    match name:
        case "counts":
            actual = table["tokens"].combine_chunks().flatten().to_numpy().sum()
            expected = summary["assignments"]
        case "layers" | "layer_times":
            actual, expected = sum_column("time_us"), summary["time_us"]
        case "cores" | "devices":
            actual = divide_or_zero(sum_column("busy_us"), sum_column("matmul_us"))
            expected = summary["core_utilization"]
        case "vector_cores":
            actual = divide_or_zero(sum_column("busy_us"), sum_column("scatter_us"))
            expected = summary["vector_core_utilization"]
        case "placement" | "launches":
            actual, expected = len(table["device"].unique()), record["settings"]["ep"]
        case "rebalances":
            actual = sum_column("move_us")
            expected = summary["rebalance"]["move_us"] if summary["rebalance"] else 0
        case "executed":
            actual, expected = len(table), summary["executed_items"]
        case _:
            return True
    return math.isclose(actual, expected)


def _find_invalid_path(value: Any, schema: Any, path: str) -> str | None:
    if isinstance(schema, _Nullable):
        return None if value is None else _find_invalid_path(value, schema.schema, path)
    if isinstance(schema, _Optional):
        return None if value is ... else _find_invalid_path(value, schema.schema, path)
    if callable(schema):
        return None if schema(value) else path
    container_type: Any = list if isinstance(schema, list) else dict
    if not isinstance(value, container_type):
        return path
    if isinstance(schema, list):
        children = [(index, element, schema[0]) for index, element in enumerate(value)]
    elif isinstance(schema, _Values):
        children = [(key, element, schema.schema) for key, element in value.items()]
    else:  # `...` stands for a missing key
        children = [(key, value.get(key, ...), key_schema) for key, key_schema in schema.items()]
    for key, child, child_schema in children:
        if invalid_path := _find_invalid_path(child, child_schema, f"{path}.{key}" if path else str(key)):
            return invalid_path
    return None
