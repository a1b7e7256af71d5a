"""Compares the config reader with every MoE architecture in transformers."""

import json
import re
from dataclasses import replace

import pytest

from moe_common.errors import InputError
from moe_workloads.models.attention import list_projections
from moe_workloads.models.hf_config import parse_model_config
from tests.workloads.models.meta_models import (
    build_config,
    build_network,
    count_matrix_weights,
    find_attention_modules,
    find_moe_config_classes,
    list_field_names,
    measure_cached_size,
    measure_moe_layers,
    measure_states,
    measure_windows,
)

REJECTED_KEYS = {
    "doge": "is_moe",  # product-key experts of one neuron
    "dots3_note_vision_encoder": "per_layer_config",  # the expert count varies by layer
    "ernie4_5_vl_moe": "moe_intermediate_size",  # separate experts for text and images
    "ernie4_5_vl_moe_text": "moe_intermediate_size",
    "inkling2_loop": "loop_num_passes",  # layers run several times per step
    "inkling2_loop_text": "loop_num_passes",
    "jetmoe": "num_local_experts",  # the attention has routed experts too
    "longcat_flash": "zero_expert_num",  # zero-compute experts
    "nllb-moe": "encoder_sparse_step",  # encoder and decoder route different tokens
    "switch_transformers": "num_sparse_encoder_layers",
    "vitpose": "num_experts",  # no router
    "vitpose_backbone": "num_experts",
}
"""Model type -> the key that the rejection names."""

UNCOVERED_TYPES = {
    *("axk2", "bailing_hybrid", "diffusion_gemma_text", "dots3_note_text", "glm5_next_text", "hy_v4"),
    *("hy_v4_vl_text", "inkling2_text", "inkling_text", "jamba", "kimi_linear", "kolibri1_1", "lfm2_moe"),
    *("minimax_m3_vl_text", "mistral_large4_text", "openai_privacy_filter", "qwen3_omni_moe_talker_text"),
    *("qwen4_exp_text", "qwen4_moe_text", "unlimited_ocr_text", "zaya"),
}
"""Accepted, but without attention records."""

HEAD_WEIGHT_TYPES = {"granitemoehybrid", "laguna", "minimax", "nemotron_h", "step3p5"}
"""A layer has more or fewer scalar gates per head than its record. Attention is exact in the others."""
ATTENTION_TOLERANCE = 0.006
TOTAL_TOLERANCE = 0.002  # also for hyper-connections and the shared expert's scalar gate

CONFIG_CLASSES = find_moe_config_classes()
ACCEPTED_TYPES = sorted(CONFIG_CLASSES.keys() - REJECTED_KEYS.keys())
WRAPPER_TYPES = [name for name in ACCEPTED_TYPES if CONFIG_CLASSES[name].sub_configs and name != "dbrx"]
LANGUAGE_MODEL_TYPES = [name for name in ACCEPTED_TYPES if name not in WRAPPER_TYPES]

LAYER_COUNT = 6
GEMMA_VALUES = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96}
REQUIRED_VALUES = {
    "dbrx": {"attn_config": {"rope_theta": 10000.0}},
    "deepseek_ocr2_text": {"num_experts_per_tok": 2, "mlp_layer_types": ["dense"] + ["sparse"] * 5},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma_text": GEMMA_VALUES,
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1},
    "gemma4_text": GEMMA_VALUES | {"enable_moe_block": True, "hidden_size_per_layer_input": 0},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["full_attention"] * LAYER_COUNT},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 96},
    "qwen4_exp_text": {"layer_types": ["linear_attention"] * LAYER_COUNT, "output_gate_type": "silu"},
    "qwen4_moe_text": {"output_gate_type": "silu"},
}
"""Values for which transformers has no usable default."""

SIZE_FIELD = re.compile(r"intermediate_size|expert_dim|moe_(hidden|latent)_size")
CHANGED_VALUES = {
    r"(n|num|moe_num)_(local_|routed_)?experts": 48,
    r"num_experts_per_tok|top_k_experts|moe_(k|topk)": 3,
    r"\w*shared_experts": 3,
    r"first_k_dense_replace|num_dense_(layers|blocks)|moe_layer_start_index": 4,
    r"decoder_sparse_step|interleave_moe_layer_step|expert_layer_period": 3,
    r"expert_layer_offset": 2,
    r"mlp_only_layers": [5],
    r"(mlp_)?hidden_act(ivation)?": "relu",
}
"""Field name pattern -> a value that differs from the default."""

CHANGED_ATTENTION_VALUES = {
    r"num_attention_heads|n_heads": 64,
    r"head_dim": 96,
    r"vocab_size": 300_000,
    r"sliding_window|attention_chunk_size": 384,
    r"use_sliding_window": True,
    r"max_window_layers": 3,
    r"sliding_window_pattern|global_att\w+_every_n_layers|no_rope_layer_interval": 3,
    r"q_lora_rank": 640,
    r"kv_lora_rank": 320,
    r"qk_nope_head_dim": 80,
    r"qk_rope_head_dim": 16,
    r"v_head_dim": 112,
    r"index_n_heads": 24,
    r"index_head_dim": 48,
    r"o_groups": 4,
    r"o_lora_rank": 448,
    r"linear_num_key_heads|(mamba_)?n_groups": 4,
    r"linear_num_value_heads|mamba_n(um)?_heads": 32,
    r"linear_key_head_dim|ssm_state_size|mamba_d_state": 72,
    r"linear_value_head_dim|mamba_head_dim": 160,
}
"""As `CHANGED_VALUES`, for the architectures whose attention is covered."""

LAYER_TYPES = ["sparse", "dense", "dense", "sparse", "dense", "sparse"]
LAYER_FLAGS = [0, 0, 1, 0, 1, 1]
WINDOW_TYPES = ["full_attention", "sliding_attention"] * 3
PUBLISHED_VALUES = [
    *[
        (name, {"first_k_dense_replace": 2, "moe_layer_freq": 2})
        for name in ("axk1", "axk2", "dots3_note_text")
    ],
    *[
        (name, {"first_k_dense_replace": 2})
        for name in ("cohere2_moe", "kimi_linear", "minicpm5_moe", "unlimited_ocr_text")
    ],
    *[
        (name, {"moe_layer_freq": LAYER_FLAGS})
        for name in ("dots3_note_text", "minimax_m3_vl_text", "step3p5")
    ],
    ("bailing_hybrid", {"num_experts": 16, "num_experts_per_token": 2, "num_shared_experts": 2}),
    ("dbrx", {"ffn_config": {"moe_num_experts": 6, "ffn_hidden_size": 96, "ffn_act_fn": {"name": "gelu"}}}),
    ("deepseek_v4", {"num_hash_layers": 2, "intermediate_size": 96}),
    ("dots3_note_text", {"moe_shared_expert_intermediate_size": 96}),
    ("ernie4_5_moe", {"moe_layer_interval": 2, "moe_layer_end_index": 3}),
    ("hunyuan_v1_moe", {"num_experts": 8, "moe_topk": [2] * 6, "num_shared_expert": [1] * 6}),
    ("inkling_text", {"dense_mlp_idx": 2, "dense_intermediate_size": 192, "intermediate_size": 96}),
    ("llama4_text", {"moe_layers": [0, 4]}),
    ("mixtral", {"moe_intermediate_size": 96, "intermediate_size": 192}),
    ("nemotron_h", {"hybrid_override_pattern": "E-M*EE"}),
    ("nemotron_h", {"layers_block_type": ["mamba", "moe", "attention", "mlp", "moe", "mamba"]}),
    ("step3p5", {"moe_layers_enum": "1,2,4", "moe_num_experts": 16, "moe_top_k": 2, "share_expert_dims": 96}),
    ("cohere2_moe", {"first_k_dense_replace": 1, "prefix_dense_intermediate_size": 96}),
    ("deepseek_v2", {"q_lora_rank": None}),
    ("deepseek_v4", {"compress_ratios": [0, 0, 4, 128, 4, 128, 0], "qk_rope_head_dim": 32, "hc_mult": 2}),
    ("gemma4_text", {"attention_k_eq_v": True, "global_head_dim": 384, "num_global_key_value_heads": 2}),
    ("gemma4_text", {"num_global_key_value_heads": 2, "num_hidden_layers": 12}),
    ("granitemoehybrid", {"layer_types": ["mamba", "attention"] * 3}),
    (
        "laguna",
        {"layer_types": WINDOW_TYPES, "num_attention_heads_per_layer": [48, 64] * 3, "gating": "per-element"},
    ),
    ("llama4_text", {"no_rope_layers": LAYER_FLAGS}),
    ("mimo_v2_flash", {"sliding_window_size": 64}),
    ("qwen3_moe", {"sliding_window": 64}),
    ("qwen3_next", {"full_attention_interval": 2}),
    (
        "step3p5",
        {
            "layer_types": WINDOW_TYPES,
            "sliding_window": 64,
            "attention_other_setting": {"num_attention_heads": 96},
        },
    ),
]
"""Keys that are not fields of the config class, or that the other cases leave at their defaults."""


def parse_config(values):
    return parse_model_config(json.loads(json.dumps(values)), "model")


def parse_saved_config(config):
    return parse_config(json.loads(config.to_json_string()))


def get_minimal_values(model_type):
    layer_values = {} if model_type == "nemotron_h" else {"num_hidden_layers": LAYER_COUNT}
    return layer_values | REQUIRED_VALUES.get(model_type, {})


def assert_matches_network(model_type, values):
    """Check `values` as a config.json that omits the defaults, and as transformers saves them."""
    config = build_config(CONFIG_CLASSES[model_type], values)
    network = build_network(config)
    expected = measure_moe_layers(network)
    models = (parse_config({"model_type": model_type, **values}), parse_saved_config(config))
    if model_type in UNCOVERED_TYPES:
        assert [(model.attention, model_type in model.attention_error) for model in models] == [
            ((), True)
        ] * 2
    else:
        assert_attention_matches_network(models, config, network)
    for model in models:
        matrix_count = 3 if model.gated else 2
        routed_count = model.experts * matrix_count * model.expert_input_size * model.expert_width
        shared_count = matrix_count * model.hidden * model.shared_width
        assert dict.fromkeys(model.moe_layers, (routed_count, shared_count, model.activation)) == expected
        assert model.layers == config.num_hidden_layers
        assert model.hidden == config.hidden_size
        assert model.top_k == get_top_k(config)


def assert_attention_matches_network(models, config, network):
    modules = find_attention_modules(network)
    windows = measure_windows(config)
    expected_counts = {layer: count_matrix_weights(module) for layer, module in modules.items()}
    expected_caches = {
        layer: (measure_cached_size(module), windows[layer]) for layer, module in modules.items()
    }
    is_tied = getattr(config, "tie_word_embeddings", False)
    expected_total = count_matrix_weights(network) + (
        0 if is_tied else config.vocab_size * config.hidden_size
    )
    tolerance = ATTENTION_TOLERANCE if config.model_type in HEAD_WEIGHT_TYPES else 0
    for model in models:
        assert model.attention_error == ""
        records = {layer: record for record in model.attention for layer in record.layers}
        counts = {layer: count_projection_weights(record, model.hidden) for layer, record in records.items()}
        assert counts == pytest.approx(expected_counts, rel=tolerance)
        caches = {layer: (compute_cached_size(record), record.window) for layer, record in records.items()}
        assert caches == expected_caches
        assert model.parameter_count == pytest.approx(expected_total, rel=TOTAL_TOLERANCE)
        assert (model.vocabulary, model.tied_embeddings) == (config.vocab_size, is_tied)
        assert model.residual_streams == getattr(config, "hc_mult", 1)
        for layer, record in records.items():
            assert_selection_matches_module(record, modules[layer])


def assert_selection_matches_module(record, module):
    """The sizes that the parameter count and the cached size leave open."""
    compressor = getattr(module, "compressor", None)
    indexer = getattr(compressor or module, "indexer", None)
    assert record.compression == (compressor.compress_rate if compressor else 0)
    assert record.index_top_k == (indexer.index_topk if indexer else 0)
    assert record.rope_dim == (module.config.qk_rope_head_dim if record.kind in ("mla", "compressed") else 0)


def count_projection_weights(record, hidden):
    return sum(projection.parameter_count for projection in list_projections(record, hidden))


def compute_cached_size(record):
    return {
        "gqa": record.kv_heads * (record.head_dim + record.value_dim),
        "mla": record.kv_rank + record.rope_dim,
        "compressed": record.head_dim,
        "linear": 0,
    }[record.kind]


def get_top_k(config):
    config = getattr(config, "ffn_config", config)
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k")
    top_k = next(getattr(config, name) for name in names if hasattr(config, name))
    return top_k[0] if isinstance(top_k, list) else top_k


def test_discovery_finds_each_kind_of_architecture():
    assert {"mixtral", "dbrx", "llama4", "kimi_k25", "param2moe"} <= CONFIG_CLASSES.keys()


@pytest.mark.parametrize("model_type", LANGUAGE_MODEL_TYPES)
def test_default_values_match_network(model_type):
    assert_matches_network(model_type, get_minimal_values(model_type))


@pytest.mark.parametrize("model_type", LANGUAGE_MODEL_TYPES)
def test_changed_values_match_network(model_type):
    values = get_minimal_values(model_type)
    changed_values = CHANGED_VALUES | ({} if model_type in UNCOVERED_TYPES else CHANGED_ATTENTION_VALUES)
    for index, name in enumerate(list_field_names(CONFIG_CLASSES[model_type])):
        if SIZE_FIELD.search(name):
            values[name] = 32 * index  # distinct, so that a wrong key gives a wrong count
        for pattern, value in changed_values.items():
            if re.fullmatch(pattern, name):
                values[name] = value
    if model_type in ("minimax", "nemotron_h", "qwen3_omni_moe_text"):
        # transformers applies this field to the mask or to the cache, but not to both.
        assert (
            "sliding_window"
            in parse_config({"model_type": model_type, **values, "n_shared_experts": None}).attention_error
        )
        del values["sliding_window"]
    if model_type == "zaya":
        values["num_experts_per_tok"] = 1  # the only value that transformers supports
    elif model_type in ("deepseek_v4", "nemotron_h"):
        with pytest.raises(InputError, match="n_shared_experts"):  # their networks ignore this field
            parse_config({"model_type": model_type, **values})
        del values["n_shared_experts"]
    elif "mlp_layer_types" in list_field_names(CONFIG_CLASSES[model_type]):
        if any("dense_replace" in name or "dense_blocks" in name for name in values):
            assert_matches_network(model_type, values)
        values["mlp_layer_types"] = LAYER_TYPES
    assert_matches_network(model_type, values)


@pytest.mark.parametrize(("model_type", "values"), PUBLISHED_VALUES)
def test_published_keys_match_network(model_type, values):
    assert_matches_network(model_type, get_minimal_values(model_type) | values)


@pytest.mark.parametrize("model_type", LANGUAGE_MODEL_TYPES)
def test_omitted_defaults_equal_saved_defaults(model_type):
    required_values = REQUIRED_VALUES.get(model_type, {})
    values = {key: value for key, value in required_values.items() if not key.endswith("layer_types")}
    saved_values = json.loads(build_config(CONFIG_CLASSES[model_type], values).to_json_string())
    expected = parse_config(saved_values | {"num_nextn_predict_layers": 0})
    assert parse_config({"model_type": model_type, **values}) == expected


@pytest.mark.parametrize(
    ("model_type", "values"),
    [
        ("qwen3_next", {"linear_num_value_heads": 4, "linear_num_key_heads": 2, "linear_key_head_dim": 6}),
        (
            "granitemoehybrid",
            {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 4, "mamba_d_state": 6},
        ),
        ("nemotron_h", {"mamba_num_heads": 4, "n_groups": 2, "ssm_state_size": 6, "mamba_head_dim": 10}),
        ("minimax", {}),
    ],
)
def test_linear_record_matches_recurrent_state(model_type, values):
    config_class = CONFIG_CLASSES[model_type]
    widths = dict.fromkeys(filter(SIZE_FIELD.search, list_field_names(config_class)), 16)
    sizes = {"num_hidden_layers": 4, "hidden_size": 32, "vocab_size": 16, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "num_experts_per_tok": 1, "bos_token_id": 0, "eos_token_id": 0}
    config = build_config(config_class, widths | sizes | values)
    record = next(record for record in parse_saved_config(config).attention if record.kind == "linear")
    shape = sorted([record.heads, record.head_dim, record.value_dim])
    assert dict.fromkeys(record.layers, shape) == measure_states(config)


@pytest.mark.parametrize("model_type", WRAPPER_TYPES)
def test_multimodal_config_gives_its_language_model(model_type):
    config = CONFIG_CLASSES[model_type]()
    saved_values = json.loads(config.to_json_string())
    text_type = config.get_text_config().model_type
    parent_values = saved_values.get("thinker_config", saved_values)
    text_values = parent_values["text_config"] = get_minimal_values(text_type) | {"model_type": text_type}
    assert text_type in LANGUAGE_MODEL_TYPES
    expected = parse_config(text_values)
    if expected.attention:  # the wrapper owns the LM head
        is_tied = parent_values.get("tie_word_embeddings", expected.tied_embeddings)
        expected = replace(expected, tied_embeddings=is_tied)
    assert parse_config(saved_values) == expected
    if text_type != "nemotron_h":  # its wrappers accept any language model, so they must name it
        del text_values["model_type"]
        assert parse_config(saved_values) == expected


@pytest.mark.parametrize(("model_type", "key"), REJECTED_KEYS.items())
def test_unsupported_architecture_is_rejected_with_its_key(model_type, key):
    config = CONFIG_CLASSES[model_type]()
    assert key in config.to_json_string(use_diff=False)
    with pytest.raises(InputError, match=f"{key}.*TOML"):
        parse_saved_config(config)
