"""Phase labels stay text, and keep the layout intact."""

import json

import pandas as pd
import pytest
from rich.cells import cell_len

from moe_runner import replay
from moe_runner.reports.labels import format_label
from moe_runner.reports.tabular import write_table
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace

LABEL_PAIRS = [
    ("x" * 500 + "1", "x" * 500 + "2"),
    ("预填充" * 20, "解码"),
    ("a\nb\tc", "\x1b[2J\u202e"),
    ('[red]"C++"', "<b>C#|</b>"),
]


@pytest.fixture(scope="module", params=LABEL_PAIRS, ids=["long", "wide", "control", "markup"])
def labelled_run(request):
    return replay(make_tiny_trace(2, phases=request.param), TINY_MODEL, ep=4, execute=0)


def test_long_label_keeps_both_ends():
    assert format_label("first" + "-" * 100 + "last", max_width=16) == "first---...-last"


def test_summary_has_an_aligned_row_for_each_phase(labelled_run):
    lines = repr(labelled_run).splitlines()
    table_lines = lines[3 : lines.index(next(line for line in lines if line.startswith("Imbalance is")))]
    assert len({line.split()[0] for line in table_lines}) == len(table_lines) == 4
    assert len(set(map(cell_len, table_lines))) == 1
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)


def test_terminal_table_is_aligned(labelled_run, capsys):
    write_table(labelled_run.steps[["step", "phase", "tokens"]])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3
    [width] = set(map(cell_len, lines))
    assert width <= 60


def test_files_have_the_label_as_typed(labelled_run, tmp_path):
    label = str(labelled_run.workload.trace.phases[1])
    subset = labelled_run.select(phase=label)
    subset.write_timeline(tmp_path / "timeline.json")
    write_table(subset.steps, out=tmp_path / "steps.json")
    assert pd.read_json(tmp_path / "steps.json", dtype=False)["phase"].tolist() == [label]
    assert "only phase" in json.loads((tmp_path / "timeline.json").read_text())["otherData"]["run"]
