"""The attention, dense layers and vocabulary of a Hugging Face config."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moe_common.errors import InputError
from moe_workloads.models.attention import Attention, check_attention
from moe_workloads.models.attention_architectures import (
    ATTENTION_ARCHITECTURES,
    ATTENTION_KEYS,
    CHUNKED,
    FULL,
    INDEXED,
    LAYER_TYPE_ALIASES,
    LINEAR,
    MLP_BLOCK,
    MOE_BLOCK,
    SLIDING,
    SPARSE_POOLS,
    UNCOVERED_ARCHITECTURES,
    AttentionArchitecture,
)
from moe_workloads.models.config_keys import Config, get_mapping
from moe_workloads.models.model import Model

_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "num_kv_shared_layers": (0,),
    "use_cla": (False,),  # cross-layer attention
    "use_bidirectional_attention": (False, "vision"),
    "is_causal": (True,),
    # Layers that reuse the selection of an earlier layer's indexer.
    "index_topk_freq": (0, 1),
    "index_topk_pattern": (),
}
"""Key -> the values other than null with which the records are complete, in any architecture."""

_ATTENTION_KEY = re.compile(
    r"att(n|ention)|head|window|sliding|chunk|kv|query|mamba|ssm|state|conv|linear|recurren|index|compress"
    r"|lora|rank|gating|gate|hyper|stream|gram|embed|layer|block|hybrid|encoder|cross|sparse|pool|memory"
    r"|(^|_)(q|k|v|qk|key|value|swa|mla|kda|gdn|nsa|dsa|hc|mhc|local|global|rel|ple)(_|$)"
)
_UNRELATED_KEY = re.compile(
    r"bias|drop|norm(?!_rank)|eps|scal(e|ing)|multiplier|softcap|clip|dtype|fp32|implementation|initializer|loss"
    r"|rope|rotary|position_embedding|token_(id|index)|output_(attentions|hidden_states)|^mtp_|^top_k$"
)
_MAX_ERROR_LENGTH = 160


def add_attention(model: Model, config: Config) -> Model:
    """`model` with the fields that a whole step needs, or with the reason why `config` does not give them."""
    try:
        return replace(model, **_parse_fields(model, config))
    except InputError as error:
        reason = str(error).partition("; ")[0]  # without the fix, since the config is not rejected
        return replace(model, attention_error=textwrap.shorten(reason, _MAX_ERROR_LENGTH))


def _parse_fields(model: Model, config: Config) -> dict[str, Any]:
    architecture = _select_architecture(config)
    config = replace(
        config,
        keys={**config.keys, **ATTENTION_KEYS, **architecture.keys},
        defaults={**config.defaults, **architecture.defaults},
    )
    layer_types = _parse_layer_types(config, architecture, model.layers)
    _check_unread_keys(config, architecture)
    if MLP_BLOCK in architecture.layer_types:
        dense_layers = tuple(layer for layer, name in enumerate(layer_types) if name == MLP_BLOCK)
    else:
        dense_layers = tuple(layer for layer in range(model.layers) if layer not in model.moe_layers)
    return {
        "attention": _parse_records(config, architecture, layer_types),
        "vocabulary": config.get_int("vocabulary"),
        "tied_embeddings": _parse_flag(config, "tied_embeddings"),
        "dense_layers": dense_layers,
        "dense_width": _parse_dense_width(config) if dense_layers else 0,
        "residual_streams": config.get_int("residual_streams", default=1),
    }


def _select_architecture(config: Config) -> AttentionArchitecture:
    model_type = config.values["model_type"]
    if model_type in UNCOVERED_ARCHITECTURES:
        raise InputError(f"model_type {model_type!r} has {UNCOVERED_ARCHITECTURES[model_type]}")
    if config.architecture is not None:
        return ATTENTION_ARCHITECTURES[model_type]

    keys = {**config.keys, **ATTENTION_KEYS}
    unread_parameters = {"block_types"}
    if config.get_value("kv_lora_rank"):
        has_indexer = any(config.values.get(key) for key in keys["index_top_k"])
        architecture = AttentionArchitecture("mla", (INDEXED,) if has_indexer else (FULL,))
        known_keys = {"qk_head_dim", "q_head_dim"}  # sums of other keys
    else:
        architecture = AttentionArchitecture("gqa", (FULL, SLIDING))
        unread_parameters |= {"query_rank", "nope_dim", "latent_value_dim"}
        known_keys = set()
    if INDEXED not in architecture.layer_types:
        unread_parameters |= {"index_heads", "index_dim", "index_top_k"}
    known_keys |= {"use_sliding_window", "indexer_types", *_NEUTRAL_VALUES}
    known_keys.update(*(keys[parameter] for parameter in keys.keys() - unread_parameters))
    for key, value in config.values.items():
        name = key.lower()
        if (
            value
            and key not in known_keys
            and _ATTENTION_KEY.search(name)
            and not _UNRELATED_KEY.search(name)
        ):
            raise InputError(f"the key {key!r} may change the attention, and model_type is unknown or absent")
    return architecture


def _check_unread_keys(config: Config, architecture: AttentionArchitecture) -> None:
    """Raise if a key describes attention that the records of `architecture` would leave out."""
    values = config.values
    for key, neutral_values in _NEUTRAL_VALUES.items():
        if values.get(key) is not None and values[key] not in neutral_values:
            raise InputError(f"{key} is {values[key]!r}, which is not modelled")
    indexer_types = values.get("indexer_types") or []
    if not isinstance(indexer_types, list) or any(name != "full" for name in indexer_types):
        raise InputError("indexer_types has layers without their own indexer")
    if config.get_value("layer_inputs"):
        raise InputError(f"{config.get_key('layer_inputs')} adds an embedding table for each layer")

    if config.architecture is None:  # `sliding_window` alone does not say which layers have it
        has_window = SLIDING in architecture.layer_types and bool(config.list_stated_keys("attention_types"))
    else:
        has_window = architecture.has_uniform_window or SLIDING in architecture.layer_types
    is_read = {
        "sliding_window": has_window or values.get("use_sliding_window") is False,
        "kv_lora_rank": architecture.kind == "mla",
        "index_topk": not {INDEXED, SPARSE_POOLS}.isdisjoint(architecture.layer_types),
        "per_layer_config": architecture.has_layer_configs,
    }
    for key in is_read:
        if values.get(key) and not is_read[key]:
            raise InputError(f"{key} is set, but model_type does not establish which layers use it")
    for key, expected in (
        ("use_mla", architecture.kind == "mla"),
        ("attn_output_gate", architecture.output_gate),
    ):
        if values.get(key) not in (None, expected):
            raise InputError(f"{key} is {values[key]!r}, which contradicts the other keys or model_type")


def _parse_layer_types(config: Config, architecture: AttentionArchitecture, layer_count: int) -> list[str]:
    entries = config.get_value("attention_types")
    if entries is None:
        if architecture.get_layer_type is None:
            return [architecture.layer_types[0]] * layer_count
        return [architecture.get_layer_type(config, layer, layer_count) for layer in range(layer_count)]
    key = config.get_key("attention_types")
    if not isinstance(entries, list | str) or len(entries) < layer_count:  # draft layers may follow
        raise InputError(f"{key} does not list the {layer_count} layers")
    aliases = {**LAYER_TYPE_ALIASES, **architecture.type_aliases}
    layer_types = [aliases.get(name, name) for name in map(str, entries[:layer_count])]
    for entry, layer_type in zip(entries, layer_types, strict=False):
        if layer_type not in architecture.layer_types:
            raise InputError(f"{key} has the layer type {entry!r}, which is unknown for this model_type")
    return layer_types


def _parse_records(
    config: Config, architecture: AttentionArchitecture, layer_types: list[str]
) -> tuple[Attention, ...]:
    """One record for each distinct attention, in the order of their first layers."""
    record_layers = defaultdict(list)
    layer_configs = _parse_layer_configs(config)
    for layer, layer_type in enumerate(layer_types):
        if layer_type in (MOE_BLOCK, MLP_BLOCK):
            continue
        values = {**config.values}
        if architecture.get_layer_values:
            values |= architecture.get_layer_values(config, layer, layer_type)
        values |= layer_configs.get(str(layer), {})
        record = _parse_layer(replace(config, values=values), architecture, layer_type)
        check_attention(record)
        record_layers[record].append(layer)
    if not record_layers:
        raise InputError(f"{config.get_key('attention_types')} has no attention layer")
    return tuple(replace(record, layers=tuple(layers)) for record, layers in record_layers.items())


def _parse_layer_configs(config: Config) -> dict[str, Mapping[str, Any]]:
    """Layer id -> the config values that it replaces. transformers pads the ids with zeros."""
    entries = get_mapping(config.values, "per_layer_config")
    known_keys = {key for name in ("heads", "kv_heads", "head_dim", "window") for key in config.keys[name]}
    for layer in entries:
        if unknown_keys := sorted(get_mapping(entries, layer).keys() - known_keys):
            raise InputError(f"per_layer_config changes {unknown_keys[0]!r} in layer {layer!r}")
    return {str(layer).lstrip("0") or "0": get_mapping(entries, layer) for layer in entries}


def _parse_layer(config: Config, architecture: AttentionArchitecture, layer_type: str) -> Attention:
    if layer_type == LINEAR:
        return Attention(
            "linear",
            layers=(),
            heads=config.get_int("linear_heads"),
            head_dim=config.get_int("linear_key_dim"),
            value_dim=config.get_int("linear_value_dim"),
            kv_heads=config.get_int("linear_key_heads"),
        )
    if architecture.kind == "gqa":
        return _parse_gqa(config, architecture, layer_type)
    record = _parse_mla(config) if architecture.kind == "mla" else _parse_compressed(config, layer_type)
    if layer_type not in (INDEXED, SPARSE_POOLS):
        return record
    return replace(
        record,
        index_heads=config.get_int("index_heads"),
        index_dim=config.get_int("index_dim"),
        index_top_k=config.get_int("index_top_k"),
    )


def _parse_gqa(config: Config, architecture: AttentionArchitecture, layer_type: str) -> Attention:
    head_count = config.get_int("heads")
    head_dim = config.get_int("head_dim", default=max(1, config.get_int("hidden") // head_count))
    window = 0
    is_window_enabled = config.values.get("use_sliding_window", not architecture.has_window_switch)
    if layer_type in (SLIDING, CHUNKED):
        if not is_window_enabled:
            raise InputError(f"layer_types has {layer_type!r}, but use_sliding_window is not true")
        window = config.get_int("window")
    elif architecture.has_uniform_window and is_window_enabled:
        window = config.get_int("window", default=0, low=0)
    return Attention(
        "gqa",
        layers=(),
        heads=head_count,
        head_dim=head_dim,
        value_dim=config.get_int("value_dim", default=head_dim),
        kv_heads=config.get_int("kv_heads", default=head_count),
        window=window,
        output_gate=architecture.output_gate or _parse_flag(config, "output_gate"),
        shared_kv_projection=_parse_flag(config, "shared_kv_projection"),
    )


def _parse_mla(config: Config) -> Attention:
    rope_dim = config.get_int("rope_dim", low=0)
    return Attention(
        "mla",
        layers=(),
        heads=config.get_int("heads"),
        head_dim=config.get_int("nope_dim") + rope_dim,
        value_dim=config.get_int("latent_value_dim"),
        query_rank=config.get_int("query_rank", default=0, low=0),
        kv_rank=config.get_int("kv_lora_rank"),
        rope_dim=rope_dim,
    )


def _parse_compressed(config: Config, layer_type: str) -> Attention:
    config.get_int("kv_heads", high=1)  # raises unless all heads share one cached vector
    return Attention(
        "compressed",
        layers=(),
        heads=config.get_int("heads"),
        head_dim=config.get_int("head_dim"),
        value_dim=config.get_int("head_dim"),
        window=config.get_int("window"),
        query_rank=config.get_int("query_rank"),
        rope_dim=config.get_int("rope_dim", low=0),
        compression=0 if layer_type == SLIDING else config.get_int("compression"),
        output_groups=config.get_int("output_groups"),
        output_rank=config.get_int("output_rank"),
    )


def _parse_dense_width(config: Config) -> int:
    if config.architecture is None and config.get_key("expert_width") == config.get_key("dense_width"):
        raise InputError("intermediate_size is the expert width, so that of the dense layers is unknown")
    return config.get_int("dense_width")


def _parse_flag(config: Config, parameter: str) -> bool:
    value = config.get_value(parameter)
    if value not in (None, False, True):
        raise InputError(f"{config.get_key(parameter)} is {value!r}; it must be true or false")
    return bool(value)
