"""The settings that keep a Ray node on loopback and from contacting outside addresses."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from ray._private import ray_constants
from ray._private.node import Node

from moe_runner.execution.environment import override_environment
from moe_runner.execution.ray_internals.fork_server import PRIVATE_ENVIRONMENT


@contextmanager
def apply_private_settings(token: str) -> Iterator[None]:
    """Nodes started in this block listen on loopback, require `token`, and contact no outside address."""

    def skip_api_server(node: Node, **_: object) -> None:
        node._webui_url = ""

    with (
        override_environment({**PRIVATE_ENVIRONMENT, "RAY_AUTH_TOKEN": token}),
        # The API server queries a cloud metadata address even with the dashboard and usage statistics off.
        patch.multiple(Node, start_api_server=skip_api_server),
        patch.multiple(Node, start_monitor=do_nothing, start_log_monitor=do_nothing),
        # Ray read these two from the environment when it was imported.
        patch.multiple(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False),
    ):
        yield


def do_nothing(*_args: object, **_kwargs: object) -> None:
    pass
