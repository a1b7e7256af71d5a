import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import aicore_kernels.torch_api as torch_npu
from aicore_kernels.formats import decode
from aicore_kernels.modes import QUANT_MODES
from moe_common.errors import InputError
from tests.kernels.quantize.reference import decode_scales, generate_values, quantize_reference

FLOAT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("quant", QUANT_MODES)
def test_grouped_matmul_of_mode_operands_approximates_float_result(quant):
    torch.manual_seed(0)
    x = torch.randn(9, 200)
    weight = torch.randn(3, 200, 136) * torch.tensor([1, 30, 0.01])[:, None, None]
    x_operand = torch_npu.quantize_input(x, quant)
    weight_operand = torch_npu.quantize_weight(weight, quant)
    (actual,) = torch_npu.npu_grouped_matmul(
        [x_operand.codes],
        [weight_operand.codes],
        **x_operand.arguments,
        **weight_operand.arguments,
        group_list=torch.tensor([2, 5, 9]),
        group_type=0,
        split_item=2,
        output_dtype=torch.bfloat16,
    )
    expected = torch.cat([rows @ matrix for rows, matrix in zip(x.split([2, 3, 4]), weight, strict=True)])
    # MX has the largest error of the fp8 modes: it clips a block's largest value by up to an eighth.
    tolerance = {"bf16": 0.005, "w8a8": 0.02, "mxfp8": 0.08, "mxfp4": 0.25, "w4a8": 0.2, "w4a8-mx": 0.2}.get(
        quant, 0.06
    )
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance
    is_k_contiguous = weight_operand.codes.stride(1) == 1
    assert is_k_contiguous == QUANT_MODES[quant].weight_transposed


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_per_token_quant_matches_torch(dtype):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 50).to(dtype)
    smooth_scales = torch.rand(2, 50).to(dtype)
    for options, factors in (
        ({}, 1),
        ({"smooth_scales": smooth_scales[0]}, smooth_scales[0]),
        ({"smooth_scales": smooth_scales, "group_index": torch.tensor([3, 6])}, smooth_scales[:, None]),
    ):
        values = x.float() * factors
        codes, scale = torch_npu.npu_dynamic_quant(x, **options)
        assert torch.equal(scale, values.abs().amax(-1) / 127)
        assert torch.equal(codes, (values / scale[..., None]).round().to(torch.int8))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_per_tensor_quant_matches_torch(dtype):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 50).to(dtype)
    codes, scale = torch_npu.npu_dynamic_quant(x, dst_type=torch.float8_e5m2, quant_mode="pertensor")
    assert torch.equal(scale, x.float().abs().max()[None] / 57344)
    assert torch.equal(codes.float(), (x.float() / scale).to(torch.float8_e5m2).float())


def test_per_channel_quant_matches_torch():
    x, smooth_scales = torch.from_numpy(generate_values(2, 3, 10)), torch.tensor([1.0, 2, 3])
    codes, scale = torch_npu.npu_dynamic_quant(x, smooth_scales=smooth_scales, quant_mode="perchannel")
    values = x * smooth_scales[:, None]
    assert torch.equal(scale, values.abs().amax(1) / 127)
    assert torch.equal(codes, (values / scale[:, None]).round().to(torch.int8))


def test_per_token_quant_packs_int4_into_int32():
    x = torch.tensor([[2.0, 4, 6, 8, 10, 12, 14, -14]])
    codes, scale = torch_npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)
    assert codes.dtype == torch.int32
    assert (codes.view(torch.uint32).tolist(), scale.tolist()) == ([[0x97654321]], [2])


@pytest.mark.parametrize("quant", QUANT_MODES)
def test_grouped_matmul_of_zero_blocks_is_zero(quant):
    x, weight = torch.ones(3, 160), torch.ones(1, 160, 256)
    x[1] = weight[..., 128:] = 0
    x, weight = torch_npu.quantize_input(x, quant), torch_npu.quantize_weight(weight, quant)
    options = {"group_list": torch.tensor([3]), "group_type": 0, "split_item": 2}
    (y,) = torch_npu.npu_grouped_matmul(
        [x.codes], [weight.codes], **x.arguments, **weight.arguments, **options, output_dtype=torch.bfloat16
    )
    expected = torch.zeros(3, 256)
    expected[::2, :128] = 160
    torch.testing.assert_close(y.float(), expected, rtol=0.01, atol=0)


def test_block_quant_leaves_nan_and_infinity_out_of_the_maximum():
    x = torch.tensor([[torch.nan, 2, 0, 0], [-torch.inf, 1, 0, torch.nan]])
    codes, scales = torch_npu.npu_dynamic_block_quant(x, dst_type=292, row_block_size=2, col_block_size=2)
    assert torch.equal(scales, torch.tensor([[2.0, 0]]) / 448)
    assert codes.float().tolist() == [[0, 448, 0, 0], [-448, 224, 0, 0]]


def test_block_quant_defaults_to_int8():
    codes, _ = torch_npu.npu_dynamic_block_quant(torch.from_numpy(generate_values(4, 256)))
    assert codes.dtype == torch.int8


def test_block_quant_scales_hifloat8_to_32768_or_dst_type_max():
    x = torch.from_numpy(generate_values(4, 256))
    amax = x.view(4, 2, 128).abs().amax(-1)
    _, scale = torch_npu.npu_dynamic_block_quant(x, dst_type=torch_npu.hifloat8)
    assert torch.equal(scale, amax / 32768)
    _, scale = torch_npu.npu_dynamic_block_quant(
        x[None], dst_type=torch_npu.hifloat8, row_block_size=128, dst_type_max=15
    )
    assert torch.equal(scale, amax.amax(0)[None, None] / 15)


@pytest.mark.parametrize(
    ("dst_type", "format_name"), [(torch_npu.float4_e2m1fn_x2, "e2m1"), (torch.float8_e4m3fn, "e4m3")]
)
def test_mx_quant_along_middle_axis_matches_reference(dst_type, format_name):
    x = generate_values(2, 97, 6)
    codes, scales = torch_npu.npu_dynamic_mx_quant(
        torch.from_numpy(x), axis=-2, dst_type=dst_type, scale_alg=1
    )
    assert scales.shape == (2, 2, 6, 2)
    for index, matrix in enumerate(x):
        padded_rows = np.pad(matrix.T, [(0, 0), (0, 1)])
        expected_values, expected_scales = quantize_reference(padded_rows, format_name, "mx", mx_algorithm=1)
        actual_values = decode(codes[index].view(torch.uint8).numpy(), format_name)
        assert_array_equal(actual_values, expected_values[:, :97].T)
        assert_array_equal(decode_scales(scales[index].numpy().swapaxes(0, 1), "mx"), expected_scales)


def test_trans_quant_param_packs_scale_and_offset():
    scale = torch.tensor([1.0, 1 + 3 * 2.0**-12])
    assert torch_npu.npu_trans_quant_param(scale).tolist() == [0x40003F800000] * 2
    assert torch_npu.npu_trans_quant_param(scale, round_mode=1).tolist() == [0x40003F800000, 0x40003F802000]
    assert torch_npu.npu_trans_quant_param(scale, torch.tensor([-1.0])).tolist() == [0x7FE03F800000] * 2


X = torch.ones(4, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_npu.npu_dynamic_quant(X.double()), "float64"),
        (lambda: torch_npu.npu_dynamic_quant(X, dst_type=torch.quint4x2), "int4"),
        (lambda: torch_npu.npu_dynamic_quant(X, smooth_scales=torch.ones(5)), "smooth_scales is"),
        (
            lambda: torch_npu.npu_dynamic_quant(X, smooth_scales=X[:2], group_index=torch.tensor([5, 4])),
            "decreases",
        ),
        (
            lambda: torch_npu.npu_dynamic_quant(X, smooth_scales=X[:2], group_index=torch.tensor([1, 3])),
            "ending at 4",
        ),
        (lambda: torch_npu.npu_dynamic_block_quant(X, row_block_size=0), "at least 1"),
        (lambda: torch_npu.npu_dynamic_block_quant(X, dst_type_max=200), "1 to 127"),
        (lambda: torch_npu.npu_dynamic_mx_quant(X[:, :5]), "even"),
        (lambda: torch_npu.npu_dynamic_mx_quant(X, dst_type=torch_npu.hifloat8), "does not support hif8"),
        (lambda: torch_npu.npu_dynamic_mx_quant(X, scale_alg=2), "algorithm 2"),
        (lambda: torch_npu.npu_dynamic_mx_quant(X, round_mode="floor"), "floor"),
        (lambda: torch_npu.npu_dynamic_mx_quant(X, axis=None), "axis=None"),
        (lambda: torch_npu.npu_dynamic_block_quant(X, col_block_size=1.5), "col_block_size=1.5"),
        (lambda: torch_npu.quantize_weight(X, "w8a8"), "3 axes"),
        (lambda: torch_npu.quantize_input(X, "w4a4"), "w4a4"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()
