"""Executes a sample of a workload for `replay` and `sweep`, and adds the modelled times to the results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from moe_runner.chips.chip import Chip
from moe_runner.deployment.workload import Workload
from moe_runner.execution.options import ExecutionOptions
from moe_runner.execution.sampling import select_work_items
from moe_runner.runs.detail import estimate_executed_work_item_times


@dataclass(frozen=True)
class ExecutedSample:
    summary: dict[str, Any]
    """The measured keys of a run's summary."""
    tables: dict[str, pd.DataFrame]
    """`executed`, `host_cores` and, from real devices, `measurements`."""
    notes: tuple[str, ...]


def execute_sample(
    workload: Workload,
    work_item_row_counts: NDArray[np.integer],
    work_item_count: int | None,
    options: ExecutionOptions,
    journal_directory: Path | None = None,
) -> ExecutedSample:
    """Execute `work_item_count` work items (None is all). `work_item_row_counts` comes from `TraceTimes`."""
    if work_item_count == 0:
        return _make_empty_sample()

    from moe_runner.execution.execute import execute_work_items  # Ray

    step_indices, layer_indices, device_ids = select_work_items(
        workload, work_item_row_counts, work_item_count
    )
    work_items = workload.build_work_items(step_indices, layer_indices, device_ids)
    result = execute_work_items(work_items, workload.deployment, options, journal_directory)
    modelled_times = estimate_executed_work_item_times(workload, step_indices, layer_indices, work_items)
    tables = {
        "executed": modelled_times.merge(result.items, on=list(work_items.key_columns)),
        "host_cores": result.cores,
    }
    if result.measurements is not None:
        tables["measurements"] = _add_modelled_times(result.measurements, workload.deployment.chip)
    summary = {
        "executed_items": len(result.items),
        "actors": int(result.resources.actor_count),
        "executors": result.resources.executor_count,
        "nodes": result.resources.node_count,
        "verification": result.verification,
        "mismatches": result.mismatch_count,
        "output_digest": result.output_digest,
        "shared_digest": result.shared_digest,
        "backend": result.resources.backend,
        "host_seconds": result.host_seconds,
    }
    return ExecutedSample(summary, tables, result.notes)


def describe_mismatches(executed: pd.DataFrame) -> str:
    """The count and the first location of the mismatches in an `executed` table that has some."""
    first_work_item = executed[executed["mismatches"] > 0].iloc[0]
    return (
        f"{executed['mismatches'].sum():,} executed tiles do not match the reference, first at step "
        f"{first_work_item['step']}, layer {first_work_item['layer']}, device {first_work_item['device']}"
    )


def _make_empty_sample() -> ExecutedSample:
    no_integers = np.zeros(0, np.int64)
    summary: dict[str, Any] = {
        "executed_items": 0,
        "actors": 0,
        "executors": 0,
        "nodes": 0,
        "verification": None,
        "mismatches": 0,
        "output_digest": None,
        "shared_digest": None,
        "backend": None,
        "host_seconds": {},
    }
    tables = {
        "executed": pd.DataFrame(dict.fromkeys(("step", "layer", "device", "mismatches"), no_integers)),
        "host_cores": pd.DataFrame({"core": no_integers, "tiles": no_integers, "host_cpu_s": np.zeros(0)}),
    }
    return ExecutedSample(summary, tables, notes=())


def _add_modelled_times(measurements: pd.DataFrame, chip: Chip) -> pd.DataFrame:
    """Add `time_us`: each measured launch as `estimate` models it, on a cleared cache."""
    from moe_runner.timing.operations import estimate_operation_times
    from moe_runner.timing.shapes import OPERATION_COLUMNS, open_operation_table, read_operations

    operations = read_operations(
        open_operation_table(measurements, OPERATION_COLUMNS), [chip] * len(measurements)
    )
    return measurements.assign(time_us=estimate_operation_times(chip, operations))
