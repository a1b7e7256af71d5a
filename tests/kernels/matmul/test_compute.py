"""Tile validation, and the distribution of tiles and split-K groups over threads."""

import threading
from functools import partial

import numpy as np
import pytest
import torch

from aicore_kernels.matmul import compute
from aicore_kernels.matmul.tile_table import TILE_DTYPE, build_tile_table
from aicore_kernels.torch_api.matmul import run_grouped_matmul
from tests.kernels.matmul.cases import assert_bit_identical, make_case
from tests.kernels.matmul.modes import FP8_BLOCK, FP8_BLOCK_SPLIT_K, KERNEL_MODES, W8A8

BARRIER_TIMEOUT_S = 30
TORCH_THREAD_COUNT = 3


@pytest.fixture
def multithreaded_torch():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(TORCH_THREAD_COUNT)
    yield
    torch.set_num_threads(original_thread_count)


def record_kernel_threads(monkeypatch, thread_count):
    """Return a set that collects the id of each thread that calls a generated kernel.

    A thread's first call waits for `thread_count` threads, so that no thread can finish all tasks before the
    others start. With fewer threads, it raises `BrokenBarrierError`.
    """
    thread_ids = set()
    barrier = threading.Barrier(thread_count, timeout=BARRIER_TIMEOUT_S)
    kernel_function_type = compute._KernelFunction

    def call_kernel(entry_address, *arguments):
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait()
        kernel_function_type(entry_address)(*arguments)

    monkeypatch.setattr(compute, "_KernelFunction", lambda entry_address: partial(call_kernel, entry_address))
    monkeypatch.setattr(compute, "_MULTIPLY_ADDS_PER_THREAD", 1)
    return thread_ids


@pytest.mark.parametrize("mode", KERNEL_MODES, ids=str)
@pytest.mark.parametrize(
    ("tile_m", "tile_n", "thread_count"), [(1, 330, 1), (4, 17, 3), (7, 100, 2), (256, 128, 5)]
)
def test_output_is_independent_of_tile_shape_and_thread_count(
    mode, tile_m, tile_n, thread_count, monkeypatch
):
    n = 330
    case = make_case(mode, [310, 0, 2], n, k=1100)
    expected = case.compute_output()
    tile_rows = [
        (expert, m0, min(m0 + tile_m, end_row), n0, min(n0 + tile_n, n))
        for expert, start_row, end_row in [(0, 0, 310), (2, 310, 312)]
        for m0 in range(start_row, end_row, tile_m)
        for n0 in range(0, n, tile_n)
    ]

    def compute_tiled_output(call, *_):
        out = call.allocate_output()
        compute.multiply_tiles(out[0], call.matmuls[0], np.array(tile_rows, TILE_DTYPE), thread_count)
        return out

    thread_ids = record_kernel_threads(monkeypatch, thread_count)
    assert_bit_identical(case.compute_output(partial(run_grouped_matmul, compute_tiled_output)), expected)
    assert len(thread_ids) == thread_count


def test_split_m_tiles_are_computed_on_all_torch_threads(multithreaded_torch, monkeypatch):
    case = make_case(FP8_BLOCK, [40], n=512, k=130)
    thread_ids = record_kernel_threads(monkeypatch, TORCH_THREAD_COUNT)
    case.assert_matches_reference(case.compute_output())
    assert len(thread_ids) == TORCH_THREAD_COUNT


def test_split_k_groups_are_computed_on_all_torch_threads(multithreaded_torch, monkeypatch):
    # With N <= 64 a group is a single tile, so each kernel call computes an entire group.
    case = make_case(FP8_BLOCK_SPLIT_K, [3, 0, 130, 1] * TORCH_THREAD_COUNT, n=60, m=9)
    thread_ids = record_kernel_threads(monkeypatch, TORCH_THREAD_COUNT)
    case.assert_matches_reference(case.compute_output())
    assert len(thread_ids) == TORCH_THREAD_COUNT


@pytest.mark.parametrize(
    "invalid_fields", [{"expert": 3}, {"m1": 6}, {"n1": 9}, {"m0": -1}, {"m0": 2}], ids=str
)
def test_empty_or_out_of_bounds_tile_is_rejected(invalid_fields):
    case = make_case(W8A8, [3, 0, 2], n=8, k=16)
    valid_fields = {"expert": 0, "m0": 0, "m1": 1, "n0": 0, "n1": 8}
    tiles = build_tile_table(**valid_fields | invalid_fields)

    def compute_blocks(call, *_):
        return compute.multiply_blocks(np.empty(8, np.uint16), call.matmuls[0], tiles)

    with pytest.raises(ValueError, match="empty or out of bounds"):
        case.compute_output(partial(run_grouped_matmul, compute_blocks))
