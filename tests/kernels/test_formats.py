import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from aicore_kernels.formats import FORMATS, code_values, decode, encode
from aicore_kernels.torch_api.tensors import to_array
from moe_common.errors import InputError

REFERENCE_DTYPES = {
    "int8": np.int8,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
}
TORCH_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "bf16": torch.bfloat16}


def build_boundary_values():
    """Every bf16 value, every tie between two of them, and the adjacent float32 values; no NaN."""
    centers = np.arange(2**17, dtype=np.uint32) << 15
    values = (centers[:, None] + np.array([0, 1, 2**15 - 1], np.uint32)).ravel().view(np.float32)
    return values[~np.isnan(values)]


BOUNDARY_VALUES = build_boundary_values()


def assert_equal_with_sign(actual, expected):
    assert_array_equal(actual, expected)
    is_number = ~np.isnan(expected)
    assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


@pytest.mark.parametrize("name", REFERENCE_DTYPES)
def test_every_code_matches_ml_dtypes(name):
    spec = FORMATS[name]
    codes = np.arange(2**spec.bits).astype(spec.storage)
    expected = codes.view(REFERENCE_DTYPES[name]).astype(np.float32)
    actual = code_values(name) if spec.bits <= 8 else decode(codes, name)
    assert_equal_with_sign(actual, expected)
    assert spec.max_value == expected[np.isfinite(expected)].max()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e2m1", "e8m0", "bf16", "fp16"])
def test_rounding_and_overflow_match_ml_dtypes(name):
    expected = BOUNDARY_VALUES.astype(REFERENCE_DTYPES[name]).astype(np.float32)
    assert_equal_with_sign(decode(encode(BOUNDARY_VALUES, name), name), expected)


@pytest.mark.parametrize("name", TORCH_DTYPES)
def test_rounding_in_range_matches_torch(name):
    values = BOUNDARY_VALUES[np.abs(BOUNDARY_VALUES) <= FORMATS[name].max_value]
    expected, _ = to_array(torch.from_numpy(values).to(TORCH_DTYPES[name]))
    assert_array_equal(encode(values, name), expected)


def test_hifloat8_codes_match_en_dtypes(data_directory):
    path = data_directory / "operator-cases" / "hifloat8_values.csv"
    codes, expected = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1), unpack=True)
    assert_array_equal(codes, np.arange(256))
    assert_array_equal(code_values("hif8"), expected)


def test_hifloat8_rounds_to_nearest_with_ties_away_from_zero():
    finite_magnitudes = np.sort(code_values("hif8")[:128].astype(np.float64))[:-1]
    descending = finite_magnitudes[::-1]  # so that argmin resolves a tie to the larger magnitude
    values = BOUNDARY_VALUES[(np.abs(BOUNDARY_VALUES) < 40960) & (np.abs(BOUNDARY_VALUES) > 2.0**-26)]
    nearest = descending[np.abs(np.abs(values)[:, None] - descending).argmin(axis=1)]
    assert_array_equal(decode(encode(values, "hif8"), "hif8"), np.copysign(nearest, values))


def test_hifloat8_encodes_special_values():
    values = [40960, -40960, np.nan, -0.0, -1e-30, 1, 32768]
    assert encode(values, "hif8").tolist() == [0x6F, 0xEF, 0x80, 0, 0, 0x08, 0x6E]


def test_fp4_packs_the_first_value_in_the_low_nibble():
    assert encode([0.5, -6], "e2m1").tolist() == [0xF1]
    assert decode(np.array([[0xF1]], np.uint8), "e1m2").tolist() == [[0.25, -1.75]]


def test_e1m2_rounds_to_multiples_of_a_quarter():
    assert code_values("e1m2")[:8].tolist() == [code / 4 for code in range(8)]
    assert decode(encode([0.125, 0.375, 0.38, 9], "e1m2"), "e1m2").tolist() == [0, 0.5, 0.5, 1.75]


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "hif8", "bf16", "fp16"])
def test_saturation_clamps_finite_values_only(name):
    codes = encode([3.4e38, -3.4e38, np.inf, np.nan], name, saturate=True)
    positive, negative, infinity, nan = decode(codes, name).tolist()
    assert positive == FORMATS[name].max_value
    assert negative == -FORMATS[name].max_value
    assert not np.isfinite(infinity)
    assert np.isnan(nan)


def test_integers_round_to_even_and_clamp():
    assert encode([0.5, 1.5, -2.5, 300, -300], "int8").tolist() == [0, 2, -2, 127, -128]
    assert encode([3e9, -3e9], "int32").tolist() == [2**31 - 1, -(2**31)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: encode([np.nan], "int8"), "cannot represent NaN"),
        (lambda: encode([np.nan, 1], "e2m1"), "cannot represent NaN"),
        (lambda: encode([1, 2, 3], "e2m1"), "must be even"),
        (lambda: encode([1], "int3"), "'int3' is unknown"),
        (lambda: encode(["one"], "int8"), "not a numeric array"),
        (lambda: decode(np.zeros(2), "bf16"), "stored as uint16"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_int4_is_twos_complement_with_the_low_nibble_first():
    codes = encode([1, 2, 3, 4, 5, 6.5, 100, -100], "int4")
    assert codes.view("<u4").tolist() == [0x87654321]
    assert decode(codes, "int4").tolist() == [1, 2, 3, 4, 5, 6, 7, -8]
