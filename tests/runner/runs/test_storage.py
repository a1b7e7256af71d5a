import pytest

from moe_runner import open_run, replay
from moe_runner.runs.storage import read_provenance
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace


@pytest.mark.parametrize(("batch", "expected"), [(None, "recorded"), (8, "sampled")])
def test_run_directory_keeps_provenance(tmp_path, batch, expected):
    replay(make_tiny_trace(steps=2), TINY_MODEL, ep=2, execute=0, batch=batch, out=tmp_path / "run")
    run = open_run(tmp_path / "run")
    assert run.summary["provenance"] == expected
    assert run.select(layer=1).summary["provenance"] == expected


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        ([], "unknown"),
        (["Sampled 32 steps of 8 tokens (seed 0) from the expert shares of the recorded steps."], "sampled"),
        (["Synthetic routing: uniform.", "Sampled 32 steps of 8 tokens"], "synthetic"),
    ],
)
def test_provenance_of_a_released_run_comes_from_its_notes(notes, expected):
    assert read_provenance({"summary": {}, "notes": notes}) == expected
