"""Rearranges stored weights into panels: [columns / 16, words along K, 16] 32-bit words.

The layout is the same on every CPU. A packer is called as
`entry(source, source_stride, k, column_count, panels, panel_stride)`, and zero-pads partial words and panels.
"""

from itertools import product
from typing import Any

from aicore_kernels.matmul.codegen.builder import (
    I8,
    I16,
    I32,
    I64,
    POINTER,
    FunctionBuilder,
    Value,
    VectorType,
)
from aicore_kernels.matmul.codegen.target import CACHE_LINE_BYTES, Target

PANEL_WIDTH = 16
PANEL_ROW_BYTES = 4 * PANEL_WIDTH
MAX_STRIP_WIDTH = 64
"""Kernels start at a column that is a multiple of this, and N of packed weights is padded to a multiple."""


def emit_packer(module: Any, target: Target, element_bits: int, is_k_contiguous: bool) -> None:
    """The source is stored (N, K) if `is_k_contiguous`, otherwise (K, N).

    64-bit elements are packed scales, stored (K, N), of which the low word is kept.
    """
    builder = FunctionBuilder(module, "entry", (POINTER, I64, I64, I64, POINTER, I64))
    if is_k_contiguous:
        _emit_nk_packer(builder, element_bits, target.lane_count)
    else:
        _emit_kn_packer(builder, element_bits)
    builder.emit_return()


def _emit_nk_packer(builder: FunctionBuilder, element_bits: int, lane_count: int) -> None:
    """Transposes square blocks of words."""
    source, source_stride, k, column_count, panels, panel_stride = builder.arguments
    vector_bytes = 4 * lane_count
    k_bytes = (k * element_bits).ceil_div(8)
    word_count = k_bytes.ceil_div(4)
    with (
        builder.emit_loop(0, column_count.ceil_div(PANEL_WIDTH) * PANEL_WIDTH, lane_count) as column,
        builder.emit_loop(0, word_count, lane_count) as word_index,
    ):
        block, block_stride = builder.pad_block(
            source + column * source_stride + word_index * 4,
            source_stride,
            shape=(lane_count, vector_bytes),
            valid_shape=(column_count - column, k_bytes - word_index * 4),
        )
        rows = [(block + block_stride * row).load(VectorType(I32, lane_count)) for row in range(lane_count)]
        # The hardware prefetcher cannot track many short streams, so prefetch the next rows in storage order.
        for line_offset in range(0, lane_count * vector_bytes, CACHE_LINE_BYTES):
            next_rows = source + (column + lane_count) * source_stride
            builder.prefetch_line(next_rows + word_index * vector_bytes + line_offset, cache_level=2)
        rows = _transpose_vectors(rows)
        panel = panels + column // PANEL_WIDTH * panel_stride
        destination = panel + word_index * PANEL_ROW_BYTES + (column & (PANEL_WIDTH - 1)) * 4
        for row_index, row in enumerate(rows):
            with builder.emit_if(word_index + row_index < word_count, likely=True):
                (destination + row_index * PANEL_ROW_BYTES).store(row)


def _transpose_vectors(rows: list[Value]) -> list[Value]:
    """Transpose a square matrix by swapping off-diagonal blocks of size 1, 2, 4 and so on."""
    lane_count = len(rows)
    for level in range(lane_count.bit_length() - 1):
        span = 1 << level
        first_mask = [lane_count + lane - span if lane & span else lane for lane in range(lane_count)]
        second_mask = [lane + span for lane in first_mask]
        rows = [
            rows[i & ~span].shuffle_lanes(second_mask if i & span else first_mask, rows[i | span])
            for i in range(lane_count)
        ]
    return rows


def _emit_kn_packer(builder: FunctionBuilder, element_bits: int) -> None:
    """Interleaves the stored rows that make up a word."""
    source, source_stride, k, column_count, panels, panel_stride = builder.arguments
    rows_per_word = max(32 // element_bits, 1)
    strip_bytes = MAX_STRIP_WIDTH * element_bits // 8
    with (
        builder.emit_loop(0, k.ceil_div(rows_per_word)) as word_index,
        builder.emit_loop(0, column_count, MAX_STRIP_WIDTH) as column,
    ):
        start = source + word_index * rows_per_word * source_stride + column * element_bits // 8
        block, block_stride = builder.pad_block(
            start,
            source_stride,
            shape=(rows_per_word, strip_bytes),
            valid_shape=(
                k - word_index * rows_per_word,
                ((column_count - column) * element_bits).ceil_div(8),
            ),
        )
        rows = [
            (block + block_stride * row).load(VectorType(I8, strip_bytes)) for row in range(rows_per_word)
        ]
        prefetch_distance = max(strip_bytes, CACHE_LINE_BYTES)
        for row, line_offset in product(range(rows_per_word), range(0, strip_bytes, CACHE_LINE_BYTES)):
            builder.prefetch_line(
                start + source_stride * row + line_offset + prefetch_distance, cache_level=1
            )
        words = _interleave_nibble_rows(rows) if element_bits == 4 else _interleave_rows(rows)
        for panel_index in range(MAX_STRIP_WIDTH // PANEL_WIDTH):
            panel = panels + (column // PANEL_WIDTH + panel_index) * panel_stride
            panel_lanes = range(panel_index * PANEL_WIDTH, (panel_index + 1) * PANEL_WIDTH)
            (panel + word_index * PANEL_ROW_BYTES).store(words.shuffle_lanes(panel_lanes))


def _interleave_lanes(first: Value, second: Value) -> Value:
    lane_count = first.type.count
    return first.shuffle_lanes([lane // 2 + lane % 2 * lane_count for lane in range(2 * lane_count)], second)


def _interleave_rows(rows: list[Value]) -> Value:
    """One word per column, from four rows of bytes, two rows of 16-bit elements or one row of wider ones."""
    if len(rows) == 1:
        words = rows[0].bitcast(I32)
        return words.shuffle_lanes(range(0, words.type.count, words.type.count // MAX_STRIP_WIDTH))
    if len(rows) == 4:
        rows = [_interleave_lanes(rows[0], rows[1]), _interleave_lanes(rows[2], rows[3])]
    return _interleave_lanes(rows[0].bitcast(I16), rows[1].bitcast(I16)).bitcast(I32)


def _interleave_nibble_rows(rows: list[Value]) -> Value:
    """One word per column, from eight rows in which each byte contains two columns."""
    nibble_mask = 0x0F0F0F0F
    even_rows = _interleave_rows(rows[0::2])
    odd_rows = _interleave_rows(rows[1::2])
    even_columns = (even_rows & nibble_mask) | ((odd_rows & nibble_mask) << 4)
    odd_columns = ((even_rows >> 4) & nibble_mask) | (odd_rows & ~nibble_mask)
    return _interleave_lanes(even_columns, odd_columns)
