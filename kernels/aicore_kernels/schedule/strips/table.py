"""The strip table: an int64 array [strips, STRIP_FIELD_COUNT]."""

from aicore_kernels.jit import cached_jit
from moe_common.arrays import IntArray

# A strip has COUNT tiles of ROWS x COLUMNS, from row M0 of group list entry ENTRY.
# Its tile i starts at column N0 + i * N_STEP and has position POSITION + i * STRIDE.
ENTRY, M0, ROWS, N0, COLUMNS, COUNT, N_STEP, POSITION, STRIDE, REDUNDANT = range(10)
STRIP_FIELD_COUNT = 10


@cached_jit(inline="always")
def append_strip(
    strips: IntArray,
    strip_count: int,
    entry: int,
    m0: int,
    height: int,
    n0: int,
    width: int,
    position: int,
    tile_count: int = 1,
    n_step: int = 0,
    stride: int = 0,
    is_redundant: bool = False,
) -> int:
    """Write row `strip_count` of `strips`, and return the new strip count."""
    strips[strip_count, ENTRY] = entry
    strips[strip_count, M0] = m0
    strips[strip_count, ROWS] = height
    strips[strip_count, N0] = n0
    strips[strip_count, COLUMNS] = width
    strips[strip_count, COUNT] = tile_count
    strips[strip_count, N_STEP] = n_step
    strips[strip_count, POSITION] = position
    strips[strip_count, STRIDE] = stride
    strips[strip_count, REDUNDANT] = is_redundant
    return strip_count + 1
