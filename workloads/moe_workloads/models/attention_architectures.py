"""What each `model_type` of transformers implies about its attention."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from moe_common.errors import InputError
from moe_workloads.models.architectures import Keys
from moe_workloads.models.config_keys import Config, get_mapping

ATTENTION_KEYS: Keys = {
    "vocabulary": ("vocab_size",),
    "tied_embeddings": ("tie_word_embeddings",),
    "dense_width": ("intermediate_size",),
    "residual_streams": (),
    "attention_types": ("layer_types",),
    "full_period": (),  # the last layer of each period has full attention
    "window": ("sliding_window",),
    "window_layer_bound": ("max_window_layers",),
    "value_dim": (),  # of GQA
    "output_gate": (),
    "shared_kv_projection": (),
    "layer_inputs": (),  # size of an embedding for each layer
    "query_rank": ("q_lora_rank",),
    "nope_dim": ("qk_nope_head_dim",),
    "latent_value_dim": ("v_head_dim",),
    "index_heads": ("index_n_heads",),
    "index_dim": ("index_head_dim",),
    "index_top_k": ("index_topk",),
    "linear_heads": (),
    "linear_key_heads": (),
    "linear_key_dim": (),
    "linear_value_dim": (),
}
"""Parameter -> its keys, in addition to `config_keys.KEYS`. Only some architectures have those without."""

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
LINEAR, INDEXED = "linear_attention", "indexed_attention"
SPARSE_POOLS, DENSE_POOLS = "compressed_sparse_attention", "heavily_compressed_attention"
MOE_BLOCK, MLP_BLOCK = "moe", "mlp"  # layers without attention

LAYER_TYPE_ALIASES = {"attention": FULL, "mamba": LINEAR, "deepseek_sparse_attention": INDEXED}

TypeRule = Callable[[Config, int, int], str]
"""(config, layer, layer count) -> the layer's type."""


@dataclass(frozen=True)
class AttentionArchitecture:
    kind: str = "gqa"  # of the layers that are not linear
    layer_types: tuple[str, ...] = (FULL,)  # the first is the default, unless there is a `get_layer_type`
    get_layer_type: TypeRule | None = None  # applies if the config lists no types
    type_aliases: Mapping[str, str] = field(default_factory=dict)
    keys: Keys = field(default_factory=dict)  # replaces the usual keys of a parameter
    defaults: Mapping[str, Any] = field(default_factory=dict)  # in addition to default_sizes.csv
    get_layer_values: Callable[[Config, int, str], Mapping[str, Any]] | None = None
    """(config, layer, layer type) -> config values that replace the model's in that layer."""
    output_gate: bool = False
    has_uniform_window: bool = False  # `sliding_window` applies to the layers of type `FULL`
    has_window_switch: bool = False  # `sliding_window` applies only with `use_sliding_window`
    has_layer_configs: bool = False  # it reads `per_layer_config`


def _define_periodic(other_type: str, period: int, *period_keys: str, **fields: Any) -> AttentionArchitecture:
    """An architecture in which each period of layers ends with full attention."""

    def get_layer_type(config: Config, layer: int, layer_count: int) -> str:
        return other_type if (layer + 1) % config.get_int("full_period", default=period) else FULL

    fields["keys"] = {"full_period": period_keys, **fields.get("keys", {})}
    return AttentionArchitecture(layer_types=(FULL, other_type), get_layer_type=get_layer_type, **fields)


def _define_sliding(is_full: Callable[[Config, int, int], bool], **fields: Any) -> AttentionArchitecture:
    """An architecture with full attention where `is_full(config, layer, layer_count)`, else a window."""

    def get_layer_type(config: Config, layer: int, layer_count: int) -> str:
        return FULL if is_full(config, layer, layer_count) else SLIDING

    return AttentionArchitecture(layer_types=(FULL, SLIDING), get_layer_type=get_layer_type, **fields)


def _is_every_sixth_or_last(config: Config, layer: int, layer_count: int) -> bool:
    return layer % 6 == 5 or layer == layer_count - 1


def _is_full_in_cohere(config: Config, layer: int, layer_count: int) -> bool:
    """The leading dense layers have their own period."""
    dense_count = config.get_int("prefix_layers", default=0, low=0)
    if layer < dense_count:
        return (layer + 1) % config.get_int("prefix_period", default=1) == 0
    return (layer - dense_count + 1) % config.get_int("full_period", default=4) == 0


def _is_full_in_dots1(config: Config, layer: int, layer_count: int) -> bool:
    return not config.get_value("window") or layer < config.get_int("window_layer_bound", default=62, low=0)


def _is_full_in_qwen2(config: Config, layer: int, layer_count: int) -> bool:
    if not config.values.get("use_sliding_window"):
        return True
    return layer % 2 == 1 or layer >= config.get_int("window_layer_bound", default=28, low=0)


def _get_llama_layer_type(config: Config, layer: int, layer_count: int) -> str:
    """The layers with RoPE are chunked."""
    if rope_flags := config.values.get("no_rope_layers"):
        has_rope = _get_layer_entry("no_rope_layers", rope_flags, layer)
    else:
        has_rope = (layer + 1) % config.get_int("full_period", default=4)
    return CHUNKED if has_rope and config.get_value("window") else FULL


def _get_layer_entry(key: str, entries: Any, layer: int) -> Any:
    if not isinstance(entries, list) or layer >= len(entries):
        raise InputError(f"{key} has no entry for layer {layer}")
    return entries[layer]


def _get_compressed_values(config: Config, layer: int, layer_type: str) -> dict[str, Any]:
    default_rates = {SLIDING: 0, SPARSE_POOLS: 4, DENSE_POOLS: 128}
    rate = (default_rates | get_mapping(config.values, "compress_rates"))[layer_type]
    rate_key = {SPARSE_POOLS: "compress_rate_csa", DENSE_POOLS: "compress_rate_hca"}.get(layer_type, "")
    values = {"compress_rates": config.values.get(rate_key) or rate}
    rope_fraction = config.values.get("partial_rotary_factor")
    if isinstance(rope_fraction, float) and 0 <= rope_fraction <= 1:
        values["qk_rope_head_dim"] = int(config.get_int("head_dim") * rope_fraction)
    elif config.get_value("rope_dim") is None:
        values["qk_rope_head_dim"] = config.get_int("head_dim") // 8
    return values


def _get_gemma_values(config: Config, layer: int, layer_type: str) -> dict[str, Any]:
    values = config.values
    if layer_type != FULL:
        return {"attention_k_eq_v": False}
    if "per_layer_config" in values:
        return {}
    kv_heads = values.get("attention_k_eq_v") and values.get("num_global_key_value_heads")
    return {
        "head_dim": values.get("global_head_dim", 512),
        "num_key_value_heads": kv_heads or config.get_value("kv_heads"),
    }


def _get_granite_values(config: Config, layer: int, layer_type: str) -> dict[str, Any]:
    """`mamba_d_head` may be "auto"."""
    inner_size = config.get_int("expansion", default=2) * config.get_int("hidden")
    return {"mamba_d_head": inner_size // config.get_int("linear_heads")}


def _get_laguna_values(config: Config, layer: int, layer_type: str) -> dict[str, Any]:
    """A gate for each head, unlike one for each element, is too small to count."""
    values: dict[str, Any] = {"gating": config.values.get("gating", True) not in (True, "per-head")}
    if head_counts := config.values.get("num_attention_heads_per_layer"):
        values["num_attention_heads"] = _get_layer_entry("num_attention_heads_per_layer", head_counts, layer)
    return values


def _get_mimo_values(config: Config, layer: int, layer_type: str) -> dict[str, Any]:
    if layer_type != SLIDING:
        return {}
    values = {"num_key_value_heads": 2 * config.get_int("kv_heads")}
    if config.list_stated_keys("preceding_tokens"):
        values["sliding_window"] = config.get_int("preceding_tokens") + 1
    names = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    return values | {name: config.values[f"swa_{name}"] for name in names if f"swa_{name}" in config.values}


def _get_minimax_values(config: Config, layer: int, layer_type: str) -> dict[str, Any]:
    """Lightning attention has the heads of the full attention, each with its own keys."""
    head_count = config.get_int("heads")
    head_dim = config.get_int("head_dim", default=config.get_int("hidden") // head_count)
    return {"num_attention_heads": head_count, "head_dim": head_dim}


def _get_step_values(config: Config, layer: int, layer_type: str) -> dict[str, Any]:
    if layer_type != SLIDING or "per_layer_config" in config.values:
        return {}
    other_values = get_mapping(config.values, "attention_other_setting")
    head_count = config.values.get("num_sliding_attention_heads") or other_values.get("num_attention_heads")
    return {"num_attention_heads": head_count} if head_count else {}


_DELTA_NET: dict[str, Any] = {
    "keys": {
        "linear_heads": ("linear_num_value_heads",),
        "linear_key_heads": ("linear_num_key_heads",),
        "linear_key_dim": ("linear_key_head_dim",),
        "linear_value_dim": ("linear_value_head_dim",),
    },
    "defaults": {"linear_heads": 32, "linear_key_heads": 16, "linear_key_dim": 128, "linear_value_dim": 128},
}
_INDEXER = {"index_heads": 64, "index_dim": 128, "index_top_k": 2048}
_NO_HEAD_DIM: Keys = {"head_dim": ()}  # always the hidden size over the heads

# A key is a list of model types, separated by spaces.
_FAMILIES = {
    "aria_text ernie4_5_moe flex_olmo glm4_moe glm4v_moe_text granitemoe granitemoeshared hunyuan_v1_moe "
    "hy_v3 olmoe param2moe qwen3_omni_moe_text qwen3_vl_moe_text sarvam_moe solar_open": (
        AttentionArchitecture()
    ),
    "dbrx deepseek_ocr2_text": AttentionArchitecture(keys=_NO_HEAD_DIM),
    "minicpm5_moe": AttentionArchitecture(output_gate=True),
    "minimax_m2": AttentionArchitecture(
        type_aliases={"1": FULL}, keys={"attention_types": ("layer_types", "attn_type_list")}
    ),
    # Sliding windows.
    "mixtral phimoe": AttentionArchitecture(has_uniform_window=True),
    "qwen3_moe": AttentionArchitecture(has_uniform_window=True, has_window_switch=True),
    "mellum": AttentionArchitecture(layer_types=(FULL, SLIDING)),
    "gpt_oss": _define_periodic(SLIDING, 2),
    "kolibri1": _define_periodic(SLIDING, 5),
    "afmoe": _define_periodic(SLIDING, 4, "global_attn_every_n_layers", output_gate=True),
    "exaone_moe": _define_periodic(SLIDING, 4, "sliding_window_pattern"),
    "ergo": _define_periodic(
        SLIDING,
        4,
        "global_attention_every_n_layers",
        keys={
            "window": ("local_attention_window", "sliding_window"),
            "dense_width": ("first_dense_intermediate_size",),
            **_NO_HEAD_DIM,
        },
    ),
    "beam": _define_sliding(_is_every_sixth_or_last, output_gate=True),
    "dots1": _define_sliding(_is_full_in_dots1),
    "flint": _define_sliding(lambda _, layer, count: layer % 4 == 1 or layer in (0, count - 1)),
    "granitemoe_swa": _define_sliding(lambda _, layer, count: layer % 4 == 0),
    "muse_spark_text": _define_sliding(lambda _, layer, count: (count - layer) % 4 == 1, output_gate=True),
    "qwen2_moe": _define_sliding(_is_full_in_qwen2, has_window_switch=True),
    "cohere2_moe": _define_sliding(
        _is_full_in_cohere,
        keys={
            "full_period": ("sliding_window_pattern",),
            "prefix_period": ("prefix_dense_sliding_window_pattern",),
            "prefix_layers": ("first_k_dense_replace",),
            "dense_width": ("prefix_dense_intermediate_size", "intermediate_size"),
        },
    ),
    "llama4_text": AttentionArchitecture(
        layer_types=(FULL, CHUNKED),
        get_layer_type=_get_llama_layer_type,
        keys={
            "window": ("attention_chunk_size",),
            "full_period": ("no_rope_layer_interval",),
            "dense_width": ("intermediate_size_mlp",),
        },
    ),
    # Heads that vary by layer.
    "gemma4_text": _define_sliding(
        _is_every_sixth_or_last,
        keys={
            "shared_kv_projection": ("attention_k_eq_v",),
            "layer_inputs": ("hidden_size_per_layer_input",),
        },
        defaults={"layer_inputs": 256},
        get_layer_values=_get_gemma_values,
        has_layer_configs=True,
    ),
    "laguna": AttentionArchitecture(
        layer_types=(FULL, SLIDING), keys={"output_gate": ("gating",)}, get_layer_values=_get_laguna_values
    ),
    "mimo_v2_flash": _define_sliding(
        lambda _, layer, count: layer == 0 or layer % 6 == 5,
        type_aliases={"0": FULL, "1": SLIDING},
        keys={
            "attention_types": ("layer_types", "hybrid_layer_pattern"),
            "value_dim": ("v_head_dim",),
            "preceding_tokens": ("sliding_window_size",),
        },
        defaults={"value_dim": 128},
        get_layer_values=_get_mimo_values,
    ),
    "step3p5": AttentionArchitecture(
        layer_types=(FULL, SLIDING), get_layer_values=_get_step_values, has_layer_configs=True
    ),
    # Latent attention.
    "axk1 deepseek_v2 deepseek_v3 glm4_moe_lite mistral4 sarvam_mla": AttentionArchitecture("mla"),
    "deepseek_v32": AttentionArchitecture("mla", (INDEXED,), defaults=_INDEXER),
    "glm_moe_dsa": AttentionArchitecture("mla", (INDEXED,), defaults=_INDEXER | {"index_heads": 32}),
    "deepseek_v4": AttentionArchitecture(
        "compressed",
        (SLIDING, SPARSE_POOLS, DENSE_POOLS),
        lambda _, layer, count: SPARSE_POOLS if layer > 2 and layer % 2 else DENSE_POOLS,
        type_aliases={"0": SLIDING, "4": SPARSE_POOLS, "128": DENSE_POOLS},
        keys={
            "attention_types": ("layer_types", "compress_ratios"),
            "residual_streams": ("hc_mult",),
            "compression": ("compress_rates",),
            "output_groups": ("o_groups",),
            "output_rank": ("o_lora_rank",),
        },
        defaults=_INDEXER
        | {"index_top_k": 512, "residual_streams": 4, "output_groups": 8, "output_rank": 1024},
        get_layer_values=_get_compressed_values,
    ),
    # Linear attention and Mamba-2.
    "qwen3_5_moe_text qwen3_next": _define_periodic(
        LINEAR, 4, "full_attention_interval", output_gate=True, **_DELTA_NET
    ),
    "lara_mini": AttentionArchitecture(
        layer_types=(FULL, SLIDING, LINEAR),
        get_layer_type=lambda _, layer, count: (LINEAR, SLIDING, LINEAR, FULL, SLIDING)[layer % 5],
        keys=_DELTA_NET["keys"],
        defaults=_DELTA_NET["defaults"] | {"linear_heads": 16, "linear_key_heads": 8},
    ),
    "minimax": AttentionArchitecture(
        layer_types=(FULL, LINEAR),
        get_layer_type=lambda _, layer, count: LINEAR if layer % 2 else FULL,
        type_aliases={"0": LINEAR, "1": FULL},
        keys={
            "attention_types": ("layer_types", "attn_type_list"),
            **dict.fromkeys(("linear_heads", "linear_key_heads"), ("num_attention_heads",)),
            **dict.fromkeys(("linear_key_dim", "linear_value_dim"), ("head_dim",)),
        },
        get_layer_values=_get_minimax_values,
    ),
    "granitemoehybrid": AttentionArchitecture(
        layer_types=(LINEAR, FULL),
        keys={
            "attention_types": ("layer_types", "layers_block_type"),
            "linear_heads": ("mamba_n_heads",),
            "linear_key_heads": ("mamba_n_groups",),
            "linear_key_dim": ("mamba_d_state",),
            "linear_value_dim": ("mamba_d_head",),
            "expansion": ("mamba_expand",),
        },
        defaults={"linear_heads": 128, "linear_key_heads": 1, "linear_key_dim": 256},
        get_layer_values=_get_granite_values,
    ),
    "nemotron_h": AttentionArchitecture(
        layer_types=(FULL, LINEAR, MOE_BLOCK, MLP_BLOCK),
        type_aliases={"*": FULL, "M": LINEAR, "E": MOE_BLOCK, "-": MLP_BLOCK},
        keys={
            "attention_types": ("layers_block_type", "layer_types", "hybrid_override_pattern"),
            "linear_heads": ("mamba_num_heads",),
            "linear_key_heads": ("mamba_n_groups", "n_groups"),
            "linear_key_dim": ("ssm_state_size",),
            "linear_value_dim": ("mamba_head_dim",),
        },
        defaults={
            "attention_types": "ME*-",
            "linear_heads": 128,
            "linear_key_heads": 8,
            "linear_key_dim": 128,
            "linear_value_dim": 64,
        },
    ),
}
ATTENTION_ARCHITECTURES = {name: family for names, family in _FAMILIES.items() for name in names.split()}

_UNCOVERED_FAMILIES = {
    "axk2 dots3_note_text hy_v4 hy_v4_vl_text": "gated latent attention",
    "bailing_hybrid glm5_next_text kimi_linear": "Kimi Delta Attention",
    "diffusion_gemma_text": "diffusion decoding",
    "inkling2_text inkling_text": "relative position projections and convolutions",
    "jamba": "Mamba-1 layers",
    "kolibri1_1 minimax_m3_vl_text qwen4_exp_text qwen4_moe_text": "sparse grouped-query attention",
    "lfm2_moe": "convolution layers",
    "mistral_large4_text": "latents that vary by layer or are shared between layers",
    "openai_privacy_filter": "bidirectional attention",
    "qwen3_omni_moe_talker_text": "a code predictor in each step",
    "unlimited_ocr_text": "a window over the output and full attention over the prompt",
    "zaya": "compressed convolutional attention",
}
UNCOVERED_ARCHITECTURES = {
    name: part for names, part in _UNCOVERED_FAMILIES.items() for name in names.split()
}
"""Model type -> the part of it that `Attention` cannot describe."""
