from pathlib import Path

from moe_runner.runs.schema import COLUMNS, TABLES

DOCUMENTATION = (Path(__file__).parents[3] / "docs" / "reports.md").read_text()


def test_every_table_is_documented():
    for name, description in TABLES.items():
        assert f"| `{name}` | {description} |" in DOCUMENTATION


def test_every_column_is_documented():
    for name, (unit, meaning) in COLUMNS.items():
        assert f"| `{name}` | {unit} | {meaning} |" in DOCUMENTATION
