"""The entry points of an executor: the actor that emulates the devices' host on its node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import ray

from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.actor import ActorIncarnation
from moe_runner.execution.arena import Arena
from moe_runner.execution.backends.emulator import EmulatorBackend
from moe_runner.execution.operands import SeededOperands
from moe_runner.execution.pipeline import ExecutorSettings, TaskInput, TaskResult, run_task
from moe_runner.execution.pool import ObjectHandle, PoolClient


@dataclass(frozen=True)
class InlineClient:
    """Runs the calls of `size` actors in this process."""

    size: int

    def submit(self, actor_index: int, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)

    def gather(self, calls: Sequence[Any]) -> list[Any]:
        return list(calls)


def execute_task(
    settings_handles: list[ObjectHandle], arena_bytes: int, task: TaskInput
) -> tuple[TaskResult, dict[int, ActorIncarnation]]:
    """The task's result, and `PoolClient.incarnations`.

    The handle, of the `ExecutorSettings` and the client of the node's actors, is in a list because Ray would
    deserialize a bare one for every call.
    """
    settings, actors, arena = _open_executor(settings_handles[0], arena_bytes)
    with arena.open_scope():
        result, _ = run_task(settings, actors, arena, task)
    return result, actors.incarnations


@lru_cache(maxsize=1)
def _open_executor(
    settings_handle: ObjectHandle, arena_bytes: int
) -> tuple[ExecutorSettings, PoolClient, Arena]:
    """Only a cache, so that a restarted executor can run any task."""
    settings, actors = ray.get(settings_handle)
    return settings, actors, Arena(arena_bytes)


def load_compiled_code(deployment: Deployment) -> None:
    """Run a tiny task in this process. Executors and core actors forked from it then load nothing."""
    model = replace(
        deployment.model, hidden=256, expert_width=128, shared_width=0, latent_size=0, kv_heads=1, kv_dim=16
    )
    zeros, ones = np.zeros(1, np.int64), np.ones(1, np.int64)
    work_items = WorkItems(
        step_ids=zeros,
        layer_ids=zeros,
        device_ids=zeros,
        slot_experts=np.array([[0, 1]]),
        group_sizes=np.array([[2, 2]]),
        expert_row_offsets=np.array([[0, 0]]),
        token_counts=ones,
        request_counts=ones,
        device_count=1,
    )
    task = TaskInput(replace(deployment, model=model, capacity=None), work_items, SeededOperands(seed=0))
    settings = ExecutorSettings(checks_all_cells=False, backend=EmulatorBackend())
    run_task(settings, InlineClient(size=1), Arena(2**24), task)
