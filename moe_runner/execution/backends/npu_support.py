"""Checks whether NPUs can run a deployment, and starts their back end."""

import time
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from moe_common.formatting import format_count
from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import Deployment
from moe_runner.execution.backends.interface import Backend, BackendUnavailableError
from moe_runner.execution.backends.npu import NpuBackend, get_device_name
from moe_runner.execution.cluster import Node
from moe_runner.execution.options import ExecutionOptions, uses_embedded_ray
from moe_runner.execution.pool import Pool

NPU_ARCHITECTURES = {"Ascend910B": "910b", "Ascend910_93": "910b", "Ascend950": "950", "Ascend910_95": "950"}
"""By the prefix of the name that a device reports."""

RESOURCE_REPORT_LAG_S = 0.5  # Ray's count of free resources lags; nodes report every 0.1 s
RELEASE_TIMEOUT_S = 3  # for the NPUs of a run that has just ended to become free
RESERVATION_TIMEOUT_S = 30


def check_npu_support(deployment: Deployment, options: ExecutionOptions) -> None:
    """The checks that need no running Ray."""
    if uses_embedded_ray(options.address):
        from moe_runner.execution.ray_internals.resources import count_local_npus  # for the embedded Ray only

        if not count_local_npus():
            raise BackendUnavailableError("this machine has no NPU")
        if not find_spec("torch_npu"):
            raise BackendUnavailableError("torch_npu is not installed; install moe-runner[npu]")
    if deployment.mode.weight_format == "int4":
        raise BackendUnavailableError(
            "an NPU sums w4a8 in fp16, which the exact check of integer matmuls would reject"
        )
    if deployment.tile is not None or deployment.scheduler != "vendor":
        raise BackendUnavailableError(
            "an NPU schedules its own tiles, so it cannot follow --tile or --scheduler"
        )


def assign_npu_actors(
    deployment: Deployment, options: ExecutionOptions, nodes: Sequence[Node]
) -> dict[Node, int]:
    """The free NPUs of each node. Ray shows them only through a reservation, which is released again."""
    total_count = sum(int(node.resources.get("NPU", 0)) for node in nodes)
    actor_count = _resolve_actor_count(options.actors, total_count)
    reservation = placement_group([{"NPU": 1}] * actor_count, strategy="SPREAD")
    try:
        if not reservation.wait(RESERVATION_TIMEOUT_S):
            raise BackendUnavailableError(f"other jobs have just taken some of the {actor_count} free NPUs")
        actor_counts = Counter(placement_group_table(reservation)["bundles_to_node_id"].values())
    finally:
        remove_placement_group(reservation)
    return {node: actor_counts[node.node_id] for node in nodes if node.node_id in actor_counts}


def create_npu_backend(deployment: Deployment, actors: Pool) -> Backend:
    try:
        device_names = actors.gather(actors.broadcast(get_device_name))
    except RuntimeError as error:
        raise BackendUnavailableError(f"torch_npu does not start ({error})") from error
    for device_name in device_names:
        _check_architecture(device_name, deployment.chip)
    return NpuBackend(deployment, device_names)


def _resolve_actor_count(requested_count: int | None, total_count: int) -> int:
    """`requested_count`, or all free NPUs. An actor that requested a busy NPU would wait indefinitely."""
    if not total_count:
        raise BackendUnavailableError("the Ray cluster has no NPU resources")
    if requested_count and requested_count > total_count:
        raise BackendUnavailableError(
            f"--actors {requested_count} is more than the {format_count(total_count, 'NPU')}"
        )
    time.sleep(RESOURCE_REPORT_LAG_S)
    deadline = time.monotonic() + RELEASE_TIMEOUT_S
    while _count_free_npus() < total_count and time.monotonic() < deadline:
        time.sleep(0.1)
    free_count = _count_free_npus()
    if free_count < (requested_count or 1):
        raise BackendUnavailableError(
            f"other jobs use {total_count - free_count} of the {format_count(total_count, 'NPU')}"
        )
    return requested_count or free_count


def _count_free_npus() -> int:
    return int(ray.available_resources().get("NPU", 0))


def _check_architecture(device_name: str, chip: Chip) -> None:
    architectures = [arch for prefix, arch in NPU_ARCHITECTURES.items() if device_name.startswith(prefix)]
    if chip.arch not in architectures:
        hint = "give its preset as --chip" if architectures else "only the 910B, A3 and 950 are supported"
        raise BackendUnavailableError(f"the NPU is an {device_name}, not a {chip.name}; {hint}")
