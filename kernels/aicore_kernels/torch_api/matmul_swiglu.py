"""torch_npu's fused grouped matmul, SwiGLU and quantization, with no rounding to 16 bits between them."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.grouped_call import GroupedCall
from aicore_kernels.quantize import SCALED_FORMATS
from aicore_kernels.torch_api.activation import npu_swiglu
from aicore_kernels.torch_api.matmul import (
    SPLIT_M,
    OptionalTensors,
    compute_in_process,
    read_tensor_list,
    run_grouped_matmul,
)
from aicore_kernels.torch_api.quantize import npu_dynamic_mx_quant, npu_dynamic_quant
from aicore_kernels.torch_api.tensors import DtypeOverride, get_format_name, require_cpu_tensor
from aicore_kernels.torch_api.weight_formats import ACL_FORMAT_FRACTAL_NZ, get_npu_format
from aicore_kernels.torch_api.weights import PackedWeight, get_weight_format
from moe_common.errors import InputError

# Values of dequant_mode. quant_mode is PER_CHANNEL, which for the output means per token, or MX.
PER_CHANNEL, PER_GROUP, MX = range(3)
_INT8_SCALAR_TYPE = 1


def npu_grouped_matmul_swiglu_quant(
    x: torch.Tensor,
    weight: torch.Tensor | PackedWeight,
    group_list: torch.Tensor,
    weight_scale: torch.Tensor,
    x_scale: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """W8A8 or W4A8 -> (int8 codes [M, N/2], float32 scales [M], an unused float32 scalar).

    `group_list` has cumulative sizes. `bias` is the compensation of int4 weights.
    """
    if offset is not None:
        raise InputError("offset is not supported; omit it")
    require_cpu_tensor(weight_scale, "weight_scale")
    codes, scales = npu_grouped_matmul_swiglu_quant_v2(
        x,
        [weight],
        [weight_scale],
        x_scale,
        group_list,
        weight_assist_matrix=None if bias is None else [bias],
        dequant_mode=PER_GROUP if weight_scale.ndim == 3 else PER_CHANNEL,
    )
    return codes, scales, torch.zeros((), dtype=torch.float32)


def npu_grouped_matmul_swiglu_quant_v2(
    x: torch.Tensor,
    weight: Sequence[torch.Tensor | PackedWeight],
    weight_scale: Sequence[torch.Tensor],
    x_scale: torch.Tensor,
    group_list: torch.Tensor,
    *,
    smooth_scale: torch.Tensor | None = None,
    weight_assist_matrix: OptionalTensors = None,
    bias: torch.Tensor | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: DtypeOverride = 0,
    quant_mode: int | None = 0,
    quant_dtype: DtypeOverride = _INT8_SCALAR_TYPE,
    group_list_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    x_dtype: DtypeOverride = None,
    weight_dtype: DtypeOverride = None,
    weight_scale_dtype: DtypeOverride = None,
    x_scale_dtype: DtypeOverride = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize silu(C[:, :N/2]) * C[:, N/2:], where C [M, N] is the grouped matmul in fp32.

    Returns int8 codes [M, N/2] and float32 scales [M]; in MX mode, `quant_dtype` codes and e8m0 scales
    [M, cdiv(N/2, 64), 2]. `weight_assist_matrix` is the compensation bias of int4 weights.
    """
    if smooth_scale is not None or bias is not None:
        raise InputError("smooth_scale and bias are not supported; omit them")
    quant_dtype = _INT8_SCALAR_TYPE if quant_dtype is None else quant_dtype
    _check_modes(dequant_mode or 0, dequant_dtype, quant_mode or 0, quant_dtype)
    require_cpu_tensor(x, "x")
    require_cpu_tensor(group_list, "group_list")
    weights = [_merge_fractal_axes(tensor) for tensor in read_tensor_list("weight", weight)]
    scales = read_tensor_list("weight_scale", weight_scale)
    scales = [scale.float() if scale.dtype == torch.float16 else scale for scale in scales]
    is_mixed_mx = dequant_mode == MX and _has_narrower_weight(x, x_dtype, weights, weight_dtype)

    def compute_fp32_output(
        call: GroupedCall, weight_transposed: bool, tokens_per_expert: int
    ) -> NDArray[Any]:
        _check_call(call, dequant_mode or 0)
        return compute_in_process(call.replace_out_format("fp32"), weight_transposed, tokens_per_expert)

    (product,) = run_grouped_matmul(
        compute_fp32_output,
        [x],
        weights,
        bias=weight_assist_matrix,
        scale=None if is_mixed_mx else scales,
        antiquant_scale=scales if is_mixed_mx else None,
        per_token_scale=[x_scale],
        group_list=group_list,
        split_item=2,
        group_type=SPLIT_M,
        group_list_type=group_list_type,
        tuning_config=tuning_config,
        output_dtype=torch.bfloat16,  # every mode accepts it
        x_dtype=x_dtype,
        weight_dtype=weight_dtype,
        scale_dtype=weight_scale_dtype,
        per_token_scale_dtype=x_scale_dtype,
    )
    activations = npu_swiglu(product)
    if quant_mode == MX:
        codes, scale_codes = npu_dynamic_mx_quant(activations, dst_type=quant_dtype)
        if get_format_name(quant_dtype, "quant_dtype") == "e2m1":  # this operator returns torch's own dtypes
            codes = codes.view(torch.float4_e2m1fn_x2)
        return codes, scale_codes.view(torch.float8_e8m0fnu)
    return npu_dynamic_quant(activations)


def _check_modes(
    dequant_mode: int, dequant_dtype: DtypeOverride, quant_mode: int, quant_dtype: torch.dtype | int
) -> None:
    if (dequant_mode, quant_mode) not in ((PER_CHANNEL, PER_CHANNEL), (PER_GROUP, PER_CHANNEL), (MX, MX)):
        raise InputError(
            f"{dequant_mode=} with {quant_mode=} is not supported; use 0 (per channel) or 1 (per group) "
            "with 0, or 2 with 2 (MX)"
        )
    if dequant_dtype and get_format_name(dequant_dtype, "dequant_dtype") != "fp32":
        raise InputError(f"{dequant_dtype=} is not supported; use torch.float32")
    if get_format_name(quant_dtype, "quant_dtype") not in (
        SCALED_FORMATS["mx"] if quant_mode == MX else ["int8"]
    ):
        raise InputError(
            f"{quant_dtype=} does not match {quant_mode=}; use int8 with 0, and fp8 or fp4 with 2"
        )


def _check_call(call: GroupedCall, dequant_mode: int) -> None:
    """The operands, which are valid for a grouped matmul, must also be those of `dequant_mode`."""
    arguments = call.arguments
    is_int4 = arguments.weights.format == "int4"
    if call.scaling == "mx":
        expected_mode = MX
    elif arguments.x.format == "int8" and arguments.scale and arguments.scale.codes.ndim > 1:
        expected_mode = PER_GROUP if arguments.scale.codes.ndim == 3 else PER_CHANNEL
    else:
        raise InputError(
            f"{arguments.x.format} x with this weight_scale is not supported; pass int8 with scales per "
            "channel or per group, or fp8 or fp4 with e8m0 scales"
        )
    has_one_group = is_int4 and arguments.scale is not None and arguments.scale.codes.shape[1] == 1
    if dequant_mode != expected_mode and not (has_one_group and dequant_mode == PER_CHANNEL):
        raise InputError(f"{dequant_mode=} does not match weight_scale; pass dequant_mode={expected_mode}")
    if arguments.bias and not is_int4:
        raise InputError("a compensation bias (weight_assist_matrix) requires int4 weights; omit it")
    if arguments.weights.n % 2:
        raise InputError(f"weight has N={arguments.weights.n}; N must be even: gate columns, then up columns")


def _has_narrower_weight(
    x: torch.Tensor,
    x_dtype: DtypeOverride,
    weights: list[torch.Tensor | PackedWeight],
    weight_dtype: DtypeOverride,
) -> bool:
    x_format = get_format_name(x.dtype if x_dtype is None else x_dtype, "x")
    return any(
        FORMATS[get_weight_format(tensor, weight_dtype, x_format)].bits < FORMATS[x_format].bits
        for tensor in weights
    )


def _merge_fractal_axes(weight: torch.Tensor | PackedWeight) -> torch.Tensor | PackedWeight:
    """An NZ weight [G, K, N] may be passed as a view shaped like its fractals, [G, N/c, K/16, 16, c]."""
    if (
        isinstance(weight, PackedWeight)
        or weight.ndim != 5
        or get_npu_format(weight) != ACL_FORMAT_FRACTAL_NZ
    ):
        return weight
    expert_count, column_blocks, row_blocks, block_height, block_width = weight.shape
    return weight.reshape(expert_count, row_blocks * block_height, column_blocks * block_width)
