import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moe_common.errors import InputError
from moe_workloads.file_io.tables import read_table


@pytest.fixture
def profile_table(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('Op Name;Duration(us)\n\nmatmul ;"1,5\t"\nother;N/A\n')
    return read_table(path, ["op_name", "duration_us"])


def test_read_strings_strips_whitespace(profile_table):
    assert profile_table.read_strings("op_name") == ["matmul", "other"]


def test_read_floats_accepts_decimal_commas_and_blank_markers(profile_table):
    np.testing.assert_array_equal(
        profile_table.read_floats("duration_us", blank_values=["N/A"]), [1.5, np.nan]
    )


def test_to_frame_uses_the_original_titles(profile_table):
    assert list(profile_table.to_frame().columns) == ["Op Name", "Duration(us)"]


def test_line_numbers_include_blank_lines(profile_table):
    assert profile_table.describe_row(1) == "line 4"


@pytest.mark.parametrize("text", [b"title", b"value"])
def test_parquet_with_invalid_utf8_raises(tmp_path, text):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"title": ["value"]}), path, compression="none", store_schema=False)
    path.write_bytes(path.read_bytes().replace(text, b"\xff" * len(text)))
    with pytest.raises(InputError, match=r"t\.parquet .* not Parquet"):
        read_table(path)


def test_binary_column_with_invalid_utf8_raises(tmp_path):
    pq.write_table(pa.table({"tokens": [b"\xff"]}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="tokens cannot be read as UTF-8"):
        read_table(tmp_path / "t.parquet").read_integers("tokens")


@pytest.mark.parametrize("surrogate", ["\ud800", "\udc00"], ids=["high", "low"])
def test_json_with_an_unpaired_surrogate_raises(tmp_path, surrogate):
    (tmp_path / "t.jsonl").write_text(json.dumps({"phase": surrogate}))
    with pytest.raises(InputError, match="not valid Unicode"):
        read_table(tmp_path / "t.jsonl")


def test_path_with_invalid_utf8_raises(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff.csv")
    path.write_text("tokens\n1\n")
    with pytest.raises(InputError, match="rename the file"):
        read_table(path)
