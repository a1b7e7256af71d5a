import numpy as np
import pytest

from moe_common.errors import InputError
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.generation.synthesis import synth
from moe_workloads.loading import load_trace
from moe_workloads.models import MODELS
from moe_workloads.traces.balance import compute_mean_imbalance
from moe_workloads.traces.statistics import measure_drift


@pytest.mark.parametrize(
    "options",
    [{"pattern": "uniform"}, {"skew": 6}, {"pattern": "drift"}, {"like": EXAMPLE_TRACE}],
    ids=["uniform", "zipf", "drift", "like"],
)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_synthetic_trace_is_valid_for_model(model, options):
    trace = synth(model, batch=9, steps=2, **options)
    assert (trace.counts.sum(axis=2) == 9 * model.top_k).all()
    assert trace.counts.max() <= 9
    assert tuple(trace.layer_ids) == model.moe_layers
    assert trace.experts == model.experts


def test_zipf_loads_follow_power_law():
    trace = synth(EXAMPLE_MODEL, pattern="zipf", batch=4096, steps=16)
    descending_loads = np.sort(trace.totals)[:, ::-1].mean(axis=0)
    np.testing.assert_allclose(descending_loads / descending_loads[0], np.arange(1, 33) ** -0.5, rtol=0.03)


def test_zipf_shift_equals_sampling_noise():
    last_window = measure_drift(synth(EXAMPLE_MODEL, pattern="zipf", batch=4096, steps=16))[-1]
    assert last_window["shift"] == pytest.approx(last_window["noise"], rel=0.15)


def test_drift_shift_exceeds_sampling_noise():
    last_window = measure_drift(synth(EXAMPLE_MODEL, pattern="drift", batch=4096, steps=16))[-1]
    assert last_window["shift"] > 10 * last_window["noise"]


def test_like_preserves_imbalance_across_models():
    decode_trace = load_trace(EXAMPLE_TRACE).select_steps(slice(1, None))
    synthetic_trace = synth("qwen3-30b-a3b", like=EXAMPLE_TRACE, batch=4096, steps=96)
    expected = compute_mean_imbalance(decode_trace.totals)
    actual = compute_mean_imbalance(synthetic_trace.totals)
    assert actual == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("batch", 0),
        ("steps", 10**9),
        ("pattern", "x"),
        ("skew", np.nan),
        ("period", 3),
        ("requests", 999),
        ("seed", -1),
    ],
)
def test_invalid_option_error_names_option(option, value):
    with pytest.raises(InputError, match=option):
        synth(EXAMPLE_MODEL, **{option: value})
