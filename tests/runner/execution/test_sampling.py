import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.placement import PlacementPeriod
from moe_runner.deployment.workload import Workload
from moe_runner.execution.sampling import parse_work_item_count, select_work_items
from moe_runner.placement.resolution import resolve_placement
from moe_runner.timing.trace_times import estimate_workload_times
from moe_workloads.traces.trace import Trace
from tests.runner.small_runs import TINY_MODEL

TOTAL_WORK_ITEM_COUNT = 6 * 3 * 4


def select_sample(work_item_count, chip="950pr"):
    """(Step, layer, device) indices of a sample of six steps and three layers on four devices."""
    counts = np.full((6, 3, 8), 4)
    counts[1, 0] = 50 + np.arange(8)  # the largest work item, on device 3
    counts[3, 1] = [0, 0, 9, 9, 1, 0, 0, 1]  # the largest device imbalance
    counts[4, 2] = [12, 0, 3, 3, 3, 3, 0, 0]  # the largest expert imbalance; device 3 is empty
    trace = Trace.from_counts(counts, layer_ids=[1, 2, 3])
    periods = [PlacementPeriod(slice(0, 6), resolve_placement("contiguous", trace, TINY_MODEL, 4))]
    workload = Workload(trace, make_deployment(TINY_MODEL, chip), periods)
    indices = select_work_items(
        workload, estimate_workload_times(workload).work_item_row_counts, work_item_count
    )
    return list(zip(*indices, strict=True))


def test_sample_selects_the_extreme_work_items_first():
    assert select_sample(1) == [(1, 0, 3)]
    assert select_sample(3) == [(1, 0, 3), (3, 1, 1), (4, 2, 0)]
    assert set(select_sample(3)) < set(select_sample(8))


def test_sample_selects_empty_work_items_last():
    assert (4, 2, 3) not in select_sample(70)


def test_sample_does_not_depend_on_the_chip():
    assert select_sample(8, "950pr") == select_sample(8, "910b4")


@pytest.mark.parametrize("work_item_count", [0, 8, 70, 71, 72, 99])
def test_sample_is_sorted_and_has_the_requested_size(work_item_count):
    sample = select_sample(work_item_count)
    assert len(set(sample)) == min(work_item_count, TOTAL_WORK_ITEM_COUNT)
    assert sample == sorted(sample)


@pytest.mark.parametrize(("execute", "expected"), [(None, 8), (0, 0), ("12", 12), (" ALL ", None)])
def test_work_item_count_is_parsed(execute, expected):
    assert parse_work_item_count(execute) == expected


@pytest.mark.parametrize("execute", [-1, "1.5", "", pytest.param("9" * 5000, id="5000 digits")])
def test_invalid_work_item_count_is_rejected(execute):
    with pytest.raises(InputError, match="is not a number of items"):
        parse_work_item_count(execute)
