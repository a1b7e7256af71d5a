"""An MoE block on a checkpoint's weights: routing, the experts in float32 or on the cores, and combine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from aicore_kernels import torch_api
from aicore_kernels.torch_api.tensors import to_array, to_tensor
from moe_runner.deployment.deployment import Deployment
from moe_runner.execution.expert_layers import ExpertRunner
from moe_workloads.checkpoints.experts import MoeBlock
from moe_workloads.models import Model


@dataclass(frozen=True)
class Gating:
    is_normalized: bool
    """Whether the selected experts' scores are scaled to add up to 1."""
    uses_sigmoid: bool = False
    """Otherwise softmax. A sigmoid router also has a bias, and selects groups by their two best experts."""
    group_count: int = 1
    selected_group_count: int = 1
    scaling_factor: float = 1.0


def _read_deepseek_gating(config: Any) -> Gating:
    return Gating(
        is_normalized=config.norm_topk_prob,
        uses_sigmoid=True,
        group_count=config.n_group,
        selected_group_count=config.topk_group,
        scaling_factor=config.routed_scaling_factor,
    )


GATING_READERS: dict[str, Callable[[Any], Gating]] = {
    "deepseek_v3": _read_deepseek_gating,
    "granitemoe": lambda config: Gating(is_normalized=True),
    "mixtral": lambda config: Gating(is_normalized=True),
    "olmoe": lambda config: Gating(config.norm_topk_prob),
    "qwen3_moe": lambda config: Gating(config.norm_topk_prob),
}
"""By `model_type`: the architectures that can be evaluated."""


class Routing(NamedTuple):
    expert_ids: torch.Tensor
    """[tokens, top_k], as is `weights`."""
    weights: torch.Tensor
    rows: torch.Tensor
    """[tokens x top_k, hidden]: the tokens' rows, sorted by expert."""
    row_indices: torch.Tensor
    """[tokens x top_k]: each assignment's index in `rows`."""
    group_sizes: torch.Tensor
    """[experts]"""


class BlockOutput(NamedTuple):
    """All float32."""

    total: torch.Tensor
    """[tokens, hidden]"""
    expert_rows: torch.Tensor
    """[tokens x top_k, hidden], before the routing weights."""
    shared_rows: torch.Tensor | None


def route_tokens(block: MoeBlock, model: Model, gating: Gating, x: torch.Tensor) -> Routing:
    """The router runs in float32 on `x` [tokens, hidden], in every mode."""
    router_weight, bias = block.read_router()
    _, expert_ids, scores = torch_api.npu_moe_gating_top_k(
        x @ router_weight.T,
        model.top_k,
        bias=bias,
        k_group=gating.selected_group_count,
        group_count=gating.group_count,
        group_select_mode=1,
        norm_type=int(gating.uses_sigmoid),
        out_flag=True,
    )
    weights = scores.gather(1, expert_ids.long())  # the operator would normalize every sigmoid router's
    if gating.is_normalized:
        weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    rows, row_indices, group_sizes, _ = torch_api.npu_moe_init_routing_v2(
        x, expert_ids, expert_num=model.experts, expert_tokens_num_type=1, expert_tokens_num_flag=True
    )
    return Routing(expert_ids, weights * gating.scaling_factor, rows, row_indices, group_sizes)


def run_unquantized(block: MoeBlock, model: Model, x: torch.Tensor, routing: Routing) -> BlockOutput:
    """In float32, with one expert's weights in memory at a time."""

    def run_mlp(rows: torch.Tensor, prefix: str, expert: int) -> torch.Tensor:
        gate, up = (rows @ block.read_weight(f"{prefix}gate_up", expert).T).chunk(2, dim=1)
        activations = functional.silu(gate) * up
        return activations @ block.read_weight(f"{prefix}down", expert).T

    groups = enumerate(routing.rows.split(routing.group_sizes.tolist()))
    expert_rows = torch.cat([run_mlp(rows, "", expert) for expert, rows in groups if len(rows)])
    return _combine_outputs(routing, expert_rows, run_mlp(x, "shared_", 0) if model.shared_width else None)


def run_on_cores(
    runner: ExpertRunner, deployment: Deployment, layer: int, x: torch.Tensor, routing: Routing
) -> BlockOutput:
    """As a server does: rows, routing weights and outputs are bf16."""
    token_rows, expert_rows = (to_array(rows.bfloat16())[0] for rows in (x, routing.rows))
    expert_outputs, shared_outputs = runner.run_experts(
        deployment, layer, token_rows, expert_rows, routing.group_sizes.numpy()
    )
    shared_rows = None if shared_outputs is None else to_tensor(shared_outputs, "bf16")
    return _combine_outputs(routing, to_tensor(expert_outputs, "bf16"), shared_rows)


def _combine_outputs(
    routing: Routing, expert_rows: torch.Tensor, shared_rows: torch.Tensor | None
) -> BlockOutput:
    weights = routing.weights.to(expert_rows.dtype)
    total = torch_api.npu_moe_token_unpermute(expert_rows, routing.row_indices, weights)
    if shared_rows is None:
        return BlockOutput(total.float(), expert_rows.float(), None)
    return BlockOutput((total + shared_rows).float(), expert_rows.float(), shared_rows.float())
