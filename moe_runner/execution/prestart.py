"""Loads an embedded Ray's workers on another CPU, while the driver still imports, reads and estimates."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from moe_runner.execution.options import uses_embedded_ray
from moe_runner.execution.ray_internals.fork_server import prestart_fork_server, send_warm_up

if TYPE_CHECKING:
    from moe_runner.deployment.deployment import Deployment


def prestart_workers(address: str | None) -> AbstractContextManager[None]:
    """For a block that executes work items. Can be nested; does nothing unless Ray will be embedded."""
    if not uses_embedded_ray(address):
        return nullcontext()
    return prestart_fork_server(["moe_runner.execution.executor"])


def preload_kernels(deployment: "Deployment") -> None:
    """Inside `prestart_workers`: have the workers share one load of the deployment's compiled code."""
    send_warm_up(partial(_load_compiled_code, deployment))


def _load_compiled_code(deployment: "Deployment") -> None:
    from moe_runner.execution.executor import load_compiled_code

    load_compiled_code(deployment)
