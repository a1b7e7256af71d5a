"""Each server's call sequence against a float64 layer that rounds where the sequence does."""

from functools import cache

import pytest
import torch

from benchmarks.server_layers import (
    ROUTING_QUANT_MODES,
    CheckpointWeight,
    prepare_layer,
    quantize_checkpoint_weight,
    run_sglang_layer,
    run_vllm_ascend_layer,
)

pytestmark = pytest.mark.usefixtures("torch_npu")

EXPERT_COUNT, HIDDEN_SIZE, EXPERT_WIDTH, K = 6, 256, 128, 2
VLLM_ASCEND_MODES = [mode for mode in ROUTING_QUANT_MODES if mode != "w4a8-group"]
E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
TOLERANCE = 2.0**-7
"""Of a token's relative L2 error: four roundings to bf16. Quantizing activations to int8 causes more."""


@cache
def generate_checkpoint(mode):
    torch.manual_seed(0)
    shapes = (2 * EXPERT_WIDTH, HIDDEN_SIZE), (HIDDEN_SIZE, EXPERT_WIDTH)
    weights = [torch.randn(EXPERT_COUNT, n, k) * torch.rand(EXPERT_COUNT, n, 1) / 8 for n, k in shapes]
    return [quantize_checkpoint_weight(weight, mode) for weight in weights]


def generate_tokens(token_count):
    """(x, logits). Token 1 is all zeros, and no token selects expert 3."""
    torch.manual_seed(1)
    x, logits = torch.randn(token_count, HIDDEN_SIZE).bfloat16(), torch.randn(token_count, EXPERT_COUNT)
    x[1:2], logits[:, 3] = 0, -20
    return x, logits


def round_to_bf16(values):
    return values.bfloat16().double()


def dequantize_weight(mode, codes, scale):
    if scale is None:
        return codes.double()
    if mode == "w4a8-mx":
        nibbles = torch.stack([codes % 16, codes // 16], dim=-1).flatten(2).long()
        codes = E2M1_MAGNITUDES[nibbles % 8] * (1 - nibbles // 8 * 2)
    scale = 2 ** (scale.double() - 127) if scale.dtype == torch.uint8 else scale.double()
    values = codes.double() * scale.repeat_interleave(codes.shape[2] // scale.shape[2], dim=2)
    return round_to_bf16(values) if mode == "w4a16" else values


def round_activations(mode, row, rounds_scale_up):
    """The values that `row` [K] has after the mode's quantization."""
    if mode in ("bf16", "w4a16") or not row.any():
        return row
    if "mx" not in mode:
        scale = row.abs().max().float() / 127
        return (row.float() / scale).round().double() * scale
    blocks = row.view(-1, 32)
    amax = blocks.abs().amax(1, keepdim=True)
    scale = 2 ** ((amax / 448).log2().ceil() if rounds_scale_up else amax.log2().floor() - 8)
    return ((blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale).flatten()


def compute_reference_layer(mode, x, logits, has_bf16_product):
    gate_up, down = (dequantize_weight(mode, *weight) for weight in generate_checkpoint(mode))
    y = torch.zeros(x.shape, dtype=torch.float64)
    for token, row in enumerate(x.double()):
        top_logits, experts = logits[token].double().topk(K)
        for weight, expert in zip(top_logits.softmax(0), experts, strict=True):
            product = gate_up[expert] @ round_activations(mode, row, rounds_scale_up=True)
            gate, up = (round_to_bf16(product) if has_bf16_product else product).chunk(2)
            activations = gate * gate.sigmoid() * up
            if has_bf16_product and ROUTING_QUANT_MODES[mode] != 1:  # the output of `npu_swiglu`
                activations = round_to_bf16(activations)
            y[token] += weight * (down[expert] @ round_activations(mode, activations, rounds_scale_up=False))
    return y


def assert_tokens_close(actual, expected):
    assert actual.shape == expected.shape
    errors, norms = (actual - expected).norm(dim=1), expected.norm(dim=1)
    assert (errors <= TOLERANCE * norms).all(), errors / norms


@pytest.mark.parametrize("token_count", [0, 1, 19])
@pytest.mark.parametrize("mode", ROUTING_QUANT_MODES)
def test_sglang_layer_matches_float64(mode, token_count):
    x, logits = generate_tokens(token_count)
    actual = run_sglang_layer(prepare_layer("sglang", mode, *generate_checkpoint(mode)), x, logits, K)
    assert actual.dtype == torch.bfloat16
    assert_tokens_close(actual, compute_reference_layer(mode, x, logits, has_bf16_product=True))


@pytest.mark.parametrize(("token_count", "rank_count"), [(0, 1), (1, 3), (19, 1), (19, 2)])
@pytest.mark.parametrize(
    ("mode", "is_fused"), [*((mode, True) for mode in VLLM_ASCEND_MODES), ("w8a8", False)]
)
def test_sum_of_vllm_ascend_ranks_matches_float64(mode, is_fused, token_count, rank_count):
    x, logits = generate_tokens(token_count)
    actual = torch.zeros(x.shape)
    local_expert_count = EXPERT_COUNT // rank_count
    for first_expert in range(0, EXPERT_COUNT, local_expert_count):
        experts = slice(first_expert, first_expert + local_expert_count)
        shards = [
            CheckpointWeight(codes[experts], None if scale is None else scale[experts])
            for codes, scale in generate_checkpoint(mode)
        ]
        layer = prepare_layer("vllm-ascend", mode, *shards)
        actual += run_vllm_ascend_layer(layer, x, logits, K, first_expert, is_fused)
    has_bf16_product = mode not in ("w8a8", "w4a8", "mxfp8")
    assert_tokens_close(actual, compute_reference_layer(mode, x, logits, has_bf16_product))
