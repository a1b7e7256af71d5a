"""Where checkpoints store an MoE block's weights."""

from typing import NamedTuple

import torch

from moe_common.errors import InputError
from moe_workloads.checkpoints.tensors import Checkpoint
from moe_workloads.models import Model

BLOCK_NAMES = ("mlp", "block_sparse_moe")
"""Of the MoE block within a decoder layer."""
_ROUTER_NAMES = ("gate.weight", "router.layer.weight", "router.weight")
_ROUTER_BIAS_NAME = "gate.e_score_correction_bias"


class _Layout(NamedTuple):
    """Tensor names within the block. A name without {} stacks all experts along its first axis."""

    gate_up: tuple[str, ...]
    down: tuple[str, ...]


_ROUTED_LAYOUTS = (
    _Layout(("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight"), ("experts.{}.down_proj.weight",)),
    _Layout(("experts.{}.w1.weight", "experts.{}.w3.weight"), ("experts.{}.w2.weight",)),
    _Layout(("input_linear.weight",), ("output_linear.weight",)),
    _Layout(("experts.gate_up_proj",), ("experts.down_proj",)),
)
_SHARED_LAYOUT = _Layout(
    ("shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"), ("shared_experts.down_proj.weight",)
)


class MoeBlock(NamedTuple):
    checkpoint: Checkpoint
    prefix: str
    router_name: str
    layout: _Layout

    def read_router(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The weight [experts, hidden], and the bias [experts] that only affects the choice."""
        bias_name = self.prefix + _ROUTER_BIAS_NAME
        bias = self.checkpoint.read_tensor(bias_name) if bias_name in self.checkpoint.tensors else None
        return self.checkpoint.read_tensor(self.prefix + self.router_name), bias

    def read_weight(self, matmul_name: str, expert: int) -> torch.Tensor:
        """float32 [N, K] of gate_up (the gate's rows first), down, shared_gate_up or shared_down."""
        parts = []
        for name in self._list_tensor_names(matmul_name):
            is_stacked = "{}" not in name and not matmul_name.startswith("shared_")
            parts.append(
                self.checkpoint.read_tensor(name.format(expert), expert if is_stacked else slice(None))
            )
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def check_shapes(self, model: Model, has_router_bias: bool) -> None:
        self.checkpoint.check_tensor(self.prefix + self.router_name, (model.experts, model.hidden))
        if has_router_bias:
            self.checkpoint.check_tensor(self.prefix + _ROUTER_BIAS_NAME, (model.experts,))
        shapes = {
            "gate_up": (2 * model.expert_width, model.hidden),
            "down": (model.hidden, model.expert_width),
        }
        if model.shared_width:
            shapes["shared_gate_up"] = (2 * model.shared_width, model.hidden)
            shapes["shared_down"] = (model.hidden, model.shared_width)
        for matmul_name, (n, k) in shapes.items():
            names = self._list_tensor_names(matmul_name)
            for name in names:
                if "{}" in name:
                    for expert in range(model.experts):
                        self.checkpoint.check_tensor(name.format(expert), (n // len(names), k))
                else:
                    stack_shape = () if matmul_name.startswith("shared_") else (model.experts,)
                    self.checkpoint.check_tensor(name, (*stack_shape, n // len(names), k))

    def _list_tensor_names(self, matmul_name: str) -> list[str]:
        layout = _SHARED_LAYOUT if matmul_name.startswith("shared_") else self.layout
        return [self.prefix + name for name in getattr(layout, matmul_name.removeprefix("shared_"))]


def find_moe_block(checkpoint: Checkpoint, layer: int) -> MoeBlock:
    for block_name in BLOCK_NAMES:
        prefix = f"model.layers.{layer}.{block_name}."
        router_names = [name for name in _ROUTER_NAMES if prefix + name in checkpoint.tensors]
        layouts = [
            layout for layout in _ROUTED_LAYOUTS if prefix + layout.down[0].format(0) in checkpoint.tensors
        ]
        if router_names and layouts:
            return MoeBlock(checkpoint, prefix, router_names[0], layouts[0])
    raise InputError(
        f"{checkpoint.directory} has no router and experts in layer {layer}; "
        "the weights do not match config.json"
    )
