"""W4A8 as on a device multiplies the weights by x - 8, and restores the rest from a compensation bias.

x - 8 does not fit in int8 for x below -120, so the kernels multiply by the saturated difference. A quantized
row has very few such elements; the remainder of each is multiplied afterwards, by one row of the weight.
"""

from typing import Any

from aicore_kernels.matmul.codegen.builder import (
    F32,
    I1,
    I8,
    I32,
    I64,
    POINTER,
    FunctionBuilder,
    Value,
    Variable,
    VectorType,
)
from aicore_kernels.matmul.codegen.packers import PANEL_ROW_BYTES, PANEL_WIDTH
from aicore_kernels.matmul.codegen.target import Target
from aicore_kernels.matmul.codegen.tile_descriptor import TileDescriptor, load_descriptor

COMPENSATED_X_OFFSET = 8
_MIN_UNSATURATED_X = COMPENSATED_X_OFFSET - 128
_SCAN_BYTES = 64


def subtract_x_offset(words: Value) -> Value:
    """x - 8 for each byte of `words`, saturated."""
    return (words.bitcast(I8).clamp_min(_MIN_UNSATURATED_X) - COMPENSATED_X_OFFSET).bitcast(I32)


def emit_remainder_kernel(module: Any, target: Target, layout: str, has_groups: bool) -> None:
    """`entry(descriptor, sums, sums_stride, m0, row_count, n0, n1)` adds what saturation left out of `sums`.

    `m0` is relative to the tile, `n0` starts a panel, and `sums` is the address of the sum at (m0, n0).
    """
    builder = FunctionBuilder(module, "entry", (POINTER, POINTER, I64, I64, I64, I64, I64))
    descriptor_address, sums, sums_stride, m0, row_count, n0, n1 = builder.arguments
    tile = load_descriptor(descriptor_address)
    with builder.emit_loop(0, row_count) as row, builder.emit_loop(0, tile.k, _SCAN_BYTES) as k0:
        x = tile.x + (m0 + row) * tile.x_stride
        codes = builder.load_partial_words(x + k0, _SCAN_BYTES // 4, tile.k - k0).bitcast(I8)
        is_saturated = builder.call_intrinsic(
            f"llvm.vector.reduce.or.v{_SCAN_BYTES}i1", I1, codes < _MIN_UNSATURATED_X
        )
        with (
            builder.emit_if(is_saturated, likely=False),
            builder.emit_loop(k0, (k0 + _SCAN_BYTES).clamp_max(tile.k)) as k_index,
        ):
            code = (x + k_index).load(I8)
            with builder.emit_if(code < _MIN_UNSATURATED_X), builder.emit_loop(n0, n1, PANEL_WIDTH) as column:
                remainder = code.splat(PANEL_WIDTH).convert_lanes("sext", I32) - _MIN_UNSATURATED_X
                products = remainder * _load_weights(tile, layout, k_index, column)
                if has_groups:
                    scales = (
                        tile.weight_scale + k_index // tile.group_size * tile.weight_scale_stride + column * 8
                    )
                    words = builder.load_partial_words(scales, 2 * PANEL_WIDTH, (n1 - column) * 8)
                    scale = words.shuffle_lanes(range(0, 2 * PANEL_WIDTH, 2)).bitcast(F32)
                    products = products.convert_lanes("sitofp", F32) * scale
                address = sums + row * sums_stride + (column - n0) * 4
                address.store(address.load(products.type) + products)
    builder.emit_return()


def _load_weights(tile: TileDescriptor, layout: str, k_index: Value, column: Value) -> Value:
    """int32 [PANEL_WIDTH]: the int4 weights of row `k_index`, from `column` on."""
    builder = column.builder
    vector_type = VectorType(I32, PANEL_WIDTH)
    k_lanes = k_index.splat(PANEL_WIDTH).convert_lanes("trunc", I32)
    if layout == "packed":
        panel = tile.weight + column // PANEL_WIDTH * tile.weight_stride
        words, nibble_indices = (panel + k_index // 8 * PANEL_ROW_BYTES).load(vector_type), k_lanes & 7
    elif layout == "kn":
        source = tile.weight + k_index * tile.weight_stride + column // 2
        words = builder.load_partial_words(source, PANEL_WIDTH // 8, (tile.n1 - column).ceil_div(2))
        words = words.shuffle_lanes([lane // 8 for lane in range(PANEL_WIDTH)])
        nibble_indices = builder.make_constant(vector_type, [lane % 8 for lane in range(PANEL_WIDTH)])
    else:
        codes = Variable(builder.make_constant(VectorType(I8, PANEL_WIDTH), 0))
        with builder.emit_loop(0, (tile.n1 - column).clamp_max(PANEL_WIDTH)) as lane:
            code = (tile.weight + (column + lane) * tile.weight_stride + k_index // 2).load(I8)
            codes.store(codes.load().insert_element(code, lane))
        words, nibble_indices = codes.load().convert_lanes("zext", I32), k_lanes & 1
    return ((words >> nibble_indices * 4) << 28).shift_right_signed(28)
