import pytest
import torch

from aicore_kernels.torch_api import npu_moe_finalize_routing, npu_moe_token_unpermute
from moe_common.errors import InputError

K, HIDDEN_SIZE = 4, 37
FLOAT_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def generate_inputs(token_count, dtype=torch.float32):
    """(rows [T * k, H] with a column stride, indices [T * k], weights [T, k])"""
    torch.manual_seed(0)
    rows = torch.randn(HIDDEN_SIZE, token_count * K).to(dtype).T
    return rows, torch.randperm(token_count * K).int(), torch.rand(token_count, K).to(dtype)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("token_count", [0, 1, 5])
def test_unpermute_accumulates_in_float32_in_slot_order(token_count, dtype):
    rows, indices, probs = generate_inputs(token_count, dtype)
    expected = torch.zeros(token_count, HIDDEN_SIZE)
    for slot, row in enumerate(indices):
        expected[slot // K] += probs.flatten()[slot].float() * rows[row].float()
    assert torch.equal(npu_moe_token_unpermute(rows, indices, probs), expected.to(dtype))


def test_unpermute_without_probs_gathers_rows():
    rows, indices, _ = generate_inputs(3)
    assert torch.equal(npu_moe_token_unpermute(rows, indices, restore_shape=rows.shape), rows[indices])


def test_unpermute_does_not_read_rows_of_dropped_slots():
    rows = torch.tensor([[3.0], [torch.nan]])
    y = npu_moe_token_unpermute(rows, torch.tensor([1, 0, -1, 2]), torch.tensor([[0, 0.5], [0, 1]]))
    assert y.tolist() == [[1.5], [0]]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("token_count", [0, 5])
@pytest.mark.parametrize("mode", [0, 1, 2, 3])
def test_finalize_routing_matches_reference(mode, token_count, dtype):
    rows, indices, scales = generate_inputs(token_count, dtype)
    skip1, skip2 = torch.randn(2, token_count, HIDDEN_SIZE).to(dtype)
    bias, expert_ids = torch.randn(6, HIDDEN_SIZE).to(dtype), torch.randint(6, scales.shape).int()
    rows[indices[:2]] = torch.nan
    indices[:2] = -1
    expected = skip1.double() + skip2
    for token in range(token_count):
        for choice in range(K):
            row = indices[token * K + choice if mode >= 2 else choice * token_count + token]
            if row >= 0:
                expected[token] += scales[token, choice] * (
                    rows[row].double() + bias[expert_ids[token, choice]]
                )
    if mode % 2:
        rows = rows.reshape(2, len(rows) // 2, HIDDEN_SIZE)
    actual = npu_moe_finalize_routing(rows, skip1, skip2, bias, scales, indices, expert_ids, mode)
    torch.testing.assert_close(actual, expected.to(dtype))


@pytest.mark.parametrize("k", [None, 2])
def test_finalize_routing_without_scales_sums_k_rows(k):
    rows, indices, _ = generate_inputs(3)
    actual = npu_moe_finalize_routing(rows, None, None, None, None, indices, None, drop_pad_mode=2, k=k)
    assert torch.equal(actual, rows[indices].view(-1, k or 1, HIDDEN_SIZE).sum(1))


ROWS, INDICES, WEIGHTS = torch.ones(4, 3), torch.arange(4), torch.ones(2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ROWS, INDICES - 1, WEIGHTS), "negative where probs is not 0"),
        ((ROWS, INDICES[:3], WEIGHTS), "each of the 3 indices"),
        ((ROWS, INDICES, WEIGHTS, True), "padded_mode=True"),
        ((ROWS, INDICES.float()), "sorted_indices is torch.float32"),
    ],
)
def test_invalid_unpermute_input_raises(arguments, message):
    with pytest.raises(InputError, match=message):
        npu_moe_token_unpermute(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, None, None, WEIGHTS, INDICES + 1, None), "contains 4"),
        ((None, None, None, WEIGHTS, INDICES[:3], None), "has 3 indices"),
        ((None, ROWS[:2], None, WEIGHTS, INDICES, None), "skip2 requires skip1"),
        ((ROWS, None, None, WEIGHTS, INDICES, None), "skip1 has shape"),
        ((None, None, ROWS, WEIGHTS, INDICES, None), "bias requires export_for_source_row"),
        ((None, None, ROWS[:3], WEIGHTS, INDICES, INDICES.view(2, 2)), "export_for_source_row contains 3"),
        ((None, None, None, WEIGHTS, INDICES, None, 1), r"pass \(E, capacity, H\)"),
        ((None, None, None, None, INDICES, None, 0, 0), "k=0"),
    ],
)
def test_invalid_finalize_routing_input_raises(arguments, message):
    with pytest.raises(InputError, match=message):
        npu_moe_finalize_routing(ROWS, *arguments)
