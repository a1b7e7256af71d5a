"""A run's summary for a terminal of 80 columns."""

import sys
import textwrap
from collections import defaultdict

import pandas as pd
from rich.text import Text

from moe_common.arrays import ceil_div, divide_or_zero
from moe_common.formatting import format_ranges
from moe_runner.console import escape_control_characters
from moe_runner.reports import summary_text
from moe_runner.reports.labels import format_label
from moe_runner.reports.tabular import align_cells
from moe_runner.runs.run_data import RunData
from moe_runner.timing.components import TimeComponent

_LINE_WIDTH = 80
_MAX_PHASE_WIDTH = 16
_BARS_PER_LINE = 4
_BAR_WIDTH = 10
_MAX_BARS = 40
_MAX_LISTED_DEVICE_GROUPS = 3
_MAX_LISTED_LAYERS = 3


def wrap_text(paragraph: str) -> str:
    """Escape control characters, and wrap between words with a hanging indent."""
    return textwrap.fill(
        escape_control_characters(paragraph), _LINE_WIDTH, subsequent_indent="  ", break_on_hyphens=False
    )


def render_summary(run: RunData) -> Text:
    """Styled text, in which no string is parsed as markup."""
    sections = [
        _render_line(summary_text.format_title(run), "bold")
        + _render_line(summary_text.format_subtitle(run))
        + _render_whole_step(run),
        _render_phase_table(run),
        _render_breakdown(run),
        _render_core_utilization(run),
        _render_results(run),
    ]
    text = Text("\n").join(sections)
    text.rstrip()
    return text


def _render_line(content: str, style: str = "") -> Text:
    return Text.assemble((wrap_text(content) + "\n", style))


def _render_whole_step(run: RunData) -> Text:
    if sentence := summary_text.describe_whole_step(run.summary):
        return _render_line(sentence, "bold")
    return Text()


def _render_phase_table(run: RunData) -> Text:
    table = summary_text.build_phase_table(run)
    table["phase"] = table["phase"].map(lambda phase: format_label(phase, _MAX_PHASE_WIDTH))
    header, *rows = align_cells(table, min_width=6)
    text = _render_line(header, "bold")
    for row in rows:
        text += _render_line(row)
    return text + _render_line(summary_text.format_phase_legend(run), "dim")


def _render_breakdown(run: RunData) -> Text:
    """The components of core time in two columns, largest first."""
    breakdown = run.summary["breakdown"]
    time_ms = summary_text.format_ms(run.summary["time_us"])
    components = sorted(TimeComponent, key=lambda component: breakdown[component], reverse=True)
    cells = [f"{breakdown[component]:7.1%} {component.description:<32}" for component in components]
    row_count = ceil_div(len(cells), 2)
    text = _render_line(f"Core time of {time_ms} ms in the MoE layers, modelled", "bold")
    for row in range(row_count):
        text += _render_line("".join(cells[row::row_count]).rstrip())
    return text


def _render_core_utilization(run: RunData) -> Text:
    cores = run.table("cores")
    devices = "the selected devices" if run.filters else "all devices"
    text = _render_line(f"Cube core utilization, over {devices}", "bold") + _render_bars(cores)
    if idle_cores := _describe_idle_cores(cores):
        text += _render_line(f"Idle throughout: {idle_cores}.")
    return text


def _render_bars(cores: pd.DataFrame) -> Text:
    """A utilization bar for each core. With more than `_MAX_BARS` cores, adjacent cores are combined."""
    cores_per_bar = ceil_div(cores["core"].nunique(), _MAX_BARS)
    first_cores = cores["core"] // cores_per_bar * cores_per_bar
    sums = cores.groupby(first_cores)[["busy_us", "matmul_us"]].sum()
    bars = list(divide_or_zero(sums["busy_us"], sums["matmul_us"]).items())
    supports_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    busy_symbol = "\N{FULL BLOCK}" if supports_unicode else "#"
    idle_symbol = "\N{MIDDLE DOT}" if supports_unicode else "."
    row_count = ceil_div(len(bars), _BARS_PER_LINE)
    text = Text()
    for row in range(row_count):
        for core, utilization in bars[row::row_count]:
            busy_width = round(utilization * _BAR_WIDTH)
            text.append(f"{core:4} ")
            text.append(busy_symbol * busy_width, _select_bar_colour(utilization))
            text.append(idle_symbol * (_BAR_WIDTH - busy_width), "dim")
            text.append(f"{utilization:5.0%}")
        text.append("\n")
    return text


def _select_bar_colour(utilization: float) -> str:
    if utilization >= 0.8:
        return "green"
    return "yellow" if utilization >= 0.4 else "red"


def _describe_idle_cores(cores: pd.DataFrame) -> str:
    """The cores without any tile. Devices with the same idle cores are listed together."""
    devices_by_idle_cores = defaultdict(list)
    for device, idle_cores in cores[cores["tiles"] == 0].groupby("device")["core"].agg(tuple).items():
        devices_by_idle_cores[idle_cores].append(device)
    core_count = cores["core"].nunique()
    descriptions: list[str] = []
    for idle_cores, devices in devices_by_idle_cores.items():
        if len(descriptions) == _MAX_LISTED_DEVICE_GROUPS:
            descriptions.append("and more")
            break
        core_list = "all cores" if len(idle_cores) == core_count else f"cores {format_ranges(idle_cores)}"
        noun = "devices" if len(devices) > 1 else "device"
        descriptions.append(f"{core_list} of {noun} {format_ranges(devices)}")
    return "; ".join(descriptions)


def _render_results(run: RunData) -> Text:
    summary = run.summary
    text = _render_line(_describe_worst_layers(run))
    for sentence in summary_text.describe_what_ifs(summary):
        text += _render_line(sentence)
    text += _render_line(summary_text.describe_memory(summary))
    execution_style = "bold red" if summary["mismatches"] else "bold"
    text += _render_line(summary_text.describe_execution(summary), execution_style)
    if measurements := summary_text.describe_measurements(run):
        text += _render_line(measurements)
    return text + _render_line(f"Model error for {summary_text.list_model_errors(summary)[0]}.", "dim")


def _describe_worst_layers(run: RunData) -> str:
    level = "device" if run.settings["ep"] > 1 else "expert"
    imbalances = run.table("layers").set_index("layer")[f"{level}_imbalance"].dropna()
    layers = [
        f"{layer} ({imbalance:.2f})" for layer, imbalance in imbalances.nlargest(_MAX_LISTED_LAYERS).items()
    ]
    return f"Worst layers by {level} imbalance: {', '.join(layers) or 'none has tokens'}."
