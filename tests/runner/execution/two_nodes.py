"""A two-node Ray cluster on loopback, for tests whose driver runs in a subprocess.

The driver connects to the head node. A separate process starts the nodes, since the test process may already
be connected to another Ray.
"""

import json
import os
import secrets
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import psutil
import ray.cluster_utils

from moe_runner.execution.actor import Actor
from moe_runner.execution.ray_internals.fork_server import create_temporary_directory
from moe_runner.execution.ray_internals.private_settings import (
    apply_private_settings,
)
from moe_runner.execution.ray_start import ray_session
from tests.runner.execution.processes import (
    create_private_home,
    get_command_line,
    kill_process_tree,
    read_report,
    start_python,
)


@dataclass(frozen=True)
class TwoNodeCluster:
    address: str
    env: dict
    """The environment variables that a driver needs to join."""
    head_raylet: psutil.Process
    worker_raylet: psutil.Process

    def kill_worker_node(self):
        kill_process_tree(self.worker_raylet)


def list_actor_processes(*raylets):
    """The pool actors on the nodes of `raylets`."""
    children = [child for raylet in raylets for child in raylet.children()]
    return [child for child in children if get_command_line(child).startswith(f"ray::{Actor.__name__}")]


@contextmanager
def start_two_nodes(worker_env=None, node_timeout_s=3, object_store_bytes=2**28, head_cpu_count=1):
    """The worker node has one CPU, and its processes also get the variables in `worker_env`.

    An unresponsive node is declared dead after about `node_timeout_s`; Ray's default is 15.
    """
    directory = Path(create_temporary_directory())
    (directory / "ray").mkdir()  # Ray records the address here, where a plain `ray.init()` does not look
    env = {
        **create_private_home(directory / "home"),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    settings = {
        "directory": str(directory),
        "worker_env": worker_env,
        "head_cpu_count": head_cpu_count,
        "node_timeout_s": node_timeout_s,
        "object_store_bytes": object_store_bytes,
    }
    host_env = {**env, "RAY_TMPDIR": str(directory)}
    try:
        with start_python("-m", __name__, json.dumps(settings), env=host_env) as host_process:
            address, env["HEAD_NODE_ID"], head_pid, worker_pid = read_report(host_process)
            yield TwoNodeCluster(address, env, psutil.Process(head_pid), psutil.Process(worker_pid))
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def join_two_nodes():
    """Connect this process to a new cluster."""
    with (
        start_two_nodes(node_timeout_s=15, object_store_bytes=2**31) as cluster,
        patch.dict(os.environ, {name: cluster.env[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}),
        # Otherwise Ray replaces the loopback address with the machine's external one.
        patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        ray_session(cluster.address, object_store_bytes=0),
    ):
        yield


def _run_nodes(directory, worker_env, node_timeout_s, object_store_bytes, head_cpu_count):
    """Report the address, the head's node id and the raylets' process ids, then run until stdin closes."""
    health_check_config = {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 1000,
        "health_check_failure_threshold": node_timeout_s,
    }
    node_options = {
        "resources": {"TPU": 0},
        "temp_dir": f"{directory}/ray",
        "object_store_memory": object_store_bytes,
    }
    with apply_private_settings(os.environ["RAY_AUTH_TOKEN"]):
        cluster = ray.cluster_utils.Cluster()
        nodes = [
            cluster.add_node(
                **node_options,
                num_cpus=head_cpu_count,
                include_dashboard=False,
                _system_config=health_check_config,
            ),
            cluster.add_node(**node_options, env_vars=worker_env),
        ]
        raylet_pids = [node.all_processes["raylet"][0].process.pid for node in nodes]
        print(json.dumps([cluster.address, cluster.head_node.node_id, *raylet_pids]), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _run_nodes(**json.loads(sys.argv[1]))
