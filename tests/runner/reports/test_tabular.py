import csv
import io
import json
import re
import tracemalloc

import pandas as pd
import pytest

from moe_common.errors import InputError
from moe_runner.reports import tabular
from moe_runner.reports.tabular import MAX_TERMINAL_ROWS, write_table

MARKUP = "<b>x|y</b>"
UNSAFE_NAMES = ["=1+1", " @SUM(A1)", "-2+3", "-2", MARKUP, "\x1b[31mred", "a\nb", None]
FRAME = pd.DataFrame({"=name": UNSAFE_NAMES, "time_us": [-1.5, 2, 3, 4, 5, 6, 1234567.89, float("nan")]})


def test_csv_escapes_formulas_and_preserves_numbers(capsys):
    write_table(FRAME, "csv")
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    names, times = zip(*rows, strict=True)
    assert header == ["'=name", "time_us"]
    assert names == ("'=1+1", "' @SUM(A1)", "'-2+3", "-2", MARKUP, r"\x1b[31mred", "a\nb", "")
    assert times == ("-1.5", "2.0", "3.0", "4.0", "5.0", "6.0", "1234567.89", "")


@pytest.mark.parametrize(
    ("table_format", "header_line_count", "expected_markup"),
    [("terminal", 1, MARKUP), ("markdown", 2, r"\<b\>x\|y\</b\>")],
)
def test_text_formats_escape_newlines_and_control_characters(
    capsys, table_format, header_line_count, expected_markup
):
    write_table(FRAME, table_format)
    output = capsys.readouterr().out
    assert len(output.splitlines()) == header_line_count + len(FRAME)
    assert "\x1b" not in output
    assert "time_us" in output
    assert "1234567.9" in output
    assert expected_markup in output


def test_json_preserves_values(tmp_path):
    write_table(FRAME, out=tmp_path / "table.json")
    rows = json.loads((tmp_path / "table.json").read_text())
    assert [row["=name"] for row in rows] == UNSAFE_NAMES
    assert rows[-1]["time_us"] is None


def test_parquet_preserves_values(tmp_path):
    write_table(FRAME, out=tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "table.parquet"), FRAME)


@pytest.mark.parametrize("values", [[0, "all"], ["all", 0]])
def test_parquet_rejects_a_column_of_mixed_types(tmp_path, values):
    with pytest.raises(InputError, match=r"column execute.*use csv or json"):
        write_table(pd.DataFrame({"execute": values}), out=tmp_path / "table.parquet")


@pytest.mark.parametrize("table_format", ["terminal", "csv", "markdown"])
def test_empty_table_prints_its_header(capsys, table_format):
    write_table(FRAME.head(0), table_format)
    assert "time_us" in capsys.readouterr().out


def test_terminal_format_reports_truncation(capsys):
    write_table(pd.DataFrame({"row": range(MAX_TERMINAL_ROWS + 1)}))
    assert "first 2,000 of 2,001 rows" in capsys.readouterr().err


def test_wide_table_is_split_to_fit_the_terminal(run, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stdout", terminal)
    monkeypatch.setenv("COLUMNS", "80")
    write_table(run.layers)
    output = terminal.getvalue()
    headers = [block.splitlines()[0].split() for block in output.split("\n\n")]
    assert max(map(len, output.splitlines())) <= 80
    assert {header[0] for header in headers} == {"layer"}
    assert [name for header in headers for name in header[1:]] == list(run.layers)[1:]


def test_existing_file_is_not_replaced(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("original")
    with pytest.raises(FileExistsError):
        write_table(FRAME, out=path)
    assert path.read_text() == "original"


@pytest.mark.parametrize(("table_format", "message"), [("parquet", "--out"), ("xlsx", "xlsx")])
def test_unsupported_stdout_format_raises(table_format, message):
    with pytest.raises(InputError, match=message):
        write_table(FRAME, table_format)


@pytest.mark.parametrize("table_format", ["json", "markdown"])
def test_chunks_do_not_change_the_cells(capsys, monkeypatch, table_format):
    def read_cells():
        write_table(FRAME, table_format)
        return re.sub(r" +|-{2,}", "", capsys.readouterr().out)

    expected = read_cells()
    monkeypatch.setattr(tabular, "_CHUNK_CELLS", 6)
    assert read_cells() == expected


@pytest.mark.parametrize("table_format", ["json", "markdown"])
def test_memory_does_not_grow_with_the_row_count(tmp_path, monkeypatch, table_format):
    def measure_peak_bytes(row_count):
        frame = pd.DataFrame({"device": [0] * row_count, "time_us": 1 / 3})
        tracemalloc.start()
        try:
            write_table(frame, table_format, tmp_path / "table", force=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(tabular, "_CHUNK_CELLS", 2000)
    assert measure_peak_bytes(8000) < 2 * measure_peak_bytes(2000)
