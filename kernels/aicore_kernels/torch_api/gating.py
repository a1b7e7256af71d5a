"""torch_npu's gating operators: router logits to expert ids and weights."""

from collections.abc import Callable

import torch

from aicore_kernels.routing.selection import select_experts
from aicore_kernels.torch_api.validation import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_index_range,
    read_float,
    read_integer,
    read_tensor,
)
from moe_common.errors import InputError

_SCORE_FUNCTIONS: dict[int, Callable[[torch.Tensor], torch.Tensor]] = {
    0: lambda logits: logits.softmax(1),
    1: torch.sigmoid,
    2: lambda logits: torch.nn.functional.softplus(logits).sqrt(),
    3: torch.sigmoid,
}
"""Keyed by `norm_type`."""


def _look_up_experts(
    input_ids: torch.Tensor | None, tid2eid: torch.Tensor | None, k: int, token_count: int, expert_count: int
) -> torch.Tensor:
    """Hash routing: int32 [T, k], the rows of `tid2eid` [vocabulary, k] at `input_ids` [T]."""
    if input_ids is None or tid2eid is None:
        raise InputError("hash routing requires both input_ids and tid2eid")
    input_ids = read_tensor(input_ids, "input_ids", INDEX_DTYPES, (token_count,))
    tid2eid = read_tensor(tid2eid, "tid2eid", INDEX_DTYPES, ("vocabulary", k))
    check_index_range(input_ids.numpy(), "input_ids", 0, len(tid2eid))
    expert_ids = tid2eid[input_ids]
    check_index_range(expert_ids.numpy(), "tid2eid", 0, expert_count)
    return expert_ids.int()


def _select_top_k(
    keys: torch.Tensor, k: int, group_count: int, k_group: int, keys_per_group: int
) -> torch.Tensor:
    """`select_experts` of float32 `keys` [T, E], after the checks that the compiled loop relies on."""
    expert_count = keys.shape[1]
    if group_count < 1 or expert_count % group_count or (group_count > 1 and expert_count < 2 * group_count):
        raise InputError(
            f"group_count={group_count} must divide the {expert_count} experts into groups of at least 2"
        )
    if not 1 <= k_group <= group_count:
        raise InputError(f"k_group={k_group} must be from 1 to group_count={group_count}")
    candidate_count = k_group * expert_count // group_count
    if not 1 <= k <= candidate_count:
        raise InputError(f"k={k} must be from 1 to {candidate_count}, the number of selectable experts")
    return torch.from_numpy(
        select_experts(keys.contiguous().numpy(), k, group_count, k_group, keys_per_group)
    )


def npu_moe_gating_top_k(
    x: torch.Tensor,
    k: int,
    *,
    bias: torch.Tensor | None = None,
    input_ids: torch.Tensor | None = None,
    tid2eid: torch.Tensor | None = None,
    k_group: int | None = 1,
    group_count: int | None = 1,
    group_select_mode: int | None = 0,
    renorm: int | None = 0,
    norm_type: int | None = 0,
    out_flag: bool | None = False,
    routed_scaling_factor: float | None = 1.0,
    eps: float | None = 1e-20,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Logits x [T, E] -> (weights [T, k] in x's dtype, int32 expert ids [T, k], float32 scores [T, E]).

    Scores are, by `norm_type`, the softmax (0), sigmoid (1, 3) or square root of the softplus (2) of x.
    Experts are ranked by score + `bias` [E], within the best `k_group` of `group_count` groups. A group is
    ranked by its largest key (`group_select_mode` 0) or the sum of its two largest (1). With hash routing,
    the ids are tid2eid[input_ids] instead. Weights are the scores without bias, normalized with `renorm` or
    `norm_type` 1 or 2. The scores are returned whatever `out_flag` is.
    """
    x = read_tensor(x, "x", FLOAT_DTYPES, ("T", "E"))
    k = read_integer(k, "k", 0)
    norm_type = read_integer(norm_type, "norm_type", 0, _SCORE_FUNCTIONS)
    is_renormalized = read_integer(renorm, "renorm", 0, (0, 1)) or norm_type in (1, 2)
    scaling_factor = read_float(routed_scaling_factor, "routed_scaling_factor", 1.0)
    eps = read_float(eps, "eps", 1e-20)
    scores = _SCORE_FUNCTIONS[norm_type](x.float())
    if input_ids is None and tid2eid is None:
        expert_ids = _select_top_k(
            scores if bias is None else scores + read_tensor(bias, "bias", FLOAT_DTYPES, (x.shape[1],)),
            k,
            group_count=read_integer(group_count, "group_count", 1),
            k_group=read_integer(k_group, "k_group", 1),
            keys_per_group=1 + read_integer(group_select_mode, "group_select_mode", 0, (0, 1)),
        )
    else:
        expert_ids = _look_up_experts(input_ids, tid2eid, k, *x.shape)
    weights = scores.gather(1, expert_ids.long())
    if is_renormalized:
        weights /= weights.sum(1, keepdim=True) + eps
    if scaling_factor != 1:
        weights *= scaling_factor
    return weights.to(x.dtype), expert_ids, scores


def npu_moe_gating_top_k_softmax(
    x: torch.Tensor, finished: torch.Tensor | None = None, k: int | None = 1
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Logits x [T, E] or [B, S, E] -> (the k largest softmax values, int32 expert ids, int32 row indices).

    Each output is [T, k] or [B, S, k]. Row index [t, j] is j * T + t. The ids of a token whose `finished` is
    true are E.
    """
    x = read_tensor(x, "x", FLOAT_DTYPES, ("T", "E"), ("B", "S", "E"))
    k = read_integer(k, "k", 1)
    weights, expert_ids, _ = npu_moe_gating_top_k(x.flatten(0, -2), k)
    if finished is not None:
        finished = read_tensor(finished, "finished", (torch.bool,), tuple(x.shape[:-1]))
        expert_ids[finished.flatten()] = x.shape[-1]
    row_indices = torch.arange(weights.numel(), dtype=torch.int32).view(k, len(weights)).T.contiguous()
    shape = (*x.shape[:-1], k)
    return weights.view(shape), expert_ids.view(shape), row_indices.view(shape)
