"""The float64 reference decodes and rounds as ml_dtypes does."""

import ml_dtypes
import numpy as np
import pytest

from aicore_kernels.matmul.reference import compute_ulp, decode_to_float64, round_to_bf16

DTYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
}


@pytest.mark.parametrize("format_name", ["e2m1", "e4m3", "e5m2", "e8m0", "bf16"])
def test_every_code_decodes_to_the_same_value(format_name):
    codes = np.arange(2**16, dtype=np.uint16) if format_name == "bf16" else np.arange(256, dtype=np.uint8)
    unpacked_codes = np.stack([codes % 16, codes // 16], axis=1).ravel() if format_name == "e2m1" else codes
    with np.errstate(invalid="ignore"):  # signalling NaNs
        expected = unpacked_codes.view(DTYPES[format_name]).astype(np.float64)
        actual = decode_to_float64(codes, format_name)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("format_name", ["e2m1", "e4m3", "e5m2", "bf16", "fp16", "fp32"])
def test_ulp_is_the_spacing_at_zero_and_one(format_name):
    format_info = ml_dtypes.finfo(DTYPES[format_name])
    expected = [float(format_info.smallest_subnormal), float(format_info.eps)]
    assert compute_ulp(np.array([0.0, 1.0]), format_name).tolist() == expected


def test_bf16_rounding_matches_on_both_sides_of_every_tie():
    upper_halves = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    values = (upper_halves | np.array([0, 0x7FFF, 0x8000, 0x8001], np.uint32)).view(np.float32)
    values = values[~np.isnan(values)]
    with np.errstate(over="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).view(np.uint16)
    np.testing.assert_array_equal(round_to_bf16(values), expected)
