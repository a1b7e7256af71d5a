"""`npu_grouped_matmul` returns the expected output for every mode, layout and call form."""

import pytest
import torch

from aicore_kernels.torch_api import DeviceDiffersWarning, npu_grouped_matmul, pack_weight
from moe_common.errors import InputError
from tests.kernels.matmul.cases import assert_bit_identical, make_case, make_ragged_case
from tests.kernels.matmul.modes import ALL_MODES, KERNEL_MODES, SPLIT_K_MODES


@pytest.mark.parametrize("mode", ALL_MODES, ids=str)
def test_output_matches_reference(mode):
    for seed in range(6):
        case = make_ragged_case(mode, seed)
        out = case.compute_output()
        case.assert_matches_reference(out)
        if not mode.split_k:
            packed_case = case.replace_tensors(weight=pack_weight(case.weight))
            assert_bit_identical(packed_case.compute_output(), out)


@pytest.mark.parametrize("mode", KERNEL_MODES + SPLIT_K_MODES, ids=str)
@pytest.mark.parametrize("padding", [0, 3])
def test_output_is_zero_if_all_groups_are_empty(mode, padding):
    case = make_case(mode, [0, 0], n=6, k=4, m=4, padding=padding)
    case.assert_matches_reference(case.compute_output())


def copy_with_stride_2(tensor):
    storage = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return torch.stack([storage, storage], dim=-1).view(tensor.dtype)[..., 0]


@pytest.mark.parametrize("mode", ALL_MODES[::3], ids=str)
def test_output_is_independent_of_strides(mode):
    case = make_ragged_case(mode, seed=2)
    strided_tensors = {name: copy_with_stride_2(tensor) for name, tensor in case.tensors.items()}
    assert_bit_identical(case.replace_tensors(**strided_tensors).compute_output(), case.compute_output())


def test_sparse_list_with_expert_0_not_first_is_computed_and_warns_at_call_site():
    x = torch.arange(6, dtype=torch.int8)[:, None]
    weight = torch.tensor([1, 10, 100], dtype=torch.int8).reshape(3, 1, 1)
    group_list = torch.tensor([[2, 2], [0, 2], [1, 1]])
    options = {"group_list_type": 2, "group_type": 0, "split_item": 2, "output_dtype": torch.int32}
    with pytest.warns(DeviceDiffersWarning, match="expert 0 at index 1") as warning_records:
        (out,) = npu_grouped_matmul([x], [weight], group_list=group_list, **options)
    assert out.flatten().tolist() == [0, 100, 2, 3, 40, 0]
    assert warning_records[0].filename == __file__


def test_unquantized_call_accepts_lists_of_tensors():
    inputs = [torch.arange(m * 3).reshape(m, 3).half() for m in (2, 1)]
    weights = [torch.full((3, 2), value).half() for value in (1, -2)]
    biases = [torch.tensor([1, 2]).half()] * 2
    expected = [x @ weight + bias for x, weight, bias in zip(inputs, weights, biases, strict=True)]

    actual = npu_grouped_matmul(inputs, weights, bias=biases, group_type=-1)
    torch.testing.assert_close(actual, expected)
    actual = npu_grouped_matmul([torch.cat(inputs)], weights, bias=biases, group_list=[2, 3])
    torch.testing.assert_close(actual, expected)
    actual = npu_grouped_matmul(inputs, weights, bias=biases, split_item=2)
    torch.testing.assert_close(actual, [torch.cat(expected)])


@pytest.mark.parametrize(
    ("second_shape", "options", "message"),
    [
        ((), {"group_type": -1}, "scalar tensor"),
        ((1, 3), {"group_list": torch.tensor([2, 1]), "group_type": 0, "group_list_type": 1}, "_list_type 0"),
    ],
)
def test_invalid_call_with_lists_of_tensors_names_the_cause(second_shape, options, message):
    inputs = [torch.ones(shape).half() for shape in ((2, 3), second_shape)]
    with pytest.raises(InputError, match=message):
        npu_grouped_matmul(inputs, [torch.ones(3, 2).half()] * 2, **options)


def test_x_may_have_batch_axes_without_a_group_list():
    inputs = [torch.arange(24.0).reshape(2, 3, 4), torch.ones(1, 2, 1, 3)]
    weights = [torch.arange(8.0).reshape(4, 2), torch.ones(3, 5)]
    outputs = npu_grouped_matmul(inputs, weights, group_type=-1, split_item=None)
    assert [out.tolist() for out in outputs] == [
        (x @ w).tolist() for x, w in zip(inputs, weights, strict=True)
    ]
