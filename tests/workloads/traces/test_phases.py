import csv

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_workloads.generation.synthesis import synth
from moe_workloads.loading import load_trace
from moe_workloads.traces.phases import MAX_PHASE_LENGTH
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.writing import write_trace

LABELS = [
    *("C++", "C#", "预填充", "Long Prompt", "a,b", 'say "hi"', "a;=b", "a\tb", "a\nb", "a\r\nc", "\x1b[2J"),
    *(
        "=1+1",
        "'=1+1",
        "'quoted'",
        "-1",
        "+x",
        "@sum",
        "#1",
        "NA",
        "007",
        "",
        "x" * 500 + "a",
        "x" * 500 + "b",
    ),
]


def make_trace(labels):
    return Trace.from_counts(np.ones((len(labels), 1, 2), int), phases=labels)


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.csv.gz", "t.parquet", "t.jsonl"])
def test_labels_round_trip_as_typed(tmp_path, name):
    write_trace(make_trace(LABELS), tmp_path / name)
    assert load_trace(tmp_path / name).phases.tolist() == LABELS


def test_csv_has_no_formula(tmp_path):
    write_trace(make_trace(LABELS), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        cells = {row["phase"] for row in csv.DictReader(file)}
    assert len(cells) == len(LABELS)
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["Chat", "CHAT", " chat "], "Chat"),
        (["Caf\u00e9", "cafe\u0301"], "Caf\u00e9"),
        (["Stra\u00dfe", "STRASSE"], "Stra\u00dfe"),
        (["RAG", "\uff32\uff21\uff27"], "RAG"),
        (["DECODE", "decode"], "decode"),
    ],
)
def test_equal_labels_get_one_spelling(spellings, expected):
    assert set(make_trace(spellings).phases.tolist()) == {expected}


def test_merged_files_get_one_spelling(tmp_path):
    header = "step,layer,expert,tokens,phase\n"
    (tmp_path / "a.csv").write_text(header + "0,0,0,1,Chat\n0,0,1,1,chat\n")
    (tmp_path / "b.csv").write_text(header + "0,1,0,1,CHAT\n1,1,0,1,CHAT\n")
    assert load_trace(tmp_path).phases.tolist() == ["Chat", "Chat"]


def test_unstorable_characters_become_escapes():
    assert make_trace(["\ud800", "a\0", None, "层".encode()]).phases.tolist() == [
        r"\ud800",
        r"a\x00",
        "",
        "层",
    ]


def test_label_over_the_limit_is_rejected():
    with pytest.raises(InputError, match="1,025 characters; the limit is 1,024"):
        make_trace(["x" * (MAX_PHASE_LENGTH + 1)])


def test_synth_like_finds_decode_steps_in_any_case():
    source = Trace.from_counts([[[9, 0]], [[0, 9]]], phases=["Prefill", "DECODE"])
    assert "Used its 1 decode steps." in synth("granite-3.1-1b", like=source, batch=4, steps=1).notes
