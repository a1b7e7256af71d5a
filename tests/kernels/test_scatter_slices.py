import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from aicore_kernels.scatter_slices import core_slices
from aicore_kernels.torch_api import check_scatter_list
from tests.kernels.scatter.cases import generate_arguments, read_storages, scatter_by_slicing

MAX_INDEX_AND_MASK_BYTES = 17
"""Per tensor: an int64 (start, length) pair and a mask byte."""


def test_core_slices_match_slicing_and_core_table():
    rng = np.random.default_rng(0)
    template_keys = set()
    for _ in range(300):
        arguments = generate_arguments(rng)
        core_count = int(rng.choice([1, 6, 48]))
        free_bytes = int(rng.choice([260, 600, 196608]))
        ub_bytes = MAX_INDEX_AND_MASK_BYTES * len(arguments["input"]) + free_bytes
        expected = scatter_by_slicing(**arguments)
        call = check_scatter_list(**arguments, vector_cores=core_count, ub_bytes=ub_bytes)
        batch = call.batch()
        results = [core_slices(batch, cores) for cores in np.array_split(rng.permutation(core_count), 3)]
        call.write_slices(results)
        assert read_storages(arguments["input"]) == read_storages(expected)

        core_table = call.core_table()
        row_bytes = batch.updates[0].nbytes
        for result in results:
            assert_array_equal(result.row_counts[0] * row_bytes, core_table["bytes"][result.cores])
        assert core_table["units"].sum() == call.tiling.unit_count
        template_keys.add(call.tiling.key)
    assert template_keys >= {103, 104, 105, 200, 210, 211, 220, 230, 231}


@pytest.mark.parametrize("cores", [[0], [0, 0]], ids=["missing", "duplicate"])
def test_write_slices_raises_unless_each_row_is_returned_once(cores):
    cache = torch.zeros(2, 4, 8)
    call = check_scatter_list([cache], torch.tensor([1]), torch.ones(1, 2, 1, 8))
    with pytest.raises(RuntimeError, match="nothing was written"):
        call.write_slices([core_slices(call.batch(), [core]) for core in cores])
    assert not cache.any()
