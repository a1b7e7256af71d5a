"""Everything of a transformers model but its MoE blocks, with one layer's weights in memory at a time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from moe_workloads.checkpoints.experts import BLOCK_NAMES
from moe_workloads.checkpoints.tensors import Checkpoint

_EMBEDDING_NAME = "model.embed_tokens"
_HEAD_NAME = "lm_head"


class LayerInput(NamedTuple):
    hidden_states: torch.Tensor
    """[tokens, hidden] of one prompt."""
    arguments: dict[str, Any]
    """What the model passes to every layer: position embeddings and the attention mask."""


class _Recorder(nn.Module):
    """Replaces a module: records its arguments, and returns `output` or else zeros."""

    output: torch.Tensor | None = None

    def forward(self, hidden_states: torch.Tensor, **arguments: Any) -> torch.Tensor:
        self.input = LayerInput(hidden_states[0], arguments)
        return torch.zeros_like(hidden_states) if self.output is None else self.output[None]


class StreamedNetwork:
    """Runs in float32. The modules are transformers' own, so no code of the checkpoint runs."""

    def __init__(self, config: Any, moe_layers: tuple[int, ...]) -> None:
        with torch.device("meta"):
            self._network = AutoModelForCausalLM.from_config(
                copy.deepcopy(config),
                dtype=torch.float32,
                attn_implementation="sdpa",
                trust_remote_code=False,
            ).eval()
        body = self._network.model
        body.rotary_emb = type(body.rotary_emb)(config=config)  # its tables are computed, not stored
        self._layers = list(body.layers)
        self._moe_recorder, self._layer_recorder = _Recorder(), _Recorder()
        for layer in moe_layers:
            block_name = next(name for name in BLOCK_NAMES if hasattr(self._layers[layer], name))
            setattr(self._layers[layer], block_name, self._moe_recorder)
        body.layers = nn.ModuleList([self._layer_recorder])
        self._head_tensor_prefix = _EMBEDDING_NAME if config.tie_word_embeddings else _HEAD_NAME
        self.residual_multiplier: float = getattr(config, "residual_multiplier", 1.0)
        """Of an MoE block's output."""

    def list_tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """By their names in a checkpoint."""
        return {
            f"{prefix}.{name}": tuple(tensor.shape)
            for prefix, module in self._list_modules()
            for name, tensor in module.state_dict().items()
        }

    def estimate_module_bytes(self) -> int:
        """Of the largest part that is loaded at once."""
        return max(
            sum(tensor.nbytes for tensor in module.state_dict().values())
            for _, module in self._list_modules()
        )

    def embed_prompts(self, checkpoint: Checkpoint, prompts: list[list[int]]) -> list[LayerInput]:
        body = self._network.model
        inputs = []
        self._layer_recorder.output = None
        with (
            _load_weights(checkpoint, _EMBEDDING_NAME, body.embed_tokens),
            _load_weights(checkpoint, "model.norm", body.norm),
        ):
            for token_ids in prompts:
                body(input_ids=torch.tensor([token_ids]), use_cache=False)
                inputs.append(self._layer_recorder.input)
        return inputs

    @contextmanager
    def load_layer(self, checkpoint: Checkpoint, layer: int) -> Iterator[None]:
        with _load_weights(checkpoint, f"model.layers.{layer}", self._layers[layer]):
            yield

    def run_layer(self, layer: int, layer_input: LayerInput) -> torch.Tensor:
        """[tokens, hidden]: the loaded layer's output, without that of its MoE block."""
        output: torch.Tensor = self._layers[layer](layer_input.hidden_states[None], **layer_input.arguments)
        return output[0]

    def get_moe_input(self) -> torch.Tensor:
        """[tokens, hidden] of the last `run_layer` of an MoE layer."""
        return self._moe_recorder.input.hidden_states

    @contextmanager
    def load_head(self, checkpoint: Checkpoint) -> Iterator[None]:
        with (
            _load_weights(checkpoint, "model.norm", self._network.model.norm),
            _load_weights(checkpoint, self._head_tensor_prefix, self._network.lm_head),
        ):
            yield

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """[tokens, vocabulary] from the last layer's output, with the model's own final scaling."""
        self._layer_recorder.output = hidden_states
        logits: torch.Tensor = self._network(inputs_embeds=hidden_states[None], use_cache=False).logits[0]
        return logits

    def _list_modules(self) -> list[tuple[str, nn.Module]]:
        """(prefix of its tensors, module)"""
        return [
            (_EMBEDDING_NAME, self._network.model.embed_tokens),
            *((f"model.layers.{index}", layer) for index, layer in enumerate(self._layers)),
            ("model.norm", self._network.model.norm),
            (self._head_tensor_prefix, self._network.lm_head),
        ]


@contextmanager
def _load_weights(checkpoint: Checkpoint, prefix: str, module: nn.Module) -> Iterator[None]:
    placeholders = module.state_dict()
    module.load_state_dict(
        {name: checkpoint.read_tensor(f"{prefix}.{name}") for name in placeholders}, assign=True
    )
    try:
        yield
    finally:
        module.load_state_dict(placeholders, assign=True)
