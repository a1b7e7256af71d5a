"""`sweep`: estimate a trace over device counts, chips, modes, batches and placements."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from moe_common.errors import InputError, check_choice
from moe_runner.api.execute import describe_mismatches, execute_sample
from moe_runner.api.options import SweepOptions, split_options
from moe_runner.chips.chip import Chip
from moe_runner.deployment.backbone import check_attention_tp
from moe_runner.deployment.placement import check_replica_rule
from moe_runner.deployment.serving import make_serving
from moe_runner.deployment.workload import Workload
from moe_runner.execution.options import ExecutionOptions
from moe_runner.placement.phases import merge_excess_phases
from moe_runner.placement.policies import OBJECTIVES
from moe_runner.scaling.axes import Axis, parse_axes, parse_integers
from moe_runner.scaling.batches import compute_median_batch
from moe_runner.scaling.columns import add_execution_columns, build_sweep_table
from moe_runner.scaling.grid import SweepPoint, build_grid
from moe_runner.scaling.notes import list_model_errors, list_sweep_notes
from moe_runner.scaling.points import SweepConfig, SweepResult, rebuild_workload
from moe_runner.scaling.scheduling import estimate_grid, is_large_sweep
from moe_runner.timing.trace_times import estimate_workload_times
from moe_workloads.loading import TraceSources, load_trace
from moe_workloads.models import Model, load_model


def sweep(
    traces: TraceSources,
    *,
    model: str | Path | Model,
    ep: Axis[int] | None = None,
    chip: Axis[str | Path | Chip] = "950pr",
    quant: Axis[str] | None = None,
    batch: Axis[int] | None = None,
    placement: Axis[str | Path] = "contiguous",
    redundant: Axis[int | str] = 0,
    rebalance_every: Axis[int] = 0,
    scaling: Axis[str] = "strong",
    objective: str = "time",
    replica_rule: str | None = None,
    holdout: float = 0.5,
    capacity: int | None = None,
    ray: bool | None = None,
    address: str | None = None,
    execute: int = 0,
    actors: Axis[int] | None = None,
    nodes: Axis[int] | None = None,
    seed: int = 0,
    **options: Unpack[SweepOptions],
) -> pd.DataFrame:
    """A row of `SWEEP_COLUMNS` for each phase and combination of the axes, which are one value or several.

    `ep` defaults to the powers of two that divide the expert count. `redundant` counts a layer's extra
    slots, or as "2x" a device's. Under weak scaling, `batch` applies to the smallest `ep`. If any placement
    is fitted, all points are estimated on the last `holdout` fraction of the steps. `ray` enables or
    disables Ray tasks. `execute` runs that many work items of each point on each count of `nodes` and
    `actors`, and adds `EXECUTION_COLUMNS`. `attrs["notes"]` lists the assumptions.
    """
    serving_options, read_options = split_options(options)
    step_count = read_options.pop("steps", None)
    model = load_model(model)
    check_attention_tp(model, make_serving(**serving_options).attention_tp)
    check_choice("--objective", objective, OBJECTIVES)
    check_replica_rule(replica_rule or "even")
    execution_options = _parse_execution_options(execute, nodes, actors, address, seed)
    axes = parse_axes(
        model,
        ep=ep,
        chip=chip,
        quant=quant,
        batch=batch,
        placement=placement,
        redundant=redundant,
        rebalance_every=rebalance_every,
        scaling=scaling,
    )
    trace = load_trace(traces, model=model, allow_summed=batch is not None, **read_options)
    trace = merge_excess_phases(trace)
    points = build_grid(axes, default_batch=compute_median_batch(trace, model))
    config = SweepConfig(
        trace=trace,
        model=model,
        step_count=step_count,
        holdout=holdout if axes.has_fitted_policy else None,
        objective=objective,
        replica_rule=replica_rule,
        capacity=capacity,
        serving_options=serving_options,
        seed=seed,
    )
    first_split = config.load_split(points[0].batch)
    notes = list_sweep_notes(config, points, axes.chip, first_split)
    if ray is None:
        ray = address is not None or is_large_sweep(points, first_split.test.trace)
    results = estimate_grid(config, points, use_ray=ray, address=address)

    table = build_sweep_table(results)
    if execute:
        table = add_execution_columns(table, _execute_points(config, results, execute, execution_options))
    table = table.reset_index(drop=True)
    for result in results:
        notes += result.notes
    table.attrs = {
        "title": f"Sweep of {model.name}",
        "notes": list(dict.fromkeys(notes)),
        "model_error": list_model_errors(config, results),
    }
    return table


def _parse_execution_options(
    work_item_count: int, nodes: Axis[int] | None, actors: Axis[int] | None, address: str | None, seed: int
) -> list[ExecutionOptions]:
    """The options of each combination of a node count and an actor count, in ascending order."""
    parse_integers("--items", work_item_count, minimum=0)

    def parse_counts(option: str, counts: Axis[int] | None) -> Sequence[int | None]:
        if counts is None:
            return [None]
        if not work_item_count:
            raise InputError(f"{option} applies only to executed items; add --execute")
        return sorted(parse_integers(option, counts, minimum=1))

    return [
        ExecutionOptions(
            backend="emulate", actors=actor_count, nodes=node_count, address=address, seed=seed, warms_up=True
        )
        for node_count, actor_count in product(
            parse_counts("--nodes", nodes), parse_counts("--actors", actors)
        )
    ]


def _execute_points(
    config: SweepConfig, results: list[SweepResult], work_item_count: int, options: list[ExecutionOptions]
) -> dict[int, list[dict[str, Any]]]:
    """The summaries of each feasible point, by its index."""
    return {
        index: _execute_point(
            result.point, rebuild_workload(config, result, result.placement), work_item_count, options
        )
        for index, result in enumerate(results)
        if result.placement is not None
    }


def _execute_point(
    point: SweepPoint, workload: Workload, work_item_count: int, options: list[ExecutionOptions]
) -> list[dict[str, Any]]:
    """`ExecutedSample.summary` for each of `options`. Raises `RuntimeError` on a mismatch."""
    work_item_rows = estimate_workload_times(workload).work_item_row_counts
    summaries = []
    for run_options in reversed(options):  # a node count that the cluster lacks fails first
        sample = execute_sample(workload, work_item_rows, work_item_count, run_options)
        if sample.summary["mismatches"]:
            description = describe_mismatches(sample.tables["executed"])
            raise RuntimeError(f"EP{point.ep} ({point.series}): {description}")
        summaries.append(sample.summary)
    return summaries[::-1]
