"""An untiled float64 reference for scaled matmuls. It shares only the operand records with the kernels.

The formats are decoded here because importing ml_dtypes takes 0.7 s. The tests compare the two.
"""

import math
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from moe_common.arrays import Bf16Array, BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from aicore_kernels.matmul.operands import MatmulOperands

_NUMPY_DTYPES: dict[str, Any] = {"int8": np.int8, "fp16": np.float16, "fp32": np.float32}
_EXPONENT_AND_MANTISSA_BITS = {
    "e2m1": (2, 1),
    "e4m3": (4, 3),
    "e5m2": (5, 2),
    "bf16": (8, 7),
    "fp16": (5, 10),
    "fp32": (8, 23),
}
_BLOCK_SIZES = {"block": 128, "mx": 32}
_HIFLOAT8_EXPONENT_WIDTHS = {"0001": 0, "001": 1, "01": 2, "10": 3, "11": 4}
"""Keyed by the prefix code that follows the sign bit. The prefix 0000 marks a subnormal."""


def _decode_hifloat8(code: int) -> float:
    sign = -1 if code > 127 else 1
    if code == 0:
        return 0.0
    if code == 0x80:
        return np.nan
    if code % 128 == 0x6F:
        return sign * np.inf
    bits = f"{code % 128:07b}"
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits, 2) - 23)
    prefix = next(prefix for prefix in _HIFLOAT8_EXPONENT_WIDTHS if bits.startswith(prefix))
    exponent_end = len(prefix) + _HIFLOAT8_EXPONENT_WIDTHS[prefix]
    exponent_bits, mantissa_bits = bits[len(prefix) : exponent_end], bits[exponent_end:]
    exponent = 0
    if exponent_bits:  # sign and magnitude, with an implicit leading 1
        exponent_sign = -1 if exponent_bits[0] == "1" else 1
        exponent = exponent_sign * int("1" + exponent_bits[1:], 2)
    return sign * math.ldexp(1 + int(mantissa_bits, 2) / 2 ** len(mantissa_bits), exponent)


def _decode_minifloat(code: int, format_name: str) -> float:
    """An e2m1, e4m3 or e5m2 value. Only e5m2 has infinities, and e2m1 has no NaN."""
    exponent_bits, mantissa_bits = _EXPONENT_AND_MANTISSA_BITS[format_name]
    is_negative, magnitude = divmod(code, 2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = divmod(magnitude, 2**mantissa_bits)
    sign = -1.0 if is_negative else 1.0
    if format_name == "e4m3" and magnitude == 0x7F:
        return np.nan
    if format_name == "e5m2" and exponent == 31:
        return np.nan if mantissa else sign * np.inf
    significand = (exponent > 0) + mantissa / 2**mantissa_bits
    bias = 2 ** (exponent_bits - 1) - 1
    return sign * math.ldexp(significand, max(exponent, 1) - bias)


def _decode_code(code: int, format_name: str) -> float:
    if format_name == "hif8":
        return _decode_hifloat8(code)
    if format_name == "e8m0":
        return np.nan if code == 255 else 2.0 ** (code - 127)
    if format_name == "int4":
        return float(code - 16 if code > 7 else code)
    if format_name == "e1m2":
        return (-1 if code > 7 else 1) * (code % 8) / 4
    return _decode_minifloat(code, format_name)


@cache
def _build_byte_table(format_name: str) -> FloatArray:
    """[256, values per byte]"""
    has_nibbles = format_name in ("e2m1", "e1m2", "int4")
    byte_codes = [(byte % 16, byte // 16) if has_nibbles else (byte,) for byte in range(256)]
    return np.array([[_decode_code(code, format_name) for code in codes] for codes in byte_codes])


def decode_to_float64(codes: NDArray[Any], format_name: str) -> FloatArray:
    """The values of stored `codes`. At 4 bits, the last axis doubles in length."""
    if format_name in _NUMPY_DTYPES:
        return np.asarray(codes.view(_NUMPY_DTYPES[format_name]), np.float64)
    if format_name == "bf16":
        return decode_to_float64(np.left_shift(codes.view(np.uint16), 16, dtype=np.uint32), "fp32")
    values = _build_byte_table(format_name).take(codes.view(np.uint8), axis=0)
    *leading_shape, byte_count, values_per_byte = values.shape
    return values.reshape(*leading_shape, byte_count * values_per_byte)


def compute_ulp(values: FloatArray, format_name: str) -> FloatArray:
    """One unit in the last place (ULP) of a float format, at each of `values`."""
    exponent_bits, mantissa_bits = _EXPONENT_AND_MANTISSA_BITS[format_name]
    smallest_normal = 2.0 ** (2 - 2 ** (exponent_bits - 1))
    _, exponents = np.frexp(np.maximum(abs(values), smallest_normal))
    return np.asarray(np.ldexp(1.0, exponents - 1 - mantissa_bits))


def round_to_bf16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """The codes nearest to `values`, which must not be NaN, with ties to even."""
    bits = values.view(np.uint32)
    is_odd = (bits >> 16) & 1
    return ((bits + 0x7FFF + is_odd) >> 16).astype(np.uint16)


def count_rounding_steps(k: int, scaling: str) -> int:
    """The error bound, in multiples of 2^-24 x the sum of |x w|.

    A term is rounded by at most its block's additions, two multiplications and one addition per block.
    """
    block_size = _BLOCK_SIZES.get(scaling, 128)
    return block_size + 2 + math.ceil(k / block_size)


def dequantize_x(operands: "MatmulOperands", rows: IntArray, out: NDArray[Any]) -> None:
    """Write the scaled values of `rows` of x into the first rows and columns of the float array `out`."""
    k = operands.weights.k
    block_size = _BLOCK_SIZES.get(operands.scaling, k)
    scales = None if operands.x_scale is None else operands.x_scale[rows]
    _dequantize_rows(operands.x, operands.x_format, rows, scales, block_size, out)


def _dequantize_rows(
    codes: NDArray[Any],
    format_name: str,
    rows: IntArray,
    scales: NDArray[Any] | None,
    block_size: int,
    out: NDArray[Any],
) -> None:
    """`out[i]` = the values of `codes[rows[i]]`, each block multiplied by its element of `scales[i]`."""
    table = _build_element_table(format_name, out.dtype)
    elements = codes.view(np.uint8 if len(table) == 256 else np.uint16)
    if len(out) < len(rows) or out.shape[1] < elements.shape[1] * table.shape[1]:
        raise ValueError(
            f"out of shape {out.shape} is too small for {len(rows)} rows of {codes.shape[1]} codes"
        )
    scales = np.ones((len(rows), 0)) if scales is None else scales
    _look_up_and_scale(elements, table, rows, np.ascontiguousarray(scales, out.dtype), block_size, out)


@cache
def _build_element_table(format_name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """[possible storage elements, values in each]"""
    elements = (
        np.arange(2**16, dtype=np.uint16)
        if format_name in ("bf16", "fp16")
        else np.arange(256, dtype=np.uint8)
    )
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return decode_to_float64(elements[:, None], format_name).astype(dtype)


@njit(cache=True, nogil=True)
def _look_up_and_scale(
    elements: NDArray[Any],
    table: NDArray[Any],
    rows: IntArray,
    scales: NDArray[Any],
    block_size: int,
    out: NDArray[Any],
) -> None:
    flat_table = table.reshape(-1)
    for row_index, row in enumerate(rows):
        source, values = elements[row], out[row_index]
        if table.shape[1] == 1:
            for index in range(len(source)):
                values[index] = flat_table[source[index]]
        else:
            for index in range(len(source)):
                values[2 * index], values[2 * index + 1] = table[source[index], 0], table[source[index], 1]
        for block, scale in enumerate(scales[row_index]):
            block_values = values[block * block_size : (block + 1) * block_size]
            for index in range(len(block_values)):
                block_values[index] *= scale


def _dequantize_columns(operands: "MatmulOperands", expert: int, columns: IntArray) -> FloatArray:
    """[columns, K] of a packed weight, with its block scales but without channel scales."""
    weights = operands.weights
    panels = weights.data[expert].view(np.uint32)
    words = np.ascontiguousarray(panels.reshape(len(panels), -1, 16)[columns // 16, :, columns % 16])
    scales = None
    if operands.weight_scale is not None and operands.scaling == "mx":
        scales = decode_to_float64(np.ascontiguousarray(operands.weight_scale[expert][:, columns].T), "e8m0")
    elif operands.weight_scale is not None and operands.scaling == "block":
        scales = operands.weight_scale[expert][:, columns // 128].T
    values = np.empty((len(columns), decode_to_float64(words[:0], weights.format).shape[1]))
    block_size = _BLOCK_SIZES.get(operands.scaling, weights.k)
    _dequantize_rows(words, weights.format, np.arange(len(columns)), scales, block_size, values)
    return values[:, : weights.k]


@np.errstate(all="ignore")  # a faulty earlier stage may have left NaN or infinity in x
def find_mismatched_cells(
    operands: "MatmulOperands", expert: int, rows: IntArray, columns: IntArray, actual: Bf16Array
) -> BoolArray:
    """Compare `actual` [rows, columns] with the product. Requires packed weights, no bias, no activation."""
    k = operands.weights.k
    weight = _dequantize_columns(operands, expert, columns)
    x = np.empty((len(rows), k))
    if operands.scaling == "channel" and operands.weight_scale is not None and operands.x_scale is not None:
        _dequantize_rows(operands.x, operands.x_format, rows, None, k, x)
        product = (x @ weight.T).astype(np.float32)  # exact in float64, so the bits must match
        scaled_product = product * operands.weight_scale[expert, 0, columns] * operands.x_scale[rows]
        return np.asarray(round_to_bf16(scaled_product) != actual)
    dequantize_x(operands, rows, out=x)
    expected = x @ weight.T
    excess_error = abs(decode_to_float64(actual, "bf16") - expected) - compute_ulp(expected, "bf16")
    is_mismatch = ~(excess_error <= 0)  # true for NaN
    if not is_mismatch.any():
        return is_mismatch

    # The summation error bound costs a second matmul, so it is computed only where 1 ULP is exceeded.
    candidate_rows = np.flatnonzero(is_mismatch.any(axis=1))
    candidate_columns = np.flatnonzero(is_mismatch.any(axis=0))
    candidates = np.ix_(candidate_rows, candidate_columns)
    magnitude = abs(x[candidate_rows]) @ abs(weight[candidate_columns]).T
    error_bound = count_rounding_steps(k, operands.scaling) * 2.0**-24 * magnitude
    is_mismatch[candidates] = ~(excess_error[candidates] <= error_bound)
    return is_mismatch
