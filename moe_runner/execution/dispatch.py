"""The driver's loop: give each task to an idle executor, watch the actors, and repeat a lost node's tasks."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import ray

from moe_common.arrays import round_up
from moe_runner.execution.cluster import list_live_nodes
from moe_runner.execution.executor import execute_task
from moe_runner.execution.nodes import NodePools
from moe_runner.execution.pipeline import TaskInput, TaskResult
from moe_runner.execution.pool import ObjectHandle, PendingCall, is_node_responsive
from moe_runner.execution.tasks import ExecutionTask

_ARENA_STEP_BYTES = 2**31
"""An arena's capacity is only address space, so it exceeds twice the estimate by this much or more."""


class _RunningTask(NamedTuple):
    task: ExecutionTask
    pools: NodePools
    call: PendingCall


@dataclass
class Dispatcher:
    nodes: list[NodePools]
    reopen_nodes: Callable[[], list[NodePools]]
    """Called when every node of the run has been lost."""
    notes: list[str] = field(default_factory=list)
    _max_task_bytes: int = 0
    """Of all tasks so far, since an arena's memory stays committed."""
    _idle_executors: deque[tuple[NodePools, int]] = field(default_factory=deque)
    _waiting_tasks: deque[ExecutionTask] = field(default_factory=deque)
    _running_tasks: dict[ObjectHandle, _RunningTask] = field(default_factory=dict)

    def get_nodes(self) -> list[NodePools]:
        """Starts new pools if all have been lost."""
        if not self.nodes:
            self.nodes = self.reopen_nodes()
        return self.nodes

    def reserve_executors(self, tasks: Sequence[ExecutionTask]) -> int:
        """Make as many executors idle as fit in memory with these `tasks` -> that count."""
        self._max_task_bytes = max([self._max_task_bytes, *(task.memory_bytes for task in tasks)])
        executors = []
        for pools in self.get_nodes():
            usable_count = pools.count_usable_executors(self._max_task_bytes)
            if not usable_count:
                raise RuntimeError(
                    f"node {pools.node.address} has too little free memory for the remaining tasks"
                )
            executors += [(pools, index) for index in range(usable_count)]
        self._idle_executors = deque(sorted(executors, key=lambda executor: executor[1]))  # nodes alternate
        return len(executors)

    def run_tasks(
        self, tasks: Sequence[ExecutionTask], build_input: Callable[[ExecutionTask], TaskInput]
    ) -> Iterator[tuple[ExecutionTask, TaskResult]]:
        """Start `tasks` in order, and yield them as they finish.

        Ray itself runs a call again when its actor has restarted, be it an executor or a core actor.
        """
        self.reserve_executors(tasks)
        self._waiting_tasks += tasks
        last_check_time = time.monotonic()
        stalled_check_count = 0
        while self._waiting_tasks or self._running_tasks:
            self._submit_tasks(build_input)
            timeouts = self.nodes[0].executors.timeouts
            finished_handles, _ = ray.wait(list(self._running_tasks), timeout=timeouts.check_interval_s)
            for handle in finished_handles:
                stalled_check_count = 0
                task = self._running_tasks[handle].task
                if result := self._collect_result(handle):
                    self._submit_tasks(build_input)  # the executor works while the caller handles the result
                    yield task, result
            # Timeouts count checks, not wall time, so that suspending the driver triggers none.
            if time.monotonic() - last_check_time >= timeouts.check_interval_s:
                self._check_nodes()
                last_check_time = time.monotonic()
                stalled_check_count += 1
                if stalled_check_count * timeouts.check_interval_s > timeouts.call_s:
                    raise RuntimeError(f"no execution task finished in {timeouts.call_s:g} s")
        self._collect_notes()

    def _submit_tasks(self, build_input: Callable[[ExecutionTask], TaskInput]) -> None:
        if self._waiting_tasks and not self.nodes:
            self.reserve_executors(tasks=[])
        arena_bytes = round_up(2 * self._max_task_bytes, _ARENA_STEP_BYTES) + _ARENA_STEP_BYTES
        while self._waiting_tasks and self._idle_executors:
            task = self._waiting_tasks.popleft()
            pools, index = self._idle_executors.popleft()
            call = pools.executors.submit(
                index, execute_task, [pools.settings_handle], arena_bytes, build_input(task)
            )
            self._running_tasks[call.result_handle] = _RunningTask(task, pools, call)

    def _collect_result(self, handle: ObjectHandle) -> TaskResult | None:
        """None if the task failed because its node was lost."""
        _, pools, call = self._running_tasks[handle]
        try:
            [(result, incarnations)] = pools.executors.gather([call])
        except RuntimeError:
            if is_node_responsive(pools.node, pools.executors.timeouts):
                raise
            self._remove_node(pools)
            return None
        del self._running_tasks[handle]
        for actor_index, incarnation in incarnations.items():
            pools.actors.record_incarnation(actor_index, incarnation)
        self._idle_executors.append((pools, call.actor_index))
        return result  # type: ignore[no-any-return]

    def _check_nodes(self) -> None:
        live_nodes = list_live_nodes()
        for pools in list(self.nodes):
            if pools.node in live_nodes:
                pools.executors.check_health(range(pools.executors.size))
                pools.actors.check_health(range(pools.actors.size))
            else:
                self._remove_node(pools)

    def _remove_node(self, pools: NodePools) -> None:
        list_live_nodes()  # raises if the node is the driver's
        self._collect_notes()
        self.notes.append(
            f"Node {pools.node.address} was lost; its unfinished tasks were run on other nodes."
        )
        self.nodes = [other for other in self.nodes if other is not pools]
        self._idle_executors = deque(
            executor for executor in self._idle_executors if executor[0] is not pools
        )
        for handle, running in reversed(list(self._running_tasks.items())):
            if running.pools is pools:
                self._waiting_tasks.appendleft(running.task)
                del self._running_tasks[handle]

    def _collect_notes(self) -> None:
        for pools in self.nodes:
            for pool in pools.executors, pools.actors:
                self.notes += pool.notes
                pool.notes.clear()
