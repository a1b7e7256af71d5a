import sys
from importlib.util import find_spec
from types import ModuleType

import pytest
import torch

from aicore_kernels import torch_api
from moe_common.errors import InputError

OPERATOR_NAMES = [name for name in torch_api.__all__ if name.startswith("npu_")]


def test_module_has_every_public_name(torch_npu):
    assert all(getattr(torch_npu, name) is getattr(torch_api, name) for name in torch_api.__all__)
    assert find_spec("torch_npu").origin == "aicore_kernels.torch_api"


@pytest.mark.usefixtures("torch_npu")
def test_every_operator_is_registered():
    assert [name for name in OPERATOR_NAMES if not hasattr(torch.ops.npu, name)] == []


def test_format_cast_accepts_the_format_enum(torch_npu):
    weight = torch.ops.npu.npu_format_cast(self=torch.ones(2, 4, 4), acl_format=torch_npu.Format.FRACTAL_NZ)
    assert torch_npu.get_npu_format(weight) == 29


def test_second_call_keeps_the_module(torch_npu):
    torch_api.install_as_torch_npu()
    assert sys.modules["torch_npu"] is torch_npu


def test_imported_package_is_not_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", ModuleType("torch_npu"))
    with pytest.raises(InputError, match="already imported"):
        torch_api.install_as_torch_npu()


def test_installed_package_is_neither_replaced_nor_imported(monkeypatch, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise AssertionError")
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="already installed"):
        torch_api.install_as_torch_npu()


@pytest.mark.usefixtures("torch_npu")
@pytest.mark.parametrize("dst_type", [torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch_api.float8_e5m2])
def test_dispatcher_accepts_dtypes_and_tags(dst_type):
    x = torch.randn(2, 64)
    actual, _ = torch.ops.npu.npu_dynamic_mx_quant(x, dst_type=dst_type, scale_alg=None)
    expected, _ = torch_api.npu_dynamic_mx_quant(x, dst_type=dst_type)
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.usefixtures("torch_npu")
@pytest.mark.parametrize("group_list", [torch.tensor([1, 3]), [1, 3]])
def test_dispatcher_accepts_parameters_and_both_forms_of_group_list(group_list):
    x, weight = torch.ones(3, 4).bfloat16(), torch.nn.Parameter(torch.ones(2, 4, 2).bfloat16())
    (y,) = torch.ops.npu.npu_grouped_matmul([x], [weight], group_list=group_list, group_type=0, split_item=2)
    assert y.tolist() == [[4, 4]] * 3


@pytest.mark.usefixtures("torch_npu")
def test_in_place_operator_writes_to_self():
    caches, updates = [torch.zeros(3, 2)], torch.ones(1, 1, 2)
    torch.ops.npu.npu_scatter_list_(self=caches, indices=torch.tensor([1]), updates=updates)
    assert caches[0].tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.usefixtures("torch_npu")
def test_input_error_propagates_through_the_dispatcher():
    with pytest.raises(InputError, match="even length"):
        torch.ops.npu.npu_swiglu(torch.ones(3))
