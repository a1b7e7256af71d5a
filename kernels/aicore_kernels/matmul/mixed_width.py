"""Converts the calls whose weights are narrower than x: W4A8, MXFP4 with MXFP8, and weight-only modes."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.matmul.arguments import GroupedArguments, Operand, make_shape_error, match_shape
from aicore_kernels.matmul.codegen.micro_kernel import MAX_GROUP_SIZE
from aicore_kernels.matmul.operands import GROUP_ALIGNMENT
from aicore_kernels.matmul.scales import Scales, resolve_scales
from aicore_kernels.matmul.weights import has_contiguous_rows
from aicore_kernels.modes import MX_BLOCK_SIZE, MX_PAIR_SIZE
from moe_common.arrays import ceil_div
from moe_common.errors import InputError


def resolve_mixed_width_scales(arguments: GroupedArguments) -> Scales:
    """`arguments` must have passed `check_types`."""
    if arguments.x.format == "int8":
        return _resolve_w4a8_scales(arguments)
    scale, offset = arguments.antiquant_scale, arguments.antiquant_offset
    assert scale
    if arguments.x.format == "e4m3":
        return resolve_scales(replace(arguments, scale=_pair_mx_scales(arguments, scale)))
    if scale.format == "e8m0":
        weights = arguments.weights
        if weights.k % MX_BLOCK_SIZE:
            raise InputError(
                f"K={weights.k} with fp4 weights and 16-bit x must be a multiple of {MX_BLOCK_SIZE}"
            )
        if scale.codes.ndim == 4:
            codes = (
                _pair_mx_scales(arguments, scale)
                .codes.swapaxes(2, 3)
                .reshape(len(weights.data), -1, weights.n)
            )
            scale = scale._replace(codes=codes[:, : weights.k // MX_BLOCK_SIZE])
        shape = (arguments.group_count, weights.k // MX_BLOCK_SIZE, weights.n)
        match_shape("antiquant_scale", scale, {"mx scaling": shape})
    group_scale = _read_group_scale("antiquant_scale", scale, arguments)
    if offset is None:
        return Scales("none", group_scale=group_scale)
    match_shape("antiquant_offset", offset, {"this antiquant_scale": scale.codes.shape})
    group_offset = _read_group_scale("antiquant_offset", offset, arguments)
    return Scales("none", group_scale=group_scale, group_offset=group_offset)


def _read_group_scale(name: str, operand: Operand, arguments: GroupedArguments) -> NDArray[Any]:
    """[G, Q, N] with contiguous rows. Q is 1 for a scale per channel."""
    expert_count, k, n = arguments.group_count, arguments.weights.k, arguments.weights.n
    codes = operand.codes[:, None] if operand.codes.ndim == 2 else operand.codes
    group_count = max(codes.shape[1], 1) if codes.ndim == 3 else 1
    if codes.shape != (expert_count, group_count, n):
        shapes = {
            "per-channel scaling": (expert_count, n),
            f"{group_count} groups": (expert_count, group_count, n),
        }
        raise make_shape_error(name, operand, shapes)
    if group_count > 1 and k % (group_count * GROUP_ALIGNMENT):
        raise InputError(
            f"{name} has shape {codes.shape}, but K={k} does not divide into {group_count} groups whose size "
            f"is a multiple of {GROUP_ALIGNMENT}"
        )
    return codes if has_contiguous_rows(codes) else np.ascontiguousarray(codes)


def _resolve_w4a8_scales(arguments: GroupedArguments) -> Scales:
    """The low half of a scale word is a float32, which is not truncated to 19 bits."""
    scale, per_token_scale = arguments.scale, arguments.per_token_scale
    assert scale
    assert per_token_scale
    m = len(arguments.x.codes)
    match_shape(
        "per_token_scale", per_token_scale, {"per-token scaling": (m,), "the same as a column": (m, 1)}
    )
    x_scale = per_token_scale.codes.reshape(m, 1)
    words = _read_group_scale("scale", scale, arguments).view(np.uint64)
    if words.shape[1] == 1:
        return Scales("channel", x_scale, words.astype(np.uint32).view(np.float32))
    group_size = arguments.weights.k // words.shape[1]
    if group_size > MAX_GROUP_SIZE:  # split into equal parts, which share the scale
        part_size = next(
            size for size in range(MAX_GROUP_SIZE, 0, -GROUP_ALIGNMENT) if group_size % size == 0
        )
        words = words.repeat(group_size // part_size, axis=1)
    return Scales("channel", x_scale, group_scale=words)


def _pair_mx_scales(arguments: GroupedArguments, scale: Operand) -> Operand:
    """`antiquant_scale` as [G, pairs of blocks, N, 2]; it may also be given as [G, blocks, N]."""
    expert_count, k, n = arguments.group_count, arguments.weights.k, arguments.weights.n
    pair_count, block_count = ceil_div(k, MX_PAIR_SIZE), ceil_div(k, MX_BLOCK_SIZE)
    shapes = {
        "paired mx scales": (expert_count, pair_count, n, 2),
        "mx scales": (expert_count, block_count, n),
    }
    match_shape("antiquant_scale", scale, shapes)
    if scale.codes.ndim == 4:
        return scale
    codes = np.pad(scale.codes, [(0, 0), (0, 1), (0, 0)]) if block_count % 2 else scale.codes
    return scale._replace(codes=codes.reshape(expert_count, pair_count, 2, n).swapaxes(2, 3))
