import pytest
import torch

from aicore_kernels.torch_api import get_npu_format, npu_convert_weight_to_int4pack, npu_format_cast
from moe_common.errors import InputError
from tests.kernels.matmul.cases import NZ_FORMAT, assert_bit_identical, make_case
from tests.kernels.matmul.mixed_width_cases import E2M1_VALUES, pack_codes
from tests.kernels.matmul.modes import W8A8

ND_FORMAT = 2
DTYPE_NAMES = "int8 uint8 int32 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float4_e2m1fn_x2"


@pytest.mark.parametrize("dtype_name", DTYPE_NAMES.split())
def test_format_cast_returns_a_copy_that_a_parameter_accepts(dtype_name):
    source = torch.randint(0, 120, (2, 8, 32), dtype=torch.uint8).view(getattr(torch, dtype_name))
    parameter = torch.nn.Parameter(source, requires_grad=False)
    parameter.data = npu_format_cast(parameter.data, NZ_FORMAT)
    assert (parameter.shape, parameter.dtype) == (source.shape, source.dtype)
    assert parameter.data_ptr() != source.data_ptr()
    assert_bit_identical(parameter.data, source)
    views = [parameter, parameter.transpose(1, 2), parameter.view(torch.int32), *parameter.unbind()]
    assert {get_npu_format(view) for view in views} == {NZ_FORMAT}
    assert get_npu_format(source) == get_npu_format(npu_format_cast(parameter, ND_FORMAT)) == ND_FORMAT


def test_write_to_a_cast_weight_changes_the_next_result():
    case = make_case(W8A8, [3, 9], n=8, k=16)
    parameter = torch.nn.Parameter(
        npu_format_cast(torch.zeros_like(case.weight), NZ_FORMAT), requires_grad=False
    )
    cast_case = case.replace_tensors(weight=parameter)
    assert not cast_case.compute_output().any()
    parameter.data.copy_(case.weight)
    case.assert_matches_reference(cast_case.compute_output())


def test_int4pack_puts_the_first_value_in_the_low_bits():
    packed = npu_convert_weight_to_int4pack(torch.tensor([[1, 2, 3, 4, 5, 6, 7, -8]], dtype=torch.int32))
    assert packed.view(torch.uint32).tolist() == [[0x87654321]]


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_int4pack_of_a_transposed_weight_matches_reference(dtype):
    codes = torch.randint(-8, 8, (3, 16, 5), dtype=torch.int32).mT
    actual = npu_convert_weight_to_int4pack(codes if dtype == torch.int32 else E2M1_VALUES[codes])
    assert actual.dtype == dtype
    assert_bit_identical(actual, pack_codes(codes.contiguous(), dtype, transposed=False))


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.full((1, 8), 8, dtype=torch.int32), "requires -8 to 7"),
        (torch.full((1, 8), torch.nan), "requires -6 to 6"),
        (torch.ones(1, 12, dtype=torch.int32), "multiple of 8"),
        (torch.ones(1, 8, dtype=torch.int8), "pass int32 or float32"),
    ],
)
def test_int4pack_rejects_invalid_weight(weight, message):
    with pytest.raises(InputError, match=message):
        npu_convert_weight_to_int4pack(weight)
