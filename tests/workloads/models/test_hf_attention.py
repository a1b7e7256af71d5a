"""Attention from Hugging Face configs, in the cases that transformers cannot check."""

import json
import re
from dataclasses import replace

import pytest

from moe_workloads.models import MODELS, load_model
from moe_workloads.models.attention import Attention
from moe_workloads.models.hf_config import parse_model_config

SIZES = {
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 1000,
}
LATENT_SIZES = {"kv_lora_rank": 256, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 48}
WINDOW_TYPES = ["sliding_attention", "full_attention"] * 2
GQA = Attention("gqa", (0, 1, 2, 3), heads=8, head_dim=128, value_dim=128, kv_heads=2)
MLA = Attention("mla", (0, 1, 2, 3), heads=8, head_dim=96, value_dim=48, kv_rank=256, rope_dim=32)
ALTERNATING_GQA = (replace(GQA, layers=(0, 2), window=64), replace(GQA, layers=(1, 3)))


def parse_config(values):
    return parse_model_config(SIZES | values, "model")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, (GQA,)),
        ({"model_type": "other", "attention_bias": True, "use_qk_norm": True, "ssm_size": None}, (GQA,)),
        ({"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 2}, (GQA,)),
        ({"sliding_window": 64, "layer_types": WINDOW_TYPES}, ALTERNATING_GQA),
        (LATENT_SIZES | {"qk_head_dim": 96}, (MLA,)),
        (
            LATENT_SIZES | {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 64},
            (replace(MLA, index_heads=2, index_dim=16, index_top_k=64),),
        ),
        # Keys of published configs that transformers does not read.
        ({"model_type": "minimax_m2", "attn_type_list": [1] * 4}, (GQA,)),
        (
            {"model_type": "minimax_m1", "attn_type_list": [0, 0, 0, 1]},
            (replace(GQA, kind="linear", layers=(0, 1, 2), kv_heads=8), replace(GQA, layers=(3,))),
        ),
        (
            {"model_type": "mimo_v2_flash", "hybrid_layer_pattern": [1, 0, 1, 0], "head_dim": 128}
            | {"swa_num_key_value_heads": 2, "sliding_window": 64},
            ALTERNATING_GQA,
        ),
    ],
)
def test_keys_give_expected_records(values, expected):
    assert parse_config(values).attention == expected


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"vocab_size": "large"}, "vocab_size is 'large'"),
        ({"num_attention_heads": None, "head_dim": 64}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "kv_heads is 3"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"first_k_dense_replace": 1}, "intermediate_size is missing"),
        (
            {"first_k_dense_replace": 1, "moe_intermediate_size": None, "intermediate_size": 64},
            "intermediate_size is the expert width",
        ),
        ({"sliding_window": 64}, "sliding_window"),
        ({"layer_types": WINDOW_TYPES}, "sliding_window is missing"),
        ({"layer_types": WINDOW_TYPES, "sliding_window": 64, "use_sliding_window": False}, "use_sliding"),
        ({"layer_types": ["linear_attention"] * 4}, "'linear_attention'"),
        ({"layer_types": [{}] * 4}, "layer_types"),
        ({"layer_types": WINDOW_TYPES[:2]}, "layer_types does not list the 4 layers"),
        ({"hybrid_override_pattern": "ME*E"}, "hybrid_override_pattern"),
        *[
            ({key: 4}, key)
            for key in (
                *("attention_chunk_size", "attn_layer_period", "compress_ratio", "conv_kernel", "hc_mult"),
                *("index_topk", "linear_num_heads", "mamba_d_state", "q_lora_rank", "v_head_dim"),
            )
        ],
        ({"attn_output_gate": True}, "attn_output_gate"),
        (LATENT_SIZES | {"v_head_dim": None}, "v_head_dim is missing"),
        (LATENT_SIZES | {"use_mla": False}, "use_mla"),
        (LATENT_SIZES | {"model_type": "mixtral"}, "kv_lora_rank"),
        ({"model_type": "mixtral", "per_layer_config": {"1": {"head_dim": 64}}}, "per_layer_config"),
        ({"model_type": "step3p5", "per_layer_config": {"1": {"attn_kind": "new"}}}, "attn_kind"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "index_topk"),
        ({"model_type": "deepseek_v4"}, "num_key_value_heads is 2"),
        ({"model_type": "deepseek_v4", "compress_ratios": [0, 2, 4, 128]}, "compress_ratios has .* 2"),
        ({"model_type": "glm_moe_dsa", "index_topk_freq": 4}, "index_topk_freq"),
        ({"model_type": "glm_moe_dsa", "indexer_types": ["full", "shared"] * 2}, "indexer_types"),
        ({"model_type": "gemma4_text", "enable_moe_block": True}, "hidden_size_per_layer_input"),
        ({"model_type": "gemma4_text", "enable_moe_block": True, "num_kv_shared_layers": 2}, "kv_shared"),
        ({"model_type": "hunyuan_v1_moe", "use_cla": True}, "use_cla"),
        ({"model_type": "qwen3_next", "attn_output_gate": False}, "attn_output_gate"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "E-E-"}, "no attention layer"),
    ],
)
def test_unestablished_attention_is_uncovered_with_its_key(values, key):
    model = parse_config(values)
    assert (model.attention, model.vocabulary, model.dense_layers) == ((), 0, ())
    assert re.search(key, model.attention_error)


@pytest.mark.parametrize(("outer_values", "expected"), [({}, True), ({"tie_word_embeddings": False}, False)])
def test_multimodal_config_decides_tied_embeddings(outer_values, expected):
    values = {"text_config": SIZES | {"tie_word_embeddings": True}, **outer_values}
    assert parse_model_config(values, "model").tied_embeddings is expected


@pytest.mark.parametrize(
    ("file_name", "preset"),
    [
        ("Qwen--Qwen3-235B-A22B", "qwen3-235b-a22b"),
        ("deepseek-ai--DeepSeek-V3", "deepseek-v3"),
        ("deepseek-ai--DeepSeek-V3.2", "deepseek-v3.2"),
        ("deepseek-ai--DeepSeek-V4-Flash", "deepseek-v4-flash"),
        ("deepseek-ai--DeepSeek-V4-Pro", "deepseek-v4-pro"),
        ("moonshotai--Kimi-K2.5", "kimi-k2"),
        ("zai-org--GLM-5", "glm-5"),
    ],
)
def test_published_config_equals_preset(data_directory, file_name, preset):
    model = load_model(data_directory / "configs" / f"{file_name}.json")
    assert replace(model, name=preset) == MODELS[preset]


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("MiniMaxAI--MiniMax-M2.5", [("gqa", 62, 8, 128, 0)]),
        ("Qwen--Qwen3.5-35B-A3B", [("linear", 30, 16, 128, 0), ("gqa", 10, 2, 256, 0)]),
        ("google--gemma-4-26B-A4B", [("gqa", 25, 8, 256, 1024), ("gqa", 5, 2, 512, 0)]),
        ("meta-llama--Llama-4-Scout-17B-16E-Instruct", [("gqa", 36, 8, 128, 8192), ("gqa", 12, 8, 128, 0)]),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", [("linear", 23, 8, 128, 0), ("gqa", 6, 2, 128, 0)]),
    ],
)
def test_published_config_has_known_attention(data_directory, file_name, expected):
    records = load_model(data_directory / "configs" / f"{file_name}.json").attention
    actual = [
        (record.kind, len(record.layers), record.kv_heads, record.head_dim, record.window)
        for record in records
    ]
    assert actual == expected


@pytest.mark.parametrize(
    "file_name",
    ["Qwen--Qwen3-235B-A22B", "deepseek-ai--DeepSeek-V3.2", "moonshotai--Kimi-K2.5", "zai-org--GLM-5"],
)
def test_published_config_needs_no_model_type(data_directory, file_name):
    path = data_directory / "configs" / f"{file_name}.json"
    values = json.loads(path.read_text())
    assert parse_model_config(
        values.get("text_config", values) | {"model_type": None}, file_name
    ) == load_model(path)
