"""An MoE layer as vllm-ascend and SGLang call it, from checkpoint weights to the combined output.

vllm-ascend calls through `torch_npu` and SGLang through `torch.ops.npu`, so `install_as_torch_npu()` must run
first. vllm-ascend's own builds of an operator are replaced by torch_npu's.
"""

from importlib import import_module
from typing import NamedTuple

import torch

from aicore_kernels.torch_api import float4_e2m1fn_x2, float8_e8m0fnu, npu_dynamic_mx_quant

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
FRACTAL_NZ = 29
INT4_GROUP_SIZE = 128
ROUTING_QUANT_MODES = {
    "bf16": -1,
    "w4a16": -1,
    "w8a8": 1,
    "w4a8": 1,
    "w4a8-group": 1,
    "mxfp8": 3,
    "w4a8-mx": 3,
}
"""`quant_mode` of `npu_moe_init_routing_v2`, by mode. Only SGLang has "w4a8-group"."""


class CheckpointWeight(NamedTuple):
    codes: torch.Tensor
    """[G, N, K]. int4 is unpacked, as int8; fp4 is uint8 [G, N, K/2]."""
    scale: torch.Tensor | None
    """[G, N, groups along K]: bf16, or e8m0 as uint8."""


class Projection(NamedTuple):
    weight: torch.nn.Parameter
    arguments: dict
    """The keyword arguments of `npu_grouped_matmul` that accompany the weight."""


class Layer(NamedTuple):
    mode: str
    gate_up: Projection
    down: Projection


def quantize_checkpoint_weight(weight, mode):
    """Round float32 `weight` [G, N, K] to nearest."""
    if mode == "bf16":
        return CheckpointWeight(weight.to(BF16), None)
    if mode in ("mxfp8", "w4a8-mx"):
        codes, scale = npu_dynamic_mx_quant(weight, dst_type=FP8 if mode == "mxfp8" else float4_e2m1fn_x2)
        return CheckpointWeight(codes, scale.flatten(2))
    max_code = 127 if mode == "w8a8" else 7
    groups = weight.unflatten(
        2, (-1, INT4_GROUP_SIZE if mode in ("w4a16", "w4a8-group") else weight.shape[2])
    )
    scale = (groups.abs().amax(3) / max_code).to(BF16)
    codes = (groups / scale[..., None]).round().clamp(-max_code, max_code)
    return CheckpointWeight(codes.flatten(2).to(torch.int8), scale)


def _prepare_w4a8(npu, weight, scale):
    group_sums = weight.data.unflatten(2, (scale.shape[2], -1)).sum(3)
    bias = 8 * (group_sums * scale.float()).sum(2)
    weight.data = weight.data[:, 0::2] & 15 | weight.data[:, 1::2] << 4
    weight.data = npu.npu_format_cast(weight.data.transpose(1, 2).contiguous(), FRACTAL_NZ)
    weight.data = weight.data.view(torch.int32).contiguous()
    scale_words = scale.transpose(1, 2).contiguous().float().view(torch.int32).long()
    return {"scale": [scale_words], "bias": [bias]}


def _prepare_w4a16(npu, weight, scale):
    expert_count, _, k = weight.shape
    packed = npu.npu_convert_weight_to_int4pack(weight.data.transpose(1, 2).flatten(0, 1).int())
    weight.data = packed.view(expert_count, k, -1)
    scale = scale.transpose(1, 2).contiguous()
    return {"antiquant_scale": [scale], "antiquant_offset": [torch.zeros_like(scale)]}


def _prepare_mx(npu, weight, scale):
    scale = scale.unflatten(2, (-1, 2)).transpose(1, 2)
    if weight.dtype == FP8:
        weight.data = npu.npu_format_cast(weight.data, FRACTAL_NZ).transpose(1, 2)
        return {"scale": [scale], "scale_dtype": float8_e8m0fnu, "per_token_scale_dtype": float8_e8m0fnu}
    weight.data = npu.npu_format_cast(
        weight.data, FRACTAL_NZ, customize_dtype=FP8, input_dtype=float4_e2m1fn_x2
    )
    weight.data = weight.data.transpose(1, 2)
    return {
        "antiquant_scale": [scale],
        "x_dtype": FP8,
        "weight_dtype": float4_e2m1fn_x2,
        "per_token_scale_dtype": float8_e8m0fnu,
    }


def _prepare_projection(server, mode, checkpoint_weight):
    npu = torch.ops.npu if server == "sglang" else import_module("torch_npu")
    weight, scale = torch.nn.Parameter(checkpoint_weight.codes, requires_grad=False), checkpoint_weight.scale
    if mode == "bf16" and server == "sglang":
        weight.data = npu.npu_format_cast(weight.data, FRACTAL_NZ).transpose(1, 2)
        return Projection(weight, {})
    if mode in ("bf16", "w8a8"):
        weight.data = npu.npu_format_cast(weight.data.transpose(1, 2).contiguous(), FRACTAL_NZ)
        return Projection(weight, {} if scale is None else {"scale": [scale.squeeze(2)]})
    prepare = {"w4a16": _prepare_w4a16, "mxfp8": _prepare_mx, "w4a8-mx": _prepare_mx}.get(mode, _prepare_w4a8)
    return Projection(weight, prepare(npu, weight, scale))


def prepare_layer(server, mode, gate_up, down):
    """The load-time conversion of two `CheckpointWeight`s by `server`: "vllm-ascend" or "sglang"."""
    layer = Layer(mode, _prepare_projection(server, mode, gate_up), _prepare_projection(server, mode, down))
    if server == "vllm-ascend" and mode == "w8a8":  # for the fused operator
        layer.gate_up.arguments["scale"] = [layer.gate_up.arguments["scale"][0].float()]
    return layer


def _dispatch_tokens(npu, mode, x, expert_ids, expert_count, expert_range):
    """(rows, row scales or None, row of each slot, row count of each expert)"""
    quant_mode = ROUTING_QUANT_MODES[mode]
    rows, slot_rows, counts, row_scales = npu.npu_moe_init_routing_v2(
        x,
        expert_ids,
        active_num=expert_ids.numel(),
        expert_num=expert_count,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=expert_range,
        quant_mode=quant_mode,
    )
    if quant_mode == 3:
        row_scales = row_scales.unflatten(1, (-1, 2))
    return rows, None if quant_mode == -1 else row_scales, slot_rows, counts


def _project_rows(npu, projection, rows, row_scales, counts, output_dtype=BF16):
    return npu.npu_grouped_matmul(
        x=[rows],
        weight=[projection.weight],
        per_token_scale=None if row_scales is None else [row_scales],
        split_item=2,
        group_list_type=1,
        group_type=0,
        group_list=counts,
        output_dtype=output_dtype,
        **projection.arguments,
    )[0]


def _run_separate_gate_up(npu, layer, rows, row_scales, counts):
    """The down projection's (rows, row scales or None), by way of a bf16 product."""
    product = _project_rows(npu, layer.gate_up, rows, row_scales, counts)
    quant_mode = ROUTING_QUANT_MODES[layer.mode]
    if quant_mode == 1:
        return npu.npu_dequant_swiglu_quant(product, quant_mode=1, activate_left=True)
    activations = npu.npu_swiglu(product)
    return npu.npu_dynamic_mx_quant(activations, dst_type=FP8) if quant_mode == 3 else (activations, None)


def _run_fused_gate_up(npu, layer, rows, row_scales, counts):
    weight, arguments = layer.gate_up
    (scale,) = arguments["scale"]
    if layer.mode == "w8a8":
        return npu.npu_grouped_matmul_swiglu_quant(rows, weight, counts.cumsum(0), scale, row_scales)[:2]
    if layer.mode == "w4a8":
        options = {"weight_scale": [scale.squeeze(1)], "weight_assist_matrix": arguments["bias"]}
    else:
        options = {"weight_scale": [scale], "dequant_mode": 2, "quant_mode": 2, "quant_dtype": FP8}
        options |= {"weight_scale_dtype": float8_e8m0fnu, "x_scale_dtype": float8_e8m0fnu}
    return npu.npu_grouped_matmul_swiglu_quant_v2(
        x=rows,
        weight=[weight],
        x_scale=row_scales,
        group_list=counts,
        group_list_type=1,
        dequant_dtype=torch.float32,
        **options,
    )


def _run_int32_gate_up(npu, layer, rows, row_scales, counts):
    """W8A8 with fusion off."""
    weight, arguments = layer.gate_up
    return npu.npu_dequant_swiglu_quant(
        x=_project_rows(npu, Projection(weight, {}), rows, None, counts, output_dtype=torch.int32),
        weight_scale=arguments["scale"][0],
        activation_scale=row_scales,
        group_index=counts,
        activate_left=True,
        quant_mode=1,
    )


def run_vllm_ascend_layer(layer, x, logits, k, first_expert=0, is_fused=True):
    """bf16 x [T, H] and router `logits` [T, E] -> one rank's term of the output [T, H].

    The rank holds the layer's experts, whose ids start at `first_expert`. `is_fused` applies to W8A8.
    """
    npu = import_module("torch_npu")
    expert_count, end_expert = logits.shape[1], first_expert + len(layer.down.weight)
    weights, expert_ids, _ = npu.npu_moe_gating_top_k(logits, k=k, group_select_mode=1, renorm=1, norm_type=0)
    if end_expert - first_expert < expert_count:
        weights = weights * ((expert_ids >= first_expert) & (expert_ids < end_expert))
    rows, row_scales, slot_rows, counts = _dispatch_tokens(
        npu, layer.mode, x, expert_ids, expert_count, [first_expert, end_expert]
    )
    if layer.mode == "w8a8" and not is_fused:
        run_gate_up = _run_int32_gate_up
    else:
        run_gate_up = _run_fused_gate_up if layer.mode in ("w8a8", "w4a8", "mxfp8") else _run_separate_gate_up
    rows = _project_rows(npu, layer.down, *run_gate_up(npu, layer, rows, row_scales, counts), counts)
    return npu.npu_moe_token_unpermute(
        permuted_tokens=rows, sorted_indices=slot_rows.abs(), probs=weights.to(x.dtype)
    )


def run_sglang_layer(layer, x, logits, k):
    """bf16 x [T, H] and router `logits` [T, E] -> the output [T, H]."""
    npu, expert_count = torch.ops.npu, logits.shape[1]
    weights, expert_ids, _ = npu.npu_moe_gating_top_k_softmax(logits, k=k)
    weights = (weights / weights.sum(1, keepdim=True)).to(x.dtype)
    rows, row_scales, slot_rows, counts = _dispatch_tokens(
        npu, layer.mode, x, expert_ids, expert_count, [0, expert_count]
    )
    rows = _project_rows(
        npu, layer.down, *_run_separate_gate_up(npu, layer, rows, row_scales, counts), counts
    )
    return npu.npu_moe_finalize_routing(
        rows,
        skip1=None,
        skip2=None,
        bias=None,
        scales=weights,
        expanded_src_to_dst_row=slot_rows,
        export_for_source_row=expert_ids,
        drop_pad_mode=2,
    )
