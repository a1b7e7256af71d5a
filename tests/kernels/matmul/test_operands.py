import numpy as np
import pytest

from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.matmul.weights import Weights


@pytest.mark.parametrize(
    ("x_format", "weight_format", "scaling"),
    [("int8", "int8", "block"), ("int8", "e4m3", "none"), ("e2m1", "e2m1", "none")],
)
def test_formats_without_kernel_are_rejected(x_format, weight_format, scaling):
    codes = np.ones((1, 1, 1), np.uint8)
    scale = np.ones((1, 1, 1), np.float32)
    weights = Weights(codes, "kn", weight_format, k=1, n=1)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        MatmulOperands(codes[0], x_format, weights, scaling, x_scale=scale[0], weight_scale=scale)
