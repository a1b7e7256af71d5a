"""A whole MoE layer in plain PyTorch, from the quantized weights of `server_layers`.

An implementation converts one expert's `CheckpointWeight` at load time, without enlarging it, and multiplies
bf16 rows by the result. Those that leave the rows unquantized do less work than a device, but are eligible.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.server_layers import INT4_GROUP_SIZE
from benchmarks.torch_baselines import BF16, FP32, list_decoders, multiply_with_int_mm, scale_rows


class Implementation(NamedTuple):
    multiply: Callable
    """(rows [M, K], converted codes, converted scale) -> bf16 [M, N]"""
    convert_codes: Callable = torch.Tensor.contiguous
    """Takes codes [N, K]."""
    convert_scale: Callable = lambda scale, k: scale
    """Takes a scale [N, groups] and K."""


def _pack_int4_halves(codes):
    """The two halves of K share bytes, so unpacking needs no interleave."""
    low, high = codes.chunk(2, dim=1)
    return low & 15 | high << 4


def _unpack_int4_halves(packed):
    return torch.cat([packed << 4, packed], dim=1).bitwise_right_shift_(4)


def _pack_int4_for_torch(codes):
    return torch._convert_weight_to_int4pack_for_cpu(codes.int() + 8, 1)


def _add_zero_points(scale, k):
    group_scales = scale.T.expand(k // INT4_GROUP_SIZE, -1)
    return torch.stack([group_scales, torch.zeros_like(group_scales)], dim=2)


def _multiply_int4pack(rows, packed, scales_and_zeros):
    return torch._weight_int4pack_mm_for_cpu(
        rows, packed.view(torch.uint8), INT4_GROUP_SIZE, scales_and_zeros
    )


def _multiply_int8pack(rows, codes, scale):
    return torch._weight_int8pack_mm(rows, codes, scale[:, 0])


def _multiply_int8(unpack, rows, codes, scale):
    values = rows.float()
    row_scales = values.abs().amax(1) / 127
    row_codes = values.div_(row_scales[:, None]).round_().to(torch.int8)
    return multiply_with_int_mm(row_codes, row_scales, unpack(codes).T, scale[:, 0])


def _multiply_dequantized(decode, correction, dtype, rows, codes, scale):
    weight = decode(codes, dtype)
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).to(dtype) * correction
    if scale.shape[1] == 1:
        return (rows.to(dtype) @ weight.T).mul_(scale.T).to(BF16)
    return (rows.to(dtype) @ scale_rows(weight, scale, weight.shape[1] // scale.shape[1]).T).to(BF16)


def list_implementations(mode):
    """Every applicable implementation, by name."""
    implementations = {}
    if mode in ("w4a8", "w4a16"):
        convert_codes, unpack = _pack_int4_halves, _unpack_int4_halves
        decoders = {"unpack": (lambda codes, dtype: unpack(codes).to(dtype), 1)}
        implementations["_weight_int4pack_mm"] = Implementation(
            _multiply_int4pack, _pack_int4_for_torch, _add_zero_points
        )
    else:
        convert_codes = unpack = torch.Tensor.contiguous
        decoders = list_decoders({"w8a8": "int8", "mxfp8": "e4m3", "w4a8-mx": "e2m1"}[mode])
    if mode == "w8a8":
        implementations["_weight_int8pack_mm"] = Implementation(_multiply_int8pack)
    if mode in ("w8a8", "w4a8"):
        implementations["_int_mm"] = Implementation(partial(_multiply_int8, unpack), convert_codes)
    for decoder_name, decoder in decoders.items():
        for dtype_name, dtype in {"fp32": FP32, "bf16": BF16}.items():
            multiply = partial(_multiply_dequantized, *decoder, dtype)
            implementations[f"{decoder_name}, {dtype_name} mm"] = Implementation(multiply, convert_codes)
    return implementations


def run_expert(multiply, expert_weights, rows):
    """`expert_weights` are the converted (gate/up, down) weights."""
    gate_up, down = expert_weights
    gate, up = multiply(rows, *gate_up).chunk(2, dim=1)
    return multiply(torch.nn.functional.silu(gate).mul_(up), *down)


def run_torch_layer(multiply, experts, x, logits, k):
    """bf16 x [T, H] and router `logits` [T, E] -> the output [T, H]."""
    top_logits, expert_ids = logits.topk(k)
    slots = expert_ids.flatten().argsort(stable=True)
    tokens, weights = slots // k, top_logits.softmax(1).flatten()[slots, None]
    y = torch.zeros(x.shape)
    start = 0
    for expert, count in enumerate(expert_ids.flatten().bincount().tolist()):
        if count:
            rows = slice(start, start + count)
            y.index_add_(
                0, tokens[rows], run_expert(multiply, experts[expert], x[tokens[rows]]) * weights[rows]
            )
            start += count
    return y.to(BF16)
