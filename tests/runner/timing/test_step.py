from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import moe_runner
from moe_runner.chips.chip import load_chip
from moe_runner.deployment.batches import Batches, build_batches
from moe_runner.deployment.serving import make_serving
from moe_runner.timing.attention import estimate_attention_times
from moe_runner.timing.step import STEP_METRICS
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.models import MODELS
from moe_workloads.traces.trace import Trace


@pytest.fixture(scope="module")
def trace():
    """One prefill step, and five decode steps of 32 requests."""
    return moe_runner.load_trace(EXAMPLE_TRACE, steps=6)


def summarize_replay(trace, model=EXAMPLE_MODEL, **options):
    return moe_runner.replay(trace, model, execute=0, **options).summary


def test_parts_sum_to_the_whole_step_and_include_the_moe_layers(trace):
    summary = summarize_replay(trace)
    assert sum(summary["step_parts"].values()) == pytest.approx(summary["full_step_us"])
    assert summary["step_parts"]["moe"] == pytest.approx(summary["step_us"])


def test_output_tokens_count_decode_steps_and_accepted_draft_tokens(trace):
    summary = summarize_replay(trace, draft_tokens=3, accepted_draft_tokens=1.5)
    decode_step_us = summary["phases"]["decode"]["full_step_us"]
    assert summary["tpot_us"] == pytest.approx(decode_step_us / 2.5)
    assert summary["output_tokens_per_s_per_device"] == pytest.approx(32 / 4 * 2.5 / decode_step_us * 1e6 / 8)
    assert summary["phases"]["prefill"]["tpot_us"] is None


def test_whole_step_includes_pauses_to_move_weights(trace):
    summary = summarize_replay(trace, rebalance_every=2)
    assert summary["step_parts"]["move"] == pytest.approx(summary["rebalance"]["move_us"] / 6)


@pytest.mark.parametrize(
    ("layers", "model", "reason"),
    [
        (slice(2), EXAMPLE_MODEL, "lack some MoE layers"),
        (
            slice(None),
            replace(MODELS[EXAMPLE_MODEL], attention=(), attention_error="it is novel"),
            "it is novel",
        ),
    ],
)
def test_whole_step_is_null_with_the_reason(trace, layers, model, reason):
    summary = summarize_replay(trace.select_layers(layers), model)
    assert [summary[name] for name in STEP_METRICS] == [None] * 3
    assert reason in summary["step_error"]


def test_stored_run_keeps_its_serving_options(trace, tmp_path):
    options = {"server": "vendor", "context": 999, "attention_tp": 2, "draft_tokens": 1, "kv_quant": "int8"}
    expected = summarize_replay(trace, out=tmp_path, **options)["phases"]["decode"]
    actual = moe_runner.open_run(tmp_path).select(phase="decode").summary
    assert actual["step_parts"] == pytest.approx(expected["step_parts"])


def test_sweep_place_and_replay_give_the_same_whole_step(trace):
    options = {
        "model": EXAMPLE_MODEL,
        "ep": 4,
        "server": "sglang",
        "context": 30_000,
        "attention_tp": 2,
        "phase": "decode",
    }
    expected = summarize_replay(trace, **options)
    [point] = moe_runner.sweep(trace, **options).to_dict("records")
    comparison = moe_runner.place(trace, policy="eplb", holdout=0, **options).comparison.set_index(
        "placement"
    )
    assert [point[name] for name in STEP_METRICS] == pytest.approx([expected[name] for name in STEP_METRICS])
    assert point["memory_gib"] * 2**30 == expected["memory"]["used_bytes"]
    assert comparison["full_step_ms"]["contiguous"] == pytest.approx(expected["full_step_us"] / 1e3)
    saved_ms = comparison["step_ms"]["contiguous"] - comparison["step_ms"]["eplb"]
    assert comparison["full_step_saving"]["eplb"] == pytest.approx(
        saved_ms / comparison["full_step_ms"]["contiguous"]
    )


@pytest.mark.parametrize(
    ("phase", "requests", "is_prefill", "expected_requests"),
    [
        ("", None, False, 4096),
        ("decode", 8192, False, 4096),
        ("Prefill", None, True, 2),
        ("prefill", 5, True, 5),
        ("", 100, True, 100),
        ("decode", 100, False, 100),
    ],
)
def test_requests_follow_from_the_phase_where_they_are_not_recorded(
    phase, requests, is_prefill, expected_requests
):
    trace = Trace.from_counts([[[8192]]], phases=phase, requests=requests)
    batches = build_batches(trace, top_k=1, device_count=2, serving=make_serving(draft_tokens=1))
    assert batches.is_prefill.tolist() == [is_prefill]
    assert batches.request_counts.tolist() == [expected_requests]


def estimate_kernels(attention, requests, query_length, context, is_prefill=False):
    counts = np.array([[requests], [requests * query_length]])
    batches = Batches(*counts, np.array([is_prefill]), 1, make_serving(context=context))
    return {
        name: time_us.item()
        for name, time_us in estimate_attention_times(load_chip("a3"), attention, batches).items()
    }


def test_gqa_decode_reads_the_cache_at_about_a_terabyte_a_second():
    """The median of 204 published kernels with over 500 MB of cache."""
    time_us = estimate_kernels(MODELS["mixtral-8x7b"].attention[0], 64, 1, 8192)["attention"]
    assert 64 * 8192 * 4096 / time_us / 1e6 == pytest.approx(1.0, rel=0.05)


def test_mla_decode_matches_the_published_profile_at_ep288():
    time_us = estimate_kernels(MODELS["deepseek-v3"].attention[0], 60, 2, 3072)["attention"]
    assert time_us == pytest.approx(327, rel=0.1)


@pytest.mark.parametrize(
    ("model", "context"), [("gpt-oss-120b", 128), ("deepseek-v3.2", 2048), ("deepseek-v4-flash", 128)]
)
def test_windowed_and_sparse_kernels_stop_growing_at_their_limit(model, context):
    short_us, limit_us, long_us = (
        estimate_kernels(MODELS[model].attention[0], 64, 1, length)["attention"]
        for length in (context // 2, context, 100 * context)
    )
    assert short_us < limit_us == long_us


@pytest.mark.parametrize("window", [0, 128])
def test_prefill_time_follows_the_number_of_causal_scores(window):
    attention = replace(MODELS["mixtral-8x7b"].attention[0], window=window)
    launch_us = load_chip("a3").step_timing.attention_launch_us
    lengths = (2048, 8192)
    times_us = [
        estimate_kernels(attention, 1, length, length, True)["attention"] - launch_us for length in lengths
    ]
    score_counts = [sum(min(index + 1, window or length) for index in range(length)) for length in lengths]
    assert times_us[1] / times_us[0] == pytest.approx(score_counts[1] / score_counts[0], rel=0.03)


def test_linear_layer_time_does_not_depend_on_the_context():
    attention = replace(MODELS["mixtral-8x7b"].attention[0], kind="linear")
    assert estimate_kernels(attention, 8, 1, 100) == estimate_kernels(attention, 8, 1, 100_000)


@pytest.mark.parametrize("model", MODELS)
def test_no_step_is_faster_than_reading_its_weights_once(model):
    """On one device with even routing, every weight but the embedding table is read."""
    steps = pd.DataFrame(
        [
            {
                "model": model,
                "ep": 1,
                "requests": 128,
                "routing": "uniform",
                "quant": "bf16",
                "server": "vendor",
            }
        ]
    )
    [step_ms] = moe_runner.estimate_step(steps, "950pr")["predicted_step_ms"]
    shape = MODELS[model]
    read_ms = 2 * (shape.parameter_count - shape.vocabulary * shape.hidden) / 1760e6
    assert step_ms > read_ms
