import threading

import numpy as np
import pytest
import torch

from aicore_kernels.scatter import host_copy
from aicore_kernels.torch_api import npu_scatter_list, npu_scatter_list_, scatter
from moe_common.arrays import ceil_div
from tests.kernels.scatter.cases import (
    assert_equal_tensors,
    generate_arguments,
    generate_tensor,
    read_storages,
    scatter_by_slicing,
)


def record_copy_threads(monkeypatch, thread_count):
    """Allow `thread_count` threads for any copy size -> the set that receives the ids of the copying threads.

    Each part waits at a barrier for one part on every other thread, so no thread can copy all the parts.
    """
    if thread_count > 1 and not torch.backends.openmp.is_available():
        pytest.skip("without OpenMP, the copy uses one thread")
    thread_ids = set()
    barriers = {count: threading.Barrier(count, timeout=60) for count in range(1, thread_count + 1)}
    copy_entries = host_copy.copy_entries

    def copy_after_barrier(*arguments):
        *_, part_count = arguments
        thread_ids.add(threading.get_ident())
        barriers[ceil_div(part_count, host_copy.PARTS_PER_THREAD)].wait()
        copy_entries(*arguments)

    monkeypatch.setattr(host_copy, "copy_entries", copy_after_barrier)
    monkeypatch.setattr(scatter, "MIN_BYTES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    return thread_ids


@pytest.mark.parametrize("thread_count", [1, 3])
def test_random_calls_match_slicing_and_write_no_other_bytes(thread_count, monkeypatch):
    thread_ids = record_copy_threads(monkeypatch, thread_count)
    rng = np.random.default_rng(thread_count)
    for _ in range(150):
        arguments = generate_arguments(rng)
        original_storages = read_storages(arguments["input"])
        expected = scatter_by_slicing(**arguments)
        assert_equal_tensors(npu_scatter_list(**arguments), expected)
        assert read_storages(arguments["input"]) == original_storages
        assert npu_scatter_list_(**arguments) is None
        assert read_storages(arguments["input"]) == read_storages(expected)
    assert len(thread_ids) >= thread_count  # OpenMP replaces threads when the team size changes


@pytest.mark.parametrize("thread_count", [1, 2])
def test_every_run_length_and_alignment_matches_slicing(thread_count, monkeypatch):
    thread_ids = record_copy_threads(monkeypatch, thread_count)
    rng = np.random.default_rng(0)
    indices = torch.arange(65)
    for run_bytes in (1, 2, 3, 4, 63, 64, 65, 128, 2047, 2048, 2049, 2112, 5003):
        tensors = [generate_tensor(rng, (3, run_bytes + 67), torch.uint8) for _ in range(65)]
        updates = generate_tensor(rng, (65, 3, run_bytes), torch.uint8)
        expected = scatter_by_slicing(tensors, indices, updates, axis=-1)
        thread_ids.clear()
        npu_scatter_list_(tensors, indices, updates, axis=-1)
        assert read_storages(tensors) == read_storages(expected)
        assert len(thread_ids) == thread_count


def test_overlapping_tensors_are_written_in_order_by_one_thread(monkeypatch):
    thread_ids = record_copy_threads(monkeypatch, thread_count=2)
    cache = torch.zeros(4)
    updates = torch.tensor([[1.0, 1, 1], [2, 2, 2]])
    npu_scatter_list_([cache, cache], torch.tensor([0, 1]), updates, axis=1)
    assert cache.tolist() == [1, 2, 2, 2]
    assert thread_ids == {threading.get_ident()}
