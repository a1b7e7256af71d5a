"""The weights of `npu_grouped_matmul`: tensors, or copies packed in advance by `pack_weight`."""

from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import torch

from aicore_kernels.formats import FORMATS
from aicore_kernels.matmul.weights import (
    Weights,
    has_contiguous_rows,
    pack_weights,
    to_byte_rows,
    wrap_weights,
)
from aicore_kernels.torch_api.tensors import DtypeOverride, get_format_name, require_cpu_tensor, to_array
from aicore_kernels.torch_api.weight_formats import (
    ACL_FORMAT_FRACTAL_NZ,
    NIBBLE_FORMATS,
    NIBBLES_PER_WORD,
    copy_tensor,
    get_npu_format,
)
from moe_common.errors import InputError


@dataclass(frozen=True)
class PackedWeight:
    """A copy of a weight in the kernels' layout, which `npu_grouped_matmul` accepts instead of the tensor."""

    shape: torch.Size
    dtype: torch.dtype
    transposed: bool
    _tag: DtypeOverride
    _unpacked_copy: torch.Tensor | None = field(repr=False)
    """Set if packing waits for a call to determine the format (untagged uint8, float32) or K (4 bits)."""
    _packed_weights: dict[tuple[str, int], Weights] = field(repr=False)
    """Keyed by (format, K)."""

    def get_weights(self, format_name: str, k: int) -> Weights:
        key = (format_name, k)
        if key not in self._packed_weights:
            if self._unpacked_copy is None:
                raise InputError(
                    f"the weight was packed as (format, K) {list(self._packed_weights)}, "
                    f"but the call has {key}"
                )
            self._packed_weights[key] = pack_weights(_wrap_tensor(self._unpacked_copy, format_name, k))
        return self._packed_weights[key]

    def transpose(self, dim0: int, dim1: int) -> NoReturn:
        raise InputError(f"a packed weight cannot be transposed; pack weight.transpose({dim0}, {dim1})")


def pack_weight(weight: torch.Tensor, *, weight_dtype: DtypeOverride = None) -> PackedWeight:
    """Copy a weight [G, K, N] or [K, N] into the kernels' layout. Later writes do not affect the copy."""
    require_cpu_tensor(weight, "weight")
    if weight.ndim not in (2, 3):
        raise InputError(f"weight has shape {tuple(weight.shape)}; expected (G, K, N) or (K, N)")
    format_name = None
    if weight_dtype is not None or weight.dtype not in (torch.uint8, *NIBBLE_FORMATS):
        _, format_name = to_array(weight, weight_dtype, "weight")
    unpacked_copy = None
    packed_weights = {}
    if format_name is None or FORMATS[format_name].bits == 4:
        unpacked_copy = copy_tensor(weight)
    else:
        k = weight.shape[-2]
        packed_weights[format_name, k] = pack_weights(_wrap_tensor(weight, format_name, k))
    return PackedWeight(
        shape=weight.shape,
        dtype=weight.dtype,
        transposed=weight.stride(-1) != 1,
        _tag=weight_dtype,
        _unpacked_copy=unpacked_copy,
        _packed_weights=packed_weights,
    )


def is_nz_weight(weight: torch.Tensor | PackedWeight) -> bool:
    """Whether the tile schedule is that of a weight in NZ."""
    return isinstance(weight, PackedWeight) or get_npu_format(weight) == ACL_FORMAT_FRACTAL_NZ


def get_weight_format(weight: torch.Tensor | PackedWeight, tag: DtypeOverride, x_format: str) -> str:
    """An int32 element contains eight int4 values, and a float32 eight e2m1 values unless x is fp32."""
    if tag is None and isinstance(weight, PackedWeight):
        tag = weight._tag
    if tag is None and weight.dtype in NIBBLE_FORMATS and (weight.dtype, x_format) != (torch.float32, "fp32"):
        return NIBBLE_FORMATS[weight.dtype]
    format_name = get_format_name(weight.dtype if tag is None else tag, "weight")
    tensor = weight._unpacked_copy if isinstance(weight, PackedWeight) else weight
    if tag is not None and tensor is not None and NIBBLE_FORMATS.get(weight.dtype) != format_name:
        to_array(tensor, tag, "weight")  # raises if the tag does not match the dtype
    return format_name


def _wrap_tensor(tensor: torch.Tensor, format_name: str, k: int) -> Weights:
    spec = FORMATS[format_name]
    values_per_element = 8 * tensor.element_size() // spec.bits
    if tensor.ndim not in (2, 3) or k not in (tensor.shape[-2], tensor.shape[-2] * values_per_element):
        raise InputError(
            f"weight has shape {tuple(tensor.shape)} but x has K={k}; expected (G, {k}, N). Pass a weight "
            "stored (G, N, K) as weight.transpose(1, 2)"
        )
    codes = to_array(tensor, torch.int8 if tensor.dtype == torch.uint8 else None, "weight")[0]
    codes = codes if codes.ndim == 3 else codes[None]
    if values_per_element == NIBBLES_PER_WORD:  # as bytes along the axis that is packed
        is_k_packed = codes.shape[1] != k
        codes = to_byte_rows(codes.swapaxes(1, 2)).swapaxes(1, 2) if is_k_packed else to_byte_rows(codes)
    return wrap_weights(codes, format_name, k)


def resolve_weights(
    tensors: list[torch.Tensor | PackedWeight], tag: DtypeOverride, x_format: str, k: int, split_k: bool
) -> tuple[Weights, bool]:
    """The `weight` argument as (the weights of all experts, whether the caller stores them (N, K))."""
    first_tensor = tensors[0]
    if split_k and (len(tensors) > 1 or is_nz_weight(first_tensor) or len(first_tensor.shape) != 2):
        raise InputError(
            f"weight has shape {tuple(first_tensor.shape)}; split-K requires one (K, N) tensor in ND, "
            "not NZ or packed"
        )
    format_names = [get_weight_format(tensor, tag, x_format) for tensor in tensors]
    tensor_weights = [
        tensor.get_weights(name, k) if isinstance(tensor, PackedWeight) else _wrap_tensor(tensor, name, k)
        for tensor, name in zip(tensors, format_names, strict=True)
    ]
    weights = tensor_weights[0]
    if weights.n == 0:
        raise InputError(f"weight has shape {tuple(first_tensor.shape)}; N must be at least 1")
    if isinstance(first_tensor, PackedWeight):
        is_transposed = first_tensor.transposed
    else:
        is_transposed = weights.layout == "nk"
        if split_k and not has_contiguous_rows(to_array(first_tensor, tag)[0]):
            weights = _wrap_tensor(first_tensor.contiguous(), weights.format, k)
    if len(tensors) > 1:
        is_uniform = len({(expert.format, expert.n) for expert in tensor_weights}) == 1
        if not is_uniform or any(len(tensor.shape) != 2 for tensor in tensors):
            raise InputError(
                f"weight has {len(tensors)} tensors; pass one (G, K, N) tensor, or (K, N) tensors of the "
                "same shape and dtype"
            )
        data = np.concatenate([pack_weights(expert).data for expert in tensor_weights])
        weights = Weights(data, "packed", weights.format, k, weights.n)
    return weights, is_transposed
