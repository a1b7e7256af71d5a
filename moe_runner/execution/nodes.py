"""The pools of one node: its core or device actors, and as many executors as its CPUs and memory allow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from moe_common.errors import InputError
from moe_common.formatting import format_count
from moe_runner.deployment.deployment import Deployment
from moe_runner.execution.actor import Actor, Executor
from moe_runner.execution.backends.interface import BackendUnavailableError
from moe_runner.execution.backends.selection import BackendSpec
from moe_runner.execution.cluster import Node, is_driver_node, list_live_nodes
from moe_runner.execution.host import get_free_memory_bytes
from moe_runner.execution.options import ExecutionOptions
from moe_runner.execution.pipeline import ExecutorSettings
from moe_runner.execution.pool import ObjectHandle, Pool, is_node_responsive, open_node_pool
from moe_runner.execution.tasks import ExecutionTask, MemoryModel, plan_tasks

MAX_EXECUTORS_PER_NODE = 64
EXECUTOR_PROCESS_BYTES = 2**28
"""An executor's libraries and temporary arrays."""
USABLE_MEMORY_FRACTION = 0.9
"""Of a node's free memory. Ray kills actors when a node is nearly full."""
PREFERRED_MEMORY_FRACTION = 0.5
"""Of a node's budget. Tasks shrink to stay within it, as far as that generates no weights again."""


@dataclass(frozen=True)
class RunPlan:
    """What is needed to start the pools of a run."""

    deployment: Deployment
    options: ExecutionOptions
    memory: MemoryModel
    checks_all_cells: bool
    executor_bytes: int = EXECUTOR_PROCESS_BYTES
    """Besides its arena."""
    driver_bytes: int = 0
    """What the driver will allocate on its node while tasks run."""


@dataclass(frozen=True)
class NodePools:
    node: Node
    actors: Pool
    executors: Pool
    settings_handle: ObjectHandle
    backend_notes: list[str]
    budget_bytes: int
    """For all the node's executors and their tasks."""
    executor_bytes: int

    def count_usable_executors(self, task_bytes: int) -> int:
        """How many executors can run tasks of `task_bytes` at the same time."""
        return min(self.executors.size, self.budget_bytes // (task_bytes + self.executor_bytes))


@contextmanager
def open_nodes(plan: RunPlan, spec: BackendSpec, notes: list[str]) -> Iterator[list[NodePools]]:
    """Start the pools on the nodes that the back end selects. Each has the memory for any one work item."""
    actor_counts = spec.assign_actors(plan.deployment, plan.options, list_live_nodes())
    if plan.options.nodes is not None and len(actor_counts) < plan.options.nodes:
        raise InputError(
            f"--nodes {plan.options.nodes} is more than the {format_count(len(actor_counts), 'node')} that "
            "can execute; give a lower count, or the --address of a larger cluster"
        )
    with ExitStack() as stack:
        pools = []
        for node, actor_count in actor_counts.items():
            suffix = f" of node {node.address}" if len(actor_counts) > 1 else ""
            executor_count = min(max(node.cpu_count, 1), len(plan.memory.work_items), MAX_EXECUTORS_PER_NODE)
            # Executors start first, since they have the most to load before the first launch.
            executors = stack.enter_context(
                open_node_pool(node, Executor, executor_count, suffix, resources={})
            )
            actors = stack.enter_context(
                open_node_pool(node, Actor, actor_count, suffix, spec.actor_resources)
            )
            pools.append((node, actors, executors))

        nodes = []
        for node, actors, executors in pools:
            try:
                nodes.append(_prepare_node(plan, spec, node, actors, executors))
            except (RuntimeError, BackendUnavailableError):
                if is_node_responsive(node, actors.timeouts):
                    raise
                notes.append(f"Node {node.address} was lost while its actors started.")
        if not nodes:
            nodes = stack.enter_context(open_nodes(plan, spec, notes))
        yield nodes


def _prepare_node(plan: RunPlan, spec: BackendSpec, node: Node, actors: Pool, executors: Pool) -> NodePools:
    backend = spec.create_backend(plan.deployment, actors)  # waits for the actors, whose memory then counts
    [free_bytes] = executors.gather([executors.submit(0, get_free_memory_bytes)])
    reserved_bytes = int((1 - USABLE_MEMORY_FRACTION) * free_bytes) + (
        plan.driver_bytes if is_driver_node(node) else 0
    )
    plan.memory.check_free_memory(
        free_bytes, reserved_bytes + plan.executor_bytes, f" on node {node.address}"
    )
    return NodePools(
        node=node,
        actors=actors,
        executors=executors,
        settings_handle=executors.share((ExecutorSettings(plan.checks_all_cells, backend), actors.client)),
        backend_notes=backend.notes,
        budget_bytes=free_bytes - reserved_bytes,
        executor_bytes=plan.executor_bytes,
    )


def plan_node_tasks(
    memory: MemoryModel, nodes: list[NodePools], tasks_per_executor: float = 3
) -> list[ExecutionTask]:
    """Tasks that any of `nodes` can run. With several each, the executors finish at about the same time."""
    executor_budget_bytes = min(
        int(PREFERRED_MEMORY_FRACTION * pools.budget_bytes) // pools.executors.size for pools in nodes
    )
    return plan_tasks(
        memory,
        min_task_count=tasks_per_executor * sum(pools.executors.size for pools in nodes),
        executor_budget_bytes=executor_budget_bytes - nodes[0].executor_bytes,
        max_bytes=min(pools.budget_bytes for pools in nodes) - nodes[0].executor_bytes,
    )
