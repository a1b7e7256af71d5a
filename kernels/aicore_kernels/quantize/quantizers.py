"""Quantizers: per row, per block and MX, alone or fused with an activation function.

They saturate. An all-zero block gets scale 0, or e8m0 code 0. Block scaling leaves NaN and infinity out of
the maximum: NaN becomes 0 and infinity saturates. Per row and in MX, they make the scale non-finite, so all
values of the block dequantize to NaN in every format.
"""

from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS, encode, pack_nibbles, unpack_nibbles
from aicore_kernels.modes import MX_BLOCK_SIZE, SCALE_BLOCK_SIZE, Scaling, count_row_scales
from aicore_kernels.quantize import loops
from moe_common.arrays import Float32Array, ceil_div, round_up
from moe_common.errors import InputError, check_choice

Quantized = tuple[NDArray[Any], NDArray[Any] | None]
"""(codes, scales)."""

SCALED_FORMATS = {
    "none": ("bf16", "fp32"),
    "channel": ("int8", "e4m3", "e5m2", "hif8", "int4"),
    "block": ("int8", "e4m3", "e5m2", "hif8"),
    "mx": ("e4m3", "e5m2", "e2m1", "e1m2"),
}
HIF8_PEAK = 15.0
"""HiFloat8 has three mantissa bits up to 15 and one at its largest value, so blocks are scaled to this."""

_TARGETS = {
    "fp32": loops.TO_FP32,
    "bf16": loops.TO_BF16,
    "int8": loops.TO_INT8,
    "int4": loops.TO_NIBBLES,
    "e2m1": loops.TO_NIBBLES,
    "e1m2": loops.TO_NIBBLES,
}
_ACTIVATION_SOURCES = {
    "silu": loops.FROM_SILU,
    "gelu": loops.FROM_GELU,
    "relu": loops.FROM_RELU,
    "relu2": loops.FROM_RELU2,
}
_SCALE_RULES = {"none": loops.UNSCALED, "channel": loops.SCALE_TO_FIT, "block": loops.SCALE_FINITE_TO_FIT}
_MX_SCALE_RULES = {0: loops.SCALE_MX_FLOOR, 1: loops.SCALE_MX_CEIL}


@cache
def _build_rounding_table(format_name: str) -> NDArray[np.uint8]:
    """The saturated code for each key of `loops.KEY_SHIFT`, so that only `encode` defines rounding."""
    if FORMATS[format_name].storage != np.uint8:
        return np.zeros(0, np.uint8)
    keys = np.arange(2 << (32 - loops.KEY_SHIFT), dtype=np.uint32)
    values = ((keys >> 1 << loops.KEY_SHIFT) | (keys & 1)).view(np.float32)
    if FORMATS[format_name].bits == 8:
        return encode(values, format_name, saturate=True)
    packed_pairs = encode(np.where(np.isnan(values), 0, values).repeat(2), format_name)
    return np.asarray(packed_pairs & 15)


def _check_arguments(x: NDArray[Any], format_name: str, scaling: str, *, rank: int) -> None:
    check_choice("scaling", scaling, SCALED_FORMATS)
    if format_name not in SCALED_FORMATS[scaling]:
        supported = ", ".join(SCALED_FORMATS[scaling])
        raise InputError(f"scaling {scaling!r} does not support {format_name}; choose from {supported}")
    if x.ndim != rank or x.dtype not in (np.float32, np.uint16):
        raise InputError(
            f"cannot quantize {x.dtype} of shape {x.shape}; pass {rank} axes of float32, or of bf16 as uint16"
        )


def _get_source(x: NDArray[Any]) -> int:
    return loops.FROM_FP32 if x.dtype == np.float32 else loops.FROM_BF16


def _run_quantizer(
    x: NDArray[Any],
    source: int,
    format_name: str,
    scaling: str,
    peak: float | None = None,
    mx_algorithm: int = 0,
    is_gated: bool = False,
    out: NDArray[Any] | None = None,
    is_row_one_block: bool = False,
) -> Quantized:
    spec = FORMATS[format_name]
    m = len(x)
    k = x.shape[1] // 2 if is_gated else x.shape[1]
    if k % spec.values_per_element:
        raise InputError(
            f"{format_name} packs two values per byte, but rows have {k}; pad them to an even length"
        )
    if mx_algorithm not in _MX_SCALE_RULES:
        raise InputError(f"MX scale algorithm {mx_algorithm} is unknown; choose 0 (floor) or 1 (round up)")
    if peak is None:
        peak = HIF8_PEAK if format_name == "hif8" else spec.max_value
    elif not 1 <= peak <= spec.max_value:
        raise InputError(f"blocks cannot be scaled to {peak} in {format_name}; give 1 to {spec.max_value:g}")

    scale_count = 1 if is_row_one_block else count_row_scales(cast(Scaling, scaling), k)
    block_size = k if is_row_one_block else {"block": SCALE_BLOCK_SIZE, "mx": MX_BLOCK_SIZE}.get(scaling, k)
    if scaling == "mx":
        scale_count = round_up(scale_count, 2)  # stored in pairs
        scale_rule = _MX_SCALE_RULES[mx_algorithm]
    else:
        scale_rule = _SCALE_RULES[scaling]
    shape = (m, k // spec.values_per_element)
    codes = np.empty(shape, spec.storage) if out is None else out
    if codes.shape != shape or codes.dtype != spec.storage or not codes.flags.carray:
        raise InputError(
            f"out is {codes.dtype} of shape {codes.shape}; pass a writable, contiguous {spec.storage} {shape}"
        )
    scales = np.zeros((m, scale_count), np.float32)
    if codes.size:
        words = np.require(x, requirements=["C", "A"]).view(np.uint16)
        words.flags.writeable = False  # one compiled signature, whether or not x is read-only
        loops.run_quantize_loop(
            words,
            source=source,
            is_gated=is_gated,
            k=k,
            block_size=block_size,
            scale_rule=scale_rule,
            peak=np.float32(peak),
            target=_TARGETS.get(format_name, loops.TO_BYTES),
            rounding_table=_build_rounding_table(format_name),
            codes=codes.view(np.uint8),
            scales=scales,
        )
    if scaling == "none":
        return codes, None
    if scaling == "mx":  # e8m0 is a float32's exponent field
        return codes, (scales.view(np.uint32) >> 23).astype(np.uint8).reshape(m, scale_count // 2, 2)
    return codes, scales[:, 0] if scaling == "channel" else scales


def quantize_rows(
    x: NDArray[Any],
    name: str,
    scaling: str,
    *,
    peak: float | None = None,
    mx_algorithm: int = 0,
    out: NDArray[Any] | None = None,
) -> Quantized:
    """Quantize x [M, K] (float32, or bf16 as uint16) to `name` codes [M, K] (4-bit: [M, K/2]).

    The scales are, by `scaling`: channel, float32 [M]; block, float32 [M, cdiv(K, 128)];
    mx, e8m0 codes [M, cdiv(K, 64), 2]; none, None.
    A float32 scale maps the block's largest magnitude to `peak`: by default the format's largest value, or
    `HIF8_PEAK`. MX algorithm 0 aligns the exponents and may clip; 1 rounds the scale up and never clips.
    The codes are written into `out`, if it is given.
    """
    _check_arguments(x, name, scaling, rank=2)
    return _run_quantizer(x, _get_source(x), name, scaling, peak, mx_algorithm, out=out)


def quantize_activations(
    y: NDArray[np.uint16],
    name: str,
    scaling: str,
    *,
    activation: str,
    is_gated: bool,
    out: NDArray[Any] | None = None,
) -> Quantized:
    """`quantize_rows` of f(y) for bf16 y [M, W] or, if `is_gated`, of f(y[:, :W]) * y[:, W:] for y [M, 2W].

    f is `activation`, computed in float32: silu, gelu (the tanh approximation), relu or relu2 (its square).
    Format "fp32" with scaling "none" returns the unquantized values.
    """
    _check_arguments(y, name, scaling, rank=2)
    check_choice("activation", activation, _ACTIVATION_SOURCES)
    if y.dtype != np.uint16 or (is_gated and y.shape[1] % 2):
        raise InputError(
            f"y is {y.dtype} of shape {y.shape}; pass bf16 as uint16, with an even width if it is gated"
        )
    return _run_quantizer(y, _ACTIVATION_SOURCES[activation], name, scaling, is_gated=is_gated, out=out)


def swiglu_quantize(y: NDArray[np.uint16], name: str, scaling: str) -> Quantized:
    """`quantize_activations` of silu(y[:, :W]) * y[:, W:]."""
    return quantize_activations(y, name, scaling, activation="silu", is_gated=True)


def quantize_blocks(
    x: NDArray[Any], name: str, rows: int, columns: int, *, peak: float | None = None
) -> tuple[NDArray[Any], Float32Array]:
    """Scale each `rows` x `columns` block of x [G, A, B].

    Returns codes [G, A, B] and scales [G, cdiv(A, rows), cdiv(B, columns)].
    """
    _check_arguments(x, name, "block", rank=3)
    if rows < 1 or columns < 1:
        raise InputError(f"blocks of {rows} x {columns} are empty; both sizes must be at least 1")
    matrix_count, height, width = x.shape
    block_row_count, block_column_count = ceil_div(height, rows), ceil_div(width, columns)
    block_height, block_width = min(rows, height), min(columns, width)
    padding = [(0, block_row_count * block_height - height), (0, block_column_count * block_width - width)]
    codes = np.empty(x.shape, FORMATS[name].storage)
    scales = np.empty((matrix_count, block_row_count, block_column_count), np.float32)
    for index, matrix in enumerate(x):  # one at a time, to bound the size of the temporaries
        padded = np.pad(matrix, padding) if np.any(padding) else matrix
        blocks = padded.reshape(block_row_count, block_height, block_column_count, block_width).swapaxes(1, 2)
        flat_blocks = blocks.reshape(block_row_count * block_column_count, block_height * block_width)
        block_codes, block_scales = _run_quantizer(
            flat_blocks, _get_source(x), name, "block", peak, is_row_one_block=True
        )
        codes[index] = block_codes.reshape(blocks.shape).swapaxes(1, 2).reshape(padded.shape)[:height, :width]
        scales[index] = np.asarray(block_scales).reshape(block_row_count, block_column_count)
    return codes, scales


def _quantize_int4_columns(matrix: NDArray[Any]) -> Quantized:
    """matrix [K, N] -> (codes [K, N/2], scales [N]). `quantize_rows` packs along K, so they are repacked."""
    k = len(matrix)
    codes, scales = quantize_rows(
        np.pad(matrix.T, [(0, 0), (0, 1)]) if k % 2 else matrix.T, "int4", "channel"
    )
    return np.ascontiguousarray(pack_nibbles(unpack_nibbles(codes)[:, :k].T)), scales


def quantize_weights(w: NDArray[Any], name: str, scaling: str, *, mx_algorithm: int = 0) -> Quantized:
    """Quantize weights [G, K, N] (float32, or bf16 as uint16), in the grouped matmul's logical shapes.

    Codes are [G, K, N]. Scales: channel, [G, N]; block, [G, cdiv(K, 128), cdiv(N, 128)]; none, None;
    mx, [G, cdiv(K, 64), N, 2]. MX codes and scales are transposed views of memory stored (G, N, K), so fp4
    is packed along K: [G, K/2, N]. int4 is packed along N: [G, K, N/2].
    """
    _check_arguments(w, name, scaling, rank=3)
    expert_count, k, n = w.shape
    if scaling == "block":
        return quantize_blocks(w, name, SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE)
    if scaling == "none":
        codes, _ = quantize_rows(w.reshape(expert_count * k, n), name, scaling)
        return codes.reshape(w.shape), None
    if not expert_count:
        raise InputError(f"weights of shape {w.shape} have no expert; give at least one")
    if name == "int4":
        quantized = [_quantize_int4_columns(matrix) for matrix in w]
    else:
        quantized = [quantize_rows(matrix.T, name, scaling, mx_algorithm=mx_algorithm) for matrix in w]
    codes = np.stack([expert_codes for expert_codes, _ in quantized])
    scales = np.stack([np.asarray(expert_scales) for _, expert_scales in quantized])
    if name == "int4":
        return codes, scales
    if scaling == "mx":
        return codes.swapaxes(1, 2), scales.swapaxes(1, 2)
    return np.ascontiguousarray(codes.swapaxes(1, 2)), scales
