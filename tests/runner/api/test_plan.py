import itertools
import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import moe_runner
from moe_runner import InputError
from moe_runner.scaling.planner import PLAN_COLUMNS, THROUGHPUT

OPTIONS = {"model": "deepseek-v3", "chip": "a3", "tpot_ms": 50, "max_devices": 32}
SMALL_ARGUMENTS = ("plan", "--model", "granite-3.1-1b", "--max-devices", 2)


@pytest.fixture(scope="module")
def plan():
    return moe_runner.plan(**OPTIONS)


def estimate_points(points):
    steps = pd.DataFrame(points).assign(model="deepseek-v3", routing="eplb")
    return moe_runner.estimate_step(steps.drop(columns="memory_gib", errors="ignore"), "a3")


def test_candidates_are_what_estimate_step_gives_and_fit_in_memory(plan):
    expected = estimate_points(plan.candidates)
    assert plan.candidates["full_step_ms"].tolist() == pytest.approx(expected["predicted_step_ms"], abs=1e-3)
    assert plan.candidates["memory_gib"].tolist() == pytest.approx(expected["memory_gib"], abs=0.01)
    assert plan.candidates["memory_gib"].max() <= 64


def test_best_point_has_the_highest_throughput_within_the_target(plan):
    assert plan.best["tpot_ms"] <= 50
    assert plan.best[THROUGHPUT] == plan.candidates.query("tpot_ms <= 50")[THROUGHPUT].max()


def test_exhaustive_search_finds_no_better_point():
    """Within the sampling noise of the routing, which differs between request counts."""
    best = moe_runner.plan(**OPTIONS, ep=32, attention_tp=1, redundant=0).best
    grid = estimate_points(
        [
            {"ep": 32, "draft_tokens": draft, "requests": 32 * count}
            for draft in (0, 1, 2)
            for count in range(20, 44, 2)
        ]
    )
    tpot_ms = grid["predicted_step_ms"] / (1 + grid["draft_tokens"].map({0: 0, 1: 0.7, 2: 1.15}))
    throughput = (1e3 * grid["requests"] / 32 / tpot_ms)[(tpot_ms <= 50) & (grid["memory_gib"] <= 64)]
    assert throughput.max() <= 1.005 * best[THROUGHPUT]


def test_frontier_trades_latency_for_throughput_up_to_the_memory(plan):
    assert plan.frontier["tpot_ms"].is_monotonic_increasing
    assert plan.frontier[THROUGHPUT].is_monotonic_increasing
    assert plan.frontier["limit"].iloc[[0, -1]].tolist() == ["latency", "memory"]


def test_given_options_are_not_searched():
    options = {"ep": 32, "attention_tp": 2, "draft_tokens": 1, "redundant": "1x", "accepted_draft_tokens": 1}
    candidates = moe_runner.plan(**OPTIONS, **options).candidates
    assert candidates[
        ["ep", "attention_tp", "draft_tokens", "redundant"]
    ].drop_duplicates().values.tolist() == [[32, 2, 1, 32]]
    assert candidates["tpot_ms"].tolist() == pytest.approx(candidates["full_step_ms"] / 2)


def test_skew_of_the_trace_lowers_the_throughput():
    options = OPTIONS | {"ep": 32, "attention_tp": 1, "draft_tokens": 1, "placement": "contiguous"}
    even, skewed = (
        moe_runner.plan(moe_runner.synth("deepseek-v3", batch=4096, steps=2, skew=skew), **options).best
        for skew in (0, 0.7)
    )
    assert skewed[THROUGHPUT] < 0.9 * even[THROUGHPUT]


def test_vllm_flags_state_the_best_point(plan):
    words = shlex.split(plan.launch_flags)
    values = dict(itertools.pairwise(words))
    assert int(values["--data-parallel-size"]) * int(values["--tensor-parallel-size"]) == plan.best["ep"]
    assert int(values["--data-parallel-size"]) * int(values["--max-num-seqs"]) == plan.best["requests"]
    assert json.loads(values["--speculative-config"])["num_speculative_tokens"] == plan.best["draft_tokens"]


def test_command_prints_json_and_writes_a_page(cli):
    result = cli(*SMALL_ARGUMENTS, "--tpot-ms", 20, "--server", "sglang", "--json", "--html", "plan.html")
    output = json.loads(result.stdout)
    assert result.exit_code == 0
    assert list(output["best"]) == list(PLAN_COLUMNS)
    assert output["best"] in output["candidates"]
    assert f"--max-running-requests {output['best']['requests']}" in output["launch_flags"]
    assert "Latency and throughput" in Path("plan.html").read_text()


def test_unreachable_target_exits_with_1_and_the_closest_point(cli):
    result = cli(*SMALL_ARGUMENTS, "--tpot-ms", 0.1, "--html", "plan.html")
    assert result.exit_code == 1
    assert "Nothing meets 0.1 ms a token. Closest: " in result.stdout


def test_model_that_fits_no_cluster_exits_with_1_and_its_memory(cli):
    result = cli(
        "plan",
        "--model",
        "deepseek-v3",
        "--chip",
        "a3",
        "--max-devices",
        8,
        "--tpot-ms",
        50,
        "--json",
        "--html",
        "plan.html",
    )
    output = json.loads(result.stdout)
    assert result.exit_code == 1
    assert (output["best"], output["candidates"]) == (None, [])
    assert "With 8 devices and one request, a device needs" in output["findings"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tpot_ms": float("nan")}, "--tpot-ms nan"),
        ({"max_devices": 0}, "--max-devices 0"),
        ({"ep": 64}, "exceeds --max-devices"),
        ({"attention_tp": 3}, "does not divide the 128 attention heads"),
        ({"attention_tp": 64}, "does not divide the 32 devices"),
        ({"ep": 32, "redundant": 5}, "does not divide"),
        ({"accepted_draft_tokens": 0.5}, "needs the --draft-tokens"),
        ({"draft_tokens": 1, "accepted_draft_tokens": 2}, "give 0 to --draft-tokens"),
        ({"phase": "prefill"}, "no time per output token"),
        ({"context": -1}, "--context -1"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        moe_runner.plan(**OPTIONS | options)
