"""The comparison table of several runs, and the gate that fails a CI build on a regression."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from moe_common.errors import InputError, check_choice
from moe_runner.reports.comparability import has_tokens, list_differences, match_times, sum_move_us
from moe_runner.reports.labels import format_label
from moe_runner.reports.summary_text import format_ms
from moe_runner.runs.run_data import RunData
from moe_runner.runs.schema import DIFFERENCE_KINDS
from moe_runner.timing.step import STEP_METRICS

DEFAULT_TOLERANCE = 0.01

_WORKLOAD_KINDS = ("model", "batch", "layers")
"""Runs that differ in one of these do different work, so they have no relative time."""
_SIZE_AND_TIME_KEYS = ("steps", "layers", "assignments", "time_us")
_DETAIL_KEYS = (
    "step_us",
    "balanced_us",
    "expert_imbalance",
    "device_imbalance",
    "time_imbalance",
    "busy_share",
    "core_utilization",
    "mac_efficiency",
    "executed_items",
    "mismatches",
)


@dataclass(frozen=True)
class Check:
    passed: bool
    text: str

    def __bool__(self) -> bool:
        return self.passed


class GateResult(list[Check]):
    """The checks of `gate`. It is true only if they all passed, so `assert gate(...)` fails on a failure."""

    @property
    def passed(self) -> bool:
        return len(self) > 0 and all(self)

    def __bool__(self) -> bool:
        return self.passed


def compare(runs: Sequence[RunData]) -> pd.DataFrame:
    """A row for each run: the settings that differ, its metrics, and its time relative to the first run."""
    names = pd.DataFrame({"run": list_unique_names(runs)})
    settings = pd.DataFrame(
        [run.settings | {"traces": ", ".join(run.settings["traces"])} for run in runs], dtype=object
    )
    differing_settings = settings.loc[:, settings.map(str).nunique() > 1].convert_dtypes()
    # A column has one type in Parquet, but `execute` is a count or "all".
    mixed_columns = [name for name, dtype in differing_settings.dtypes.items() if dtype == "object"]
    differing_settings = differing_settings.astype(dict.fromkeys(mixed_columns, "string"))
    metrics = pd.DataFrame([_collect_metrics(run, baseline=runs[0]) for run in runs])
    return pd.concat([names, differing_settings, metrics], axis=1)


def gate(
    run: RunData | str | Path,
    baseline: RunData | str | Path | None = None,
    tolerance: float | None = None,
    max_imbalance: float | None = None,
    min_utilization: float | None = None,
    allow_different: str | Iterable[str] | None = None,
    min_busy_share: float | None = None,
) -> GateResult:
    """Check `run` for mismatches and memory, and against each of the criteria that is given.

    Raises `InputError` if `baseline` differs from `run` in one of `DIFFERENCE_KINDS` that `allow_different`
    does not name, or if there is nothing to check.
    """
    check_gate_options(baseline, tolerance, max_imbalance, min_utilization, allow_different, min_busy_share)
    run = _open_run(run)
    if any(criterion is not None for criterion in (baseline, max_imbalance, min_utilization, min_busy_share)):
        _check_has_tokens(run)
    checks = GateResult(_check_entire_run(run))
    if baseline is not None:
        baseline = _open_run(baseline)
        _check_has_tokens(baseline)
        _check_comparable(run, baseline, _parse_difference_kinds(allow_different))
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        checks.append(_compare_with_baseline(run, baseline, tolerance))
    if max_imbalance is not None:
        imbalance = run.summary["device_imbalance"]
        text = f"device imbalance {imbalance:.4f}, maximum {max_imbalance:g}"
        checks.append(Check(passed=bool(imbalance <= max_imbalance), text=text))
    for key, label, minimum in (
        ("busy_share", "busy share", min_busy_share),
        ("core_utilization", "core utilization within matmuls", min_utilization),
    ):
        if minimum is not None:
            text = f"{label} {run.summary[key]:.4f}, minimum {minimum:g}"
            checks.append(Check(passed=bool(run.summary[key] >= minimum), text=text))
    if len(checks) == 0:
        raise InputError(
            f"nothing to check: {run.name} executed no items; "
            "pass baseline, max_imbalance, min_busy_share or min_utilization"
        )
    return checks


def check_gate_options(
    baseline: object,
    tolerance: float | None,
    max_imbalance: float | None,
    min_utilization: float | None,
    allow_different: str | Iterable[str] | None,
    min_busy_share: float | None,
) -> None:
    _check_range("--tolerance", tolerance, 0, 1, "a fraction from 0 to 1, such as 0.01 for 1%")
    _check_range("--max-imbalance", max_imbalance, 1, math.inf, "a max/mean of 1 or more, such as 1.3")
    _check_range("--min-utilization", min_utilization, 0, 1, "a fraction from 0 to 1, such as 0.8")
    _check_range("--min-busy-share", min_busy_share, 0, 1, "a fraction from 0 to 1, such as 0.3")
    if baseline is None:  # otherwise a build would pass without the comparison that it asks for
        if tolerance is not None:
            raise InputError(f"--tolerance {tolerance:g} requires --baseline RUN")
        if allow_different:
            raise InputError("--allow-different requires --baseline RUN")


def list_unique_names(runs: Sequence[RunData]) -> list[str]:
    """Each run's name. A name that occurs more than once gets the run's number as a suffix."""
    name_counts = Counter(run.name for run in runs)
    return [
        run.name if name_counts[run.name] == 1 else f"{run.name} #{number}"
        for number, run in enumerate(runs, start=1)
    ]


def transpose_comparison(comparison: pd.DataFrame) -> pd.DataFrame:
    """The table from `compare`, with a column for each run."""
    transposed = comparison.astype(object).set_index("run").T.rename_axis(columns=None)
    return transposed.reset_index(names="", allow_duplicates=True)


def list_comparison_notes(runs: Sequence[RunData]) -> list[str]:
    """How the times of `runs` are compared, if not as stored totals."""
    notes = []
    if len({run.record["fingerprints"]["counts"] for run in runs}) > 1:
        notes.append(
            "The runs replay different traces, so times are compared on steps of the same phase and size, "
            "and per assignment where there are none."
        )
    if len({run.record["time_model_version"] for run in runs}) > 1:
        notes.append(
            "The runs were estimated with different versions of the time model, "
            "so relative times are estimated again with the later one."
        )
    return notes


def describe_incomparable_runs(runs: Sequence[RunData]) -> list[str]:
    """A sentence for each run that has no time relative to the first, because it does different work."""
    first_name, *names = list_unique_names(runs)
    return [
        f"{name} has no time relative to {first_name}, since it does different work: {differences}."
        for name, run in zip(names, runs[1:], strict=True)
        if (differences := _describe_workload_differences(run, runs[0]))
    ]


def _describe_workload_differences(run: RunData, baseline: RunData) -> str:
    differences = list_differences(run, baseline)
    return "; ".join(difference.text for difference in differences if difference.kind in _WORKLOAD_KINDS)


def _collect_metrics(run: RunData, baseline: RunData) -> dict[str, Any]:
    relative_time = math.nan
    if has_tokens(run) and has_tokens(baseline) and not _describe_workload_differences(run, baseline):
        total_us = match_times(run, baseline).sum()
        relative_time = total_us["run_us"] / total_us["baseline_us"]
    return {
        **{key: run.summary[key] for key in _SIZE_AND_TIME_KEYS},
        "relative_time": relative_time,
        "move_us": sum_move_us(run),
        **{key: run.summary.get(key) for key in STEP_METRICS},
        **{key: run.summary[key] for key in _DETAIL_KEYS},
    }


def _open_run(source: RunData | str | Path) -> RunData:
    return source if isinstance(source, RunData) else RunData.read_directory(source)


def _check_range(option: str, value: float | None, minimum: float, maximum: float, expected: str) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise InputError(f"{option} {value:g} is out of range; give {expected}")


def _parse_difference_kinds(values: str | Iterable[str] | None) -> set[str]:
    text = values if isinstance(values, str) else ",".join(values or ())
    kinds = text.lower().replace(",", " ").split()
    for kind in kinds:
        check_choice("--allow-different", kind, DIFFERENCE_KINDS)
    return set(kinds)


def _check_has_tokens(run: RunData) -> None:
    if not has_tokens(run):
        selection = f" in {' and '.join(run.filters)}" if run.filters else ""
        raise InputError(f"{run.name} routes no tokens{selection}, so it cannot be checked; use other steps")


def _check_comparable(run: RunData, baseline: RunData, allowed_kinds: set[str]) -> None:
    differences = list_differences(run, baseline)
    if texts := [difference.text for difference in differences if difference.kind not in allowed_kinds]:
        kinds = ",".join(dict.fromkeys(difference.kind for difference in differences))
        raise InputError(
            f"{run.name} is not comparable with the baseline {baseline.name}: {'; '.join(texts)}. "
            f"Give a matching --baseline, or pass --allow-different {kinds} if that is intended"
        )


def _check_entire_run(run: RunData) -> list[Check]:
    """Mismatches and memory, which invalidate a run whatever the filters select."""
    summary = run.record["summary"]
    checks = []
    if summary["executed_items"] or summary["mismatches"]:
        mismatch_count = summary["mismatches"]
        checks.append(Check(passed=mismatch_count == 0, text=f"{mismatch_count:,} mismatched tiles"))
    if problem := summary["memory"]["problem"]:
        checks.append(Check(passed=False, text=f"does not fit in memory: {problem}"))
    return checks


def _compare_with_baseline(run: RunData, baseline: RunData, tolerance: float) -> Check:
    """The phase with the largest relative time decides, as the runs' phase mixes may differ."""
    times = match_times(run, baseline)
    relative_times = times["run_us"] / times["baseline_us"]
    phase = str(relative_times.idxmax(skipna=False))
    scope = f" in {format_label(phase)}" if phase else ""
    return Check(
        passed=bool(relative_times[phase] <= 1 + tolerance + 1e-12),
        text=f"modelled time {relative_times[phase] - 1:+.2%}{scope} against {baseline.name} "
        f"({format_ms(times['run_us'][phase])} and {format_ms(times['baseline_us'][phase])} ms), "
        f"tolerance {tolerance:.2%}",
    )
