"""Tables of deployments, as `estimate-step` and `calibrate` read them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from moe_common.errors import InputError, check_choice, prefix_errors
from moe_runner.chips.chip import Chip, load_chip
from moe_runner.deployment.backbone import describe_coverage_gap
from moe_runner.deployment.batches import Batches
from moe_runner.deployment.deployment import Deployment, make_deployment
from moe_runner.deployment.memory import Memory, estimate_device_memory
from moe_runner.deployment.serving import MAX_CONTEXT, OVERLAPS, ServingOptions, make_serving
from moe_runner.deployment.slots import MAX_DEVICES, MAX_REDUNDANT
from moe_runner.scaling.steps import (
    ROUTINGS,
    ExpertLayout,
    estimate_moe_layers,
    generate_default_loads,
    move_shared_expert,
)
from moe_runner.timing.step import MoeLayerTimes, StepParts, estimate_step_parts
from moe_workloads.file_io.columns import Table
from moe_workloads.limits import MAX_STEP_TOKENS
from moe_workloads.models import load_model

STEP_COLUMNS = ("model", "ep", "requests")
"""The required columns, with `chip` unless an option gives it."""
_INTEGER_RANGES = {
    "ep": (1, MAX_DEVICES),
    "attention_tp": (1, MAX_DEVICES),
    "requests": (1, MAX_STEP_TOKENS),
    "context": (1, MAX_CONTEXT),
    "draft_tokens": (0, MAX_STEP_TOKENS),
    "redundant": (0, MAX_REDUNDANT),
    "shared_expert_devices": (0, MAX_DEVICES),
}
_TEXT_COLUMNS = (
    "model",
    "chip",
    "server",
    "phase",
    "quant",
    "kv_quant",
    "routing",
    "overlap",
    "scope",
    "notes",
)
_NOTE_SETTING = re.compile(r"\b(o_proj_tp|dense_tp|lm_head_tp)\s*=\s*([^;,\s]*)", re.IGNORECASE)


@dataclass(frozen=True)
class StepSpec:
    """One row of a table."""

    deployment: Deployment
    layout: ExpertLayout
    batches: Batches
    """Of one step."""
    layers_only: bool

    @property
    def phase(self) -> str:
        return "prefill" if self.batches.is_prefill[0] else "decode"


@dataclass(frozen=True)
class StepEstimate:
    parts: StepParts | None
    """None if the model's attention is not covered."""
    memory: Memory

    @property
    def step_ms(self) -> float:
        return np.nan if self.parts is None else float(np.sum(list(self.parts.values()))) / 1e3


def estimate_spec(spec: StepSpec) -> StepEstimate:
    moe, row_counts = estimate_moe_layers(spec.deployment, spec.layout, spec.batches)
    deployment = move_shared_expert(spec.deployment, spec.layout)
    memory = estimate_device_memory(deployment, spec.layout.slot_count, spec.batches, int(row_counts[0]))
    if describe_coverage_gap(deployment.model):
        return StepEstimate(None, memory)
    return StepEstimate(estimate_spec_parts(spec, moe), memory)


def estimate_spec_parts(spec: StepSpec, moe: MoeLayerTimes) -> StepParts:
    deployment = move_shared_expert(spec.deployment, spec.layout)
    is_benchmark = spec.layout.routing == "uniform"
    return estimate_step_parts(
        deployment, spec.batches, moe, layers_only=spec.layers_only, has_equal_requests=is_benchmark
    )


def read_step_specs(table: Table, chip: str | Path | Chip | None = None) -> list[StepSpec]:
    """A spec for each row. `chip` overrides the column of that name."""
    columns: dict[str, list[Any]] = {
        column: table.read_strings(column) for column in _TEXT_COLUMNS if column in table
    }
    for column, (low, high) in _INTEGER_RANGES.items():
        if column in table:
            is_read = ~np.isnan(table.read_floats(column)) | (column in STEP_COLUMNS)
            values = np.full(len(table), None)
            values[is_read] = table.select_rows(is_read).read_integers(column, low, high).tolist()
            columns[column] = values.tolist()
    loaders: dict[str, Callable[[Any], Any]] = {"model": cache(load_model), "chip": cache(load_chip)}
    specs = []
    for row_index in range(len(table)):
        cells = {
            column: values[row_index]
            for column, values in columns.items()
            if values[row_index] not in (None, "")
        }
        with prefix_errors(table.describe_location(row_index)):
            if chip:
                cells["chip"] = chip
            for column, load in loaders.items():
                if column not in cells:
                    raise InputError(f"{column} is blank; give a preset or a file")
                cells[column] = load(cells[column])
            specs.append(_build_spec(cells))
    return specs


def _build_spec(cells: dict[str, Any]) -> StepSpec:
    """`cells` are those of a row that are not blank."""

    def read_choice(column: str, choices: tuple[str, ...], default: str) -> str:
        value = str(cells.get(column, default)).lower()
        check_choice(column, value, choices)
        return value

    is_prefill = read_choice("phase", ("decode", "prefill"), "decode") == "prefill"
    serving = make_serving(**{name: cells.get(name) for name in ServingOptions.__annotations__})
    server = serving.server
    overlap = read_choice(
        "overlap", OVERLAPS, server.prefill_overlap if is_prefill else server.decode_overlap
    )
    settings = _parse_note_settings(cells.get("notes", ""))
    server = replace(
        server,
        decode_overlap=overlap,
        prefill_overlap=overlap,
        lm_head_tp=settings.get("lm_head_tp", server.lm_head_tp),
    )
    serving = replace(
        serving, server=server, output_tp=settings.get("o_proj_tp", 1), dense_tp=settings.get("dense_tp", 1)
    )
    deployment = make_deployment(cells["model"], cells["chip"], cells.get("quant"), serving=serving)

    device_count, shared_device_count = cells["ep"], cells.get("shared_expert_devices", 0)
    serving.check_device_count(device_count)
    if shared_device_count >= device_count:
        raise InputError(
            f"shared_expert_devices {shared_device_count} leaves none of the {device_count} devices of ep"
        )
    expert_count = deployment.model.experts
    redundant_count = cells.get("redundant", -expert_count % (device_count - shared_device_count))
    routing = read_choice("routing", ROUTINGS, "eplb" if redundant_count else "contiguous")
    layout = ExpertLayout(
        generate_default_loads(expert_count, routing),
        routing,
        device_count,
        redundant_count,
        shared_device_count,
    )
    token_count = cells["requests"] * (serving.context if is_prefill else 1 + serving.draft_tokens)
    batches = Batches(
        np.array([cells["requests"]]), np.array([token_count]), np.array([is_prefill]), device_count, serving
    )
    return StepSpec(deployment, layout, batches, read_choice("scope", ("step", "layers"), "step") == "layers")


def _parse_note_settings(notes: str) -> dict[str, int]:
    """The parallelism that `notes` states, as in `o_proj_tp=4;lm_head_tp=16`. Other text is ignored."""
    settings = {}
    for name, value in _NOTE_SETTING.findall(notes):
        if not re.fullmatch(r"[1-9][0-9]{0,2}", value):
            raise InputError(f"notes has {name}={value}; give a device count from 1")
        settings[name.lower()] = int(value)
    return settings
