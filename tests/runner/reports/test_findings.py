import re
from dataclasses import replace

import numpy as np
import pytest

from moe_runner import Trace, open_run, replay
from tests.runner.small_runs import TINY_MODEL

STEP_COUNT = 20
STRAGGLER_FINDING_INDEX = 3


@pytest.fixture(scope="module")
def hot_expert_run():
    """Expert 5 of layer 2, which is on device 2, has six times the tokens of the others."""
    counts = np.random.default_rng(0).integers(200, 210, (STEP_COUNT, 3, 8))
    counts[:, 1, 5] *= 6
    return replay(Trace.from_counts(counts, layer_ids=[1, 2, 3]), TINY_MODEL, ep=4, execute=0)


def test_first_finding_gives_imbalance_cost_per_step(hot_expert_run):
    summary = hot_expert_run.summary
    expected_ms = (summary["time_us"] - summary["balanced_us"]) / STEP_COUNT / 1e3
    actual_ms = float(re.search(r"costs ([\d.]+) ms", hot_expert_run.findings()[0])[1])
    assert actual_ms == pytest.approx(expected_ms, rel=0.01)


def test_straggler_finding_names_layer_device_and_hot_expert(hot_expert_run):
    finding = hot_expert_run.findings()[STRAGGLER_FINDING_INDEX]
    assert re.match(r"Layer 2 .* Device 2 is its slowest in 20 of 20 steps, .* expert 5 \(3\.7x", finding)
    assert "It persists" in finding


def test_straggler_from_a_single_request_is_not_attributed_to_placement():
    trace = Trace.from_counts(np.full((STEP_COUNT, 3, 8), 50), layer_ids=[1, 2, 3], requests=1)
    finding = replay(trace, TINY_MODEL, ep=4, execute=0).findings()[STRAGGLER_FINDING_INDEX]
    assert "Device 0 is its slowest in 20 of 20" in finding
    assert "Placement does not change" in finding


@pytest.mark.parametrize("provenance", ["sampled", "synthetic"])
def test_generated_steps_are_no_evidence_of_persistence(hot_expert_run, tmp_path, provenance):
    trace = replace(hot_expert_run.workload.trace, provenance=provenance)
    replay(trace, TINY_MODEL, ep=4, execute=0, out=tmp_path)
    run = open_run(tmp_path)
    assert run.findings()[STRAGGLER_FINDING_INDEX].endswith(
        f"The steps are {provenance}, so they cannot show whether it persists."
    )
    assert f"the steps are {provenance}" in repr(run)
    assert "recorded" not in run._repr_html_()
