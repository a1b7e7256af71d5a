"""Replay a trace: estimate every work item, execute a sample, and store the result."""

from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa

from moe_common.errors import InputError
from moe_runner.api.execute import describe_mismatches, execute_sample
from moe_runner.api.options import ScenarioOptions, split_options
from moe_runner.api.run import Run
from moe_runner.chips.chip import Chip
from moe_runner.console import show_progress
from moe_runner.deployment.deployment import TileShape, make_deployment
from moe_runner.deployment.memory import estimate_device_memory
from moe_runner.deployment.placement import Placement, check_replica_rule
from moe_runner.deployment.serving import make_serving
from moe_runner.deployment.workload import Workload
from moe_runner.execution.options import ExecutionOptions
from moe_runner.execution.prestart import preload_kernels, prestart_workers
from moe_runner.execution.sampling import parse_work_item_count
from moe_runner.placement.rebalance import plan_rebalancing
from moe_runner.placement.resolution import resolve_placement
from moe_runner.runs.detail import build_launch_table
from moe_runner.runs.directory import check_destination, commit_run, describe_resume, lock_run_directory
from moe_runner.runs.selection import Selection
from moe_runner.runs.storage import serialize_workload_record, serialize_workload_tables
from moe_runner.runs.totals import build_layer_table, summarize_run
from moe_runner.timing.accuracy import describe_model_error, describe_step_error
from moe_runner.timing.links import describe_link_validation
from moe_runner.timing.operator_times import TIME_MODEL_VERSION
from moe_runner.timing.step import list_step_notes
from moe_runner.timing.trace_times import TraceTimes, estimate_workload_times
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.loading import TraceSources, list_source_paths, load_trace
from moe_workloads.models import Model

MAX_STORED_LAUNCH_WORK_ITEMS = 50_000
"""Larger runs estimate their launches again on demand, which is faster than writing and reading them."""


class MismatchError(RuntimeError):
    """Executed tiles differ from the reference. `run` is the result, which has been saved."""

    def __init__(self, run: Run) -> None:
        super().__init__(f"{describe_mismatches(run.table('executed'))}; see the executed table")
        self.run = run


def replay(
    traces: TraceSources | None = None,
    model: str | Path | Model | None = None,
    *,
    chip: str | Path | Chip = "950pr",
    quant: str | None = None,
    ep: int | None = None,
    placement: str | Path | Placement = "contiguous",
    replica_rule: str | None = None,
    rebalance_every: int | None = None,
    capacity: int | None = None,
    tile: str | TileShape | None = None,
    scheduler: str = "vendor",
    kv_layout: str = "BNSD",
    execute: int | str | None = None,
    backend: str = "auto",
    actors: int | None = None,
    address: str | None = None,
    verify: str = "auto",
    seed: int = 0,
    out: str | Path | None = None,
    force: bool = False,
    resume: bool = False,
    **scenario_options: Unpack[ScenarioOptions],
) -> Run:
    """Replay `traces` (files, or a `Trace`; by default the bundled example) as `moe-runner replay` does.

    Nothing is written unless `out` names a directory. Raises `MismatchError` if an executed tile is wrong.
    """
    serving_options, read_options = split_options(scenario_options)
    work_item_count = parse_work_item_count(execute)
    options = ExecutionOptions(backend=backend, actors=actors, address=address, seed=seed, verify=verify)
    run_directory = None if out is None else Path(out)
    if run_directory is not None:
        inputs = [*list_source_paths(traces), model, chip, placement]
        check_destination(run_directory, force, resume, inputs)
        options = replace(options, resume_hint=describe_resume(run_directory, force))
    elif resume:
        raise InputError("--resume requires --out with the directory of the interrupted run")
    if traces is None:
        traces, model = EXAMPLE_TRACE, model or EXAMPLE_MODEL
    elif model is None:
        raise InputError(
            "the trace's model is not given; pass --model with a preset's name, a config.json or a TOML file"
        )

    deployment = make_deployment(
        model, chip, quant, capacity, tile, scheduler, kv_layout, make_serving(**serving_options)
    )
    with ExitStack() as stack:
        if work_item_count != 0:
            stack.enter_context(prestart_workers(address))
            preload_kernels(deployment)
        trace = load_trace(traces, model=deployment.model, seed=seed, **read_options)
        initial_placement = resolve_placement(placement, trace, deployment.model, ep)
        deployment = replace(deployment, serving=make_serving(initial_placement.server, **serving_options))
        deployment.serving.check_device_count(initial_placement.device_count)
        replica_rule = replica_rule or initial_placement.replica_rule
        check_replica_rule(replica_rule)
        periods = plan_rebalancing(trace, deployment, initial_placement, rebalance_every)
        workload = Workload(trace, deployment, periods, replica_rule)

        settings = _collect_settings(workload, rebalance_every, work_item_count, options)
        file_names = [path.name for path in list_source_paths(traces)]  # no directories: reports are shared
        source_settings = {"traces": file_names, "batch": _to_optional_int(read_options.get("batch"))}
        record = {
            "moe_runner_version": version("moe-runner"),
            "time_model_version": TIME_MODEL_VERSION,
            "settings": source_settings | settings,
            **serialize_workload_record(workload),
        }
        journal_directory = None
        if run_directory is not None:
            resume_key = _build_resume_key(settings, record)
            journal_directory = stack.enter_context(
                lock_run_directory(run_directory, resume_key, force, resume)
            )
        times, summary = _estimate_run(workload)
        frames = _build_modelled_tables(workload, times)
        sample = execute_sample(
            workload, times.work_item_row_counts, work_item_count, options, journal_directory
        )
        identifiers = {
            name: settings[name] for name in ("model", "chip", "quant", "ep", "placement", "server")
        }
        record["summary"] = identifiers | summary | sample.summary
        notes = [*_list_assumptions(workload, summary, rebalance_every), *sample.notes]
        record["notes"] = list(dict.fromkeys(notes))
        tables = serialize_workload_tables(workload)
        for name, frame in (frames | sample.tables).items():
            tables[name] = pa.Table.from_pandas(frame, preserve_index=False)
        if run_directory is not None:
            commit_run(run_directory, record, tables)

    run = Run(record, tables, run_directory)
    run.workload = workload
    if run.summary["mismatches"]:
        raise MismatchError(run)
    return run


def _collect_settings(
    workload: Workload, rebalance_every: int | None, work_item_count: int | None, options: ExecutionOptions
) -> dict[str, Any]:
    """The options that determine the result, as JSON values."""
    deployment = workload.deployment
    return {
        "model": deployment.model.name,
        "chip": deployment.chip.name,
        "quant": deployment.mode.name,
        "ep": workload.device_count,
        "placement": workload.periods[0].placement.name,
        "replica_rule": workload.replica_rule,
        "rebalance_every": _to_optional_int(rebalance_every),
        "capacity": _to_optional_int(deployment.capacity),
        "tile": None if deployment.tile is None else "x".join(map(str, deployment.tile)),
        "scheduler": deployment.scheduler,
        "kv_layout": deployment.kv_layout,
        **deployment.serving.to_options(),
        "execute": "all" if work_item_count is None else work_item_count,
        "backend": options.backend,
        "verify": options.verify,
        "seed": int(options.seed),
    }


def _to_optional_int(value: int | None) -> int | None:
    """Callers may pass NumPy integers, which JSON cannot serialize."""
    return None if value is None else int(value)


def _build_resume_key(settings: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """What must be unchanged for `--resume`, under the names that its error uses. File names may change."""
    return settings | {
        "the version of moe-runner": record["moe_runner_version"],
        "the model's shape": record["model"],
        "the chip's description": record["chip"],
        "the trace": {"sha256": record["fingerprints"]["counts"]},
        "the placement": {"sha256": record["fingerprints"]["placement"]},
    }


def _estimate_run(workload: Workload) -> tuple[TraceTimes, dict[str, Any]]:
    """The workload's times, and the modelled keys of its summary."""
    deployment = workload.deployment
    if deployment.capacity:  # fails early, and names the row count that suffices for all steps
        deployment.get_buffer_row_counts(np.array(workload.compute_max_row_count()))
    times = _estimate_with_progress(workload, "Estimating")
    summary = summarize_run(workload, times)
    summary["what_if"] = _compare_with_vendor_schedule(workload, summary["time_us"])
    summary["rebalance"] = _compare_with_static_placement(workload, summary["time_us"])
    max_row_count = int(times.work_item_row_counts.max())
    summary["memory"] = estimate_device_memory(
        deployment, workload.slot_count, workload.batches, max_row_count
    ).to_dict()
    link_validation = describe_link_validation(deployment.chip.links)
    summary["model_error"] = f"{describe_model_error(deployment)}; all-to-all: {link_validation}"
    summary["step_model_error"] = None
    if summary["full_step_us"] is not None:
        phase = "prefill" if workload.batches.is_prefill.all() else "decode"
        summary["step_model_error"] = describe_step_error(deployment, phase)
    return times, summary


def _estimate_with_progress(workload: Workload, label: str) -> TraceTimes:
    with show_progress(label, int(workload.trace.recorded.sum())) as advance_progress:
        return estimate_workload_times(workload, advance_progress=advance_progress)


def _compare_with_vendor_schedule(workload: Workload, time_us: float) -> dict[str, float] | None:
    """The summary's `what_if`; None if the workload already uses the vendor's tiles and scheduler."""
    vendor_deployment = replace(workload.deployment, tile=None, scheduler="vendor")
    if vendor_deployment == workload.deployment:
        return None
    vendor_workload = replace(workload, deployment=vendor_deployment)
    vendor_summary = _estimate_with_progress(
        vendor_workload, "Estimating the vendor's schedule"
    ).compute_summary()
    return {
        "vendor_time_us": vendor_summary["time_us"],
        "vendor_core_utilization": vendor_summary["core_utilization"],
        "gain": 1 - time_us / vendor_summary["time_us"],
    }


def _compare_with_static_placement(workload: Workload, time_us: float) -> dict[str, float] | None:
    """The summary's `rebalance`; None if the placement never changes."""
    if len(workload.periods) == 1:
        return None
    only_period = replace(workload.periods[0], step_slice=slice(0, workload.trace.steps))
    static_workload = replace(workload, periods=[only_period])
    if workload.deployment.capacity:  # a buffer that fits the rebalanced load may be too small for this one
        capacity = max(workload.deployment.capacity, static_workload.compute_max_row_count())
        static_workload = replace(static_workload, deployment=replace(workload.deployment, capacity=capacity))
    static_time_us = _estimate_with_progress(static_workload, "Estimating without rebalancing").time_us
    move_us = sum(period.move_us for period in workload.periods)
    return {
        "count": len(workload.periods) - 1,
        "moved_experts": sum(period.moved_expert_count for period in workload.periods),
        "move_us": move_us,
        "static_time_us": static_time_us,
        "gain": 1 - (time_us + move_us) / static_time_us,
    }


def _build_modelled_tables(workload: Workload, times: TraceTimes) -> dict[str, pd.DataFrame]:
    tables = {
        "cores": times.cores,
        "vector_cores": times.vector_cores,
        "devices": times.devices,
        "layer_times": times.layer_times,
        "layers": build_layer_table(times.layer_times),
    }
    if times.work_item_row_counts.size <= MAX_STORED_LAUNCH_WORK_ITEMS:
        all_work_items = Selection(workload.trace.recorded, np.arange(workload.device_count))
        tables["launches"] = build_launch_table(workload, all_work_items)
    return tables


def _list_assumptions(workload: Workload, summary: dict[str, Any], rebalance_every: int | None) -> list[str]:
    trace = workload.trace
    notes = [*trace.notes, *workload.periods[0].placement.notes, *workload.deployment.notes]
    notes += list_step_notes(workload.deployment, trace)
    if rebalance_every and len(workload.periods) == 1:
        notes.append(
            f"--rebalance-every {rebalance_every} has no effect: the trace ends after {trace.steps} steps."
        )
    if summary["memory"]["problem"]:
        notes.append(f"Warning: this does not fit in HBM: {summary['memory']['problem']}.")
    return notes
