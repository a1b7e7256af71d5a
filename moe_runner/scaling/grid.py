"""The points of a sweep: the Cartesian product of its axes. Points of one *series* differ only in ep."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from moe_common.errors import InputError
from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import resolve_mode
from moe_runner.placement.policies import POLICIES
from moe_runner.scaling.axes import SweepAxes, parse_redundant_count
from moe_runner.scaling.batches import Batch, scale_batch
from moe_workloads.traces.sampling import check_batch

MAX_POINTS = 10_000


@dataclass(frozen=True)
class SweepPoint:
    """Fields are named after the columns of the sweep's table."""

    series: str
    ep: int
    chip: Chip
    quant: str
    batch: Batch | None
    """None is the steps as recorded."""
    placement: str
    redundant: int
    rebalance_every: int
    scaling: str


class _Series(NamedTuple):
    """One value of each of `SweepAxes` other than `ep`."""

    chip: Chip
    quant: str | None
    batch: int | None
    placement: str
    redundant: str
    rebalance_every: int
    scaling: str

    @property
    def is_placement_file(self) -> bool:
        return self.placement not in POLICIES


def build_grid(axes: SweepAxes, default_batch: Batch) -> list[SweepPoint]:
    """All points, by series and then by ep. Weak scaling starts from `default_batch` if the axis has none."""
    series_axes = [getattr(axes, name) for name in _Series._fields]
    point_count = len(axes.ep) * math.prod(map(len, series_axes))
    if point_count > MAX_POINTS:
        raise InputError(
            f"the sweep has {point_count:,} points; give fewer values, for {MAX_POINTS:,} at most"
        )
    points = []
    for series in map(_Series._make, product(*series_axes)):
        # A file determines its redundant count, so it has one series for all values of --redundant.
        if not series.is_placement_file or series.redundant == axes.redundant[0]:
            points += _build_series_points(series, axes, default_batch)
    if len({(point.series, point.ep) for point in points}) < len(points):
        raise InputError("two chips or placement files of the sweep have the same name; rename one")
    return points


def _build_series_points(series: _Series, axes: SweepAxes, default_batch: Batch) -> list[SweepPoint]:
    label = _format_series_label(series, axes)
    points = []
    for device_count in axes.ep:
        batch: Batch | None = series.batch
        if series.scaling == "weak":
            batch = scale_batch(series.batch or default_batch, device_count, axes.ep[0])
        if isinstance(batch, int):
            check_batch(batch, None)
        redundant_count = parse_redundant_count(series.redundant, device_count)
        points.append(
            SweepPoint(
                series=label,
                ep=device_count,
                chip=series.chip,
                quant=series.quant or resolve_mode(series.chip, None).name,
                batch=batch,
                placement=series.placement,
                redundant=0 if series.is_placement_file else redundant_count,
                rebalance_every=series.rebalance_every,
                scaling=series.scaling,
            )
        )
    return points


def _format_series_label(series: _Series, axes: SweepAxes) -> str:
    """The values of the axes that have several, or else the placement's name."""
    period_length = series.rebalance_every
    labels = {
        "chip": series.chip.name,
        "quant": series.quant or "",
        "batch": f"batch {series.batch}",
        "placement": Path(series.placement).name,
        "redundant": "" if series.is_placement_file else f"{series.redundant} redundant",
        "rebalance_every": f"rebalanced every {period_length}" if period_length else "static",
        "scaling": series.scaling,
    }
    varying_labels = [label for name, label in labels.items() if label and len(getattr(axes, name)) > 1]
    return ", ".join(varying_labels) or labels["placement"]
