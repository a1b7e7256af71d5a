"""torch_npu's operators that sum each token's expert outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aicore_kernels.routing.combine import accumulate_rows
from aicore_kernels.torch_api.validation import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_index_range,
    read_integer,
    read_tensor,
)
from moe_common.arrays import Float32Array
from moe_common.errors import InputError


def _add_weighted_rows(
    totals: torch.Tensor, rows: torch.Tensor, slot_rows: NDArray[Any], weights: Float32Array
) -> None:
    """`accumulate_rows` of `rows` [R, H] into float32 `totals` [T, H]; the other arrays are [T, k]."""
    if rows.numel():
        words = (rows.float() if rows.dtype == torch.float16 else rows).flatten().contiguous()
        accumulate_rows(
            words.view(torch.uint16).numpy().reshape(len(rows), -1),
            np.ascontiguousarray(slot_rows, np.int64),
            np.ascontiguousarray(weights),
            totals.numpy(),
        )


def npu_moe_token_unpermute(
    permuted_tokens: torch.Tensor,
    sorted_indices: torch.Tensor,
    probs: torch.Tensor | None = None,
    padded_mode: bool | None = False,
    restore_shape: Sequence[int] | None = None,
) -> torch.Tensor:
    """y[t] = sum over j of probs[t, j] * permuted_tokens[sorted_indices[t * k + j]], as [T, H].

    Without `probs` [T, k], k is 1. A slot whose probability is 0, or whose index is beyond the last row, is
    skipped without reading the row. `restore_shape` applies to `padded_mode` only, which is not supported.
    """
    rows = read_tensor(permuted_tokens, "permuted_tokens", FLOAT_DTYPES, ("R", "H"))
    read_integer(padded_mode, "padded_mode", 0, (False,))
    indices = read_tensor(sorted_indices, "sorted_indices", INDEX_DTYPES, ("T * k",)).numpy()
    if probs is None:
        weights = np.ones((len(indices), 1), np.float32)
    else:
        weights = read_tensor(probs, "probs", FLOAT_DTYPES, ("T", "k")).float().numpy()
    if weights.size != len(indices):
        raise InputError(f"probs has shape {weights.shape}; pass one for each of the {len(indices)} indices")
    indices = indices.reshape(weights.shape)
    is_read = (weights != 0) & (indices < len(rows))
    if (is_read & (indices < 0)).any():
        raise InputError("sorted_indices is negative where probs is not 0; give dropped slots probability 0")
    totals = torch.zeros(len(weights), rows.shape[1], dtype=torch.float32)
    _add_weighted_rows(totals, rows, np.where(is_read, indices, -1), weights)
    return totals.to(rows.dtype)


def npu_moe_finalize_routing(
    expanded_permuted_rows: torch.Tensor,
    skip1: torch.Tensor | None,
    skip2: torch.Tensor | None,
    bias: torch.Tensor | None,
    scales: torch.Tensor | None,
    expanded_src_to_dst_row: torch.Tensor,
    export_for_source_row: torch.Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> torch.Tensor:
    """y[t] = skip1[t] + skip2[t] + sum over j of scales[t, j] * (rows[index[p]] + bias[expert[t, j]]).

    p is j * T + t for `drop_pad_mode` 0 and 1, and t * k + j for 2 and 3. Modes 0 and 2 take rows [T * k, H],
    and modes 1 and 3 [E, capacity, H]. A slot with index -1 contributes nothing. `export_for_source_row`
    [T, k] holds the expert ids, for `bias` [E, H]. Without `scales` [T, k], each token has `k` weights of 1.
    """
    mode = read_integer(drop_pad_mode, "drop_pad_mode", 0, (0, 1, 2, 3))
    row_shape = ("E", "capacity", "H") if mode % 2 else ("T * k", "H")
    rows = read_tensor(expanded_permuted_rows, "expanded_permuted_rows", FLOAT_DTYPES, row_shape).flatten(
        0, -2
    )
    indices = read_tensor(
        expanded_src_to_dst_row, "expanded_src_to_dst_row", INDEX_DTYPES, ("T * k",)
    ).numpy()
    check_index_range(indices, "expanded_src_to_dst_row", -1, len(rows))
    if scales is not None:
        weights = read_tensor(scales, "scales", FLOAT_DTYPES, ("T", "k")).float().numpy()
    elif (k := read_integer(k, "k", 1)) > 0:
        weights = np.ones((len(indices) // k, k), np.float32)
    else:
        raise InputError(f"k={k} must be at least 1")
    if weights.size != len(indices):
        raise InputError(
            f"expanded_src_to_dst_row has {len(indices)} indices, but scales or k imply {weights.shape}"
        )
    slot_rows = indices.reshape(weights.shape) if mode >= 2 else indices.reshape(weights.shape[::-1]).T

    if skip1 is None and skip2 is not None:
        raise InputError("skip2 requires skip1; pass a single residual as skip1")
    totals = torch.zeros(len(weights), rows.shape[1], dtype=torch.float32)
    for parameter, skip in (("skip1", skip1), ("skip2", skip2)):
        if skip is not None:
            totals += read_tensor(skip, parameter, (rows.dtype,), tuple(totals.shape))
    _add_weighted_rows(totals, rows, slot_rows, weights)
    if bias is not None:
        if export_for_source_row is None:
            raise InputError("bias requires export_for_source_row, the expert ids that select its rows")
        bias = read_tensor(bias, "bias", (rows.dtype,), ("E", rows.shape[1]))
        expert_ids = read_tensor(export_for_source_row, "export_for_source_row", INDEX_DTYPES, weights.shape)
        check_index_range(expert_ids.numpy()[slot_rows >= 0], "export_for_source_row", 0, len(bias))
        _add_weighted_rows(totals, bias, np.where(slot_rows >= 0, expert_ids.numpy(), -1), weights)
    return totals.to(rows.dtype)
