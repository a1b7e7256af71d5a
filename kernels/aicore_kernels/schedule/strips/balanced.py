"""The balanced scheduler: longest-processing-time-first assignment of tiles to cores."""

import numpy as np

from aicore_kernels.jit import cached_jit
from aicore_kernels.schedule.kernel import TilingRules
from aicore_kernels.schedule.strips.arithmetic import INT64_ZERO, ceil_div, round_up
from aicore_kernels.schedule.strips.table import COLUMNS, COUNT, ENTRY, M0, N0, N_STEP, ROWS, append_strip
from aicore_kernels.schedule.strips.tile_shapes import estimate_tile_cost
from moe_common.arrays import IntArray


@cached_jit()
def assign_longest_first(rules: TilingRules, sizes: IntArray, strips: IntArray, strip_count: int) -> int:
    """Reassign the tiles of `strips[:strip_count]` in place, and return the new strip count.

    In order of decreasing cost, each tile goes to the least loaded core. A tile of the last two waves that
    would raise that core's load above the mean is split along N.
    """
    core_count = rules.core_count
    # Row-major (K, N) weights are read in 128-byte lines, as in the vendor's tail split.
    alignment_n = rules.c0 if rules.weight_transposed or rules.weight_nz else 128
    k_factors = sizes if rules.split_k else np.ones_like(sizes)
    source = strips[:strip_count].copy()
    tile_costs = np.empty(strip_count, np.int64)
    remaining_tile_count = total_cost = 0
    for strip in range(strip_count):
        k_factor = k_factors[source[strip, ENTRY]]
        tile_costs[strip] = k_factor * estimate_tile_cost(source[strip, ROWS], source[strip, COLUMNS])
        remaining_tile_count += source[strip, COUNT]
        total_cost += source[strip, COUNT] * tile_costs[strip]
    mean_load = ceil_div(total_cost, core_count)

    loads = np.zeros(core_count, np.int64)
    tile_counts = np.zeros(core_count, np.int64)
    core_queue = np.arange(core_count)  # a ring buffer that starts at `head`, in order of increasing load
    head = 0
    strip_count = INT64_ZERO
    for strip in np.argsort(-tile_costs, kind="mergesort"):
        entry, m0, height = source[strip, ENTRY], source[strip, M0], source[strip, ROWS]
        k_factor = k_factors[entry]
        for tile in range(source[strip, COUNT]):
            n0 = source[strip, N0] + tile * source[strip, N_STEP]
            remaining_width = source[strip, COLUMNS]
            while remaining_width:
                core = core_queue[head]
                width = remaining_width
                cost = k_factor * estimate_tile_cost(height, width)
                if remaining_tile_count <= 2 * core_count and loads[core] + cost > mean_load:
                    fitting_width = max(width * (mean_load - loads[core]) // cost, 1)
                    width = min(width, round_up(fitting_width, alignment_n))
                    total_cost -= cost
                    cost = k_factor * estimate_tile_cost(height, width)
                    total_cost += cost
                    if width < remaining_width:  # two pieces cost more than the tile, since each reads x
                        total_cost += k_factor * estimate_tile_cost(height, remaining_width - width)
                    mean_load = ceil_div(total_cost, core_count)
                position = tile_counts[core] * core_count + core
                strip_count = append_strip(strips, strip_count, entry, m0, height, n0, width, position)
                n0 += width
                remaining_width -= width
                loads[core] += cost
                tile_counts[core] += 1
                # Advancing `head` makes its slot the end of the queue; insert `core` in order from there.
                slot = head
                head = head + 1 if head + 1 < core_count else 0
                while slot != head and loads[core_queue[slot - 1]] > loads[core]:
                    core_queue[slot] = core_queue[slot - 1]
                    slot = slot - 1 if slot else core_count - 1
                core_queue[slot] = core
            remaining_tile_count -= 1
    return strip_count
