import numpy as np
import pytest
import torch

import moe_runner
from aicore_kernels import torch_api
from moe_common.errors import InputError
from tests.kernels.matmul.cases import NZ_FORMAT, assert_bit_identical, make_case, make_ragged_case
from tests.kernels.matmul.mixed_width_cases import CASE_FACTORIES
from tests.kernels.matmul.modes import ALL_MODES, FP8_BLOCK, FP8_BLOCK_SPLIT_K, MatmulMode


@pytest.fixture(scope="module")
def core_pool(shared_ray):
    with moe_runner.open_cores("950pr", actors=2) as core_pool:
        yield core_pool


@pytest.mark.parametrize("case_name", CASE_FACTORIES)
def test_matmul_with_4_bit_weights_matches_in_process_call(core_pool, case_name):
    case = CASE_FACTORIES[case_name]()
    for weight in case.weight, torch_api.pack_weight(case.weight):
        (actual,), _, _ = core_pool.npu_grouped_matmul([case.x], [weight], **case.options)
        assert_bit_identical(actual, case.compute_output())


@pytest.mark.parametrize("mode", ALL_MODES, ids=str)
@pytest.mark.parametrize(("seed", "is_packed"), [(2, False), (3, True)])
def test_matmul_matches_in_process_call_and_reports_core_metrics(core_pool, mode, seed, is_packed):
    case = make_ragged_case(mode, seed)
    expected = case.compute_output()
    if is_packed and not mode.split_k:
        case = case.replace_tensors(weight=torch_api.pack_weight(case.weight))
    (actual,), cores, tiles = case.call_operator(core_pool.npu_grouped_matmul)
    assert_bit_identical(actual, expected)
    assert cores["tiles"].tolist() == np.bincount(tiles["core"], minlength=32).tolist()
    # The pool skips redundant tiles, whose cells another core also computes.
    has_computed_tiles = cores["core"].isin(tiles["core"][tiles["redundant"] == 0])
    assert (cores["host_cpu_s"][has_computed_tiles] > 0).all()
    assert (cores["host_cpu_s"][~has_computed_tiles] == 0).all()


def test_core_metrics_follow_vendor_schedule(core_pool):
    case = make_case(FP8_BLOCK, [300, 0, 40], n=384, k=128)
    cores = case.call_operator(core_pool.npu_grouped_matmul).cores
    assert cores["cells"].tolist() == [256 * 128, 44 * 128] * 3 + [40 * 128] * 3 + [0] * 23
    assert np.sign(cores["host_cpu_s"]).tolist() == [1] * 9 + [0] * 23


def test_zero_fill_of_empty_split_k_group_is_divided_among_cores(core_pool):
    case = make_case(FP8_BLOCK_SPLIT_K, [5, 0], n=20, m=30)
    (out,), cores, _ = case.call_operator(core_pool.npu_grouped_matmul)
    assert not out[1].any()
    assert cores["zeroed_cells"].tolist() == [32] * 18 + [24] + [0] * 13


def test_unpacked_weight_is_not_cached_between_calls(core_pool):
    case = make_case(MatmulMode("int8", "int8", out_format="int32"), [3], n=8, k=16)
    assert case.call_operator(core_pool.npu_grouped_matmul).outputs[0].any()
    case.weight.zero_()
    assert not case.call_operator(core_pool.npu_grouped_matmul).outputs[0].any()


def test_scatter_list_runs_on_vector_cores(core_pool):
    caches = [torch.randn(20, 9, 16) for _ in range(5)]
    indices = torch.tensor([0, 1, 2, 3, 6])
    updates = torch.randn(5, 20, 3, 16)
    mask = torch.tensor([1, 1, 0, 1, 1], dtype=torch.uint8)
    expected = torch_api.npu_scatter_list(caches, indices, updates, mask)

    outputs, cores = core_pool.npu_scatter_list(caches, indices, updates, mask)
    torch.testing.assert_close(outputs, expected, rtol=0, atol=0)
    assert cores["units"].tolist() == [2] * 50 + [0] * 14
    core_pool.npu_scatter_list_(caches, indices, updates, mask)
    torch.testing.assert_close(caches, expected, rtol=0, atol=0)


def test_format_unsupported_by_chip_raises_input_error(shared_ray):
    case = make_case(FP8_BLOCK, [3], n=8, k=16)
    with (
        moe_runner.open_cores("910b2", actors=1) as core_pool,
        pytest.raises(InputError, match="has no e4m3"),
    ):
        case.call_operator(core_pool.npu_grouped_matmul)


@pytest.mark.parametrize(("cast_to_nz", "expected_width"), [(False, 256), (True, 1024)])
def test_910b_uses_wide_decode_tiles_only_for_nz_weights(shared_ray, cast_to_nz, expected_width):
    x = torch.ones(4, 8, dtype=torch.bfloat16)
    weights = list(torch.ones(4, 8, 2048, dtype=torch.bfloat16))
    if cast_to_nz:
        weights = [torch_api.npu_format_cast(weight, NZ_FORMAT) for weight in weights]
    with moe_runner.open_cores("910b2", actors=1) as core_pool:
        (out,), _, tiles = core_pool.npu_grouped_matmul([x], weights, group_list=[1, 2, 3, 4], split_item=2)
    assert (out == 8).all()
    assert set(tiles["n1"] - tiles["n0"]) == {expected_width}


def test_open_cores_rejects_unknown_scheduler():
    with pytest.raises(InputError, match="'best' is unknown"), moe_runner.open_cores(scheduler="best"):
        pass
