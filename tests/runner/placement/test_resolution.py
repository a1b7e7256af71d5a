import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner.deployment.placement import Placement
from moe_runner.placement.resolution import resolve_placement
from moe_workloads.models import MODELS
from moe_workloads.traces.trace import Trace

MODEL = MODELS["mixtral-8x7b"]
TRACE = Trace.from_counts(np.ones((1, 2, 8), int))


def test_fixed_policy_uses_default_device_count():
    assert resolve_placement("round-robin", TRACE, MODEL).experts.shape == (2, 8, 1)


def test_fitted_policy_name_raises_and_suggests_place():
    with pytest.raises(FileNotFoundError, match="moe-runner place"):
        resolve_placement("eplb", TRACE, MODEL)


@pytest.mark.parametrize(
    ("layout", "message"),
    [(np.arange(8).reshape(1, 2, 4), "2 layers"), ([[[0, 1, 2], [3, 4, 5, 6, 7]]] * 2, "unequal lengths")],
)
def test_placement_of_invalid_shape_raises(layout, message):
    with pytest.raises(InputError, match=message):
        resolve_placement(Placement(layout), TRACE, MODEL)
