"""The expected output of a grouped matmul in any mode, computed group by group in float64."""

from dataclasses import dataclass

import numpy as np

from aicore_kernels.matmul.reference import count_rounding_steps

ACTIVATIONS = {
    0: lambda x: x,
    1: lambda x: np.maximum(x, 0),
    2: lambda x: x / (1 + np.exp(-1.595769121 * (x + 0.044715 * x**3))),
    4: lambda x: x / (1 + np.exp(-1.702 * x)),
    5: lambda x: x / (1 + np.exp(-x)),
}
K_PER_SCALE_INDEX = {"block": 128, "mx": 64}
"""Elements of K per index along a scale's K axis. For MX, an index selects a pair of scales."""


@dataclass(frozen=True)
class ReferenceOperands:
    """Arrays with the shapes of the call's arguments. MX scales are e8m0 codes; the others are values."""

    x: np.ndarray
    weight: np.ndarray
    x_scale: np.ndarray | None
    weight_scale: np.ndarray | None
    bias: np.ndarray | None


def truncate_to_19_bits(scales):
    return (scales.view(np.uint32) & 0xFFFFE000).view(np.float32)


def compute_reference(mode, operands, entries):
    """(output before the final cast, its error bound) for `entries`, a list of (expert, group size)."""
    m, n = len(operands.x), operands.weight.shape[-1]
    shape = (len(entries), m, n) if mode.split_k else (m, n)
    expected = np.zeros(shape)
    error_bound = np.zeros(shape)
    start = 0
    for expert, size in entries:
        group = slice(start, start + size)
        out_index = expert if mode.split_k else group
        expected[out_index], error_bound[out_index] = _compute_group(mode, operands, expert, group)
        start += size
    return expected, error_bound


def _compute_group(mode, operands, expert, group):
    if mode.split_k:
        x, weight = operands.x[:, group], operands.weight[group]
    else:
        x, weight = operands.x[group], operands.weight[expert]
    if mode.scaling in K_PER_SCALE_INDEX:
        x_factors, weight_factors = _expand_block_scales(mode, operands, expert, group, weight.shape)
        x = x * x_factors
        weight = weight * weight_factors
    out = x @ weight
    magnitude = abs(x) @ abs(weight)

    if mode.bias_format == "int32":
        out = out + operands.bias[expert]
    if mode.x_format == "int8" and mode.out_format != "int32":
        out = out.astype(np.float32)  # every later step rounds to fp32
    for factor in _list_output_factors(mode, operands, expert, group):
        out = out * factor
        magnitude = magnitude * factor
    if mode.bias_format not in (None, "int32"):
        out = out + operands.bias[expert].astype(out.dtype)
        magnitude = magnitude + abs(operands.bias[expert])
    if mode.out_format == "int8":
        out = np.clip(np.rint(out), -128, 127)
    with np.errstate(over="ignore"):
        out = ACTIVATIONS[mode.act_type](out.astype(float))

    if mode.x_format == "int8":
        return out, 0
    return out, (count_rounding_steps(len(weight), mode.scaling) + 1) * 2.0**-24 * magnitude


def _expand_block_scales(mode, operands, expert, group, weight_shape):
    """The scale of each element of one group's x [M, K] and weight [K, N]."""
    k, n = weight_shape
    k_per_index = K_PER_SCALE_INDEX[mode.scaling]
    scale_indices = np.arange(k) // k_per_index
    if mode.split_k:
        scale_indices += group.start // k_per_index + expert
        x_scale, weight_scale = operands.x_scale, operands.weight_scale
    else:
        x_scale, weight_scale = operands.x_scale[group], operands.weight_scale[expert]
    if mode.scaling == "block":
        return x_scale[:, scale_indices], weight_scale[scale_indices][:, np.arange(n) // 128]
    pair_indices = np.arange(k) // 32 % 2
    x_codes = x_scale[:, scale_indices, pair_indices]
    weight_codes = weight_scale[scale_indices, :, pair_indices]
    return 2.0 ** (x_codes - 127.0), 2.0 ** (weight_codes - 127.0)


def _list_output_factors(mode, operands, expert, group):
    """The per-tensor, per-channel and per-token scales of one group, in the order of multiplication."""
    if mode.scaling is None or mode.scaling in K_PER_SCALE_INDEX:
        return []
    factors = [operands.weight_scale[expert]]
    if mode.x_scaling == "tensor":
        factors.append(operands.x_scale[expert])
    elif mode.x_scaling == "token":
        factors.append(operands.x_scale[expert if mode.split_k else group][:, None])
    uses_fixpipe = mode.scaling == "u64" or (
        mode.scaling == "tensor" and mode.x_scaling != "token" and mode.bias_format in (None, "int32")
    )
    if uses_fixpipe:
        combined_factor = factors[0] * factors[1] if mode.x_scaling else factors[0]
        return [truncate_to_19_bits(np.atleast_1d(combined_factor))]
    return factors
