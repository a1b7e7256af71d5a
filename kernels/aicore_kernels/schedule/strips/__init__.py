"""The compiled scheduler. It emits strips: runs of equally sized tiles along one tile row.

The time model reads the strips directly, and `build_tile_schedule` expands the same strips into tiles for
execution. Every tile has a position: it runs on core `position % core_count`, and each core runs its tiles
in order of position.
"""

from aicore_kernels.schedule.strips.planner import (
    check_tile_count,
    plan_strips,
    schedule_launches,
    schedule_strips,
)
from aicore_kernels.schedule.strips.table import (
    COLUMNS,
    COUNT,
    POSITION,
    REDUNDANT,
    ROWS,
    STRIDE,
    STRIP_FIELD_COUNT,
)
from aicore_kernels.schedule.strips.tile_shapes import BaseTile, select_base_tile, select_tile_shape

__all__ = [
    "COLUMNS",
    "COUNT",
    "POSITION",
    "REDUNDANT",
    "ROWS",
    "STRIDE",
    "STRIP_FIELD_COUNT",
    "BaseTile",
    "check_tile_count",
    "plan_strips",
    "schedule_launches",
    "schedule_strips",
    "select_base_tile",
    "select_tile_shape",
]
