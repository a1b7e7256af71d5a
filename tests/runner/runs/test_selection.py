"""Phase labels from a file to the filters and to each output."""

import csv
import io
import json

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner import replay
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.writing import write_trace
from tests.runner.small_runs import TINY_MODEL

MARKUP_LABEL = "</script><img src=x>\x1b[2J[bold]"
LABELS = ["C++", "C#", "C++, C#", "Caf\u00e9", "=1+1", MARKUP_LABEL, ""]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    trace = Trace.from_counts(np.ones((len(LABELS), 3, 8), int), layer_ids=[1, 2, 3], phases=LABELS)
    write_trace(trace, directory / "t.csv")
    return replay(directory / "t.csv", TINY_MODEL, ep=2, execute=0, out=directory / "run")


@pytest.mark.parametrize(
    ("phase", "expected_steps"),
    [
        ("c++", [0]),
        ("C#", [1]),
        ("C++, C#", [2]),
        ("C#,C++", [0, 1]),
        (["C++, C#", "CAFE\u0301"], [2, 3]),
        ("Unknown", [6]),
    ],
)
def test_phase_filter_accepts_the_labels_of_the_trace(run, phase, expected_steps):
    assert run.table("steps", phase=phase)["step"].tolist() == expected_steps


def test_phase_filter_does_not_ignore_punctuation(run):
    with pytest.raises(InputError, match="--phase C is not in the run"):
        run.select(phase="C")


@pytest.mark.parametrize("options", [[], ["--table", "steps"], ["--table", "steps", "--format", "markdown"]])
def test_report_prints_no_control_character(cli, run, options):
    result = cli("report", run.path, *options)
    assert "C++" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr


def test_inspect_prints_labels_as_text(cli, run):
    stdout = cli("inspect", run.path.parent / "t.csv").stdout
    assert "C++" in stdout
    assert "\x1b" not in stdout


def test_csv_table_has_no_formula(cli, run):
    stdout = cli("report", run.path, "--table", "steps", "--format", "csv", "--phase", "=1+1").stdout
    assert [row["phase"] for row in csv.DictReader(io.StringIO(stdout))] == ["'=1+1"]


def test_json_table_has_the_labels_as_typed(cli, run):
    stdout = cli("report", run.path, "--table", "steps", "--format", "json").stdout
    assert [row["phase"] for row in json.loads(stdout)] == LABELS


def test_page_escapes_labels(cli, run, tmp_path):
    assert cli("report", run.path, "--html", "page.html", "--phase", f"C#,{MARKUP_LABEL}").exit_code == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x" not in page
    assert r"\u003cimg src=x" not in page  # Plotly would decode this, and interpret the tag
