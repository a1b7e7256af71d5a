import numpy as np
import pytest
import torch

from aicore_kernels.torch_api import pack_weight
from tests.kernels.matmul.cases import copy_before_guard_page, make_case
from tests.kernels.matmul.modes import ALL_MODES, KERNEL_MODES, MatmulMode


@pytest.mark.parametrize("mode", KERNEL_MODES, ids=str)
@pytest.mark.parametrize(("n", "k"), [(2200, 70), (66, 17000), (2, 4)])
@pytest.mark.parametrize("transposed", [False, True])
def test_shapes_larger_and_smaller_than_one_chunk_match_reference(mode, n, k, transposed):
    case = make_case(mode, [3, 9], n, k=k, transposed=transposed)
    packed_case = case.replace_tensors(weight=pack_weight(case.weight))
    case.assert_matches_reference(case.compute_output())
    case.assert_matches_reference(packed_case.compute_output())


def test_block_scales_are_multiplied_first_and_each_step_rounds_to_fp32():
    m, k, n = 9, 384, 130
    # With small integers, each block's product is exact in any summation order.
    rng = np.random.default_rng(0)
    x = rng.integers(-8, 9, (m, k)).astype(np.float32)
    weight = rng.integers(-8, 9, (k, n)).astype(np.float32)
    case = make_case(MatmulMode("e4m3", "e4m3", "block", out_format="fp32"), [m], n, k=k).replace_tensors(
        x=torch.from_numpy(x).to(torch.float8_e4m3fn),
        weight=torch.from_numpy(weight[None]).to(torch.float8_e4m3fn),
    )
    x_scale = case.tensors["per_token_scale"].numpy()
    weight_scale = case.tensors["scale"][0].numpy()
    expected = np.zeros((m, n), np.float32)
    for block_index in range(k // 128):
        block = slice(128 * block_index, 128 * (block_index + 1))
        scale = x_scale[:, block_index, None] * weight_scale[block_index, np.arange(n) // 128]
        expected += (x[:, block] @ weight[block]) * scale
    np.testing.assert_array_equal(case.compute_output(), expected)


@pytest.mark.parametrize("mode", ALL_MODES, ids=str)
def test_kernels_do_not_read_past_end_of_tensors(mode):
    for seed, group_sizes in enumerate(([5, 1], [5, 1], [1, 7], [1, 7])):
        case = make_case(mode, group_sizes, n=70, k=134, m=134, seed=seed, transposed=seed % 2 == 1)
        guarded_tensors = {name: copy_before_guard_page(tensor) for name, tensor in case.tensors.items()}
        case.assert_matches_reference(case.replace_tensors(**guarded_tensors).compute_output())
