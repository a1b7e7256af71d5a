"""Results that must not change: output digests, and modelled times from the tables in `golden/`.

A deliberate change to the time model raises `TIME_MODEL_VERSION` and rewrites the tables with
`python -m tests.runner.test_golden_results`. The digests change only if the arithmetic does.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import moe_runner
from aicore_kernels.modes import QUANT_MODES
from moe_runner.deployment.deployment import CHIP_MODES
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.models import MODELS
from tests.runner.small_runs import select_chip

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"

# Neither width is a multiple of a scale block or a tile.
NARROW_MODEL = replace(MODELS[EXAMPLE_MODEL], hidden=328, expert_width=150)
SHARED_EXPERT_MODEL = replace(MODELS[EXAMPLE_MODEL], hidden=7168, expert_width=2048, shared_width=2048)

OUTPUT_DIGESTS = {
    "fp8-block": (
        "db99943af1e3885ad1076158dace6457617c46eb2180ba89d3189a06e0846c66",
        "806280227151feae6512d28c837330d9e8c36f99ebc7a6c1d78d44cda0f45eba",
    ),
    "hif8-block": (
        "5decd1eb720d450a27ad58a22cff6aad62a4d084c4292d0e99c5ba1eed41f163",
        "589ad5456f0caa7b37399230a2413a05796eb8606cc47069d233078ca670f28d",
    ),
    "w8a8": (
        "558b1a45952130602a3907d85bbf9c9a6a2c6663f280551b77aff040478a813f",
        "d97d8df892c86291141ea6e313d1aebf2517e30967f7f74898820aafd7c21035",
    ),
    "mxfp8": (
        "bebc01afeeedcff4c4a3426e3243a3b971860e35927a27522e8101d3b9217376",
        "e07d698829412926c3a30282eb271bc6d1f4e8d9f6290ef9c3c8abe76ada79cd",
    ),
    "mxfp4": (
        "997fa6f1e306a5805f8573c9311c353981b5494edf672143f89c22263bd754ed",
        "8afb4eabb7983072b2fb04a524493cf520d239d0915eb2ce40cad4db79cb43ef",
    ),
    "w4a8": (
        "576e7dd1419bc28fb45d1d77f5e50742d523255a6079ff64948e469381187939",
        "833d3ccb354dcb1f6b056930eabd91e4d35ce06880295759e65f2d686885a06d",
    ),
    "w4a8-mx": (
        "5a19e718af257c47617a9157bc1d7b6cbc7d36dffc86d915869ea4ee6031d611",
        "80c7eb17a90b7077c81113b3b128681b2f895929661708184732e6b02fc7248d",
    ),
    "bf16": (
        "6af1441fb1044fb4df95c6006629eabe281ce95d4d529f3329d11c9b41b6f022",
        "87836f68269eaec831cde7e33b5d869388121d8228e9755663bfcd640c126a60",
    ),
}
"""For each quant mode, `output_digest` with seeds 0 and 1."""

REPLAY_OPTIONS = {
    **{f"950pr {quant}": {"quant": quant} for quant in CHIP_MODES["950"]},
    "910b2 w4a8": {"chip": "910b2", "quant": "w4a8"},
    "950dt": {"chip": "950dt"},
    "910b2 w8a8": {"chip": "910b2"},
    "910b4 bf16": {"chip": "910b4", "quant": "bf16"},
    "a3 across nodes": {"chip": "a3", "ep": 32},
    "one device": {"ep": 1},
    "round-robin": {"placement": "round-robin"},
    "rebalanced": {"rebalance_every": 2},
    "padded buffer": {"capacity": 65536},
    "custom tile": {"tile": "64x128"},
    "balanced scheduler": {"scheduler": "balanced"},
    "paged cache": {"kv_layout": "PA_NZ"},
    "shared expert": {"model": SHARED_EXPERT_MODEL},
    "shared expert bf16": {"model": SHARED_EXPERT_MODEL, "quant": "bf16"},
    "sglang": {"chip": "a3", "server": "sglang"},
    "vendor": {"model": SHARED_EXPERT_MODEL, "chip": "a3", "server": "vendor"},
    "shared expert 910b2": {"model": SHARED_EXPERT_MODEL, "chip": "910b2"},
}


@pytest.fixture(scope="module")
def trace():
    return load_short_trace()


def load_short_trace():
    """The prefill step and five decode steps of two layers of the bundled trace."""
    return moe_runner.load_trace(EXAMPLE_TRACE, steps=6).select_layers([0, 13])


def compute_output_digest(trace, quant, seed):
    run = moe_runner.replay(
        trace, NARROW_MODEL, chip=select_chip(quant), quant=quant, execute=6, actors=1, seed=seed
    )
    return run.summary["output_digest"]


def estimate_replay_times(trace, options):
    """Modelled microseconds in total, by time component, and by operator."""
    run = moe_runner.replay(trace, **{"model": EXAMPLE_MODEL, "execute": 0} | options)
    tiles = run.tiles
    times_us = run.layer_times.filter(like="_us").sum().to_dict()
    times_us |= run.launches.groupby("launch")["time_us"].sum().add_suffix("_launch_us").to_dict()
    times_us["tile_end_us"] = tiles["end_us"].sum()
    times_us["vector_core_busy_us"] = run.vector_cores["busy_us"].sum()
    times_us["move_us"] = run.table("rebalances")["move_us"].sum()
    return times_us


def test_every_quant_mode_has_distinct_pinned_digests():
    assert OUTPUT_DIGESTS.keys() == QUANT_MODES.keys()
    assert len({digest for digests in OUTPUT_DIGESTS.values() for digest in digests}) == 2 * len(QUANT_MODES)


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("quant", QUANT_MODES)
def test_output_digest_is_pinned(trace, quant, seed):
    assert compute_output_digest(trace, quant, seed) == OUTPUT_DIGESTS[quant][seed]


@pytest.mark.parametrize("case", REPLAY_OPTIONS)
def test_replay_times_match_golden_table(trace, case):
    expected = pd.read_csv(GOLDEN_DIRECTORY / "replay_times.csv", index_col="case").loc[case].dropna()
    actual = estimate_replay_times(trace, REPLAY_OPTIONS[case])
    assert actual == pytest.approx(expected.to_dict(), rel=1e-9, abs=1e-9)


def test_estimates_match_golden_table():
    expected = pd.read_csv(GOLDEN_DIRECTORY / "estimates.csv")
    actual = moe_runner.estimate(expected.drop(columns="predicted_us"))
    np.testing.assert_array_equal(actual["predicted_us"], expected["predicted_us"])


def write_golden_tables():
    trace = load_short_trace()
    rows = {case: estimate_replay_times(trace, options) for case, options in REPLAY_OPTIONS.items()}
    replay_times = pd.DataFrame.from_dict(rows, orient="index").rename_axis("case")
    replay_times.to_csv(GOLDEN_DIRECTORY / "replay_times.csv", float_format="%.12g")
    shapes = pd.read_csv(GOLDEN_DIRECTORY / "estimates.csv", dtype=str).drop(columns="predicted_us")
    moe_runner.estimate(shapes).to_csv(GOLDEN_DIRECTORY / "estimates.csv", index=False)


if __name__ == "__main__":
    write_golden_tables()
