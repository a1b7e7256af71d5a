"""The keys under which Hugging Face configs state each parameter, and access to a config by parameter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from moe_common.errors import InputError
from moe_workloads.models.architectures import Architecture
from moe_workloads.models.model import MAX_SIZE, check_integer

KEYS = {
    "experts": (
        "n_routed_experts",
        "num_routed_experts",
        "num_experts",
        "moe_num_experts",
        "num_local_experts",
    ),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_topk",
        "moe_top_k",
    ),
    "hidden": ("hidden_size", "d_model"),
    "expert_width": ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size"),
    "latent_size": ("moe_latent_size", "routed_expert_hidden_size"),
    "activation": ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function"),
    "shared_count": ("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts"),
    "shared_width": (
        "shared_expert_intermediate_size",
        "shared_experts_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
        "share_expert_dims",
    ),
    "expert_groups": ("n_group", "num_expert_group", "num_expert_groups"),
    "layers": ("num_hidden_layers", "n_layers", "num_layers"),
    "draft_layers": (
        "num_nextn_predict_layers",
        "num_mtp_layers",
        "mtp_num_hidden_layers",
        "num_mtp_modules",
    ),
    # The MoE layers; moe_layers.py interprets these.
    "block_types": ("layers_block_type", "hybrid_override_pattern"),
    "layer_types": ("mlp_layer_types",),
    "moe_layer_ids": ("moe_layers", "moe_layers_enum"),
    "dense_layer_ids": ("mlp_only_layers",),
    "leading_dense_layers": (
        "first_k_dense_replace",
        "num_dense_layers",
        "num_dense_blocks",
        "dense_mlp_idx",
        "moe_layer_start_index",
    ),
    "last_moe_layer": ("moe_layer_end_index",),
    "layer_frequency": ("moe_layer_freq",),
    "sparse_step": ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"),
    "layer_period": ("expert_layer_period",),
    "layer_offset": ("expert_layer_offset",),
    # The KV cache.
    "heads": ("num_attention_heads", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_attention_groups", "kv_n_heads"),
    "head_dim": ("head_dim", "attention_head_dim"),
    "kv_lora_rank": ("kv_lora_rank",),
    "rope_dim": ("qk_rope_head_dim",),
}
"""Parameter -> its keys. The first that is not null is read."""

_SYNONYM_PARAMETERS = (
    "experts",
    "top_k",
    "latent_size",
    "shared_count",
    "shared_width",
    "leading_dense_layers",
    "sparse_step",
)
"""No key of these takes precedence over another, so all that are present must be equal."""

_STRUCTURE_KEY = re.compile(
    r"moe|expert|mlp|ffn|feed_?forward|glu|gated|latent|dense|sparse|share|intermediate|pattern|loop"
    r"|block_(type|config)|layer_(freq|interval|period|step)|encoder_layers|hybrid"
)
_NUMERICS_KEY = re.compile(
    r"loss|aux|coef|norm|bias|drop|jitter|scal(e|ing)|scor(e|ing)|dtype|fp32|capacity|limit|alpha|overlap"
    r"|chunk_size|parallel_size|router|routing"
)
_SIZE_WORDS = {"n", "num", "count", "dim", "width", "intermediate", "layer", "layers"}
_ATTENTION_KEY = re.compile(r"(?!.*(moe|expert|mlp|ffn)).*(attn|attention|window|kv|rope|mamba|^index)")
_MLP_LAYER_TYPE = re.compile(r"(.*_)?(moe|mlp|ffn|dense|sparse)|moe_.*")


def reject_config(reason: str) -> NoReturn:
    raise InputError(f"{reason}; describe the model in a TOML file and pass that as --model (docs/models.md)")


def get_mapping(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = values.get(key) or {}
    if not isinstance(value, dict):
        raise InputError(f"{key} is {value!r}; it must be a JSON object")
    return value


def find_structure_keys(values: Mapping[str, Any]) -> list[str]:
    """The keys whose name or value suggests that they define MoE layers, expert shapes or shared experts."""
    keys = []
    for key, value in values.items():
        if value in (None, [], {}) or (type(value) is int and value == 0):
            continue
        name = key.lower()
        is_numerics = _NUMERICS_KEY.search(name) and _SIZE_WORDS.isdisjoint(name.split("_"))
        is_unrelated = is_numerics or _ATTENTION_KEY.match(name)
        is_layer_list = isinstance(value, list) and any(_MLP_LAYER_TYPE.fullmatch(str(x)) for x in value)
        if (_STRUCTURE_KEY.search(name) and not is_unrelated) or ("layer" in name and is_layer_list):
            keys.append(key)
    return keys


@dataclass(frozen=True)
class Config:
    """The config of a language model. `architecture` is None if its `model_type` is unknown or absent."""

    values: Mapping[str, Any]
    keys: Mapping[str, tuple[str, ...]]
    defaults: Mapping[str, Any]
    architecture: Architecture | None

    def has_parameter(self, parameter: str) -> bool:
        """Whether the architecture has a layer or shared-expert parameter; an unknown one may have any."""
        return self.architecture is None or parameter in self.architecture.defaults

    def list_stated_keys(self, parameter: str) -> list[str]:
        """The keys of `parameter` that are set. Some configs write false for null."""
        values = {key: self.values.get(key) for key in self.keys[parameter]}
        return [key for key, value in values.items() if value is not None and value is not False]

    def get_key(self, parameter: str) -> str:
        """The key, for messages."""
        return (self.list_stated_keys(parameter) or self.keys[parameter])[0]

    def get_value(self, parameter: str) -> Any:
        """The stated value, else the default, else None."""
        if stated_keys := self.list_stated_keys(parameter):
            return self.values[stated_keys[0]]
        default = self.defaults.get(parameter)
        # A null cancels a default size: `"n_shared_experts": null` means none.
        is_null = any(key in self.values for key in self.keys[parameter])
        return None if is_null and isinstance(default, int) else default

    def get_int(self, parameter: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
        """Without a `default`, the parameter is required. A list of equal values per layer is accepted."""
        value = self.get_value(parameter)
        if value is None:
            if default is None:
                reject_config(f"{' or '.join(self.keys[parameter])} is missing")
            return default
        key = self.get_key(parameter)
        result = _parse_uniform_int(key, value, low, high)
        if parameter in _SYNONYM_PARAMETERS:
            for other_key in self.list_stated_keys(parameter)[1:]:
                other_value = _parse_uniform_int(other_key, self.values[other_key], low, high)
                if other_value != result:
                    raise InputError(f"{key} is {result}, but {other_key} is {other_value}; remove one")
        return result

    def reject_contradiction(self, parameter: str) -> NoReturn:
        key = self.get_key(parameter)
        if self.architecture is None:
            reject_config(f"{key} contradicts the other keys, and model_type is unknown or absent")
        reject_config(f"{key} contradicts model_type {self.values['model_type']!r}, which does not read it")


def _parse_uniform_int(key: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, list) and value:
        if any(element != value[0] for element in value):
            reject_config(f"{key} lists different values, but all MoE layers must have the same shape")
        value = value[0]
    return check_integer(key, value, low, high)
