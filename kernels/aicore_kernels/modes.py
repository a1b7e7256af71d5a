"""The quantization modes that an expert MLP can be served in, and the sizes of their operands and scales."""

import math
from dataclasses import dataclass
from typing import Literal

from aicore_kernels.formats import FORMATS
from moe_common.arrays import ceil_div, round_up

Scaling = Literal["none", "channel", "block", "mx"]
"""How operands are scaled.

channel: one scale per row of x and per column of the weight (per-tensor scales are a special case).
block: x per 1x128 group and the weight per 128x128 block.
mx: both per 32 elements along K, as e8m0 powers of two. They are stored in pairs.
"""

SCALE_BLOCK_SIZE = 128
MX_BLOCK_SIZE = 32
MX_PAIR_SIZE = 2 * MX_BLOCK_SIZE


def count_row_scales(scaling: Scaling, k: int) -> int:
    """Number of scales for one row of `k` activations."""
    if scaling == "block":
        return ceil_div(k, SCALE_BLOCK_SIZE)
    if scaling == "mx":
        return ceil_div(k, MX_BLOCK_SIZE)
    return 1 if scaling == "channel" else 0


def get_weight_scale_shape(scaling: Scaling, k: int, n: int) -> tuple[int, int]:
    """Shape of the scales of one [k, n] weight. For MX, an element is a pair of scales."""
    if scaling == "mx":
        return ceil_div(k, MX_PAIR_SIZE), n
    if scaling == "block":
        return ceil_div(k, SCALE_BLOCK_SIZE), ceil_div(n, SCALE_BLOCK_SIZE)
    return count_row_scales(scaling, k), n


@dataclass(frozen=True)
class QuantMode:
    name: str
    activation_format: str
    """Number format of x: a key of `formats.FORMATS`, as is `weight_format`."""
    weight_format: str
    scaling: Scaling
    weight_transposed: bool = False
    """The device stores weights (N, K) rather than (K, N)."""
    weight_nz: bool = False

    @property
    def activation_bits(self) -> int:
        return FORMATS[self.activation_format].bits

    @property
    def weight_bits(self) -> int:
        return FORMATS[self.weight_format].bits

    @property
    def scale_bytes(self) -> int:
        """Size of one scale: e8m0 for MX, otherwise float32."""
        return 1 if self.scaling == "mx" else 4

    def compute_row_bytes(self, k: int) -> int:
        """Size of one quantized row of `k` activations, with its scales."""
        scale_count = count_row_scales(self.scaling, k)
        if self.scaling == "mx":
            scale_count = round_up(scale_count, 2)
        return k * self.activation_bits // 8 + scale_count * self.scale_bytes

    def compute_weight_bytes(self, k: int, n: int) -> int:
        """Size of one quantized [k, n] weight, with its scales; 0 if the weight is empty."""
        if k == 0:
            return 0
        scale_count = math.prod(get_weight_scale_shape(self.scaling, k, n))
        if self.scaling == "mx":
            scale_count *= 2
        return k * n * self.weight_bits // 8 + scale_count * self.scale_bytes


QUANT_MODES = {
    mode.name: mode
    for mode in (
        QuantMode("fp8-block", activation_format="e4m3", weight_format="e4m3", scaling="block"),
        QuantMode("hif8-block", activation_format="hif8", weight_format="hif8", scaling="block"),
        QuantMode("w8a8", activation_format="int8", weight_format="int8", scaling="channel", weight_nz=True),
        QuantMode(
            "mxfp8", activation_format="e4m3", weight_format="e4m3", scaling="mx", weight_transposed=True
        ),
        QuantMode(
            "mxfp4", activation_format="e2m1", weight_format="e2m1", scaling="mx", weight_transposed=True
        ),
        QuantMode("w4a8", activation_format="int8", weight_format="int4", scaling="channel", weight_nz=True),
        QuantMode(
            "w4a8-mx", activation_format="e4m3", weight_format="e2m1", scaling="mx", weight_transposed=True
        ),
        QuantMode("bf16", activation_format="bf16", weight_format="bf16", scaling="none"),
    )
}
