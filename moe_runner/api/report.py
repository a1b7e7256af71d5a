"""`report`: tables, HTML pages, timelines and CI checks from finished runs."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from moe_common.errors import InputError, prefix_errors
from moe_common.files import check_output_path
from moe_runner.api.run import Run, open_run
from moe_runner.reports.comparison import (
    check_gate_options,
    compare,
    describe_incomparable_runs,
    gate,
    list_comparison_notes,
    list_unique_names,
)
from moe_runner.reports.tabular import describe_truncation, resolve_table_format, save_table
from moe_runner.reports.timeline import select_default_subset, write_timeline
from moe_runner.runs.directory import list_run_files
from moe_runner.runs.schema import COLUMNS
from moe_runner.runs.selection import IdFilter, PhaseFilter

RunSource = str | Path | Run


@dataclass(frozen=True)
class RunCheck:
    """A check of the gate, with the name of the checked run."""

    run: str
    passed: bool
    text: str

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class Report:
    """It is false if a check failed, so `assert report(...)` fails on a failure."""

    runs: list[Run]
    """With the filters applied."""
    table: pd.DataFrame | None
    checks: list[RunCheck]
    notes: list[str]
    """Caveats on the outputs, such as differing time models or a truncated timeline."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The object that `report --json` prints."""
        summaries = [
            run.summary | {"findings": run.findings(), "notes": list(run.notes)} for run in self.runs
        ]
        checks = [asdict(check) for check in self.checks]
        if len(summaries) == 1:
            return summaries[0] | {"checks": checks}
        return {"runs": dict(zip(list_unique_names(self.runs), summaries, strict=True)), "checks": checks}


def report(
    runs: RunSource | Sequence[RunSource],
    *,
    table: str | None = None,
    columns: bool = False,
    format: str | None = None,  # noqa: A002
    out: str | Path | None = None,
    html: str | Path | None = None,
    timeline: str | Path | None = None,
    force: bool = False,
    step: IdFilter = None,
    layer: IdFilter = None,
    device: IdFilter = None,
    phase: PhaseFilter = None,
    baseline: RunSource | None = None,
    tolerance: float | None = None,
    max_imbalance: float | None = None,
    min_busy_share: float | None = None,
    min_utilization: float | None = None,
    allow_different: str | Iterable[str] | None = None,
) -> Report:
    """Report on one or more runs as `moe-runner report` does, and write `out`, `html` and `timeline`.

    Prints nothing. A failed check does not raise: test `Report.passed`.
    """
    sources = [runs] if isinstance(runs, RunSource) else list(runs)
    table_path = None if out is None else Path(out)
    table_format = resolve_table_format(format, table_path)
    if not sources:
        raise InputError("runs is empty; give at least one run directory or Run")
    if columns and table is None:
        raise InputError("--columns requires --table NAME")
    gate_options = (tolerance, max_imbalance, min_utilization, allow_different, min_busy_share)
    check_gate_options(baseline, *gate_options)
    if timeline is not None and len(sources) > 1:
        raise InputError(f"--timeline takes one run, not {len(sources)}; give only one")

    def select_run(source: RunSource) -> Run:
        run = source if isinstance(source, Run) else open_run(source)
        return run.select(step=step, layer=layer, device=device, phase=phase)

    selected_runs = [select_run(source) for source in sources]
    with prefix_errors("--baseline"):
        baseline_run = None if baseline is None else select_run(baseline)
    compared_runs = selected_runs if baseline_run is None else [*selected_runs, baseline_run]
    _check_output_paths([out, html, timeline], force, compared_runs)
    notes = list_comparison_notes(compared_runs) + describe_incomparable_runs(selected_runs)

    checks = []
    if any(criterion is not None for criterion in (baseline, max_imbalance, min_utilization, min_busy_share)):
        for name, run in zip(list_unique_names(selected_runs), selected_runs, strict=True):
            for check in gate(run, baseline_run, *gate_options):
                checks.append(RunCheck(run=name, passed=check.passed, text=check.text))

    frame = None
    if table is not None and columns:
        frame = _describe_columns(selected_runs, table)
    elif table or format or out:
        frame = compare(selected_runs) if table is None else _concatenate_tables(selected_runs, table)

    if html is not None:
        _write_html(selected_runs, html, force)
    if timeline is not None:
        notes += _write_timeline(selected_runs[0], timeline, force, limit_size=step is None and layer is None)
    if frame is not None and table_path is not None:
        save_table(frame, table_format, table_path, force)
        if truncation_note := describe_truncation(frame, table_format):
            notes.append(truncation_note)
    return Report(runs=selected_runs, table=frame, checks=checks, notes=notes)


def _check_output_paths(outputs: list[str | Path | None], force: bool, runs: list[Run]) -> None:
    paths = [Path(output) for output in outputs if output is not None]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("two of --out, --html and --timeline name the same file; give distinct paths")
    run_files = [path for run in runs if run.path for path in list_run_files(run.path)]
    for path in paths:
        check_output_path(path, force, inputs=run_files)


def _concatenate_tables(runs: list[Run], table_name: str) -> pd.DataFrame:
    """The table of each run, with a `run` column if there are several runs."""
    if len(runs) == 1:
        return runs[0].table(table_name)
    frames = [run.table(table_name) for run in runs]
    return pd.concat(frames, keys=list_unique_names(runs), names=["run"]).reset_index("run")


def _describe_columns(runs: list[Run], table_name: str) -> pd.DataFrame:
    if table_name in ("items", "launches", "tiles"):  # these are large, and one layer has all the columns
        first_row = runs[0].table("layer_times").iloc[0]
        frame = runs[0].table(table_name, step=first_row["step"], layer=first_row["layer"])
    else:
        frame = _concatenate_tables(runs, table_name)
    rows = [(name, *COLUMNS[name]) for name in frame.columns if name in COLUMNS]
    return pd.DataFrame(rows, columns=["column", "unit", "meaning"])


def _write_html(runs: list[Run], path: str | Path, force: bool) -> None:
    from moe_runner.reports import page  # imports Plotly, which is slow

    content = page.render_run_page(runs[0]) if len(runs) == 1 else page.render_comparison_page(runs)
    page.write_page(content, path, force)


def _write_timeline(run: Run, path: str | Path, force: bool, limit_size: bool) -> list[str]:
    """Returns a note if `limit_size` reduced the timeline to a subset of `run`."""
    subset = select_default_subset(run) if limit_size else run
    write_timeline(subset, path, force)
    if subset is run:
        return []
    filters = " and ".join(subset.filters)
    return [f"The timeline has only {filters}, the slowest; select others with --step and --layer."]
