"""torch_npu's SwiGLU operators, alone and between a dequantization and a quantization."""

from typing import NamedTuple

import torch

from aicore_kernels.formats import FORMATS
from aicore_kernels.quantize import SCALED_FORMATS, quantize_rows, swiglu_quantize
from aicore_kernels.torch_api.tensors import DtypeOverride, get_format_name, to_array, to_tensor
from aicore_kernels.torch_api.validation import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    read_axis,
    read_float,
    read_integer,
    read_tensor,
    reject_arguments,
)
from moe_common.errors import InputError

_STATIC, _DYNAMIC = 0, 1
_PLAIN, _CLAMPED_INTERLEAVED, _CLAMPED_HALVES = 0, 1, 2


class _SwigluOptions(NamedTuple):
    is_gate_first: bool = True
    mode: int = _PLAIN
    clamp_limit: float = 0
    alpha: float = 1
    up_bias: float = 0

    def supports_fused_loop(self, x: torch.Tensor) -> bool:
        """Whether `swiglu_quantize` applies, which needs no float32 temporaries."""
        return x.dtype == torch.bfloat16 and self.is_gate_first and self.mode == _PLAIN


def _read_input_rows(x: torch.Tensor, parameter: str, axis: int) -> torch.Tensor:
    """x as [M, 2I], with `axis` last."""
    if x.shape[axis] % 2:
        raise InputError(f"{parameter} has shape {tuple(x.shape)}; axis {axis} must have an even length")
    return x if x.ndim == 2 and axis == 1 else x.movedim(axis, -1).unsqueeze(0).flatten(0, -2)


def _compute_swiglu(values: torch.Tensor, options: _SwigluOptions) -> torch.Tensor:
    """float32 [M, 2I] -> [M, I]."""
    if options.mode == _CLAMPED_INTERLEAVED:
        gate, up = values[:, 0::2], values[:, 1::2]
    else:
        halves = values.tensor_split(2, dim=1)
        gate, up = halves if options.is_gate_first else reversed(halves)
    if options.mode == _PLAIN:
        return torch.nn.functional.silu(gate).mul_(up)
    gate = gate.clamp(max=options.clamp_limit)
    up = up.clamp(-options.clamp_limit, options.clamp_limit)
    return gate * torch.sigmoid(options.alpha * gate) * (up + options.up_bias)


def npu_swiglu(self: torch.Tensor, dim: int | None = -1) -> torch.Tensor:
    """silu(first half) * second half of axis `dim`, computed in float32 and returned in the input's dtype."""
    x = read_tensor(self, "self", FLOAT_DTYPES)
    axis = read_axis(dim, "dim", x)
    rows, options = _read_input_rows(x, "self", axis), _SwigluOptions()
    if options.supports_fused_loop(rows):
        y = to_tensor(swiglu_quantize(to_array(rows)[0], "bf16", "none")[0], "bf16")
    else:
        y = _compute_swiglu(rows.float(), options).to(x.dtype)
    if rows is x:
        return y
    return y.reshape(*x.shape[:axis], *x.shape[axis + 1 :], y.shape[1]).movedim(-1, axis).contiguous()


def _read_group_sizes(group_index: torch.Tensor, row_count: int) -> torch.Tensor:
    group_sizes = read_tensor(group_index, "group_index", INDEX_DTYPES, ("G",))
    if (group_sizes < 0).any() or group_sizes.sum() > row_count:
        raise InputError(
            f"group_index is {group_sizes.numpy()}; pass row counts whose total is at most {row_count}"
        )
    return group_sizes


def _expand_to_rows(
    tensor: torch.Tensor, parameter: str, width: int, group_sizes: torch.Tensor | None
) -> torch.Tensor:
    """Values per group, [G, width] or [G, 1], or for all groups, [width], as float32 to broadcast to rows."""
    group_count = 1 if group_sizes is None else len(group_sizes)
    shapes = (group_count, width), (width,), (group_count, 1), (group_count,)
    values = read_tensor(tensor, parameter, FLOAT_DTYPES, *shapes).float()
    if group_sizes is None or values.shape == (width,):
        return values
    return (values if values.ndim == 2 else values[:, None]).repeat_interleave(group_sizes, dim=0)


def _dequantize_rows(
    rows: torch.Tensor,
    weight_scale: torch.Tensor | None,
    activation_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    group_sizes: torch.Tensor | None,
) -> torch.Tensor:
    """The int32 `rows` [M, 2I] that belong to a group, as float32."""
    row_count, width = rows.shape
    if weight_scale is None:
        raise InputError("int32 x requires weight_scale")
    if group_sizes is not None:
        reject_arguments("with group_index", bias=bias)
        rows = rows[: int(group_sizes.sum())]
    if bias is not None:
        bias = read_tensor(bias, "bias", (torch.int32, *FLOAT_DTYPES), (width,), (1, width))
    values = (rows + bias if bias is not None and bias.dtype == torch.int32 else rows).float()
    values *= _expand_to_rows(weight_scale, "weight_scale", width, group_sizes)
    if activation_scale is not None:
        row_scales = read_tensor(activation_scale, "activation_scale", (torch.float32,)).reshape(-1, 1)
        if len(row_scales) != row_count:
            raise InputError(f"activation_scale has {len(row_scales)} values; x has {row_count} rows")
        values *= row_scales[: len(values)]
    return values + bias if bias is not None and bias.dtype != torch.int32 else values


def _quantize_output(
    values: torch.Tensor,
    format_name: str,
    is_dynamic: bool,
    quant_scale: torch.Tensor | None,
    quant_offset: torch.Tensor | None,
    group_sizes: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """float32 `values` [M, I], which are overwritten -> (codes [M, I], scales [M])."""
    if quant_scale is not None:
        factors = _expand_to_rows(quant_scale, "quant_scale", values.shape[1], group_sizes)
        values = values.mul_(factors) if is_dynamic else values.div_(factors)
    if is_dynamic:
        codes, scales = quantize_rows(values.numpy(), format_name, "channel")
        return to_tensor(codes, format_name), torch.from_numpy(scales)
    if format_name != "int8":
        raise InputError(f"dst_type {format_name} requires quant_mode=1; static quantization gives int8")
    if quant_offset is not None:
        values += _expand_to_rows(quant_offset, "quant_offset", values.shape[1], group_sizes)
    return values.nan_to_num_().round_().clamp_(-128, 127).to(torch.int8), values.new_zeros(len(values))


def _read_output_format(dst_type: DtypeOverride) -> str:
    format_name = "int8" if dst_type is None else get_format_name(dst_type, "dst_type")
    if format_name not in SCALED_FORMATS["channel"] or FORMATS[format_name].bits != 8:
        raise InputError(f"dst_type {format_name} is not supported; choose int8, fp8 or HiFloat8")
    return format_name


def _pad_rows(tensor: torch.Tensor, row_count: int) -> torch.Tensor:
    if len(tensor) == row_count:
        return tensor
    return torch.cat([tensor, tensor.new_zeros((row_count - len(tensor), *tensor.shape[1:]))])


def npu_dequant_swiglu_quant(
    x: torch.Tensor,
    *,
    weight_scale: torch.Tensor | None = None,
    activation_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    quant_scale: torch.Tensor | None = None,
    quant_offset: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    activate_left: bool | None = False,
    quant_mode: int | None = 0,
    dst_type: DtypeOverride = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int | None = 0,
    clamp_limit: float | None = 7.0,
    glu_alpha: float | None = 1.702,
    glu_bias: float | None = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dequantize int32 x [..., 2I], apply SwiGLU and quantize -> (codes [..., I], float32 scales [...]).

    Float x is not dequantized. The gate is the second half unless `activate_left`. `group_index` [G] holds
    row counts, which select rows of `weight_scale`, `quant_scale` and `quant_offset`; later rows give zeros.
    `quant_mode` 1 multiplies by `quant_scale` and scales each row; 0 divides by it and adds `quant_offset`.
    `swiglu_mode` 1 (interleaved columns) and 2 (halves) clamp, and apply `glu_alpha` and `glu_bias`.
    """
    x = read_tensor(x, "x", (torch.int32, *FLOAT_DTYPES))
    if read_axis(activate_dim, "activate_dim", x) != x.ndim - 1:
        raise InputError(f"activate_dim={activate_dim} is not supported; use the last axis")
    rows = _read_input_rows(x, "x", x.ndim - 1)
    row_count, format_name = len(rows), _read_output_format(dst_type)
    read_integer(round_mode, "round_mode", 0, (0,))
    is_dynamic = read_integer(quant_mode, "quant_mode", _STATIC, (_STATIC, _DYNAMIC)) == _DYNAMIC
    if is_dynamic:
        reject_arguments("with quant_mode=1", quant_offset=quant_offset)
    options = _SwigluOptions(
        is_gate_first=bool(activate_left),
        mode=read_integer(
            swiglu_mode, "swiglu_mode", _PLAIN, (_PLAIN, _CLAMPED_INTERLEAVED, _CLAMPED_HALVES)
        ),
        clamp_limit=read_float(clamp_limit, "clamp_limit", 7.0),
        alpha=read_float(glu_alpha, "glu_alpha", 1.702),
        up_bias=read_float(glu_bias, "glu_bias", 1.0),
    )
    group_sizes = None if group_index is None else _read_group_sizes(group_index, row_count)
    if x.dtype == torch.int32:
        rows = _dequantize_rows(rows, weight_scale, activation_scale, bias, group_sizes)
    else:
        reject_arguments(f"with {x.dtype} x", activation_scale=activation_scale, bias=bias)
        rows = rows if group_sizes is None else rows[: int(group_sizes.sum())]

    if is_dynamic and quant_scale is None and options.supports_fused_loop(rows):
        code_array, scale_array = swiglu_quantize(to_array(rows)[0], format_name, "channel")
        codes, scales = to_tensor(code_array, format_name), torch.from_numpy(scale_array)
    else:
        values = _compute_swiglu(rows.float(), options)
        codes, scales = _quantize_output(
            values, format_name, is_dynamic, quant_scale, quant_offset, group_sizes
        )
    codes, scales = _pad_rows(codes, row_count), _pad_rows(scales, row_count)
    return codes.view(*x.shape[:-1], codes.shape[1]), scales.view(x.shape[:-1])
