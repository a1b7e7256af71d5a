"""Expert weights as the tile kernels read them: stored (K, N), stored (N, K), or packed into panels."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.compiler import load_function_address
from aicore_kernels.matmul.codegen.packers import MAX_STRIP_WIDTH, PANEL_ROW_BYTES, PANEL_WIDTH, emit_packer
from aicore_kernels.matmul.codegen.target import CACHE_LINE_BYTES
from moe_common.arrays import ceil_div, round_up

_PackerFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)


@dataclass(frozen=True, eq=False)
class Weights:
    data: NDArray[np.uint8]
    """[experts, stored rows or panels, bytes]; only the last axis must be contiguous."""
    layout: str
    """kn, nk or packed."""
    format: str
    k: int
    n: int

    def __post_init__(self) -> None:
        data = self.data
        shape = get_stored_shape(self.layout, self.format, self.k, self.n)
        if data.dtype != np.uint8 or data.shape[1:] != shape or not has_contiguous_rows(data):
            raise ValueError(
                f"{self.layout} weights must be uint8 [experts, {shape[0]}, {shape[1]}] with contiguous "
                f"rows, not {data.dtype} {data.shape}"
            )


def get_stored_shape(layout: str, format_name: str, k: int, n: int) -> tuple[int, int]:
    """(rows or panels, bytes in each) of one expert."""
    element_bits = FORMATS[format_name].bits
    if layout == "packed":
        panel_count = round_up(n, MAX_STRIP_WIDTH) // PANEL_WIDTH
        return panel_count, ceil_div(k * element_bits, 32) * PANEL_ROW_BYTES
    if layout == "kn":
        return k, ceil_div(n * element_bits, 8)
    return n, ceil_div(k * element_bits, 8)


def has_contiguous_rows(array: NDArray[Any]) -> bool:
    return array.shape[-1] == 1 or array.size == 0 or array.strides[-1] == array.itemsize


def to_byte_rows(array: NDArray[Any]) -> NDArray[np.uint8]:
    """`array` with its last axis as contiguous bytes; a view if the strides allow it."""
    return (array if has_contiguous_rows(array) else np.ascontiguousarray(array)).view(np.uint8)


def wrap_weights(codes: NDArray[Any], format_name: str, k: int) -> Weights:
    """Wrap `codes` of logical shape [experts, K, N], without a copy if they are stored (K, N) or (N, K).

    At 4 bits, one axis has two values per byte and so half the length; `k` identifies that axis.
    """
    values_per_element = FORMATS[format_name].values_per_element
    is_stored_nk = codes.shape[1] != k if values_per_element > 1 else not has_contiguous_rows(codes)
    if is_stored_nk:
        return Weights(to_byte_rows(codes.swapaxes(1, 2)), "nk", format_name, k, n=codes.shape[2])
    return Weights(to_byte_rows(codes), "kn", format_name, k, n=codes.shape[2] * values_per_element)


def load_packer_address(element_bits: int, layout: str) -> int:
    """0 for the packed layout, which needs no packer."""
    return 0 if layout == "packed" else load_function_address(emit_packer, element_bits, layout == "nk")


def allocate_aligned_bytes(*shape: int) -> NDArray[np.uint8]:
    """Zeros aligned to a cache line, so that no vector load spans two lines."""
    byte_count = math.prod(shape)
    buffer = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[start : start + byte_count].reshape(shape)


def pack_weights(weights: Weights) -> Weights:
    if weights.layout == "packed":
        return weights
    k, n = weights.k, weights.n
    packed_data = allocate_aligned_bytes(len(weights.data), *get_stored_shape("packed", weights.format, k, n))
    packer = _PackerFunction(load_packer_address(FORMATS[weights.format].bits, weights.layout))
    for source, panels in zip(weights.data, packed_data, strict=True):
        packer(source.ctypes.data, source.strides[0], k, n, panels.ctypes.data, panels.strides[0])
    return Weights(packed_data, "packed", weights.format, k, n)


def transpose_to_byte_rows(codes: NDArray[Any], format_name: str) -> NDArray[np.uint8]:
    """A faster `to_byte_rows` for column-major `codes` [M, K]: packs them, then transposes 32-bit words."""
    m, k = codes.shape
    transpose = Weights(to_byte_rows(codes.T)[None], "kn", format_name, k, n=m)
    panels = pack_weights(transpose).data[0].view(np.uint32)
    words = np.ascontiguousarray(panels.reshape(len(panels), -1, PANEL_WIDTH).swapaxes(1, 2))
    return words.reshape(-1, words.shape[2]).view(np.uint8)[:m, : k * codes.itemsize]
