from dataclasses import replace

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_workloads.example import EXAMPLE_TRACE
from moe_workloads.loading import load_trace
from moe_workloads.traces.trace import Trace


def load_deepseek_trace(layer_count, layer_ids=None, expert_count=256):
    trace = Trace.from_counts(np.ones((1, layer_count, expert_count)), layer_ids=layer_ids)
    return load_trace(trace, model="deepseek-v3")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("mixtral-8x7b", r"line \d+: expert 8 is out of range.*mixtral-8x7b has 8 experts"),
        ("deepseek-v3", "32 experts in 24 layers like granite-3.1-1b, but deepseek-v3 has 256"),
        ("qwen1.5-moe", "like granite-3.1-1b"),
    ],
)
def test_trace_of_another_model_is_rejected(model, message):
    with pytest.raises(InputError, match=message):
        load_trace(EXAMPLE_TRACE, model=model)


def test_layer_indices_map_to_moe_layer_ids():
    trace = load_deepseek_trace(layer_count=58)
    assert trace.layer_ids.tolist() == list(range(3, 61))
    assert not trace.partial


def test_draft_layer_is_dropped():
    trace = load_deepseek_trace(layer_count=59, layer_ids=range(3, 62))
    assert trace.layer_ids.tolist() == list(range(3, 61))


def test_subset_of_layers_is_sorted_and_marked_partial():
    trace = load_deepseek_trace(layer_count=2, layer_ids=[30, 7])
    assert trace.layer_ids.tolist() == [7, 30]
    assert trace.partial
    assert "only 2 of the 58 MoE layers" in trace.notes[0]


def test_repeated_validation_adds_no_notes():
    trace = load_deepseek_trace(layer_count=2, layer_ids=[30, 7])
    assert load_trace(trace, model="deepseek-v3").notes == trace.notes


@pytest.mark.parametrize(
    ("layer_id", "expert_count", "message"),
    [(0, 256, "has layers 0, but .* are 3-60"), (70, 256, "layer 70"), (3, 128, "128 experts")],
)
def test_mismatched_layer_or_expert_count_is_rejected(layer_id, expert_count, message):
    with pytest.raises(InputError, match=message):
        load_deepseek_trace(layer_count=1, layer_ids=[layer_id], expert_count=expert_count)


@pytest.mark.parametrize("first_id", [None, 0, 1, 3, 4])
@pytest.mark.parametrize("layer_count", [58, 59], ids=["moe_layers", "with_draft_layer"])
def test_complete_trace_is_aligned_in_every_numbering(first_id, layer_count):
    counts = np.ones((1, layer_count, 256)) * np.arange(1, layer_count + 1)[:, None]
    layer_ids = None if first_id is None else np.arange(layer_count) + first_id
    trace = load_trace(Trace.from_counts(counts, layer_ids=layer_ids), model="deepseek-v3")
    assert trace.layer_ids.tolist() == list(range(3, 61))
    np.testing.assert_array_equal(trace.counts, counts[:, :58])


@pytest.mark.parametrize("first_id", [2, 5])
def test_other_shifts_are_rejected(first_id):
    with pytest.raises(InputError, match="the trace has layer"):
        load_deepseek_trace(layer_count=58, layer_ids=np.arange(58) + first_id)


def test_partial_trace_that_ends_in_the_draft_layer_requires_first_layer():
    trace = Trace.from_counts(np.ones((1, 2, 256)), layer_ids=[60, 61])
    with pytest.raises(InputError, match="--first-layer 0 or --first-layer 1"):
        load_trace(trace, model="deepseek-v3")
    assert load_trace(trace, model="deepseek-v3", first_layer=0).layer_ids.tolist() == [60]
    assert load_trace(trace, model="deepseek-v3", first_layer=1).layer_ids.tolist() == [59, 60]


def test_local_experts_of_one_rank_are_rejected():
    counts = np.random.default_rng(0).integers(1, 100, (2, 58, 32))
    with pytest.raises(InputError, match="local experts of one rank"):
        load_trace(replace(Trace.from_counts(counts), experts_known=False), model="deepseek-v3")
