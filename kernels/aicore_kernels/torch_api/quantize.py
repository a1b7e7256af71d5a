"""torch_npu's quantizers on CPU tensors, and helpers that build a grouped matmul's operands for a mode."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS, decode, pack_nibbles, unpack_nibbles
from aicore_kernels.matmul.codegen.compensation import COMPENSATED_X_OFFSET
from aicore_kernels.modes import MX_BLOCK_SIZE, QUANT_MODES, SCALE_BLOCK_SIZE, QuantMode
from aicore_kernels.quantize import Quantized, quantize_blocks, quantize_rows, quantize_weights
from aicore_kernels.torch_api.tensors import (
    FORMAT_TAGS,
    INT4_TYPES,
    float4_e2m1fn_x2,
    float8_e8m0fnu,
    get_format_name,
    require_cpu_tensor,
    require_integers,
    to_array,
    to_tensor,
)
from aicore_kernels.torch_api.validation import FLOAT_DTYPES, read_axis, reject_arguments
from aicore_kernels.torch_api.weight_formats import NIBBLES_PER_WORD
from aicore_kernels.write_out import pack_scale
from moe_common.arrays import Float32Array
from moe_common.errors import InputError, check_choice

DtypeOrTag: TypeAlias = torch.dtype | int


def _check_float_tensor(tensor: torch.Tensor, parameter: str, min_rank: int = 1, max_rank: int = 8) -> None:
    require_cpu_tensor(tensor, parameter)
    if tensor.dtype not in FLOAT_DTYPES or not min_rank <= tensor.ndim <= max_rank:
        ranks = f"{min_rank} to {max_rank}" if min_rank < max_rank else min_rank
        raise InputError(
            f"{parameter} is {tensor.dtype} {tuple(tensor.shape)}; "
            f"give float32, float16 or bfloat16 with {ranks} axes"
        )


def _read_values(tensor: torch.Tensor, parameter: str, min_rank: int = 1, max_rank: int = 8) -> NDArray[Any]:
    """A float tensor as the quantizers take it: float32, or bf16 as uint16."""
    _check_float_tensor(tensor, parameter, min_rank, max_rank)
    values, _ = to_array(tensor.float() if tensor.dtype == torch.float16 else tensor)
    return values


def _read_float32(tensor: torch.Tensor, parameter: str) -> Float32Array:
    _check_float_tensor(tensor, parameter)
    return tensor.detach().float().numpy()


def _flatten_to_rows(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def _check_round_mode(round_mode: str, format_name: str) -> None:
    """Each format has one rounding mode. HiFloat8's is ties away from zero: "round" in torch_npu."""
    supported_modes = ("rint", "round") if FORMATS[format_name].ties_away else ("rint",)
    if round_mode not in supported_modes:
        raise InputError(f"round_mode={round_mode!r} is not supported for {format_name}; use 'rint'")


def _read_group_sizes(group_index: torch.Tensor, row_count: int) -> NDArray[Any]:
    group_ends = group_index.numpy()
    if group_ends.ndim != 1 or group_ends.dtype.kind != "i" or group_ends[-1:].tolist() != [row_count]:
        raise InputError(
            f"group_index is {group_ends}; give each group's last row + 1, ending at {row_count}"
        )
    sizes = np.diff(group_ends, prepend=0)
    if (sizes < 0).any():
        raise InputError(f"group_index decreases at index {np.argmax(sizes < 0)}; give cumulative row counts")
    return sizes


def _apply_smooth_scales(
    x: torch.Tensor, smooth_scales: torch.Tensor, group_index: torch.Tensor | None
) -> Float32Array:
    """x [..., K] times `smooth_scales`, as rows [M, K]."""
    factors = _read_float32(smooth_scales, "smooth_scales")
    rows = _flatten_to_rows(_read_float32(x, "input"))
    group_shape = () if group_index is None else group_index.shape[:1]
    expected_shape = (*group_shape, x.shape[-1])
    if factors.shape != expected_shape:
        raise InputError(f"smooth_scales is {factors.shape}; give {expected_shape}")
    if group_index is not None:
        factors = factors.repeat(_read_group_sizes(group_index, len(rows)), axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(rows * factors)


def npu_dynamic_quant(
    input: torch.Tensor,  # noqa: A002
    *,
    smooth_scales: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    dst_type: DtypeOrTag | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize [..., K] to int8 (default), int4, fp8 or HiFloat8 -> (codes, float32 scales [...]).

    int4 codes are int32 [..., K/8]. "pertensor" returns one scale, [1]. "perchannel" scales the columns of
    [..., M, K] instead of its rows, with smooth_scales [M].
    The input is first multiplied by smooth_scales: [K], or [groups, K] with cumulative sizes in group_index.
    """
    dst_type = torch.int8 if dst_type is None else dst_type
    format_name = "int4" if dst_type in INT4_TYPES else get_format_name(dst_type, "dst_type")
    check_choice("quant_mode", quant_mode, ("pertoken", "pertensor", "perchannel"))
    is_per_channel = quant_mode == "perchannel"
    _check_float_tensor(input, "input", min_rank=2 if is_per_channel else 1)
    if format_name == "int4" and (is_per_channel or input.shape[-1] % NIBBLES_PER_WORD):
        raise InputError(
            f"input is {tuple(input.shape)} with quant_mode={quant_mode!r}; int4 requires a last axis that "
            f"is a multiple of {NIBBLES_PER_WORD}, and 'pertoken' or 'pertensor'"
        )
    if is_per_channel:
        reject_arguments("with quant_mode='perchannel'", group_index=group_index)
        column_codes, column_scales = npu_dynamic_quant(
            input.mT, smooth_scales=smooth_scales, dst_type=dst_type, dst_type_max=dst_type_max
        )
        return column_codes.mT.contiguous(), column_scales
    rows = _flatten_to_rows(_read_values(input, "input"))
    if group_index is not None:
        require_cpu_tensor(group_index, "group_index")
        if smooth_scales is None:
            raise InputError("group_index requires smooth_scales, whose rows it selects")
    if smooth_scales is not None:
        rows = _apply_smooth_scales(input, smooth_scales, group_index)
    scale_shape = tuple(input.shape[:-1])
    if quant_mode == "pertensor":
        rows = rows.reshape(1, -1)
        scale_shape = (1,)
    peak = dst_type_max or FORMATS[format_name].max_value
    codes, scales = quantize_rows(rows, format_name, "channel", peak=peak)
    if format_name == "int4":
        codes, format_name = codes.view(np.int32), "int32"
        codes = codes.reshape(*input.shape[:-1], input.shape[-1] // NIBBLES_PER_WORD)
    else:
        codes = codes.reshape(input.shape)
    return to_tensor(codes, format_name), torch.from_numpy(scales).reshape(scale_shape)


def npu_dynamic_block_quant(
    x: torch.Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: DtypeOrTag = 1,
    row_block_size: int = 1,
    col_block_size: int = SCALE_BLOCK_SIZE,
    dst_type_max: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize [A, B] or [G, A, B] by blocks to int8 (default), fp8 or HiFloat8 -> (codes, float32 scales).

    A block's largest magnitude becomes `dst_type_max`, or the format's largest value if that is 0. NaN and
    infinity do not affect the scale: NaN becomes 0, and infinity saturates.
    """
    format_name = get_format_name(dst_type, "dst_type")
    values = _read_values(x, "x", min_rank=2, max_rank=3)
    _check_round_mode(round_mode, format_name)
    require_integers(row_block_size=row_block_size, col_block_size=col_block_size)
    if min_scale:
        raise InputError(f"min_scale={min_scale} is not supported; use 0")
    matrices = values if x.ndim == 3 else values[None]
    peak = dst_type_max or FORMATS[format_name].max_value
    codes, scales = quantize_blocks(matrices, format_name, row_block_size, col_block_size, peak=peak)
    if x.ndim == 2:
        codes, scales = codes[0], scales[0]
    return to_tensor(codes, format_name), torch.from_numpy(scales)


def npu_dynamic_mx_quant(
    input: torch.Tensor,  # noqa: A002
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: DtypeOrTag = float4_e2m1fn_x2,
    block_size: int = MX_BLOCK_SIZE,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize along `axis` in blocks of 32 to fp4 (default) or fp8 -> (codes, e8m0 scales as uint8).

    fp4 is packed along the last axis.
    In the scales, `axis` shrinks to cdiv(size, 64) and a last axis of 2 is added.
    """
    format_name = get_format_name(dst_type, "dst_type")
    values = _read_values(input, "input")
    _check_round_mode(round_mode, format_name)
    if block_size != MX_BLOCK_SIZE:
        raise InputError(
            f"block_size={block_size} is not supported; the grouped matmul takes {MX_BLOCK_SIZE}"
        )
    if dst_type_max or max_low_bound:
        raise InputError(f"{dst_type_max=} with {max_low_bound=} is not supported for MX; leave both at 0")
    require_integers(axis=axis)
    axis = read_axis(axis, "axis", input)
    transposed = np.moveaxis(values, axis, -1)
    *batch_shape, axis_length = transposed.shape
    rows = _flatten_to_rows(transposed)
    # `quantize_rows` packs fp4 along `axis`, and the result is packed along the last axis.
    needs_repacking = FORMATS[format_name].bits == 4 and axis != input.ndim - 1
    if needs_repacking:
        rows = np.pad(rows, [(0, 0), (0, axis_length % 2)])
    codes, scales = quantize_rows(rows, format_name, "mx", mx_algorithm=scale_alg or 0)
    assert scales is not None
    if needs_repacking:
        codes = unpack_nibbles(codes)[:, :axis_length]
    codes = np.ascontiguousarray(np.moveaxis(codes.reshape(*batch_shape, codes.shape[1]), -1, axis))
    scales = np.ascontiguousarray(np.moveaxis(scales.reshape(*batch_shape, *scales.shape[1:]), -2, axis))
    if needs_repacking:
        codes = pack_nibbles(codes)
    return to_tensor(codes, format_name), torch.from_numpy(scales)


def npu_trans_quant_param(
    scale: torch.Tensor, offset: torch.Tensor | None = None, round_mode: int = 0
) -> torch.Tensor:
    """Pack float32 scales and offsets into the Fixpipe's int64 words.

    round_mode 0 truncates a scale to 19 bits; 1 rounds it to the nearest, ties to even.
    """
    scales = _read_float32(scale, "scale")
    offsets = np.zeros((), np.float32) if offset is None else _read_float32(offset, "offset")
    if 1 not in (scales.size, offsets.size) and scales.shape != offsets.shape:
        raise InputError(
            f"scale is {scales.shape} and offset {offsets.shape}; give equal shapes, or a single value"
        )
    if round_mode not in (0, 1):
        raise InputError(f"round_mode={round_mode} is unknown; choose 0 (truncate) or 1 (nearest)")
    if round_mode:
        bits = scales.view(np.uint32)
        rounded = (bits + 0xFFF + (bits >> 13 & 1)).view(np.float32)
        scales = np.where(np.isfinite(scales), rounded, scales)
    return torch.from_numpy(pack_scale(scales, offsets).view(np.int64))


class ModeOperand(NamedTuple):
    """One operand of `npu_grouped_matmul([x.codes], [w.codes], **x.arguments, **w.arguments, ...)`."""

    codes: torch.Tensor
    scale: torch.Tensor | None
    arguments: dict[str, Any]
    """The keyword arguments that accompany the codes: the scale, any dtype tags and the bias of int4."""


def _get_quant_mode(quant: str) -> QuantMode:
    check_choice("quant mode", quant, QUANT_MODES)
    return QUANT_MODES[quant]


def _build_operand(
    quantized: Quantized, format_name: str, mode: QuantMode, *, tag_keyword: str, scale_keyword: str
) -> ModeOperand:
    codes, scales = quantized
    scale = None if scales is None else torch.from_numpy(scales)
    arguments: dict[str, Any] = {} if scale is None else {scale_keyword: [scale]}
    if format_name in FORMAT_TAGS:
        arguments[tag_keyword] = FORMAT_TAGS[format_name]
    if mode.scaling == "mx":
        arguments[f"{scale_keyword}_dtype"] = float8_e8m0fnu
    return ModeOperand(to_tensor(codes, format_name), scale, arguments)


def quantize_input(x: torch.Tensor, quant: str) -> ModeOperand:
    """x [M, K] as `npu_grouped_matmul` takes it in a `--quant` mode."""
    mode = _get_quant_mode(quant)
    values = _read_values(x, "x", min_rank=2, max_rank=2)
    quantized = quantize_rows(values, mode.activation_format, mode.scaling)
    return _build_operand(
        quantized, mode.activation_format, mode, tag_keyword="x_dtype", scale_keyword="per_token_scale"
    )


def quantize_weight(weight: torch.Tensor, quant: str) -> ModeOperand:
    """Weights [G, K, N] as `npu_grouped_matmul` takes them in a `--quant` mode, in its stored order."""
    mode = _get_quant_mode(quant)
    values = _read_values(weight, "weight", min_rank=3, max_rank=3)
    if mode.weight_format == "int4":
        return _quantize_int4_weight(values)
    operand = _build_operand(
        quantize_weights(values, mode.weight_format, mode.scaling),
        mode.weight_format,
        mode,
        tag_keyword="weight_dtype",
        scale_keyword="scale",
    )
    if mode.weight_bits < mode.activation_bits:
        arguments = {"antiquant_scale": [operand.scale], "weight_dtype": operand.arguments["weight_dtype"]}
        return operand._replace(arguments=arguments)
    return operand


def _quantize_int4_weight(values: NDArray[Any]) -> ModeOperand:
    """int32 codes [G, K, N/8], with int64 scale words [G, 1, N] and the compensation bias [G, N]."""
    if values.shape[2] % NIBBLES_PER_WORD:
        raise InputError(f"weight has N={values.shape[2]}; int4 requires a multiple of {NIBBLES_PER_WORD}")
    codes, scales = quantize_weights(values, "int4", "channel")
    assert scales is not None
    column_sums = np.stack([decode(matrix, "int4").sum(axis=0) for matrix in codes])
    bias = torch.from_numpy(COMPENSATED_X_OFFSET * column_sums * scales)
    scale = torch.from_numpy(scales.view(np.uint32).astype(np.int64)[:, None])
    return ModeOperand(torch.from_numpy(codes).view(torch.int32), scale, {"scale": [scale], "bias": [bias]})
