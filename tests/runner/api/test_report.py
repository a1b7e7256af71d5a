"""`moe_runner.report`, and the command that prints its result."""

import io
import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from moe_runner import InputError, replay, report
from moe_runner.reports import tabular, timeline
from moe_runner.runs import detail
from moe_runner.runs.schema import TABLES
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace

ALLOW_OTHER_CHIP = ("--allow-different", "chip,quant")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return replay(make_tiny_trace(), TINY_MODEL, ep=4, execute=0, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def slower_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("slower")
    return replay(make_tiny_trace(), TINY_MODEL, ep=4, chip="910b4", execute=0, out=out)


def test_report_without_options_has_no_table_and_passes(run):
    result = report(run)
    assert result.runs == [run]
    assert result.table is None
    assert result.checks == []
    assert result.notes == []
    assert result.passed


def test_report_accepts_paths_and_runs(run, slower_run):
    result = report([str(run.path), slower_run], table="devices", device=1)
    assert result.table["run"].tolist() == [run.name, slower_run.name]
    assert result.table["device"].tolist() == [1, 1]
    assert [selected_run.filters for selected_run in result.runs] == [("device 1",), ("device 1",)]


def test_report_rejects_an_empty_list():
    with pytest.raises(InputError, match="runs is empty"):
        report([])


def test_report_writes_files_and_returns_notes_without_printing(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(tabular, "MAX_TERMINAL_ROWS", 2)
    monkeypatch.setattr(timeline, "DEFAULT_MAX_TILES", 200)
    paths = {option: tmp_path / option for option in ("out", "html", "timeline")}
    result = report(run, table="devices", format="terminal", max_imbalance=1, **paths)
    assert capsys.readouterr() == ("", "")
    assert set(tmp_path.iterdir()) == set(paths.values())
    timeline_note, table_note = result.notes
    assert "only step 0" in timeline_note
    assert "first 2 of 4 rows" in table_note


def test_report_returns_failed_checks_without_raising(run, slower_run):
    result = report([run, slower_run], baseline=run.path, allow_different=["chip", "quant"])
    assert {check.run: check.passed for check in result.checks} == {run.name: True, slower_run.name: False}
    assert not result.passed


@pytest.mark.parametrize("run_count", [1, 2])
def test_summary_equals_the_json_output(cli, run, run_count):
    paths = [run.path] * run_count
    expected = json.loads(cli("report", *paths, "--layer", 1, "--max-imbalance", 9, "--json").stdout)
    assert report(paths, layer=1, max_imbalance=9).summary == expected


def test_step_0_counts_as_a_timeline_filter(run, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "DEFAULT_MAX_TILES", 1)
    assert report(run, timeline=tmp_path / "timeline.json", step=0).notes == []


def test_timeline_is_reduced_only_without_a_step_filter(cli, run, monkeypatch):
    monkeypatch.setattr(timeline, "DEFAULT_MAX_TILES", 200)
    monkeypatch.setattr(detail, "MAX_TILES", 200)
    assert "only step 0" in cli("report", run.path, "--timeline", "default.json").stderr
    result = cli("report", run.path, "--timeline", "filtered.json", "--step", "0-90")
    assert result.exit_code == 2
    assert "limit of 200" in result.stderr


@pytest.mark.parametrize("table_name", ["layer_times", "items", "launches", "tiles", "devices", "experts"])
def test_filter_options_apply_to_tables(cli, run, table_name):
    filters = ("--step", "10-30,70", "--layer", "1,3", "--device", "0,2")
    result = cli("report", run.path, "--table", table_name, "--format", "csv", *filters)
    expected = run.table(table_name, step=[10, 20, 30, 70], layer=[1, 3], device=[0, 2])
    assert result.exit_code == 0
    assert result.stdout == expected.to_csv(index=False)


@pytest.mark.parametrize("table_name", [name for name in TABLES if name != "measurements"])
def test_columns_option_describes_every_column(cli, run, table_name):
    result = cli("report", run.path, "--table", table_name, "--columns", "--format", "csv")
    assert pd.read_csv(io.StringIO(result.stdout))["column"].tolist() == list(run.table(table_name))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--step 5", "--step 5 is not in the run"),
        ("--layer 1,0", "layers are 1-3"),
        ("--device first", "cannot be parsed"),
        ("--phase warmup", "decode, prefill"),
        ("--phase prefill --step 10", "relax a filter"),
        ("--table invalid", "launches"),
        ("--table measurements", "real devices"),
        ("--columns", "requires --table"),
        ("--table cores --json", "--format json"),
        ("--min-utilization 80", "from 0 to 1"),
        ("--min-busy-share 30", "from 0 to 1"),
        ("--tolerance 0.1", "requires --baseline"),
        ("--table cores --out cores.xlsx", "does not name a format"),
        ("--html output --timeline ./output", "same file"),
        ("other_run --timeline timeline.json", "one run, not 2"),
    ],
)
def test_invalid_options_exit_with_2(cli, run, options, message):
    result = cli("report", run.path, *options.split())
    assert result.exit_code == 2
    assert result.stdout == ""
    assert message in result.stderr


@pytest.mark.parametrize("option", ["--html", "--timeline", "--out"])
def test_replacing_an_output_file_requires_force(cli, run, tmp_path, option):
    path = tmp_path / "output"
    path.write_text("original")
    assert cli("report", run.path, option, path).exit_code == 2
    assert path.read_text() == "original"
    assert cli("report", run.path, option, path, "--force").exit_code == 0
    assert "time" in path.read_text()


def test_names_are_escaped_in_terminal_and_csv_output(cli, tmp_path):
    replay(make_tiny_trace(2), replace(TINY_MODEL, name="[red]\x1b[2J"), execute=0, out=tmp_path / "=cmd()")
    assert cli("report", "=cmd()").stdout.startswith(r"[red]\x1b[2J on 950pr")
    rows = cli("report", "=cmd()", "=cmd()", "--table", "devices", "--format", "csv").stdout.splitlines()
    assert rows[1].startswith("'=cmd() #1,0,")
    assert rows[-1].startswith("'=cmd() #2,7,")


def test_baseline_gate_fails_only_the_slower_run(cli, run, slower_run):
    failure = cli("report", slower_run.path, "--baseline", run.path, *ALLOW_OTHER_CHIP)
    assert failure.exit_code == 1
    assert failure.stdout.startswith("FAIL")
    for options in (
        ("--baseline", slower_run.path, *ALLOW_OTHER_CHIP),
        ("--baseline", run.path, "--tolerance", 0),
    ):
        success = cli("report", run.path, *options)
        assert success.exit_code == 0
        assert success.stdout.startswith("pass")


def test_failed_gate_prints_the_slowdown_as_json(cli, run, slower_run):
    slowdown = slower_run.summary["time_us"] / run.summary["time_us"] - 1
    result = cli("report", slower_run.path, "--baseline", run.path, *ALLOW_OTHER_CHIP, "--json")
    assert slowdown > 0.05
    assert result.exit_code == 1
    assert f"{slowdown:+.2%}" in json.loads(result.stdout)["checks"][0]["text"]


@pytest.mark.parametrize(
    ("option", "metric", "offset", "expected_exit_code"),
    [
        ("--max-imbalance", "device_imbalance", 0.01, 0),
        ("--max-imbalance", "device_imbalance", -0.01, 1),
        ("--min-busy-share", "busy_share", -0.001, 0),
        ("--min-busy-share", "busy_share", 0.001, 1),
        ("--min-utilization", "core_utilization", -0.001, 0),
        ("--min-utilization", "core_utilization", 0.001, 1),
    ],
)
def test_threshold_gate_sets_the_exit_code(cli, run, option, metric, offset, expected_exit_code):
    result = cli("report", run.path, option, run.summary[metric] + offset)
    assert result.exit_code == expected_exit_code
    assert result.stdout.startswith("FAIL" if expected_exit_code else "pass")


def test_shorter_recording_passes_the_baseline_gate(cli, run, tmp_path):
    replay(make_tiny_trace().select_steps([1, 2]), TINY_MODEL, ep=4, execute=0, out=tmp_path / "short")
    result = cli("report", "short", "--baseline", run.path)
    assert result.exit_code == 0
    assert "steps of the same phase and size" in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        "--table cores --out run/cores.parquet",
        "--table cores --out symbolic_link.parquet",
        "--table cores --out hard_link.parquet",
        "--table cores --out directory_link/counts.parquet",
        "--table cores --out run/layers.parquet",
        "--html run/run.json",
        "--timeline run/run.json",
    ],
)
def test_output_cannot_replace_a_file_of_the_run(cli, run, tmp_path, options):
    run_directory = shutil.copytree(run.path, tmp_path / "run")
    (tmp_path / "symbolic_link.parquet").symlink_to("run/cores.parquet")
    (tmp_path / "hard_link.parquet").hardlink_to(run_directory / "cores.parquet")
    (tmp_path / "directory_link").symlink_to("run")
    (run_directory / "layers.parquet").rename(tmp_path / "moved.parquet")
    (run_directory / "layers.parquet").symlink_to(tmp_path / "moved.parquet")
    result = cli("report", "run", *options.split(), "--force")
    assert result.exit_code == 2
    assert "choose another name" in result.stderr
    assert cli("report", "run").exit_code == 0


def test_python_outputs_cannot_replace_a_file_of_a_run(run, slower_run):
    for write_file in (run.write_html, run.write_timeline):
        with pytest.raises(InputError, match="part of the run"):
            write_file(run.path / "run.json", force=True)
    with pytest.raises(InputError, match="part of the run"):
        report(run, table="cores", out=slower_run.path / "cores.parquet", force=True)


def test_report_inside_the_run_directory_can_be_replaced(cli, run, tmp_path):
    run_directory = shutil.copytree(run.path, tmp_path / "run")
    for name in ("report.html", "items.csv"):
        (run_directory / name).touch()
    outputs = ("--html", "run/report.html", "--table", "items", "--out", "run/items.csv")
    assert cli("report", "run", *outputs, "--force").exit_code == 0
    assert "Findings" in (run_directory / "report.html").read_text()
