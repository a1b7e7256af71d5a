import pickle

import numpy as np
import pytest
import torch

from moe_common.errors import InputError
from moe_workloads.loading import load_trace
from tests.workloads.readers.sample_files import COUNTS, MODEL, TOKEN_ROUTES, TOKEN_STEPS, write_file

CONTENT_BY_FILE_NAME = {
    "t.npy": COUNTS,
    "t.npz": {"topk_ids": TOKEN_ROUTES, "step": TOKEN_STEPS},
    "t.safetensors": {"topk_ids": TOKEN_ROUTES, "step": TOKEN_STEPS},
    "t.pt": torch.tensor(COUNTS),
    "t.json": {"counts": COUNTS},
    "t.jsonl": [{"topk_ids": ids} for ids in TOKEN_ROUTES],
}


@pytest.mark.parametrize("name", CONTENT_BY_FILE_NAME)
def test_truncated_file_raises(tmp_path, name):
    path = tmp_path / name
    write_file(path, CONTENT_BY_FILE_NAME[name])
    path.write_bytes(path.read_bytes()[:-25])
    with pytest.raises(InputError, match=rf"{name}.*truncated"):
        load_trace(path, model=MODEL)


@pytest.mark.parametrize("content", [b"", b"some text\n", b"\xff\xfe\x00\x01"])
@pytest.mark.parametrize("name", [*CONTENT_BY_FILE_NAME, "t.parquet", "t.csv", "t.log"])
def test_file_of_another_type_raises(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=name):
        load_trace(tmp_path / name)


def test_npy_shape_larger_than_the_file_raises(tmp_path):
    header = {"descr": "<i8", "fortran_order": False, "shape": (10**9,)}
    with (tmp_path / "t.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="truncated"):
        load_trace(tmp_path / "t.npy")


@pytest.mark.parametrize("name", ["t.pt", "t.npy", "t.npz", "t.pkl"])
def test_loading_does_not_run_pickled_code(tmp_path, name):
    path = tmp_path / name
    marker_path = tmp_path / "marker"

    class Payload:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    if name == "t.pkl":
        path.write_bytes(pickle.dumps(Payload()))
    else:
        objects = np.array([Payload()])
        contents = {"t.pt": Payload(), "t.npy": objects, "t.npz": {"counts": objects}}
        write_file(path, contents[name])
    with pytest.raises(InputError, match="could run code"):
        load_trace(path)
    assert not marker_path.exists()
