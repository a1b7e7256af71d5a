"""Checks every code and scale of a quantizer's output against float64. It shares no code with the quantizers.

A code is right if the exact value, divided by its scale, lies in the interval that rounds to that code.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.reference import decode_to_float64
from aicore_kernels.modes import MX_BLOCK_SIZE, SCALE_BLOCK_SIZE, Scaling
from aicore_kernels.quantize.quantizers import HIF8_PEAK
from moe_common.arrays import Bf16Array, BoolArray, Float32Array, FloatArray

RELATIVE_TOLERANCE = 2.0**-14
"""For the float32 arithmetic that precedes rounding. In GELU's tail it errs by up to 2^-16."""
_ABSOLUTE_TOLERANCE = 2.0**-100
"""For results that underflow float32 on the way."""
_FLOAT32_OVERFLOW = 2.0**128


def find_mismatched_rows(
    rows: Bf16Array,
    codes: NDArray[np.uint8],
    scales: Float32Array | None,
    format_name: str,
    scaling: Scaling,
    activation: str | None = None,
    is_gated: bool = False,
) -> BoolArray:
    """[M]: whether a row's `codes` [M, bytes] or `scales` [M, blocks] are not those of `rows` [M, K or 2K].

    The operation is that of `quantize_rows` or, with an `activation`, of `quantize_activations`, with the
    default peak and MX algorithm. With block scaling, NaN must become 0 and infinity saturate; otherwise a
    row that contains them counts as a mismatch.
    """
    k = rows.shape[1] // 2 if is_gated else rows.shape[1]
    peak = HIF8_PEAK if format_name == "hif8" else FORMATS[format_name].max_value
    if scaling == "mx":  # the scale aligns the exponents
        peak = 2.0 ** math.floor(math.log2(peak))
    is_mismatched: BoolArray = _find_mismatched_rows(
        rows,
        activations=_tabulate_activation(activation) if activation else np.zeros(0),
        is_gated=is_gated,
        elements=codes.view(np.uint16) if FORMATS[format_name].bits == 16 else codes,
        intervals=_build_rounding_intervals(format_name),
        scales=np.ones((len(rows), 1), np.float32) if scales is None else scales,
        block_size={"block": SCALE_BLOCK_SIZE, "mx": MX_BLOCK_SIZE}.get(scaling, k),
        min_peak=0.0 if scales is None else peak * (1 - RELATIVE_TOLERANCE),
        max_peak=np.inf
        if scales is None
        else peak * (2 if scaling == "mx" else 1) * (1 + RELATIVE_TOLERANCE),
        zero_block_scale=2.0**-127 if scaling == "mx" else 0.0,
        skips_nonfinite=scaling == "block",
    )
    return is_mismatched


@cache
def _tabulate_activation(activation: str) -> FloatArray:
    """[65536]: the function at every bf16 code."""
    with np.errstate(all="ignore"):
        x = decode_to_float64(np.arange(2**16, dtype=np.uint16), "bf16")
        if activation == "silu":
            return np.asarray(x / (1 + np.exp(-x)))
        if activation == "gelu":  # 1 + tanh(u) would cancel for u < 0
            return np.asarray(x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        return np.asarray(np.maximum(x, 0) ** {"relu": 1, "relu2": 2}[activation])


@cache
def _build_rounding_intervals(format_name: str) -> FloatArray:
    """[codes, 2]: the lowest and highest value that rounds to each code, with saturation; NaN if none."""
    bits = FORMATS[format_name].bits
    codes = np.arange(2**bits, dtype=np.uint16 if bits == 16 else np.uint8)
    with np.errstate(invalid="ignore"):
        values = decode_to_float64(codes[:, None], format_name)[:, 0]
    is_finite = np.isfinite(values)
    distinct_values, indices = np.unique(values[is_finite], return_inverse=True)
    bounds = np.concatenate([[-np.inf], (distinct_values[:-1] + distinct_values[1:]) / 2, [np.inf]])
    intervals = np.full((len(codes), 2), np.nan)
    intervals[is_finite] = np.column_stack([bounds[indices], bounds[indices + 1]])
    return np.asarray(intervals + abs(intervals) * [-RELATIVE_TOLERANCE, RELATIVE_TOLERANCE])


@njit(cache=True, nogil=True, error_model="numpy")
def _find_mismatched_rows(
    rows: Bf16Array,
    activations: FloatArray,
    is_gated: bool,
    elements: NDArray[Any],
    intervals: FloatArray,
    scales: Float32Array,
    block_size: int,
    min_peak: float,
    max_peak: float,
    zero_block_scale: float,
    skips_nonfinite: bool,
) -> BoolArray:
    """A block's largest magnitude, divided by its scale, must be from `min_peak` to `max_peak`."""
    k = rows.shape[1] // 2 if is_gated else rows.shape[1]
    is_mismatched = np.zeros(len(rows), np.bool_)
    input_bits = np.empty(rows.shape[1], np.uint32)
    inputs = input_bits.view(np.float32)
    values = np.empty(k)
    unpacked_codes = np.empty(k, elements.dtype)
    for row in range(len(rows)):
        words, codes = rows[row], elements[row]
        for index in range(len(words)):
            input_bits[index] = np.uint32(words[index]) << 16
        if len(activations):
            for index in range(k):
                values[index] = activations[words[index]]
        else:
            for index in range(k):
                values[index] = inputs[index]
        if is_gated:
            factors = inputs[k:]
            for index in range(k):
                values[index] *= factors[index]
        if len(codes) < k:
            for index in range(len(codes)):
                unpacked_codes[2 * index], unpacked_codes[2 * index + 1] = (
                    codes[index] & 15,
                    codes[index] >> 4,
                )
            codes = unpacked_codes

        for block in range(scales.shape[1]):
            start = block * block_size
            is_mismatched[row] |= not _is_block_valid(
                values[start : start + block_size],
                codes[start:],
                intervals,
                scales[row, block],
                min_peak,
                max_peak,
                zero_block_scale,
                skips_nonfinite,
            )
    return is_mismatched


@njit(inline="always", error_model="numpy")
def _replace_nonfinite(values: FloatArray) -> float:
    """Set NaN to 0, and what overflows float32 to infinity. Returns the largest magnitude of the rest."""
    amax = 0.0
    for index in range(len(values)):
        if abs(values[index]) < _FLOAT32_OVERFLOW:
            amax = max(amax, abs(values[index]))
        else:
            values[index] = 0 if np.isnan(values[index]) else values[index] * np.inf
    return amax


@njit(inline="always", error_model="numpy")
def _is_block_valid(
    values: FloatArray,
    codes: NDArray[Any],
    intervals: FloatArray,
    scale: float,
    min_peak: float,
    max_peak: float,
    zero_block_scale: float,
    skips_nonfinite: bool,
) -> bool:
    value_bits = values.view(np.int64)
    amax_bits = np.int64(0)
    for index in range(len(values)):  # as an integer, NaN exceeds infinity, so it propagates
        amax_bits = max(amax_bits, value_bits[index] & 0x7FFFFFFFFFFFFFFF)
    amax = np.int64(amax_bits).view(np.float64)
    if skips_nonfinite and not amax < _FLOAT32_OVERFLOW:
        amax = _replace_nonfinite(values)
    reciprocal = 1 / np.float64(scale) if scale != 0 else 1.0
    if amax == 0:
        is_scale_valid = scale == zero_block_scale or min_peak == 0
    elif amax <= _ABSOLUTE_TOLERANCE:
        is_scale_valid = 0 <= scale <= 1
    else:
        is_scale_valid = scale != 0 and bool(min_peak <= amax * reciprocal < max_peak)
    slack = _ABSOLUTE_TOLERANCE * reciprocal if amax != 0 else 0.0
    valid_count = 0
    for index in range(len(values)):
        value, code = values[index] * reciprocal, codes[index]
        valid_count += (intervals[code, 0] <= value + slack) & (value - slack <= intervals[code, 1])
    return bool(is_scale_valid and valid_count == len(values))
