import numpy as np
import pytest

from aicore_kernels.formats import code_values, decode, encode
from aicore_kernels.modes import QUANT_MODES, count_row_scales
from aicore_kernels.quantize import quantize_activations, quantize_rows
from aicore_kernels.quantize.reference import find_mismatched_rows

K = 200
OPERATIONS = [(None, False), ("silu", True), ("gelu", True), ("relu", False), ("relu2", False)]


def make_rows(is_gated):
    """bf16 rows of widely different magnitudes, with a block of zeros and a row of zeros."""
    values = np.random.default_rng(0).standard_normal((40, 2 * K if is_gated else K), np.float32)
    values *= np.logspace(-6, 2, len(values), dtype=np.float32)[:, None]
    values[1, :128] = values[2] = 0
    return encode(values, "bf16")


def quantize(rows, mode, activation, is_gated):
    """(codes as bytes, float32 scales [M, blocks] or None)"""
    arguments = (rows, mode.activation_format, mode.scaling)
    if activation:
        codes, scales = quantize_activations(*arguments, activation=activation, is_gated=is_gated)
    else:
        codes, scales = quantize_rows(*arguments)
    if scales is not None:
        scales = code_values("e8m0")[scales] if mode.scaling == "mx" else scales
        scales = scales.reshape(len(rows), -1)[:, : count_row_scales(mode.scaling, K)].copy()
    return codes.view(np.uint8), scales


@pytest.mark.parametrize(("activation", "is_gated"), OPERATIONS)
@pytest.mark.parametrize("mode", QUANT_MODES.values(), ids=QUANT_MODES)
def test_only_rows_with_a_wrong_code_or_scale_mismatch(mode, activation, is_gated):
    rows = make_rows(is_gated)
    codes, scales = quantize(rows, mode, activation, is_gated)

    def find_rows():
        arguments = (mode.activation_format, mode.scaling, activation, is_gated)
        return np.flatnonzero(find_mismatched_rows(rows, codes, scales, *arguments)).tolist()

    assert find_rows() == []
    codes[20, -1] ^= 2
    rows[21, decode(rows[21, :K], "bf16").argmax()] = 0x7FC0  # NaN, where the code is not 0
    assert find_rows() == [20, 21]
    if scales is not None:
        scales[22, -1] *= 2
        assert find_rows() == [20, 21, 22]


@pytest.mark.parametrize("quant", ["w8a8", "fp8-block", "mxfp8"])
def test_consistent_codes_of_a_too_large_scale_mismatch(quant):
    mode, rows = QUANT_MODES[quant], make_rows(is_gated=False)[3:]
    _, scales = quantize(rows, mode, None, False)
    scales *= 2
    values = (rows.astype(np.uint32) << 16).view(np.float32)
    block_size = {"channel": K, "block": 128, "mx": 32}[mode.scaling]
    codes = encode(values / scales.repeat(block_size, axis=1)[:, :K], mode.activation_format, saturate=True)
    assert find_mismatched_rows(
        rows, codes.view(np.uint8), scales, mode.activation_format, mode.scaling
    ).all()


@pytest.mark.parametrize("quant", ["w8a8", "fp8-block", "mxfp8"])
def test_zero_block_with_a_wrong_code_or_scale_mismatches(quant):
    mode, rows = QUANT_MODES[quant], np.zeros((4, K), np.uint16)
    rows[3] = encode(0.25, "bf16")
    codes, scales = quantize(rows, mode, None, False)
    codes[1, 0] = 1
    scales[2, 0] = 1
    codes[3], scales[3] = codes[0], scales[0]
    is_mismatched = find_mismatched_rows(rows, codes, scales, mode.activation_format, mode.scaling)
    assert is_mismatched.tolist() == [False, True, True, True]


@pytest.mark.parametrize("quant", ["fp8-block", "hif8-block"])
def test_block_scaling_accepts_only_zeroed_nan_and_saturated_infinity(quant):
    mode, rows = QUANT_MODES[quant], make_rows(is_gated=False)[:4]
    rows[:, 5:8] = encode([np.nan, np.inf, -np.inf], "bf16")
    codes, scales = quantize(rows, mode, None, False)
    assert not find_mismatched_rows(rows, codes, scales, mode.activation_format, "block").any()
    codes[0, 5] = codes[0, 6]
    codes[1, 6] = 0
    scales[3, 0] = np.inf
    is_mismatched = find_mismatched_rows(rows, codes, scales, mode.activation_format, "block")
    assert is_mismatched.tolist() == [True, True, False, True]
