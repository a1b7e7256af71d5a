"""The register-level loop: a few rows of x times one strip of weight columns, for any format and target.

K is summed in blocks. Each block's product is accumulated from zero, scaled if the mode has block scales, and
added to the sums in memory. Block boundaries do not depend on the tile, so neither does the result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from aicore_kernels.matmul.codegen.arithmetic import MAX_INT16_STEPS, Arithmetic, decode_e8m0
from aicore_kernels.matmul.codegen.builder import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    FunctionBuilder,
    Value,
    Variable,
    VectorType,
)
from aicore_kernels.matmul.codegen.compensation import subtract_x_offset
from aicore_kernels.matmul.codegen.packers import PANEL_ROW_BYTES, PANEL_WIDTH
from aicore_kernels.matmul.codegen.target import CACHE_LINE_BYTES
from aicore_kernels.modes import MX_BLOCK_SIZE, SCALE_BLOCK_SIZE, Scaling

MAX_DIRECT_ROWS = 4
"""Tiles of up to this many rows decode their weights in registers, directly from memory."""
MAX_STAGED_ROWS = 6
"""Taller tiles stage each decoded strip in the L1 cache, and multiply it by this many rows at a time."""
MAX_DIRECT_WORDS = 2048
MAX_STAGED_STEPS = 128
PREFETCH_DISTANCE_BYTES = 512
MAX_GROUP_SIZE = 512
"""A group of int4 weights must fit in one staged chunk."""


@dataclass(frozen=True)
class KernelConfig:
    """The sizes common to the generated functions of one kernel variant."""

    arithmetic: Arithmetic
    scaling: Scaling
    lane_count: int
    is_staged: bool
    stored_bits: int
    """Of a weight element in memory. If the arithmetic's elements are wider, each strip is dequantized."""
    group_size: int = 0
    """If not 0, the integer product of each such group along K is multiplied by one scale per column."""
    is_compensated: bool = False
    """x is decoded with `subtract_x_offset`."""

    @property
    def is_dequantized(self) -> bool:
        return self.stored_bits != self.arithmetic.element_bits

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lane_count

    @property
    def vectors_per_strip(self) -> int:
        """AVX2 has 16 vector registers; the other targets have 32."""
        return 2 if self.lane_count == 8 else 4

    @property
    def strip_width(self) -> int:
        return self.vectors_per_strip * self.lane_count

    @property
    def panels_per_strip(self) -> int:
        return self.strip_width // PANEL_WIDTH

    @property
    def max_rows(self) -> int:
        """Rows of x in one micro-kernel call."""
        return MAX_STAGED_ROWS if self.is_staged else MAX_DIRECT_ROWS

    @property
    def max_words(self) -> int:
        """Words along K in one micro-kernel call."""
        return MAX_STAGED_STEPS // self.arithmetic.steps_per_word if self.is_staged else MAX_DIRECT_WORDS

    @property
    def words_per_block(self) -> int:
        if self.group_size:
            return self.group_size // self.arithmetic.elements_per_word
        if self.scaling == "mx":
            return MX_BLOCK_SIZE // self.arithmetic.elements_per_word
        if self.arithmetic.accumulator_type == I32:  # integer sums do not depend on the order
            return self.max_words
        return SCALE_BLOCK_SIZE // self.arithmetic.elements_per_word

    @property
    def x_plane_bytes(self) -> int:
        """Size of one plane of a decoded row of x. Plane i contains step i of every word."""
        return 4 * self.max_words + (0 if self.is_staged else CACHE_LINE_BYTES)

    @property
    def x_row_bytes(self) -> int:
        """Size of a decoded row of x. A weight offset adds a last plane, with the row's prefix sums."""
        plane_count = self.arithmetic.steps_per_word
        if self.arithmetic.weight_offset:
            plane_count += 1
        return self.x_plane_bytes * plane_count

    def load_strip(self, panels: Value, panel_stride: Value) -> list[Value]:
        """One word of each column of the strip."""
        vectors = []
        for column in range(0, self.strip_width, self.lane_count):
            panel_index, panel_column = divmod(column, PANEL_WIDTH)
            address = panels + panel_stride * panel_index + 4 * panel_column
            vectors.append(address.load(VectorType(I32, self.lane_count)))
        return vectors

    def prefetch_strip(self, panels: Value, panel_stride: Value, *, cache_level: int) -> None:
        for panel_index in range(self.panels_per_strip):
            panels.builder.prefetch_line(panels + panel_stride * panel_index, cache_level=cache_level)


def emit_x_decoder(module: Any, config: KernelConfig) -> FunctionBuilder:
    """`decode_x(x, x_stride, row_count, k_bytes, decoded_x)` decodes the first `k_bytes` of each row."""
    builder = FunctionBuilder(module, f"decode_x_{config.max_rows}", (POINTER, I64, I64, I64, POINTER))
    x, x_stride, row_count, k_bytes, decoded_x = builder.arguments
    x_words_per_word = config.arithmetic.x_words_per_word
    with builder.emit_loop(0, row_count) as row:
        carry = Variable(builder.make_constant(VectorType(I32, config.lane_count), 0))
        with builder.emit_loop(0, k_bytes.ceil_div(x_words_per_word), config.vector_bytes) as offset:
            x_offset = offset * x_words_per_word
            source = x + row * x_stride + x_offset
            builder.prefetch_line(source + x_stride * 4, cache_level=1)
            words = builder.load_partial_words(
                source, config.lane_count * x_words_per_word, k_bytes - x_offset
            )
            planes = config.arithmetic.decode_x(subtract_x_offset(words) if config.is_compensated else words)
            if config.arithmetic.weight_offset:
                planes.append(_compute_offset_prefix_sums(config, planes, carry))
            for plane_index, plane in enumerate(planes):
                (decoded_x + row * config.x_row_bytes + offset + plane_index * config.x_plane_bytes).store(
                    plane
                )
    builder.emit_return()
    return builder


def _compute_offset_prefix_sums(config: KernelConfig, x_steps: list[Value], carry: Variable) -> Value:
    """Inclusive prefix sums of the weight offset times x over the words of a row, continued from `carry`."""
    builder = x_steps[0].builder
    lane_count = config.lane_count
    zeros = builder.make_constant(VectorType(I32, lane_count), 0)
    offsets = builder.make_constant(
        VectorType(I8, config.vector_bytes), config.arithmetic.weight_offset
    ).bitcast(I32)
    sums = zeros
    for step in x_steps:
        sums = config.arithmetic.multiply_add(sums, offsets, step)
    if config.arithmetic.widen_sums:
        sums = config.arithmetic.widen_sums(sums)
    for level in range(lane_count.bit_length() - 1):
        shift = 1 << level
        sums += zeros.shuffle_lanes(range(lane_count - shift, 2 * lane_count - shift), sums)
    sums += carry.load()
    carry.store(sums.shuffle_lanes([lane_count - 1] * lane_count))
    return sums


@contextmanager
def _emit_word_loop(
    config: KernelConfig, accumulators: list[list[Variable]], start_word: Value, end_word: Value
) -> Iterator[tuple[Value, list[list[Variable]]]]:
    """Yields (word index, what `multiply_add` adds to): `accumulators`, or int16 sums that end up in them."""
    builder = start_word.builder
    widen_sums = config.arithmetic.widen_sums
    if widen_sums is None:
        with builder.emit_loop(start_word, end_word) as word_index:
            yield word_index, accumulators
        return
    run_length = MAX_INT16_STEPS // config.arithmetic.steps_per_word
    with builder.emit_loop(start_word, end_word, run_length) as run_start:
        zeros = builder.make_constant(VectorType(I32, config.lane_count), 0)
        narrow_sums = [[Variable(zeros) for _ in row] for row in accumulators]
        with builder.emit_loop(run_start, (run_start + run_length).clamp_max(end_word)) as word_index:
            yield word_index, narrow_sums
        for accumulator, narrow_sum in zip(chain(*accumulators), chain(*narrow_sums), strict=True):
            accumulator.store(accumulator.load() + widen_sums(narrow_sum.load()))


def _get_strip_address(config: KernelConfig, decoded_strip: Value, row: Value, vector_index: int) -> Value:
    return decoded_strip + row * (4 * config.strip_width) + vector_index * config.vector_bytes


def emit_strip_decoder(module: Any, config: KernelConfig) -> FunctionBuilder:
    """`decode_strip(panels, panel_stride, word_count, decoded_strip)` fills [words, steps, strip_width]."""
    builder = FunctionBuilder(module, "decode_strip", (POINTER, I64, I64, POINTER))
    panels, panel_stride, word_count, decoded_strip = builder.arguments
    with builder.emit_loop(0, word_count) as word_index:
        vectors = config.load_strip(panels + word_index * PANEL_ROW_BYTES, panel_stride)
        for vector_index, words in enumerate(vectors):
            for step_index, step in enumerate(config.arithmetic.decode_weight(words)):
                row = word_index * config.arithmetic.steps_per_word + step_index
                _get_strip_address(config, decoded_strip, row, vector_index).store(step)
    builder.emit_return()
    return builder


class MicroKernelArguments(NamedTuple):
    decoded_x: Value
    weights: Value
    """A decoded strip if the kernel is staged, otherwise panels."""
    sums: Value
    x_scale: Value
    weight_scale: Value
    """Both scale addresses are those of the first block."""
    prefetch_address: Value
    prefetch_stride: Value
    prefetch_increment: Value
    """For each word, the loop prefetches one line per panel, `prefetch_stride` apart, then adds this."""
    panel_stride: Value
    word_count: Value
    sums_stride: Value
    x_scale_stride: Value
    weight_scale_stride: Value
    """Between the blocks of 128x128 scales, or the panels of packed MX or group scales."""


def emit_micro_kernel(module: Any, config: KernelConfig, row_count: int) -> FunctionBuilder:
    """A function of `MicroKernelArguments` that adds a product to the sums [row_count, strip_width]."""
    builder = FunctionBuilder(module, f"micro_{row_count}_of_{config.max_rows}", (POINTER,) * 6 + (I64,) * 7)
    arguments = MicroKernelArguments._make(builder.arguments)
    with builder.emit_loop(0, arguments.word_count.ceil_div(config.words_per_block)) as block_index:
        start_word = block_index * config.words_per_block
        end_word = (start_word + config.words_per_block).clamp_max(arguments.word_count)
        accumulators = [
            [
                Variable(_compute_initial_sum(config, arguments, row, start_word, end_word))
                for _ in range(config.vectors_per_strip)
            ]
            for row in range(row_count)
        ]
        with _emit_word_loop(config, accumulators, start_word, end_word) as (word_index, sums):
            prefetch_address = arguments.prefetch_address + word_index * arguments.prefetch_increment
            config.prefetch_strip(prefetch_address, arguments.prefetch_stride, cache_level=2)
            for step_index, weight_step in enumerate(_load_weight_steps(config, arguments, word_index)):
                for row in range(row_count):
                    x_word = _load_x_word(config, arguments, row, step_index, word_index)
                    x_step = x_word.splat(config.lane_count)
                    for accumulator, weight in zip(sums[row], weight_step, strict=True):
                        accumulator.store(config.arithmetic.multiply_add(accumulator.load(), weight, x_step))
        _add_block_to_sums(config, arguments, accumulators, block_index)
    builder.emit_return()
    return builder


def _load_strip_row(config: KernelConfig, decoded_strip: Value, row: Value) -> list[Value]:
    return [
        _get_strip_address(config, decoded_strip, row, vector_index).load(VectorType(I32, config.lane_count))
        for vector_index in range(config.vectors_per_strip)
    ]


def _load_x_word(
    config: KernelConfig, arguments: MicroKernelArguments, row: int, plane_index: int, word_index: Value
) -> Value:
    plane_offset = row * config.x_row_bytes + plane_index * config.x_plane_bytes
    return (arguments.decoded_x + word_index * 4 + plane_offset).load(I32)


def _compute_initial_sum(
    config: KernelConfig, arguments: MicroKernelArguments, row: int, start_word: Value, end_word: Value
) -> Value:
    """Zero, or the value that cancels the weight offset over words `start_word` to `end_word`."""
    arithmetic = config.arithmetic
    if not arithmetic.weight_offset:
        return start_word.builder.make_constant(VectorType(arithmetic.accumulator_type, config.lane_count), 0)

    def load_prefix_sum(word_index: Value) -> Value:
        return _load_x_word(config, arguments, row, arithmetic.steps_per_word, word_index)

    start_sum = (start_word > 0).select(load_prefix_sum((start_word - 1).clamp_min(0)), 0)
    return (start_sum - load_prefix_sum(end_word - 1)).splat(config.lane_count)


def _load_weight_steps(
    config: KernelConfig, arguments: MicroKernelArguments, word_index: Value
) -> Iterator[Sequence[Value]]:
    """For each step of one word, the vectors across the strip."""
    arithmetic = config.arithmetic
    if config.is_staged:
        for step_index in range(arithmetic.steps_per_word):
            yield _load_strip_row(
                config, arguments.weights, word_index * arithmetic.steps_per_word + step_index
            )
    else:
        source = arguments.weights + word_index * PANEL_ROW_BYTES
        config.prefetch_strip(source + PREFETCH_DISTANCE_BYTES, arguments.panel_stride, cache_level=1)
        vectors = config.load_strip(source, arguments.panel_stride)
        steps_by_vector = [arithmetic.decode_weight(words) for words in vectors]
        yield from zip(*steps_by_vector, strict=True)


def _add_block_to_sums(
    config: KernelConfig,
    arguments: MicroKernelArguments,
    accumulators: list[list[Variable]],
    block_index: Value,
) -> None:
    """Scale `accumulators` [rows][vectors] if the mode has block scales, and add them to the sums."""
    column_scales = _load_column_scales(config, arguments, block_index)
    for row, row_accumulators in enumerate(accumulators):
        products = [accumulator.load() for accumulator in row_accumulators]
        if config.group_size:
            products = [
                product.convert_lanes("sitofp", F32) * column_scale
                for product, column_scale in zip(products, column_scales, strict=True)
            ]
        elif column_scales:
            row_scale_address = arguments.x_scale + arguments.x_scale_stride * row + block_index * 4
            row_scale = row_scale_address.load(F32).splat(config.lane_count)
            if config.arithmetic.accumulator_type == I32:
                products = [product.convert_lanes("sitofp", F32) for product in products]
                row_scale *= config.arithmetic.accumulator_scale
            products = [
                product * (row_scale * column_scale)
                for product, column_scale in zip(products, column_scales, strict=True)
            ]
        for vector_index, product in enumerate(products):
            address = arguments.sums + arguments.sums_stride * row + config.vector_bytes * vector_index
            address.store(address.load(product.type) + product)


def _load_column_scales(
    config: KernelConfig, arguments: MicroKernelArguments, block_index: Value
) -> list[Value]:
    """One block's weight scales for each vector of the strip; empty if the mode has no block scales."""
    if config.group_size:
        panels = arguments.weight_scale + block_index * PANEL_ROW_BYTES
        return [words.bitcast(F32) for words in config.load_strip(panels, arguments.weight_scale_stride)]
    if config.scaling == "block":
        scale = (arguments.weight_scale + block_index * arguments.weight_scale_stride).load(F32)
        return [scale.splat(config.lane_count)] * config.vectors_per_strip
    if config.scaling == "mx":  # packed like a weight, with four blocks per word
        shift = ((block_index & 3) * 8).splat(config.lane_count).convert_lanes("trunc", I32)
        panels = arguments.weight_scale + block_index // 4 * PANEL_ROW_BYTES
        return [
            decode_e8m0(words >> shift) for words in config.load_strip(panels, arguments.weight_scale_stride)
        ]
    return []
