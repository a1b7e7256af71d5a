"""Random calls whose weights are narrower than x, each with a reference in plain PyTorch."""

from functools import partial
from typing import NamedTuple

import torch

from aicore_kernels.torch_api import npu_grouped_matmul
from tests.kernels.matmul.cases import TAGS

GROUP_SIZES = (1, 0, 4, 2, 17, 3, 5)
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class MixedWidthCase(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    options: dict
    expected: torch.Tensor
    """float64, before the final cast."""

    def compute_output(self, **overrides):
        return npu_grouped_matmul([self.x], [self.weight], **self.options | overrides)[0]

    def assert_matches_reference(self, actual):
        assert actual.dtype == self.options["output_dtype"]
        rounding_error = torch.finfo(actual.dtype).eps / 2
        summation_error = 1e-5 * self.expected.abs().max()
        torch.testing.assert_close(actual.double(), self.expected, rtol=rounding_error, atol=summation_error)


def pack_codes(codes, dtype, transposed):
    """4-bit `codes` [G, K, N] packed along N or, if `transposed`, stored (G, N, K) and packed along K."""
    stored = codes.mT.contiguous() if transposed else codes
    packed = ((stored[..., 0::2] & 15) | (stored[..., 1::2] & 15) << 4).to(torch.uint8).view(dtype)
    return packed.mT if transposed else packed


def multiply_groups(x, weight, bias=None):
    expert_rows = x.double().split(GROUP_SIZES)
    bias = torch.zeros(len(weight)) if bias is None else bias
    return torch.cat([rows @ weight[index].double() + bias[index] for index, rows in enumerate(expert_rows)])


def make_options(output_dtype, **tensors):
    options = {
        "group_list": torch.tensor(GROUP_SIZES),
        "group_list_type": 1,
        "group_type": 0,
        "split_item": 2,
    }
    return options | {"output_dtype": output_dtype} | {name: [tensor] for name, tensor in tensors.items()}


def make_w4a8_case(k, n, group_count, transposed=False):
    """The bias is random, so that a result which ignores it, or adds it last, is wrong."""
    torch.manual_seed(0)
    x = torch.randint(-128, 128, (sum(GROUP_SIZES), k), dtype=torch.int8)
    values = torch.randint(-8, 8, (len(GROUP_SIZES), k, n))
    # The extreme products, which would overflow int16 sums that are widened too late.
    x[[0, -1]], values[:, :, 0], values[:, :, 1] = -128, 7, -8
    scale = torch.rand(len(values), group_count, n) / 100
    bias = torch.randn(len(values), n) * 10
    x_scale = torch.rand(len(x))
    scaled_weight = values.double() * scale.repeat_interleave(k // group_count, dim=1)
    expected = multiply_groups(x.double() - 8, scaled_weight, bias) * x_scale[:, None]
    options = make_options(
        torch.float16, scale=scale.view(torch.int32).long(), bias=bias, per_token_scale=x_scale
    )
    return MixedWidthCase(x, pack_codes(values, torch.int32, transposed), options, expected)


def decode_mx_scales(codes, axis, k):
    return (2.0 ** (codes.double() - 127)).repeat_interleave(32, dim=axis).narrow(axis, 0, k)


def make_mx_case(k, n, transposed=False):
    torch.manual_seed(0)
    pair_count = (k + 63) // 64
    x = (torch.randn(sum(GROUP_SIZES), k) * 50).to(torch.float8_e4m3fn)
    codes = torch.randint(0, 16, (len(GROUP_SIZES), k, n))
    x_scale = torch.randint(120, 124, (len(x), pair_count, 2), dtype=torch.uint8)
    scale = torch.randint(120, 124, (len(codes), n, pair_count, 2), dtype=torch.uint8)
    expected = multiply_groups(
        x.double() * decode_mx_scales(x_scale.flatten(1), 1, k),
        E2M1_VALUES[codes] * decode_mx_scales(scale.flatten(2).mT, 1, k),
    )
    options = make_options(torch.bfloat16, antiquant_scale=scale.transpose(1, 2), per_token_scale=x_scale)
    options |= {"weight_dtype": TAGS["e2m1"], "per_token_scale_dtype": TAGS["e8m0"]}
    return MixedWidthCase(x, pack_codes(codes, torch.uint8, transposed), options, expected)


def make_weight_only_case(dtype, weight_format, k, n, group_count, transposed=False):
    """(case, the dequantized weight). A `group_count` of 0 gives scales [G, N]."""
    torch.manual_seed(0)
    x = torch.randn(sum(GROUP_SIZES), k).to(dtype)
    limit = 128 if weight_format == "int8" else 8
    codes = torch.randint(-limit, limit, (len(GROUP_SIZES), k, n))
    bias = torch.randn(len(codes), n).to(torch.float32 if dtype == torch.bfloat16 else dtype)
    if weight_format == "e2m1":
        scale = torch.randint(120, 128, (len(codes), k // 32, n), dtype=torch.uint8)
        dequantized = E2M1_VALUES[codes] * decode_mx_scales(scale, 1, k)
        options = make_options(dtype, antiquant_scale=scale, bias=bias)
        weight = pack_codes(codes, torch.float32, transposed)
    else:
        scale, offset = torch.randn(2, len(codes), group_count or 1, n).to(dtype)
        step_dtype = torch.float32 if dtype == torch.bfloat16 else dtype
        groups = codes.unflatten(1, (group_count or 1, -1)).to(step_dtype)
        dequantized = (
            (groups + offset[:, :, None].to(step_dtype)) * scale[:, :, None].to(step_dtype)
        ).flatten(1, 2)
        if not group_count:
            scale, offset = scale[:, 0], offset[:, 0]
        options = make_options(dtype, antiquant_scale=scale, antiquant_offset=offset, bias=bias)
        weight = (
            codes.to(torch.int8) if weight_format == "int8" else pack_codes(codes, torch.int32, transposed)
        )
    dequantized = dequantized.to(dtype)
    return MixedWidthCase(x, weight, options, multiply_groups(x, dequantized, bias)), dequantized


def make_w4a16_case(dtype=torch.bfloat16, **arguments):
    return make_weight_only_case(dtype, "int4", **arguments)[0]


CASE_FACTORIES = {
    "w4a8": partial(make_w4a8_case, k=1096, n=328, group_count=1),
    "w4a8-groups": partial(make_w4a8_case, k=1200, n=328, group_count=30),
    "w4a8-mx": partial(make_mx_case, k=330, n=270),
    "w4a16": partial(make_w4a16_case, k=1200, n=72, group_count=30),
}
