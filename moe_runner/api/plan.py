"""`plan`: how many devices, and what batch, serve a model within a time per output token."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from moe_common.errors import InputError
from moe_common.files import check_output_path
from moe_runner.api.options import ScenarioOptions, split_options
from moe_runner.chips.chip import Chip
from moe_runner.console import show_progress
from moe_runner.deployment.backbone import describe_coverage_gap
from moe_runner.deployment.batches import build_decode_batches
from moe_runner.deployment.deployment import Deployment, make_deployment
from moe_runner.deployment.launch_flags import format_launch_flags
from moe_runner.deployment.memory import estimate_device_memory
from moe_runner.deployment.serving import Serving
from moe_runner.deployment.slots import MAX_DEVICES
from moe_runner.placement.traffic import load_traffic
from moe_runner.reports.plan import ClusterPlan
from moe_runner.scaling.plan_space import list_device_counts, list_layouts, list_servings, sample_trace_loads
from moe_runner.scaling.planner import THROUGHPUT, search_deployments
from moe_runner.scaling.steps import DEFAULT_SKEW, ExpertLayout, ExpertLoads, generate_default_loads
from moe_runner.timing.accuracy import describe_step_error
from moe_workloads.loading import ReadOptions, TraceSources, list_source_paths
from moe_workloads.models import Model, get_model_path
from moe_workloads.traces.phases import compute_phase_key


def plan(
    traces: TraceSources | None = None,
    *,
    model: str | Path | Model,
    tpot_ms: float,
    chip: str | Path | Chip = "950pr",
    quant: str | None = None,
    max_devices: int = MAX_DEVICES,
    ep: int | None = None,
    placement: str = "eplb",
    redundant: int | str | None = None,
    html: str | Path | None = None,
    force: bool = False,
    **options: Unpack[ScenarioOptions],
) -> ClusterPlan:
    """Find the decode deployment with the most output tokens per device within `tpot_ms` a token.

    `ep`, `redundant`, `attention_tp` and `draft_tokens` are searched unless given. `traces` supply the
    routing's skew. If nothing meets the target, the result's `best` is None.
    """
    serving_options, read_options = split_options(options)
    if not 0 < tpot_ms < math.inf:
        raise InputError(f"--tpot-ms {tpot_ms} is out of range; give milliseconds above 0")
    if html is not None:
        check_output_path(html, force, [*list_source_paths(traces), get_model_path(model), chip])
    deployment = make_deployment(model, chip, quant)
    if gap := describe_coverage_gap(deployment.model):
        raise InputError(f"plan needs the whole step, but {gap}; describe it in a TOML file")
    servings = list_servings(deployment.model, deployment.chip, **serving_options)
    deployment = replace(deployment, serving=servings[0])
    device_counts = list_device_counts(deployment.model, deployment.chip, ep, max_devices)
    device_counts = [count for count in device_counts if count % servings[0].attention_tp == 0]
    if not device_counts:
        servings[0].check_device_count(ep or max_devices)
    loads, notes = _load_routing(traces, deployment.model, read_options)
    layouts = list_layouts(loads, placement, device_counts or [ep or max_devices], redundant)
    with show_progress("Planning", len(layouts), unit="layouts") as advance_progress:
        candidates = search_deployments(deployment, layouts, servings, tpot_ms, advance_progress)

    best, closest = _select_points(candidates)
    result = ClusterPlan(
        settings=_collect_settings(deployment, tpot_ms, placement),
        candidates=candidates,
        best=best,
        closest=closest,
        launch_flags=_format_flags(deployment, best, placement) if best else None,
        model_error=describe_step_error(deployment, "decode"),
        notes=(*notes, *_list_assumptions(servings), *deployment.notes),
        memory_error=_describe_memory_error(deployment, layouts, servings) if candidates.empty else None,
    )
    if html is not None:
        from moe_runner.reports.page import render_plan_page, write_page

        write_page(render_plan_page(result), html, force)
    return result


def _load_routing(
    traces: TraceSources | None, model: Model, read_options: ReadOptions
) -> tuple[ExpertLoads, list[str]]:
    if compute_phase_key(read_options.get("phase") or "") == "prefill":
        raise InputError(
            "--phase prefill has no time per output token; use sweep or estimate-step for prefill"
        )
    if read_options.get("batch") is not None:
        raise InputError("plan searches the batch; omit --batch")
    if traces is None:
        note = (
            f"No trace: expert loads are log-normal with a deviation of {DEFAULT_SKEW}, which fits published "
            "deployments. Recorded traffic can be twice as skewed; pass your own."
        )
        return generate_default_loads(model.experts, "eplb"), [note]
    traffic = load_traffic(traces, model, 0, read_options).select_phase("decode")
    notes = list(traffic.trace.notes)
    if traffic.source.steps == 1:
        notes.append(
            "The trace has one step or sum, so the placement is evaluated on the loads it was fitted to."
        )
    return sample_trace_loads(traffic), notes


def _select_points(candidates: pd.DataFrame) -> tuple[dict[Any, Any] | None, dict[Any, Any] | None]:
    """(The best candidate, None), or if none meets the target, (None, the fastest)."""
    rows = candidates.to_dict("records")
    if meeting_rows := [row for row in rows if row["meets_target"]]:
        return max(meeting_rows, key=lambda row: row[THROUGHPUT]), None
    return None, min(rows, key=lambda row: row["tpot_ms"], default=None)


def _format_flags(deployment: Deployment, point: dict[str, Any], policy: str) -> str:
    serving = replace(
        deployment.serving, attention_tp=point["attention_tp"], draft_tokens=point["draft_tokens"]
    )
    uses_eplb = point["redundant"] > 0 or (policy == "eplb" and point["ep"] > 1)
    return format_launch_flags(
        replace(deployment, serving=serving), point["ep"], point["requests"], point["redundant"], uses_eplb
    )


def _describe_memory_error(
    deployment: Deployment, layouts: list[ExpertLayout], servings: list[Serving]
) -> str:
    """For one request on the configuration that needs the least memory."""
    errors = {}
    for layout in layouts:
        for serving in servings:
            if layout.device_count % serving.attention_tp == 0:
                batches = build_decode_batches(serving, layout.device_count, 1)
                memory = estimate_device_memory(
                    replace(deployment, serving=serving), layout.slot_count, batches, deployment.model.top_k
                )
                errors[memory.used_bytes] = (
                    f"With {layout.device_count} devices and one request, {memory.capacity_error}."
                )
    return errors[min(errors)]


def _collect_settings(deployment: Deployment, tpot_ms: float, policy: str) -> dict[str, Any]:
    serving = deployment.serving
    return {
        "model": deployment.model.name,
        "chip": deployment.chip.name,
        "quant": deployment.mode.name,
        "server": serving.server.name,
        "context": serving.context,
        "kv_quant": serving.kv_quant,
        "placement": policy,
        "tpot_ms": float(tpot_ms),
    }


def _list_assumptions(servings: list[Serving]) -> list[str]:
    notes = ["The plan is for decode alone; prefill needs further devices, or slows these."]
    accepted_counts = {
        serving.draft_tokens: serving.accepted_draft_tokens for serving in servings if serving.draft_tokens
    }
    if accepted_counts:
        rates = ", ".join(f"{accepted:g} of {count}" for count, accepted in accepted_counts.items())
        notes.append(f"Accepted draft tokens are assumed: {rates}.")
    return notes
