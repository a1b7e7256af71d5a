from dataclasses import replace

import pytest

from aicore_kernels.modes import QUANT_MODES
from moe_runner.deployment.batches import build_batches, build_decode_batches
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.memory import compute_exchange_row_bytes, estimate_device_memory
from moe_runner.deployment.serving import make_serving
from moe_workloads.models import MODELS
from moe_workloads.traces.trace import Trace


@pytest.mark.parametrize(
    ("quant", "expected_dispatch_bytes"),
    [
        ("fp8-block", 7392),
        ("hif8-block", 7392),
        ("w8a8", 7172),
        ("mxfp8", 7392),
        ("mxfp4", 3808),
        ("bf16", 14336),
    ],
)
def test_dispatch_rows_are_quantized_and_combine_rows_are_bf16(quant, expected_dispatch_bytes):
    dispatch_bytes, combine_bytes = compute_exchange_row_bytes(QUANT_MODES[quant], row_length=7168)
    assert dispatch_bytes == expected_dispatch_bytes
    assert combine_bytes == 14336


@pytest.mark.parametrize(
    ("quant", "expected_bytes"),
    [
        ("bf16", 88_080_384),
        ("w8a8", 44_040_192 + 4 * (4096 + 7168)),
        ("fp8-block", 44_040_192 + 4 * 3 * 16 * 56),
        ("mxfp4", 22_020_096 + 1_376_256),
    ],
)
def test_expert_bytes_include_scales(quant, expected_bytes):
    assert make_deployment("deepseek-v3", quant=quant).expert_bytes == expected_bytes


def estimate_memory(model, device_count=32, requests=32, chip="a3", quant=None, **options):
    deployment = make_deployment(model, chip, quant, serving=make_serving(**options))
    batches = build_decode_batches(deployment.serving, device_count, requests)
    return estimate_device_memory(deployment, deployment.model.experts // device_count, batches)


def test_device_memory_counts_every_moe_layer():
    memory = estimate_memory("deepseek-v3", quant="bf16")
    expert_bytes = 3 * 7168 * 2048 * 2
    assert memory.expert_bytes == 58 * 8 * expert_bytes
    assert memory.shared_bytes == 58 * expert_bytes


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_bf16_weights_of_one_device_are_twice_the_parameter_count(model):
    memory = estimate_memory(model, device_count=1, quant="bf16")
    assert memory.moe_weight_bytes + memory.backbone_bytes == 2 * model.parameter_count


@pytest.mark.parametrize(
    ("model", "options", "expected_bytes"),
    [
        ("deepseek-v3", {}, 61 * 4096 * 576 * 2),
        ("deepseek-v3", {"kv_quant": "int8"}, 61 * 4096 * (512 + 2 * 64)),
        ("deepseek-v3", {"draft_tokens": 3}, 62 * 4096 * 576 * 2),
        ("deepseek-v3", {"attention_tp": 4}, 4 * 61 * 4096 * 576 * 2),  # the latent is replicated
        ("deepseek-v3.2", {}, 61 * 4096 * (576 + 128) * 2),
        ("deepseek-v4-flash", {}, 43 * 128 * 1024 + 21 * 1024 * (1024 + 128) + 20 * 32 * 1024),
        ("qwen3-30b-a3b", {"attention_tp": 4}, 48 * 4096 * 4 * 128 * 4),  # one KV head of four requests
        ("qwen3-30b-a3b", {"attention_tp": 8}, 2 * 48 * 4096 * 4 * 128 * 4),
        ("gpt-oss-120b", {}, 18 * (4096 + 128) * 8 * 64 * 4),
        ("gpt-oss-120b", {"context": 100}, 36 * 100 * 8 * 64 * 4),
        (replace(MODELS["gpt-oss-120b"], attention=()), {}, 36 * 4096 * 8 * 64 * 4),
    ],
)
def test_cache_size_follows_the_kind_of_attention(model, options, expected_bytes):
    assert estimate_memory(model, **options).kv_bytes == expected_bytes


def test_linear_layers_have_a_state_instead_of_a_cache(data_directory):
    memory = estimate_memory(data_directory / "configs/Qwen--Qwen3.5-35B-A3B.json")
    assert memory.kv_token_bytes == 10 * 2 * 2 * 256 * 2
    assert memory.state_bytes == 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)


def test_deepseek_v3_does_not_fit_16_a3_devices_with_4096_tokens_for_each_of_8_requests():
    assert estimate_memory("deepseek-v3", 16, requests=16).capacity_error is None
    assert "use fewer requests" in estimate_memory("deepseek-v3", 16, requests=128).capacity_error


def test_draft_layer_has_its_experts_in_memory():
    without_draft, with_draft = (estimate_memory("deepseek-v3", draft_tokens=count) for count in (0, 3))
    layer_bytes = (without_draft.expert_bytes + without_draft.shared_bytes) / 58
    assert layer_bytes < with_draft.backbone_bytes - without_draft.backbone_bytes < 2.2 * layer_bytes


def test_mixed_step_keeps_the_cache_of_its_decoding_requests():
    trace = Trace.from_counts([[[64 + 2048]]], phases="mixed", requests=65)
    deployment = make_deployment("qwen3-30b-a3b")
    batches = build_batches(trace, top_k=1, device_count=8, serving=deployment.serving)
    memory = estimate_device_memory(deployment, slot_count=16, batches=batches)
    assert batches.group_token_counts.tolist() == [8 + 2048]
    assert memory.kv_bytes == (8 * 4096 + 2048) * memory.kv_token_bytes
