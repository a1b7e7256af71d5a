"""The nodes of the running Ray."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import ray


@dataclass(frozen=True)
class Node:
    node_id: str
    address: str
    resources: Mapping[str, float] = field(compare=False)

    @property
    def cpu_count(self) -> int:
        return int(self.resources.get("CPU", 0))


def check_ray_running() -> None:
    if not ray.is_initialized():  # Ray would start itself, without the private settings of `ray_session`
        raise RuntimeError("Ray is not running; use pools inside `with ray_session(...)`")


def list_live_nodes() -> list[Node]:
    """Those with the most CPUs first. Raises `RuntimeError` if the driver's own node is dead."""
    check_ray_running()
    records = {record["NodeID"]: record for record in ray.nodes() if record["Alive"]}
    driver_record = records.get(ray.get_runtime_context().get_node_id())
    if driver_record is None or _is_port_closed(
        driver_record["NodeManagerAddress"], driver_record["NodeManagerPort"]
    ):
        raise RuntimeError(
            "Ray's raylet on the driver's node has died: it crashed or was killed, as when memory runs out"
        )
    nodes = [
        Node(node_id=node_id, address=record["NodeManagerAddress"], resources=record["Resources"])
        for node_id, record in records.items()
    ]
    return sorted(nodes, key=lambda node: (-node.cpu_count, node.address, node.node_id))


def is_driver_node(node: Node) -> bool:
    return node.node_id == ray.get_runtime_context().get_node_id()


def _is_port_closed(address: str, port: int) -> bool:
    """Ray takes 15 s to notice a dead raylet, and then terminates the driver without an exception."""
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def distribute_actors(actor_count: int, nodes: Sequence[Node]) -> list[Node]:
    """The node of each actor. Each node gets a contiguous range of actors, in proportion to its CPUs."""
    # The tiny default keeps the total positive when no node has a CPU.
    cumulative_cpus = np.cumsum([node.cpu_count or 1e-9 for node in nodes])
    actor_midpoints = (np.arange(actor_count) + 0.5) / actor_count * cumulative_cpus[-1]
    return [nodes[index] for index in np.searchsorted(cumulative_cpus, actor_midpoints)]
