"""Connects to a running cluster through Ray's public API, with errors that name the cause.

Ray retries a failed connection for minutes, so the common causes are checked before it is called.
"""

import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from urllib.parse import urlsplit

import psutil
import ray

from moe_common.errors import InputError
from moe_common.signals import exit_on_signals, override_signal_handlers
from moe_runner.execution.environment import override_environment

CONNECT_TIMEOUT_S = 5

HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HTTP2_SETTINGS_HEADER = b"\x04\x00\x00\x00\x00\x00"
"""The type, flags and stream of a server's first frame. They follow three bytes of length."""

CONNECT_ENVIRONMENT = {
    "RAY_gcs_server_port_wait_time_s": "1",  # from 2.57: one attempt at a gRPC service that is not a Ray head
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # before 2.56: no warning about its future default
}

NOT_A_HEAD = "the service there is not a Ray head; give the address that `ray start --head` printed"
NOT_A_NODE = "this machine is not one of its nodes; run on one, or first `ray start --address {address}`"
WRONG_TOKEN = (
    "it did not accept the token; set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the one that the cluster "
    "was started with"
)


@contextmanager
def join_cluster(address: str) -> Iterator[None]:
    """Connect to the cluster at `address` (HOST:PORT) for the block."""
    _check_service(address)
    if not _has_local_raylet():
        raise _make_join_error(address, NOT_A_NODE.format(address=address))
    with exit_on_signals():
        try:
            _connect_driver(address)
            yield
        finally:
            with _preserve_sigterm_handler():
                ray.shutdown()  # disconnects; a joined cluster keeps running


def parse_address(address: str) -> tuple[str, int]:
    """(host, port)"""
    with suppress(ValueError):
        url = urlsplit(f"//{address}")
        if url.hostname and url.port and url.netloc == address:
            url.hostname.encode("idna")  # as `socket` does; raises for an empty or overlong label
            return url.hostname, url.port
    raise InputError(
        f"address {address!r} is not HOST:PORT; give the head node's address, such as 10.0.0.1:6379, "
        "and run on a node of that cluster ('auto' and ray:// addresses are not supported)"
    )


def _check_service(address: str) -> None:
    try:
        connection = socket.create_connection(parse_address(address), CONNECT_TIMEOUT_S)
    except OSError as error:
        raise InputError(
            f"no Ray cluster answers at {address} ({error}); give the address that `ray start --head` "
            "printed, or omit --address to run on this machine"
        ) from None
    with connection:
        uses_tls = os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")
        if not uses_tls and not _is_http2_server(connection):
            raise _make_join_error(address, f"{NOT_A_HEAD}, or set RAY_USE_TLS=1 if the cluster uses TLS")


def _is_http2_server(connection: socket.socket) -> bool:
    """A Ray head is one, since it serves gRPC."""
    try:
        connection.sendall(HTTP2_PREFACE)
        with connection.makefile("rb") as stream:
            return stream.read(3 + len(HTTP2_SETTINGS_HEADER))[3:] == HTTP2_SETTINGS_HEADER
    except OSError:
        return False


def _has_local_raylet() -> bool:
    """Every node runs one raylet process."""
    return any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"]))


def _connect_driver(address: str) -> None:
    try:
        with override_environment(CONNECT_ENVIRONMENT), _preserve_sigterm_handler():
            ray.init(address=address, logging_level=logging.WARNING, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise _make_join_error(address, _describe_join_error(address, error)) from error


def _preserve_sigterm_handler() -> AbstractContextManager[None]:
    """`ray.init` installs a SIGTERM handler that prints a crash report, and `ray.shutdown` resets it."""
    return override_signal_handlers([signal.SIGTERM], signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def _describe_join_error(address: str, error: Exception) -> str:
    # Ray replaces some of these errors with a ConnectionError.
    details = f"{error!r} {error.__context__!r}"
    if "AuthenticationError" in details:
        return WRONG_TOKEN
    if any(text in details for text in ("No node info found", "node_ip_address.json", "local raylet")):
        return NOT_A_NODE.format(address=address)
    if isinstance(error, ConnectionError):
        return NOT_A_HEAD
    return str(error)


def _make_join_error(address: str, cause: str) -> InputError:
    return InputError(f"cannot join the Ray cluster at {address}: {cause}")
