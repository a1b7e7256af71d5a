"""What each `model_type` of transformers implies beyond the keys in its config."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

Keys = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Architecture:
    """`defaults` and `keys` are indexed by the parameters of `config_keys.KEYS`."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Each layer and shared-expert parameter that the architecture has, with its value if omitted."""
    keys: Keys = field(default_factory=dict)
    """Replaces the usual keys of a parameter."""
    required_values: Mapping[str, Any] = field(default_factory=dict)
    """Config key -> the only supported value."""
    gated: bool = True
    kv_tensors: int = 2
    min_experts: int = 1  # with fewer, the architecture builds dense layers


def _define_with_layer_types(
    dense_layer_count: int, keys: Keys | None = None, **defaults: Any
) -> Architecture:
    """An architecture in which `mlp_layer_types`, if present, replaces the count of dense layers."""
    defaults |= {"layer_types": None, "leading_dense_layers": dense_layer_count}
    return Architecture(defaults, keys or {})


_FIXED_ACTIVATION: Keys = {"activation": ()}
_NO_MOE_BLOCKS: Keys = {"block_types": ()}  # `layers_block_type` lists only Mamba and attention
_PLAIN_WIDTH: Keys = {"expert_width": ("intermediate_size", "moe_intermediate_size")}
_ALIASED_WIDTH: Keys = {"expert_width": ("moe_intermediate_size", "intermediate_size")}
_FLAGS_AS_LAYER_TYPES: Keys = {"layer_types": ("mlp_layer_types", "moe_layer_freq"), "layer_frequency": ()}
_QWEN_LAYERS = {"sparse_step": 1, "dense_layer_ids": []}
_GEMMA_KEYS: Keys = {
    "shared_width": ("intermediate_size",),  # the dense MLP runs in parallel with the routed experts
    "activation": ("hidden_activation",),
}
_GEMMA_DEFAULTS = {"shared_width": 9216, "activation": "gelu"}

# A key is a list of model types, separated by spaces.
_FAMILIES = {
    "flex_olmo granitemoe minimax minimax_m2 mixtral olmoe phimoe": Architecture(keys=_PLAIN_WIDTH),
    "gpt_oss openai_privacy_filter": Architecture(keys=_PLAIN_WIDTH | _FIXED_ACTIVATION),
    "granitemoe_swa granitemoeshared": Architecture({"shared_width": 0}, _PLAIN_WIDTH),
    "granitemoehybrid": Architecture({"shared_width": 1024}, _PLAIN_WIDTH | _NO_MOE_BLOCKS),
    "zaya": Architecture(),
    "inkling2_text": Architecture(keys=_ALIASED_WIDTH | _FIXED_ACTIVATION),
    "aria_text": Architecture({"shared_count": 2}, _PLAIN_WIDTH | _FIXED_ACTIVATION),
    "solar_open": Architecture({"shared_count": 1}),
    "kolibri1 lara_mini qwen3_5_moe_text qwen4_exp_text qwen4_moe_text": Architecture({"shared_width": 512}),
    "qwen3_omni_moe_talker_text": Architecture({"shared_width": None}, dict.fromkeys(_QWEN_LAYERS, ())),
    "qwen3_moe qwen3_omni_moe_text qwen3_vl_moe_text": Architecture(_QWEN_LAYERS),
    "qwen2_moe": Architecture(_QWEN_LAYERS | {"shared_width": 5632}),
    "qwen3_next": Architecture(_QWEN_LAYERS | {"shared_width": 512}),
    "flint": Architecture({"sparse_step": 1, "dense_layer_ids": [0, 1], "shared_width": 1024}),
    "kolibri1_1": Architecture({"dense_layer_ids": [0, 1], "shared_width": 512}),
    "deepseek_v2": Architecture({"leading_dense_layers": 0, "layer_frequency": 1, "shared_count": 2}),
    "deepseek_v3": Architecture({"leading_dense_layers": 3, "layer_frequency": 1, "shared_count": 1}),
    "deepseek_v4": Architecture(
        {"layer_types": None, "shared_count": 1}, _ALIASED_WIDTH, {"n_shared_experts": 1}, kv_tensors=1
    ),
    "dots1": Architecture({"leading_dense_layers": 0, "shared_count": None}),
    "mistral4": Architecture({"leading_dense_layers": 0, "shared_count": 1}),
    "glm4_moe glm4v_moe_text sarvam_mla sarvam_moe": (
        Architecture({"leading_dense_layers": 1, "shared_count": 1})
    ),
    "afmoe param2moe": Architecture({"leading_dense_layers": 1, "shared_count": 2}),
    "lfm2_moe": Architecture({"leading_dense_layers": 2}, _FIXED_ACTIVATION),
    "mellum": _define_with_layer_types(0),
    "beam": _define_with_layer_types(3),
    "deepseek_ocr2_text inkling_text": _define_with_layer_types(0, shared_count=2),
    "exaone_moe glm4_moe_lite hy_v3 kimi_linear minicpm5_moe mistral_large4_text": (
        _define_with_layer_types(1, shared_count=1)
    ),
    "unlimited_ocr_text": _define_with_layer_types(1, shared_count=2),
    "bailing_hybrid": _define_with_layer_types(2, shared_count=1),
    "deepseek_v32 glm_moe_dsa": _define_with_layer_types(3, shared_count=1),
    "glm5_next_text": _define_with_layer_types(3, _FIXED_ACTIVATION, shared_count=1),
    "hy_v4 hy_v4_vl_text": _define_with_layer_types(1, _FIXED_ACTIVATION, shared_count=1),
    "axk1 axk2": _define_with_layer_types(1, layer_frequency=1, shared_count=1),
    "dots3_note_text": _define_with_layer_types(1, layer_frequency=1, shared_count=1, shared_width=1536),
    "laguna": _define_with_layer_types(1, shared_width=512),
    "cohere2_moe": _define_with_layer_types(0, _PLAIN_WIDTH, shared_count=0),
    "mimo_v2_flash": _define_with_layer_types(1, _FLAGS_AS_LAYER_TYPES),
    "minimax_m3_vl_text": Architecture(
        {"layer_types": None, "shared_width": 3072}, _PLAIN_WIDTH | _FLAGS_AS_LAYER_TYPES | _FIXED_ACTIVATION
    ),
    "step3p5": _define_with_layer_types(
        3, _FLAGS_AS_LAYER_TYPES | _FIXED_ACTIVATION, moe_layer_ids=None, shared_width=1280
    ),
    "muse_spark_text": Architecture(
        {"layer_types": None, "latent_size": 4096}, {"latent_size": ("moe_hidden_size",)}
    ),
    "ergo": Architecture(
        {"layer_types": None, "leading_dense_layers": 1, "shared_width": 8192, "activation": "relu2"},
        _FIXED_ACTIVATION,
        gated=False,
    ),
    "nemotron_h": Architecture(
        {"block_types": "ME*-", "shared_width": 7688, "activation": "relu2"},
        {
            "block_types": ("layers_block_type", "layer_types", "hybrid_override_pattern"),
            "activation": ("mlp_hidden_act",),
        },
        gated=False,
    ),
    "ernie4_5_moe": Architecture(
        {"leading_dense_layers": 1, "last_moe_layer": -1, "sparse_step": 1, "shared_count": 2}
    ),
    "llama4_text": Architecture({"moe_layer_ids": None, "sparse_step": 1, "shared_count": 1}, _PLAIN_WIDTH),
    "jamba": Architecture(
        {"layer_period": 2, "layer_offset": 1}, _PLAIN_WIDTH | _NO_MOE_BLOCKS, min_experts=2
    ),
    "hunyuan_v1_moe": Architecture(
        {"shared_count": 1}, _PLAIN_WIDTH, {"use_mixed_mlp_moe": True, "moe_layer_num_skipped": 0}
    ),
    "gemma4_text": Architecture(_GEMMA_DEFAULTS, _GEMMA_KEYS, {"enable_moe_block": True}),
    "diffusion_gemma_text": Architecture(_GEMMA_DEFAULTS, _GEMMA_KEYS),
    "dbrx": Architecture(keys={"expert_width": ("ffn_hidden_size",), "hidden": ("d_model", "hidden_size")}),
}
ARCHITECTURES = {name: family for names, family in _FAMILIES.items() for name in names.split()}

UNSUPPORTED_ARCHITECTURES = {
    "doge": "its layers are dense or, with is_moe, have experts of one neuron each",
    "dots3_note_vision_encoder": "it is a vision encoder whose per_layer_config varies the expert count",
    "ernie4_5_vl_moe_text": "moe_intermediate_size defines two sets of experts, for text and for images",
    "inkling2_loop_text": "loop_num_passes runs some layers several times per step",
    "jetmoe": "num_local_experts defines a second set of routed experts, in the attention",
    "longcat_flash": "zero_expert_num adds zero-compute experts, so a token's expert count varies",
    "nllb-moe": "encoder_sparse_step adds an MoE encoder, which routes other tokens",
    "switch_transformers": "num_sparse_encoder_layers adds an MoE encoder, which routes other tokens",
    "vitpose_backbone": "its num_experts are selected per data set, without a router",
}
"""Model type -> why a `Model` cannot describe it."""

_TEXT_MODEL_TYPES = {
    "inkling_mm_model": "inkling_text",
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "minimax_m1": "minimax",
    "minimax_m3": "minimax_m3_vl_text",
    "minimax_text_01": "minimax",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe_text",
    "step3p7": "step3p5",
    "vitpose": "vitpose_backbone",
}
"""Model type -> that of its language model, where this is not `<model type>_text`."""


def resolve_model_type(model_type: str) -> str:
    """The model type under which the tables list the language model of `model_type`, if they do."""
    text_type = f"{model_type}_text"
    if text_type in ARCHITECTURES or text_type in UNSUPPORTED_ARCHITECTURES:
        return text_type
    return _TEXT_MODEL_TYPES.get(model_type, model_type)


@cache
def read_default_sizes() -> dict[str, dict[str, int]]:
    """Model type -> parameter -> its value if a config omits it, as nested configs often do."""
    with Path(__file__).with_name("default_sizes.csv").open(encoding="utf-8", newline="") as file:
        rows = {row.pop("model_type"): row for row in csv.DictReader(file)}
    return {name: {key: int(value) for key, value in row.items() if value} for name, row in rows.items()}
