import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest

from moe_runner.execution import arena as arena_module
from moe_runner.execution.arena import Arena, load_value

DOUBLING_SCRIPT = """
import pickle, sys
from moe_runner.execution.arena import load_value

for array in load_value(pickle.load(sys.stdin.buffer)).values():
    array *= 2
"""


def test_another_process_writes_arena_arrays_in_place_and_gets_copies_of_others():
    arena = Arena(2**22)
    inside, outside = arena.allocate_array((3, 5), np.int32), np.ones(4)
    inside[:] = 7
    reference = arena.put_value({"inside": inside[1:], "outside": outside})
    subprocess.run([sys.executable, "-c", DOUBLING_SCRIPT], input=pickle.dumps(reference), check=True)
    assert inside[:, 0].tolist() == [7, 14, 14]
    assert outside.tolist() == [1] * 4
    assert load_value(reference)["outside"].tolist() == [2] * 4


def test_scopes_reuse_memory():
    arena = Arena(2**30)
    for _ in range(20):
        with arena.open_scope():
            arrays = [arena.allocate_array((2**20 + 1,), np.uint8) for _ in range(3)]
            assert not np.may_share_memory(*arrays[:2])
            assert [array.ctypes.data % 64 for array in arrays] == [0, 0, 0]
    assert arena.committed_bytes == 4 * 2**20


def test_allocation_beyond_capacity_raises():
    with pytest.raises(MemoryError, match="arena"):
        Arena(2**21).allocate_array((2**21 + 1,), np.uint8)


def test_closed_arena_is_not_confused_with_its_successor_and_is_unmapped():
    arena = Arena(2**21)
    old_reference = arena.put_value(np.zeros(1))
    load_value(old_reference)
    del arena
    gc.collect()
    arena = Arena(2**21)
    assert load_value(arena.put_value(np.ones(1))).tolist() == [1]
    assert old_reference.file not in arena_module._mapped_arenas
    with pytest.raises(FileNotFoundError):
        load_value(old_reference)
