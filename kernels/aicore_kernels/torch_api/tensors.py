"""Zero-copy conversion between torch tensors and NumPy arrays of stored codes."""

from numbers import Integral
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS, get_format
from moe_common.errors import InputError

DtypeOverride: TypeAlias = torch.dtype | int | None
"""The value of an argument such as `x_dtype`, which overrides a tensor's dtype."""

# torch_npu's tags, for formats that are passed as uint8 tensors (int4: as int32).
int4 = 285
hifloat8 = 290
float8_e5m2 = 291
float8_e4m3fn = 292
float8_e8m0fnu = 293
float4_e2m1fn_x2 = 296
float4_e1m2fn_x2 = 297

TAG_FORMATS = {
    hifloat8: "hif8",
    float8_e5m2: "e5m2",
    float8_e4m3fn: "e4m3",
    float8_e8m0fnu: "e8m0",
    float4_e2m1fn_x2: "e2m1",
    float4_e1m2fn_x2: "e1m2",
}
DTYPE_FORMATS = {
    torch.int8: "int8",
    torch.int32: "int32",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e8m0fnu: "e8m0",
    torch.float4_e2m1fn_x2: "e2m1",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
}
FORMAT_TAGS = {name: tag for tag, name in TAG_FORMATS.items() if name not in ("e4m3", "e5m2")}
"""The formats that torch_npu returns as uint8, and the tag that each requires."""
FORMAT_DTYPES = {name: dtype for dtype, name in DTYPE_FORMATS.items()}
FORMAT_DTYPES |= dict.fromkeys(FORMAT_TAGS, torch.uint8)
_SCALAR_TYPE_FORMATS = {
    1: "int8",
    3: "int32",
    5: "fp16",
    6: "fp32",
    15: "bf16",
    23: "e5m2",
    24: "e4m3",
    44: "e8m0",
    45: "e2m1",
}
"""Keyed by torch's ScalarType enum values, which torch_npu accepts as tags."""
INT4_TYPES = (torch.int4, torch.quint4x2, 16, 40, int4)  # type: ignore[attr-defined]


def get_format_name(dtype: torch.dtype | int, parameter: str = "dtype") -> str:
    """The key in `FORMATS` of a torch dtype or a torch_npu tag. `parameter` is used in error messages."""
    if not isinstance(dtype, torch.dtype | int):
        raise InputError(f"the dtype of {parameter} is {dtype!r:.40}; pass a torch dtype or a tag")
    if dtype in INT4_TYPES:
        raise InputError(f"{parameter} is int4, which is supported only for weights, as int32 without a tag")
    if isinstance(dtype, int):
        format_name = TAG_FORMATS.get(dtype) or _SCALAR_TYPE_FORMATS.get(dtype)
    else:
        format_name = DTYPE_FORMATS.get(dtype)
    if format_name is None:
        tags = ", ".join(f"{tag} ({name})" for name, tag in FORMAT_TAGS.items())
        raise InputError(
            f"{parameter} has type {dtype}, which is not supported; use one of "
            f"{', '.join(map(str, DTYPE_FORMATS))}, or uint8 with a tag: {tags}"
        )
    return format_name


def require_integers(**arguments: object) -> None:
    for parameter, value in arguments.items():
        if not isinstance(value, Integral):
            raise InputError(f"{parameter}={value!r:.40} is not an integer; pass an int")


def require_cpu_tensor(tensor: object, parameter: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{parameter} is a {type(tensor).__name__}; pass a torch tensor")
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(
            f"{parameter} is a {tensor.layout} tensor on {tensor.device}; pass a dense CPU tensor"
        )


def to_array(
    tensor: torch.Tensor, tag: DtypeOverride = None, parameter: str = "tensor"
) -> tuple[NDArray[Any], str]:
    """A view of `tensor` as (array of stored codes with the same shape and strides, format name).

    `tag` is the format of a uint8 or int8 tensor. `parameter` is used in error messages.
    """
    require_cpu_tensor(tensor, parameter)
    format_name = get_format_name(tensor.dtype if tag is None else tag, parameter)
    storage_dtype = FORMATS[format_name].storage
    is_byte_view = tensor.dtype in (torch.uint8, torch.int8) and storage_dtype.itemsize == 1
    if not is_byte_view and DTYPE_FORMATS.get(tensor.dtype) != format_name:
        raise InputError(
            f"{parameter} is {tensor.dtype} but is tagged as {format_name}; omit the tag or pass uint8"
        )
    return tensor.detach().resolve_neg().view(getattr(torch, storage_dtype.name)).numpy(), format_name


def to_tensor(codes: NDArray[Any], format_name: str) -> torch.Tensor:
    """A view of stored `codes` as a tensor, with the dtype that torch_npu uses (see `FORMAT_TAGS`)."""
    return torch.from_numpy(codes).view(FORMAT_DTYPES[get_format(format_name).name])
