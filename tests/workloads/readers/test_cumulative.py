import numpy as np
import pytest

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import COUNTS, assert_matches_sample


def test_running_totals_over_steps_require_an_option(load_files):
    files = {"t.npz": {"counts": COUNTS.cumsum(axis=0)}}
    with pytest.raises(InputError, match=r"--cumulative .* --no-cumulative"):
        load_files(files)
    assert_matches_sample(load_files(files, cumulative=True))
    np.testing.assert_array_equal(load_files(files, cumulative=False).counts, COUNTS.cumsum(axis=0))


def test_scaled_copies_of_one_step_load_as_written(load_files):
    counts = COUNTS[0] * np.arange(1, 6)[:, None, None]
    np.testing.assert_array_equal(load_files({"t.npz": {"counts": counts}}).counts, counts)


def test_cumulative_rejects_a_decreasing_count(load_files):
    with pytest.raises(InputError, match="decreases at step 1"):
        load_files({"t.npz": {"counts": COUNTS}}, cumulative=True)


def test_running_totals_over_experts_require_group_list_type(load_files):
    files = {"t.npz": {"counts": COUNTS.cumsum(axis=2)}}
    with pytest.raises(InputError, match="--group-list-type 0"):
        load_files(files)
    assert_matches_sample(load_files(files, group_list_type=0))


def test_sorted_counts_load_as_written(load_files):
    counts = np.sort(COUNTS)
    np.testing.assert_array_equal(load_files({"t.npz": {"counts": counts}}).counts, counts)


def test_running_totals_with_a_missing_pair_drop_the_next_difference(load_files):
    counts = np.random.default_rng(0).multinomial(80, np.full(16, 1 / 16), size=(8, 2))
    rows = [
        f"{step},{layer},{expert},{total}"
        for (step, layer, expert), total in np.ndenumerate(counts.cumsum(axis=0))
        if (step, layer) != (3, 1)
    ]
    files = {"t.csv": "\n".join(["step,layer,expert,tokens", *rows])}
    with pytest.raises(InputError, match="--cumulative"):
        load_files(files, model=None)
    trace = load_files(files, model=None, cumulative=True)
    assert np.argwhere(~trace.recorded).tolist() == [[3, 1], [4, 1]]
    np.testing.assert_array_equal(trace.counts[trace.recorded], counts[trace.recorded])
