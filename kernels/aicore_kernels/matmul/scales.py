"""Infers a grouped matmul's scaling from the shapes of its scales, and converts them for the kernels."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.formats import decode
from aicore_kernels.matmul.arguments import GroupedArguments, Shape, make_shape_error, match_shape
from aicore_kernels.matmul.weights import has_contiguous_rows, to_byte_rows
from aicore_kernels.modes import MX_BLOCK_SIZE, MX_PAIR_SIZE, SCALE_BLOCK_SIZE, Scaling
from aicore_kernels.write_out import truncate_to_19_bits, unpack_scale
from moe_common.arrays import Float32Array, ceil_div
from moe_common.errors import InputError


class Scales(NamedTuple):
    """The scales of all groups. In split-M, the arrays have the shapes that `MatmulOperands` documents.

    In split-K, a per-channel `x_scale` has a leading axis G, and a block or MX `weight_scale` has none.
    """

    scaling: Scaling
    x_scale: Float32Array | None = None
    weight_scale: NDArray[Any] | None = None
    uses_fixpipe: bool = False
    """A device applies the scales in the Fixpipe rather than on the vector cores."""
    group_scale: NDArray[Any] | None = None
    group_offset: NDArray[Any] | None = None


def resolve_scales(arguments: GroupedArguments) -> Scales:
    """`arguments` must have passed `check_types`."""
    scale, per_token_scale = arguments.scale, arguments.per_token_scale
    if scale is None:
        return Scales("none")
    if scale.format == "e8m0":
        return _resolve_block_scales(arguments, "mx")
    if arguments.x.format != "int8" and per_token_scale is not None:
        shapes = (per_token_scale.codes.shape, scale.codes.shape)
        if scale.codes.ndim == 3 or shapes == _get_block_scale_shapes(arguments, "block"):
            return _resolve_block_scales(arguments, "block")
    return _resolve_channel_scales(arguments)


def has_per_tensor_scale(arguments: GroupedArguments) -> bool:
    group_count = arguments.group_count
    return arguments.scale is not None and arguments.scale.codes.shape in ((group_count,), (group_count, 1))


def slice_group_scales(
    scales: Scales, group_index: int, k0: int, k: int
) -> tuple[Float32Array | None, NDArray[Any] | None]:
    """`x_scale` and `weight_scale` of the split-K group that covers `k` elements from `k0` on."""
    x_scale, weight_scale = scales.x_scale, scales.weight_scale
    if scales.scaling in ("none", "channel"):
        return (
            None if x_scale is None else x_scale[group_index],
            None if weight_scale is None else weight_scale[group_index : group_index + 1],
        )
    assert x_scale is not None
    assert weight_scale is not None
    # Blocks restart at each group, so every preceding group shifts the first scale by one index.
    if scales.scaling == "block":
        first_block = k0 // SCALE_BLOCK_SIZE + group_index
        blocks = slice(first_block, first_block + ceil_div(k, SCALE_BLOCK_SIZE))
        return x_scale[:, blocks], weight_scale[None, blocks]
    first_pair = k0 // MX_PAIR_SIZE + group_index
    blocks = slice(2 * first_pair, 2 * first_pair + ceil_div(k, MX_BLOCK_SIZE))
    pairs = slice(first_pair, first_pair + ceil_div(k, MX_PAIR_SIZE))
    return x_scale[:, blocks], weight_scale[None, pairs]


def _get_block_scale_shapes(arguments: GroupedArguments, scaling: Scaling) -> tuple[Shape, Shape]:
    """The required shapes of `per_token_scale` and `scale`."""
    m, k, n = len(arguments.x.codes), arguments.weights.k, arguments.weights.n
    block_size = SCALE_BLOCK_SIZE if scaling == "block" else MX_PAIR_SIZE
    if arguments.split_k:
        block_count = k // block_size + arguments.group_count
        leading_shape: Shape = (block_count,)
    else:
        block_count = ceil_div(k, block_size)
        leading_shape = (arguments.group_count, block_count)
    if scaling == "block":
        return (m, block_count), (*leading_shape, ceil_div(n, SCALE_BLOCK_SIZE))
    return (m, block_count, 2), (*leading_shape, n, 2)


def _resolve_block_scales(arguments: GroupedArguments, scaling: Scaling) -> Scales:
    scale, per_token_scale = arguments.scale, arguments.per_token_scale
    assert scale
    assert per_token_scale
    x_scale_shape, weight_scale_shape = _get_block_scale_shapes(arguments, scaling)
    match_shape("per_token_scale", per_token_scale, {f"{scaling} scaling": x_scale_shape})
    match_shape("scale", scale, {f"{scaling} scaling": weight_scale_shape})
    if scaling == "block":
        return Scales(scaling, np.ascontiguousarray(per_token_scale.codes), np.ascontiguousarray(scale.codes))

    m, pair_count, _ = x_scale_shape
    x_scale = np.ascontiguousarray(decode(per_token_scale.codes, "e8m0")).reshape(m, 2 * pair_count)
    if not arguments.split_k:
        x_scale = x_scale[:, : ceil_div(arguments.weights.k, MX_BLOCK_SIZE)]
    code_pairs = to_byte_rows(scale.codes).view(np.uint16)[..., 0]
    if not (has_contiguous_rows(code_pairs) or has_contiguous_rows(code_pairs.swapaxes(-1, -2))):
        code_pairs = np.ascontiguousarray(code_pairs)
    return Scales(scaling, x_scale, code_pairs)


def _resolve_channel_scales(arguments: GroupedArguments) -> Scales:
    """Scales per row of x and per column of the weight. Per-tensor scales are broadcast to these."""
    scale = arguments.scale
    assert scale
    m, n = len(arguments.x.codes), arguments.weights.n
    group_count = arguments.group_count
    per_tensor_shapes: dict[str, Shape] = {
        "per-tensor scaling": (group_count,),
        "per-tensor scaling as a column": (group_count, 1),
    }
    is_per_tensor = scale.codes.shape in per_tensor_shapes.values()
    if not is_per_tensor and scale.codes.shape != (group_count, n):
        shapes = {"per-channel scaling": (group_count, n), **per_tensor_shapes}
        if arguments.x.format != "int8":
            _, block_shape = _get_block_scale_shapes(arguments, "block")
            shapes["block scaling, with a matching per_token_scale"] = block_shape
        raise make_shape_error("scale", scale, shapes)
    if arguments.out_format == "int8" and is_per_tensor and n > 1:
        raise InputError(
            f"int8 output requires a scale per channel; pass a scale of shape {(group_count, n)}"
        )

    is_packed = scale.format == "u64"
    if is_packed:
        weight_scale, zero_points = unpack_scale(scale.codes)
    else:
        weight_scale = decode(scale.codes, scale.format)
    weight_scale = weight_scale.reshape(group_count, 1, -1)
    x_scale, x_group_scale = _classify_x_scale(arguments, per_tensor_shapes)

    has_float_bias = arguments.bias is not None and arguments.bias.format != "int32"
    uses_fixpipe = is_packed or (is_per_tensor and x_scale is None and not has_float_bias)
    if uses_fixpipe:
        with np.errstate(all="ignore"):
            if x_group_scale is not None:
                weight_scale = weight_scale * x_group_scale
            weight_scale = truncate_to_19_bits(weight_scale)
    elif x_group_scale is not None and arguments.split_k:
        x_scale = np.broadcast_to(x_group_scale, (group_count, m, 1))
    elif x_group_scale is not None:
        groups = arguments.groups
        x_scale = np.ones((m, 1), np.float32)
        x_scale[: groups.total_size] = x_group_scale[groups.expert_ids, 0].repeat(groups.sizes, axis=0)
    if is_packed and arguments.out_format == "int8":
        zero_points = zero_points.reshape(group_count, 1, n)
        weight_scale = np.concatenate([weight_scale, zero_points], axis=1, dtype=np.float32)
    weight_scale = np.ascontiguousarray(np.broadcast_to(weight_scale, (*weight_scale.shape[:2], n)))
    return Scales("channel", x_scale, weight_scale, uses_fixpipe)


def _classify_x_scale(
    arguments: GroupedArguments, per_tensor_shapes: dict[str, Shape]
) -> tuple[Float32Array | None, Float32Array | None]:
    """`per_token_scale` as (scales per row, None) or (None, scales per group [G, 1, 1])."""
    operand = arguments.per_token_scale
    if operand is None:
        return None, None
    m = len(arguments.x.codes)
    # If a shape is ambiguous, the first interpretation applies.
    if arguments.split_k:
        shapes = {**per_tensor_shapes, "per-token scaling": (arguments.group_count, m)}
    elif arguments.x.format == "int8":
        shapes = {"per-token scaling": (m,)}
    else:
        shapes = {"per-token scaling": (m,), **per_tensor_shapes}
    if match_shape("per_token_scale", operand, shapes) in per_tensor_shapes:
        return None, operand.codes.reshape(-1, 1, 1)
    return operand.codes[..., None], None
