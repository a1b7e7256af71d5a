"""Grouped matmuls whose weights are narrower than x."""

import pytest
import torch

from aicore_kernels.matmul.codegen.target import detect_targets
from aicore_kernels.torch_api import npu_grouped_matmul, pack_weight
from moe_common.errors import InputError
from tests.kernels.matmul.cases import assert_bit_identical, copy_before_guard_page
from tests.kernels.matmul.mixed_width_cases import (
    CASE_FACTORIES,
    make_mx_case,
    make_w4a8_case,
    make_w4a16_case,
    make_weight_only_case,
    pack_codes,
)


@pytest.mark.parametrize("target_name", detect_targets())
@pytest.mark.parametrize("case_name", CASE_FACTORIES)
def test_every_layout_and_target_gives_the_same_correct_bits(case_name, target_name, monkeypatch):
    case = CASE_FACTORIES[case_name]()
    expected = case.compute_output()
    case.assert_matches_reference(expected)
    monkeypatch.setenv("AICORE_KERNELS_TARGET", target_name)
    transposed_weight = CASE_FACTORIES[case_name](transposed=True).weight
    for weight in case.weight, transposed_weight:
        assert_bit_identical(case._replace(weight=weight).compute_output(), expected)
        assert_bit_identical(case._replace(weight=pack_weight(weight)).compute_output(), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("case_name", CASE_FACTORIES)
def test_kernels_do_not_read_past_end_of_tensors(case_name, transposed):
    case = CASE_FACTORIES[case_name](transposed=transposed)
    guarded_options = {
        name: [copy_before_guard_page(value[0].clone())]
        for name, value in case.options.items()
        if isinstance(value, list)
    }
    case = case._replace(x=copy_before_guard_page(case.x), weight=copy_before_guard_page(case.weight))
    case.assert_matches_reference(case.compute_output(**guarded_options))
    case.compute_output(**guarded_options, group_list=torch.tensor([0, 0, 0, 0, 0, 30, 2]))


@pytest.mark.parametrize(
    ("k", "n", "group_count"), [(17001, 8, 1), (3, 8264, 1), (1120, 8, 2), (10400, 8, 260)]
)
def test_w4a8_with_long_axes_and_groups_matches_reference(k, n, group_count):
    case = make_w4a8_case(k, n, group_count)
    case.assert_matches_reference(case.compute_output())
    case.assert_matches_reference(case._replace(weight=pack_weight(case.weight)).compute_output())


def test_w4a8_with_exact_compensation_gives_the_plain_product():
    weight = pack_codes(torch.tensor([2, -5]).reshape(1, 2, 1).repeat(1, 1, 8), torch.int32, transposed=False)
    (out,) = npu_grouped_matmul(
        [torch.tensor([[37, -3]], dtype=torch.int8)],
        [weight],
        scale=[torch.full((1, 1, 8), 0.5).view(torch.int32).long()],
        bias=[torch.full((1, 8), -12.0)],
        per_token_scale=[torch.ones(1, 1)],
        group_list=torch.tensor([1]),
        group_type=0,
        split_item=3,
        group_list_type=None,
        act_type=None,
        output_dtype=torch.float16,
    )
    assert out.tolist() == [[44.5] * 8]


@pytest.mark.parametrize(
    ("dtype", "weight_format", "k", "group_count"),
    [
        (torch.bfloat16, "int4", 1031, 0),
        (torch.float16, "int4", 640, 5),
        (torch.float16, "int8", 77, 0),
        (torch.bfloat16, "e2m1", 608, 19),
    ],
)
def test_weight_only_call_equals_the_call_with_dequantized_weights(dtype, weight_format, k, group_count):
    case, dequantized = make_weight_only_case(dtype, weight_format, k, 72, group_count)
    expected = case._replace(weight=dequantized).compute_output(antiquant_scale=None, antiquant_offset=None)
    case.assert_matches_reference(expected)
    assert_bit_identical(case.compute_output(), expected)


def test_empty_antiquant_offset_list_means_zero():
    case = make_w4a16_case(k=64, n=8, group_count=2)
    zeros = torch.zeros_like(case.options["antiquant_offset"][0])
    assert torch.equal(
        case.compute_output(antiquant_offset=[]), case.compute_output(antiquant_offset=[zeros])
    )


def test_fp32_weight_with_16_bit_x_is_not_mistaken_for_fp4():
    with pytest.raises(InputError, match="weight is fp32 but x is bf16"):
        npu_grouped_matmul([torch.ones(2, 8).bfloat16()], [torch.ones(8, 4)], group_type=-1)


def test_mx_weight_may_be_float32_words_with_unpaired_scales():
    case = make_mx_case(k=96, n=16, transposed=True)
    unpaired_scale = case.options["antiquant_scale"][0].transpose(1, 2).flatten(2)[..., :3].mT
    words = case.weight.mT.view(torch.float32).mT
    actual = case._replace(weight=words).compute_output(antiquant_scale=[unpaired_scale], weight_dtype=None)
    assert_bit_identical(actual, case.compute_output())


@pytest.mark.parametrize(
    ("case_name", "overrides", "message"),
    [
        ("w4a8", {"bias": None}, "bias is None.*must be fp32"),
        ("w4a8", {"per_token_scale": [torch.ones(3)]}, r"per_token_scale has shape \(3,\)"),
        ("w4a8", {"scale": [torch.ones(7, 1, 320).long()]}, r"scale has shape \(7, 1, 320\)"),
        ("w4a8", {"scale": [torch.ones(7, 2, 328).long()]}, "K=1096 does not divide into 2 groups"),
        ("w4a8", {"act_type": 1}, "act_type=1 requires int8 inputs"),
        ("w4a8-mx", {"antiquant_scale": None}, "antiquant_scale is None.*must be e8m0"),
        ("w4a8-mx", {"antiquant_scale": [torch.ones(7, 6, 270).byte()]}, "antiquant_scale has shape"),
        ("w4a16", {"antiquant_scale": [torch.ones(7, 72).half()]}, "antiquant_scale is fp16"),
        ("w4a16", {"antiquant_offset": [torch.ones(7, 72).bfloat16()]}, "antiquant_offset has shape"),
    ],
)
def test_invalid_option_raises_input_error(case_name, overrides, message):
    with pytest.raises(InputError, match=message):
        CASE_FACTORIES[case_name]().compute_output(**overrides)
