"""Integer weights stored (K, N), multiplied by few rows."""

import numpy as np
import pytest

from aicore_kernels.matmul.codegen.target import detect_targets
from aicore_kernels.matmul.compute import multiply_tiles
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.matmul.reference import decode_to_float64
from aicore_kernels.matmul.tile_table import build_tile_table
from aicore_kernels.matmul.weights import wrap_weights

ROW_COUNTS = np.arange(1, 14)


@pytest.mark.parametrize("target_name", detect_targets())
@pytest.mark.parametrize("weight_format", ["int8", "int4"])
@pytest.mark.parametrize(("k", "row_bytes"), [(4, 64), (100, 200), (8212, 128), (36, 4096), (20, 8300)])
def test_tiles_of_any_height_and_start_are_exact(k, row_bytes, weight_format, target_name, monkeypatch):
    monkeypatch.setenv("AICORE_KERNELS_TARGET", target_name)
    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (ROW_COUNTS.sum(), k), np.int8)
    codes = rng.integers(0, 256, (1, k, row_bytes), np.uint8)
    x[0], codes[0, :, :2] = -128, [0x77, 0x80]  # the extreme products
    weights = wrap_weights(codes, weight_format, k)
    operands = MatmulOperands(x.view(np.uint8), "int8", weights, out_format="int32")
    expected = x @ decode_to_float64(codes[0], weight_format)
    row_ends = ROW_COUNTS.cumsum()
    for n0, n1 in (0, weights.n), (3, weights.n - 1), (weights.n // 2 + 1, weights.n):
        actual = np.zeros(expected.shape, np.int32)
        multiply_tiles(
            actual, operands, build_tile_table(expert=0, m0=row_ends - ROW_COUNTS, m1=row_ends, n0=n0, n1=n1)
        )
        np.testing.assert_array_equal(actual[:, n0:n1], expected[:, n0:n1])
        assert not actual[:, :n0].any()
        assert not actual[:, n1:].any()
