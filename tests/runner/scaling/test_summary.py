import numpy as np
import pandas as pd

from moe_runner.scaling.columns import add_scaling_columns
from moe_runner.scaling.summary import list_sweep_findings
from moe_runner.timing.components import TimeComponent


def test_scaling_stops_at_first_low_gain():
    device_counts = np.array([1, 2, 4, 8])
    tokens_per_s = np.array([100.0, 190, 220, 500])
    step_us = 1e6 / tokens_per_s
    columns = {
        "phase": "",
        "series": "a",
        "ep": device_counts,
        "feasible": True,
        "batch": 1,
        "steps": 1,
        "tokens": 1,
        "time_us": step_us,
        "step_us": step_us,
        "full_step_us": step_us + 4000,
        "tpot_us": (step_us + 4000) / 2,
        "output_tokens_per_s_per_device": 2e6 / (step_us + 4000) / device_counts,
        "layer_us": step_us,
        "tokens_per_s": tokens_per_s,
        "tokens_per_s_per_device": tokens_per_s / device_counts,
        **{f"{component}_share": 0.0 for component in TimeComponent},
        "launch_share": 1.0,
    }
    table = add_scaling_columns(pd.DataFrame(columns))
    assert table["scales"].tolist() == [True, True, False, False]
    assert list_sweep_findings(table) == [
        "Lowest latency: EP8, 6.00 ms per step (2.00 in the MoE layers), 3.00 ms per output token and 42 "
        "tokens/s per device.",
        "Most tokens per device: EP1, 14.00 ms per step (10.00 in the MoE layers), 7.00 ms per output token "
        "and 143 tokens/s per device.",
        "Scaling of the MoE layers stops at EP2: EP4 changes throughput by +16%, and 100% of its time is "
        "launch cost.",
    ]
