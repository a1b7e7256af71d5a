"""torch_npu's conversions of weights at load time. Their results are ordinary tensors."""

from enum import IntEnum

import torch

from aicore_kernels.formats import FORMATS, encode
from aicore_kernels.torch_api.tensors import DtypeOverride, require_cpu_tensor, require_integers
from moe_common.errors import InputError

ACL_FORMAT_ND = 2
ACL_FORMAT_FRACTAL_NZ = 29
NIBBLES_PER_WORD = 8
NIBBLE_FORMATS = {torch.int32: "int4", torch.float32: "e2m1"}
"""The 4-bit format of which an element of each dtype contains eight values."""

_FORMAT_ATTRIBUTE = "_acl_format"
_NIBBLE_CONTAINERS = (torch.uint8, torch.float4_e2m1fn_x2, torch.int32)


class Format(IntEnum):
    """torch_npu's names for the storage formats."""

    ND = ACL_FORMAT_ND
    FRACTAL_NZ = ACL_FORMAT_FRACTAL_NZ


def get_npu_format(tensor: torch.Tensor) -> int:
    """29 (NZ) for a result of `npu_format_cast(..., 29)` and for its views, otherwise 2 (ND)."""
    require_cpu_tensor(tensor, "tensor")
    return getattr(tensor.untyped_storage(), _FORMAT_ATTRIBUTE, ACL_FORMAT_ND)


def _set_npu_format(tensor: torch.Tensor, acl_format: int) -> None:
    """As on a device, the format belongs to the storage, so it survives views and `param.data = tensor`."""
    setattr(tensor.untyped_storage(), _FORMAT_ATTRIBUTE, acl_format)


def copy_tensor(
    tensor: torch.Tensor, memory_format: torch.memory_format = torch.preserve_format
) -> torch.Tensor:
    """`clone`, also for the one-byte dtypes that torch cannot copy."""
    source = tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()
    return source.clone(memory_format=memory_format).view(tensor.dtype)


def npu_format_cast(
    input: torch.Tensor,  # noqa: A002
    acl_format: int,
    customize_dtype: DtypeOverride = None,
    input_dtype: DtypeOverride = None,
) -> torch.Tensor:
    """A tensor with the shape, dtype and values of `input`, in format 29 (NZ) or 2 (ND).

    The elements keep their logical order: the format affects only the modelled tile schedule. The result is
    `input` if that has the format already, and otherwise a copy.
    """
    require_cpu_tensor(input, "input")
    require_integers(acl_format=acl_format)
    if acl_format == get_npu_format(input):
        return input
    if acl_format != ACL_FORMAT_ND and (acl_format != ACL_FORMAT_FRACTAL_NZ or input.ndim not in (2, 3)):
        raise InputError(
            f"cannot cast shape {tuple(input.shape)} to format {acl_format}; "
            "pass a weight (G, K, N) and 29 (NZ)"
        )
    # The axis that packs 4-bit values must stay contiguous, or every matmul would copy the weight.
    keeps_strides = input.dtype in _NIBBLE_CONTAINERS
    output = copy_tensor(input, torch.preserve_format if keeps_strides else torch.contiguous_format)
    _set_npu_format(output, int(acl_format))
    return output


def npu_convert_weight_to_int4pack(weight: torch.Tensor, inner_k_tiles: int | None = 0) -> torch.Tensor:
    """Pack eight values of the last axis into each element: [..., B] -> [..., B/8], first in the low bits.

    int32 values of -8 to 7 become int4 in int32; float32 values of -6 to 6 become e2m1 in float32.
    `inner_k_tiles` is unused, as in torch_npu.
    """
    require_cpu_tensor(weight, "weight")
    if weight.dtype not in NIBBLE_FORMATS or weight.ndim not in (2, 3) or weight.shape[-1] % NIBBLES_PER_WORD:
        raise InputError(
            f"weight is {weight.dtype} {tuple(weight.shape)}; pass int32 or float32 with 2 or 3 axes, the "
            f"last a multiple of {NIBBLES_PER_WORD}"
        )
    spec = FORMATS[NIBBLE_FORMATS[weight.dtype]]
    min_value = -spec.max_value - 1 if spec.is_integer else -spec.max_value
    values = weight.detach().resolve_neg().numpy()
    if values.size and not min_value <= values.min() <= values.max() <= spec.max_value:
        raise InputError(
            f"weight has values from {values.min()} to {values.max()}; {spec.name} requires {min_value} to "
            f"{spec.max_value}"
        )
    output = weight.new_empty((*weight.shape[:-1], weight.shape[-1] // NIBBLES_PER_WORD))
    if values.size:
        matrices, out_matrices = (array.reshape(-1, *array.shape[-2:]) for array in (values, output.numpy()))
        for matrix, out_matrix in zip(matrices, out_matrices, strict=True):  # bounds the temporaries
            out_matrix.view(spec.storage)[:] = encode(matrix, spec.name)
    _set_npu_format(output, get_npu_format(weight))
    return output
