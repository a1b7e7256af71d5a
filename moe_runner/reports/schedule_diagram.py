"""A terminal diagram of one scheduled matmul launch."""

import numpy as np
from rich.text import Text

from moe_common.formatting import format_ranges
from moe_runner.console import escape_control_characters
from moe_runner.timing.scheduled_matmul import ScheduledMatmul

TIMELINE_WIDTH = 48
"""In characters."""
MAX_MAP_ROWS = 24
MAX_MAP_COLUMNS = 32

_ENTRY_SYMBOLS = "0123456789abcdefghijklmnopqrstuvwxyz"
_ENTRY_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")


def draw_launch(launch: ScheduledMatmul) -> Text:
    sections = [
        Text(_format_header(launch)),
        _draw_core_timelines(launch),
        _draw_tile_map(launch),
        Text("\n".join([*_describe_schedule(launch), *_describe_times(launch)])),
    ]
    return Text("\n\n").join(section for section in sections if section)


def _format_header(launch: ScheduledMatmul) -> str:
    kernel = launch.kernel
    base_tile = launch.base_tile
    shape = f"M={launch.m}, N={kernel.n}, K={kernel.k}"
    if kernel.split_k:
        shape = f"split-K, {shape}"
    tile_shape = f"{base_tile.m}x{base_tile.n}x{base_tile.k}"
    if base_tile.assigned_width != base_tile.n:
        tile_shape += f", assigned {base_tile.assigned_width} wide"
    return (
        f"{escape_control_characters(launch.chip.name)}, {launch.quant} ({kernel.family} kernel), "
        f"{kernel.core_count} cores, {shape}\n"
        f"{len(launch.tiles)} tiles, base {tile_shape}, {kernel.scheduler} scheduler"
    )


def _draw_core_timelines(launch: ScheduledMatmul) -> Text:
    """A line for each core that has tiles. The axis is modelled time, or tile order for split-K."""
    tiles, times = launch.tiles, launch.times
    if tiles.empty:
        return Text()
    tile_ends = times.end_us - times.work_start_us if times else tiles["order"].to_numpy() + 1.0
    sample_points = (np.arange(TIMELINE_WIDTH) + 0.5) * tile_ends.max() / TIMELINE_WIDTH
    axis_name = "modelled time" if times else "execution order"
    text = Text(f"Each core along {axis_name}: a tile shows its entry, * is redundant work, . is idle")
    for core, core_tiles in tiles.groupby("core"):
        core_tile_ends = tile_ends[core_tiles.index]
        entries = core_tiles["entry"].to_numpy()
        is_redundant = core_tiles["redundant"].to_numpy()
        text.append(f"\ncore {core!s:>3} |")
        for tile_index in np.searchsorted(core_tile_ends, sample_points):
            if tile_index == len(core_tiles):
                text.append(".", "dim")
                continue
            entry = entries[tile_index]
            symbol = "*" if is_redundant[tile_index] else _ENTRY_SYMBOLS[entry % len(_ENTRY_SYMBOLS)]
            colour = _ENTRY_COLOURS[entry % len(_ENTRY_COLOURS)]
            text.append(symbol, f"{colour} reverse" if tile_index % 2 else colour)
        text.append(f"| {len(core_tiles):3} {'tiles' if len(core_tiles) > 1 else 'tile '}")
        if times:
            text.append(f" {core_tile_ends[-1] / tile_ends.max():4.0%} busy")
    return text


def _draw_tile_map(launch: ScheduledMatmul) -> Text:
    """The output matrix, with the core that owns each tile."""
    tiles = launch.tiles[launch.tiles["redundant"] == 0].sort_values("n0")
    if tiles.empty:
        return Text()
    row_cores = tiles.groupby(["entry", "m0", "m1"])["core"]
    if row_cores.ngroups > MAX_MAP_ROWS or row_cores.size().max() > MAX_MAP_COLUMNS:
        return Text("Too many tiles for a map of the output; --format csv lists them")
    lines = ["The core of each tile, columns from left to right"]
    for entry, m0, m1, cores in row_cores.agg(list).reset_index().itertuples(index=False):
        row_range = f"{m0}-{m1}"
        lines.append(f"entry {entry:>3} rows {row_range:>9} " + "".join(f" {core:>2}" for core in cores))
    return Text("\n".join(lines))


def _describe_schedule(launch: ScheduledMatmul) -> list[str]:
    lines = [f"Idle cores: {format_ranges(launch.idle_cores, max_ranges=None) or 'none'}"]
    zero_fill = launch.zero_fill_ranges
    if len(zero_fill):
        entries = format_ranges(np.flatnonzero(launch.groups.sizes == 0), max_ranges=None)
        cores = format_ranges(zero_fill["core"], max_ranges=None)
        element_count = zero_fill["end"].iloc[0]
        lines.append(f"K=0 in entries {entries}: cores {cores} zero up to {element_count} elements each")
    if redundant_count := launch.tiles["redundant"].sum():
        lines.append(f"Redundant tiles: {redundant_count} (they repeat what another core computes)")
    return lines


def _describe_times(launch: ScheduledMatmul) -> list[str]:
    times = launch.times
    if times is None:
        return ["The time of split-K launches is not modelled"]
    total_us = times.launch_end_us
    work_us = total_us - times.work_start_us
    launch_us = total_us - work_us
    lines = [f"Modelled time with cold weights: {total_us:.1f} us, of which launch cost {launch_us:.1f} us"]
    if work_us:
        utilization = (times.end_us - times.start_us).sum() / (work_us * launch.kernel.core_count)
        row_count = launch.groups.total_size
        wasted_row_count = launch.padded_row_count - row_count
        lines += [
            f"Core utilization {utilization:.1%}, useful MACs at peak {times.useful_us / total_us:.1%}",
            f"Padding: {row_count} rows become {launch.padded_row_count} ({wasted_row_count} wasted); "
            f"wasted cube time {times.padding_us:.2f} us a core, "
            f"{times.padding_us / total_us:.1%} of the launch",
        ]
    if launch.vendor_us is not None:
        gain = 1 - total_us / launch.vendor_us
        lines.append(f"The vendor's schedule takes {launch.vendor_us:.1f} us: gain {gain:+.1%}")
    return lines
