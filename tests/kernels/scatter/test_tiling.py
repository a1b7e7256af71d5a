import json

import numpy as np
import pytest

from aicore_kernels.scatter.tiling import compute_scatter_tiling
from moe_common.errors import InputError


def test_small_batch_template_assigns_consecutive_units():
    tiling = compute_scatter_tiling(
        (8, 64, 128), (25, 8, 1, 128), axis=-2, element_bytes=2, vector_core_count=48
    )
    assert tiling.key == 200
    assert tiling.core_units == 5
    assert tiling.used_cores == 40
    assert tiling.last_core_unit_count == 5
    lengths = np.array([0] + [1] * 24)  # masking the first entry does not change the assignment
    assert tiling.compute_core_bytes(lengths).tolist() == [0, 2 * 256] + [5 * 256] * 38 + [0] * 8


@pytest.mark.parametrize(("has_lengths", "expected_key"), [(False, 106), (True, 107)])
def test_long_last_axis_has_one_unit_per_line(has_lengths, expected_key):
    shape = (3, 5, 10**5)
    tiling = compute_scatter_tiling(shape, (2, *shape), axis=-1, element_bytes=2, has_lengths=has_lengths)
    assert tiling.key == expected_key
    assert tiling.unit_count == 30


def test_keys_match_vendor_unit_tests(data_directory):
    cases = json.loads((data_directory / "operator-cases" / "scatter_list_tiling_keys.json").read_text())
    assert len(cases) == 11
    for case in cases:
        tiling = compute_scatter_tiling(
            var_shape=tuple(case["var"]),
            updates_shape=tuple(case["updates"]),
            axis=case["axis"],
            element_bytes=np.dtype(case["dtype"]).itemsize,
            has_mask=True,
            vector_core_count=case["cores"],
            ub_bytes=case["ub_bytes"],
        )
        assert tiling.key == case["key"]


def test_indices_larger_than_unified_buffer_raise():
    with pytest.raises(InputError, match="in parts"):
        compute_scatter_tiling(
            (4, 16), (12288, 1, 16), axis=1, element_bytes=2, index_bytes=8, has_lengths=True
        )
