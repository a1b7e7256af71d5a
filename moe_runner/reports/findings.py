"""Findings: sentences on where a run loses time and what to try, computed from its tables."""

from collections.abc import Mapping
from typing import Any

from moe_common.formatting import format_ranges
from moe_runner.deployment.operators import select_matmuls
from moe_runner.reports.labels import format_label
from moe_runner.reports.stragglers import describe_straggler
from moe_runner.reports.summary_text import (
    compute_step_fraction,
    describe_step_scope,
    describe_what_ifs,
    format_ms,
    name_step_scope,
)
from moe_runner.runs.run_data import RunData
from moe_runner.timing.components import TimeComponent

_LOW_UTILIZATION = 0.8
_ADVICE = {
    TimeComponent.PADDING: "Groups are small against the cube's 16 rows: try a larger --batch.",
    TimeComponent.MEMORY: "Cores wait for weights: try a narrower --quant, or a larger --ep or --batch.",
    TimeComponent.VECTOR: "Scaling and activation stall the cube: try another --quant.",
    TimeComponent.LAST_WAVE: "Tiles do not fill the cores: try --scheduler balanced or a smaller --tile.",
    TimeComponent.WAITING: "Try the place command, with redundant experts if memory allows.",
    TimeComponent.COMMUNICATION: "That is mostly transfer time: try a narrower --quant or another --ep.",
    TimeComponent.LAUNCH: "Only more work for each launch helps: try a larger --batch or a smaller --ep.",
}
"""For each component that is a loss, which is all but `COMPUTE`."""


def list_findings(run: RunData) -> list[str]:
    if not run.summary["assignments"]:
        return ["No tokens reach these experts: every core is idle, and the time is all overhead."]
    layer_times = run.table("layer_times")
    findings = [
        _describe_imbalance_cost(run),
        _describe_largest_loss(run, pair_count=len(layer_times)),
        _describe_core_utilization(run),
        describe_straggler(run, layer_times),
        _compare_with_uniform_routing(run),
        *describe_what_ifs(run.summary),
    ]
    return [finding for finding in findings if finding]


def _describe_imbalance_cost(run: RunData) -> str:
    if run.settings["ep"] == 1:
        return "With one device, imbalance between devices costs nothing."
    summary = run.summary
    scope = describe_step_scope(run)
    if len(summary["phases"]) > 1:
        phase_costs = [
            f"{format_label(phase)} {_format_imbalance_ms(phase_summary)} ms"
            for phase, phase_summary in summary["phases"].items()
        ]
        scope += f" ({', '.join(phase_costs)})"
    step_ms = format_ms(summary.get("full_step_us") or summary["time_us"] / summary["steps"])
    saving = compute_step_fraction(summary, summary["time_us"] - summary["balanced_us"])
    return (
        f"Imbalance costs {_format_imbalance_ms(summary)} ms of {step_ms} ms {scope}: "
        f"equally busy devices would save {saving:.1%} of {name_step_scope(summary)}."
    )


def _format_imbalance_ms(summary: Mapping[str, Any]) -> str:
    """The time per step that balanced devices would save."""
    return format_ms((summary["time_us"] - summary["balanced_us"]) / summary["steps"])


def _describe_largest_loss(run: RunData, pair_count: int) -> str:
    breakdown = run.summary["breakdown"]
    largest, second = sorted(_ADVICE, key=lambda component: breakdown[component], reverse=True)[:2]
    if largest is TimeComponent.COMMUNICATION:
        advice = _select_communication_advice(run, pair_count)
    else:
        advice = _ADVICE[largest]
    return (
        f"The largest loss is {largest.description}, {breakdown[largest]:.0%} of core time, "
        f"then {second.description}, {breakdown[second]:.0%}; "
        f"useful compute is {breakdown[TimeComponent.COMPUTE]:.1%}. {advice}"
    )


def _select_communication_advice(run: RunData, pair_count: int) -> str:
    """Advice for the dominant cause of communication time in `pair_count` (step, layer) pairs."""
    summary = run.summary
    breakdown = summary["breakdown"]
    links = run.record["chip"]["links"]
    dominant_fraction = breakdown[TimeComponent.COMMUNICATION] / 2
    latency_us = pair_count * (links["dispatch_latency_us"] + links["combine_latency_us"])
    if latency_us / summary["time_us"] > dominant_fraction:
        return "That communication is mostly fixed latency: try a larger --batch or fewer devices."
    # The cost of imbalance, less the waiting, is the busiest device's extra traffic.
    imbalance_fraction = 1 - summary["balanced_us"] / summary["time_us"]
    if imbalance_fraction - breakdown[TimeComponent.WAITING] > dominant_fraction:
        return f"Most of that communication comes from imbalance. {_ADVICE[TimeComponent.WAITING]}"
    return _ADVICE[TimeComponent.COMMUNICATION]


def _describe_core_utilization(run: RunData) -> str:
    summary = run.summary
    cores = run.table("cores")
    sums = cores.groupby("core")[["busy_us", "matmul_us"]].sum()
    utilization = sums["busy_us"] / sums["matmul_us"]
    underused = utilization[utilization < utilization.max() / 2]
    sentence = f"Cube cores are busy for {summary['core_utilization']:.0%} of their matmuls"
    if len(underused):
        sentence += f"; cores {format_ranges(underused.index)} for only {underused.mean():.0%}"
    if summary["core_utilization"] < _LOW_UTILIZATION:
        matmuls_per_work_item = len(select_matmuls(run.workload.deployment.operators))
        tiles_per_matmul = cores["tiles"].sum() / (summary["total_items"] * matmuls_per_work_item)
        sentence += f", as a matmul averages {tiles_per_matmul:,.0f} tiles for {len(utilization)} cores"
    return (
        f"{sentence}. Padding is {summary['padded_row_share']:.0%} of the rows and "
        f"{summary['breakdown'][TimeComponent.PADDING]:.1%} of the time."
    )


def _compare_with_uniform_routing(run: RunData) -> str | None:
    if run.settings["ep"] == 1:
        return None
    summary = run.summary
    return (
        f"The busiest device gets {summary['device_imbalance']:.2f}x the mean tokens, where uniform routing "
        f"would give {summary['uniform_device_imbalance']:.2f}x by chance; the slowest takes "
        f"{summary['time_imbalance']:.2f}x the mean time."
    )
