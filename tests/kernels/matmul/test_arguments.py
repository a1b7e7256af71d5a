"""`npu_grouped_matmul` has torch_npu's signature, and its errors name the invalid argument."""

import inspect

import pytest
import torch

from aicore_kernels.torch_api import npu_grouped_matmul
from moe_common.errors import InputError
from tests.kernels.matmul.cases import make_case
from tests.kernels.matmul.modes import ALL_MODES, W8A8


def test_signature_matches_torch_npu():
    expected = """x weight bias scale offset antiquant_scale antiquant_offset per_token_scale group_list
        activation_input activation_quant_scale activation_quant_offset split_item group_type group_list_type
        act_type tuning_config output_dtype x_dtype weight_dtype scale_dtype per_token_scale_dtype"""
    assert list(inspect.signature(npu_grouped_matmul).parameters) == expected.split()


@pytest.mark.parametrize(
    ("invalid_options", "message"),
    [
        ({"group_list": torch.tensor([3, 2, 5]), "group_list_type": 0}, r"group_list\[1\]=2"),
        ({"group_list": torch.tensor([3, -1, 2])}, "negative"),
        ({"group_list": torch.tensor([3, 1, 2])}, "adds up to 6"),
        ({"group_list": torch.tensor([3, 2])}, "2 entries but the weight has 3"),
        ({"group_list": torch.tensor([[3, 5]]), "group_list_type": 2}, "names expert 3"),
        ({"group_list": torch.tensor([3.0, 0, 2])}, "expected torch.int64"),
        ({"group_list": [3, 3, 5], "group_list_type": 0}, "ignores per_token_scale"),
        ({"group_type": None}, "group_type=None"),
        ({"group_type": 2}, "split-K"),
        ({"split_item": 0}, "split_item 2 or 3"),
        ({"act_type": 3}, "act_type=3"),
        ({"act_type": 1, "scale": [torch.ones(3)]}, "scale per channel"),
        ({"scale": torch.ones(3, 8)}, r"scale=\[tensor\]"),
        ({"scale": [torch.ones(3, 7)]}, r"\(3, 8\) for per-channel"),
        ({"per_token_scale": [torch.ones(3)]}, r"\(5,\) for per-token"),
        ({"bias": [torch.ones(8)]}, r"bias has shape \(8,\)"),
        ({"bias": [torch.ones(3, 8).half()]}, "bias is fp16"),
        ({"offset": [torch.ones(3, 8)]}, "offset is not supported"),
        ({"output_dtype": None}, "output_dtype is int8"),
        ({"weight_dtype": torch.quint4x2}, "int4"),
        ({"tuning_config": [6]}, "expected 0 to 5"),
        ({"tuning_config": 4}, "tuning_config=4 is not a list"),
        ({"tuning_config": [None]}, r"tuning_config\[0\]=None"),
        ({"act_type": [1]}, r"act_type=\[1\]"),
        ({"scale_dtype": [293]}, r"scale is \[293\]"),
    ],
)
def test_invalid_option_raises_input_error(invalid_options, message):
    case = make_case(W8A8, [3, 0, 2], n=8, k=16)
    case.options.update(invalid_options)
    with pytest.raises(InputError, match=message):
        case.compute_output()


def test_ragged_group_list_raises_input_error():
    with pytest.raises(InputError, match=r"group_list=\[1, \[2\]\] is ragged"):
        npu_grouped_matmul([torch.ones(2, 3).half()], [torch.ones(2, 3, 4).half()], group_list=[1, [2]])


def test_packed_int4_x_raises_input_error():
    case = make_case(W8A8, [3], n=8, k=16).replace_tensors(x=torch.zeros(3, 2, dtype=torch.int32))
    with pytest.raises(InputError, match="int4"):
        case.compute_output()


@pytest.mark.parametrize("mode", ALL_MODES, ids=str)
def test_tensor_truncated_on_any_axis_raises_input_error(mode):
    case = make_case(mode, [131, 0, 140, 3, 9], n=390, k=386, m=386)
    for name, tensor in case.tensors.items():
        for axis, length in enumerate(tensor.shape):
            # A smaller N, or M in split-K, is still a valid call unless a scale or bias has that length.
            is_n_axis = name == "weight" and axis == tensor.ndim - 1
            is_unsplit_m_axis = name == "x" and axis == 0 and mode.split_k
            if length == 1 or is_n_axis or is_unsplit_m_axis:
                continue
            truncated_case = case.replace_tensors(**{name: tensor.narrow(axis, 0, length - 1)})
            with pytest.raises(InputError, match=r"has shape|group_list"):
                truncated_case.compute_output()
