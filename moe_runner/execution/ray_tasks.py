"""Runs independent function calls as Ray tasks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray

from moe_common.errors import InputError
from moe_runner.execution.ray_start import ray_session

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def map_on_ray(
    function: Callable[[Any, Argument], Result],
    common_argument: Any,
    arguments: Sequence[Argument],
    *,
    address: str | None,
    object_store_bytes: int,
    advance_progress: Callable[[float], None],
) -> list[Result]:
    """`function(common_argument, argument)` for each argument, submitted and returned in order.

    `common_argument` is put into the object store once.
    """
    with ray_session(address, object_store_bytes=object_store_bytes):
        if not ray.cluster_resources().get("CPU"):
            raise InputError("the Ray cluster has no CPUs for tasks; add a worker node, or pass --no-ray")
        common_handle, task = ray.put(common_argument), ray.remote(function)
        pending = {task.remote(common_handle, argument): index for index, argument in enumerate(arguments)}
        results = {}
        try:
            while pending:
                finished, _ = ray.wait(list(pending), timeout=1)
                for handle in finished:
                    results[pending.pop(handle)] = ray.get(handle)
                    advance_progress(1)
        except ray.exceptions.RayError as error:
            raise RuntimeError(f"{function.__name__} failed on Ray: {error}") from error
        finally:
            for handle in pending:  # a joined cluster would keep running them
                ray.cancel(handle)
    return [results[index] for index in range(len(arguments))]
