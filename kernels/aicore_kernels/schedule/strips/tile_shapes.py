"""The tile shape of a launch. It depends on the shapes of the operands, not on the group list's values."""

from typing import NamedTuple

from aicore_kernels.jit import cached_jit
from aicore_kernels.schedule.kernel import (
    CUBE_BLOCK_SIZE,
    FAMILY_910B,
    FAMILY_GB,
    FAMILY_PLAIN,
    Kernel,
    TilingRules,
)
from aicore_kernels.schedule.strips.arithmetic import ceil_div, round_up
from moe_common import arrays


class BaseTile(NamedTuple):
    m: int
    n: int
    k: int
    assigned_width: int
    """Columns assigned to a core at a time. On the 910B it may exceed `n`, the columns that fit in L0C."""


def select_base_tile(kernel: Kernel, m: int, entry_count: int) -> BaseTile:
    """The tile for an x of `m` rows, padding included."""
    rules = kernel.tiling_rules
    if rules.family in (FAMILY_GB, FAMILY_910B):
        base_k = 128
    elif rules.family == FAMILY_PLAIN:
        base_k = arrays.round_up(min(kernel.k, 128), 32)
    else:
        base_k = arrays.round_up(min(kernel.k, 4 * rules.c0), 64)
    base_m, base_n, width = select_tile_shape(rules, m, entry_count)
    return BaseTile(base_m, base_n, base_k, width)


@cached_jit()
def select_tile_shape(rules: TilingRules, m: int, entry_count: int) -> tuple[int, int, int]:
    """`m`, `n` and `assigned_width` of the `BaseTile`: the vendor's baseM, baseN and singleN."""
    m = max(m, 1)
    if rules.tile_m:
        return rules.tile_m, rules.tile_n, rules.tile_n
    if rules.is_dense:
        return _select_dense_tile_shape(rules, m)
    if rules.family == FAMILY_910B:
        base_m, base_n, width = _select_tile_shape_910b(rules, m, entry_count)
    else:
        base_m, base_n, width = _select_tile_shape_950(rules, m)
    if rules.is_balanced:
        # This scheduler splits tiles along N only, so a launch with few columns needs more tile rows.
        while base_m > 32 and 2 * ceil_div(m, base_m) * ceil_div(rules.n, 128) <= rules.core_count:
            base_m = round_up(base_m // 2, CUBE_BLOCK_SIZE)
    return base_m, base_n, width


@cached_jit()
def estimate_tile_cost(height: int, width: int) -> int:
    """A chip-independent cost: the tile's padded area, or the cost of its loads if that is larger."""
    padded_height = round_up(height, CUBE_BLOCK_SIZE)
    padded_width = round_up(width, CUBE_BLOCK_SIZE)
    return max(padded_height * padded_width, 80 * (padded_height + padded_width))


@cached_jit()
def _select_tile_shape_950(rules: TilingRules, m: int) -> tuple[int, int, int]:
    base_m = round_up(min(m, 256), rules.c0 if rules.split_k else CUBE_BLOCK_SIZE)
    if rules.family == FAMILY_GB:
        base_n = 128 if rules.n <= 128 or base_m > 128 else 256
    else:
        base_n = round_up(min(rules.n, 256), CUBE_BLOCK_SIZE if rules.weight_transposed else rules.c0)
    return base_m, base_n, base_n


@cached_jit()
def _select_tile_shape_910b(rules: TilingRules, m: int, entry_count: int) -> tuple[int, int, int]:
    is_special_shape = rules.out_bits == 32 and rules.n == 2048 and rules.k in (7168, 7680)
    if 128 < rules.tokens_per_expert <= 256 or (is_special_shape and 0 < rules.tokens_per_expert <= 128):
        max_base_m, base_n = 256, 128
    else:
        max_base_m, base_n = 128, 256
    base_m = min(max_base_m, round_up(m, CUBE_BLOCK_SIZE))
    if rules.out_bits != 16 or not rules.weight_nz:
        return base_m, base_n, base_n

    tuned_tile_rows = ceil_div(rules.tokens_per_expert, base_m) * entry_count
    width = _select_tuned_width(rules, base_n, tuned_tile_rows)
    if width == base_n and m <= 32 * entry_count:
        width = _select_decode_width(rules, base_n, entry_count)
    return base_m, base_n, width


@cached_jit()
def _select_tuned_width(rules: TilingRules, base_n: int, tile_row_count: int) -> int:
    """The largest width at which the tiles expected from `tuning_config` occupy 95% of their waves."""
    n, core_count = rules.n, rules.core_count
    if n < base_n or tile_row_count * ceil_div(n, base_n) <= core_count:
        return base_n
    for tile_column_count in range(1, core_count + 1):
        width = ceil_div(n, tile_column_count)
        tile_count = tile_row_count * ceil_div(n, width)
        if (width == n or width % base_n == 0) and 20 * tile_count >= 19 * round_up(tile_count, core_count):
            return width
    return base_n


@cached_jit()
def _select_decode_width(rules: TilingRules, base_n: int, entry_count: int) -> int:
    """A width of up to 1,024 if there is more than one wave, chosen for the occupancy of the last wave."""
    n, core_count = rules.n, rules.core_count
    if entry_count * ceil_div(n, base_n) <= core_count:
        return base_n
    if n >= 2048:
        return 1024
    if rules.weight_transposed:
        return base_n
    best_width = base_n
    best_remainder = entry_count * ceil_div(n, base_n) % core_count
    for width in range(1024, base_n, -base_n):
        remainder = entry_count * ceil_div(n, width) % core_count
        if remainder == 0:
            return width
        if remainder > best_remainder or (remainder == best_remainder and n % width == 0):
            best_width, best_remainder = width, remainder
    return best_width


@cached_jit()
def _select_dense_tile_shape(rules: TilingRules, m: int) -> tuple[int, int, int]:
    """The lowest-cost shape that fits in L0C. An assumption: the dense kernels' rule is not emulated."""
    is_910b = rules.family == FAMILY_910B
    max_area = 128 * 256 if is_910b else 256 * 256
    max_heights = (128, 256, 64) if is_910b else (256, 128, 64)
    best_cost, best_height, best_width = 2**62, 0, 0
    for max_height in max_heights:
        height = round_up(ceil_div(m, ceil_div(m, max_height)), CUBE_BLOCK_SIZE)
        for width in range(256, 0, -CUBE_BLOCK_SIZE):
            if is_910b and width & (width - 1):  # powers of two fit the 910B's measured times best
                continue
            wave_count = ceil_div(ceil_div(m, height) * ceil_div(rules.n, width), rules.core_count)
            cost = wave_count * estimate_tile_cost(height, min(width, rules.n))
            if cost < best_cost and height * width <= max_area:
                best_cost, best_height, best_width = cost, height, width
    return best_height, best_width, best_width
