"""Computes tiles of a grouped matmul with the generated kernels.

The compiled code does no bounds checks, so every tile is validated here.
"""

import ctypes
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.compensation import emit_remainder_kernel
from aicore_kernels.matmul.codegen.compiler import load_function_address
from aicore_kernels.matmul.codegen.dequantizer import emit_dequantizer
from aicore_kernels.matmul.codegen.epilogue import Epilogue, emit_epilogue
from aicore_kernels.matmul.codegen.streaming_kernel import ROW_ALIGNMENT, emit_streaming_kernel
from aicore_kernels.matmul.codegen.tile_descriptor import DESCRIPTOR_FIELDS
from aicore_kernels.matmul.codegen.tile_kernel import LAYOUTS, SCRATCH_BYTES, emit_tile_kernel
from aicore_kernels.matmul.operands import MatmulOperands, require_array
from aicore_kernels.matmul.tile_table import TILE_DTYPE, WEIGHT_FETCH_ROWS, TileTable
from aicore_kernels.matmul.weights import allocate_aligned_bytes, load_packer_address
from aicore_kernels.threads import run_parallel
from moe_common.arrays import IntArray, compute_offsets

_KernelFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 12)
_FREE_SCRATCH_BUFFERS: SimpleQueue[NDArray[np.uint8]] = SimpleQueue()
_MULTIPLY_ADDS_PER_THREAD = 2**25  # amortizes the cost of waking a thread


def multiply_tiles(
    out: NDArray[Any], operands: MatmulOperands, tiles: TileTable, thread_count: int = 1
) -> None:
    """Write the tiles into `out` [M, N]."""
    _check_output("out", out, operands, (len(operands.x), operands.weights.n))
    _check_tiles(operands, tiles)
    out_addresses = out.ctypes.data + tiles["m0"] * out.strides[0] + tiles["n0"] * out.itemsize
    descriptors = _build_descriptors(operands, tiles, out_addresses, out.strides[0])
    if thread_count > 1:
        cell_count = int(np.dot(tiles["m1"] - tiles["m0"] + WEIGHT_FETCH_ROWS, tiles["n1"] - tiles["n0"]))
        multiply_add_count = cell_count * (operands.weights.k + 32)
        thread_count = min(thread_count, len(tiles), 1 + multiply_add_count // _MULTIPLY_ADDS_PER_THREAD)
    _run_kernel(operands, descriptors, thread_count)


def multiply_blocks(blocks: NDArray[Any], operands: MatmulOperands, tiles: TileTable) -> None:
    """Write the tiles' outputs into `blocks` [cells], each in row-major order, concatenated."""
    _check_tiles(operands, tiles)
    widths = tiles["n1"] - tiles["n0"]
    cell_counts = (tiles["m1"] - tiles["m0"]) * widths
    _check_output("blocks", blocks, operands, (int(cell_counts.sum()),))
    out_addresses = blocks.ctypes.data + compute_offsets(cell_counts) * blocks.itemsize
    descriptors = _build_descriptors(operands, tiles, out_addresses, widths * blocks.itemsize)
    _run_kernel(operands, descriptors, thread_count=1)


def load_kernel_addresses(operands: MatmulOperands) -> tuple[int, ...]:
    """Compile or load the functions for `operands` -> (entry point, *its arguments after `scratch`)."""
    weights = operands.weights
    has_block_scales = operands.scaling in ("block", "mx")
    has_column_scale = not has_block_scales and operands.weight_scale is not None
    bias_kind = None if operands.bias is None else operands.bias.dtype.kind
    scaled_group_size = 0 if operands.is_dequantized else operands.group_size
    epilogue = Epilogue(
        has_integer_sums=operands.x_format == "int8" and not scaled_group_size,
        has_integer_bias=bias_kind == "i",
        has_column_scale=has_column_scale,
        has_row_scale=not has_block_scales and operands.x_scale is not None,
        has_float_bias=bias_kind == "f" and not operands.is_compensated,
        has_zero_point=has_column_scale and operands.out_format == "int8",
        activation=operands.activation,
        out_format=operands.out_format,
        clamp_fp16=operands.clamp_fp16,
        has_compensation_bias=operands.is_compensated,
    )
    kernel_scaling = operands.scaling if has_block_scales else "none"
    scale_packer = dequantizer = streaming_kernel = remainder_kernel = 0
    if kernel_scaling == "mx" or scaled_group_size:
        scale_packer = load_packer_address(64 if scaled_group_size else 16, operands.scale_layout)
    if operands.is_dequantized:
        has_offset = operands.group_offset is not None
        dequantizer = load_function_address(emit_dequantizer, weights.format, operands.x_format, has_offset)
    if operands.x_format == "int8" and weights.layout == "kn" and weights.k % ROW_ALIGNMENT == 0:
        streaming_kernel = load_function_address(
            emit_streaming_kernel, weights.format, scaled_group_size > 0, operands.is_compensated
        )
    if operands.is_compensated:
        remainder_kernel = load_function_address(emit_remainder_kernel, weights.layout, scaled_group_size > 0)
    variant = (kernel_scaling, scaled_group_size, operands.is_compensated)
    return (
        load_function_address(emit_tile_kernel, operands.x_format, weights.format, *variant),
        LAYOUTS.index(weights.layout),
        load_packer_address(FORMATS[weights.format].bits, weights.layout),
        LAYOUTS.index(operands.scale_layout),
        scale_packer,
        dequantizer,
        streaming_kernel,
        remainder_kernel,
        load_function_address(emit_epilogue, epilogue),
    )


def _check_output(name: str, array: NDArray[Any], operands: MatmulOperands, shape: tuple[int, ...]) -> None:
    require_array(name, array, [FORMATS[operands.out_format].storage], shape)
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a writable array")


def _check_tiles(operands: MatmulOperands, tiles: TileTable) -> None:
    expert_count = len(operands.weights.data)
    m, n = len(operands.x), operands.weights.n
    expert, m0, m1, n0, n1 = tiles["expert"], tiles["m0"], tiles["m1"], tiles["n0"], tiles["n1"]
    is_negative = (expert | m0 | n0) < 0
    is_empty = (m0 >= m1) | (n0 >= n1)
    is_out_of_bounds = (expert >= expert_count) | (m1 > m) | (n1 > n)
    if tiles.dtype != TILE_DTYPE or (is_negative | is_empty | is_out_of_bounds).any():
        raise ValueError(f"a tile is empty or out of bounds for {expert_count} experts, M={m}, N={n}")


def _build_descriptors(
    operands: MatmulOperands, tiles: TileTable, out_addresses: IntArray, out_strides: int | IntArray
) -> IntArray:
    """[tiles, DESCRIPTOR_FIELDS]. `out_addresses` [tiles] is the address of each tile's first cell."""
    expert, m0 = tiles["expert"], tiles["m0"]
    fields = {
        "row_count": tiles["m1"] - m0,
        "k": operands.weights.k,
        "group_size": operands.group_size,
        "n0": tiles["n0"],
        "n1": tiles["n1"],
        "out": out_addresses,
        "out_stride": out_strides,
    }
    for name, array, indices, stride_axis in (
        ("x", operands.x, m0, 0),
        ("x_scale", operands.x_scale, m0, 0),
        ("weight", operands.weights.data, expert, 1),
        ("weight_scale", operands.stored_weight_scale, expert, 1),
        ("weight_offset", operands.group_offset, expert, 1),
        ("bias", operands.bias, expert, 1),
    ):
        if array is not None:
            fields[name] = array.ctypes.data + indices * array.strides[0]
            fields[f"{name}_stride"] = array.strides[stride_axis]
    descriptors = np.empty((len(tiles), len(DESCRIPTOR_FIELDS)), np.int64)
    for column, name in enumerate(DESCRIPTOR_FIELDS):
        descriptors[:, column] = fields.get(name, 0)
    return descriptors


def _run_kernel(operands: MatmulOperands, descriptors: IntArray, thread_count: int) -> None:
    entry_address, *call_arguments = load_kernel_addresses(operands)
    kernel = _KernelFunction(entry_address)
    tile_counter = ctypes.c_int64(0)

    def compute_remaining_tiles() -> None:
        try:
            scratch = _FREE_SCRATCH_BUFFERS.get_nowait()
        except Empty:
            scratch = allocate_aligned_bytes(SCRATCH_BYTES)
        counter_address = ctypes.addressof(tile_counter)
        kernel(
            descriptors.ctypes.data, len(descriptors), counter_address, scratch.ctypes.data, *call_arguments
        )
        _FREE_SCRATCH_BUFFERS.put(scratch)

    run_parallel(compute_remaining_tiles, thread_count)
