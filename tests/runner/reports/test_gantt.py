import numpy as np
import pytest

from moe_runner import replay
from moe_runner.reports import gantt
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace


@pytest.fixture(scope="module")
def run():
    return replay(make_tiny_trace(), TINY_MODEL, ep=4, tile="16x16", execute=0)


def get_expert_traces(chart):
    return chart.figure.data[1:]  # the first trace shows the launches


def get_bar_durations(chart):
    return np.concatenate([trace.x for trace in get_expert_traces(chart)])


def test_chart_has_every_tile_of_the_slowest_work_item(run):
    slowest_work_item = run.items.sort_values("item_us").iloc[-1]
    chart = gantt.build_gantt_chart(run)
    durations_us = get_bar_durations(chart)
    assert len(durations_us) == slowest_work_item["tiles"]
    assert durations_us.sum() == pytest.approx(
        run.record["chip"]["cube_cores"] * slowest_work_item["busy_us"]
    )
    assert [trace.name for trace in get_expert_traces(chart)] == ["shared expert", "expert 4", "expert 5"]


def test_merging_above_max_bars_preserves_total_duration(run, monkeypatch):
    tile_durations_us = get_bar_durations(gantt.build_gantt_chart(run))
    monkeypatch.setattr(gantt, "MAX_BARS", 10)
    merged_chart = gantt.build_gantt_chart(run)
    merged_durations_us = get_bar_durations(merged_chart)
    assert len(merged_durations_us) < len(tile_durations_us)
    assert merged_durations_us.sum() == pytest.approx(tile_durations_us.sum())
    assert "drawn as one" in merged_chart.caption
