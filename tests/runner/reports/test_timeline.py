"""The timeline, checked directly and with the trace engine of Chromium's DevTools."""

import json

import numpy as np
import pandas as pd
import pytest

from moe_runner.reports import timeline

DEVTOOLS_TRACE_MODULE = "devtools://devtools/bundled/models/trace/trace.js"
IMPORT_SCRIPT = """async ([moduleUrl, text]) => {
    const Trace = await import(moduleUrl);
    const events = JSON.parse(text).traceEvents;
    const model = Trace.TraceModel.Model.createWithAllHandlers();
    await model.parse(events);
    const data = model.parsedTrace().data;
    const tracks = Trace.Handlers.Threads.threadsInTrace(data).map(thread => {
        const tiles = [...thread.tree.roots].map(node => node.entry).filter(entry => entry.cat === "tile");
        return {
            tid: thread.tid,
            process: data.Meta.processNames.get(thread.pid).args.name,
            thread: thread.name,
            tile_count: tiles.length,
            busy_us: tiles.reduce((sum, tile) => sum + tile.dur, 0),
        };
    });
    const spans = Trace.Helpers.Trace.createMatchedSortedSyntheticEvents(
        events.filter(event => event.cat === "launch"));
    return {tracks, span_durations_us: spans.map(span => span.dur)};
}"""


@pytest.fixture(scope="module")
def subset(run):
    return run.select(step="10-30,70", layer="1,3", device="0,2")


@pytest.fixture(scope="module")
def timeline_json(subset, tmp_path_factory):
    path = tmp_path_factory.mktemp("timeline") / "timeline.json"
    subset.write_timeline(path)
    return path.read_text()


@pytest.fixture(scope="module")
def events(timeline_json):
    return pd.json_normalize(json.loads(timeline_json)["traceEvents"])


def test_each_selected_device_is_a_process(events):
    assert events.query("name == 'process_name'")["args.name"].tolist() == ["device 0", "device 2"]


def test_slices_sum_to_the_cores_table(subset, events):
    cores = subset.cores.query("tiles > 0")
    thread_names = events.query("name == 'thread_name'").set_index("tid")["args.name"]
    tracks = events.query("ph == 'X'").groupby(["pid", "tid"])["dur"].agg(["sum", "size"]).reset_index()
    assert thread_names[tracks["tid"]].tolist() == [f"cube core {core}" for core in cores["core"]]
    assert tracks["size"].tolist() == cores["tiles"].tolist()
    np.testing.assert_allclose(tracks["sum"], cores["busy_us"], rtol=1e-3)


def test_slices_of_a_track_do_not_overlap(events):
    slices = events.query("ph == 'X'").sort_values(["tid", "ts"])
    next_start_us = slices.groupby("tid")["ts"].shift(-1)
    gaps_us = next_start_us - slices["ts"] - slices["dur"]
    assert gaps_us.min() > -1e-6


def test_async_events_are_matched_pairs(events):
    pairs = events.query("ph in ['b', 'e']").groupby(["pid", "cat", "name", "id2.local"])
    assert set(pairs["ph"].sum()) == {"be"}
    assert (pairs["ts"].last() - pairs["ts"].first()).min() > 0


def test_last_event_ends_at_the_total_layer_time(subset, events):
    assert events["ts"].max() == pytest.approx(subset.layers["time_us"].sum(), abs=1e-3)


def test_devtools_imports_every_tile_and_launch(subset, timeline_json, page):
    page.goto(DEVTOOLS_TRACE_MODULE)
    imported = page.evaluate(IMPORT_SCRIPT, [DEVTOOLS_TRACE_MODULE, timeline_json])

    cores = subset.cores.query("tiles > 0")
    tracks = pd.DataFrame(imported["tracks"]).sort_values("tid")
    assert tracks["process"].tolist() == [f"device {device}" for device in cores["device"]]
    assert tracks["thread"].tolist() == [f"cube core {core}" for core in cores["core"]]
    assert tracks["tile_count"].tolist() == cores["tiles"].tolist()
    np.testing.assert_allclose(tracks["busy_us"], cores["busy_us"], rtol=1e-3)

    all_to_all_us = subset.layer_times[["dispatch_us", "combine_us"]].to_numpy().repeat(len(subset.devices))
    expected_us = [*subset.launches.query("time_us > 0")["time_us"], *all_to_all_us]
    np.testing.assert_allclose(sorted(imported["span_durations_us"]), sorted(expected_us), atol=2e-3)


def test_default_subset_is_the_run_then_its_slowest_step_then_its_slowest_layer(run, monkeypatch):
    assert timeline.select_default_subset(run) is run
    prefill = run.table("layer_times", step=0).set_index("layer")
    monkeypatch.setattr(timeline, "DEFAULT_MAX_TILES", prefill["tiles"].sum())
    assert timeline.select_default_subset(run).filters == ("step 0",)
    monkeypatch.setattr(timeline, "DEFAULT_MAX_TILES", prefill["tiles"].sum() - 1)
    assert timeline.select_default_subset(run).filters == ("step 0", f"layer {prefill['time_us'].idxmax()}")
