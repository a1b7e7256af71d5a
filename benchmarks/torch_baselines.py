"""PyTorch baselines for one expert's product of quantized operands on a CPU.

An implementation takes x [M, K], its scales, one weight [K, N] and its scales, in the layouts of
`npu_grouped_matmul`, and returns bf16. A benchmark selects the fastest one for its shape. Those in bf16 round
the scaled operands and so are less accurate than the kernels, but are still eligible.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from aicore_kernels.formats import code_values

BF16 = torch.bfloat16
FP32 = torch.float32


class Decoder(NamedTuple):
    decode: Callable
    """(codes, dtype) -> values / `correction`"""
    correction: float = 1


def _decode_in_storage_order(decode, codes, dtype):
    return decode(codes, dtype) if codes.stride(1) == 1 else decode(codes.T, dtype).T


def _decode_e4m3_bitwise(codes, dtype):
    """The values times 2^-8, several times faster than a cast. NaN codes decode to finite values."""
    fp16_bits = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return fp16_bits.view(torch.float16).to(dtype)


def _decode_e5m2_bitwise(codes, dtype):
    return codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(8).view(torch.float16).to(dtype)


def _decode_e2m1_bitwise(codes, dtype):
    """The values times 2^-14."""
    signed_bytes = codes.view(torch.int8)
    high_nibbles = torch.stack([signed_bytes << 4, signed_bytes], dim=-1).flatten(1).to(torch.int16)
    fp16_bits = high_nibbles.bitwise_left_shift_(5).bitwise_and_(~0x71FF)
    return fp16_bits.view(torch.float16).to(dtype)


def _make_table_decoder(format_name):
    values = torch.tensor(code_values(format_name))
    if len(values) == 16:  # an integer of twice the width contains both values of a byte
        value_pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
        tables = {
            BF16: value_pairs.to(BF16).view(torch.int32).flatten(),
            FP32: value_pairs.view(torch.int64).flatten(),
        }
    else:
        tables = {BF16: values.to(BF16), FP32: values}

    def look_up_codes(codes, dtype):
        indices = codes.view(torch.uint8).flatten().int()
        return tables[dtype].index_select(0, indices).view(dtype).view(len(codes), -1)

    return Decoder(partial(_decode_in_storage_order, look_up_codes))


_BITWISE_DECODERS = {
    "e4m3": Decoder(_decode_e4m3_bitwise, correction=2.0**8),
    "e5m2": Decoder(_decode_e5m2_bitwise),
    "e2m1": Decoder(partial(_decode_in_storage_order, _decode_e2m1_bitwise), correction=2.0**14),
}


def list_decoders(format_name):
    decoders = {}
    if format_name in ("int8", "e4m3", "e5m2", "bf16"):
        decoders["cast"] = Decoder(torch.Tensor.to)
    if format_name in ("hif8", "e2m1", "e1m2"):
        decoders["table"] = _make_table_decoder(format_name)
    if format_name in _BITWISE_DECODERS:
        decoders["bitwise decode"] = _BITWISE_DECODERS[format_name]
    return decoders


def scale_rows(values, scales, block_size):
    """Multiply `values` [rows, K] in place by `scales` [rows, blocks]."""
    row_count, k = values.shape
    if k % block_size or not values.is_contiguous():
        return values.mul_(scales.repeat_interleave(block_size, dim=1)[:, :k])
    values.view(row_count, -1, block_size).mul_(scales[:, : k // block_size, None])
    return values


def _multiply_dequantized(decoder, dtype, scaling, x, x_scale, weight, weight_scale):
    x = decoder.decode(x, dtype)
    weight = decoder.decode(weight, dtype)
    correction = decoder.correction**2
    if scaling == "none":
        return (x @ weight).to(BF16)
    if scaling == "channel":
        return (x @ weight).mul_(weight_scale).mul_(x_scale[:, None] * correction).to(BF16)
    if scaling == "mx":
        x_scale = x_scale.view(torch.float8_e8m0fnu).to(dtype).flatten(1)
        weight_scale = weight_scale.transpose(0, 1).view(torch.float8_e8m0fnu).to(dtype).flatten(1)
        return (scale_rows(x, x_scale * correction, 32) @ scale_rows(weight.T, weight_scale, 32).T).to(BF16)
    x = scale_rows(x, (x_scale * correction).to(dtype), 128)
    k, n = weight.shape
    full_block_count = k // 128
    column_scales = weight_scale.to(dtype).repeat_interleave(128, dim=1)[:, :n]
    weight[: full_block_count * 128].view(-1, 128, n).mul_(column_scales[:full_block_count, None])
    weight[full_block_count * 128 :].mul_(column_scales[-1])
    return (x @ weight).to(BF16)


def _multiply_blockwise(decoder, dtype, x, x_scale, weight, weight_scale):
    """Scales each block's product instead of the operands, which is cheaper for few rows."""
    block_count = len(weight_scale)
    x_blocks = decoder.decode(x, dtype).view(len(x), block_count, 128).transpose(0, 1)
    products = x_blocks @ decoder.decode(weight, dtype).view(block_count, 128, -1)
    row_scales = (x_scale.T * decoder.correction**2)[:, :, None]
    column_scales = weight_scale.repeat_interleave(128, dim=1)[:, None, : weight.shape[1]]
    return (products * (row_scales * column_scales)).sum(0).to(BF16)


def multiply_with_int_mm(x, x_scale, weight, weight_scale):
    return torch._int_mm(x, weight).float().mul_(weight_scale).mul_(x_scale[:, None]).to(BF16)


def _multiply_with_scaled_mm(x, x_scale, weight, weight_scale):
    return torch._scaled_mm(x, weight, x_scale[:, None], weight_scale[None], out_dtype=BF16)


def list_implementations(format_name, scaling, k):
    """Every applicable implementation, by name."""
    implementations_by_name = {}
    if format_name == "int8":
        implementations_by_name["_int_mm"] = multiply_with_int_mm
    if format_name in ("e4m3", "e5m2") and scaling == "channel":
        implementations_by_name["_scaled_mm"] = _multiply_with_scaled_mm
    for decoder_name, decoder in list_decoders(format_name).items():
        for dtype_name, dtype in {"fp32": FP32, "bf16": BF16}.items():
            prefix = f"{decoder_name}, {dtype_name}"
            implementations_by_name[f"{prefix} mm"] = partial(_multiply_dequantized, decoder, dtype, scaling)
            if scaling == "block" and k % 128 == 0:
                implementations_by_name[f"{prefix} bmm"] = partial(_multiply_blockwise, decoder, dtype)
    return implementations_by_name


def multiply_groups(implementation, x, x_scale, weight, weight_scale, group_sizes):
    """A split-M grouped matmul that calls `implementation` for each non-empty group."""
    out = torch.empty(len(x), weight.shape[2], dtype=BF16)
    start = 0
    for expert, size in enumerate(group_sizes):
        if size == 0:
            continue
        rows = slice(start, start + size)
        if x_scale is None:
            out[rows] = implementation(x[rows], None, weight[expert], None)
        else:
            out[rows] = implementation(x[rows], x_scale[rows], weight[expert], weight_scale[expert])
        start += size
    return out
