from dataclasses import replace

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.arena import Arena
from moe_runner.execution.backends.emulator import EmulatorBackend
from moe_runner.execution.executor import InlineClient
from moe_runner.execution.operands import SeededOperands
from moe_runner.execution.pipeline import ExecutorSettings, TaskInput, run_task
from moe_runner.execution.tasks import MAX_TASK_BYTES, build_memory_model, plan_tasks
from tests.runner.execution.small_work_items import SMALL_MODEL, make_work_items

DEPLOYMENT = make_deployment("deepseek-v3")


@pytest.fixture
def work_items():
    """Five decode steps of one layer, on 32 devices with 8 experts each."""
    step_ids, device_ids = np.indices((5, 32)).reshape(2, -1)
    group_sizes = np.random.default_rng(0).integers(0, 3, (len(step_ids), 8))
    return WorkItems(
        step_ids=step_ids,
        layer_ids=np.zeros_like(step_ids),
        device_ids=device_ids,
        slot_experts=np.arange(256).reshape(32, 8)[device_ids],
        group_sizes=group_sizes,
        expert_row_offsets=np.zeros_like(group_sizes),
        token_counts=np.full_like(step_ids, 32),
        request_counts=np.full_like(step_ids, 32),
        device_count=32,
    )


def list_task_devices(work_items, tasks):
    """The devices of each task, after checking that every work item is in exactly one."""
    assert sorted(np.concatenate([task.work_item_indices for task in tasks])) == list(range(len(work_items)))
    return [sorted(set(work_items.device_ids[task.work_item_indices].tolist())) for task in tasks]


def test_decode_steps_of_a_device_stay_in_one_task(work_items):
    tasks = plan_tasks(
        build_memory_model(work_items, DEPLOYMENT),
        min_task_count=48,
        executor_budget_bytes=0,
        max_bytes=2**34,
    )
    assert np.concatenate(list_task_devices(work_items, tasks)).tolist() == list(range(32))
    assert max(task.memory_bytes for task in tasks) <= MAX_TASK_BYTES


def test_tasks_shrink_to_fit_free_memory(work_items):
    work_items.group_sizes[np.arange(len(work_items)), work_items.step_ids] = 0  # no step has every expert
    memory = build_memory_model(work_items, DEPLOYMENT)
    _, largest_bytes = memory.find_largest_work_item()
    tasks = plan_tasks(memory, min_task_count=1, executor_budget_bytes=0, max_bytes=largest_bytes)
    assert len(list_task_devices(work_items, tasks)) > 32
    assert max(task.memory_bytes for task in tasks) <= largest_bytes
    memory.check_free_memory(largest_bytes + 5, reserved_bytes=5)
    with pytest.raises(InputError, match="GB of memory"):
        memory.check_free_memory(largest_bytes + 4, reserved_bytes=5)


def test_task_size_does_not_grow_with_the_step_count(work_items):
    long_items = work_items.select(np.tile(np.flatnonzero(work_items.device_ids == 0), 4000))
    tasks = plan_tasks(
        build_memory_model(long_items, DEPLOYMENT),
        min_task_count=1,
        executor_budget_bytes=2**40,
        max_bytes=2**40,
    )
    assert len(list_task_devices(long_items, tasks)) > 15
    assert max(task.memory_bytes for task in tasks) <= MAX_TASK_BYTES


@pytest.mark.parametrize("min_task_count", [3, 12])
def test_small_run_is_split_for_the_executors(work_items, min_task_count):
    deployment = make_deployment(replace(DEPLOYMENT.model, hidden=2048, expert_width=512))
    tasks = plan_tasks(
        build_memory_model(work_items, deployment),
        min_task_count,
        executor_budget_bytes=2**34,
        max_bytes=2**34,
    )
    assert min_task_count <= len(tasks) <= 2 * min_task_count


@pytest.mark.parametrize("quant", ["bf16", "w8a8", "mxfp4"])
@pytest.mark.parametrize("changes", [{}, {"gated": False, "latent_size": 1024, "shared_width": 2048}])
def test_estimate_bounds_the_memory_that_a_task_commits(quant, changes):
    deployment = make_deployment(replace(SMALL_MODEL, hidden=2048, expert_width=512, **changes), quant=quant)
    work_items = make_work_items(layer_ids=[0])
    memory = build_memory_model(work_items, deployment)
    estimated_bytes = memory.row_bytes.sum() + memory.estimate_weight_bytes(np.arange(len(work_items)))
    arena = Arena(2**30)
    run_task(
        ExecutorSettings(False, EmulatorBackend()),
        InlineClient(1),
        arena,
        TaskInput(deployment, work_items, SeededOperands(0)),
    )
    assert 0.6 * estimated_bytes <= arena.committed_bytes <= estimated_bytes + 2**21  # whole huge pages
