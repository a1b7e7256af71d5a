"""One table in each compression, container and encoding, and files that are none of them."""

import io
import tarfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moe_common.errors import InputError
from moe_workloads.file_io.tables import read_table
from moe_workloads.file_io.text import read_json
from moe_workloads.loading import load_trace
from tests.workloads.readers.sample_files import COUNTS, MODEL, assert_matches_sample

ROWS = np.array([(step, layer + 1, expert, count) for (step, layer, expert), count in np.ndenumerate(COUNTS)])
FRAME = pd.DataFrame(ROWS, columns=["step", "layer", "expert", "tokens"])


def write_zstd(path):
    with pa.output_stream(path, compression="zstd") as file:
        file.write(FRAME.to_csv().encode())


def write_workbook(path, *other_sheets):
    with pd.ExcelWriter(path) as writer:
        for index, frame in enumerate(other_sheets):
            frame.to_excel(writer, sheet_name=f"other{index}", index=False)
        FRAME.to_excel(writer, startrow=2, startcol=1, index=False)


WRITERS = {
    **dict.fromkeys(["t.csv.bz2", "t.csv.xz", "t.csv.zip", "t.zip"], FRAME.to_csv),
    "t.csv.zst": write_zstd,
    "t.json.xz": lambda path: FRAME.to_json(path, orient="records"),
    "t.jsonl.bz2": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.xlsx": lambda path: write_workbook(path, pd.DataFrame({"notes": ["recorded on Monday"]})),
    "t.feather": FRAME.to_feather,
    "float16.parquet": FRAME.astype(np.float16).to_parquet,
    "savetxt.txt": lambda path: np.savetxt(
        path, ROWS, header="step layer expert tokens", footer="end of a run"
    ),
    "commas.txt.gz": lambda path: np.savetxt(path, ROWS, header="A run\nstep,layer,expert,tokens"),
    "aligned.txt": lambda path: np.savetxt(path, ROWS, "%6d", header="step layer expert tokens", comments=""),
    "savetxt.csv": lambda path: np.savetxt(path, ROWS, delimiter=",", header="step layer expert tokens"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_container_matches_sample(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_matches_sample(load_trace(tmp_path / name, model=MODEL))
    assert read_table(tmp_path / name, ["tokens"]).read_integers("tokens").tolist() == ROWS[:, 3].tolist()


@pytest.mark.parametrize(
    "name", ["t.csv.bz2", "t.csv.xz", "t.zip", "t.csv.zst", "t.json.xz", "t.xlsx", "t.feather"]
)
def test_truncated_container_raises(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        load_trace(path)


def test_zip_archive_has_the_format_of_its_member(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("run/t.json", FRAME.to_json(orient="records"))
        archive.writestr("__MACOSX/run/._t.json", "")
    assert_matches_sample(load_trace(tmp_path / "t.zip", model=MODEL))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "gbk"])
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.json"])
def test_other_text_requires_its_encoding(tmp_path, name, encoding):
    frame = FRAME.assign(phase="解码")
    text = (
        frame.to_csv()
        if name == "t.csv"
        else frame.to_json(orient="records", lines=name == "t.jsonl", force_ascii=False)
    )
    (tmp_path / name).write_text(text, encoding)
    with pytest.raises(InputError, match=r"not UTF-8 text.*--encoding"):
        load_trace(tmp_path / name)
    trace = load_trace(tmp_path / name, model=MODEL, encoding=encoding)
    assert_matches_sample(trace)
    assert set(trace.phases) == {"解码"}


@pytest.mark.parametrize(
    ("encoding", "message"), [("hex", "'hex' is unknown"), ("utf-16", "not utf-16 text")]
)
def test_wrong_encoding_raises(tmp_path, encoding, message):
    (tmp_path / "t.json").write_text("[1, 2]")
    with pytest.raises(InputError, match=message):
        read_json(tmp_path / "t.json", encoding)


def write_two_members(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", "")
        archive.writestr("b.csv", "")


def write_tar(path):
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("t.csv"), io.BytesIO())


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("t.zip", write_two_members, "zip archive of 2 files"),
        ("t.tar.gz", write_tar, "archive; extract it"),
        ("t.xls", lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600)), r"\.xls spreadsheet"),
        ("t.csv", lambda path: FRAME.to_excel(path.open("wb", buffering=0)), "is a spreadsheet"),
        ("t.csv", FRAME.to_parquet, "is a Parquet file"),
        ("t.xlsx", lambda path: write_workbook(path, FRAME), "numbers in the sheets"),
    ],
)
def test_unsupported_file_error_names_the_cause(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        load_trace(tmp_path / name)


@pytest.mark.parametrize("column", ["step", "tokens"])
def test_out_of_range_timestamp_raises(tmp_path, column):
    columns = dict(FRAME) | {column: pa.array([2**60] * len(FRAME), pa.timestamp("ms"))}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with pytest.raises(InputError, match=rf"row 1: {column} .* is not a number"):
        load_trace(tmp_path / "t.parquet")


def test_corrupt_parquet_footer_loads_or_raises_input_error(tmp_path):
    content = FRAME.to_parquet(index=False)
    error_count = 0
    for offset in (offset for offset in range(len(content)) if content.startswith(b"layer", offset)):
        (tmp_path / "t.parquet").write_bytes(content[:offset] + b"x" + content[offset + 1 :])
        try:
            assert_matches_sample(load_trace(tmp_path / "t.parquet", model=MODEL))
        except InputError:
            error_count += 1
    assert error_count
