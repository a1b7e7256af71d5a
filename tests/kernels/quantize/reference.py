"""A block-by-block reference quantizer, float64 activation functions, and test inputs."""

import numpy as np

from aicore_kernels.formats import FORMATS, decode, encode

MX_MAX_EXPONENTS = {"e4m3": 8, "e5m2": 15, "e2m1": 2, "e1m2": 0}


def generate_values(*shape):
    """Normal float32 values with a wide range of exponents."""
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape) * 4.0 ** rng.integers(-6, 6, shape)).astype(np.float32)


def get_block_size(scaling, k):
    return {"channel": k, "block": 128, "mx": 32}[scaling]


def decode_scales(scales, scaling):
    """A quantizer's scales as float32 [M, blocks]."""
    return (decode(scales, "e8m0") if scaling == "mx" else scales).reshape(len(scales), -1)


def quantize_reference(x, format_name, scaling, mx_algorithm):
    """x [M, K] -> (decoded codes [M, K], scales [M, blocks])."""
    block_size = get_block_size(scaling, x.shape[1])
    peak = np.float32(15 if format_name == "hif8" else FORMATS[format_name].max_value)
    scaled_blocks, scales = [], []
    for start in range(0, x.shape[1], block_size):
        block = x[:, start : start + block_size]
        amax = np.abs(block).max(axis=1, keepdims=True)
        scale = amax / peak
        if scaling == "mx" and mx_algorithm == 0:
            scale = 2 ** (np.floor(np.log2(amax, dtype=float)) - MX_MAX_EXPONENTS[format_name])
        elif scaling == "mx":
            scale = 2 ** np.ceil(np.log2(scale, dtype=float))
        scales.append(scale)
        scaled_blocks.append(block / scale.astype(np.float32))
    codes = encode(np.hstack(scaled_blocks), format_name, saturate=True)
    return decode(codes, format_name), np.hstack(scales)


def apply_activation(y, activation, is_gated):
    """float64 y [M, W], or [M, 2W] if `is_gated` -> [M, W], by the functions' definitions."""
    x, factors = np.split(y, 2, axis=1) if is_gated else (y, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        values = {
            "silu": x / (1 + np.exp(-x)),
            "gelu": x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
            "relu": np.maximum(x, 0),
            "relu2": np.maximum(x, 0) ** 2,
        }
        return values[activation] * factors
