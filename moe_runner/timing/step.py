"""Modelled time of whole steps: the MoE layers, everything around them, and the server's overhead."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from moe_common.arrays import FloatArray, IntArray
from moe_common.formatting import format_count
from moe_runner.deployment.backbone import describe_coverage_gap
from moe_runner.deployment.batches import Batches
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.workload import Workload
from moe_runner.timing.backbone import BackboneEstimator, Launch
from moe_runner.timing.components import StepPart
from moe_workloads.traces.trace import Trace

StepParts = dict[StepPart, FloatArray]
"""Microseconds [steps] of each part."""

STEP_METRICS = ("full_step_us", "tpot_us", "output_tokens_per_s_per_device")


class MoeLayerTimes(NamedTuple):
    """Means [steps] over the MoE layers of each step."""

    layer_us: FloatArray
    active_experts: FloatArray
    """Of one device."""

    @classmethod
    def from_layer_times(cls, layer_times: pd.DataFrame, device_count: int) -> "MoeLayerTimes":
        """From rows of `TraceTimes.layer_times`, whose `active_experts` cover `device_count` devices."""
        means = layer_times.groupby("step", sort=False)[["time_us", "active_experts"]].mean()
        return cls(means["time_us"].to_numpy(), means["active_experts"].to_numpy() / device_count)


def estimate_step_parts(
    deployment: Deployment,
    batches: Batches,
    moe: MoeLayerTimes,
    *,
    layers_only: bool = False,
    has_equal_requests: bool = False,
) -> StepParts:
    """The parts of each step of `batches`. `layers_only` omits the head and the draft passes.

    Unless `has_equal_requests`, as in an offline benchmark, every exchange waits for the longest requests.
    """
    model, server = deployment.model, deployment.serving.server
    parts = {part: np.zeros(len(batches.token_counts)) for part in StepPart}
    has_one_group = batches.device_count == deployment.serving.attention_tp
    attention_imbalance = 0.0 if has_equal_requests or has_one_group else server.attention_imbalance

    def add_launches(launches: list[Launch], repeat_counts: int | IntArray) -> None:
        for launch in launches:
            gap_us = server.operator_gap_us * (launch.time_us > 0)
            parts[launch.part] += repeat_counts * launch.time_us
            parts[StepPart.OVERHEAD] += repeat_counts * (
                gap_us + server.extra_vector_passes * launch.vector_us
            )
            parts[StepPart.WAITING] += repeat_counts * attention_imbalance * launch.context_us

    # Each of two microbatches launches every operator of the layers, and reads its weights.
    is_split = batches.overlaps == "microbatch"
    second_counts = is_split * (batches.group_request_counts // 2)
    first_batches = batches.resize_groups(batches.group_request_counts - second_counts)
    for launches, layer_count in BackboneEstimator(deployment, first_batches).list_layer_launches():
        add_launches(launches, layer_count)
    if is_split.any():
        second_batches = batches.resize_groups(second_counts)
        for launches, layer_count in BackboneEstimator(deployment, second_batches).list_layer_launches():
            add_launches(launches, is_split * layer_count)
    weight_us = moe.active_experts * deployment.expert_bytes / (1e3 * deployment.chip.hbm_gbps)
    moe_gap_us = (len(deployment.operators) + 2) * server.operator_gap_us  # with dispatch and combine
    moe_overhead_us = moe_gap_us + is_split * (moe_gap_us + weight_us)
    parts[StepPart.MOE] += len(model.moe_layers) * moe.layer_us
    parts[StepPart.OVERHEAD] += len(model.moe_layers) * moe_overhead_us
    if not layers_only:
        estimator = BackboneEstimator(deployment, batches)
        add_launches(estimator.list_head_launches(), 1)
        if draft_tokens := deployment.serving.draft_tokens:
            # A prefill only fills the draft layer's cache.
            draft_counts = np.where(batches.is_prefill, 1, draft_tokens)
            add_launches(estimator.list_draft_launches(), draft_counts)
            parts[StepPart.DRAFT] += draft_counts * moe.layer_us
            parts[StepPart.OVERHEAD] += draft_counts * moe_overhead_us
    parts[StepPart.CALIBRATION] = sum(parts.values()) * (get_correction_factors(deployment, batches) - 1)
    return parts


def get_correction_factors(deployment: Deployment, batches: Batches) -> FloatArray:
    """[steps]: the chip file's corrections for this server. A phase without one uses the other's."""
    factors = {
        correction.phase: correction.factor
        for correction in deployment.chip.step_corrections
        if correction.server == deployment.serving.server.name
    }
    default_factor = next(iter(factors.values()), 1.0)
    return np.where(
        batches.is_prefill, factors.get("prefill", default_factor), factors.get("decode", default_factor)
    )


def summarize_step_parts(batches: Batches, parts: Mapping[StepPart, FloatArray]) -> dict[str, Any]:
    """`STEP_METRICS`, and the mean microseconds of each part. Output tokens are those of the decode steps."""
    step_us = np.sum(list(parts.values()), axis=0)
    summary: dict[str, Any] = dict.fromkeys(STEP_METRICS) | {
        "full_step_us": float(step_us.mean()),
        "step_parts": {part.value: float(time_us.mean()) for part, time_us in parts.items()},
    }
    decode_requests = np.where(batches.is_prefill, 0, batches.request_counts)
    if output_token_count := decode_requests.sum() * (1 + batches.serving.accepted_draft_tokens):
        summary["tpot_us"] = float(decode_requests @ step_us / output_token_count)
        device_us = step_us[~batches.is_prefill].sum() * batches.device_count
        summary["output_tokens_per_s_per_device"] = float(1e6 * output_token_count / device_us)
    return summary


def summarize_whole_steps(
    workload: Workload, layer_times: pd.DataFrame, selected_device_count: int
) -> dict[str, Any]:
    """The whole-step keys of a summary, from any rows of `TraceTimes.layer_times` and its device count.

    If they cannot be computed they are None, and `step_error` gives the reason.
    """
    deployment, trace = workload.deployment, workload.trace
    step_ids = layer_times["step"].unique()
    error = describe_coverage_gap(deployment.model)
    if len(layer_times) < len(step_ids) * len(deployment.model.moe_layers):
        error = "the steps lack some MoE layers"
    if error:
        return dict.fromkeys((*STEP_METRICS, "step_parts")) | {"step_error": error}
    batches = workload.batches.select_steps(pd.Index(trace.step_ids).get_indexer(step_ids))
    parts = estimate_step_parts(
        deployment, batches, MoeLayerTimes.from_layer_times(layer_times, selected_device_count)
    )
    # Rebalancing counts the steps of all phases, so each step accounts for an equal part of the pauses.
    parts[StepPart.MOVE] += sum(period.move_us for period in workload.periods) / trace.steps
    return summarize_step_parts(batches, parts) | {"step_error": None}


def list_step_notes(deployment: Deployment, trace: Trace) -> list[str]:
    """What the whole steps and the memory of `trace` assume."""
    notes = []
    if gap := describe_coverage_gap(deployment.model):
        notes.append(f"There is no whole step, and memory lacks the weights outside the MoE layers: {gap}.")
    if trace.requests is None:
        serving = deployment.serving
        decode_tokens = format_count(1 + serving.draft_tokens, "token")
        notes.append(
            f"The trace has no request counts, so a request has {decode_tokens} of a decode step, "
            f"and {serving.context:,} of a prefill."
        )
    return notes
