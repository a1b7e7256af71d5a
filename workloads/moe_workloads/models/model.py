"""The shape of an MoE model, and checks of the values that describe it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from moe_common.errors import InputError
from moe_workloads.models.attention import Attention, list_projections

MAX_SIZE = 2**20
_LAYER_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*(?:/\s*([1-9]\d{0,8})\s*)?)?")

ACTIVATIONS = ("silu", "gelu", "relu", "relu2")
"""gelu is the tanh approximation, and relu2 is the square of relu."""


@dataclass(frozen=True)
class Model:
    """The field names are keys in stored files."""

    name: str
    experts: int  # routed experts per layer
    top_k: int
    hidden: int
    expert_width: int
    layers: int  # including dense layers
    moe_layers: tuple[int, ...]  # layer ids
    shared_width: int  # total width of a layer's shared experts; 0 if it has none
    kv_heads: int
    kv_dim: int  # for latent attention, the latent rank plus the RoPE dimension
    kv_tensors: int = 2  # K and V; latent attention caches one tensor with one head
    expert_groups: int = 1
    draft_layers: int = 0  # multi-token prediction layers, numbered after the last layer
    latent_size: int = 0  # if not 0, tokens are projected to this size around the routed experts
    gated: bool = True  # an expert has gate, up and down matrices; otherwise up and down only
    activation: str = "silu"  # one of `ACTIVATIONS`
    attention: tuple[Attention, ...] = ()  # empty if not described; a layer is in at most one record
    attention_error: str = ""  # why `attention` is empty, for messages
    vocabulary: int = 0
    tied_embeddings: bool = False  # the LM head is the embedding table
    dense_layers: tuple[int, ...] = ()  # ids of the layers with a dense MLP
    dense_width: int = 0
    residual_streams: int = 1  # above 1, hyper-connections mix the streams around each block

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `asdict`, after which tuples may have become lists."""
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
        }
        fields["attention"] = tuple(
            Attention(**record | {"layers": tuple(record["layers"])})
            for record in values.get("attention", ())
        )
        return cls(**fields)

    @property
    def expert_input_size(self) -> int:
        """Length of a routed expert's input and output rows. The shared experts use `hidden`."""
        return self.latent_size or self.hidden

    @property
    def kv_bytes_per_token(self) -> int:
        """Size in a 16-bit KV cache over all layers; an upper bound if some lack full attention."""
        return self.layers * self.kv_tensors * self.kv_heads * self.kv_dim * 2

    @property
    def parameter_count(self) -> int | None:
        """Without norms, biases and draft layers. None if the attention is not described."""
        if not self.attention:
            return None
        matrix_count = 3 if self.gated else 2
        expert_count = matrix_count * self.experts * self.expert_input_size * self.expert_width
        other_width = (
            matrix_count * self.shared_width + 2 * self.latent_size + self.experts
        )  # with the router
        attention_count = sum(
            len(attention.layers) * projection.parameter_count
            for attention in self.attention
            for projection in list_projections(attention, self.hidden)
        )
        return (
            len(self.moe_layers) * (expert_count + self.hidden * other_width)
            + len(self.dense_layers) * matrix_count * self.hidden * self.dense_width
            + attention_count
            + (1 if self.tied_embeddings else 2) * self.vocabulary * self.hidden
        )


def check_integer(key: str, value: Any, low: int, high: int) -> int:
    if type(value) not in (int, float) or not low <= value <= high or value % 1:
        raise InputError(f"{key} is {value!r}; it must be an integer from {low} to {high:,}")
    return int(value)


def check_flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{key} is {value!r}; it must be true or false, without quotes")
    return value


def parse_layer_ids(key: str, value: Any, layer_count: int) -> tuple[int, ...]:
    """Ascending ids from a list or a string of ids and inclusive ranges: `"1, 4-7, 9-47/2"` (step 2)."""
    if not isinstance(value, list | str):
        raise InputError(f'{key} is {value!r}; it must be a list of layer ids, or ranges such as "3-60"')
    entries = [value] if isinstance(value, str) else value
    layers: set[int] = set()
    for text in filter(str.strip, ",".join(map(str, entries)).split(",")):
        match = _LAYER_RANGE.fullmatch(text)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < layer_count:
            raise InputError(
                f"{key} has {text.strip()!r}; each entry must be a layer id from 0 to {layer_count - 1}, "
                'or an ascending range of them such as "3-60" or, with a step, "1-47/2"'
            )
        new_layers = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if repeated_layers := layers.intersection(new_layers):  # also true of a list of 0/1 flags
            raise InputError(f"{key} has layer {min(repeated_layers)} twice; list the id of each layer once")
        layers.update(new_layers)
    return tuple(sorted(layers))
