"""Searches deployments for the most output tokens per device within a time per output token.

The MoE layers are costly to estimate, so the search interpolates them between a few batch sizes. Every
candidate that it returns is then estimated exactly, as `estimate-step` would.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from moe_common.arrays import IntArray
from moe_runner.deployment.batches import build_decode_batches
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.memory import GIB, estimate_device_memory
from moe_runner.deployment.serving import Serving
from moe_runner.scaling.step_table import StepSpec, estimate_spec
from moe_runner.scaling.steps import ExpertLayout, estimate_moe_layers
from moe_runner.timing.components import StepPart
from moe_runner.timing.exchange import MAX_KERNEL_TOKENS
from moe_runner.timing.step import MoeLayerTimes, estimate_step_parts, summarize_step_parts

PLAN_COLUMNS = {
    "ep": "Devices",
    "attention_tp": "Devices that serve the same requests",
    "requests": "Requests that are decoded at once, over all devices",
    "redundant": "Slots beyond one for each expert, per layer",
    "draft_tokens": "Draft tokens of each request and step",
    "full_step_ms": "Modelled time of a whole step",
    "tpot_ms": "Time per output token: full_step_ms / (1 + accepted draft tokens)",
    "output_tokens_per_s_per_device": "requests / tpot_ms / ep, per second",
    "memory_gib": "All memory of one device, the reserve included",
    "moe_ms": "The MoE layers' part of full_step_ms",
    "largest_part": "The part of the step that takes longest",
    "limit": "What more requests would exceed: memory, the dispatch kernels' batch limit, or else latency",
    "meets_target": "Whether tpot_ms is within the target",
    "on_frontier": "Whether no other candidate has both a lower tpot_ms and more tokens per device",
}
THROUGHPUT = "output_tokens_per_s_per_device"

_REQUEST_GRID_SIZE = 32
_REFINED_CONFIGURATION_COUNT = 6
_FRONTIER_POINT_COUNT = 12
_CURVE_WORK_ITEM_COUNT = 512
"""Estimated for each batch size of a `MoeCurve`."""


class Configuration(NamedTuple):
    """A deployment without its request count."""

    deployment: Deployment
    layout: ExpertLayout
    max_group_requests: int
    """Of one attention group; `limit` names the cause."""
    limit: str

    @property
    def group_count(self) -> int:
        return self.layout.device_count // self.deployment.serving.attention_tp


@dataclass(frozen=True)
class MoeCurve:
    """The mean MoE layer of one layout, at ascending `token_counts`."""

    token_counts: IntArray
    times: MoeLayerTimes

    def interpolate(self, token_counts: IntArray) -> MoeLayerTimes:
        return MoeLayerTimes(*(np.interp(token_counts, self.token_counts, values) for values in self.times))


def search_deployments(
    deployment: Deployment,
    layouts: Sequence[ExpertLayout],
    servings: Sequence[Serving],
    tpot_ms: float,
    advance_progress: Callable[[float], None] = lambda layout_count: None,
) -> pd.DataFrame:
    """Rows of `PLAN_COLUMNS` that fit in memory, by ascending `tpot_ms`; none if nothing fits.

    They are the frontier, the best point of each device count, and the runners-up.
    """
    configurations: list[Configuration] = []
    scans = []
    for device_count in sorted({layout.device_count for layout in layouts}):
        same_size_layouts = [layout for layout in layouts if layout.device_count == device_count]
        for configuration, scan in _scan_device_count(deployment, same_size_layouts, servings):
            scans.append(scan | {"configuration": np.full(len(scan["tpot_ms"]), len(configurations))})
            configurations.append(configuration)
        advance_progress(len(same_size_layouts))
    if not scans:
        return pd.DataFrame(columns=list(PLAN_COLUMNS))
    points = pd.DataFrame({name: np.concatenate([scan[name] for scan in scans]) for name in scans[0]})

    rows = []
    for point in _select_frontier(points).to_dict("records"):
        rows.append(_estimate_candidate(configurations[point["configuration"]], point["group_requests"]))
    for index, group_requests in _select_target_points(points, tpot_ms).items():
        rows.append(_maximize_requests(configurations[index], group_requests, tpot_ms))
    table = pd.DataFrame([row for row in rows if row], columns=list(PLAN_COLUMNS))
    table = table.drop_duplicates(list(PLAN_COLUMNS)[:5]).sort_values("tpot_ms", ignore_index=True)
    return table.assign(meets_target=table["tpot_ms"] <= tpot_ms, on_frontier=_is_on_frontier(table))


def _scan_device_count(
    deployment: Deployment, layouts: Sequence[ExpertLayout], servings: Sequence[Serving]
) -> Iterator[tuple[Configuration, dict[str, Any]]]:
    """Each configuration that fits, with its interpolated metrics on a grid of request counts."""
    device_count = layouts[0].device_count
    curves: dict[int, MoeCurve] = {}
    for serving in servings:
        if device_count % serving.attention_tp:
            continue
        configurations = [
            _build_configuration(replace(deployment, serving=serving), layout) for layout in layouts
        ]
        configurations = [
            configuration for configuration in configurations if configuration.max_group_requests
        ]
        if not configurations:
            continue
        grids = [_build_grid(configuration.max_group_requests) for configuration in configurations]
        batches = build_decode_batches(
            serving, device_count, np.concatenate(grids) * configurations[0].group_count
        )
        boundaries = np.cumsum([len(grid) for grid in grids])[:-1]
        moe_times = []
        for configuration, token_counts in zip(
            configurations, np.split(batches.token_counts, boundaries), strict=True
        ):
            layout = configuration.layout
            if layout.redundant_count not in curves:
                curves[layout.redundant_count] = _estimate_moe_curve(deployment, layout)
            moe_times.append(curves[layout.redundant_count].interpolate(token_counts))
        # One call for all layouts, since everything but the MoE layers is the same.
        parts = estimate_step_parts(
            configurations[0].deployment, batches, MoeLayerTimes(*np.hstack(moe_times))
        )
        all_tpot_ms = sum(parts.values()) / (1e3 * (1 + serving.accepted_draft_tokens))
        for configuration, grid, tpot_ms in zip(
            configurations, grids, np.split(all_tpot_ms, boundaries), strict=True
        ):
            throughput = 1e3 * grid / (tpot_ms * serving.attention_tp)
            ep = np.full(len(grid), device_count)
            yield (
                configuration,
                {"ep": ep, "group_requests": grid, "tpot_ms": tpot_ms, THROUGHPUT: throughput},
            )


def _build_configuration(deployment: Deployment, layout: ExpertLayout) -> Configuration:
    serving, device_count = deployment.serving, layout.device_count
    group_count = device_count // serving.attention_tp

    def estimate_free_bytes(group_requests: int) -> int:
        batches = build_decode_batches(serving, device_count, group_requests * group_count)
        balanced_row_count = int(batches.token_counts[0]) * deployment.model.top_k // device_count
        return estimate_device_memory(deployment, layout.slot_count, batches, balanced_row_count).free_bytes

    batch_limit = MAX_KERNEL_TOKENS * serving.attention_tp // (1 + serving.draft_tokens)
    free_bytes, final_free_bytes = estimate_free_bytes(0), estimate_free_bytes(batch_limit)
    if final_free_bytes >= 0:
        return Configuration(deployment, layout, batch_limit, "batch limit")
    memory_limit = (
        max(free_bytes, 0) * batch_limit // (free_bytes - final_free_bytes)
    )  # memory is linear in requests
    return Configuration(deployment, layout, memory_limit, "memory")


def _build_grid(max_count: int) -> IntArray:
    return np.unique(np.geomspace(1, max_count, _REQUEST_GRID_SIZE).round().astype(np.int64))


def _estimate_moe_curve(deployment: Deployment, layout: ExpertLayout) -> MoeCurve:
    """At powers of two, whose sampled routing all layouts share, up to the kernels' batch limit."""
    layout = replace(layout, max_layer_count=max(_CURVE_WORK_ITEM_COUNT // layout.device_count, 3))
    max_token_count = MAX_KERNEL_TOKENS * layout.device_count
    exponents = np.arange(max(layout.device_count.bit_length() - 5, 0), math.ceil(math.log2(max_token_count)))
    token_counts = np.append(2**exponents, max_token_count)
    serving = replace(deployment.serving, attention_tp=1, draft_tokens=0)
    batches = build_decode_batches(serving, layout.device_count, token_counts)
    return MoeCurve(
        token_counts, estimate_moe_layers(replace(deployment, serving=serving), layout, batches)[0]
    )


def _is_on_frontier(points: pd.DataFrame) -> pd.Series:
    """`points` are in ascending order of `tpot_ms`."""
    return points[THROUGHPUT] > points[THROUGHPUT].cummax().shift(fill_value=0)


def _select_frontier(points: pd.DataFrame) -> pd.DataFrame:
    """Points of the frontier, from its lowest latency to its highest, in equal ratios."""
    points = points.sort_values("tpot_ms")
    frontier = points[_is_on_frontier(points)]
    tpot_ms = frontier["tpot_ms"].to_numpy()
    indices = np.searchsorted(
        tpot_ms, np.geomspace(tpot_ms[0], tpot_ms[-1], _FRONTIER_POINT_COUNT), side="right"
    )
    return frontier.iloc[np.unique(np.maximum(indices - 1, 0))]


def _select_target_points(points: pd.DataFrame, tpot_ms: float) -> dict[int, int]:
    """Configuration -> group requests at the target: for the best ones, and the best of each device count."""
    rows = []
    for index, scan in points.groupby("configuration"):
        if scan["tpot_ms"].iloc[0] <= tpot_ms:
            sorted_tpot_ms = scan["tpot_ms"].cummax()
            group_requests = int(np.interp(tpot_ms, sorted_tpot_ms, scan["group_requests"]))
            throughput = np.interp(group_requests, scan["group_requests"], scan[THROUGHPUT])
            rows.append((index, scan["ep"].iloc[0], group_requests, throughput))
    targets = pd.DataFrame(rows, columns=["configuration", "ep", "group_requests", THROUGHPUT])
    targets = targets.sort_values(THROUGHPUT, ascending=False)
    selected = pd.concat([targets.head(_REFINED_CONFIGURATION_COUNT), targets.drop_duplicates("ep")])
    return dict(zip(selected["configuration"], selected["group_requests"], strict=True))


def _maximize_requests(
    configuration: Configuration, group_requests: int, tpot_ms: float
) -> dict[str, Any] | None:
    """The candidate with the most requests within `tpot_ms`, by bisection around `group_requests`."""
    best = None
    low, high = 0, configuration.max_group_requests + 1  # `low` meets the target, and `high` does not
    step = 1
    while high - low > 1:
        if not low < group_requests < high:
            group_requests = (low + high) // 2
        candidate = _estimate_candidate(configuration, group_requests)
        if candidate and candidate["tpot_ms"] <= tpot_ms:
            best, low = candidate, group_requests
            group_requests += step
        else:
            high = group_requests
            group_requests -= step
        step *= 2
    return best


def _estimate_candidate(configuration: Configuration, group_requests: int) -> dict[str, Any] | None:
    """A row of `PLAN_COLUMNS`. If imbalance makes its buffers too large, one with fewer requests, or None."""
    deployment, layout = configuration.deployment, configuration.layout
    serving = deployment.serving
    is_at_limit = group_requests == configuration.max_group_requests
    batches = build_decode_batches(serving, layout.device_count, group_requests * configuration.group_count)
    estimate = estimate_spec(StepSpec(deployment, layout, batches, layers_only=False))
    if estimate.memory.capacity_error:
        smaller = configuration._replace(max_group_requests=group_requests * 98 // 100, limit="memory")
        return (
            _estimate_candidate(smaller, smaller.max_group_requests) if smaller.max_group_requests else None
        )
    assert estimate.parts is not None
    summary = summarize_step_parts(batches, estimate.parts)
    return {
        "ep": layout.device_count,
        "attention_tp": serving.attention_tp,
        "requests": int(batches.request_counts[0]),
        "redundant": layout.redundant_count,
        "draft_tokens": serving.draft_tokens,
        "full_step_ms": summary["full_step_us"] / 1e3,
        "tpot_ms": summary["tpot_us"] / 1e3,
        THROUGHPUT: summary[THROUGHPUT],
        "memory_gib": estimate.memory.used_bytes / GIB,
        "moe_ms": summary["step_parts"][StepPart.MOE] / 1e3,
        "largest_part": max(summary["step_parts"], key=summary["step_parts"].get),
        "limit": configuration.limit if is_at_limit else "latency",
    }
