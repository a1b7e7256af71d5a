import pytest
import torch
from numpy.testing import assert_array_equal

from aicore_kernels.formats import decode
from aicore_kernels.torch_api.tensors import get_format_name, hifloat8, to_array, to_tensor
from moe_common.errors import InputError

DTYPES = [torch.int8, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
def test_round_trip_shares_memory_and_preserves_strides(dtype):
    tensor = torch.arange(12.0).reshape(3, 4).to(dtype).T[1:]
    codes, format_name = to_array(tensor)
    assert_array_equal(decode(codes, format_name), tensor.float().numpy())
    restored = to_tensor(codes, format_name)
    assert restored.data_ptr() == tensor.data_ptr()
    assert restored.stride() == tensor.stride()
    assert restored.dtype == dtype


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: get_format_name(torch.quint4x2), "int4"),
        (lambda: to_array(torch.zeros(2, dtype=torch.uint8)), "with a tag"),
        (lambda: to_array(torch.zeros(2), hifloat8), "tagged as hif8"),
        (lambda: to_array(torch.zeros(2, device="meta")), "dense CPU"),
    ],
)
def test_unsupported_tensor_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()
