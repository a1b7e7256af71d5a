import sys

import pytest

from aicore_kernels.torch_api import install_as_torch_npu


@pytest.fixture
def torch_npu():
    """The installed module. It is removed afterwards, because other libraries probe for it."""
    install_as_torch_npu()
    yield __import__("torch_npu")
    sys.modules.pop("torch_npu", None)
