"""The loops around the micro-kernel: iterate over a table of tiles, in chunks that fit in the caches."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.arithmetic import select_arithmetic
from aicore_kernels.matmul.codegen.builder import I64, POINTER, FunctionBuilder, Operand, Value
from aicore_kernels.matmul.codegen.epilogue import CHUNK_COLUMNS
from aicore_kernels.matmul.codegen.micro_kernel import (
    MAX_DIRECT_ROWS,
    MAX_STAGED_ROWS,
    KernelConfig,
    MicroKernelArguments,
    emit_micro_kernel,
    emit_strip_decoder,
    emit_x_decoder,
)
from aicore_kernels.matmul.codegen.packers import MAX_STRIP_WIDTH, PANEL_ROW_BYTES, PANEL_WIDTH
from aicore_kernels.matmul.codegen.streaming_kernel import (
    MAX_STREAMED_LENGTH,
    MAX_STREAMED_ROWS,
    StreamingArguments,
    count_line_columns,
)
from aicore_kernels.matmul.codegen.target import CACHE_LINE_BYTES, Target
from aicore_kernels.matmul.codegen.tile_descriptor import DESCRIPTOR_BYTES, TileDescriptor, load_descriptor
from aicore_kernels.modes import MX_BLOCK_SIZE, MX_PAIR_SIZE, SCALE_BLOCK_SIZE, Scaling

LAYOUTS = ("packed", "kn", "nk")
MAX_CHUNK_ROWS = 48 * MAX_STAGED_ROWS
KN_CHUNK_COLUMNS = 8192
"""For a tile of few rows, a weight stored (K, N) is read fastest along its rows, one block of K at a time."""
MAX_CHUNK_GROUPS = 256
"""Bounds the size of a chunk's packed group scales."""
DEQUANTIZED_CHUNK_LENGTH = 512
"""Along K, so that a dequantized strip stays in the cache."""

# Regions of a thread's scratch buffer.
_REGION_BYTES = 640 * 1024
_REGION_STRIDE = _REGION_BYTES + 832
_SUMS_OFFSET = 0
_DECODED_X_OFFSET = _REGION_STRIDE
_PANELS_OFFSET = 2 * _REGION_STRIDE
_SCALES_OFFSET = 3 * _REGION_STRIDE
_DECODED_STRIP_OFFSET = 4 * _REGION_STRIDE
_DEQUANTIZED_OFFSET = 5 * _REGION_STRIDE
SCRATCH_BYTES = _DEQUANTIZED_OFFSET + _REGION_BYTES


class _CallArguments(NamedTuple):
    """The arguments common to all tiles. Layouts are indices into LAYOUTS, and functions are addresses."""

    scratch: Value
    weight_layout: Value
    weight_packer: Value
    scale_layout: Value
    scale_packer: Value
    dequantizer: Value
    streaming_kernel: Value
    """0 if it does not support the operands."""
    remainder_kernel: Value
    """0 unless the kernel is compensated."""
    epilogue: Value


_CALL_ARGUMENT_TYPES = (POINTER,) + (I64,) * 8


@dataclass(frozen=True)
class _Chunk:
    """The part of a tile that is in the caches: its start and length along M, N and K."""

    m0: Value
    """Relative to the tile."""
    row_count: Value
    n0: Value
    column_count: Value
    k0: Value
    k: Value
    descriptor_address: Value


class _PrefetchPattern(NamedTuple):
    """The prefetch fields of `MicroKernelArguments`."""

    address: Value
    stride: Value
    increment: Value


def emit_tile_kernel(
    module: Any,
    target: Target,
    x_format: str,
    weight_format: str,
    scaling: Scaling,
    group_size: int = 0,
    is_compensated: bool = False,
) -> None:
    """`entry(descriptors, tile_count, tile_counter, *_CallArguments)`.

    Threads claim tiles by atomically incrementing the int64 at `tile_counter`.
    """
    multiplied_format = x_format if FORMATS[x_format].bits == 16 else weight_format
    direct_config = KernelConfig(
        select_arithmetic(x_format, multiplied_format, target),
        scaling,
        target.lane_count,
        is_staged=False,
        stored_bits=FORMATS[weight_format].bits,
        group_size=group_size,
        is_compensated=is_compensated,
    )
    staged_config = replace(direct_config, is_staged=True)
    direct_function = _emit_tile_function(module, direct_config)
    staged_function = _emit_tile_function(module, staged_config)

    builder = FunctionBuilder(module, "entry", (POINTER, I64, POINTER, *_CALL_ARGUMENT_TYPES))
    descriptors, tile_count, tile_counter, *call_arguments = builder.arguments
    with builder.emit_loop(0, tile_count):
        tile_index = builder.emit_instruction("atomic_rmw", "add", tile_counter.ir_value, I64(1), "monotonic")
        with builder.emit_if(tile_index > tile_count - 1):
            builder.emit_return()
        descriptor_address = descriptors + tile_index * DESCRIPTOR_BYTES
        tile = load_descriptor(descriptor_address)
        start_column = tile.n0 & -MAX_STRIP_WIDTH
        if x_format == "int8":
            call = _CallArguments._make(call_arguments)
            start_column = _stream_columns(direct_config, call, descriptor_address, start_column)
        with builder.emit_if_else(tile.row_count > MAX_DIRECT_ROWS) as (staged_branch, direct_branch):
            with staged_branch:
                builder.call_function(staged_function, descriptor_address, start_column, *call_arguments)
            with direct_branch:
                builder.call_function(direct_function, descriptor_address, start_column, *call_arguments)
    builder.emit_return()


def _is_layout(layout: Value, name: str) -> Value:
    return layout.is_equal(LAYOUTS.index(name))


def _compute_element_address(
    matrix: Value, stride: Value, layout: Value, *, element_bits: int, k_index: Value, column: Value
) -> Value:
    """Address of element (k_index, column) of an unpacked matrix."""
    is_kn = _is_layout(layout, "kn")
    kn_offset = k_index * stride + column * element_bits // 8
    nk_offset = column * stride + k_index * element_bits // 8
    return matrix + is_kn.select(kn_offset, nk_offset)


def _limit_chunk_length(config: KernelConfig, length: int) -> int:
    """The length of a chunk along K that is nearest to `length`. A chunk consists of whole groups."""
    if config.group_size:
        return min(max(length // config.group_size, 1), MAX_CHUNK_GROUPS) * config.group_size
    return min(length, DEQUANTIZED_CHUNK_LENGTH) if config.is_dequantized else length


def _stream_columns(
    config: KernelConfig, call: _CallArguments, descriptor_address: Value, start_column: Value
) -> Value:
    """Compute the tile's columns that the streaming kernel supports, if any -> the first remaining column."""
    builder = start_column.builder
    tile = load_descriptor(descriptor_address)
    line_columns = count_line_columns(config)
    is_supported = (call.streaming_kernel > 0) & (tile.row_count < MAX_STREAMED_ROWS + 1)
    end_column = start_column + is_supported.select((tile.n1 - start_column) & -line_columns, 0)
    k_step = config.group_size or MAX_STREAMED_LENGTH
    with builder.emit_loop(start_column, end_column, KN_CHUNK_COLUMNS) as n0:
        column_count = (end_column - n0).clamp_max(KN_CHUNK_COLUMNS)
        sums_stride = column_count * 4 + CACHE_LINE_BYTES
        builder.clear_bytes(call.scratch + _SUMS_OFFSET, tile.row_count * sums_stride)
        with builder.emit_loop(0, tile.k, k_step) as k0:
            arguments = StreamingArguments(
                x=tile.x + k0,
                weight=tile.weight + k0 * tile.weight_stride + n0 * config.stored_bits // 8,
                group_scale=tile.weight_scale + k0 // k_step * tile.weight_scale_stride + n0 * 8,
                sums=call.scratch + _SUMS_OFFSET,
                decoded_x=call.scratch + _DECODED_X_OFFSET,
                permuted_sums=call.scratch + _PANELS_OFFSET,
                x_stride=tile.x_stride,
                weight_stride=tile.weight_stride,
                sums_stride=sums_stride,
                row_count=tile.row_count,
                k=(tile.k - k0).clamp_max(k_step),
                line_count=column_count // line_columns,
            )
            builder.call_function(call.streaming_kernel, *arguments)
        _call_epilogue(call, descriptor_address, sums_stride, (0, tile.row_count), n0, n0 + column_count)
    return end_column


def _call_epilogue(
    call: _CallArguments,
    descriptor_address: Value,
    sums_stride: Value,
    rows: tuple[Operand, Value],
    n0: Value,
    n1: Value,
) -> None:
    """Write out the sums of `rows` (first, count) and columns `n0` to `n1`; `n0` may precede the tile."""
    with n0.builder.emit_if(call.remainder_kernel > 0):
        n0.builder.call_function(
            call.remainder_kernel, descriptor_address, call.scratch + _SUMS_OFFSET, sums_stride, *rows, n0, n1
        )
    out_n0 = n0.clamp_min(load_descriptor(descriptor_address).n0)
    sums = call.scratch + _SUMS_OFFSET + (out_n0 - n0) * 4
    n0.builder.call_function(call.epilogue, descriptor_address, sums, sums_stride, *rows, out_n0, n1)


def _emit_tile_function(module: Any, config: KernelConfig) -> FunctionBuilder:
    """`tile(descriptor, start_column, *_CallArguments)` computes one tile from `start_column` on."""
    builder = FunctionBuilder(module, f"tile_{config.max_rows}", (POINTER, I64, *_CALL_ARGUMENT_TYPES))
    descriptor_address, start_column, *call_arguments = builder.arguments
    call = _CallArguments._make(call_arguments)
    tile = load_descriptor(descriptor_address)
    sums = call.scratch + _SUMS_OFFSET

    max_chunk_length = config.max_words * config.arithmetic.elements_per_word
    k_step = builder.make_constant(I64, _limit_chunk_length(config, max_chunk_length))
    n_step = builder.make_constant(I64, CHUNK_COLUMNS)
    if not config.is_staged:
        is_kn = _is_layout(call.weight_layout, "kn")
        is_nk = _is_layout(call.weight_layout, "nk")
        k_step = is_kn.select(_limit_chunk_length(config, SCALE_BLOCK_SIZE), k_step)
        n_step = is_kn.select(KN_CHUNK_COLUMNS, is_nk.select(MAX_STRIP_WIDTH, n_step))
    m_chunk_count = tile.row_count.ceil_div(MAX_CHUNK_ROWS)
    m_step = tile.row_count.ceil_div(m_chunk_count).ceil_div(config.max_rows) * config.max_rows
    sums_stride = n_step * 4 + CACHE_LINE_BYTES  # the padding maps the rows to different cache sets

    with (
        builder.emit_loop(0, tile.row_count, m_step) as m0,
        builder.emit_loop(start_column, tile.n1, n_step) as n0,
    ):
        row_count = (tile.row_count - m0).clamp_max(m_step)
        column_count = (tile.n1 - n0).clamp_max(n_step)
        builder.clear_bytes(sums, row_count * sums_stride)
        with builder.emit_loop(0, tile.k, k_step) as k0:
            k = (tile.k - k0).clamp_max(k_step)
            chunk = _Chunk(
                m0=m0,
                row_count=row_count,
                n0=n0,
                column_count=column_count,
                k0=k0,
                k=k,
                descriptor_address=descriptor_address,
            )
            _accumulate_chunk(module, config, call, tile, chunk, sums_stride)
        _call_epilogue(call, descriptor_address, sums_stride, (m0, row_count), n0, n0 + column_count)
    builder.emit_return()
    return builder


def _accumulate_chunk(
    module: Any,
    config: KernelConfig,
    call: _CallArguments,
    tile: TileDescriptor,
    chunk: _Chunk,
    sums_stride: Value,
) -> None:
    """Add the chunk's product to the sums in the scratch buffer."""
    builder = sums_stride.builder
    elements_per_word = config.arithmetic.elements_per_word
    sums = call.scratch + _SUMS_OFFSET
    decoded_x = call.scratch + _DECODED_X_OFFSET
    decoded_strip = call.scratch + _DECODED_STRIP_OFFSET
    word_count = chunk.k.ceil_div(elements_per_word)
    x_word_bytes = 4 * config.arithmetic.x_words_per_word
    k_bytes = (chunk.k * x_word_bytes).ceil_div(elements_per_word)
    x = tile.x + chunk.m0 * tile.x_stride + chunk.k0 // elements_per_word * x_word_bytes
    builder.call_function(
        emit_x_decoder(module, config), x, tile.x_stride, chunk.row_count, k_bytes, decoded_x
    )
    weight_scale, weight_scale_stride = _prepare_weight_scales(config, call, tile, chunk)
    x_scale = tile.x_scale + chunk.k0 // (MX_BLOCK_SIZE if config.scaling == "mx" else SCALE_BLOCK_SIZE) * 4
    # Prefetching the next strip is divided among the first 1, 2 or 4 micro-kernel calls of a strip.
    has_four_calls = chunk.row_count > 3 * config.max_rows
    has_two_calls = chunk.row_count > config.max_rows
    prefetch_call_count = has_four_calls.select(4, has_two_calls.select(2, 1))

    with builder.emit_loop(0, chunk.column_count, config.strip_width) as column:
        weights, panel_stride = _prepare_panels(config, call, tile, chunk, chunk.n0 + column)
        if config.is_dequantized:
            weights, panel_stride = _dequantize_strip(
                config, call, chunk, chunk.n0 + column, weights, panel_stride
            )
        prefetch = _select_prefetch_pattern(config, call, tile, chunk, chunk.n0 + column)
        if config.is_staged:
            strip_decoder = emit_strip_decoder(module, config)
            builder.call_function(strip_decoder, weights, panel_stride, word_count, decoded_strip)
            weights = decoded_strip
            prefetch = prefetch._replace(increment=prefetch.increment // prefetch_call_count)
        if config.scaling == "mx" or config.group_size:
            weight_scale_offset = column // PANEL_WIDTH * weight_scale_stride
        else:
            weight_scale_offset = (chunk.n0 + column) // SCALE_BLOCK_SIZE * 4
        with builder.emit_loop(0, chunk.row_count, config.max_rows) as row:
            call_index = row // config.max_rows
            arguments = MicroKernelArguments(
                decoded_x=decoded_x + row * config.x_row_bytes,
                weights=weights,
                panel_stride=panel_stride,
                word_count=word_count,
                sums=sums + row * sums_stride + column * 4,
                sums_stride=sums_stride,
                x_scale=x_scale + (chunk.m0 + row) * tile.x_scale_stride,
                x_scale_stride=tile.x_scale_stride,
                weight_scale=weight_scale + weight_scale_offset,
                weight_scale_stride=weight_scale_stride,
                prefetch_address=(
                    prefetch.address
                    + call_index.clamp_max(prefetch_call_count - 1) * word_count * prefetch.increment
                ),
                prefetch_stride=prefetch.stride,
                prefetch_increment=(call_index < prefetch_call_count).select(prefetch.increment, 0),
            )
            for row_count in range(1, config.max_rows + 1):
                with builder.emit_if((chunk.row_count - row).clamp_max(config.max_rows).is_equal(row_count)):
                    builder.call_function(emit_micro_kernel(module, config, row_count), *arguments)


def _select_prefetch_pattern(
    config: KernelConfig, call: _CallArguments, tile: TileDescriptor, chunk: _Chunk, column: Value
) -> _PrefetchPattern:
    """The weights to prefetch while the strip at `column` is multiplied.

    The hardware prefetcher cannot predict these addresses, so loads would otherwise not overlap arithmetic.
    """
    builder = column.builder
    zero = builder.make_constant(I64, 0)
    pattern = _PrefetchPattern(address=call.scratch, stride=zero, increment=zero)
    if config.is_dequantized:  # the micro-kernel's words are not the stored ones
        return pattern
    elements_per_word = config.arithmetic.elements_per_word
    element_bits = config.arithmetic.element_bits
    stride = tile.weight_stride
    is_packed = _is_layout(call.weight_layout, "packed")
    is_kn = _is_layout(call.weight_layout, "kn")
    is_nk = _is_layout(call.weight_layout, "nk")
    k1 = chunk.k0 + chunk.k
    has_next_strip = column + config.strip_width < tile.n1
    has_next_k_chunk = k1 < tile.k
    covers_all_k = chunk.k.is_equal(tile.k)
    next_panels = tile.weight + (column // PANEL_WIDTH + config.panels_per_strip) * stride
    line_bytes = builder.make_constant(I64, CACHE_LINE_BYTES)

    candidates: list[tuple[Value, _PrefetchPattern]] = []  # the last whose condition is true is selected
    if config.strip_width * element_bits == 8 * CACHE_LINE_BYTES:  # the same strip in the next chunk of K
        condition = is_kn & has_next_k_chunk
        address = tile.weight + k1 * stride + column * element_bits // 8
        candidates.append((condition, _PrefetchPattern(address, stride, stride * elements_per_word)))
    if config.is_staged:
        is_last_strip = column + config.strip_width > chunk.n0 + chunk.column_count - 1
        condition = is_packed & has_next_strip
        address = next_panels + chunk.k0 // elements_per_word * PANEL_ROW_BYTES
        candidates.append((condition, _PrefetchPattern(address, stride, line_bytes)))
        condition = is_packed & is_last_strip & has_next_k_chunk
        address = tile.weight + chunk.n0 // PANEL_WIDTH * stride + k1 // elements_per_word * PANEL_ROW_BYTES
        candidates.append((condition, _PrefetchPattern(address, stride, line_bytes)))
    else:  # the next weights are contiguous, and sequential reads have the highest bandwidth
        increment = builder.make_constant(I64, CACHE_LINE_BYTES * config.panels_per_strip)
        covers_all_n = (chunk.column_count * element_bits // 8).is_equal(stride)
        condition = is_packed & has_next_strip & covers_all_k
        candidates.append((condition, _PrefetchPattern(next_panels, line_bytes, increment)))
        condition = is_nk & has_next_strip & covers_all_k
        address = tile.weight + (column + MAX_STRIP_WIDTH) * stride
        candidates.append((condition, _PrefetchPattern(address, line_bytes, increment)))
        condition = is_kn & has_next_k_chunk & covers_all_n
        address = tile.weight + k1 * stride + column * chunk.k * element_bits // 8
        candidates.append((condition, _PrefetchPattern(address, line_bytes, increment)))

    for condition, candidate in candidates:
        pattern = _PrefetchPattern(
            address=condition.select(candidate.address, pattern.address),
            stride=condition.select(candidate.stride, pattern.stride),
            increment=condition.select(candidate.increment, pattern.increment),
        )
    return pattern


def _prepare_panels(
    config: KernelConfig, call: _CallArguments, tile: TileDescriptor, chunk: _Chunk, column: Value
) -> tuple[Value, Value]:
    """Address and stride of the chunk's panels from `column` on. Unpacked weights are packed into scratch."""
    builder = column.builder
    elements_per_word = 32 // config.stored_bits
    stride = tile.weight_stride
    buffer = call.scratch + _PANELS_OFFSET
    buffer_stride = (chunk.k.ceil_div(elements_per_word) | 1) * PANEL_ROW_BYTES
    is_packed = _is_layout(call.weight_layout, "packed")
    buffer_column = column & (MAX_STRIP_WIDTH - 1)
    with builder.emit_if((is_packed ^ 1) & (buffer_column < 1)):
        source = _compute_element_address(
            tile.weight,
            stride,
            call.weight_layout,
            element_bits=config.stored_bits,
            k_index=chunk.k0,
            column=column,
        )
        column_count = (tile.n1 - column).clamp_max(MAX_STRIP_WIDTH)
        builder.call_function(
            call.weight_packer, source, stride, chunk.k, column_count, buffer, buffer_stride
        )
    weight_panels = (
        tile.weight + column // PANEL_WIDTH * stride + chunk.k0 // elements_per_word * PANEL_ROW_BYTES
    )
    buffer_panels = buffer + buffer_column // PANEL_WIDTH * buffer_stride
    return is_packed.select(weight_panels, buffer_panels), is_packed.select(stride, buffer_stride)


def _dequantize_strip(
    config: KernelConfig,
    call: _CallArguments,
    chunk: _Chunk,
    column: Value,
    panels: Value,
    panel_stride: Value,
) -> tuple[Value, Value]:
    """Address and stride of the 16-bit panels of the strip at `column`, in scratch."""
    buffer = call.scratch + _DEQUANTIZED_OFFSET
    buffer_stride = column.builder.make_constant(I64, (DEQUANTIZED_CHUNK_LENGTH // 2 + 1) * PANEL_ROW_BYTES)
    strip = (panels, panel_stride, chunk.k0, chunk.k, column, config.strip_width)
    column.builder.call_function(call.dequantizer, chunk.descriptor_address, *strip, buffer, buffer_stride)
    return buffer, buffer_stride


def _prepare_weight_scales(
    config: KernelConfig, call: _CallArguments, tile: TileDescriptor, chunk: _Chunk
) -> tuple[Value, Value]:
    """Address and stride of the chunk's weight scales. MX and group scales are packed into scratch."""
    stride = tile.weight_scale_stride
    if config.group_size:
        element_bits, k_per_element = 64, config.group_size
    elif config.scaling == "mx":  # stored in pairs, so they are packed like a 16-bit weight
        element_bits, k_per_element = 16, MX_PAIR_SIZE
    else:
        return tile.weight_scale + chunk.k0 // SCALE_BLOCK_SIZE * stride, stride
    element_count = chunk.k.ceil_div(k_per_element)
    buffer = call.scratch + _SCALES_OFFSET
    buffer_stride = element_count.ceil_div(max(32 // element_bits, 1)) * PANEL_ROW_BYTES
    source = _compute_element_address(
        tile.weight_scale,
        stride,
        call.scale_layout,
        element_bits=element_bits,
        k_index=chunk.k0 // k_per_element,
        column=chunk.n0,
    )
    stride.builder.call_function(
        call.scale_packer, source, stride, element_count, chunk.column_count, buffer, buffer_stride
    )
    return buffer, buffer_stride
