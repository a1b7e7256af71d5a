"""What `place` and `sweep` report about the origin of their steps."""

import json
from dataclasses import replace

import pytest

from moe_runner import place, sweep
from moe_workloads.loading import load_trace
from moe_workloads.models import MODELS
from moe_workloads.traces.trace import Trace

MODEL = replace(MODELS["mixtral-8x7b"], name="four", experts=4, top_k=1, layers=1, moe_layers=(0,))
RECORDED_TRACE = Trace.from_counts([[[9000 + step, 8000, 20, 10]] for step in range(8)])
OTHER_TRACE = Trace.from_counts(RECORDED_TRACE.counts + 1)


def place_by_eplb(trace, **options):
    return place(trace, model=MODEL, ep=2, policy="eplb", **options)


@pytest.mark.parametrize("provenance", ["sampled", "synthetic"])
@pytest.mark.parametrize("is_test_trace", [False, True])
def test_generated_steps_are_neither_unseen_nor_worthwhile(provenance, is_test_trace):
    def evaluate_on(trace):
        return place_by_eplb(RECORDED_TRACE, test=trace) if is_test_trace else place_by_eplb(trace)

    recorded_plan = evaluate_on(OTHER_TRACE)
    assert (recorded_plan.unseen, recorded_plan.worthwhile) == (True, True)
    plan = evaluate_on(replace(OTHER_TRACE, provenance=provenance))
    assert (plan.unseen, plan.worthwhile) == (False, None)
    assert f"{provenance} steps" in plan.judged_on
    assert any(f"the test steps are {provenance}" in note for note in plan.notes)


def test_recorded_test_trace_is_unseen_after_synthetic_training():
    assert place_by_eplb(replace(RECORDED_TRACE, provenance="synthetic"), test=OTHER_TRACE).unseen


def test_resampling_is_held_out_only_if_it_follows_split():
    plan = place_by_eplb(RECORDED_TRACE, batch=100)
    assert plan.unseen
    assert plan.judged_on == "4 sampled steps drawn from the last 4 of 8 steps, held out from the fit"
    assert not place_by_eplb(load_trace(RECORDED_TRACE, model=MODEL, batch=100)).unseen


@pytest.mark.parametrize("provenance", ["sampled", "synthetic"])
def test_sweep_notes_name_generated_steps(provenance):
    trace = replace(RECORDED_TRACE, provenance=provenance)
    notes = " ".join(sweep(trace, model=MODEL, ep=2, placement="eplb", rebalance_every=2).attrs["notes"])
    assert f"Estimated on the last 4 of 8 {provenance} steps." in notes
    assert "no held-out steps" in notes
    assert "cannot show how often to rebalance" in notes


@pytest.mark.parametrize("file_name", ["trace.parquet", "trace.csv"])
def test_synthesized_file_is_not_unseen(cli, file_name):
    assert (
        cli("synth", "--model", "mixtral-8x7b", "--batch", 64, "--steps", 4, "--out", file_name).exit_code
        == 0
    )
    plan = json.loads(cli("place", file_name, "--model", "mixtral-8x7b", "--policy", "eplb", "--json").stdout)
    assert plan["unseen"] is False
    assert plan["judged_on"] == "the last 2 of 4 synthetic steps"


def test_phase_of_test_trace_matches_training_phase_in_any_case():
    counts = [[[9, 1, 9, 1]], [[9, 9, 1, 1]]]
    train_trace = Trace.from_counts(counts, phases=["Decode", "Prefill"])
    plan = place_by_eplb(train_trace, test=Trace.from_counts(counts, phases=["decode", "PREFILL"]))
    contiguous_rows = plan.comparison[plan.comparison["placement"] == "contiguous"]
    assert contiguous_rows.set_index("phase")["fitted_imbalance"].to_dict() == {"decode": 1, "PREFILL": 1.8}
    assert not any("include no" in note for note in plan.notes)
