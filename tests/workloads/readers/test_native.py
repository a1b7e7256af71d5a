"""The native table: its spreadsheet and export variants, and invalid files."""

import gzip
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from moe_common.errors import InputError
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.loading import load_trace
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.writing import write_trace

COUNTS = np.array([[[12, 0, 3, 1], [4, 4, 6, 2]], [[1, 2, 0, 1], [0, 0, 2, 2]], [[5, 1, 1, 1], [2, 2, 2, 2]]])
PHASES = ["prefill", "decode", "decode"]
HEADER = "step,phase,requests,layer,expert,tokens"
ROWS = [
    f"{step},{PHASES[step]},2,{layer},{expert},{COUNTS[step, layer, expert]}"
    for step, layer, expert in np.argwhere(COUNTS)
]


def format_csv(header=HEADER, rows=ROWS):
    return "\n".join([header, *rows]) + "\n"


def insert_line_5(row):
    """A valid table with a title and a blank line, in which `row` is line 5."""
    return "A title\n" + format_csv(rows=[ROWS[0], "", row, *ROWS[1:]])


def load_content(directory, content, name="trace.csv", **options):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_trace(directory / name, **options)


VALID_CSV = format_csv()
CSV_VARIANTS = {
    "plain": VALID_CSV,
    "semicolons": VALID_CSV.replace(",", ";"),
    "tabs": VALID_CSV.replace(",", "\t"),
    "byte order mark": "\ufeff" + VALID_CSV,
    "crlf": VALID_CSV.replace("\n", "\r\n"),
    "cr": VALID_CSV.replace("\n", "\r"),
    "no final newline": VALID_CSV.rstrip(),
    "header case": format_csv(" Step ,PHASE,Requests,Layer ID,expert_id, Tokens"),
    "spaces": VALID_CSV.replace(",", ", "),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in VALID_CSV.splitlines()),
    "reordered columns": "\n".join(",".join(line.split(",")[::-1]) for line in VALID_CSV.splitlines()),
    "extra column": format_csv(HEADER + ",remark", [row + ',"a, b\nc"' for row in ROWS]),
    "extra cp1252 column": format_csv(HEADER + ",größe", [row + ",é" for row in ROWS]).encode("cp1252"),
    "index column": format_csv("," + HEADER, [f"{index},{row}" for index, row in enumerate(ROWS)]),
    "blank rows": format_csv(rows=["", *ROWS[:3], ",,,,,", "", *ROWS[3:], ""]),
    "whitespace rows": format_csv(rows=[*ROWS[:3], "  ", *ROWS[3:]]),
    "title": "Routing, by step and layer\n\n" + VALID_CSV,
    "floats": format_csv(rows=[row + ".0" for row in ROWS]),
    "decimal commas": format_csv(HEADER.replace(",", ";"), [row.replace(",", ";") + ",0" for row in ROWS]),
    "unsorted": format_csv(rows=list(np.random.default_rng(0).permutation(ROWS))),
    "steps from 1000": format_csv(rows=["100" + row for row in ROWS]),
    "repeated header": format_csv(rows=[*ROWS[:5], HEADER, *ROWS[5:]]),
    "phase case": VALID_CSV.replace("decode", "Decode", 3),
    "gzip": gzip.compress(VALID_CSV.encode()),
}


@pytest.fixture(params=[2**23, 64], ids=["one block", "many blocks"])
def block_bytes(request, monkeypatch):
    monkeypatch.setattr("moe_workloads.file_io.delimited.BLOCK_BYTES", request.param)


@pytest.mark.usefixtures("block_bytes")
@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_the_same_trace(tmp_path, variant):
    trace = load_content(tmp_path, CSV_VARIANTS[variant])
    np.testing.assert_array_equal(trace.counts, COUNTS)
    assert trace.phases.tolist() == PHASES
    assert trace.requests.tolist() == [2, 2, 2]
    assert trace.step_ids[0] == (1000 if variant == "steps from 1000" else 0)


@pytest.mark.parametrize(
    "name", ["t.parquet", "t.jsonl", "lines.json", "list.json", "wide.csv", "wide.jsonl"]
)
def test_pandas_export_gives_the_same_counts(tmp_path, name):
    rows = [(*index, count) for index, count in np.ndenumerate(COUNTS) if count]
    frame = pd.DataFrame(rows, columns=["Step", "layer", "expert", "tokens"])
    if name.startswith("wide"):
        frame = frame.pivot_table("tokens", index=["Step", "layer"], columns="expert", fill_value=0)
        frame = frame.add_prefix("expert_").reset_index()
    path = tmp_path / name
    if path.suffix == ".parquet":
        frame.to_parquet(path, index=False)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_json(path, orient="records", lines=name != "list.json")
    np.testing.assert_array_equal(load_trace(path).counts, COUNTS)


def test_counts_list_replaces_the_expert_columns(load_files):
    rows = [{"step": step, "layer": layer, "counts": COUNTS[step, layer]} for step, layer in np.ndindex(3, 2)]
    np.testing.assert_array_equal(load_files({"t.jsonl": rows}, model=None).counts, COUNTS)


def test_omni_infer_table_is_summed(tmp_path):
    trace = load_content(tmp_path, ",ep_0,ep_1,ep_2\nlayer_0,1,2,3\nlayer_1,6,0,0\n", allow_summed=True)
    assert trace.summed
    assert trace.counts.tolist() == [[[1, 2, 3], [6, 0, 0]]]


@pytest.mark.usefixtures("block_bytes")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (insert_line_5("0,prefill,2,0,1,-3"), "line 5: tokens -3 is negative"),
        (insert_line_5("0,prefill,2,0,1,2.5"), "line 5: tokens '2.5' is a fraction"),
        (insert_line_5("0,prefill,2,0,1,NaN"), "line 5: tokens 'NaN' is not a number"),
        (insert_line_5("0,prefill,2,0,1,"), r"line 5: tokens \(blank\) is not a number"),
        (insert_line_5("0,prefill,2,0,1,many"), "line 5: tokens 'many' is not a number"),
        (insert_line_5('0,prefill,2,0,1,"1,000"'), "line 5: .* decimal or a thousands separator"),
        (insert_line_5("0,prefill,2,0,1,1.000"), "line 5: .* ones or thousands"),
        (insert_line_5("0,prefill,2,0,1000000000,1"), "line 5: expert 1000000000 is out of range"),
        (insert_line_5("0,prefill,2,1000000000,1,1"), "line 5: layer 1000000000 is out of range"),
        (insert_line_5("0,prefill,2,0,1,99999999999999999999"), "line 5: .* out of range"),
        (VALID_CSV + "3,decode,2,0,0,-1\n", "line 22: tokens -1 is negative"),
        (VALID_CSV + "0,prefill,3,0,1,1\n", "line 22: requests 3 differs"),
        (VALID_CSV + ROWS[0], "line 22: duplicate of line 2"),
        (insert_line_5(ROWS[0]), "line 5: duplicate of line 3"),
        (insert_line_5("0,decode,2,0,1,1"), "line 5: phase 'decode' differs"),
        (insert_line_5("0,prefill,2,0"), "line 5: 4 cells where the header has 6"),
        (format_csv(rows=[ROWS[0], " ", "0,prefill,2,0,1,-3"]), "line 4: tokens '-3' is negative"),
        (format_csv(HEADER + ",Tokens", [row + ",1" for row in ROWS]), "line 1: .* both mean tokens"),
        (VALID_CSV.replace("tokens", "weight"), "no column tokens"),
        ("1,2,3,4\n5,6,7,8\n", "no header"),
        (HEADER + "\n", "no rows"),
        (HEADER, "no rows"),
        ("", "empty"),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
        (gzip.compress(VALID_CSV.encode())[:-20], "truncated"),
        (format_csv(rows=ROWS[:-1]).rstrip(), "truncated"),
        (format_csv(rows=[f"{index},,,{index},16000,1" for index in range(1000)]), "limit"),
        (format_csv(rows=[f"{index},,,{index},1000,1" for index in range(1000)]), "only 1,000 entries"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "csv",
)
def test_invalid_csv_raises_without_a_large_allocation(tmp_path, content, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=rf"trace\.csv.*{message}"):
            load_content(tmp_path, content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**25


def test_json_lines_may_have_metadata_lines_and_missing_labels(load_files):
    row = {"layer": 0, "expert": 0, "tokens": 1}
    rows = [{"run": "a"}, row | {"step": 0}, row | {"step": 1, "phase": "decode"}]
    assert load_files({"t.jsonl": rows}, model=None).phases.tolist() == ["", "decode"]


@pytest.mark.parametrize(
    ("remaining_lines", "message"),
    [
        ('\n{"step": 0, "layer": 0, "expert": 1, "tokens": -1}\n', "line 3: tokens -1 is negative"),
        ('{"step": 0, "layer": 0, "expert": 1, "tokens"', "line 2: not valid JSON"),
    ],
)
def test_json_lines_error_names_the_line(tmp_path, remaining_lines, message):
    first_line = '{"step": 0, "layer": 0, "expert": 0, "tokens": 1}\n'
    with pytest.raises(InputError, match=message):
        load_content(tmp_path, first_line + remaining_lines, "t.jsonl")


@pytest.mark.parametrize(
    ("counts", "warning"),
    [
        (np.arange(1, 33).reshape(1, 1, -1) * 8, "--group-list-type 0"),
        (np.arange(1, 5)[:, None, None] * np.tile([2, 1], (1, 1, 16)), "no count decreases"),
        (np.arange(32, 0, -1).reshape(1, 1, -1) * 16, "multiple of 16"),
        (np.eye(1, 32)[None] * 8, "cannot come from an integer number of tokens"),
        (np.ones((1, 1, 16)) * 100, "experts 16-31 never appear"),
        (np.repeat([[[512, 0, 0, 0]]], 8, axis=2), "dummy batches"),
    ],
)
def test_implausible_counts_add_a_warning(tmp_path, counts, warning):
    write_trace(Trace.from_counts(counts), tmp_path / "t.csv")
    assert warning in " ".join(load_trace(tmp_path / "t.csv", model="granite-3.1-1b").notes)


def test_example_trace_has_no_notes():
    assert load_trace(EXAMPLE_TRACE, model=EXAMPLE_MODEL).notes == ()


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.csv.gz", "t.parquet", "t.jsonl"])
def test_write_trace_round_trips(tmp_path, name):
    counts = np.pad(COUNTS, ((0, 0), (0, 0), (0, 2)))
    counts[1] = 0
    expected = Trace.from_counts(
        counts,
        step_ids=[5, 7, 9],
        layer_ids=[3, 4],
        phases=["prefill", "", "=1+1"],
        requests=[1, 2, 3],
        recorded=[[True, True], [True, False], [True, True]],
    )
    write_trace(expected, tmp_path / name)
    actual = load_trace(tmp_path / name)
    for field in ("counts", "step_ids", "layer_ids", "phases", "requests", "recorded"):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field), err_msg=field)
    assert actual.phases.tolist() == ["prefill", "", "=1+1"]
    assert actual.partial
    with pytest.raises(FileExistsError, match="--force"):
        write_trace(expected, tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
