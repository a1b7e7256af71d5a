"""Weights packed by `pack_weight`."""

import pytest
import torch

from aicore_kernels.torch_api import npu_grouped_matmul, pack_weight
from moe_common.errors import InputError
from tests.kernels.matmul.cases import TAGS, make_case
from tests.kernels.matmul.modes import W8A8, MatmulMode


@pytest.mark.parametrize("mode", [W8A8, MatmulMode("hif8", "hif8", "block")], ids=str)
def test_packed_weight_does_not_alias_source_tensor(mode):
    case = make_case(mode, [3], n=8, k=16)
    packed_case = case.replace_tensors(weight=pack_weight(case.weight))
    case.weight.zero_()
    case.assert_matches_reference(packed_case.compute_output())


@pytest.mark.parametrize("is_k_contiguous", [False, True])
@pytest.mark.parametrize("is_tagged", [False, True])
def test_packed_fp4_weight_retains_its_format(is_tagged, is_k_contiguous):
    x = torch.full((2, 4), 0x22, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)  # 1, 1, ...
    weight = torch.full((1, 8, 4), 0x42, dtype=torch.uint8)  # 1, 2, 1, 2, ... along the contiguous axis
    if not is_tagged:
        weight = weight.view(x.dtype)
    if is_k_contiguous:
        weight = weight.transpose(1, 2)
    (out,) = npu_grouped_matmul(
        [x],
        [pack_weight(weight, weight_dtype=TAGS["e2m1"] if is_tagged else None)],
        scale=[torch.ones(1, 1, 8, 2).to(torch.float8_e8m0fnu)],
        per_token_scale=[torch.ones(2, 1, 2).to(torch.float8_e8m0fnu)],
        group_list=torch.tensor([2]),
        group_type=0,
        split_item=2,
        output_dtype=torch.float32,
    )
    expected_row = [12] * 8 if is_k_contiguous else [8, 16] * 4
    assert out.tolist() == [expected_row] * 2


def test_transposing_packed_weight_raises_input_error():
    packed_weight = pack_weight(torch.ones(1, 8, 4, dtype=torch.int8))
    with pytest.raises(InputError, match=r"pack weight.transpose\(1, 2\)"):
        packed_weight.transpose(1, 2)


def test_list_of_fp32_weights_is_packed():
    weights = list(torch.arange(2.0)[:, None, None].expand(2, 8, 4))
    (out,) = npu_grouped_matmul(
        [torch.ones(2, 8)], weights, group_list=torch.tensor([1, 2]), group_type=0, split_item=2
    )
    assert out.tolist() == [[0] * 4, [8] * 4]
