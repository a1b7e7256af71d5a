from dataclasses import replace

import numpy as np
import pytest

from aicore_kernels.scatter_slices import core_slices
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.kv_append import estimate_append_bytes, finish_appends, generate_appends
from moe_runner.kv_cache import KV_LAYOUTS, compute_request_lengths, compute_scatter_core_bytes

# (tokens, requests): decode, fewer tokens than requests, idle devices, ragged prefill, long prefill, empty
STEPS = [(64, 64), (6, 20), (2, 2), (45, 10), (1300, 5), (0, 3)]
DEVICE_COUNT = 4


def make_work_items(steps=STEPS):
    step_ids, device_ids = np.indices((len(steps), DEVICE_COUNT)).reshape(2, -1)
    token_counts, request_counts = np.array(steps)[step_ids].T
    unused_slots = np.zeros((len(step_ids), 1), np.int64)
    return WorkItems(
        step_ids=step_ids,
        layer_ids=step_ids % 2,
        device_ids=device_ids,
        slot_experts=unused_slots,
        group_sizes=unused_slots,
        expert_row_offsets=unused_slots,
        token_counts=token_counts,
        request_counts=request_counts,
        device_count=DEVICE_COUNT,
    )


def compute_actor_slices(appends, deployment, actor_count):
    vector_cores = np.arange(deployment.chip.vector_cores)
    actors = vector_cores // 2 % actor_count
    return [core_slices(appends.batch, vector_cores[actors == actor]) for actor in range(actor_count)]


def compute_work_item_cache(work_items, work_item_index, seed=0, actor_count=1):
    """The bytes of one work item's cache after the append."""
    deployment = make_deployment("granite-3.1-1b")
    appends = generate_appends(work_items, deployment, seed)
    assert not finish_appends(appends, compute_actor_slices(appends, deployment, actor_count)).any()
    return appends.get_work_item_cache(work_item_index).tobytes()


@pytest.mark.parametrize("kv_layout", KV_LAYOUTS)
@pytest.mark.parametrize(("model_name", "chip_name"), [("granite-3.1-1b", "950pr"), ("deepseek-v3", "910b2")])
def test_each_core_copies_the_estimated_bytes(kv_layout, model_name, chip_name):
    deployment = make_deployment(model_name, chip_name, kv_layout=kv_layout)
    model, chip = deployment.model, deployment.chip
    work_items = make_work_items()
    appends = generate_appends(work_items, deployment, seed=0)
    actor_slices = compute_actor_slices(appends, deployment, chip.cube_cores)
    expected_cores = np.arange(chip.vector_cores).reshape(chip.cube_cores, 2)
    np.testing.assert_array_equal([slices.cores for slices in actor_slices], expected_cores)
    assert finish_appends(appends, actor_slices).tolist() == [0] * len(work_items)

    work_item_lengths = [
        compute_request_lengths(token_count, request_count, DEVICE_COUNT, device_id)
        for token_count, request_count in STEPS
        for device_id in range(DEVICE_COUNT)
    ]
    expected = np.vstack(
        [compute_scatter_core_bytes(model, chip, kv_layout, lengths) for lengths in work_item_lengths]
    )
    actual = np.hstack([slices.row_counts for slices in actor_slices]) * appends.cache[0].nbytes
    np.testing.assert_array_equal(actual, expected)
    total_token_count = sum(token_count for token_count, _ in STEPS)
    assert expected.sum() == total_token_count * model.kv_bytes_per_token // model.layers
    allocated_bytes = appends.cache.nbytes + appends.batch.updates.nbytes
    assert estimate_append_bytes(work_items, deployment).sum() >= allocated_bytes


def test_work_item_cache_depends_on_seed_but_not_on_other_work_items_or_actor_count():
    work_items = make_work_items()
    single_work_item = work_items.select(np.array([13]))
    expected = compute_work_item_cache(single_work_item, 0)
    assert compute_work_item_cache(work_items, 13, actor_count=5) == expected
    assert compute_work_item_cache(single_work_item, 0, seed=1) != expected


def test_step_without_tokens_has_empty_cache():
    assert compute_work_item_cache(make_work_items([(0, 0)]), 0, actor_count=2) == b""


@pytest.mark.parametrize(
    "inject_fault",
    [
        pytest.param(lambda slices: [replace(slices, values=slices.values ^ 1)], id="wrong value"),
        pytest.param(lambda slices: [replace(slices, rows=slices.rows + 1)], id="wrong row"),
        pytest.param(lambda slices: [], id="missing"),
        pytest.param(lambda slices: [slices, slices], id="duplicate"),
    ],
)
def test_faulty_slices_are_mismatches_of_their_work_item_only(inject_fault):
    deployment = make_deployment("granite-3.1-1b")
    appends = generate_appends(make_work_items([(1, 1)]), deployment, seed=0)
    first_slices, *other_slices = compute_actor_slices(appends, deployment, actor_count=32)
    assert finish_appends(appends, inject_fault(first_slices) + other_slices).tolist() == [2, 0, 0, 0]
