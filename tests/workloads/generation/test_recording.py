import numpy as np
import pytest
import torch

from moe_common.errors import InputError
from moe_workloads.generation.recording import record
from moe_workloads.loading import load_trace
from tests.workloads.generation.tiny_models import (
    BIASED_EXPERT,
    EXPERT_COUNT,
    PROMPTS,
    TOP_K,
    VOCABULARY,
    save_tiny_model,
)

EOS_TOKEN_IDS = [0, 3, 9, 20]


@pytest.fixture(autouse=True)
def use_single_thread():
    """Multiple threads slow down models this small."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def record_reference(network, decode_steps):
    """Token counts and request counts from the routers' outputs, without batching, padding or a KV cache."""
    layer_routes = []
    routers = [module for module in network.modules() if type(module).__name__.endswith("Router")]
    for router in routers:
        router.register_forward_hook(lambda module, inputs, outputs: layer_routes.append(outputs[-1]))
    counts = np.zeros((decode_steps + 1, len(routers), EXPERT_COUNT), int)
    request_counts = np.zeros(decode_steps + 1, int)
    for prompt in PROMPTS:
        token_ids = [VOCABULARY.index(word) for word in prompt.split()]
        for step in range(decode_steps + 1):
            layer_routes.clear()
            logits = network(torch.tensor([token_ids]), use_cache=False).logits
            token_ids.append(int(logits[0, -1].argmax()))
            request_counts[step] += 1
            for layer_index, routes in enumerate(layer_routes):
                new_routes = routes[-1] if step else routes
                np.add.at(counts[step, layer_index], new_routes.numpy(), 1)
            if token_ids[-1] in network.config.eos_token_id:
                break
    has_requests = request_counts > 0
    return counts[has_requests], request_counts[has_requests]


@pytest.mark.parametrize(
    ("family", "moe_layers"),
    [("mixtral", [0, 1, 2]), ("granitemoe", [0, 1, 2]), ("qwen3_moe", [0, 2]), ("deepseek_v3", [1, 2])],
)
def test_batched_recording_matches_unbatched_reference(tmp_path, family, moe_layers):
    network = save_tiny_model(tmp_path, family, eos_token_id=EOS_TOKEN_IDS)
    trace = record(tmp_path, PROMPTS, decode_steps=8)
    expected_counts, expected_requests = record_reference(network, decode_steps=8)
    assert expected_requests[-1] < expected_requests[1]  # the case includes requests that finish early
    np.testing.assert_array_equal(trace.counts, expected_counts)
    np.testing.assert_array_equal(trace.requests, expected_requests)
    assert trace.layer_ids.tolist() == moe_layers


def test_tokenizer_eos_token_with_id_zero_ends_requests(tmp_path):
    network = save_tiny_model(tmp_path, "mixtral", eos_token_id=None)
    network.lm_head.weight.data.zero_()  # greedy decoding then selects token 0
    network.save_pretrained(tmp_path)
    assert record(tmp_path, PROMPTS, decode_steps=4).counts.shape[0] == 1


def test_record_finds_experts_that_are_direct_children_of_layers(tmp_path):
    save_tiny_model(tmp_path, "gemma4_text")
    counts = record(tmp_path, PROMPTS, decode_steps=0).counts
    assert counts.sum(axis=2).tolist() == [[len(" ".join(PROMPTS).split()) * TOP_K] * 3]


def test_recorded_routes_include_router_bias(tmp_path):
    save_tiny_model(tmp_path, "deepseek_v3", eos_token_id=EOS_TOKEN_IDS)
    counts = record(tmp_path, PROMPTS, decode_steps=8).counts
    np.testing.assert_array_equal(counts[..., BIASED_EXPERT] * TOP_K, counts.sum(axis=2))


def test_record_rejects_directory_without_model(tmp_path):
    with pytest.raises(InputError, match="cannot load"):
        record(tmp_path, PROMPTS)


def test_record_rejects_seed_above_64_bits(tmp_path):
    with pytest.raises(InputError, match=f"--seed {2**64} is out of range"):
        record(tmp_path, PROMPTS, seed=2**64)


def test_record_rejects_tokenizer_without_default_chat_template(tmp_path):
    save_tiny_model(tmp_path, "mixtral", chat_template={"tool_use": "a", "rag": "b"})
    with pytest.raises(InputError, match=r"(?s)cannot apply the chat template.*--no-chat"):
        record(tmp_path, PROMPTS)


def test_value_error_in_forward_pass_becomes_input_error(tmp_path, monkeypatch):
    def raise_value_error(self, **arguments):
        raise ValueError("unsupported argument")

    network = save_tiny_model(tmp_path, "mixtral")
    monkeypatch.setattr(type(network), "forward", raise_value_error)
    with pytest.raises(InputError, match=r"cannot run .*: unsupported argument"):
        record(tmp_path, PROMPTS)


@pytest.mark.download
def test_pretrained_granite_trace_matches_preset():
    trace = record("ibm-granite/granite-3.1-1b-a400m-instruct", ["Name a fruit.", "Why?"], decode_steps=2)
    assert load_trace(trace, model="granite-3.1-1b").counts.shape == (3, 24, 32)
    assert (trace.counts[1].sum(axis=1) == 2 * 8).all()
