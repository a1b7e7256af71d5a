import math

import pytest
import torch

from aicore_kernels.torch_api import npu_grouped_matmul


@pytest.mark.parametrize(
    ("scale_shape", "expected"),
    [pytest.param((1, 2), math.inf, id="vector-cores"), pytest.param((1,), 65504, id="fixpipe")],
)
def test_fp16_overflow_is_clamped_only_by_fixpipe(scale_shape, expected):
    (out,) = npu_grouped_matmul(
        [torch.full((1, 8), 127, dtype=torch.int8)],
        [torch.full((1, 8, 2), 127, dtype=torch.int8)],
        scale=[torch.ones(scale_shape)],
        group_list=torch.tensor([1]),
        group_type=0,
        split_item=2,
        output_dtype=torch.float16,
    )
    assert out.tolist() == [[expected, expected]]


def test_int8_output_adds_packed_offset_after_rounding():
    x = torch.tensor([[1], [100]], dtype=torch.int8)
    weight = torch.tensor([[[5, 5]]], dtype=torch.int8)
    packed_one_half = 0x40003F000000
    offset_fields = (torch.tensor([[3, -200]]) & 0x1FF) << 37
    scale = offset_fields | packed_one_half
    (out,) = npu_grouped_matmul([x], [weight], scale=[scale], group_list=[2], split_item=2)
    assert out.tolist() == [[2 + 3, -128], [127, 50]]
