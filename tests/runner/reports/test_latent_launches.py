"""The latent projections enclose dispatch and combine in the timeline and the Gantt chart."""

import json
from dataclasses import replace

import pandas as pd
import pytest

import moe_runner
from moe_runner.reports.gantt import build_gantt_chart
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace


@pytest.fixture(scope="module")
def latent_run():
    model = replace(TINY_MODEL, latent_size=64, gated=False, activation="relu2")
    return moe_runner.replay(make_tiny_trace(2), model, ep=4, execute=0).select(step=0, layer=1)


def test_latent_projections_precede_dispatch_and_follow_combine(latent_run, tmp_path):
    latent_run.write_timeline(tmp_path / "timeline.json")
    events = pd.DataFrame(json.loads((tmp_path / "timeline.json").read_text())["traceEvents"])
    for pid in range(1, 5):
        spans = events[(events["cat"] == "launch") & (events["pid"] == pid)]
        starts, ends = (spans[spans["ph"] == phase].set_index("name")["ts"] for phase in "be")
        assert starts.index[:4].tolist() == ["latent_in_quantize", "latent_in", "dispatch", "scatter_list"]
        assert starts.index[-4:].tolist() == ["shared_down", "combine", "latent_out_quantize", "latent_out"]
        assert (starts.to_numpy()[1:] >= ends.to_numpy()[:-1]).all()
        assert starts.iloc[0] == 0
        assert ends.iloc[-1] == pytest.approx(latent_run.summary["time_us"], abs=1e-3)


def test_gantt_chart_names_and_spans_latent_projections(latent_run):
    figure = build_gantt_chart(latent_run).figure
    assert {"latent projections", "shared expert"} <= {trace.name for trace in figure.data}
    assert figure.layout.xaxis.range[1] == pytest.approx(latent_run.summary["time_us"])
