"""Converts packed weights to the tensors that real devices take."""

import torch

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.packers import PANEL_WIDTH
from aicore_kernels.matmul.operands import MatmulOperands
from moe_common.arrays import ceil_div


def unpack_weights(
    operands: MatmulOperands, weight_indices: list[int] | slice, device: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Copy the G weights at `weight_indices` to `device` -> (codes as bytes [G, N, K], scales).

    MX scales are bytes [G, N, 2 * ceil(K / 64)]; the others are as in `MatmulOperands`.
    """
    weights = operands.weights
    words = torch.tensor(weights.data[weight_indices], device=device).view(torch.int32)
    panels = words.unflatten(2, (-1, PANEL_WIDTH))  # [G, panels, words of K, columns of the panel]
    padded_codes = panels.transpose(2, 3).flatten(1, 2).contiguous().view(torch.uint8)
    k_bytes = ceil_div(weights.k * FORMATS[weights.format].bits, 8)
    codes = padded_codes[:, : weights.n, :k_bytes].contiguous()
    if operands.weight_scale is None:
        return codes, None
    scales = operands.weight_scale[weight_indices]
    if operands.scaling == "mx":
        scales = scales.swapaxes(1, 2).copy().view("uint8")
    return codes, torch.tensor(scales, device=device)
