"""Checks whether the installed Ray can be the embedded one. Importable with any Ray version."""

import pkgutil
import sys
from collections.abc import Iterable

import ray

from moe_common.errors import InputError

MIN_EMBEDDED_VERSION = (2, 53)
FIRST_UNTESTED_VERSION = (2, 62)
MIN_FORK_SERVER_VERSION = (2, 61)
"""Earlier versions read RAY_JOB_ID once, when Ray is imported, so a forked worker aborts."""

REQUIRED_NAMES = (
    "ray._private.authentication_test_utils:reset_auth_token_state",
    "ray._private.node:Node.kill_all_processes",
    "ray._private.node:Node.live_processes",
    "ray._private.node:Node.start_api_server",
    "ray._private.node:Node.start_log_monitor",
    "ray._private.node:Node.start_monitor",
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "ray._private.ray_constants:OBJECT_STORE_MINIMUM_MEMORY_BYTES",
    "ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER",
    "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "ray._private.utils:get_num_cpus",
    "ray._private.utils:set_sigterm_handler",
)
FORK_SERVER_NAMES = (
    "ray._private.node:Node.get_gcs_client",
    "ray._private.node:Node.start_raylet",
    "ray._private.services:_site_flags",
    "ray._private.services:start_ray_process",
    "ray._private.workers.default_worker",
)


def check_embedded_support() -> None:
    """Raise unless this Ray can start with a token, on loopback only, and without outside requests."""
    if _get_ray_version() < MIN_EMBEDDED_VERSION:
        cause = "is too old"
    elif missing_names := _find_missing_names(REQUIRED_NAMES):
        cause = f"lacks {', '.join(missing_names)}, so it is unable"
    else:
        return
    requirement = "ray>={}.{},<{}.{}".format(*MIN_EMBEDDED_VERSION, *FIRST_UNTESTED_VERSION)
    raise InputError(
        f"Ray {ray.__version__} {cause} to start with a token, on loopback only and without outside "
        f"requests; install '{requirement}', join a cluster with --address HOST:PORT, or pass --execute 0"
    )


def can_fork_workers() -> bool:
    """If not, Ray starts its stock workers. Outside Linux, system libraries are not fork-safe."""
    return (
        sys.platform == "linux"
        and _get_ray_version() >= MIN_FORK_SERVER_VERSION
        and not _find_missing_names(FORK_SERVER_NAMES)
    )


def _get_ray_version() -> tuple[int, ...]:
    """(major, minor)"""
    return tuple(int(part) for part in ray.__version__.split(".")[:2])


def _find_missing_names(names: Iterable[str]) -> list[str]:
    missing_names = []
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            missing_names.append(name)
    return missing_names
