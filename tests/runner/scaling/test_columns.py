import numpy as np
import pandas as pd
import pytest

from moe_runner.scaling.columns import add_scaling_columns


@pytest.mark.parametrize(("speedup_per_doubling", "expected"), [(1.26, True), (1.24, False)])
@pytest.mark.parametrize("device_counts", [[8, 16, 32, 64], [8, 64], [8, 12]])
def test_scales_does_not_depend_on_ep_spacing(device_counts, speedup_per_doubling, expected):
    tokens = speedup_per_doubling ** np.log2(device_counts)
    table = pd.DataFrame(
        {"phase": "", "series": "", "feasible": True, "ep": device_counts, "tokens": tokens, "time_us": 1.0}
    )
    assert add_scaling_columns(table)["scales"].tolist() == [True] + [expected] * (len(device_counts) - 1)
