import json
from dataclasses import replace

import numpy as np
import pytest

from aicore_kernels.matmul.reference import decode_to_float64
from aicore_kernels.matmul.tile_table import TILE_DTYPE
from aicore_kernels.modes import QUANT_MODES
from moe_runner import open_run
from moe_runner.deployment.deployment import make_deployment
from moe_runner.execution import verify
from moe_runner.execution.backends.emulator import EmulatorBackend
from moe_runner.execution.backends.selection import BACKENDS
from moe_runner.execution.verify import find_coverage_errors
from tests.runner.execution.planted_faults import FAULTS, FaultyBackend, create_backend
from tests.runner.execution.small_work_items import (
    SMALL_MODEL,
    count_mismatches,
    make_work_items,
    run_pipeline,
)
from tests.runner.small_runs import select_chip


def test_coverage_errors_are_rows_with_overlapping_or_missing_tiles():
    # (expert, m0, m1, n0, n1). Tiles overlap in row 1; row 3 lacks its right part, and row 5 has no tile.
    tiles = np.array([(0, 0, 4, 0, 5), (0, 0, 2, 5, 9), (0, 1, 3, 5, 9), (0, 4, 5, 0, 9)], TILE_DTYPE)
    has_error = find_coverage_errors(tiles, row_count=6, column_count=9)
    assert has_error.tolist() == [False, True, False, True, False, True]


@pytest.mark.parametrize("checks_all_cells", [True, False])
@pytest.mark.parametrize("quant", QUANT_MODES)
def test_each_planted_fault_is_a_mismatch(quant, checks_all_cells):
    deployment = make_deployment(replace(SMALL_MODEL, shared_width=72), chip=select_chip(quant), quant=quant)
    work_items = make_work_items(layer_ids=range(len(FAULTS)))
    work_items = work_items.select((work_items.step_ids == 0) & (work_items.device_ids == 1))
    runs = run_pipeline(deployment, work_items, checks_all_cells, backend_class=FaultyBackend)
    undetected_faults = [
        fault for fault, run in zip(FAULTS, runs, strict=True) if not run.result.mismatch_counts.any()
    ]
    expected_faults = [None]
    if quant == "bf16":  # it has no scales, and no operator before the first matmul
        expected_faults += [
            ("doubled x scales", "gate_up"),
            ("doubled x scales", "down"),
            ("one wrong code", "gate_up"),
        ]
    assert undetected_faults == expected_faults


def test_large_replay_detects_each_planted_fault_by_default(shared_ray, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "emulate", replace(BACKENDS["emulate"], create_backend=create_backend))
    (tmp_path / "model.toml").write_text(
        f'base = "qwen3-30b-a3b"\nexperts = 2\ntop_k = 1\nshared_width = 256\nlayers = {len(FAULTS)}'
    )
    np.save(tmp_path / "counts.npy", np.full((1, len(FAULTS), 2), 100))
    arguments = ("--model", "model.toml", "--kind", "counts", "--ep", 1, "--execute", "all", "--actors", 2)
    result = cli("replay", "counts.npy", *arguments, "--json", "--out", "run")
    assert result.exit_code == 1, result.stderr
    assert "do not match the reference" in result.stderr
    assert json.loads(result.stdout)["verification"] == "checksum"
    assert (open_run(tmp_path / "run").executed["mismatches"] > 0).tolist() == [
        fault is not None for fault in FAULTS
    ]


@pytest.mark.parametrize("quant", QUANT_MODES)
def test_full_check_finds_an_error_of_a_few_ulps_in_one_cell(quant):
    class ImpreciseBackend(EmulatorBackend):
        def run_launches(self, actors, arena, launches, metrics):
            mismatch_counts = super().run_launches(actors, arena, launches, metrics)
            if launches.appends is not None:
                output = launches.matmuls[0].output
                output.flat[abs(decode_to_float64(output, "bf16")).argmax()] += (
                    1 if QUANT_MODES[quant].scaling == "channel" else 3
                )
            return mismatch_counts

    deployment = make_deployment(SMALL_MODEL, chip=select_chip(quant), quant=quant)
    assert (
        count_mismatches(
            run_pipeline(deployment, make_work_items(layer_ids=[0]), backend_class=ImpreciseBackend)
        )
        == 1
    )


def test_sample_finds_every_tile_with_errors_too_small_for_a_checksum(monkeypatch):
    class BiasedBackend(EmulatorBackend):
        def run_launches(self, actors, arena, launches, metrics):
            mismatch_counts = super().run_launches(actors, arena, launches, metrics)
            launches.matmuls[0].output[:] ^= 1
            return mismatch_counts

    monkeypatch.setattr(verify, "find_suspect_cells", lambda *_: (np.arange(0), np.arange(0)))
    deployment = make_deployment(SMALL_MODEL, quant="w8a8")
    [run] = run_pipeline(
        deployment, make_work_items(layer_ids=[0]), checks_all_cells=False, backend_class=BiasedBackend
    )
    np.testing.assert_array_equal(run.result.mismatch_counts, run.result.tile_counts)
