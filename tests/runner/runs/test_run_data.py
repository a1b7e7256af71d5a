"""Tables of a run and of its selections."""

import numpy as np
import pandas as pd
import pytest

from moe_runner import replay
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace

WORK_ITEM_KEYS = ["step", "layer", "device"]


@pytest.fixture(scope="module")
def run():
    return replay(make_tiny_trace(), TINY_MODEL, ep=4, execute=0)


@pytest.fixture(scope="module")
def subset(run):
    return run.select(step="10-30,70", layer="1,3", device="0,2")


@pytest.mark.parametrize("table_name", ["cores", "vector_cores"])
@pytest.mark.parametrize(
    "partition",
    [
        [{"phase": "prefill"}, {"phase": "decode"}],
        [{"step": "0-40"}, {"step": range(50, 100, 10)}],
        [{"layer": 1}, {"layer": [2, 3]}],
        [{"device": 3}, {"device": "0-2"}],
    ],
)
def test_partition_sums_to_the_stored_table(run, partition, table_name):
    filtered_rows = pd.concat(run.table(table_name, **filters) for filters in partition)
    actual_us = filtered_rows.groupby(["device", "core"])["busy_us"].sum()
    np.testing.assert_allclose(actual_us, run.table(table_name)["busy_us"])


def test_phase_filter_ignores_case_and_spaces(run):
    assert run.select(phase="Prefill, decode").summary["steps"] == run.summary["steps"]


def test_selection_has_only_the_selected_rows(subset):
    assert len(subset.layer_times) == 8
    assert len(subset.items) == 16
    assert subset.devices["device"].tolist() == [0, 2]


def test_selection_assignments_match_the_trace(run, subset):
    step_indices, layer_indices, experts = [1, 2, 3, 7], [0, 2], [0, 1, 4, 5]
    counts = run.workload.trace.counts[np.ix_(step_indices, layer_indices, experts)]
    assert subset.layer_times["assignments"].sum() == counts.sum()
    assert subset.items["assignments"].sum() == counts.sum()
    assert subset.experts["assignments"].tolist() == counts.sum(axis=0).ravel().tolist()


def test_detail_tables_sum_to_their_aggregates(subset):
    items = subset.items
    np.testing.assert_allclose(subset.launches.groupby(WORK_ITEM_KEYS)["time_us"].sum(), items["item_us"])
    np.testing.assert_allclose(items.groupby("device")["item_us"].sum(), subset.devices["item_us"])
    assert subset.tiles.groupby(WORK_ITEM_KEYS).size().tolist() == items["tiles"].tolist()


def test_device_filter_does_not_change_layer_times(run, subset):
    expected = run.layer_times.merge(subset.layer_times[["step", "layer"]])
    np.testing.assert_allclose(subset.layer_times["time_us"], expected["time_us"])


def test_tiles_are_within_their_launches(subset):
    tiles = subset.tiles.merge(subset.launches, on=[*WORK_ITEM_KEYS, "launch"], suffixes=("", "_launch"))
    assert len(tiles) == len(subset.tiles)
    assert (tiles["start_us"] > tiles["start_us_launch"]).all()
    assert (tiles["end_us"] <= tiles["start_us_launch"] + tiles["time_us"] + 1e-9).all()


def test_modifying_a_table_does_not_modify_the_run(run):
    cores = run.cores
    cores.loc[:, "busy_us"] = 0
    assert run.cores["busy_us"].any()
