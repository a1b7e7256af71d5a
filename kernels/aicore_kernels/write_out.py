"""The Fixpipe: how a cube core's accumulator tile is converted and written to global memory.

Also the two encodings that it defines: the fractal NZ layout and the packed dequantization scale.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, NDArray

from aicore_kernels.formats import FORMATS, encode
from moe_common.arrays import Float32Array, ceil_div
from moe_common.errors import InputError

FRACTAL_SIZE = 16
"""Rows of a fractal; also its columns in the accumulator."""

_SCALE_MASK = 0xFFFFE000
_OFFSET_SHIFT = 37
_SIGNED_OUTPUT_FLAG = 1 << 46


def truncate_to_19_bits(values: ArrayLike) -> Float32Array:
    """Keep the 19 bits of a float32 that the Fixpipe reads: sign, exponent and 10 of the mantissa."""
    floats = np.asarray(values, np.float32)
    truncated = np.asarray(floats.view(np.uint32) & np.uint32(_SCALE_MASK)).view(np.float32)
    # A NaN whose payload is only in the truncated bits would become infinity.
    return np.where(np.isnan(floats), np.float32(np.nan), truncated)


def pack_scale(scale: ArrayLike, offset: ArrayLike = 0) -> NDArray[np.uint64]:
    """Scales and offsets (broadcast together) as the 64-bit words that the Fixpipe takes.

    Bits 0-31 are trunc19(scale), 37-45 the offset rounded and clamped to 9 signed bits; bit 46 is set.
    """
    offsets = np.asarray(offset, np.float32)
    if np.isnan(offsets).any():
        raise InputError("offset contains NaN; offsets are stored as integers from -256 to 255")
    scale_field = truncate_to_19_bits(scale).view(np.uint32)
    offset_field = np.clip(np.rint(offsets), -256, 255).astype(np.int64) & 0x1FF
    try:
        words = scale_field | offset_field << _OFFSET_SHIFT
    except ValueError:
        raise InputError(
            f"scale has shape {scale_field.shape} and offset {offsets.shape}; give shapes that broadcast"
        ) from None
    return np.asarray(words | _SIGNED_OUTPUT_FLAG, np.uint64)


def unpack_scale(packed: NDArray[np.integer]) -> tuple[Float32Array, NDArray[np.int32]]:
    """Packed words (uint64 or int64) -> (scale, offset), each of the same shape."""
    if packed.dtype not in (np.uint64, np.int64):
        raise InputError(f"packed scales are uint64 or int64, not {packed.dtype}; make them with pack_scale")
    words = packed.view(np.int64)
    scale = np.asarray(words & _SCALE_MASK, np.uint32).view(np.float32)
    offset_field = words >> _OFFSET_SHIFT & 0x1FF
    return scale, np.asarray((offset_field ^ 0x100) - 0x100, np.int32)  # sign-extends the 9 bits


def to_nz(matrix: NDArray[Any], c0: int | None = None) -> NDArray[Any]:
    """[..., A, B] -> fractals [..., cdiv(B, c0), cdiv(A, 16), 16, c0], padded with zeros.

    c0 defaults to 32 for one-byte elements (64 values of packed fp4), else 16.
    """
    if matrix.ndim < 2:
        raise InputError(f"matrix has shape {matrix.shape}; give at least 2 axes")
    c0 = c0 or (32 if matrix.itemsize == 1 else FRACTAL_SIZE)
    *batch_shape, row_count, column_count = matrix.shape
    padding = [(0, 0)] * len(batch_shape) + [(0, -row_count % FRACTAL_SIZE), (0, -column_count % c0)]
    block_shape = (ceil_div(row_count, FRACTAL_SIZE), FRACTAL_SIZE, ceil_div(column_count, c0), c0)
    fractals = np.pad(matrix, padding).reshape(*batch_shape, *block_shape)
    return np.ascontiguousarray(np.moveaxis(fractals, -2, -4))


def from_nz(fractals: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    """The inverse of `to_nz`: the [..., rows, columns] matrix without its padding."""
    if fractals.ndim < 4:
        raise InputError(f"fractals has shape {fractals.shape}; give at least 4 axes, as `to_nz` returns")
    *batch_shape, column_block_count, row_block_count, fractal_height, c0 = fractals.shape
    padded_rows = row_block_count * fractal_height
    padded_columns = column_block_count * c0
    if not (0 <= rows <= padded_rows and 0 <= columns <= padded_columns):
        raise InputError(
            f"rows={rows} and columns={columns} are out of range for fractals of shape {fractals.shape}; "
            f"give at most {padded_rows} and {padded_columns}"
        )
    padded = np.moveaxis(fractals, -4, -2).reshape(*batch_shape, padded_rows, padded_columns)
    return padded[..., :rows, :columns]


@dataclass(frozen=True)
class Conversion:
    accumulator: str
    output: str
    layout: Literal["ND", "NZ"]
    mode: Literal["NoQuant", "F322F16", "F322BF16", "VDEQF16"]
    """The vendor's name for the cast."""


CONVERSIONS: dict[tuple[str, str, str], Conversion] = {
    (conversion.accumulator, conversion.output, conversion.layout): conversion
    for conversion in (
        Conversion("fp32", "fp16", "ND", "F322F16"),
        Conversion("int32", "fp16", "ND", "VDEQF16"),
        Conversion("fp32", "bf16", "ND", "F322BF16"),
        Conversion("fp32", "fp32", "ND", "NoQuant"),
        Conversion("fp32", "fp16", "NZ", "F322F16"),
        Conversion("int32", "int32", "ND", "NoQuant"),
    )
}


def find_conversion(accumulator: NDArray[Any], output: str, layout: str = "ND") -> Conversion:
    source = "fp32" if accumulator.dtype.name == "float32" else accumulator.dtype.name
    if (source, output, layout) not in CONVERSIONS:
        supported = ", ".join("{} to {} {}".format(*key) for key in CONVERSIONS)
        raise InputError(f"there is no write-out from {source} to {output} {layout}; choose from {supported}")
    return CONVERSIONS[source, output, layout]


def convert_accumulator(
    accumulator: NDArray[Any], output: str, scale: NDArray[np.integer] | None = None
) -> NDArray[Any]:
    """Cast a float32 or int32 tile [m, n] to stored codes of `output`.

    int32 to fp16 takes packed scales [n]. It has no infinity, so it clamps to +-65504; the others overflow.
    """
    mode = find_conversion(accumulator, output).mode
    if mode != "VDEQF16":
        if scale is not None:
            raise InputError(f"{mode} takes no scale")
        return accumulator if mode == "NoQuant" else encode(accumulator, output)
    if scale is None:
        raise InputError(f"{mode} takes a packed scale per column")
    if scale.shape != accumulator.shape[-1:]:
        raise InputError(f"scale has shape {scale.shape}; give one per column: {accumulator.shape[-1:]}")
    column_scales, _ = unpack_scale(scale)
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = accumulator.astype(np.float32) * column_scales
    max_value = FORMATS[output].max_value
    return encode(np.clip(scaled, -max_value, max_value), output)


def _get_strided_view(
    parameter: str, memory: NDArray[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> NDArray[Any]:
    """A bounds-checked view of flat `memory`; `strides` are in elements."""
    if memory.ndim != 1:
        raise InputError(
            f"{parameter} has shape {memory.shape}; pass flat memory that starts at the tile's first element"
        )
    required_size = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if required_size > len(memory):
        raise InputError(f"{parameter} has {len(memory)} elements; this tile and stride need {required_size}")
    return as_strided(memory, shape, [stride * memory.strides[0] for stride in strides])


def _get_nz_view(parameter: str, memory: NDArray[Any], m: int, n: int, stride: int) -> NDArray[Any]:
    """An m x n tile whose 16-column blocks are `stride` rows apart, as [m, blocks, 16]."""
    shape = (m, ceil_div(n, FRACTAL_SIZE), FRACTAL_SIZE)
    return _get_strided_view(parameter, memory, shape, (FRACTAL_SIZE, stride * FRACTAL_SIZE, 1))


def _check_stride(parameter: str, stride: int, min_stride: int) -> None:
    if stride < min_stride:
        raise InputError(f"{parameter}={stride} makes the tile overlap itself; give at least {min_stride}")


def write_out(
    destination: NDArray[Any],
    l0c: NDArray[Any],
    m: int,
    n: int,
    src_stride: int,
    dst_stride: int,
    *,
    output: str,
    layout: str = "ND",
    scale: NDArray[np.integer] | None = None,
) -> None:
    """Convert the m x n tile in `l0c` and write it into `destination`, leaving the gaps untouched.

    l0c: flat float32 or int32 in NZ order, its 16-column blocks `src_stride` rows apart.
    destination: flat stored codes. ND rows are `dst_stride` elements apart. NZ column blocks are
    `dst_stride` rows of 16 elements apart, and are written in full, the last one padded with zeros.
    """
    find_conversion(l0c, output, layout)
    storage = FORMATS[output].storage
    if destination.dtype != storage:
        raise InputError(f"destination is {destination.dtype}; {output} is stored as {storage}")
    if m < 1 or n < 1:
        raise InputError(f"the tile is {m} x {n}; both sizes must be at least 1")
    _check_stride("src_stride", src_stride, m)
    _check_stride("dst_stride", dst_stride, n if layout == "ND" else m)

    tile = _get_nz_view("l0c", l0c, m, n, src_stride).reshape(m, -1)[:, :n]
    codes = convert_accumulator(tile, output, scale)
    if layout == "ND":
        _get_strided_view("destination", destination, (m, n), (dst_stride, 1))[...] = codes
    else:
        blocks = _get_nz_view("destination", destination, m, n, dst_stride)
        blocks[...] = np.pad(codes, [(0, 0), (0, -n % FRACTAL_SIZE)]).reshape(blocks.shape)
