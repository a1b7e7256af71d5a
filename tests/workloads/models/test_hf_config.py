import json
import subprocess
import sys
from dataclasses import replace

import pytest

from moe_common.errors import InputError
from moe_workloads.models import MODELS, load_model

CONFIGS = {
    "deepseek-v3": {
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "vocab_size": 129280,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "qk_rope_head_dim": 64,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "n_shared_experts": 1,
        "moe_intermediate_size": 2048,
        "intermediate_size": 18432,
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "num_nextn_predict_layers": 1,
    },
    "qwen3-30b-a3b": {
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "mlp_only_layers": [],
        "vocab_size": 151936,
    },
    "qwen1.5-moe": {
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "vocab_size": 151936,
        "sliding_window": 32768,
        "use_sliding_window": False,
        "max_window_layers": 21,
    },
    "mixtral-8x7b": {
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 14336,
        "vocab_size": 32000,
    },
}


def load_config(directory, config):
    """Write `config` as config.json, with a byte order mark, and load it."""
    (directory / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return load_model(directory)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_parsed_config_equals_preset(tmp_path, name, is_nested):
    config = {"text_config": CONFIGS[name]} if is_nested else CONFIGS[name]
    assert replace(load_config(tmp_path, config), name=name) == MODELS[name]


def test_moe_layers_follow_sparse_step_and_dense_layer_list(tmp_path):
    overrides = {"num_hidden_layers": 8, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    assert load_config(tmp_path, CONFIGS["qwen3-30b-a3b"] | overrides).moe_layers == (1, 5, 7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_local_experts": None}, "num_local_experts is missing"),
        ({"num_local_experts": 10**9}, "num_local_experts is 1000000000"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok is 9.* 1 to 8"),
        ({"hidden_size": "big"}, "hidden_size is 'big'"),
        ({"hidden_size": float("nan")}, "hidden_size is nan"),
        ({"first_k_dense_replace": 32}, "all 32 layers are dense"),
    ],
)
def test_invalid_config_error_names_file_and_key(tmp_path, overrides, message):
    with pytest.raises(InputError, match=rf"config\.json: .*{message}"):
        load_config(tmp_path, CONFIGS["mixtral-8x7b"] | overrides)


SIZES = {
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "moe_intermediate_size": 512,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"num_experts": None, "moe_num_experts": 6}, {"experts": 6}),
        ({"num_experts_per_tok": None, "moe_k": 3}, {"top_k": 3}),
        ({"num_experts_per_tok": None, "moe_topk": [3, 3, 3, 3], "n_group": False}, {"top_k": 3}),
        ({"num_hidden_layers": None, "layers_block_type": ["mamba", "moe", "moe"]}, {"moe_layers": (1, 2)}),
        ({"hybrid_override_pattern": "ME*E"}, {"moe_layers": (1, 3)}),
        ({"expert_layer_period": 3, "expert_layer_offset": 0}, {"moe_layers": (0, 3)}),
        ({"num_dense_layers": 2}, {"moe_layers": (2, 3)}),
        ({"moe_layer_freq": [1, 1, 0, 1], "first_k_dense_replace": 1}, {"moe_layers": (1, 3)}),
        ({"mlp_layer_types": ["dense", "sparse", "dense", "sparse", "sparse"]}, {"moe_layers": (1, 3)}),
        ({"moe_shared_expert_intermediate_size": 700, "n_shared_experts": 1}, {"shared_width": 700}),
        ({"shared_intermediate_size": 1024, "num_shared_experts": 2}, {"shared_width": 1024}),
        ({"model_type": "deepseek_v2", "n_shared_experts": None}, {"shared_width": 0}),
        (
            {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "moe_layer_freq": 2},
            {"moe_layers": (2,)},
        ),
        ({"model_type": "deepseek_v3", "num_experts": 12}, {"expert_groups": 1}),
        (
            {"model_type": "kimi_linear", "routed_expert_hidden_size": 256, "hidden_act": "situ"},
            {"latent_size": 256, "activation": "silu"},
        ),
        (
            {"model_type": "other", "router_aux_loss_coef": 0.1, "mlp_bias": False, "moe_x": None},
            {"top_k": 2},
        ),
        (
            {"sliding_window_pattern": 4, "layer_types": ["sparse_attention"] * 4},
            {"moe_layers": (0, 1, 2, 3)},
        ),
    ],
)
def test_keys_set_expected_fields(tmp_path, overrides, expected):
    model = load_config(tmp_path, SIZES | overrides)
    assert {name: getattr(model, name) for name in expected} == expected


@pytest.mark.parametrize("model_type", [None, "other"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"moe_every_n_layer": 2},
        {"dense_layer_indices": [0]},
        {"layer_pattern": "DMDM"},
        {"layer_types": ["attention", "moe", "attention", "moe"]},
        {"num_routing_experts": 2},
        {"moe_config": {"period": 2}},
        {"expert_hidden_dim": 256},
        {"gated_linear_unit": False},
        {"use_shared_expert": True},
        {"zero_expert_num": 4},
        {"intermediate_size_mlp": 2048},
        {"hidden_act": "gelu"},
        {"hybrid_override_pattern": "MEXE"},
        {"moe_intermediate_size": [512, 512, 256, 256]},
        {"shared_expert_intermediate_size": 512, "n_shared_experts": 2},
        {"mlp_layer_types": ["sparse"] * 4, "first_k_dense_replace": 1},
        {"per_layer_config": {"1": {"num_experts": 4}}},
    ],
    ids=lambda overrides: list(overrides)[-1],
)
def test_unknown_structure_is_rejected_with_its_key(tmp_path, model_type, overrides):
    with pytest.raises(InputError, match=f"{list(overrides)[-1]}.*TOML file"):
        load_config(tmp_path, SIZES | overrides | {"model_type": model_type})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "mixtral", "first_k_dense_replace": 1}, "first_k_dense_replace contradicts"),
        ({"model_type": "qwen3_moe", "n_shared_experts": 1}, "n_shared_experts contradicts"),
        ({"model_type": "glm4_moe", "shared_intermediate_size": 64}, "shared_intermediate_size contradicts"),
        ({"model_type": "nemotron_h", "num_hidden_layers": 52}, "layers_block_type must have .* 52 layers"),
        ({"model_type": "jamba", "num_experts": 1}, "num_experts is 1"),
        ({"model_type": "gemma4_text"}, "enable_moe_block is False"),
        ({"model_type": "mixtral", "hidden_act": "tanh"}, "hidden_act 'tanh' is unknown"),
        ({"num_local_experts": 4}, "num_experts is 8, but num_local_experts is 4"),
        ({"mlp_layer_types": ["sparse"]}, "mlp_layer_types must have .* 4 layers"),
        ({"expert_layer_period": 2}, "expert_layer_offset is missing"),
        ({"moe_layers": [0, 1, 0, 1]}, "moe_layers has layer 0 twice"),
    ],
)
def test_inconsistent_config_is_rejected(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(tmp_path, SIZES | overrides)


@pytest.mark.parametrize(
    ("file_name", "moe_layer_count", "expert_width", "shared_width", "activation"),
    [
        ("MiniMaxAI--MiniMax-M2.5", 62, 1536, 0, "silu"),
        ("Qwen--Qwen3-235B-A22B", 94, 1536, 0, "silu"),
        ("Qwen--Qwen3.5-35B-A3B", 40, 512, 512, "silu"),
        ("deepseek-ai--DeepSeek-V3", 58, 2048, 2048, "silu"),
        ("deepseek-ai--DeepSeek-V3.2", 58, 2048, 2048, "silu"),
        ("deepseek-ai--DeepSeek-V4-Flash", 43, 2048, 2048, "silu"),
        ("deepseek-ai--DeepSeek-V4-Pro", 61, 3072, 3072, "silu"),
        ("google--gemma-4-26B-A4B", 30, 704, 2112, "gelu"),
        ("meta-llama--Llama-4-Scout-17B-16E-Instruct", 48, 8192, 8192, "silu"),
        ("moonshotai--Kimi-K2.5", 60, 2048, 2048, "silu"),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 23, 1856, 3712, "relu2"),
        ("zai-org--GLM-5", 75, 2048, 2048, "silu"),
    ],
)
def test_published_config_has_known_shape(
    data_directory, file_name, moe_layer_count, expert_width, shared_width, activation
):
    model = load_model(data_directory / "configs" / f"{file_name}.json")
    actual = (len(model.moe_layers), model.expert_width, model.shared_width, model.activation)
    assert actual == (moe_layer_count, expert_width, shared_width, activation)


def test_reading_config_imports_neither_torch_nor_transformers(tmp_path):
    load_config(tmp_path, {"model_type": "mixtral"})
    script = (
        "import sys; from moe_workloads.models import load_model; load_model(sys.argv[1]); "
        "print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"
