"""Whether a run is comparable with a baseline, and their times on steps of equal size.

Time is not proportional to tokens: a larger batch takes less time per token. So steps are compared only
with steps of the same phase, layer and token count, and never as means over all steps of two traces.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from moe_common.arrays import BoolArray
from moe_common.formatting import format_ranges
from moe_runner.reports.labels import format_label
from moe_runner.runs.run_data import RunData
from moe_runner.runs.selection import UNKNOWN_PHASE
from moe_runner.runs.totals import MAX_PHASES
from moe_workloads.traces.phases import unify_phases

_TOKEN_MARGIN = 0.05
"""Where batch sizes vary, token counts that differ by up to this fraction are the same size."""
_BACKBONE_FIELDS = (
    "attention",
    "attention_error",
    "vocabulary",
    "tied_embeddings",
    "dense_layers",
    "dense_width",
    "residual_streams",
)
"""They do not affect the times of the MoE layers, which are what is compared."""
_MAX_STANDARD_ERRORS = 3
_MAX_STEP_SIZE_RATIO = 2
"""A baseline is no evidence on a step that has more than this multiple of its largest step's tokens."""


@dataclass(frozen=True)
class Difference:
    kind: str
    """One of `DIFFERENCE_KINDS`."""
    text: str
    """The run's value, then the baseline's."""


def list_differences(run: RunData, baseline: RunData) -> list[Difference]:
    """What differs between the two, apart from what is being evaluated: placement, scheduler and tiles."""
    differences = []
    run, baseline = run.match_time_model(baseline), baseline.match_time_model(run)
    for kind, collect_fields in (("model", _collect_model_fields), ("chip", _collect_chip_fields)):
        if fields := _describe_differing_fields(collect_fields(run), collect_fields(baseline)):
            names = f"{run.settings[kind]} against {baseline.settings[kind]}"
            differences.append(Difference(kind, f"{kind} {names} ({fields})"))
    for kind, label in (("quant", "quant mode"), ("ep", "EP")):
        if run.settings[kind] != baseline.settings[kind]:
            text = f"{label} {run.settings[kind]} against {baseline.settings[kind]}"
            differences.append(Difference(kind, text))
    rows, baseline_rows = _collect_rows(run, baseline)
    batches = run.settings["batch"], baseline.settings["batch"]
    if all(batches) and batches[0] != batches[1]:
        differences.append(Difference("batch", f"batch size {batches[0]} against {batches[1]} tokens"))
    else:
        differences += [
            Difference("batch", text) for text in _describe_batch_differences(rows, baseline_rows)
        ]
    layers, baseline_layers = np.unique(rows["layer"]), np.unique(baseline_rows["layer"])
    if all(difference.kind != "model" for difference in differences) and set(layers) - set(baseline_layers):
        text = f"layers {format_ranges(layers)} against {format_ranges(baseline_layers)}"
        differences.append(Difference("layers", text))
    return differences


def match_times(run: RunData, baseline: RunData) -> pd.DataFrame:
    """`run_us` and `baseline_us` for equal work, indexed by phase. Both runs must route tokens.

    Runs with equal steps have one row with their total times, whose phase is empty.
    """
    rows, baseline_rows = _collect_rows(run, baseline)
    keys = ["phase", "layer", "tokens"]
    if np.array_equal(rows[keys], baseline_rows[keys]):
        times = {"": (rows["time_us"].sum(), baseline_rows["time_us"].sum())}
    else:
        baseline_phases = dict(list(baseline_rows.groupby("phase")))
        times = {
            str(phase): _match_phase_times(phase_rows, baseline_phases[phase])
            for phase, phase_rows in rows.groupby("phase", sort=False)
            if phase in baseline_phases
        }
        times = times or {"": _match_by_token_count(rows, baseline_rows)}
    matched = pd.DataFrame.from_dict(times, orient="index", columns=["run_us", "baseline_us"])
    top_k_ratio = run.record["model"]["top_k"] / baseline.record["model"]["top_k"]
    return matched.assign(baseline_us=matched["baseline_us"] * top_k_ratio)  # equal assignments


def sum_move_us(run: RunData) -> float:
    """The total duration of the pauses to move weights. A selection of layers has their fraction of it."""
    layer_fraction = run.summary["layers"] / run.record["summary"]["layers"]
    return float(run.table("rebalances")["move_us"].sum() * layer_fraction)


def has_tokens(run: RunData) -> bool:
    """Unlike the summary's counts, this does not depend on a device filter."""
    return bool(run.table("layer_times")["tokens"].any())


def _collect_model_fields(run: RunData) -> dict[str, Any]:
    """A field that the run did not store has the default with which its times were estimated."""
    fields = asdict(run.workload.deployment.model)
    for name in ("name", *_BACKBONE_FIELDS):
        del fields[name]
    if "activation" not in run.record["model"]:  # the default is no evidence of the model's activation
        del fields["activation"]
    return fields | {"moe_layers": format_ranges(fields["moe_layers"], max_ranges=None)}


def _collect_chip_fields(run: RunData) -> dict[str, Any]:
    fields = run.workload.deployment.chip.to_dict()
    for name in ("name", "fitted_on", "validation", "step_timing", "step_corrections"):
        del fields[name]
    for table_name in ("links", "timing"):
        fields |= {f"{table_name}.{name}": value for name, value in fields.pop(table_name).items()}
    return fields


def _describe_differing_fields(
    fields: Mapping[str, Any], baseline_fields: Mapping[str, Any], max_count: int = 4
) -> str:
    descriptions = [
        f"{name} {value} against {baseline_fields[name]}"
        for name, value in fields.items()
        if baseline_fields.get(name, value) != value
    ]
    if len(descriptions) > max_count:
        descriptions[max_count:] = [f"{len(descriptions) - max_count} more"]
    return ", ".join(descriptions)


def _collect_rows(run: RunData, baseline: RunData) -> list[pd.DataFrame]:
    """The `layer_times` of both that have tokens, with the pauses to move weights spread over `time_us`.

    Each phase has one spelling in both. Unless both have phases, `phase` is empty.
    """
    frames = []
    for source in (run.match_time_model(baseline), baseline.match_time_model(run)):
        rows = source.table("layer_times")[["step", "layer", "phase", "tokens", "time_us"]]
        rows["time_us"] *= 1 + sum_move_us(source) / rows["time_us"].sum()
        frames.append(rows[rows["tokens"] > 0])
    if not all((rows["phase"] != "").any() and rows["phase"].nunique() <= MAX_PHASES for rows in frames):
        return [rows.assign(phase="") for rows in frames]
    labels = [label for rows in frames for label in rows["phase"].unique()]
    spellings = dict(zip(labels, unify_phases(label or UNKNOWN_PHASE for label in labels), strict=True))
    return [rows.assign(phase=rows["phase"].map(spellings)) for rows in frames]


def _describe_batch_differences(rows: pd.DataFrame, baseline_rows: pd.DataFrame) -> Iterator[str]:
    """For each phase of the run. A phase that only the baseline has leaves no step unchecked."""
    for phase in rows["phase"].unique():
        sizes, baseline_sizes = (
            frame[frame["phase"] == phase].groupby("step")["tokens"].max() for frame in (rows, baseline_rows)
        )
        if baseline_sizes.empty or not _is_same_batch_size(sizes, baseline_sizes):
            label = f"{format_label(phase)} batch size" if phase else "batch size"
            yield f"{label} {_describe_sizes(sizes)} against {_describe_sizes(baseline_sizes)}"


def _describe_sizes(sizes: pd.Series) -> str:
    if sizes.empty:
        return "no such steps"
    if sizes.nunique() == 1:
        return f"{sizes.max()} tokens"
    return f"{sizes.min()}-{sizes.max()} tokens (mean {sizes.mean():.1f})"


def _is_same_batch_size(sizes: pd.Series, baseline_sizes: pd.Series) -> bool:
    """Whether the shorter sequence of tokens per step could be an excerpt of the other's workload."""
    if sizes.max() > _MAX_STEP_SIZE_RATIO * baseline_sizes.max():
        return False
    shorter, longer = sorted((sizes, baseline_sizes), key=len)
    if len(longer) > 1 and shorter.nunique() == longer.nunique() == 1:
        return bool(shorter.max() == longer.max())
    if _is_in_range(shorter, longer).mean() < 0.5:
        return False
    window_means = longer.rolling(len(shorter)).mean()
    standard_error = np.sqrt((shorter.var(ddof=0) + longer.var(ddof=0)) / len(shorter))
    margin = max(_TOKEN_MARGIN * shorter.mean(), _MAX_STANDARD_ERRORS * standard_error)
    return bool(window_means.min() - margin <= shorter.mean() <= window_means.max() + margin)


def _is_in_range(token_counts: pd.Series, reference_counts: pd.Series) -> BoolArray:
    factor = 1 + _TOKEN_MARGIN
    return token_counts.between(reference_counts.min() / factor, reference_counts.max() * factor).to_numpy()


def _match_phase_times(rows: pd.DataFrame, baseline_rows: pd.DataFrame) -> tuple[float, float]:
    """The times of the run and of the baseline for the steps of whichever has fewer."""
    if baseline_rows["step"].nunique() < rows["step"].nunique():
        baseline_us, run_us = _interpolate_times(baseline_rows, rows)
        return run_us, baseline_us
    return _interpolate_times(rows, baseline_rows)


def _interpolate_times(rows: pd.DataFrame, reference_rows: pd.DataFrame) -> tuple[float, float]:
    """The time of the `rows` that `reference_rows` cover, and its estimate from `reference_rows`."""
    reference_layers = dict(list(reference_rows.groupby("layer")))
    time_us = reference_us = 0.0
    for layer, layer_rows in rows.groupby("layer"):
        if layer not in reference_layers:
            continue
        mean_us = reference_layers[layer].groupby("tokens")["time_us"].mean()
        covered_rows = layer_rows[_is_in_range(layer_rows["tokens"], reference_layers[layer]["tokens"])]
        token_counts = covered_rows["tokens"].to_numpy()
        # Within the margin beyond the reference's range, time is taken as proportional to tokens.
        scales = token_counts / token_counts.clip(mean_us.index.min(), mean_us.index.max())
        reference_us += np.interp(token_counts, mean_us.index, mean_us) @ scales
        time_us += covered_rows["time_us"].sum()
    return (time_us, reference_us) if time_us else _match_by_token_count(rows, reference_rows)


def _match_by_token_count(rows: pd.DataFrame, reference_rows: pd.DataFrame) -> tuple[float, float]:
    """The time of `rows`, and that of `reference_rows` scaled to as many tokens."""
    scale = rows["tokens"].sum() / reference_rows["tokens"].sum()
    return rows["time_us"].sum(), reference_rows["time_us"].sum() * scale
