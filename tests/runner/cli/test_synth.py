import json

from moe_workloads.loading import load_trace


def test_synth_writes_trace_of_requested_size(cli):
    result = cli("synth", "--model", "deepseek-v3", "--batch", 16, "--steps", 3, "--out", "trace.csv.gz")
    assert result.exit_code == 0
    trace = load_trace("trace.csv.gz", model="deepseek-v3")
    assert trace.layers == 58
    assert trace.assignments == 3 * 58 * 16 * 8


def test_inspect_shows_that_a_converted_trace_is_synthetic(cli):
    cli("synth", "--model", "granite-3.1-1b", "--batch", 4, "--steps", 2, "--out", "trace.csv")
    assert "Origin   synthetic" in cli("inspect", "trace.csv", "--out", "trace.parquet").stdout
    summary = json.loads(cli("inspect", "trace.parquet", "--json").stdout)
    assert summary["provenance"] == "synthetic"
    assert any("marked as synthetic" in note for note in summary["notes"])


def test_synth_rejects_a_period_that_overflows(cli):
    result = cli(
        "synth", "--model", "deepseek-v3", "--pattern", "drift", "--period", 10**30, "--out", "t.csv"
    )
    assert result.exit_code == 2
    assert "a value from 1 to" in result.stderr
