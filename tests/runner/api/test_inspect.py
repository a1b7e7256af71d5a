import numpy as np
import pytest

import moe_runner
from moe_common.errors import InputError
from moe_workloads.traces.trace import Trace


@pytest.fixture
def inspection():
    """Three steps of one layer, with expert imbalances of 2.7, 2.7 and 1.5."""
    return moe_runner.inspect(Trace.from_counts([[[9, 1, 0]], [[1, 9, 0]], [[5, 5, 0]]]))


@pytest.mark.parametrize("totals", [[[90, 10], [90, 10]], [[90, 10], [10, 90]]])
def test_imbalance_is_computed_per_layer(totals):
    summary = moe_runner.inspect(Trace.from_counts(totals), ep=2).summary
    assert summary["expert_imbalance"] == pytest.approx(1.8)
    assert summary["device_imbalance"] == summary["expert_imbalance"]


def test_summary_separates_step_imbalance_from_totals_imbalance(inspection):
    assert inspection.summary["expert_imbalance"] == pytest.approx(2.3)
    assert inspection.summary["totals_expert_imbalance"] == pytest.approx(1.5)


def test_layer_table_has_percentiles_and_dead_experts(inspection):
    [row] = inspection.table("per_layer").to_dict("records")
    assert row["p50"] == pytest.approx(2.7)
    assert row["max"] == pytest.approx(2.7)
    assert row["dead_experts"] == [2]


def test_drift_is_relative_to_first_window(inspection):
    assert inspection.table("drift")["shift"].tolist() == pytest.approx([0, 0.8, 0.4])


def test_unknown_table_error_lists_tables(inspection):
    with pytest.raises(InputError, match="'layers' is unknown; choose from phases, per_layer"):
        inspection.table("layers")


@pytest.mark.parametrize(("counts", "expected"), [([0, 0, 5, 0], [0, 1, 3]), ([0, 0, 0, 0], [0, 1, 2, 3])])
def test_experts_without_tokens_are_listed_as_dead(tmp_path, counts, expected):
    np.save(tmp_path / "trace.npy", [[counts]])
    [row] = moe_runner.inspect(tmp_path / "trace.npy", kind="counts").summary["per_layer"]
    assert row["dead_experts"] == expected
