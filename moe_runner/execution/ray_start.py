"""Selects the Ray of a run: a private embedded one, the caller's, or a cluster at a given address."""

import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from ipaddress import ip_address

import ray

from moe_common.errors import InputError
from moe_runner.console import report_abrupt_exit
from moe_runner.execution.joining import join_cluster, parse_address
from moe_runner.execution.ray_internals.support import check_embedded_support

ABRUPT_EXIT_MESSAGE = (
    "error: the driver was terminated. Ray does that when the raylet of the driver's node or the head's GCS "
    "server has died; the other cause is SIGKILL, as when memory runs out."
)

_sessions_changed = threading.Condition()
_session_thread_ids: list[int] = []
"""One element for each open session. The first session owns Ray."""


@contextmanager
def ray_session(
    address: str | None = None,
    *,
    object_store_bytes: int,
    resources: Mapping[str, float] | None = None,
    preload: Sequence[str] = (),
    recovery_hint: str = "",
) -> Iterator[None]:
    """Ensure that Ray runs inside the block, and restore the previous state after it.

    A Ray that is already running is used and left running. Otherwise `address` (HOST:PORT) names the
    cluster to join, and without one a private Ray starts, with an object store of `object_store_bytes` and
    the custom `resources`. Its actors share one import of the modules named in `preload`, which must start
    no threads. Inside the block stdout is redirected to stderr, since Ray prints faults on stdout.
    If Ray terminates this process, `ABRUPT_EXIT_MESSAGE` and `recovery_hint` are printed there.
    """
    with ExitStack() as stack:
        with _sessions_changed:
            is_owner = not _session_thread_ids
            if is_owner:
                stack.enter_context(redirect_stdout(sys.stderr))
                stack.enter_context(report_abrupt_exit(f"{ABRUPT_EXIT_MESSAGE} {recovery_hint}".rstrip()))
            if ray.is_initialized():
                if address is not None:
                    _check_same_cluster(address)
            elif address is None:
                check_embedded_support()
                # Imported late, since only some Ray versions have the private names that it uses.
                from moe_runner.execution.ray_internals.embedded import run_embedded_ray

                stack.enter_context(run_embedded_ray(object_store_bytes, resources or {}, preload))
            else:
                stack.enter_context(join_cluster(address))
            _session_thread_ids.append(threading.get_ident())
        try:
            yield
        finally:
            with _sessions_changed:
                _session_thread_ids.remove(threading.get_ident())
                _sessions_changed.notify_all()
                if is_owner:  # sessions in other threads must end before Ray stops
                    _sessions_changed.wait_for(lambda: not _session_thread_ids)
                    stack.close()


def _check_same_cluster(address: str) -> None:
    running_address = ray.get_runtime_context().gcs_address
    host, port = parse_address(address)
    running_host, running_port = parse_address(running_address)
    if port != running_port or not _is_same_host(host, running_host):
        raise InputError(
            f"this process is already connected to the Ray at {running_address}, not {address}; "
            "call ray.shutdown() first, or omit the address to use the running Ray"
        )


def _is_same_host(host: str, other_host: str) -> bool:
    return host == other_host or not _resolve_host(host).isdisjoint(_resolve_host(other_host))


def _resolve_host(host: str) -> set[str]:
    """The IP addresses of `host`. Those of a loopback host include this node's address."""
    try:
        addresses = {str(socket_address[0]) for *_, socket_address in socket.getaddrinfo(host, None)}
    except OSError:
        return set()
    if any(ip_address(address).is_loopback for address in addresses):
        addresses.add(ray.util.get_node_ip_address())
    return addresses
