"""The text of a run's summary, which the terminal, the HTML page and notebooks all show."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from moe_common.formatting import format_count
from moe_runner.reports.labels import escape_to_one_line, format_label
from moe_runner.runs.run_data import RunData
from moe_runner.runs.selection import UNKNOWN_PHASE
from moe_runner.timing.components import StepPart


def format_ms(time_us: float) -> str:
    """`time_us` in milliseconds, with three significant digits, or as an integer from 100 ms."""
    time_ms = time_us / 1e3
    if abs(time_ms) >= 100:
        return f"{time_ms:,.0f}"
    return f"{time_ms:#.3g}" if abs(time_ms) >= 1e-3 else "0"


def format_title(run: RunData) -> str:
    settings = run.settings
    return (
        f"{settings['model']} on {settings['chip']} at EP{settings['ep']}, {settings['quant']}, "
        f"{settings['placement']} placement"
    )


def format_subtitle(run: RunData) -> str:
    """The size of the run, whether its steps are generated, and its filters."""
    summary = run.summary
    layers = str(summary["layers"])
    if summary["layers"] < _count_moe_layers(run):
        layers += f" of {_count_moe_layers(run)}"
    subtitle = (
        f"{format_count(summary['steps'], 'step')} x {layers} layers x {summary['experts']} experts, "
        f"{summary['assignments']:,} assignments"
    )
    if run.workload.trace.is_generated:
        subtitle += f"; the steps are {run.workload.trace.provenance}"
    return f"{subtitle}; only {format_filters(run)}" if run.filters else subtitle


def format_filters(run: RunData) -> str:
    return escape_to_one_line(" and ".join(run.filters))


def describe_step_scope(run: RunData) -> str:
    """What `time_us / steps` covers, so that a subset of the layers is never reported as a full step."""
    summary = run.summary
    if summary["step_us"] is not None:
        return "a step"
    if summary["layers"] < _count_moe_layers(run):
        return f"a step in {summary['layers']} of the {_count_moe_layers(run)} MoE layers"
    return "a step in the traced layers only"


def describe_whole_step(summary: Mapping[str, Any]) -> str | None:
    """The step, its time per output token and its largest parts; None for a run that has no whole step."""
    if summary.get("full_step_us") is None:
        return None
    sentence = f"A whole step takes {format_ms(summary['full_step_us'])} ms"
    if summary["tpot_us"] is not None:
        sentence += (
            f", an output token {format_ms(summary['tpot_us'])} ms "
            f"({summary['output_tokens_per_s_per_device']:,.0f} tokens/s a device)"
        )
    fractions = {part: summary["step_parts"][part] / summary["full_step_us"] for part in StepPart}
    other_parts = sorted(list(StepPart)[1:], key=lambda part: -abs(fractions[part]))[:3]
    parts = [
        f"{part.description} {fractions[part]:.0%}"
        for part in (StepPart.MOE, *other_parts)
        if fractions[part]
    ]
    return f"{sentence}: {', '.join(parts)}."


def compute_step_fraction(summary: Mapping[str, Any], time_us: float) -> float:
    """`time_us` as a fraction of all the whole steps, or if there are none, of the MoE layers' time."""
    if summary.get("full_step_us") is None:
        return float(time_us / summary["time_us"])
    return float(time_us / (summary["full_step_us"] * summary["steps"]))


def name_step_scope(summary: Mapping[str, Any]) -> str:
    """What `compute_step_fraction` divides by."""
    return "the MoE layers' time" if summary.get("full_step_us") is None else "the whole step"


def build_phase_table(run: RunData) -> pd.DataFrame:
    """The main metrics as strings, for the run and for each phase."""
    phase_summaries = run.summary["phases"]
    if len(phase_summaries) > 1:
        summaries = [("all", run.summary), *phase_summaries.items()]
    elif phase_summaries and UNKNOWN_PHASE not in phase_summaries:
        summaries = list(phase_summaries.items())
    else:
        summaries = [("all", run.summary)]
    time_column = "ms/part" if run.summary["step_us"] is None else "MoE ms"
    table = pd.DataFrame(
        {
            "phase": format_label(phase),
            "steps": f"{summary['steps']:,}",
            time_column: format_ms(summary["time_us"] / summary["steps"]),
            "cores busy": f"{summary['core_utilization']:.0%}",
            "experts": f"{summary['expert_imbalance']:.2f} ({summary['uniform_expert_imbalance']:.2f})",
            "devices": f"{summary['device_imbalance']:.2f} ({summary['uniform_device_imbalance']:.2f})",
            "time": f"{summary['time_imbalance']:.2f}",
        }
        for phase, summary in summaries
    )
    if run.summary.get("full_step_us") is not None:
        table.insert(2, "ms/step", [format_ms(summary["full_step_us"]) for _, summary in summaries])
    return table


def format_phase_legend(run: RunData) -> str:
    legend = "Imbalance is max/mean over experts, devices and their time (uniform routing)."
    if run.summary["step_us"] is None:
        legend += f" ms/part is {describe_step_scope(run)}."
    return legend


def describe_what_ifs(summary: Mapping[str, Any]) -> list[str]:
    """The gains of a custom schedule and of rebalancing, where the run used them."""
    time_ms = format_ms(summary["time_us"])
    sentences = []
    if what_if := summary["what_if"]:
        gain = _describe_gain(summary, what_if["gain"], what_if["vendor_time_us"])
        sentences.append(
            f"Against the vendor's tiles and schedule, this {gain}: "
            f"{time_ms} ms against {format_ms(what_if['vendor_time_us'])} ms over the trace."
        )
    if rebalance := summary["rebalance"]:
        gain = _describe_gain(summary, rebalance["gain"], rebalance["static_time_us"])
        sentences.append(
            f"Rebalancing {gain}: {time_ms} ms, plus "
            f"{format_ms(rebalance['move_us'])} ms to move {rebalance['moved_experts']:,} experts, against "
            f"{format_ms(rebalance['static_time_us'])} ms without."
        )
    return sentences


def describe_execution(summary: Mapping[str, Any]) -> str:
    executed = f"Executed {summary['executed_items']:,} of {summary['total_items']:,} items"
    if not summary["executed_items"]:
        return f"{executed}; all were estimated."
    result = f"{summary['mismatches']:,} MISMATCHED tiles" if summary["mismatches"] else "no mismatch"
    if summary["output_digest"]:
        result += f", digest {summary['output_digest'][:12]}"
    actors = format_count(summary["actors"], "actor")
    if summary.get("nodes", 1) > 1:
        actors += f" of {summary['nodes']} nodes"
    return f"{executed} on {actors} ({summary['backend']}): {result}."


def describe_measurements(run: RunData) -> str | None:
    """The times measured on real devices against the modelled times; None without measurements."""
    executed = run.table("executed")
    if "measured_us" not in executed:
        return None
    measured = executed[executed["measured_us"] > 0]
    if measured.empty:
        return None
    median_error = (measured["kernels_us"] / measured["measured_us"] - 1).abs().median()
    return (
        f"Measured on {run.summary['backend']}: {format_ms(measured['measured_us'].sum())} ms for the "
        f"matmuls and scatter_list of {len(measured):,} items, against "
        f"{format_ms(measured['kernels_us'].sum())} ms modelled; median difference {median_error:.0%}."
    )


def list_model_errors(summary: Mapping[str, Any]) -> list[str]:
    """That of the whole step, if there is one, and that of the MoE operators."""
    errors = [summary["model_error"]]
    if step_error := summary.get("step_model_error"):
        errors.insert(0, f"the whole step: {step_error}")
    return errors


def describe_memory(summary: Mapping[str, Any]) -> str:
    memory = summary["memory"]
    status = "DOES NOT FIT" if memory["problem"] else f"{memory['kv_room_tokens']:,} KV tokens fit"
    contents = "Weights, KV and reserve" if "reserve_bytes" in memory else "Experts and buffers"
    return (
        f"{contents} take {memory['used_bytes'] / 2**30:.1f} of "
        f"{memory['hbm_bytes'] / 2**30:.0f} GiB: {status}."
    )


def _describe_gain(summary: Mapping[str, Any], gain: float, baseline_us: float) -> str:
    """`gain` is the saved fraction of `baseline_us`, the time of the MoE layers without the change."""
    if summary.get("full_step_us") is not None:
        saved_us = gain * baseline_us
        gain = saved_us / (summary["full_step_us"] * summary["steps"] + saved_us)
    return f"{'saves' if gain >= 0 else 'costs'} {abs(gain):.1%} of {name_step_scope(summary)}"


def _count_moe_layers(run: RunData) -> int:
    return len(run.record["model"]["moe_layers"])
