"""Which core computes which tile of a grouped matmul, and in what order."""

from aicore_kernels.schedule.tiles import TILE_COLUMNS, schedule_tiles

__all__ = ["TILE_COLUMNS", "schedule_tiles"]
