import numpy as np
import pytest

from aicore_kernels.modes import QUANT_MODES
from aicore_kernels.quantize import quantize_rows, quantize_weights


def count_quantized_bytes(codes, scales):
    return codes.nbytes if scales is None else codes.nbytes + scales.nbytes


@pytest.mark.parametrize("quant", QUANT_MODES)
@pytest.mark.parametrize(("k", "n"), [(256, 384), (320, 200), (96, 16)])
def test_weight_bytes_match_quantized_arrays(quant, k, n):
    mode = QUANT_MODES[quant]
    codes, scales = quantize_weights(np.ones((1, k, n), np.float32), mode.weight_format, mode.scaling)
    assert mode.compute_weight_bytes(k, n) == count_quantized_bytes(codes, scales)


@pytest.mark.parametrize("quant", QUANT_MODES)
@pytest.mark.parametrize("k", [2, 64, 96, 150, 320, 7168])
def test_row_bytes_match_quantized_arrays(quant, k):
    mode = QUANT_MODES[quant]
    codes, scales = quantize_rows(np.ones((1, k), np.float32), mode.activation_format, mode.scaling)
    assert mode.compute_row_bytes(k) == count_quantized_bytes(codes, scales)
