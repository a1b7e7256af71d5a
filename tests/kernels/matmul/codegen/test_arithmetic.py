import numpy as np
import pytest
import torch

from aicore_kernels.matmul.codegen.target import detect_targets, get_host_target
from aicore_kernels.matmul.reference import decode_to_float64
from aicore_kernels.torch_api import npu_grouped_matmul
from moe_common.arrays import ceil_div
from tests.kernels.matmul.cases import DTYPES, TAGS, assert_bit_identical, make_ragged_case
from tests.kernels.matmul.modes import KERNEL_MODES

ALL_CODES = np.arange(256, dtype=np.uint8)
E8M0_ONE = 127


def select_target(monkeypatch, target_name):
    monkeypatch.setenv("AICORE_KERNELS_TARGET", target_name)
    assert get_host_target() == detect_targets()[target_name]


@pytest.mark.parametrize("target_name", detect_targets())
@pytest.mark.parametrize("mode", KERNEL_MODES, ids=str)
def test_output_is_bit_identical_on_every_target(mode, target_name, monkeypatch):
    cases = [make_ragged_case(mode, seed) for seed in range(4)]
    default_target_outputs = [case.compute_output() for case in cases]
    select_target(monkeypatch, target_name)
    for case, expected in zip(cases, default_target_outputs, strict=True):
        actual = case.compute_output()
        case.assert_matches_reference(actual)
        assert_bit_identical(actual, expected)


def to_code_tensor(codes, format_name):
    return torch.from_numpy(codes).view(DTYPES.get(format_name, torch.uint8))


def multiply_with_unit_scales(x, weight, scaling, tag):
    """x [M, 1] times weight [1, 1, N] as float32."""
    m, n = len(x), weight.shape[2]
    if scaling == "mx":
        x_scale = torch.ones(m, 1, 2).to(torch.float8_e8m0fnu)
        weight_scale = torch.ones(1, 1, n, 2).to(torch.float8_e8m0fnu)
    else:
        x_scale = torch.ones(m, 1)
        weight_scale = torch.ones(1, 1, ceil_div(n, 128))
    (out,) = npu_grouped_matmul(
        [x],
        [weight],
        scale=[weight_scale],
        per_token_scale=[x_scale],
        group_list=torch.tensor([m]),
        group_type=0,
        split_item=2,
        output_dtype=torch.float32,
        x_dtype=tag,
        weight_dtype=tag,
    )
    return out.numpy()


@pytest.mark.parametrize("target_name", detect_targets())
@pytest.mark.parametrize(
    ("format_name", "other_format", "x_scaling"),
    [("e4m3", "e4m3", "block"), ("e5m2", "e4m3", "mx"), ("hif8", "hif8", "block")],
)
@pytest.mark.parametrize("row_count", [1, 5])
def test_every_code_decodes_correctly_including_nan_and_infinity(
    format_name, other_format, x_scaling, row_count, target_name, monkeypatch
):
    select_target(monkeypatch, target_name)
    expected = decode_to_float64(ALL_CODES, format_name)
    codes = to_code_tensor(ALL_CODES, format_name)
    one = to_code_tensor(ALL_CODES[decode_to_float64(ALL_CODES, other_format) == 1], other_format)
    tag = TAGS.get(format_name)

    decoded_weight = multiply_with_unit_scales(
        one.expand(row_count, 1), codes.reshape(1, 1, 256), "block", tag
    )
    np.testing.assert_array_equal(decoded_weight, [expected] * row_count)
    decoded_x = multiply_with_unit_scales(codes.reshape(256, 1), one.reshape(1, 1, 1), x_scaling, tag)
    np.testing.assert_array_equal(decoded_x[:, 0], expected)


def test_e8m0_scales_decode_to_powers_of_two_and_255_to_nan():
    (out,) = npu_grouped_matmul(
        [torch.ones(1, 1).to(torch.float8_e4m3fn)],
        [torch.ones(1, 1, 256).to(torch.float8_e4m3fn)],
        scale=[torch.from_numpy(ALL_CODES).reshape(1, 1, 256, 1).repeat(1, 1, 1, 2)],
        per_token_scale=[torch.full((1, 1, 2), E8M0_ONE, dtype=torch.uint8)],
        group_list=torch.tensor([1]),
        group_type=0,
        split_item=3,
        output_dtype=torch.float32,
        scale_dtype=TAGS["e8m0"],
        per_token_scale_dtype=TAGS["e8m0"],
    )
    np.testing.assert_array_equal(out[0], np.append(2.0 ** np.arange(-127, 128), np.nan))
