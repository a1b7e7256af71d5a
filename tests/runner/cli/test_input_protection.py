"""`place` and `sweep` never write over one of their inputs."""

import json
from pathlib import Path

import pytest

TRACE_TEXT = "step,layer,expert,tokens\n" + "".join(f"0,0,{expert},4\n" for expert in range(8))
INPUT_TEXTS = {
    "trace.csv": TRACE_TEXT,
    "directory/trace.csv": TRACE_TEXT,
    "map.json": json.dumps({"physical_to_logical_map": [list(range(8))] * 32}),
    "chip.toml": 'base = "a3"\n',
}


@pytest.mark.parametrize("create_link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("arguments", "input_name"),
    [
        ("place trace.csv --out", "trace.csv"),
        ("place directory --out", "directory/trace.csv"),
        ("place directory --test trace.csv --out", "trace.csv"),
        ("place trace.csv --current map.json --out", "map.json"),
        ("place trace.csv --chip chip.toml --out", "chip.toml"),
        ("sweep trace.csv --out", "trace.csv"),
        ("sweep trace.csv --html", "trace.csv"),
        ("sweep directory --out", "directory/trace.csv"),
        ("sweep trace.csv --placement eplb,map.json --out", "map.json"),
        ("sweep trace.csv --chip a3,chip.toml --format csv --out", "chip.toml"),
    ],
)
def test_output_that_is_an_input_exits_with_2(cli, arguments, input_name, create_link):
    Path("directory").mkdir()
    for name, text in INPUT_TEXTS.items():
        Path(name).write_text(text)
    output_path = Path("link.json" if create_link else input_name)
    if create_link:
        create_link(output_path, input_name)
    result = cli(*arguments.split(), output_path, "--force", "--model", "mixtral-8x7b")
    assert result.exit_code == 2
    assert "is the same file as the input" in result.stderr
    assert Path(input_name).read_text() == INPUT_TEXTS[input_name]
