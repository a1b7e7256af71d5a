import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from aicore_kernels.formats import FORMATS, decode, encode
from aicore_kernels.quantize import (
    SCALED_FORMATS,
    quantize_activations,
    quantize_rows,
    quantize_weights,
    swiglu_quantize,
)
from moe_common.arrays import ceil_div
from moe_common.errors import InputError
from moe_workloads.models.model import ACTIVATIONS
from tests.kernels.quantize.reference import (
    apply_activation,
    decode_scales,
    generate_values,
    get_block_size,
    quantize_reference,
)

SCALED_CASES = [(name, scaling) for scaling in ("channel", "block", "mx") for name in SCALED_FORMATS[scaling]]


def dequantize_rows(codes, scales, format_name, scaling):
    values = decode(codes, format_name)
    k = values.shape[1]
    element_scales = decode_scales(scales, scaling).repeat(get_block_size(scaling, k), axis=1)[:, :k]
    with np.errstate(invalid="ignore"):
        return values * element_scales


@pytest.mark.parametrize(("format_name", "scaling"), SCALED_CASES)
@pytest.mark.parametrize("k", [2, 34, 128, 330])
def test_quantize_rows_matches_reference_exactly(format_name, scaling, k):
    x_float32 = generate_values(9, k)
    expected_shape = {"channel": (9,), "block": (9, ceil_div(k, 128)), "mx": (9, ceil_div(k, 64), 2)}[scaling]
    mx_algorithms = (0, 1) if scaling == "mx" else (0,)
    for x in (x_float32, np.asfortranarray(x_float32), encode(x_float32, "bf16")):
        values = decode(x, "bf16") if x.dtype == np.uint16 else x
        for mx_algorithm in mx_algorithms:
            codes, scales = quantize_rows(x, format_name, scaling, mx_algorithm=mx_algorithm)
            expected_values, expected_scales = quantize_reference(values, format_name, scaling, mx_algorithm)
            assert scales.shape == expected_shape
            block_count = expected_scales.shape[1]  # without the padding of the last MX pair
            assert_array_equal(decode_scales(scales, scaling)[:, :block_count], expected_scales)
            assert_array_equal(decode(codes, format_name), expected_values)


@pytest.mark.parametrize(("format_name", "scaling"), SCALED_CASES)
def test_zero_extreme_and_nonfinite_blocks_dequantize_as_documented(format_name, scaling):
    x = np.ones((7, 256), np.float32)
    x[0] = 0
    x[1] = 1e-44
    x[2] = 3e38
    x[3:, 5] = np.nan, -np.nan, np.inf, -np.inf
    codes, scales = quantize_rows(x, format_name, scaling)
    dequantized = dequantize_rows(codes, scales, format_name, scaling)
    block_size = get_block_size(scaling, 256)
    assert not scales[0].any()
    assert not codes[0].any()
    assert (np.abs(dequantized[1]) < 1e-43).all()
    assert_allclose(dequantized[2], 3e38, rtol=0.15)
    if scaling == "block":
        limit = FORMATS[format_name].max_value * scales[3, 0]
        assert_array_equal(dequantized[3:, 5], np.float32([0, 0, limit, -limit]))
        assert_allclose(np.delete(dequantized[3:], 5, axis=1), 1, rtol=1e-6)
    else:
        assert np.isnan(dequantized[3:, :block_size]).all()
    assert_allclose(dequantized[3:, block_size:], 1, rtol=1e-6)


@pytest.mark.parametrize("mx_algorithm", [0, 1])
def test_mx_padding_block_has_scale_code_zero(mx_algorithm):
    _, scales = quantize_rows(np.full((1, 96), 256, np.float32), "e4m3", "mx", mx_algorithm=mx_algorithm)
    assert scales.tolist() == [[[127, 127], [127, 0]]]


def test_unscaled_rows_round_to_bf16():
    x = np.append(generate_values(61), np.float32([np.nan, np.inf, 3.4e38]))[None]
    codes, scales = quantize_rows(x, "bf16", "none")
    assert scales is None
    assert_array_equal(decode(codes, "bf16"), x.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_swiglu_is_accurate_for_every_bf16_gate():
    gate = np.arange(2**16, dtype=np.uint16)
    y = np.concatenate([gate, np.full(2**16, encode(0.75, "bf16"))])[None]
    expected = torch.nn.functional.silu(torch.from_numpy(decode(gate, "bf16")).double()) * 0.75
    (actual,), _ = swiglu_quantize(y, "fp32", "none")
    assert_allclose(actual, expected.numpy(), rtol=6 * 2.0**-24, atol=1e-36)


@pytest.mark.parametrize(("format_name", "scaling"), [*SCALED_CASES, ("bf16", "none")])
def test_fused_swiglu_matches_separate_steps(format_name, scaling):
    y = encode(generate_values(5, 2 * 166), "bf16")
    product, _ = swiglu_quantize(y, "fp32", "none")
    expected_codes, expected_scales = quantize_rows(product, format_name, scaling)
    codes, scales = swiglu_quantize(y, format_name, scaling)
    assert_array_equal(codes, expected_codes)
    assert_array_equal(scales, expected_scales)


@pytest.mark.parametrize(("format_name", "scaling"), [*SCALED_CASES, ("bf16", "none")])
def test_fused_swiglu_row_is_independent_of_other_rows(format_name, scaling):
    y = encode(generate_values(5, 2 * 166), "bf16")
    codes, scales = swiglu_quantize(y, format_name, scaling)
    row_codes, row_scales = swiglu_quantize(y[3:4], format_name, scaling)
    assert_array_equal(row_codes, codes[3:4])
    if scaling != "none":
        assert_array_equal(row_scales, scales[3:4])


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_matches_float64_for_every_bf16_input(activation, is_gated):
    y = np.arange(2**16, dtype=np.uint16)[None]
    if is_gated:
        factors = np.random.default_rng(0).choice([-1, 1], y.shape).astype(np.float32)
        y = np.hstack([y, encode(factors, "bf16")])
    with np.errstate(over="ignore", invalid="ignore"):
        expected = apply_activation(decode(y, "bf16").astype(float), activation, is_gated).astype(np.float32)
    actual, _ = quantize_activations(y, "fp32", "none", activation=activation, is_gated=is_gated)
    # exp amplifies the rounding error of gelu's polynomial; the reference's 1 + tanh suffers cancellation.
    rtol, atol = {"silu": (6 * 2.0**-24, 1e-36), "gelu": (2.0**-17, 1e-14)}.get(activation, (0, 0))
    assert_allclose(actual, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fused_activation_matches_separate_steps_on_single_elements(activation, is_gated):
    """Rows of one element take the scalar remainder of the loop, and long rows its vector body."""
    options = {"activation": activation, "is_gated": is_gated}
    operands = encode(generate_values(5, 2 if is_gated else 1, 166), "bf16")
    elements, _ = quantize_activations(
        operands.swapaxes(1, 2).reshape(5 * 166, -1), "fp32", "none", **options
    )
    for format_name, scaling in [*SCALED_CASES, ("fp32", "none"), ("bf16", "none")]:
        expected_codes, expected_scales = quantize_rows(elements.reshape(5, 166), format_name, scaling)
        codes, scales = quantize_activations(operands.reshape(5, -1), format_name, scaling, **options)
        assert_array_equal(codes, expected_codes)
        assert_array_equal(scales, expected_scales)


@pytest.mark.parametrize(
    ("activation", "is_gated", "message"),
    [("tanh", False, "'tanh' is unknown"), ("relu", True, "even width")],
)
def test_unknown_activation_and_odd_gated_width_are_rejected(activation, is_gated, message):
    with pytest.raises(InputError, match=message):
        quantize_activations(
            np.ones((1, 3), np.uint16), "fp32", "none", activation=activation, is_gated=is_gated
        )


@pytest.mark.parametrize(("format_name", "scaling"), SCALED_CASES)
def test_empty_input_gives_empty_output(format_name, scaling):
    codes, scales = quantize_rows(np.zeros((0, 64), np.float32), format_name, scaling)
    assert len(codes) == 0
    assert len(scales) == 0


def test_weights_are_scaled_in_128_by_128_blocks():
    weights = generate_values(2, 130, 257)
    codes, scales = quantize_weights(weights, "e4m3", "block")
    assert scales.shape == (2, 2, 3)
    for (expert, row, column), scale in np.ndenumerate(scales):
        block = np.s_[expert, 128 * row : 128 * (row + 1), 128 * column : 128 * (column + 1)]
        assert scale == np.abs(weights[block]).max() / np.float32(448)
        expected_codes = (weights[block] / scale).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        assert_array_equal(codes[block], expected_codes)


@pytest.mark.parametrize("k", [6, 7])
def test_int4_weights_are_scaled_per_column_and_packed_along_n(k):
    weights = generate_values(2, k, 10)
    weights[0, :, 0] = [7, -7, 0.5, 1.5, -2.5, 6.5, 0][:k]
    codes, scales = quantize_weights(weights, "int4", "channel")
    assert_array_equal(scales, np.abs(weights).max(axis=1) / np.float32(7))
    nibbles = np.rint(weights / scales[:, None]).astype(int) % 16
    assert_array_equal(codes, nibbles[..., 0::2] + 16 * nibbles[..., 1::2])
    assert codes.flags.c_contiguous
