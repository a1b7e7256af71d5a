"""torch_npu's operators that replicate tokens and sort them by expert."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aicore_kernels.routing.permutation import list_all_row_slots, sort_slots
from aicore_kernels.torch_api.quantize import npu_dynamic_mx_quant, npu_dynamic_quant
from aicore_kernels.torch_api.tensors import DtypeOverride, float4_e2m1fn_x2, get_format_name
from aicore_kernels.torch_api.validation import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    read_integer,
    read_tensor,
    reject_arguments,
)
from moe_common.errors import InputError

_BYTE_DTYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2)
_ROW_DTYPES = FLOAT_DTYPES + _BYTE_DTYPES
_UNQUANTIZED, _DYNAMIC_INT8, _MXFP4 = -1, 1, 9
_MXFP8_DTYPES = {2: torch.float8_e5m2, 3: torch.float8_e4m3fn}
_QUANT_MODES = (_UNQUANTIZED, _DYNAMIC_INT8, *_MXFP8_DTYPES, _MXFP4)


def _gather_rows(source: torch.Tensor, indices: NDArray[np.intp], row_count: int) -> torch.Tensor:
    """[row_count, ...]: a bit copy of source[indices], then zeros."""
    dtype = source.dtype
    if dtype.itemsize == 1:  # torch cannot index or fill every one-byte float type
        source = source.view(torch.uint8)
    rows = source.new_empty((row_count, *source.shape[1:]))
    if len(indices) == row_count:
        torch.index_select(source, 0, torch.from_numpy(indices), out=rows)
    else:
        torch.index_select(source, 0, torch.from_numpy(indices), out=rows[: len(indices)])
        rows[len(indices) :] = 0
    return rows.view(dtype)


def _read_expert_range(active_expert_range: Sequence[int] | None, expert_num: int) -> tuple[int, int] | None:
    """[first, end), or None if neither argument limits the expert ids."""
    if active_expert_range is None or (isinstance(active_expert_range, Sequence) and not active_expert_range):
        return (0, expert_num) if expert_num > 0 else None
    if not isinstance(active_expert_range, Sequence) or len(active_expert_range) != 2:
        raise InputError(f"active_expert_range={active_expert_range!r:.40} is not a list [first, end]")
    first, end = (read_integer(bound, "active_expert_range", -1) for bound in active_expert_range)
    if not 0 <= first < end or 0 < expert_num < end:
        raise InputError(
            f"active_expert_range={[first, end]} must satisfy 0 <= first < end <= expert_num={expert_num}"
        )
    return first, end


def _count_tokens(
    sorted_ids: NDArray[Any], expert_range: tuple[int, int] | None, expert_num: int, count_type: int
) -> torch.Tensor:
    """The token counts in the form of `expert_tokens_num_type`, from the expert of each sorted row."""
    if expert_range is None or (count_type == 2 and expert_num <= 0):
        raise InputError(f"expert_tokens_num_flag requires a positive expert_num, not {expert_num}")
    first, end = expert_range
    counts = np.bincount(sorted_ids - first, minlength=end - first)
    if count_type == 2:
        (active_experts,) = counts.nonzero()
        pairs = np.zeros((expert_num, 2), np.int64)
        pairs[: len(active_experts)] = np.column_stack([active_experts + first, counts[active_experts]])
        return torch.from_numpy(pairs)
    return torch.from_numpy(counts if count_type == 1 else counts.cumsum())


def _quantize_tokens(
    x: torch.Tensor, scale: torch.Tensor | None, quant_mode: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """(codes [T, ...], scales [T, ...]). Quantizing before the replication is k times less work."""
    if quant_mode == _UNQUANTIZED:
        if scale is None:
            return x, torch.zeros(len(x), dtype=torch.float32)
        scale_dtypes = (torch.float32, torch.uint8, torch.float8_e8m0fnu)
        scale = read_tensor(scale, "scale", scale_dtypes, (len(x),), (len(x), "H/64", 2))
        return x, scale if scale.dtype == torch.float32 else scale.view(torch.uint8)
    if quant_mode == _DYNAMIC_INT8:
        return npu_dynamic_quant(x, smooth_scales=None if scale is None else scale[0])
    reject_arguments(f"with quant_mode={quant_mode}", scale=scale)
    if quant_mode == _MXFP4:
        return npu_dynamic_mx_quant(x, dst_type=float4_e2m1fn_x2)
    codes, scales = npu_dynamic_mx_quant(x, dst_type=_MXFP8_DTYPES[quant_mode], scale_alg=1)
    return codes, scales.flatten(1).view(torch.float8_e8m0fnu)


def npu_moe_init_routing_v2(
    x: torch.Tensor,
    expert_idx: torch.Tensor,
    *,
    scale: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
    active_num: int | None = -1,
    expert_capacity: int | None = -1,
    expert_num: int | None = -1,
    drop_pad_mode: int | None = 0,
    expert_tokens_num_type: int | None = 0,
    expert_tokens_num_flag: bool | None = False,
    quant_mode: int | None = -1,
    active_expert_range: Sequence[int] | None = None,
    row_idx_type: int | None = 0,
    x_dtype: DtypeOverride = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sort the slots of `expert_idx` [T, k] by expert, and gather their tokens from x [T, H].

    Returns (rows [R, H], int32 indices [T * k], int64 token counts, row scales [R, ...]). R is T * k, limited
    by a positive `active_num`. Slots outside `active_expert_range` are dropped, which leaves zero rows at the
    end. The indices map slots to rows, with -1 if dropped (`row_idx_type` 0), or rows to slots (1).
    `quant_mode` is -1 (copy), 1 (int8 per row, after the smoothing `scale`), 2 or 3 (MXFP8) or 9 (MXFP4).
    """
    quant_mode = read_integer(quant_mode, "quant_mode", _UNQUANTIZED, _QUANT_MODES)
    x = read_tensor(x, "x", _ROW_DTYPES if quant_mode == _UNQUANTIZED else FLOAT_DTYPES, ("T", "H"))
    if x_dtype is not None:
        get_format_name(x_dtype, "x_dtype")  # a valid tag does not affect a bit copy
    expert_ids = read_tensor(expert_idx, "expert_idx", INDEX_DTYPES, (len(x), "k")).numpy().ravel()
    reject_arguments("(static quantization)", offset=offset)
    read_integer(drop_pad_mode, "drop_pad_mode", 0, (0,))  # `expert_capacity` applies to mode 1 only
    count_type = read_integer(expert_tokens_num_type, "expert_tokens_num_type", 0, (0, 1, 2))
    expert_num = read_integer(expert_num, "expert_num", -1)
    expert_range = _read_expert_range(active_expert_range, expert_num)
    active_num = read_integer(active_num, "active_num", -1)
    row_count = min(active_num, len(expert_ids)) if active_num > 0 else len(expert_ids)

    row_slots, indices = sort_slots(expert_ids, expert_range)
    if read_integer(row_idx_type, "row_idx_type", 0, (0, 1)):
        indices = list_all_row_slots(expert_ids, expert_range)
    if expert_tokens_num_flag:
        token_counts = _count_tokens(expert_ids[row_slots], expert_range, expert_num, count_type)
    else:
        token_counts = torch.zeros(0, dtype=torch.int64)

    sources = row_slots[:row_count] // max(expert_idx.shape[1], 1)
    if quant_mode == _DYNAMIC_INT8 and not len(x):
        scale = None  # a device accepts any shape if there is no token
    if quant_mode == _DYNAMIC_INT8 and scale is not None:
        first, end = expert_range or (0, 1)
        scale = read_tensor(scale, "scale", (torch.float32,), (1, x.shape[1]), (end - first, x.shape[1]))
        if len(scale) > 1:  # a token's codes then depend on the expert, so replicate it first
            x = x[sources] * scale[expert_ids[row_slots[:row_count]] - first]
            scale, sources = None, np.arange(len(x))
    codes, scales = _quantize_tokens(x, scale, quant_mode)
    rows, row_scales = _gather_rows(codes, sources, row_count), _gather_rows(scales, sources, row_count)
    return rows, torch.from_numpy(indices), token_counts, row_scales


def npu_moe_token_permute(
    tokens: torch.Tensor,
    indices: torch.Tensor,
    num_out_tokens: int | None = None,
    padded_mode: bool | None = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sort the slots of `indices` [T, k] or [T] by expert -> (rows [R, H], int32 row of each slot [T * k]).

    R is T * k. A positive `num_out_tokens` limits R, and a negative one drops that many rows from the end.
    """
    tokens = read_tensor(tokens, "tokens", _ROW_DTYPES, ("T", "H"))
    indices = read_tensor(indices, "indices", INDEX_DTYPES, (len(tokens), "k"), (len(tokens),))
    read_integer(padded_mode, "padded_mode", 0, (False,))
    row_slots, slot_rows = sort_slots(indices.numpy().ravel())
    choice_count = indices.shape[1] if indices.ndim == 2 else 1
    sources = row_slots[: read_integer(num_out_tokens, "num_out_tokens", 0) or None] // max(choice_count, 1)
    return _gather_rows(tokens, sources, len(sources)), torch.from_numpy(slot_rows)
