"""Tiny Hugging Face MoE models with random weights. Importing this skips the test without transformers."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

VOCABULARY = ["end", *"abcdefghijklmnopqrstuvwxyz"]
PROMPTS = ["a b c d e f g", "h i", "j k l m"]
EXPERT_COUNT = 8
TOP_K = 2
BIASED_EXPERT = 5
BASE_CONFIG = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "eos_token_id": 0,
    "bos_token_id": None,
    "initializer_range": 0.5,
}
FAMILY_CONFIGS = {
    "mixtral": {"num_local_experts": EXPERT_COUNT},
    "granitemoe": {"num_local_experts": EXPERT_COUNT},
    "olmoe": {"num_experts": EXPERT_COUNT},
    "qwen3_moe": {"num_experts": EXPERT_COUNT, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": EXPERT_COUNT,
        "top_k_experts": TOP_K,
        "moe_intermediate_size": 16,
        "hidden_size_per_layer_input": 0,
    },
    "deepseek_v3": {
        "n_routed_experts": EXPERT_COUNT,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    },
}


def save_tiny_model(directory, family, chat_template=None, **overrides):
    """Save a model and a word-level tokenizer to `directory`, and return the model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **BASE_CONFIG | FAMILY_CONFIGS[family] | overrides)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, buffer in network.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer[BIASED_EXPERT] = 10  # every token selects this expert, regardless of the router's logits
    network.save_pretrained(directory)

    token_ids = {word: token_id for token_id, word in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids, unk_token="end"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="end", chat_template=chat_template
    )
    tokenizer.save_pretrained(directory)
    return network
