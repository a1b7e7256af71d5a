import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from aicore_kernels.formats import decode
from aicore_kernels.torch_api import float4_e2m1fn_x2, npu_moe_init_routing_v2, npu_moe_token_permute
from moe_common.errors import InputError
from tests.kernels.quantize.reference import decode_scales, quantize_reference

EXPERT_COUNT, K, HIDDEN_SIZE = 8, 3, 96
COUNTING = {"expert_num": EXPERT_COUNT, "expert_tokens_num_flag": True}


def generate_inputs(token_count=11):
    torch.manual_seed(0)
    return torch.randn(token_count, HIDDEN_SIZE), torch.randint(
        EXPERT_COUNT, (token_count, K), dtype=torch.int32
    )


def list_sorted_slots(expert_ids, first=0, end=EXPERT_COUNT):
    slot_experts = expert_ids.flatten().tolist()
    return [slot for expert in range(first, end) for slot, id_ in enumerate(slot_experts) if id_ == expert]


@pytest.mark.parametrize("token_count", [0, 1, 11])
@pytest.mark.parametrize("expert_range", [[], [2, 5]])
@pytest.mark.parametrize("active_num", [-1, 4, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.float8_e4m3fn])
def test_init_routing_copies_rows_and_scales(token_count, expert_range, active_num, dtype):
    x, expert_ids = generate_inputs(token_count)
    x, scale = x.to(dtype), torch.rand(token_count)
    rows, _, _, row_scales = npu_moe_init_routing_v2(
        x, expert_ids, scale=scale, active_num=active_num, active_expert_range=expert_range, **COUNTING
    )
    row_count = min(token_count * K, 4) if active_num == 4 else token_count * K
    expected_rows, expected_scales = torch.zeros(row_count, HIDDEN_SIZE), torch.zeros(row_count)
    for row, slot in enumerate(list_sorted_slots(expert_ids, *expert_range)[:row_count]):
        expected_rows[row], expected_scales[row] = x[slot // K].float(), scale[slot // K]
    assert rows.dtype == dtype
    assert torch.equal(rows.float(), expected_rows)
    assert torch.equal(row_scales, expected_scales)


@pytest.mark.parametrize("token_count", [0, 1, 11])
@pytest.mark.parametrize(("first", "end"), [(0, EXPERT_COUNT), (2, 5)])
def test_init_routing_gives_each_form_of_indices_and_counts(token_count, first, end):
    x, expert_ids = generate_inputs(token_count)
    expert_ids[:1, 0] = -1
    expert_ids[1:2, 0] = EXPERT_COUNT  # the id of a finished token

    def route(**options):
        return npu_moe_init_routing_v2(x, expert_ids, active_expert_range=[first, end], **COUNTING, **options)

    slots, slot_count = list_sorted_slots(expert_ids, first, end), token_count * K
    counts = [int((expert_ids == expert).sum()) for expert in range(first, end)]
    pairs = [[first + index, count] for index, count in enumerate(counts) if count]
    _, indices, totals, _ = route()
    assert (indices.dtype, totals.dtype) == (torch.int32, torch.int64)
    assert indices.tolist() == [slots.index(slot) if slot in slots else -1 for slot in range(slot_count)]
    slots_below_range = (expert_ids.flatten() < first).nonzero().flatten().tolist()
    all_slots = list_sorted_slots(expert_ids, first, EXPERT_COUNT + 1) + slots_below_range
    assert route(row_idx_type=1)[1].tolist() == all_slots
    assert totals.tolist() == np.cumsum(counts).tolist()
    assert route(expert_tokens_num_type=1)[2].tolist() == counts
    assert route(expert_tokens_num_type=2)[2].tolist() == pairs + [[0, 0]] * (EXPERT_COUNT - len(pairs))


@pytest.mark.parametrize("smoothing_row_count", [0, 1, 3])
def test_init_routing_quantizes_smoothed_rows_to_int8(smoothing_row_count):
    x, expert_ids = generate_inputs()
    scale = torch.rand(smoothing_row_count, HIDDEN_SIZE) if smoothing_row_count else None
    codes, _, _, scales = npu_moe_init_routing_v2(
        x.bfloat16(), expert_ids, scale=scale, quant_mode=1, active_expert_range=[2, 5], **COUNTING
    )
    slots = torch.tensor(list_sorted_slots(expert_ids, 2, 5))
    values = x.bfloat16().float()[slots // K]
    if scale is not None:
        values *= scale.expand(3, -1)[expert_ids.flatten()[slots] - 2]
    expected_codes, expected_scales = quantize_reference(values.numpy(), "int8", "channel", 0)
    padding = [(0, expert_ids.numel() - len(slots)), (0, 0)]
    assert_array_equal(codes, np.pad(expected_codes, padding))
    assert_array_equal(scales[:, None], np.pad(expected_scales, padding))


@pytest.mark.parametrize(
    ("quant_mode", "format_name", "mx_algorithm", "scale_shape", "scale_dtype"),
    [
        (2, "e5m2", 1, (4,), torch.float8_e8m0fnu),
        (3, "e4m3", 1, (4,), torch.float8_e8m0fnu),
        (9, "e2m1", 0, (2, 2), torch.uint8),
    ],
)
def test_init_routing_quantizes_to_mx(quant_mode, format_name, mx_algorithm, scale_shape, scale_dtype):
    x, expert_ids = generate_inputs()
    codes, _, _, scales = npu_moe_init_routing_v2(x, expert_ids, quant_mode=quant_mode)
    values = x.numpy()[np.array(list_sorted_slots(expert_ids)) // K]
    expected_codes, expected_scales = quantize_reference(values, format_name, "mx", mx_algorithm)
    assert (scales.shape[1:], scales.dtype) == (scale_shape, scale_dtype)
    assert_array_equal(decode(codes.view(torch.uint8).numpy(), format_name), expected_codes)
    expected_scales = np.pad(expected_scales, [(0, 0), (0, 1)], constant_values=2.0**-127)
    assert_array_equal(decode_scales(scales.view(torch.uint8).numpy(), "mx"), expected_scales)


@pytest.mark.parametrize("quant_mode", [1, 2, 3, 9])
def test_init_routing_quantizes_zero_tokens(quant_mode):
    codes, _, _, scales = npu_moe_init_routing_v2(*generate_inputs(0), quant_mode=quant_mode)
    assert len(codes) == len(scales) == 0


def test_init_routing_copies_mx_codes_and_scales():
    _, expert_ids = generate_inputs()
    x, scale = torch.randint(256, (11, 48)).byte(), torch.randint(256, (11, 2, 2)).byte()
    rows, _, _, row_scales = npu_moe_init_routing_v2(x, expert_ids, scale=scale, x_dtype=float4_e2m1fn_x2)
    tokens = torch.tensor(list_sorted_slots(expert_ids)) // K
    assert torch.equal(rows, x[tokens])
    assert torch.equal(row_scales, scale[tokens])


def test_none_selects_defaults():
    inputs, options = generate_inputs(), dict.fromkeys(npu_moe_init_routing_v2.__kwdefaults__)
    torch.testing.assert_close(npu_moe_init_routing_v2(*inputs, **options), npu_moe_init_routing_v2(*inputs))


@pytest.mark.parametrize("token_count", [0, 11])
@pytest.mark.parametrize("num_out_tokens", [None, 0, 5, -2])
@pytest.mark.parametrize("has_choice_axis", [False, True])
def test_token_permute_matches_reference(token_count, num_out_tokens, has_choice_axis):
    x, expert_ids = generate_inputs(token_count)
    expert_ids, k = (expert_ids, K) if has_choice_axis else (expert_ids[:, 0].long(), 1)
    rows, indices = npu_moe_token_permute(x, expert_ids, num_out_tokens)
    slots = list_sorted_slots(expert_ids)
    assert torch.equal(rows, x[[slot // k for slot in slots[: num_out_tokens or None]]])
    assert indices.tolist() == [slots.index(slot) for slot in range(len(slots))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant_mode": 0}, "quant_mode=0 is not supported"),
        ({"drop_pad_mode": 1}, "drop_pad_mode=1"),
        ({"offset": torch.ones(1)}, "offset is not supported"),
        ({"expert_tokens_num_flag": True}, "positive expert_num"),
        ({"active_expert_range": [4, 9], "expert_num": 8}, "end <= expert_num=8"),
        ({"active_expert_range": [4]}, "not a list"),
        ({"expert_idx": torch.zeros(3, 2, dtype=torch.int32)}, r"pass \(11, k\)"),
        ({"quant_mode": 1, "scale": torch.ones(2, HIDDEN_SIZE), "expert_num": 8}, "scale has shape"),
        ({"quant_mode": 3, "scale": torch.ones(11)}, "scale is not supported with quant_mode=3"),
        ({"quant_mode": 1, "x": torch.ones(11, 4, dtype=torch.int8)}, "x is torch.int8"),
    ],
)
def test_invalid_input_raises(options, message):
    x, expert_ids = generate_inputs()
    with pytest.raises(InputError, match=message):
        npu_moe_init_routing_v2(**{"x": x, "expert_idx": expert_ids} | options)
