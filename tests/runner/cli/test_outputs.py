"""No command replaces one of its own inputs, and any output stream can be written."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runner.small_runs import write_tiny_replay_inputs


@pytest.mark.parametrize(
    ("command", "input_name"),
    [
        ("inspect trace.csv", "trace.csv"),
        ("inspect trace.csv --model four.json", "four.json"),
        ("synth --model four.json --like trace.csv", "trace.csv"),
        ("synth --model four.json", "four.json"),
        ("calibrate measured.csv --chip chip.toml", "measured.csv"),
        ("calibrate measured.csv --chip chip.toml", "chip.toml"),
        ("record some/model --prompts prompts.jsonl", "prompts.jsonl"),
    ],
)
def test_output_that_links_to_an_input_is_rejected(cli, tmp_path, command, input_name):
    write_tiny_replay_inputs(tmp_path, [[[1, 2, 3, 4]] * 2])
    Path("measured.csv").write_text("op,dtype,group_list,n,k,duration_us\nmatmul,int8,8 8,4096,7168,61\n")
    Path("chip.toml").write_text('base = "910b2"')
    Path("prompts.jsonl").write_text('"Hello"\n')
    Path("link.csv").symlink_to(input_name)
    original_content = Path(input_name).read_bytes()
    result = cli(*command.split(), "--out", "link.csv", "--force")
    assert result.exit_code == 2
    assert f"is the same file as the input {input_name}" in result.stderr
    assert Path(input_name).read_bytes() == original_content


def test_replay_does_not_replace_a_run_that_holds_its_input(cli, tmp_path):
    trace_path, *model_arguments = write_tiny_replay_inputs(tmp_path, [[[1, 2, 3, 4]] * 2])
    options = [*model_arguments, "--execute", 0, "--out", "run"]
    assert cli("replay", trace_path, *options).exit_code == 0
    original_content = Path("run/counts.parquet").read_bytes()
    result = cli("replay", "run/counts.parquet", *options, "--force")
    assert result.exit_code == 2
    assert "the input run/counts.parquet" in result.stderr
    assert Path("run/counts.parquet").read_bytes() == original_content


def test_label_is_escaped_if_stdout_cannot_encode_it(tmp_path):
    trace_path = tmp_path / "trace.csv"
    rows = ["step,layer,expert,tokens,phase", "0,0,0,3,解码", "0,0,1,1,解码", "1,0,0,5,prefill"]
    trace_path.write_text("\n".join(rows), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "-m", "moe_runner", "inspect", trace_path],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert r"\u89e3\u7801" in result.stdout
