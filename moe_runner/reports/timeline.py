"""Writes tiles as Chrome trace JSON, which https://ui.perfetto.dev opens.

Each device is a process and each cube core a thread, whose complete ("X") events are exactly its tiles.
A device's launches, dispatch and combine are asynchronous events, which viewers put on separate tracks.
Tile and launch events are formatted as strings, because `json.dumps` is slow for millions of them.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from moe_common.arrays import FloatArray
from moe_common.files import check_output_path, write_output
from moe_runner.deployment.operators import Operator
from moe_runner.reports.summary_text import format_subtitle, format_title
from moe_runner.runs.run_data import RunData

DEFAULT_MAX_TILES = 200_000
"""The limit for a timeline without a step or layer filter."""

_FIRST_PID = 1  # trace viewers treat pid 0 as the idle task


def select_default_subset(run: RunData) -> RunData:
    """`run` or else its slowest step, if within `DEFAULT_MAX_TILES`; otherwise that step's slowest layer."""
    if run.table("layer_times")["tiles"].sum() <= DEFAULT_MAX_TILES:
        return run
    slowest_step = run.select(step=run.table("steps").nlargest(1, "time_us")["step"])
    layer_times = slowest_step.table("layer_times")
    if layer_times["tiles"].sum() <= DEFAULT_MAX_TILES:
        return slowest_step
    return slowest_step.select(layer=layer_times.nlargest(1, "time_us")["layer"])


def write_timeline(run: RunData, path: str | Path, force: bool = False) -> None:
    """The selected layers follow each other without gaps, without attention and dense layers."""
    check_output_path(path, force)
    tiles = run.table("tiles")
    launches = run.table("launches")
    layer_times = run.table("layer_times")
    layer_times["layer_start_us"] = layer_times["time_us"].cumsum() - layer_times["time_us"]
    metadata = {"run": f"{format_title(run)}, {format_subtitle(run)}", "times": "modelled, not measured"}
    with write_output(path, force) as temporary_path, temporary_path.open("w", encoding="ascii") as file:
        file.write(f'{{"displayTimeUnit":"ns","otherData":{json.dumps(metadata)},"traceEvents":[\n')
        file.write(",\n".join(_format_metadata_events(run)))
        file.writelines(_format_launch_events(run, launches, layer_times))
        file.writelines(_format_tile_events(tiles, layer_times))
        file.write("\n]}\n")


def _get_tid(pid: int, core: int) -> int:
    """Unique over all processes, as on a real system: 30005 is core 5 of pid 3."""
    return pid * 10_000 + core


def _format_metadata_events(run: RunData) -> Iterator[str]:
    def format_event(event_name: str, pid: int, tid: int, **args: object) -> str:
        return json.dumps({"ph": "M", "name": event_name, "pid": pid, "tid": tid, "args": args})

    for device in run.selection.devices.tolist():
        pid = device + _FIRST_PID
        yield format_event("process_name", pid, tid=0, name=f"device {device}")
        yield format_event("process_sort_index", pid, tid=0, sort_index=device)
        for core in range(run.workload.deployment.chip.cube_cores):
            tid = _get_tid(pid, core)
            yield format_event("thread_name", pid, tid, name=f"cube core {core}")
            yield format_event("thread_sort_index", pid, tid, sort_index=core)


def _format_tile_events(tiles: pd.DataFrame, layer_times: pd.DataFrame) -> Iterator[str]:
    columns = ("step", "layer", "device", "launch", "expert", "core", "m0", "m1", "n0", "n1")
    starts_ns, ends_ns = _compute_timestamps_ns(tiles, layer_times)
    rows = zip(starts_ns, ends_ns, *(tiles[column].tolist() for column in columns), strict=True)
    for start_ns, end_ns, step, layer, device, launch, expert, core, m0, m1, n0, n1 in rows:
        name = f"{launch} e{expert}" if expert >= 0 else launch
        pid = device + _FIRST_PID
        yield (
            f',\n{{"ph":"X","cat":"tile","name":"{name}","pid":{pid},"tid":{_get_tid(pid, core)},'
            f'"ts":{start_ns / 1e3},"dur":{(end_ns - start_ns) / 1e3},'
            f'"args":{{"step":{step},"layer":{layer},"rows":"{m0}-{m1}","columns":"{n0}-{n1}"}}}}'
        )


def _format_launch_events(run: RunData, launches: pd.DataFrame, layer_times: pd.DataFrame) -> Iterator[str]:
    """A begin and an end event for each launch, dispatch and combine."""
    deployment = run.workload.deployment
    devices = pd.DataFrame({"device": run.selection.devices})
    items = layer_times[layer_times["dispatch_us"] > 0].merge(devices, "cross")
    dispatch_start_us = _sum_launch_times(launches, items, deployment.pre_dispatch_operators)
    combine_end_us = items["time_us"] - _sum_launch_times(launches, items, deployment.post_combine_operators)
    dispatches = items.assign(
        launch="dispatch", start_us=dispatch_start_us, end_us=dispatch_start_us + items["dispatch_us"]
    )
    launches = launches[launches["time_us"] > 0]  # without those that are fused into another
    operators = launches.assign(end_us=launches["start_us"] + launches["time_us"])
    combines = items.assign(
        launch="combine", start_us=combine_end_us - items["combine_us"], end_us=combine_end_us
    )
    # pandas 2 warns if an empty frame is concatenated.
    spans = pd.concat([dispatches, operators, combines], join="inner") if len(items) else operators
    columns = ("step", "layer", "device", "launch")
    starts_ns, ends_ns = _compute_timestamps_ns(spans, layer_times)
    rows = sorted(zip(starts_ns, ends_ns, *(spans[column].tolist() for column in columns), strict=True))
    for span_id, (start_ns, end_ns, step, layer, device, launch) in enumerate(rows):
        pid = device + _FIRST_PID
        fields = (
            f'"cat":"launch","name":"{launch}","id2":{{"local":"{span_id:#x}"}},'
            f'"pid":{pid},"tid":{_get_tid(pid, core=0)}'
        )
        yield f',\n{{"ph":"b",{fields},"ts":{start_ns / 1e3},"args":{{"step":{step},"layer":{layer}}}}}'
        yield f',\n{{"ph":"e",{fields},"ts":{end_ns / 1e3}}}'


def _sum_launch_times(
    launches: pd.DataFrame, items: pd.DataFrame, operators: tuple[Operator, ...]
) -> FloatArray:
    """[items]: the microseconds of each item's launches of `operators`."""
    keys = ["step", "layer", "device"]
    selected = launches[launches["launch"].isin([operator.name for operator in operators])]
    time_us = selected.groupby(keys)["time_us"].sum()
    return time_us.reindex(pd.MultiIndex.from_frame(items[keys]), fill_value=0.0).to_numpy()


def _compute_timestamps_ns(events: pd.DataFrame, layer_times: pd.DataFrame) -> tuple[list[int], list[int]]:
    """Absolute start and end times in integer nanoseconds, so that Perfetto's rounding causes no overlap."""
    keys = ["step", "layer"]
    layer_start_us = events[keys].merge(layer_times, "left", on=keys)["layer_start_us"].to_numpy()

    def convert_column(column: str) -> list[int]:
        time_ns = (layer_start_us + events[column].to_numpy()) * 1e3
        # Rounding twice keeps an end equal to the next start when they differ only in their last bits.
        timestamps: list[int] = np.rint(np.round(time_ns, 2)).astype(np.int64).tolist()
        return timestamps

    return convert_column("start_us"), convert_column("end_us")
