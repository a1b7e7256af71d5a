"""Validates the arguments of a grouped matmul and converts them to the operands of the kernels."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS, decode
from aicore_kernels.matmul.arguments import GroupedArguments, check_types, match_shape
from aicore_kernels.matmul.codegen.epilogue import ACTIVATIONS
from aicore_kernels.matmul.mixed_width import resolve_mixed_width_scales
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.matmul.scales import Scales, has_per_tensor_scale, resolve_scales, slice_group_scales
from aicore_kernels.matmul.weights import Weights, has_contiguous_rows, to_byte_rows, transpose_to_byte_rows
from aicore_kernels.modes import Scaling
from moe_common.errors import InputError


@dataclass(frozen=True)
class GroupedCall:
    """A validated call."""

    arguments: GroupedArguments
    scaling: Scaling
    matmuls: list[MatmulOperands | None]
    """Split-M has one matmul. Split-K has one per group, which is None if the group's K is 0."""

    def replace_out_format(self, out_format: str) -> "GroupedCall":
        """For fused operators, which use a wider product than `check_types` lets a caller request."""
        matmuls = [operands and replace(operands, out_format=out_format) for operands in self.matmuls]
        return GroupedCall(replace(self.arguments, out_format=out_format), self.scaling, matmuls)

    def allocate_output(self) -> NDArray[Any]:
        """[1, M, N] for split-M, [groups, M, N] for split-K. Cells that no tile writes are zero."""
        arguments = self.arguments
        shape = (len(self.matmuls), len(arguments.x.codes), arguments.weights.n)
        out = np.empty(shape, FORMATS[arguments.out_format].storage)
        if arguments.split_k:
            out[arguments.groups.sizes == 0] = 0
        else:
            out[0, arguments.groups.total_size :] = 0
        return out


def resolve_call(arguments: GroupedArguments) -> GroupedCall:
    check_types(arguments)
    is_mixed_width = FORMATS[arguments.weights.format].bits < FORMATS[arguments.x.format].bits
    scales = resolve_mixed_width_scales(arguments) if is_mixed_width else resolve_scales(arguments)
    if arguments.act_type:
        _check_activation(arguments, scales)
    if arguments.split_k:
        return GroupedCall(arguments, scales.scaling, _build_split_k_operands(arguments, scales))
    operands = MatmulOperands(
        x=to_byte_rows(arguments.x.codes),
        x_format=arguments.x.format,
        weights=arguments.weights,
        scaling=scales.scaling,
        x_scale=scales.x_scale,
        weight_scale=scales.weight_scale,
        bias=_resolve_bias(arguments),
        activation=ACTIVATIONS[arguments.act_type],
        out_format=arguments.out_format,
        clamp_fp16=scales.uses_fixpipe and arguments.x.format == "int8",
        group_scale=scales.group_scale,
        group_offset=scales.group_offset,
        is_compensated=arguments.x.format == "int8" and is_mixed_width,
    )
    return GroupedCall(arguments, scales.scaling, [operands])


def _check_activation(arguments: GroupedArguments, scales: Scales) -> None:
    act_type = arguments.act_type
    if act_type not in ACTIVATIONS:
        choices = ", ".join(f"{code} ({name})" for code, name in ACTIVATIONS.items())
        raise InputError(f"act_type={act_type} is not supported; choose from {choices}")
    if (
        (arguments.x.format, arguments.weights.format) != ("int8", "int8")
        or scales.scaling != "channel"
        or scales.uses_fixpipe
        or has_per_tensor_scale(arguments)
    ):
        raise InputError(
            f"act_type={act_type} requires int8 inputs, a float scale per channel and fp16 or bf16 output"
        )


def _resolve_bias(arguments: GroupedArguments) -> NDArray[Any] | None:
    """int32 or float32 [G, N]."""
    bias = arguments.bias
    if bias is None:
        return None
    match_shape("bias", bias, {"a bias": (arguments.group_count, arguments.weights.n)})
    return np.ascontiguousarray(bias.codes if bias.format == "int32" else decode(bias.codes, bias.format))


def _build_split_k_operands(arguments: GroupedArguments, scales: Scales) -> list[MatmulOperands | None]:
    x, weights, groups = arguments.x, arguments.weights, arguments.groups
    x_bytes = (
        to_byte_rows(x.codes) if has_contiguous_rows(x.codes) else transpose_to_byte_rows(x.codes, x.format)
    )
    element_bytes = x.codes.itemsize
    matmuls: list[MatmulOperands | None] = []
    for group_index, (k0, k) in enumerate(zip(groups.offsets.tolist(), groups.sizes.tolist(), strict=True)):
        if k == 0:
            matmuls.append(None)
            continue
        x_scale, weight_scale = slice_group_scales(scales, group_index, k0, k)
        operands = MatmulOperands(
            x=x_bytes[:, k0 * element_bytes : (k0 + k) * element_bytes],
            x_format=x.format,
            weights=Weights(weights.data[:, k0 : k0 + k], "kn", weights.format, k, weights.n),
            scaling=scales.scaling,
            x_scale=x_scale,
            weight_scale=weight_scale,
            out_format=arguments.out_format,
        )
        matmuls.append(operands)
    return matmuls
