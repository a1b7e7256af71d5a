"""The fused operators against float64 SwiGLU of a float64 product."""

import pytest
import torch

from aicore_kernels.matmul.reference import decode_to_float64
from aicore_kernels.torch_api import (
    npu_format_cast,
    npu_grouped_matmul_swiglu_quant,
    npu_grouped_matmul_swiglu_quant_v2,
)
from moe_common.errors import InputError
from tests.kernels.matmul.cases import DTYPES, NZ_FORMAT, TAGS, make_case
from tests.kernels.matmul.mixed_width_cases import GROUP_SIZES, decode_mx_scales, make_mx_case, make_w4a8_case
from tests.kernels.matmul.modes import W8A8, MatmulMode


def compute_swiglu(product):
    gate, up = torch.as_tensor(product).double().chunk(2, dim=1)
    return gate * torch.sigmoid(gate) * up


def run_v2(case, scale_name="scale", **overrides):
    options = case.options
    arguments = {
        "weight_scale": options[scale_name],
        "x_scale": options["per_token_scale"][0],
        "weight_assist_matrix": options.get("bias"),
        "group_list": options["group_list"],
        "group_list_type": 1,
        "x_dtype": options.get("x_dtype"),
        "weight_dtype": options.get("weight_dtype"),
    }
    return npu_grouped_matmul_swiglu_quant_v2(case.x, [case.weight], **arguments | overrides)


def assert_int8_rows_match(codes, scales, product):
    """The tolerances are far below the error of a product that is rounded to 16 bits."""
    expected = compute_swiglu(product)
    assert (codes.dtype, scales.dtype) == (torch.int8, torch.float32)
    torch.testing.assert_close(scales.double(), expected.abs().amax(dim=1) / 127, rtol=2e-5, atol=0)
    torch.testing.assert_close(codes.double(), expected / scales[:, None], rtol=0, atol=0.503)


def test_w8a8_matches_reference_in_both_versions():
    case = make_case(W8A8, GROUP_SIZES, n=64, k=96)
    x_scale, weight_scale = case.tensors["per_token_scale"], case.tensors["scale"]
    experts = torch.arange(len(GROUP_SIZES)).repeat_interleave(torch.tensor(GROUP_SIZES))
    product = torch.einsum("mk,mkn->mn", case.x.double(), case.weight[experts].double())
    product *= weight_scale[experts].double() * x_scale[:, None]
    assert_int8_rows_match(*run_v2(case), product)
    fractal_view = npu_format_cast(case.weight, NZ_FORMAT).view(-1, 2, 6, 16, 32)
    group_ends = case.options["group_list"].cumsum(0)
    codes, scales, unused = npu_grouped_matmul_swiglu_quant(
        case.x, fractal_view, group_ends, weight_scale, x_scale
    )
    assert_int8_rows_match(codes, scales, product)
    assert unused.shape == ()


@pytest.mark.parametrize("group_count", [1, 3])
def test_w4a8_matches_reference_in_both_versions(group_count):
    case = make_w4a8_case(k=120, n=48, group_count=group_count)
    (scale,), (x_scale,), (bias,) = (case.options[name] for name in ("scale", "per_token_scale", "bias"))
    scale = scale.squeeze(1)
    assert_int8_rows_match(
        *run_v2(case, weight_scale=[scale], dequant_mode=int(group_count > 1)), case.expected
    )
    group_ends = case.options["group_list"].cumsum(0)
    codes, scales, _ = npu_grouped_matmul_swiglu_quant(
        case.x, case.weight, group_ends, scale, x_scale, bias=bias
    )
    assert_int8_rows_match(codes, scales, case.expected)


@pytest.mark.parametrize(
    ("x_format", "weight_format"), [("e4m3", "e4m3"), ("e2m1", "e2m1"), ("e4m3", "e2m1")]
)
def test_mx_matches_reference(x_format, weight_format):
    if x_format == weight_format:
        case = make_case(MatmulMode(x_format, weight_format, "mx"), GROUP_SIZES, n=128, k=96, transposed=True)
    else:
        case = make_mx_case(k=96, n=128)
    codes, scales = run_v2(
        case,
        "scale" if x_format == weight_format else "antiquant_scale",
        dequant_mode=2,
        quant_mode=2,
        dequant_dtype=torch.float32,
        quant_dtype=DTYPES.get(x_format) or TAGS[x_format],
        weight_scale_dtype=TAGS["e8m0"],
        x_scale_dtype=TAGS["e8m0"],
    )
    expected = compute_swiglu(case.expected)
    max_exponent = {"e4m3": 8, "e2m1": 2}[x_format]
    assert scales.dtype == torch.float8_e8m0fnu
    assert (codes.dtype == torch.float4_e2m1fn_x2) == (x_format == "e2m1")
    scales = scales.view(torch.uint8)
    expected_scales = expected.unflatten(1, (1, 2, 32)).abs().amax(dim=3).log2().floor() - max_exponent + 127
    assert torch.equal(scales.double(), expected_scales)
    scaled = expected / decode_mx_scales(scales.flatten(1), 1, 64)
    all_values = torch.from_numpy(decode_to_float64(torch.arange(256).byte().numpy(), x_format)).nan_to_num()
    min_error = (scaled[..., None] - all_values).abs().amin(dim=2)
    actual = torch.from_numpy(decode_to_float64(codes.view(torch.uint8).numpy(), x_format))
    torch.testing.assert_close((actual - scaled).abs(), min_error, rtol=0, atol=1e-3)


@pytest.mark.parametrize("padding", [0, 2])
def test_rows_beyond_the_groups_are_zero(padding):
    codes, scales = run_v2(make_case(W8A8, [0, 0], n=8, k=16, padding=padding))
    assert codes.tolist() == [[0] * 4] * padding
    assert scales.shape == (padding,)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dequant_mode": 1}, "pass dequant_mode=0"),
        ({"quant_mode": 2}, "quant_mode=2 is not supported"),
        ({"quant_dtype": torch.float8_e4m3fn}, "quant_dtype"),
        ({"dequant_dtype": torch.bfloat16}, "dequant_dtype"),
        ({"smooth_scale": torch.ones(1)}, "smooth_scale"),
        ({"weight_assist_matrix": [torch.ones(1, 7)]}, "requires int4 weights"),
        ({}, "N must be even"),
    ],
)
def test_invalid_option_raises_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        run_v2(make_case(W8A8, [3], n=7, k=16), **overrides)
