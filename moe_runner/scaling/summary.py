"""Summarizes a sweep's table: the best points, where scaling stops, and overviews for a terminal."""

import pandas as pd

from moe_runner.placement.phases import format_phase
from moe_runner.scaling.columns import EXECUTION_COLUMNS, EXECUTION_KEY, ROW_KEY
from moe_runner.timing.components import TimeComponent


def list_sweep_findings(table: pd.DataFrame) -> list[str]:
    """The points of each phase are ranked separately."""
    points = table[table["feasible"]].drop_duplicates(ROW_KEY).sort_values("ep", kind="stable")
    if points.empty:
        return ["No point of this sweep can run."]
    return [
        format_phase_prefix(str(phase), table) + finding
        for phase, phase_points in points.groupby("phase")
        for finding in _list_phase_findings(phase_points, _has_multiple_series(table))
    ]


def describe_infeasible_points(table: pd.DataFrame) -> list[str]:
    """A line for each infeasible row, or one for a point that has the same reason in every phase."""
    show_series = _has_multiple_series(table)
    varies_by_phase = table.groupby(["series", "ep"])["reason"].transform("nunique") > 1
    prefixes = (table["phase"].map(format_phase) + ": ").where(varies_by_phase, "")
    lines = [
        f"{row.prefix}EP{row.ep}{_format_series_suffix(row.series, show_series)} cannot run: {row.reason}."
        for row in table.assign(prefix=prefixes)[~table["feasible"]].itertuples()
    ]
    return list(dict.fromkeys(lines))


def build_overview_tables(table: pd.DataFrame) -> list[pd.DataFrame]:
    """The feasible points in tables narrow enough for a terminal: modelled metrics, then measured ones."""
    feasible_rows = table[table["feasible"]]
    if feasible_rows.empty:
        return []
    key_columns = ["series", "ep"] if _has_multiple_series(table) else ["ep"]
    points = feasible_rows.drop_duplicates(ROW_KEY)
    overview = points[key_columns].assign(**_build_metric_columns(points))
    if table["phase"].nunique() > 1:
        overview.insert(0, "phase", points["phase"].map(format_phase))
    if "actors" not in table:
        return [overview]
    executions = feasible_rows[[*key_columns, *EXECUTION_COLUMNS]].drop_duplicates(
        key_columns + EXECUTION_KEY
    )
    return [overview, executions.assign(output_digest=executions["output_digest"].str[:12])]


def compute_device_us_per_token(points: pd.DataFrame) -> pd.Series:
    """Time of all devices for one token in one traced layer. It ranks points that lack tokens per second."""
    return points["layer_us"] * points["ep"] * (points["steps"] / points["tokens"]).astype(float)


def compute_whole_step_throughput(points: pd.DataFrame) -> pd.Series:
    """Tokens per second and device: output tokens in decode, and prompt tokens in prefill."""
    step_tokens = (points["tokens"] / points["steps"]).astype(float)
    return points["output_tokens_per_s_per_device"].fillna(
        1e6 * step_tokens / (points["full_step_us"] * points["ep"])
    )


def format_phase_prefix(phase: str, table: pd.DataFrame) -> str:
    return f"{format_phase(phase)}: " if table["phase"].nunique() > 1 else ""


def _build_metric_columns(points: pd.DataFrame) -> dict[str, pd.Series]:
    columns = {"batch": points["batch"]}
    if points["full_step_us"].notna().all():
        columns["full_step_ms"] = points["full_step_us"] / 1e3
        if points["tpot_us"].notna().any():
            columns["tpot_ms"] = points["tpot_us"] / 1e3
        columns["tokens/s/device"] = compute_whole_step_throughput(points).round().astype("Int64")
        columns["moe_ms"] = points["step_us"] / 1e3
        columns["balanced_ms"] = points["balanced_step_us"] / 1e3
    elif points["step_us"].notna().any():
        columns["step_ms"] = points["step_us"] / 1e3
        columns["balanced_ms"] = points["balanced_step_us"] / 1e3
        columns["tokens/s/device"] = points["tokens_per_s_per_device"].round().astype("Int64")
    if points["step_us"].isna().any():
        columns["layer_us"] = points["layer_us"]
        columns["balanced_layer_us"] = points["balanced_layer_us"]
        columns["device_us/token/layer"] = compute_device_us_per_token(points)
    fraction_columns = {
        "efficiency": "scaling_efficiency",
        "compute": "compute_share",
        "memory": "memory_share",
        "waiting": "waiting_share",
        "comm": "communication_share",
    }
    if points["move_share"].any():
        fraction_columns["moves"] = "move_share"
    columns |= {name: points[column].map("{:.0%}".format) for name, column in fraction_columns.items()}
    return columns | {"GiB": points["memory_gib"]}


def _list_phase_findings(points: pd.DataFrame, show_series: bool) -> list[str]:
    """`points` are the feasible rows of one phase, in ascending order of ep."""
    if points["full_step_us"].notna().all():
        points = points.assign(
            latency=points["full_step_us"], device_us=1e6 / compute_whole_step_throughput(points)
        )
    else:
        points = points.assign(latency=points["layer_us"], device_us=compute_device_us_per_token(points))

    def describe_best_point(column: str) -> str:
        best = points.sort_values(column, kind="stable").iloc[0]
        if pd.notna(best["full_step_us"]):
            tpot = "" if pd.isna(best["tpot_us"]) else f", {best['tpot_us'] / 1e3:.2f} ms per output token"
            metrics = (
                f"{best['full_step_us'] / 1e3:.2f} ms per step ({best['step_us'] / 1e3:.2f} in the MoE "
                f"layers){tpot} and {1e6 / best['device_us']:,.0f} tokens/s per device"
            )
        elif pd.isna(best["step_us"]):
            metrics = (
                f"{best['layer_us']:,.1f} us per traced layer and "
                f"{best['device_us']:,.3f} us of device time per token and layer"
            )
        else:
            metrics = (
                f"{best['step_us'] / 1e3:.2f} ms per step in the MoE layers and "
                f"{best['tokens_per_s_per_device']:,.0f} tokens/s per device"
            )
        return f"EP{best['ep']}{_format_series_suffix(best['series'], show_series)}, {metrics}"

    findings = [
        f"Lowest latency: {describe_best_point('latency')}.",
        f"Most tokens per device: {describe_best_point('device_us')}.",
    ]
    for series, series_points in points.groupby("series", sort=False):
        if len(series_points) > 1:
            series_suffix = _format_series_suffix(series, show_series)
            findings.append(_describe_scaling_limit(series_points, series_suffix))
    if points["batch"].nunique() > 1:
        findings += _describe_compute_bound_batches(points)
    return findings


def _has_multiple_series(table: pd.DataFrame) -> bool:
    return table["series"].nunique() > 1


def _format_series_suffix(series: object, show_series: bool) -> str:
    return f" ({series})" if show_series else ""


def _describe_scaling_limit(points: pd.DataFrame, series_suffix: str) -> str:
    """`points` is one series, in ascending order of ep."""
    last_point = points[points["scales"]].iloc[-1]
    if points["scales"].all():
        return (
            f"Scaling of the MoE layers{series_suffix} continues up to EP{last_point['ep']}, "
            f"at {last_point['scaling_efficiency']:.0%} efficiency."
        )
    next_point = points[~points["scales"]].iloc[0]
    bottleneck = max(TimeComponent, key=lambda component: next_point[f"{component}_share"])
    bottleneck_fraction = next_point[f"{bottleneck}_share"]
    return (
        f"Scaling of the MoE layers{series_suffix} stops at EP{last_point['ep']}: "
        f"EP{next_point['ep']} changes throughput by "
        f"{next_point['speedup'] / last_point['speedup'] - 1:+z.0%}, and "
        f"{bottleneck_fraction:.0%} of its time is {bottleneck.description}."
    )


def _describe_compute_bound_batches(points: pd.DataFrame) -> list[str]:
    """The smallest compute-bound batch of each chip and mode."""
    findings = []
    for (chip, quant), group in points.groupby(["chip", "quant"], sort=False):
        compute_bound_points = group[group["compute_bound"]].sort_values("batch", kind="stable")
        if compute_bound_points.empty:
            findings.append(
                f"On {chip} in {quant}, experts are memory-bound up to batch {group['batch'].max():,}."
            )
        else:
            point = compute_bound_points.iloc[0]
            findings.append(
                f"On {chip} in {quant}, experts are first compute-bound at batch {point['batch']:,} "
                f"(EP{point['ep']}), with memory for {point['max_context']:,.0f} tokens of KV cache "
                "per request."
            )
    return findings
