"""The validated operands of one split-M grouped matmul, as the generated kernels read them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.codegen.micro_kernel import MAX_GROUP_SIZE
from aicore_kernels.matmul.weights import Weights, has_contiguous_rows
from aicore_kernels.modes import Scaling, count_row_scales, get_weight_scale_shape
from moe_common.arrays import Float32Array, ceil_div

_FP8 = ("e4m3", "e5m2", "hif8")
_FP4 = ("e2m1", "e1m2")
_KERNEL_FAMILIES: tuple[tuple[tuple[str, ...], tuple[str, ...], tuple[Scaling, ...]], ...] = (
    (("int8",), ("int8", "int4"), ("none", "channel")),
    (_FP8, _FP8, ("none", "channel", "block", "mx")),
    ((*_FP4, "e4m3"), _FP4, ("mx",)),
    (("bf16",), ("bf16", "int8", "int4", *_FP4), ("none",)),
    (("fp16",), ("fp16", "int8", "int4", *_FP4), ("none",)),
    (("fp32",), ("fp32",), ("none",)),
)
"""(formats of x, formats of the weights, scalings) that the kernels support in any combination."""
GROUP_ALIGNMENT = 8
"""If K has several groups, their size is a multiple of this, so that no word of a weight spans two."""


@dataclass(frozen=True)
class MatmulOperands:
    """Operands of a split-M grouped matmul. Every array's last axis is contiguous."""

    x: NDArray[np.uint8]
    """[M, bytes of K elements]"""
    x_format: str
    weights: Weights
    scaling: Scaling = "none"
    x_scale: Float32Array | None = None
    """channel: [M, 1] or None; block: [M, ceil_div(K, 128)]; mx: [M, ceil_div(K, 32)]."""
    weight_scale: NDArray[Any] | None = None
    """channel: float32 [G, 1, N], or [G, 2, N] with the zero points of int8 output;
    block: float32 [G, ceil_div(K, 128), ceil_div(N, 128)];
    mx: e8m0 code pairs as uint16 [G, ceil_div(K, 64), N], contiguous along either of the last two axes."""
    bias: NDArray[Any] | None = None
    """[G, N]: int32 is added before the scales, float32 after."""
    activation: str = "none"
    out_format: str = "bf16"
    clamp_fp16: bool = False
    group_scale: NDArray[Any] | None = None
    """[G, Q, N], for Q equal groups along K, in place of `weight_scale`. With int8 x and int4 weights, uint64
    words whose low half is a float32, which scales the group's product. With 16-bit x, codes of `x_format`
    (e8m0 for fp4 weights), which dequantize the weights."""
    group_offset: NDArray[np.uint16] | None = None
    """[G, Q, N] codes of `x_format`, added to the weights before `group_scale` dequantizes them."""
    is_compensated: bool = False
    """For int4 weights: the result is ((x - 8) @ scaled weights + bias) * x_scale, as on a device."""

    def __post_init__(self) -> None:
        if not any(
            self.x_format in x_formats and self.weights.format in weight_formats and self.scaling in scalings
            for x_formats, weight_formats, scalings in _KERNEL_FAMILIES
        ):
            raise ValueError(
                f"{self.x_format} x cannot be multiplied by {self.weights.format} weights "
                f"with scaling {self.scaling!r}"
            )
        m, k, n = len(self.x), self.weights.k, self.weights.n
        expert_count = len(self.weights.data)
        require_array("x", self.x, [np.uint8], (m, ceil_div(k * FORMATS[self.x_format].bits, 8)))
        if self.bias is not None:
            require_array("bias", self.bias, [np.int32, np.float32], (expert_count, n))
        if self.is_compensated:
            if (self.x_format, self.weights.format) != ("int8", "int4"):
                raise ValueError("is_compensated requires int8 x and int4 weights")
            require_array("bias", self.bias, [np.float32], (expert_count, n))
        if self.is_dequantized or self.group_scale is not None:
            self._check_group_scale()
        if self.scaling in ("block", "mx"):
            require_array("x_scale", self.x_scale, [np.float32], (m, count_row_scales(self.scaling, k)))
            scale_shape = get_weight_scale_shape(self.scaling, k, n)
            if self.scaling == "block":
                require_array("weight_scale", self.weight_scale, [np.float32], (expert_count, *scale_shape))
            else:
                stored_shape = scale_shape if self.scale_layout == "kn" else scale_shape[::-1]
                require_array(
                    "weight_scale", self.stored_weight_scale, [np.uint16], (expert_count, *stored_shape)
                )
        else:
            if self.x_scale is not None:
                require_array("x_scale", self.x_scale, [np.float32], (m, 1))
            if self.weight_scale is not None:
                scale_row_count = 2 if self.out_format == "int8" else 1
                require_array(
                    "weight_scale", self.weight_scale, [np.float32], (expert_count, scale_row_count, n)
                )

    def _check_group_scale(self) -> None:
        weights = self.weights
        group_count = 1 if self.group_scale is None else self.group_scale.shape[1]
        shape = (len(weights.data), group_count, weights.n)
        if self.is_dequantized:
            dtype = np.uint8 if weights.format in _FP4 else np.uint16
            require_array("group_scale", self.group_scale, [dtype], shape)
            is_valid = group_count == 1 or weights.k % (group_count * GROUP_ALIGNMENT) == 0
        else:
            require_array("group_scale", self.group_scale, [np.uint64], shape)
            is_valid = weights.k % (group_count * GROUP_ALIGNMENT) == 0 and self.group_size <= MAX_GROUP_SIZE
            is_valid &= weights.format == "int4"
        if self.group_offset is not None:
            require_array("group_offset", self.group_offset, [np.uint16], shape)
        if not is_valid or self.weight_scale is not None:
            raise ValueError(f"{weights.format} weights with K={weights.k} cannot have group_scale {shape}")

    @property
    def is_dequantized(self) -> bool:
        """Only the weights are quantized."""
        return FORMATS[self.x_format].bits == 16 and self.weights.format != self.x_format

    @property
    def group_size(self) -> int:
        """0 without `group_scale`."""
        return 0 if self.group_scale is None else int(self.weights.k // self.group_scale.shape[1])

    @property
    def scale_layout(self) -> str:
        return "kn" if self.weight_scale is None or has_contiguous_rows(self.weight_scale) else "nk"

    @property
    def stored_weight_scale(self) -> NDArray[Any] | None:
        """`weight_scale` with its axes in storage order, or `group_scale`."""
        if self.group_scale is not None:
            return self.group_scale
        if self.weight_scale is not None and self.scaling == "mx" and self.scale_layout == "nk":
            return self.weight_scale.swapaxes(1, 2)
        return self.weight_scale


def require_array(name: str, array: NDArray[Any] | None, dtypes: list[Any], shape: tuple[int, ...]) -> None:
    if array is None or array.dtype not in dtypes or array.shape != shape or not has_contiguous_rows(array):
        actual = None if array is None else f"{array.dtype} {array.shape}"
        raise ValueError(f"{name} must be {np.dtype(dtypes[0])} {shape} with contiguous rows, not {actual}")
