"""The compiled loops behind `quantize`: load a row, scale its blocks, round it to codes.

Each stage is a flat loop over one row buffer, which LLVM vectorizes. Without fast-math the vector body and
the scalar remainder round alike, so a value's code does not depend on its index.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from moe_common.arrays import Float32Array

FROM_FP32, FROM_BF16, FROM_SILU, FROM_GELU, FROM_RELU, FROM_RELU2 = range(6)
UNSCALED, SCALE_TO_FIT, SCALE_FINITE_TO_FIT, SCALE_MX_FLOOR, SCALE_MX_CEIL = range(5)
TO_FP32, TO_BF16, TO_INT8, TO_BYTES, TO_NIBBLES = range(5)

KEY_SHIFT = 19
"""A float's top 13 bits and a sticky bit for the rest determine its code in 8- and 4-bit float formats."""

_INFINITY_BITS = 0x7F800000
_BF16_ONE = 0x3F80
_GELU_FACTOR = np.float32(2 * np.sqrt(2 / np.pi))
_LARGEST_FINITE = np.finfo(np.float32).max
_SMALLEST_NORMAL = np.float32(2.0**-126)
f32: Any = np.float32
i32: Any = np.int32


@njit(inline="always", error_model="numpy")
def _bitcast_to_float(bits: Any) -> Any:
    return i32(bits).view(np.float32)


@njit(inline="always", error_model="numpy")
def _bitcast_to_int(value: Any) -> Any:
    return f32(value).view(np.int32)


@njit(inline="always", error_model="numpy")
def _compute_exp(x: Any) -> Any:
    """e**x to float32 precision, for x >= -80. The C library's `exp` would not vectorize."""
    clamped = min(f32(89), max(f32(-80), x))
    exponent = np.rint(clamped * f32(1.4426950408889634))
    r = clamped - exponent * f32(0.693359375) + exponent * f32(2.1219444005469057e-4)  # ln 2 in two parts
    high_terms = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + (r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * high_terms)))
    # Two factors, because 2**128 overflows float32.
    return series * _bitcast_to_float((i32(exponent) + 126) << 23) * f32(2)


@njit(inline="always", error_model="numpy")
def _apply_activation(source: int, words: Any, factor_words: Any, k: int, row: Float32Array) -> None:
    """row[:k] = activation(words[:k]) * factor_words[:k], from bf16. NaN propagates."""
    if source == FROM_SILU:
        for i in range(k):
            x = _bitcast_to_float(words[i] << 16)
            row[i] = x / (f32(1) + _compute_exp(-x)) * _bitcast_to_float(factor_words[i] << 16)
    elif source == FROM_GELU:  # (1 + tanh(u)) / 2 as sigmoid(2u), which has no cancellation for u < 0
        for i in range(k):
            x = _bitcast_to_float(words[i] << 16)
            logit = _GELU_FACTOR * x * (f32(1) + f32(0.044715) * x * x)
            row[i] = x / (f32(1) + _compute_exp(-logit)) * _bitcast_to_float(factor_words[i] << 16)
    else:
        for i in range(k):
            x = _bitcast_to_float(words[i] << 16)
            x = f32(0) if x < f32(0) else x
            row[i] = (x * x if source == FROM_RELU2 else x) * _bitcast_to_float(factor_words[i] << 16)


@njit(inline="always", error_model="numpy")
def _compute_scale(amax_bits: Any, scale_rule: int, peak: Any) -> Any:
    """The scale that maps a block's largest magnitude, given as bits, to `peak`."""
    exact_scale = _bitcast_to_float(amax_bits) / peak
    if scale_rule in (SCALE_TO_FIT, SCALE_FINITE_TO_FIT):
        if amax_bits == 0:
            return f32(0)
        return _SMALLEST_NORMAL if exact_scale < _SMALLEST_NORMAL else exact_scale
    if amax_bits >= _INFINITY_BITS:
        return f32(np.nan)
    if scale_rule == SCALE_MX_FLOOR:
        biased_exponent = (amax_bits >> 23) - (_bitcast_to_int(peak) >> 23) + 127
    elif exact_scale > f32(2.0**-127):
        biased_exponent = min(254, (_bitcast_to_int(exact_scale) + 0x7FFFFF) >> 23)
    else:
        biased_exponent = 0
    return _bitcast_to_float(biased_exponent << 23) if biased_exponent > 0 else f32(2.0**-127)


@njit(inline="always", error_model="numpy")
def _scale_blocks(
    blocks: Float32Array, block_bits: NDArray[np.int32], scale_rule: int, peak: Any, scales: Float32Array
) -> None:
    """Fill `scales` [blocks], and divide `blocks` [blocks, size] by them. `block_bits` views `blocks`."""
    block_size = blocks.shape[1]
    for block in range(len(blocks)):
        amax_bits = i32(0)
        if scale_rule == SCALE_FINITE_TO_FIT:
            for i in range(block_size):
                magnitude_bits = i32(block_bits[block, i] & 0x7FFFFFFF)
                amax_bits = max(amax_bits, magnitude_bits if magnitude_bits < _INFINITY_BITS else i32(0))
        else:
            for i in range(block_size):  # as an integer, NaN exceeds infinity, so it propagates
                amax_bits = max(amax_bits, i32(block_bits[block, i] & 0x7FFFFFFF))
        scales[block] = _compute_scale(amax_bits, scale_rule, peak)
    for block in range(len(blocks)):
        scale = scales[block]
        if scale_rule == SCALE_FINITE_TO_FIT:
            for i in range(block_size):  # NaN, including 0 / 0, becomes 0; infinity saturates
                value = blocks[block, i] / scale
                value = value if value == value else f32(0)
                blocks[block, i] = min(_LARGEST_FINITE, max(-_LARGEST_FINITE, value))
        elif scale != 0:
            for i in range(block_size):
                blocks[block, i] /= scale


@njit(cache=True, nogil=True, error_model="numpy")
def run_quantize_loop(
    x: NDArray[np.uint16],
    source: int,
    is_gated: bool,
    k: int,
    block_size: int,
    scale_rule: int,
    peak: np.float32,
    target: int,
    rounding_table: NDArray[np.uint8],
    codes: NDArray[np.uint8],
    scales: Float32Array,
) -> None:
    """Fill `codes` [M, bytes] and `scales` [M, blocks]. A row of `x` has `k` values in 16-bit words.

    If `is_gated`, `k` more values follow, which multiply the activations of the first `k`.
    """
    blocks = np.zeros((max(scales.shape[1], 1), block_size), np.float32)  # an unscaled row is one block
    block_bits = blocks.view(np.int32)
    row = blocks.reshape(-1)
    row_bits = row.view(np.uint32)
    unit_factors = np.full(k, _BF16_ONE, np.uint16)
    for row_index in range(len(x)):
        words = x[row_index]
        if source == FROM_FP32:
            floats = words.view(np.float32)
            for i in range(k):
                row[i] = floats[i]
        elif source == FROM_BF16:
            for i in range(k):
                row_bits[i] = words[i] << 16
        else:
            _apply_activation(source, words, words[k:] if is_gated else unit_factors, k, row)

        if scale_rule != UNSCALED:
            row[k:] = 0
            _scale_blocks(blocks, block_bits, scale_rule, peak, scales[row_index])

        out = codes[row_index]
        if target == TO_FP32:
            out_floats = out.view(np.float32)
            for i in range(k):
                out_floats[i] = row[i]
        elif target == TO_BF16:
            out_words = out.view(np.uint16)
            for i in range(k):
                rounded = (row_bits[i] + 0x7FFF + (row_bits[i] >> 16 & 1)) >> 16
                out_words[i] = rounded if row[i] == row[i] else 0x7FC0
        elif target == TO_INT8:
            for i in range(k):  # NaN becomes 0, and is preserved in the scale
                out[i] = i32(np.rint(min(f32(127), max(f32(-127), row[i])))) if row[i] == row[i] else i32(0)
        else:
            for i in range(k):
                sticky_bit = (row_bits[i] & ((1 << KEY_SHIFT) - 1)) != 0
                row_bits[i] = (row_bits[i] >> KEY_SHIFT << 1) + sticky_bit
            if target == TO_BYTES:
                for i in range(k):
                    out[i] = rounding_table[row_bits[i]]
            else:
                for i in range(k // 2):
                    out[i] = rounding_table[row_bits[2 * i]] | rounding_table[row_bits[2 * i + 1]] << 4
