import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from aicore_kernels.torch_api import npu_moe_gating_top_k, npu_moe_gating_top_k_softmax
from moe_common.errors import InputError

EXPERT_COUNT = 24
SCORE_FUNCTIONS = {
    0: lambda row: np.exp(row) / np.exp(row).sum(),
    1: lambda row: 1 / (1 + np.exp(-row)),
    2: lambda row: np.sqrt(np.log1p(np.exp(row))),
    3: lambda row: 1 / (1 + np.exp(-row)),
}


def generate_logits(token_count, dtype=torch.float32):
    return torch.randn(token_count, EXPERT_COUNT, generator=torch.Generator().manual_seed(0)).to(dtype)


def select_reference(keys, k, group_count=1, k_group=1, group_select_mode=0):
    """One token's expert ids. Python's sort is stable, so the lower index wins a tie."""
    groups = np.split(np.arange(len(keys)), group_count)
    groups.sort(key=lambda group: -sum(sorted(keys[group], reverse=True)[: 1 + group_select_mode]))
    return sorted(sorted(np.concatenate(groups[:k_group]).tolist()), key=lambda expert: -keys[expert])[:k]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("norm_type", "renorm"), [(0, 0), (0, True), (1, 0), (2, 0), (3, 0), (3, 1)])
@pytest.mark.parametrize(
    "groups", [{}, {"group_count": 6, "k_group": 2}, {"group_count": 4, "k_group": 2, "group_select_mode": 1}]
)
def test_gating_matches_reference(dtype, norm_type, renorm, groups):
    x = generate_logits(8, dtype)
    bias = x[0] / 8
    weights, expert_ids, scores = npu_moe_gating_top_k(
        x, 5, bias=bias, norm_type=norm_type, renorm=renorm, routed_scaling_factor=2.5, eps=0.01, **groups
    )
    assert (weights.dtype, expert_ids.dtype, scores.dtype) == (dtype, torch.int32, torch.float32)
    for token, row in enumerate(x.double().numpy()):
        expected_scores = SCORE_FUNCTIONS[norm_type](row)
        expected_ids = select_reference(expected_scores + bias.double().numpy(), 5, **groups)
        selected = expected_scores[expected_ids]
        divisor = selected.sum() + 0.01 if renorm or norm_type in (1, 2) else 1
        assert expert_ids[token].tolist() == expected_ids
        assert_allclose(scores[token], expected_scores, rtol=1e-5)
        assert_allclose(
            weights[token].float(), 2.5 * selected / divisor, rtol=max(torch.finfo(dtype).eps, 1e-5)
        )


@pytest.mark.parametrize("groups", [{}, {"group_count": 6, "k_group": 3, "group_select_mode": 1}])
def test_lower_index_wins_ties_of_experts_and_groups(groups):
    bias = generate_logits(20).round()
    for keys in bias:
        _, expert_ids, _ = npu_moe_gating_top_k(
            torch.zeros(1, EXPERT_COUNT), 7, bias=keys, norm_type=1, **groups
        )
        assert expert_ids[0].tolist() == select_reference(keys.numpy(), 7, **groups)


def test_nan_logits_give_distinct_ids_and_nan_weights():
    weights, expert_ids, _ = npu_moe_gating_top_k(torch.full((1, 8), torch.nan), 3, group_count=2)
    assert expert_ids.tolist() == [[0, 1, 2]]
    assert weights.isnan().all()


def test_hash_routing_looks_up_ids():
    x, table = generate_logits(3), torch.tensor([[4, 2], [0, 23]])
    weights, expert_ids, _ = npu_moe_gating_top_k(x, 2, input_ids=torch.tensor([1, 0, 1]), tid2eid=table)
    assert expert_ids.tolist() == [[0, 23], [4, 2], [0, 23]]
    assert torch.equal(weights[1], x.softmax(1)[1, [4, 2]])


def test_none_selects_defaults():
    x = generate_logits(3)
    options = dict.fromkeys(npu_moe_gating_top_k.__kwdefaults__)
    torch.testing.assert_close(npu_moe_gating_top_k(x, 2, **options), npu_moe_gating_top_k(x, 2))


@pytest.mark.parametrize("token_shape", [(0,), (6,), (2, 3)])
def test_softmax_gating_matches_reference(token_shape):
    token_count = int(np.prod(token_shape))
    x = generate_logits(token_count).round()
    finished = torch.arange(token_count) == 4
    outputs = npu_moe_gating_top_k_softmax(
        x.view(*token_shape, EXPERT_COUNT), finished.view(token_shape), k=3
    )
    assert [output.shape for output in outputs] == [(*token_shape, 3)] * 3
    weights, expert_ids, row_indices = (output.view(-1, 3) for output in outputs)
    for token, row in enumerate(x.double().numpy()):
        expected_ids = select_reference(row, 3)
        assert expert_ids[token].tolist() == ([EXPERT_COUNT] * 3 if finished[token] else expected_ids)
        assert_allclose(weights[token], SCORE_FUNCTIONS[0](row)[expected_ids], rtol=1e-5)
        assert row_indices[token].tolist() == [choice * token_count + token for choice in range(3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k=0 must be from 1 to 24"),
        ({"k": 5, "group_count": 6}, "k=5 must be from 1 to 4"),
        ({"k": 1.5}, "not an integer"),
        ({"group_count": 5}, "group_count=5 must divide"),
        ({"group_count": 24}, "groups of at least 2"),
        ({"k_group": 2}, "k_group=2"),
        ({"norm_type": 4}, "norm_type=4"),
        ({"eps": "0"}, "not a number"),
        ({"bias": torch.ones(3)}, r"bias has shape \(3,\); pass \(24,\)"),
        ({"x": torch.ones(2, 24, dtype=torch.int32)}, "x is torch.int32"),
        ({"input_ids": torch.tensor([0, 0])}, "both input_ids and tid2eid"),
        ({"input_ids": torch.tensor([0, 1]), "tid2eid": torch.tensor([[0, 1]])}, "input_ids contains 1"),
        ({"input_ids": torch.tensor([0, 0]), "tid2eid": torch.tensor([[0, 24]])}, "tid2eid contains 24"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(InputError, match=message):
        npu_moe_gating_top_k(**{"x": generate_logits(2), "k": 2} | options)
