"""Parsing of Hugging Face MoE configs, without importing transformers."""

from collections.abc import Mapping
from typing import Any

from moe_common.errors import InputError
from moe_workloads.limits import MAX_EXPERTS, MAX_LAYERS, MAX_TOP_K
from moe_workloads.models.architectures import (
    ARCHITECTURES,
    UNSUPPORTED_ARCHITECTURES,
    Architecture,
    read_default_sizes,
    resolve_model_type,
)
from moe_workloads.models.config_keys import KEYS, Config, find_structure_keys, get_mapping, reject_config
from moe_workloads.models.hf_attention import add_attention
from moe_workloads.models.model import Model
from moe_workloads.models.moe_layers import parse_layer_count, parse_moe_layers

_NESTING_KEYS = ("thinker_config", "text_config", "language_config", "llm_config")
"""Where multimodal models keep their language model, outermost first."""

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swiglu", "swigluoai", "situ"), "silu"),
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_tanh", "gelu_pytorch_tanh"), "gelu"),
    "relu": "relu",
    "relu2": "relu2",
}


def parse_model_config(values: Mapping[str, Any], name: str) -> Model:
    config = _resolve_config(_extract_language_model(values))
    architecture = config.architecture or Architecture()
    if config.get_value("experts") is None:
        raise InputError(f"{' or '.join(KEYS['experts'])} is missing; pass the config.json of an MoE model")
    expert_count = config.get_int("experts", low=architecture.min_experts, high=MAX_EXPERTS)
    top_k = config.get_int("top_k", high=min(expert_count, MAX_TOP_K))
    hidden_size = config.get_int("hidden")
    layer_count = parse_layer_count(config)
    expert_width = config.get_int("expert_width")
    model = Model(
        name=name,
        experts=expert_count,
        top_k=top_k,
        hidden=hidden_size,
        expert_width=expert_width,
        layers=layer_count,
        moe_layers=parse_moe_layers(config, layer_count),
        shared_width=_parse_shared_width(config, expert_width),
        **_parse_kv_fields(config, hidden_size, architecture.kv_tensors),
        expert_groups=_parse_expert_groups(config, expert_count),
        draft_layers=config.get_int("draft_layers", default=0, low=0, high=MAX_LAYERS),
        latent_size=config.get_int("latent_size", default=0, low=0),
        gated=architecture.gated,
        activation=_parse_activation(config),
    )
    return add_attention(model, config)


def _extract_language_model(values: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's keys in one mapping, with its `model_type` as the tables list it."""
    model_type = values.get("model_type")
    for key in _NESTING_KEYS:
        if isinstance(values.get(key), dict):
            # The LM head belongs to the outer model.
            head_values = {name: values[name] for name in values.keys() & {"tie_word_embeddings"}}
            values = values[key] | head_values
            model_type = values.get("model_type") or model_type
    model_type = resolve_model_type(str(model_type or ""))
    result = {**values, "model_type": model_type}
    if model_type == "dbrx":
        result = get_mapping(values, "ffn_config") | get_mapping(values, "attn_config") | result
        result["hidden_act"] = get_mapping(result, "ffn_act_fn").get("name")
    elif model_type == "inkling_text" and values.get("dense_intermediate_size") is not None:
        result["moe_intermediate_size"] = values.get("intermediate_size")
    elif model_type == "gemma4_text":
        result.setdefault("enable_moe_block", False)
        if values.get("use_double_wide_mlp") and values.get("num_kv_shared_layers"):
            reject_config("use_double_wide_mlp gives the layers different shared widths")
    return result


def _resolve_config(values: Mapping[str, Any]) -> Config:
    """Combine `values` with their architecture. Raise if they may describe more than a `Model` can."""
    model_type = values["model_type"]
    if model_type in UNSUPPORTED_ARCHITECTURES:
        reject_config(f"model_type {model_type!r} is not supported: {UNSUPPORTED_ARCHITECTURES[model_type]}")
    layer_overrides = get_mapping(values, "per_layer_config")
    for layer in layer_overrides:
        overrides = get_mapping(layer_overrides, layer)
        if varying_keys := find_structure_keys(overrides) + sorted(
            overrides.keys() & {"hidden_size", "skip"}
        ):
            reject_config(f"per_layer_config changes {varying_keys[0]!r} in layer {layer!r}")

    architecture = ARCHITECTURES.get(model_type)
    if architecture is None:
        keys = KEYS | {"expert_width": (*KEYS["expert_width"], "intermediate_size")}
        known_keys = {key for parameter_keys in keys.values() for key in parameter_keys}
        if unknown_keys := [key for key in find_structure_keys(values) if key not in known_keys]:
            reject_config(
                f"the unknown key {', '.join(map(repr, unknown_keys))} may change the MoE structure, "
                "and model_type is unknown or absent"
            )
        return Config(values, keys, {}, None)

    for key, required_value in architecture.required_values.items():
        if values.get(key) not in (None, required_value):
            reject_config(
                f"{key} is {values[key]!r}, but {model_type} is supported only with {required_value}"
            )
    defaults = {**read_default_sizes()[model_type], **architecture.defaults}
    return Config(values, {**KEYS, **architecture.keys}, defaults, architecture)


def _parse_shared_width(config: Config, expert_width: int) -> int:
    """Architectures state the number of shared experts, their total width, or the number and each width."""
    count = config.get_int("shared_count", default=0, low=0)
    width = config.get_int("shared_width", default=0, low=0)
    has_count, has_width = config.has_parameter("shared_count"), config.has_parameter("shared_width")
    is_count_stated = bool(config.list_stated_keys("shared_count"))
    is_width_stated = bool(config.list_stated_keys("shared_width"))
    if config.architecture is None:
        has_count, has_width = not is_width_stated, is_width_stated
    total_width = width if has_width else 0
    if has_count:
        total_width = count * (width if has_width else expert_width)

    # A key that was not used must agree with the result.
    if is_width_stated and not has_width and width != total_width:
        config.reject_contradiction("shared_width")
    if is_count_stated and not has_count and count not in (bool(total_width), total_width / expert_width):
        if config.architecture is not None:
            config.reject_contradiction("shared_count")
        reject_config(
            f"{config.get_key('shared_count')} is {count}, so {config.get_key('shared_width')} "
            "may be the width of each shared expert or of all"
        )
    return total_width


def _parse_activation(config: Config) -> str:
    name = config.get_value("activation") or "silu"
    activation = _ACTIVATIONS.get(str(name).lower())
    if activation is None:
        reject_config(f"{config.get_key('activation')} {name!r} is unknown")
    if config.architecture is None and activation != "silu":
        reject_config(
            f"with {config.get_key('activation')} {name!r}, experts may be gated or not, "
            "and model_type is unknown or absent"
        )
    return activation


def _parse_expert_groups(config: Config, expert_count: int) -> int:
    if config.list_stated_keys("expert_groups"):
        return config.get_int("expert_groups", low=0, high=expert_count) or 1
    default_count = config.get_int("expert_groups", default=1)
    return 1 if expert_count % default_count else default_count


def _parse_kv_fields(config: Config, hidden_size: int, tensor_count: int) -> dict[str, Any]:
    if latent_rank := config.get_int("kv_lora_rank", default=0, low=0):
        return {"kv_heads": 1, "kv_dim": latent_rank + config.get_int("rope_dim", low=0), "kv_tensors": 1}
    head_dim = config.get_int("head_dim", default=0) or max(1, hidden_size // config.get_int("heads"))
    head_count = config.get_int("kv_heads", default=0) or config.get_int("heads")
    return {"kv_heads": head_count, "kv_dim": head_dim, "kv_tensors": tensor_count}
