"""Multiplies a few rows of int8 x by integer weights stored (K, N), without packing them into panels.

Such a product is limited by memory bandwidth, so the weights are read once, a slab of stored rows at a time.
Neighbouring rows are interleaved in registers, within 128-bit lanes because that is cheapest. This permutes
the columns; the order is restored once, when a chunk is complete. Integer sums do not depend on their order,
so the result is that of the other kernels.
"""

from itertools import product
from typing import Any, NamedTuple

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.arithmetic import MAX_INT16_STEPS, multiply_add_integers, select_arithmetic
from aicore_kernels.matmul.codegen.builder import (
    F32,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    FunctionBuilder,
    Type,
    Value,
    Variable,
    VectorType,
)
from aicore_kernels.matmul.codegen.compensation import COMPENSATED_X_OFFSET, subtract_x_offset
from aicore_kernels.matmul.codegen.micro_kernel import (
    MAX_DIRECT_ROWS,
    KernelConfig,
)
from aicore_kernels.matmul.codegen.target import CACHE_LINE_BYTES, Target

MAX_STREAMED_ROWS = 3 * MAX_DIRECT_ROWS
MAX_STREAMED_LENGTH = 8192
"""Of a chunk along K."""
ROW_ALIGNMENT = 4
"""K must be a multiple of this."""
_SLAB_LENGTH = 2 * MAX_INT16_STEPS
"""Stored rows that are summed in registers, while the next slab is prefetched."""
_CONFLICT_STRIDE = 4096
"""Rows whose stride is a multiple of this share one L1 set, which holds only half a slab."""
_X_ROW_BYTES = 2 * MAX_STREAMED_LENGTH + CACHE_LINE_BYTES
"""Of a decoded row of x: a word for each step, and at the end the sum of the row."""
_X_SUM_OFFSET = _X_ROW_BYTES - 4


class StreamingArguments(NamedTuple):
    """A chunk: at most MAX_STREAMED_ROWS rows, MAX_STREAMED_LENGTH of K, and whole cache lines of columns."""

    x: Value
    weight: Value
    group_scale: Value
    """The scale words of the chunk's columns, if the kernel has groups. The chunk is then one group."""
    sums: Value
    """[rows, columns], to which the product is added."""
    decoded_x: Value
    permuted_sums: Value
    """Scratch, as is `decoded_x`: [batches of rows, lines, rows, columns of a line]."""
    x_stride: Value
    weight_stride: Value
    sums_stride: Value
    row_count: Value
    k: Value
    line_count: Value


class _SlabArguments(NamedTuple):
    decoded_x: Value
    weight: Value
    permuted_sums: Value
    weight_stride: Value
    length: Value
    line_count: Value


def count_line_columns(config: KernelConfig) -> int:
    return 8 * CACHE_LINE_BYTES // config.stored_bits


def _count_step_rows(target: Target) -> int:
    """Stored rows that one multiply-add combines."""
    return 4 if target.has_byte_dot else 2


def _count_line_sum_bytes(config: KernelConfig, row_count: Value | int) -> Any:
    """Size of the permuted sums of one line, for one batch of `row_count` rows."""
    return row_count * (4 * count_line_columns(config))


def emit_streaming_kernel(
    module: Any, target: Target, weight_format: str, has_groups: bool, is_compensated: bool
) -> None:
    """`entry(*StreamingArguments)`"""
    config = KernelConfig(
        select_arithmetic("int8", weight_format, target),
        "none",
        target.lane_count,
        is_staged=False,
        stored_bits=FORMATS[weight_format].bits,
        is_compensated=is_compensated,
    )
    builder = FunctionBuilder(module, "entry", (POINTER,) * 6 + (I64,) * 6)
    chunk = StreamingArguments._make(builder.arguments)
    _decode_x(chunk, config, target)
    batch_bytes = chunk.line_count * _count_line_sum_bytes(config, MAX_DIRECT_ROWS)
    with builder.emit_loop(0, chunk.row_count, MAX_DIRECT_ROWS) as row:
        line_bytes = _count_line_sum_bytes(config, (chunk.row_count - row).clamp_max(MAX_DIRECT_ROWS))
        builder.clear_bytes(
            chunk.permuted_sums + row // MAX_DIRECT_ROWS * batch_bytes, chunk.line_count * line_bytes
        )
    has_set_conflicts = (chunk.weight_stride & (_CONFLICT_STRIDE - 1)).is_equal(0)
    is_half_faster = config.stored_bits == 8 and not target.has_byte_dot  # measured on AVX2
    slab_length = (has_set_conflicts | int(is_half_faster)).select(_SLAB_LENGTH // 2, _SLAB_LENGTH)
    with (
        builder.emit_loop(0, chunk.k, slab_length) as k0,
        builder.emit_loop(0, chunk.row_count, MAX_DIRECT_ROWS) as row,
    ):
        slab = _SlabArguments(
            decoded_x=chunk.decoded_x + row * _X_ROW_BYTES + k0 // _count_step_rows(target) * 4,
            weight=chunk.weight + k0 * chunk.weight_stride,
            permuted_sums=chunk.permuted_sums + row // MAX_DIRECT_ROWS * batch_bytes,
            weight_stride=chunk.weight_stride,
            length=(chunk.k - k0).clamp_max(slab_length),
            line_count=chunk.line_count,
        )
        for row_count in range(1, MAX_DIRECT_ROWS + 1):
            with builder.emit_if((chunk.row_count - row).clamp_max(MAX_DIRECT_ROWS).is_equal(row_count)):
                builder.call_function(_emit_slab_function(module, config, target, row_count), *slab)
    _add_to_sums(chunk, config, target, batch_bytes, has_groups)
    builder.emit_return()


def _decode_x(chunk: StreamingArguments, config: KernelConfig, target: Target) -> None:
    builder = chunk.x.builder
    with builder.emit_loop(0, chunk.row_count) as row:
        decoded_row = chunk.decoded_x + row * _X_ROW_BYTES
        lane_sums = Variable(builder.make_constant(VectorType(I32, 16), 0))
        with builder.emit_loop(0, chunk.k, 16) as k0:
            words = builder.load_partial_words(chunk.x + row * chunk.x_stride + k0, 4, chunk.k - k0)
            codes = (subtract_x_offset(words) if config.is_compensated else words).bitcast(I8)
            lane_sums.store(lane_sums.load() + codes.convert_lanes("sext", I32))
            if target.has_byte_dot:
                words = codes
            elif config.arithmetic.widen_sums:  # the pair of bytes multiplies both halves of a word
                words = codes.bitcast(I16).shuffle_lanes([lane // 2 for lane in range(16)])
            else:
                words = codes.convert_lanes("sext", I16)
            (decoded_row + k0 // _count_step_rows(target) * 4).store(words)
        row_sum = builder.call_intrinsic("llvm.vector.reduce.add.v16i32", I32, lane_sums.load())
        if config.is_compensated:  # the offset was also subtracted from the padding
            row_sum += (
                builder.emit_instruction("trunc", ((chunk.k * -1) & 15).ir_value, I32) * COMPENSATED_X_OFFSET
            )
        (decoded_row + _X_SUM_OFFSET).store(row_sum)


def _interleave_half(first: Value, second: Value, element_type: Type, half: int) -> Value:
    """x86's punpckl (`half` 0) or punpckh (1): interleaves one half of each 128-bit lane."""
    first, second = first.bitcast(element_type), second.bitcast(element_type)
    lane_length = 128 // element_type.width
    indices = [
        lane_start + half * lane_length // 2 + index + operand_start
        for lane_start in range(0, first.type.count, lane_length)
        for index in range(lane_length // 2)
        for operand_start in (0, first.type.count)
    ]
    return first.shuffle_lanes(indices, second).bitcast(I32)


def _interleave_part(rows: list[Value], part: int, config: KernelConfig) -> Value:
    """The `part`-th of `len(rows)` equal ranges of columns of each 128-bit lane, with K innermost."""
    if len(rows) == 2:
        return _interleave_half(rows[0], rows[1], I8 if config.arithmetic.widen_sums else I16, part)
    first, second = (_interleave_half(rows[index], rows[index + 1], I8, part // 2) for index in (0, 2))
    return _interleave_half(first, second, I16, part % 2)


def _list_permuted_columns(config: KernelConfig, target: Target) -> list[int]:
    """The column of each permuted sum of one stored vector, in the order in which `_add_slab` stores them."""
    part_count = _count_step_rows(target)
    step_count, half_count = config.arithmetic.steps_per_word, 2 if config.arithmetic.widen_sums else 1
    lane_columns = 128 // config.stored_bits
    word_columns = step_count * half_count
    return [
        word // 4 * lane_columns + (4 * part + word % 4) * word_columns + half * step_count + step
        for part, step, half, word in product(
            *map(range, (part_count, step_count, half_count, config.lane_count))
        )
    ]


def _emit_slab_function(module: Any, config: KernelConfig, target: Target, row_count: int) -> FunctionBuilder:
    """A function of `_SlabArguments`, which also prefetches the next slab."""
    builder = FunctionBuilder(module, f"stream_slab_{row_count}", (POINTER,) * 3 + (I64,) * 3)
    slab = _SlabArguments._make(builder.arguments)
    step_rows = _count_step_rows(target)
    vector_count = CACHE_LINE_BYTES // config.vector_bytes
    max_accumulators = 8 if config.lane_count == 8 else 24
    parts_per_pass = step_rows
    while parts_per_pass * config.arithmetic.steps_per_word * row_count > max_accumulators:
        parts_per_pass //= 2
    # A contiguous slab is prefetched in storage order, which has the highest bandwidth.
    is_contiguous = (slab.line_count * CACHE_LINE_BYTES).is_equal(slab.weight_stride)
    prefetch_stride = is_contiguous.select(CACHE_LINE_BYTES, slab.weight_stride)
    prefetch_increment = is_contiguous.select(slab.length, 1) * CACHE_LINE_BYTES
    with (
        builder.emit_loop(0, slab.line_count) as line,
        builder.emit_loop(0, vector_count) as vector,
    ):
        source = slab.weight + line * CACHE_LINE_BYTES + vector * config.vector_bytes
        prefetch_address = slab.weight + slab.length * slab.weight_stride + line * prefetch_increment
        prefetch_address += vector * step_rows // vector_count * prefetch_stride
        sums = slab.permuted_sums + line * _count_line_sum_bytes(config, row_count)
        sums += vector * (4 * count_line_columns(config) // vector_count)
        for first_part in range(0, step_rows, parts_per_pass):
            parts = range(first_part, first_part + parts_per_pass)
            zeros = builder.make_constant(VectorType(I32, config.lane_count), 0)
            width = parts_per_pass * config.arithmetic.steps_per_word
            accumulators = [[Variable(zeros) for _ in range(width)] for _ in range(row_count)]
            with builder.emit_loop(0, slab.length // step_rows) as step:
                for index in range(max(step_rows // vector_count, 1) if first_part == 0 else 0):
                    builder.prefetch_line(
                        prefetch_address + (step * step_rows + index) * prefetch_stride,
                        cache_level=1,
                    )
                rows = [
                    (source + (step * step_rows + index) * slab.weight_stride).load(zeros.type)
                    for index in range(step_rows)
                ]
                weights = [
                    w
                    for part in parts
                    for w in config.arithmetic.decode_weight(_interleave_part(rows, part, config))
                ]
                _multiply_step(config, accumulators, weights, slab.decoded_x + step * 4)
            _add_slab(config, target, accumulators, sums, first_part)
    builder.emit_return()
    return builder


def _multiply_step(
    config: KernelConfig, accumulators: list[list[Variable]], weights: list[Value], x: Value
) -> None:
    for row, row_accumulators in enumerate(accumulators):
        x_step = (x + row * _X_ROW_BYTES).load(I32).splat(config.lane_count)
        for accumulator, weight in zip(row_accumulators, weights, strict=True):
            accumulator.store(config.arithmetic.multiply_add(accumulator.load(), weight, x_step))


def _add_slab(
    config: KernelConfig, target: Target, accumulators: list[list[Variable]], sums: Value, first_part: int
) -> None:
    """Add `accumulators` [rows][parts x steps] to the permuted sums of one stored vector."""
    builder = sums.builder
    arithmetic = config.arithmetic
    zeros = builder.make_constant(VectorType(I32, config.lane_count), 0)
    for row, row_accumulators in enumerate(accumulators):
        vectors = [accumulator.load() for accumulator in row_accumulators]
        if arithmetic.widen_sums:  # each int16 half is a column
            vectors = [
                half
                for vector in vectors
                for half in (
                    multiply_add_integers(zeros, vector, zeros + 1, target),
                    vector.shift_right_signed(16),
                )
            ]
        first_vector = first_part * arithmetic.steps_per_word * (2 if arithmetic.widen_sums else 1)
        for index, vector in enumerate(vectors, first_vector):
            address = sums + (4 * row * count_line_columns(config) + index * config.vector_bytes)
            address.store(address.load(vector.type) + vector)


def _add_to_sums(
    chunk: StreamingArguments, config: KernelConfig, target: Target, batch_bytes: Value, has_groups: bool
) -> None:
    """Restore the column order, cancel the weight offset and apply the group's scale."""
    builder = chunk.x.builder
    columns = _list_permuted_columns(config, target)
    vector_type = VectorType(I32, len(columns))
    line_columns = count_line_columns(config)
    with builder.emit_loop(0, chunk.row_count) as row:
        batch_row = row & (MAX_DIRECT_ROWS - 1)
        batch_row_count = (chunk.row_count - (row - batch_row)).clamp_max(MAX_DIRECT_ROWS)
        x_sum = (chunk.decoded_x + row * _X_ROW_BYTES + _X_SUM_OFFSET).load(I32).splat(len(columns))
        with builder.emit_loop(0, chunk.line_count * line_columns, len(columns)) as column:
            source = (
                chunk.permuted_sums + row // MAX_DIRECT_ROWS * batch_bytes + (column & (line_columns - 1)) * 4
            )
            source += column // line_columns * _count_line_sum_bytes(config, batch_row_count)
            products = (source + batch_row * (4 * line_columns)).load(
                vector_type
            ) - x_sum * config.arithmetic.weight_offset
            products = products.shuffle_lanes([columns.index(index) for index in range(len(columns))])
            if has_groups:
                words = (chunk.group_scale + column * 8).load(VectorType(I64, len(columns)))
                products = products.convert_lanes("sitofp", F32) * words.convert_lanes("trunc", I32).bitcast(
                    F32
                )
            address = chunk.sums + row * chunk.sums_stride + column * 4
            address.store(address.load(products.type) + products)
