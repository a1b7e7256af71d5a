"""Converts sums to output: integer bias, scales, float bias, activation and the final cast, in that order."""

import math
from dataclasses import dataclass
from typing import Any

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.builder import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    FunctionBuilder,
    Value,
    VectorType,
)
from aicore_kernels.matmul.codegen.target import Target
from aicore_kernels.matmul.codegen.tile_descriptor import load_descriptor

ACTIVATIONS = {0: "none", 1: "relu", 2: "gelu", 4: "fast_gelu", 5: "silu"}
"""Keyed by the vendor's actType."""
FP16_MAX = 65504.0
BF16_NAN_BITS = 0x7FC0
CHUNK_COLUMNS = 256
"""Width of the part of a tile that the tile kernel sums before it calls the epilogue."""


@dataclass(frozen=True)
class Epilogue:
    has_integer_sums: bool
    has_integer_bias: bool
    has_column_scale: bool
    has_row_scale: bool
    has_float_bias: bool
    has_zero_point: bool
    """An integer per column, added to int8 output after rounding; stored in the row after the scales."""
    activation: str
    out_format: str
    clamp_fp16: bool
    has_compensation_bias: bool = False
    """A float bias that is added between the column scale and the row scale."""


def emit_epilogue(module: Any, target: Target, epilogue: Epilogue) -> None:
    """`entry(descriptor, sums, sums_stride, m0, row_count, n0, n1)` writes those rows and columns of a tile.

    `m0` is relative to the tile, and `sums` is the address of the sum at (m0, n0).
    """
    builder = FunctionBuilder(module, "entry", (POINTER, POINTER, I64, I64, I64, I64, I64))
    descriptor_address, sums, sums_stride, m0, row_count, n0, n1 = builder.arguments
    tile = load_descriptor(descriptor_address)
    lane_count = target.lane_count
    element_bytes = FORMATS[epilogue.out_format].bits // 8
    with builder.emit_loop(m0, m0 + row_count) as row, builder.emit_loop(n0, n1, lane_count) as column:
        remaining_columns = n1 - column

        def load_columns(address: Value) -> Value:
            return builder.load_partial_words(address + column * 4, lane_count, remaining_columns * 4)

        value = (sums + (row - m0) * sums_stride + (column - n0) * 4).load(VectorType(I32, lane_count))
        if epilogue.has_integer_bias:
            value += load_columns(tile.bias)
        if epilogue.out_format != "int32":
            value = value.convert_lanes("sitofp", F32) if epilogue.has_integer_sums else value.bitcast(F32)
        if epilogue.has_column_scale:
            value *= load_columns(tile.weight_scale).bitcast(F32)
        if epilogue.has_compensation_bias:
            value += load_columns(tile.bias).bitcast(F32)
        if epilogue.has_row_scale:
            value *= (tile.x_scale + row * tile.x_scale_stride).load(F32).splat(lane_count)
        if epilogue.has_float_bias:
            value += load_columns(tile.bias).bitcast(F32)
        if epilogue.has_zero_point:
            value = _round_to_even(value)
            value += load_columns(tile.weight_scale + tile.weight_scale_stride).bitcast(F32)
        value = _cast_output(_apply_activation(value, epilogue.activation), epilogue)

        destination = tile.out + row * tile.out_stride + (column - tile.n0) * element_bytes
        builder.prefetch_line(destination + CHUNK_COLUMNS * element_bytes, cache_level=2)
        with builder.emit_if_else(remaining_columns < lane_count) as (partial_vector, full_vector):
            with partial_vector:
                buffer = builder.allocate_stack(value.type)
                buffer.store(value)
                builder.copy_bytes(destination, buffer, remaining_columns * element_bytes)
            with full_vector:
                destination.store(value)
    builder.emit_return()


def _round_to_even(value: Value) -> Value:
    return value.builder.call_intrinsic(f"llvm.roundeven.v{value.type.count}f32", value.type, value)


def _compute_exp(value: Value) -> Value:
    """e^value within 2 ULP. An explicit Taylor series gives the same bits on every CPU."""
    value = value.clamp_min(-87.0).clamp_max(89.0)
    exponent = _round_to_even(value * math.log2(math.e))
    ln2_high = 0.693359375  # has few enough significant bits for its multiples to be exact
    remainder = value - exponent * ln2_high - exponent * (math.log(2) - ln2_high)
    series = value.builder.make_constant(value.type, 1 / math.factorial(7))
    for power in reversed(range(7)):
        series = series * remainder + 1 / math.factorial(power)
    exponent = value.is_equal(value).select(exponent, 0.0)  # fptosi is undefined for NaN
    # 2 * series * 2^(exponent - 1), since 2^exponent itself can overflow.
    doubled_series = series + series
    power_bits = ((exponent.convert_lanes("fptosi", I32) + 126) << 23).clamp_min(0)
    return doubled_series * power_bits.bitcast(F32)


def _apply_activation(value: Value, activation: str) -> Value:
    if activation == "none":
        return value
    if activation == "relu":
        return value.clamp_min(0.0)
    if activation == "gelu":
        exponent = (value + value * value * value * 0.044715) * -1.595769121
    else:
        exponent = value * (-1.702 if activation == "fast_gelu" else -1.0)
    return value / (_compute_exp(exponent) + 1.0)


def round_to_bf16_bits(value: Value) -> Value:
    """The nearest bf16 code, ties to even, in the low half of each lane."""
    bits = value.bitcast(I32)
    return (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16


def _cast_output(value: Value, epilogue: Epilogue) -> Value:
    if epilogue.out_format == "fp16":
        if epilogue.clamp_fp16:
            value = value.clamp_min(-FP16_MAX).clamp_max(FP16_MAX)
        return value.convert_lanes("fptrunc", F16)
    is_number = value.is_equal(value)
    if epilogue.out_format == "bf16":
        return is_number.select(round_to_bf16_bits(value), BF16_NAN_BITS).convert_lanes("trunc", I16)
    if epilogue.out_format == "int8":
        saturated = _round_to_even(value).clamp_min(-128.0).clamp_max(127.0)
        return is_number.select(saturated, 0.0).convert_lanes("fptosi", I8)
    return value
