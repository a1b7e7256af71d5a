"""Generates the expected checksums of a matmul: x times weighted sums of the weight's columns.

A checksum combines the columns that have the same lane in `CHECKSUM_PANELS` consecutive panels, so that the
sums need no shuffles.
"""

from typing import Any, NamedTuple

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.arithmetic import decode_values, emit_fmuladd
from aicore_kernels.matmul.codegen.builder import (
    F32,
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

CHECKSUM_PANELS = 16
ROWS_PER_PASS = 6
"""x and the checksums are padded to a multiple of this many rows."""
_CHUNK_LENGTH = 256
"""Along K. The sums of a chunk take 16 KiB, and stay in the L1 cache."""


class _Arguments(NamedTuple):
    panels: Value
    factors: Value
    """float32 [blocks of K, panels x PANEL_WIDTH]: what each weight is multiplied by."""
    x: Value
    """float32 [rows, words x elements per word]"""
    checksums: Value
    """float32 [rows, groups of panels x PANEL_WIDTH], to which the products are added."""
    panel_count: Value
    word_count: Value
    row_count: Value
    panel_stride: Value
    factor_stride: Value
    x_stride: Value
    checksum_stride: Value


def emit_checksum_kernel(module: Any, target: Target, weight_format: str, block_size: int) -> None:
    """`entry(*_Arguments)` for one packed weight, whose factors change every `block_size` along K."""
    builder = FunctionBuilder(module, "entry", (POINTER,) * 4 + (I64,) * 7)
    arguments = _Arguments._make(builder.arguments)
    elements_per_word = 32 // FORMATS[weight_format].bits
    chunk_words = _CHUNK_LENGTH // elements_per_word
    sums = builder.allocate_stack(VectorType(F32, PANEL_WIDTH), _CHUNK_LENGTH)
    with (
        builder.emit_loop(0, arguments.panel_count, CHECKSUM_PANELS) as first_panel,
        builder.emit_loop(0, arguments.word_count, chunk_words) as start_word,
    ):
        end_panel = (first_panel + CHECKSUM_PANELS).clamp_max(arguments.panel_count)
        end_word = (start_word + chunk_words).clamp_max(arguments.word_count)
        builder.clear_bytes(sums, _CHUNK_LENGTH * PANEL_ROW_BYTES)
        with builder.emit_loop(first_panel, end_panel) as panel:
            wrap_distance = (first_panel - panel) * arguments.panel_stride + chunk_words * PANEL_ROW_BYTES
            next_distance = (panel + 1 < end_panel).select(arguments.panel_stride, wrap_distance)
            _add_panel(
                arguments, target, weight_format, block_size, panel, start_word, end_word, sums, next_distance
            )
        checksums = arguments.checksums + first_panel // CHECKSUM_PANELS * PANEL_ROW_BYTES
        x = arguments.x + start_word * (4 * elements_per_word)
        _multiply_rows(arguments, target, x, sums, (end_word - start_word) * elements_per_word, checksums)
    builder.emit_return()


def _add_panel(
    arguments: _Arguments,
    target: Target,
    weight_format: str,
    block_size: int,
    panel: Value,
    start_word: Value,
    end_word: Value,
    sums: Value,
    prefetch_distance: Value,
) -> None:
    """Add a chunk of one panel, times its factors, to `sums` [elements of the chunk, PANEL_WIDTH]."""
    builder = panel.builder
    elements_per_word = 32 // FORMATS[weight_format].bits
    block_words = block_size // elements_per_word
    float_vector = VectorType(F32, target.lane_count)
    byte_offsets = range(0, PANEL_ROW_BYTES, 4 * target.lane_count)
    with builder.emit_loop(start_word, end_word, block_words) as block_start:
        factor_row = arguments.factors + block_start // block_words * arguments.factor_stride
        factors = [
            (factor_row + panel * PANEL_ROW_BYTES + offset).load(float_vector) for offset in byte_offsets
        ]
        with builder.emit_loop(block_start, (block_start + block_words).clamp_max(end_word)) as word_index:
            source = arguments.panels + panel * arguments.panel_stride + word_index * PANEL_ROW_BYTES
            builder.prefetch_line(source + prefetch_distance, cache_level=2)
            word_sums = sums + (word_index - start_word) * (elements_per_word * PANEL_ROW_BYTES)
            for offset, factor in zip(byte_offsets, factors, strict=True):
                words = (source + offset).load(VectorType(I32, target.lane_count))
                elements, unit = decode_values(words, weight_format, target)
                for element_index, values in enumerate(elements):
                    address = word_sums + (element_index * PANEL_ROW_BYTES + offset)
                    address.store(emit_fmuladd(values, factor * unit, address.load(float_vector)))


def _multiply_rows(
    arguments: _Arguments, target: Target, x: Value, sums: Value, length: Value, checksums: Value
) -> None:
    """`checksums` [rows, PANEL_WIDTH] += `x` [rows, length] @ `sums` [length, PANEL_WIDTH]."""
    builder = x.builder
    float_vector = VectorType(F32, target.lane_count)
    byte_offsets = range(0, PANEL_ROW_BYTES, 4 * target.lane_count)
    with builder.emit_loop(0, arguments.row_count, ROWS_PER_PASS) as first_row:
        accumulators = [
            [Variable(builder.make_constant(float_vector, 0.0)) for _ in byte_offsets]
            for _ in range(ROWS_PER_PASS)
        ]
        with builder.emit_loop(0, length) as index:
            sum_vectors = [
                (sums + index * PANEL_ROW_BYTES + offset).load(float_vector) for offset in byte_offsets
            ]
            for row, row_accumulators in enumerate(accumulators):
                x_value = (x + (first_row + row) * arguments.x_stride + index * 4).load(F32)
                for accumulator, sum_vector in zip(row_accumulators, sum_vectors, strict=True):
                    accumulator.store(
                        emit_fmuladd(x_value.splat(target.lane_count), sum_vector, accumulator.load())
                    )
        for row, row_accumulators in enumerate(accumulators):
            for accumulator, offset in zip(row_accumulators, byte_offsets, strict=True):
                address = checksums + (first_row + row) * arguments.checksum_stride + offset
                address.store(address.load(float_vector) + accumulator.load())
