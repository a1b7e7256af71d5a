"""Checks a placement against a device's memory and `--capacity`, as `replay` does."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moe_common.arrays import ceil_div
from moe_common.errors import InputError
from moe_runner.deployment.batches import build_batches, build_decode_batches
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.memory import Memory, estimate_device_memory
from moe_runner.deployment.placement import Placement, PlacementPeriod
from moe_runner.deployment.slots import compute_slots_per_device
from moe_runner.deployment.workload import Workload
from moe_workloads.traces.trace import Trace


class DeviceLimitError(InputError):
    """A placement exceeds a device's memory or `--capacity`."""


def extend_capacity(deployment: Deployment, row_count: int) -> Deployment:
    """`deployment` with a buffer for `row_count` rows: `--capacity` constrains only the final placement."""
    if deployment.capacity is None or deployment.capacity >= row_count:
        return deployment
    return replace(deployment, capacity=row_count)


def estimate_weight_memory(
    deployment: Deployment, device_count: int, slot_count: int, max_row_count: int = 0
) -> Memory:
    """Memory without requests. A placement that leaves too little for them still serves a smaller batch."""
    batches = build_decode_batches(deployment.serving, device_count, request_counts=0)
    return estimate_device_memory(deployment, slot_count, batches, max_row_count)


def find_cache_error(deployment: Deployment, placement: Placement, trace: Trace) -> str | None:
    """An error message if the requests of a step of `trace` do not fit beside `placement`."""
    if trace.summed:
        return None
    batches = build_batches(trace, deployment.model.top_k, placement.device_count, deployment.serving)
    return estimate_device_memory(deployment, placement.slot_count, batches).capacity_error


def check_balanced_memory(
    deployment: Deployment, device_count: int, redundant_count: int, traces: Sequence[Trace]
) -> None:
    """Raise if no placement with these counts fits in memory, even one that balances all of `traces`."""
    expert_count = deployment.model.experts
    max_assignment_count = max(
        (int(trace.counts.sum(axis=2, dtype=np.int64).max()) for trace in traces if not trace.summed),
        default=0,
    )
    balanced_row_count = ceil_div(max_assignment_count, device_count)

    def find_memory_error(redundant_count: int) -> str | None:
        slot_count = compute_slots_per_device(expert_count, device_count, redundant_count)
        return estimate_weight_memory(deployment, device_count, slot_count, balanced_row_count).capacity_error

    if error := find_memory_error(redundant_count):
        if not find_memory_error(-expert_count % device_count):
            error += ", or lower --redundant"
        raise DeviceLimitError(
            f"no placement fits on {device_count} x {deployment.chip.name}: even if balanced, {error}"
        )


def find_limit_error(deployment: Deployment, placement: Placement, traces: Sequence[Trace]) -> str | None:
    """An error message if `placement` exceeds `--capacity` or the memory in a step of `traces`."""
    row_count = 0
    for trace in traces:
        if not trace.summed:  # a sum has no step size
            periods = [PlacementPeriod(slice(0, trace.steps), placement)]
            workload = Workload(trace, deployment, periods, placement.replica_rule)
            row_count = max(row_count, workload.compute_max_row_count())
    try:
        deployment.get_buffer_row_counts(np.array(row_count))
    except InputError as error:
        return str(error)
    return estimate_weight_memory(
        deployment, placement.device_count, placement.slot_count, row_count
    ).capacity_error
