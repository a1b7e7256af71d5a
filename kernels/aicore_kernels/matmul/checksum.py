"""Screens every cell of a matmul's output with signed checksums, for a sixteenth of its multiply-adds.

A checksum adds 16 cells of a row with random signs. It must equal x times the weight's columns added in the
same way, within the rounding of those cells to bf16. The screen computes in float32 and has no error bound of
its own, so a failed checksum only selects cells for the reference.
"""

import ctypes
from functools import cache

import numpy as np
from numba import njit
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.checksum_kernel import CHECKSUM_PANELS, ROWS_PER_PASS, emit_checksum_kernel
from aicore_kernels.matmul.codegen.compiler import load_function_address
from aicore_kernels.matmul.codegen.packers import PANEL_ROW_BYTES, PANEL_WIDTH
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.matmul.reference import dequantize_x
from aicore_kernels.modes import MX_BLOCK_SIZE, SCALE_BLOCK_SIZE
from moe_common.arrays import Bf16Array, BoolArray, Float32Array, IntArray, ceil_div, round_up

_ChecksumFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 11)
_MAX_BATCH_VALUES = 2**20
"""Of x as float32, which is read once for every 256 columns and so must stay in the cache."""


def find_suspect_cells(
    operands: MatmulOperands, expert: int, start_row: int, end_row: int, out: Bf16Array
) -> tuple[IntArray, IntArray]:
    """The rows and the columns of `out` [M, N] that have a failed checksum within one expert's rows.

    Requires packed weights, no bias and no activation.
    """
    weights = operands.weights
    factors = _compute_factors(operands, expert)
    signs = _generate_signs(weights.n, factors.shape[1])
    batch_count = ceil_div((end_row - start_row) * weights.k, _MAX_BATCH_VALUES)
    failures = []
    for rows in np.array_split(np.arange(start_row, end_row), min(batch_count, end_row - start_row)):
        expected = compute_expected_checksums(operands, expert, rows, factors)
        failures.append(_compare_checksums(out[rows[0] : rows[-1] + 1], signs, expected))
    is_failed = np.concatenate(failures)
    if not is_failed.any():
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    is_column_suspect = np.asarray(is_failed.any(axis=0))[get_checksum_indices(np.arange(weights.n))]
    return start_row + np.flatnonzero(is_failed.any(axis=1)), np.flatnonzero(is_column_suspect)


def get_checksum_indices(columns: IntArray) -> IntArray:
    """The checksum that each of `columns` belongs to."""
    return columns // (CHECKSUM_PANELS * PANEL_WIDTH) * PANEL_WIDTH + columns % PANEL_WIDTH


def compute_expected_checksums(
    operands: MatmulOperands, expert: int, rows: IntArray, factors: Float32Array
) -> Float32Array:
    """[rows, checksums]: x times the column sums of the weight times `factors` [blocks of K, padded N]."""
    weights = operands.weights
    panels = weights.data[expert]
    word_count = panels.shape[1] // PANEL_ROW_BYTES
    padded_row_count = round_up(len(rows), ROWS_PER_PASS)
    padded_k = word_count * 32 // FORMATS[weights.format].bits
    # A stride of a power of two would map all rows to one cache set.
    x = np.empty((padded_row_count, padded_k + PANEL_WIDTH), np.float32)
    x[len(rows) :] = 0
    x[:, weights.k :] = 0
    dequantize_x(operands, rows, out=x)
    checksums = np.zeros((padded_row_count, ceil_div(len(panels), CHECKSUM_PANELS) * PANEL_WIDTH), np.float32)
    block_size = MX_BLOCK_SIZE if operands.scaling == "mx" else SCALE_BLOCK_SIZE
    _ChecksumFunction(load_function_address(emit_checksum_kernel, weights.format, block_size))(
        *(array.ctypes.data for array in (panels, factors, x, checksums)),
        len(panels),
        word_count,
        padded_row_count,
        panels.strides[0],
        factors.strides[0] if len(factors) > 1 else 0,
        x.strides[0],
        checksums.strides[0],
    )
    return checksums[: len(rows)]


def _compute_factors(operands: MatmulOperands, expert: int) -> Float32Array:
    """[blocks of K, or 1 if they are alike; padded N]: each column's sign times its scales."""
    n, padded_n = operands.weights.n, operands.weights.data.shape[1] * PANEL_WIDTH
    signs = _generate_signs(n, padded_n)
    if operands.weight_scale is None:
        return signs[None]
    scales = operands.weight_scale[expert]
    if operands.scaling == "block":
        scales = scales.repeat(SCALE_BLOCK_SIZE, axis=1)[:, :n]
    elif operands.scaling == "mx":  # an e8m0 code is a float32's exponent field
        exponents = np.stack([scales & 0xFF, scales >> 8], axis=1).reshape(-1, n)
        scales = np.left_shift(exponents, 23, dtype=np.uint32).view(np.float32)
    factors = np.zeros((len(scales), padded_n), np.float32)
    np.multiply(scales, signs[:n], out=factors[:, :n])
    return factors


@cache
def _generate_signs(n: int, padded_n: int) -> Float32Array:
    """[padded_n]: 1 or -1, and 0 for the padding."""
    return np.pad(np.random.default_rng(n).choice([-1, 1], n), (0, padded_n - n)).astype(np.float32)


@njit(cache=True, nogil=True)
def _compare_checksums(out: NDArray[np.uint16], signs: Float32Array, expected: Float32Array) -> BoolArray:
    """[rows, checksums]: whether the difference exceeds half a unit in the last place of each cell added."""
    is_failed = np.zeros(expected.shape, np.bool_)
    group_count = expected.shape[1] // PANEL_WIDTH
    bits = np.zeros(group_count * CHECKSUM_PANELS * PANEL_WIDTH, np.uint32)
    exponent_bits = np.zeros_like(bits)
    values, powers_of_two = bits.view(np.float32), exponent_bits.view(np.float32)
    for row in range(len(out)):
        for column in range(out.shape[1]):
            bits[column] = np.uint32(out[row, column]) << 16
            exponent_bits[column] = bits[column] & 0x7F800000
        for column in range(out.shape[1]):
            values[column] *= signs[column]
        for group in range(group_count):
            start = group * CHECKSUM_PANELS * PANEL_WIDTH
            group_values, group_powers = values[start:], powers_of_two[start:]
            for lane in range(PANEL_WIDTH):
                actual = power_sum = np.float32(0)
                for panel in range(CHECKSUM_PANELS):
                    actual += group_values[panel * PANEL_WIDTH + lane]
                    power_sum += group_powers[panel * PANEL_WIDTH + lane]
                index = group * PANEL_WIDTH + lane
                excess = abs(actual - expected[row, index]) - power_sum * np.float32(2.0**-8)
                is_failed[row, index] = not excess <= 0  # true for NaN and infinity
    return is_failed
