import pytest
import torch

from aicore_kernels.torch_api import npu_dequant_swiglu_quant, npu_swiglu
from moe_common.errors import InputError

WIDTH = 20
GROUP_SIZES = torch.tensor([2, 0, 3])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_swiglu(gate, up, alpha=1):
    return gate.double() / (1 + torch.exp(-alpha * gate.double())) * up


def assert_row_quantized(outputs, expected):
    """int8 codes and scales are those of float64 `expected` [V, I], followed by zero rows."""
    codes, scales = outputs
    assert (codes.dtype, scales.dtype) == (torch.int8, torch.float32)
    expected = torch.nn.functional.pad(expected, (0, 0, 0, len(codes) - len(expected)))
    expected_scales = expected.abs().amax(1) / 127
    torch.testing.assert_close(scales.double(), expected_scales, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        codes.double(), (expected / expected_scales[:, None]).nan_to_num(), rtol=0, atol=0.501
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "dim"), [((0, 6), -1), ((6,), 0), ((5, 70), None), ((4, 6, 3), 1), ((4, 3), 0)]
)
def test_swiglu_matches_reference(shape, dim, dtype):
    x = (4 * torch.randn(shape)).to(dtype)
    expected = compute_swiglu(*x.tensor_split(2, dim=-1 if dim is None else dim))
    torch.testing.assert_close(npu_swiglu(x, dim), expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_swiglu_of_large_negative_gate_is_zero(dtype):
    assert npu_swiglu(torch.tensor([-1e30, 5], dtype=dtype)).tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activate_left", [None, True])
@pytest.mark.parametrize("row_count", [0, 5])
def test_float_rows_are_activated_and_quantized(dtype, activate_left, row_count):
    x = torch.randn(row_count, 2 * WIDTH).to(dtype)
    x[:1] = 0
    left, right = x[:, :WIDTH], x[:, WIDTH:]
    outputs = npu_dequant_swiglu_quant(x, activate_left=activate_left, quant_mode=1)
    assert_row_quantized(
        outputs, compute_swiglu(left, right) if activate_left else compute_swiglu(right, left)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nan_after_the_last_group_gives_zeros(dtype):
    x = torch.randn(7, 2 * WIDTH).to(dtype)
    x[5:] = torch.nan
    outputs = npu_dequant_swiglu_quant(x, group_index=GROUP_SIZES, activate_left=True, quant_mode=1)
    assert_row_quantized(outputs, compute_swiglu(x[:5, :WIDTH], x[:5, WIDTH:]))


@pytest.mark.parametrize("swiglu_mode", [0, 1, 2])
def test_int32_rows_use_the_scales_of_their_group(swiglu_mode):
    x = torch.randint(-20, 20, (7, 2 * WIDTH), dtype=torch.int32)
    weight_scale, row_scale, quant_scale = torch.rand(3, 2 * WIDTH), torch.rand(7, 1), torch.rand(3, WIDTH)
    row_scale[5:] = torch.nan
    outputs = npu_dequant_swiglu_quant(
        x,
        weight_scale=weight_scale,
        activation_scale=row_scale,
        quant_scale=quant_scale,
        group_index=GROUP_SIZES,
        activate_left=True,
        quant_mode=1,
        swiglu_mode=swiglu_mode,
        clamp_limit=3,
    )
    groups = [0, 0, 2, 2, 2]
    values = x[:5].double() * weight_scale[groups] * row_scale[:5]
    gate, up = (values[:, ::2], values[:, 1::2]) if swiglu_mode == 1 else values.split(WIDTH, dim=1)
    if swiglu_mode:
        expected = compute_swiglu(gate.clamp(max=3), up.clamp(-3, 3) + 1, alpha=1.702)
    else:
        expected = compute_swiglu(gate, up)
    assert_row_quantized(outputs, expected * quant_scale[groups])


@pytest.mark.parametrize("bias_dtype", [torch.int32, torch.float32])
def test_integer_bias_precedes_the_scales_and_float_bias_follows_them(bias_dtype):
    x = torch.randint(-9, 9, (4, 2 * WIDTH), dtype=torch.int32)
    weight_scale, bias = torch.rand(2 * WIDTH).double(), torch.randint(-3, 3, (2 * WIDTH,)).to(bias_dtype)
    outputs = npu_dequant_swiglu_quant(x, weight_scale=weight_scale.float(), bias=bias, quant_mode=1)
    values = (x + bias) * weight_scale if bias_dtype == torch.int32 else x * weight_scale + bias
    assert_row_quantized(outputs, compute_swiglu(values[:, WIDTH:], values[:, :WIDTH]))


def test_static_mode_divides_adds_the_offset_and_saturates():
    x = torch.tensor([[[1, 3, -500, 100, 100, 100]]], dtype=torch.bfloat16)  # silu(100) = 100
    codes, _ = npu_dequant_swiglu_quant(x, quant_scale=torch.tensor([8.0]), quant_offset=torch.ones(1, 3))
    assert codes.tolist() == [[[14, 38, -128]]]


def test_dst_type_selects_fp8():
    x = torch.tensor([[1, -2, 100, 100], [1, 1, 1, 1]], dtype=torch.bfloat16)
    codes, scales = npu_dequant_swiglu_quant(
        x, quant_mode=1, dst_type=torch.float8_e4m3fn, group_index=torch.tensor([1])
    )
    assert codes.float().tolist() == [[224, -448], [0, 0]]
    assert torch.equal(scales, torch.tensor([200.0, 0]) / 448)


X = torch.ones(4, 6, dtype=torch.bfloat16)
SCALES = {"x": X.int(), "weight_scale": torch.ones(6)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": X[:, :5]}, "even length"),
        ({"x": X.int()}, "requires weight_scale"),
        ({"activation_scale": torch.ones(4)}, "activation_scale is not supported with torch.bfloat16 x"),
        (SCALES | {"activation_scale": torch.ones(3)}, "has 3 values"),
        (SCALES | {"weight_scale": torch.ones(2, 6)}, "weight_scale has shape"),
        (SCALES | {"bias": torch.ones(6), "group_index": torch.tensor([4])}, "bias is not supported"),
        ({"group_index": torch.tensor([2, 4])}, "total is at most 4"),
        ({"group_index": torch.tensor([-1, 4])}, "row counts"),
        ({"quant_mode": 1, "quant_offset": torch.ones(3)}, "quant_offset is not supported"),
        ({"dst_type": 296}, "dst_type e2m1"),
        ({"dst_type": 292}, "requires quant_mode=1"),
        ({"round_mode": 2}, "round_mode=2"),
        ({"activate_dim": 0}, "activate_dim=0"),
        ({"activate_dim": 2}, "not an axis"),
        ({"swiglu_mode": 3}, "swiglu_mode=3"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(InputError, match=message):
        npu_dequant_swiglu_quant(**{"x": X} | options)
