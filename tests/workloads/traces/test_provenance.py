from dataclasses import replace

import numpy as np
import pytest

from moe_workloads.generation.synthesis import synth
from moe_workloads.loading import load_trace
from moe_workloads.traces.sampling import resample_trace
from moe_workloads.traces.trace import PROVENANCES, Trace
from moe_workloads.traces.writing import write_trace

RECORDED = Trace.from_counts(np.arange(1, 17).reshape(2, 2, 4))
SUMMED = Trace.from_counts(RECORDED.totals)


@pytest.mark.parametrize("like", [None, RECORDED])
def test_synth_gives_synthetic_steps(like):
    assert synth("granite-3.1-1b", like=like, batch=4, steps=1).provenance == "synthetic"


@pytest.mark.parametrize(
    ("source", "expected"),
    [(RECORDED, "sampled"), (SUMMED, "sampled"), (replace(RECORDED, provenance="synthetic"), "synthetic")],
)
def test_resampled_steps_are_not_recorded(source, expected):
    trace = resample_trace(source, 4, top_k=1).select_steps([0]).select_layers([1])
    assert trace.provenance == expected
    assert "recorded" not in " ".join(trace.notes)


def test_split_token_stream_stays_recorded():
    assert load_trace(Trace.from_topk([[0], [1]]), batch=1).provenance == "recorded"


@pytest.mark.parametrize("name", ["t.csv", "t.tsv.gz", "t.parquet", "t.jsonl"])
@pytest.mark.parametrize("source", [RECORDED, SUMMED], ids=["steps", "sum"])
@pytest.mark.parametrize("provenance", PROVENANCES)
def test_provenance_round_trips(tmp_path, name, source, provenance):
    write_trace(replace(source, provenance=provenance), tmp_path / name)
    assert load_trace(tmp_path / name, allow_summed=True).provenance == provenance


def test_recorded_table_has_no_marker(tmp_path):
    write_trace(RECORDED, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().startswith("step,layer,expert,tokens\n")


def test_one_generated_file_marks_the_merged_trace(tmp_path):
    write_trace(RECORDED, tmp_path / "a.csv")
    write_trace(resample_trace(RECORDED, 4, top_k=1), tmp_path / "b.csv")
    trace = load_trace(tmp_path)
    assert trace.provenance == "sampled"
    assert "Some of the files are sampled" in " ".join(trace.notes)


def test_unrelated_provenance_column_is_ignored(tmp_path):
    (tmp_path / "t.csv").write_text("step,layer,expert,tokens,provenance\n0,0,0,1,cluster A\n")
    assert load_trace(tmp_path / "t.csv").provenance == "recorded"
