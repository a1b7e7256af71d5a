"""Estimates all points of a sweep, in this process or as Ray tasks."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from moe_runner.console import show_progress
from moe_runner.scaling.grid import SweepPoint
from moe_runner.scaling.points import SweepConfig, SweepResult, estimate_point
from moe_workloads.traces.trace import Trace

MIN_RAY_WORK_ITEMS = 30_000_000
"""The work item count from which Ray's start-up time is amortized."""
WORK_ITEMS_PER_LAYER_SEARCH = 100_000
"""Searching one layer takes about as long as estimating this many work items."""


def is_large_sweep(points: Sequence[SweepPoint], test_trace: Trace) -> bool:
    """Whether Ray tasks are expected to be faster than one process."""
    work_items_per_layer = sum(point.ep for point in points) * test_trace.steps
    search_count = sum(point.placement == "search" for point in points)
    return (
        work_items_per_layer + search_count * WORK_ITEMS_PER_LAYER_SEARCH
    ) * test_trace.layers >= MIN_RAY_WORK_ITEMS


def estimate_grid(
    config: SweepConfig, points: Sequence[SweepPoint], *, use_ray: bool, address: str | None
) -> list[SweepResult]:
    """The result of each of `points`, in order."""
    with show_progress("Estimating points", len(points)) as advance_progress:
        if use_ray:
            results = _estimate_on_ray(config, points, address, advance_progress)
        else:
            results = _estimate_in_process(config, points, advance_progress)
    return [results[index] for index in range(len(points))]


def _estimate_in_process(
    config: SweepConfig, points: Sequence[SweepPoint], advance_progress: Callable[[float], None]
) -> dict[int, SweepResult]:
    """Results by point index. The steps of each batch size are sampled once."""
    indices_by_batch = defaultdict(list)
    for index, point in enumerate(points):
        indices_by_batch[point.batch].append(index)
    results = {}
    for batch, indices in indices_by_batch.items():
        split = config.load_split(batch)
        for index in indices:
            results[index] = estimate_point(config, points[index], split)
            advance_progress(1)
    return results


def _estimate_on_ray(
    config: SweepConfig,
    points: Sequence[SweepPoint],
    address: str | None,
    advance_progress: Callable[[float], None],
) -> dict[int, SweepResult]:
    """Results by point index."""
    from moe_runner.execution.ray_tasks import map_on_ray

    routes = config.trace.routes
    trace_bytes = config.trace.counts.nbytes + (0 if routes is None else routes.nbytes)
    # Longest first, so that no large point runs alone at the end.
    order = sorted(range(len(points)), key=lambda index: -points[index].ep)
    results = map_on_ray(
        estimate_point,
        config,
        [points[index] for index in order],
        address=address,
        object_store_bytes=2 * trace_bytes + 2**28,
        advance_progress=advance_progress,
    )
    return dict(zip(order, results, strict=True))
