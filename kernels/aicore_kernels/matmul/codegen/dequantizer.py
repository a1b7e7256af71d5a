"""Weight-only quantization: converts one strip of a chunk to the 16-bit format of x, in the cache.

The 16-bit kernel then multiplies the strip, so the result equals that of the dequantized weight bit for bit.
"""

from typing import Any

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.arithmetic import decode_e8m0, decode_values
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
from aicore_kernels.matmul.codegen.epilogue import round_to_bf16_bits
from aicore_kernels.matmul.codegen.micro_kernel import PREFETCH_DISTANCE_BYTES
from aicore_kernels.matmul.codegen.packers import PANEL_ROW_BYTES, PANEL_WIDTH
from aicore_kernels.matmul.codegen.target import Target
from aicore_kernels.matmul.codegen.tile_descriptor import load_descriptor


def emit_dequantizer(
    module: Any, target: Target, weight_format: str, x_format: str, has_offset: bool
) -> None:
    """`entry(descriptor, panels, panel_stride, k0, k, n0, column_count, out_panels, out_stride)`.

    Writes (weight + offset) * scale. Scales and offsets have `x_format`; the scales of fp4 are e8m0.
    """
    builder = FunctionBuilder(module, "entry", (POINTER, POINTER, I64, I64, I64, I64, I64, POINTER, I64))
    descriptor_address, panels, panel_stride, k0, k, n0, column_count, out_panels, out_stride = (
        builder.arguments
    )
    tile = load_descriptor(descriptor_address)
    elements_per_word = 32 // FORMATS[weight_format].bits
    scale_format = x_format if FORMATS[weight_format].is_integer else "e8m0"
    with (
        builder.emit_loop(0, column_count, target.lane_count) as column,
        builder.emit_loop(k0 // tile.group_size, (k0 + k).ceil_div(tile.group_size)) as group,
    ):
        scale_row = tile.weight_scale + group * tile.weight_scale_stride
        scale = _load_parameters(scale_row, n0 + column, tile.n1, scale_format, target)
        if has_offset:
            offset_row = tile.weight_offset + group * tile.weight_offset_stride
            offset = _load_parameters(offset_row, n0 + column, tile.n1, x_format, target)
        start = (group * tile.group_size - k0).clamp_min(0)
        end = ((group + 1) * tile.group_size - k0).clamp_max(k)
        panel_index, lane_offset = column // PANEL_WIDTH, (column & (PANEL_WIDTH - 1)) * 4
        with builder.emit_loop(start // elements_per_word, end.ceil_div(elements_per_word)) as word_index:
            source = panels + panel_index * panel_stride + word_index * PANEL_ROW_BYTES + lane_offset
            builder.prefetch_line(source + PREFETCH_DISTANCE_BYTES, cache_level=1)
            words = source.load(VectorType(I32, target.lane_count))
            elements, unit = decode_values(words, weight_format, target)
            elements = [element * unit for element in elements]
            if has_offset:
                elements = [element + offset for element in elements]
                if x_format == "fp16":  # a device rounds each step to fp16, but only the last one to bf16
                    elements = [e.convert_lanes("fptrunc", F16).convert_lanes("fpext", F32) for e in elements]
            codes = [_round_to_codes(element * scale, x_format) for element in elements]
            destination = out_panels + panel_index * out_stride + lane_offset
            for pair_index, (low, high) in enumerate(zip(codes[0::2], codes[1::2], strict=True)):
                out_word_index = word_index * (elements_per_word // 2) + pair_index
                (destination + out_word_index * PANEL_ROW_BYTES).store(low | (high << 16))
    builder.emit_return()


def _load_parameters(row: Value, column: Value, end_column: Value, format_name: str, target: Target) -> Value:
    """One fp32 vector of a row of scales or offsets. Elements from `end_column` on are not read."""
    element_bytes = FORMATS[format_name].bits // 8
    address, _ = row.builder.pad_block(
        row + column * element_bytes,
        stride=0,
        shape=(1, target.lane_count * element_bytes),
        valid_shape=(1, (end_column - column).clamp_min(0) * element_bytes),
    )
    codes = address.load(VectorType(I8 if element_bytes == 1 else I16, target.lane_count))
    if format_name == "fp16":
        return codes.bitcast(F16).convert_lanes("fpext", F32)
    codes = codes.convert_lanes("zext", I32)
    return decode_e8m0(codes) if format_name == "e8m0" else (codes << 16).bitcast(F32)


def _round_to_codes(values: Value, format_name: str) -> Value:
    """The 16-bit code in the low half of each lane. A NaN has a 16-bit payload here, so it stays NaN."""
    if format_name == "bf16":
        return round_to_bf16_bits(values)
    return values.convert_lanes("fptrunc", F16).bitcast(I16).convert_lanes("zext", I32)
