"""The vendor's schedules written out tile by tile in plain Python. Shares no code with the scheduler."""

from math import lcm
from typing import NamedTuple


class Grid(NamedTuple):
    """The [m, n] output of one entry, divided into tiles."""

    m: int
    n: int
    tile_height: int
    tile_width: int

    @property
    def row_count(self):
        return ceil_div(self.m, self.tile_height)

    @property
    def column_count(self):
        return ceil_div(self.n, self.tile_width)

    @property
    def tile_count(self):
        return self.row_count * self.column_count

    def get_bounds(self, tile_row, tile_column):
        """(m0, m1, n0, n1)"""
        m0 = tile_row * self.tile_height
        n0 = tile_column * self.tile_width
        return m0, min(self.m, m0 + self.tile_height), n0, min(self.n, n0 + self.tile_width)


def ceil_div(dividend, divisor):
    return -(-dividend // divisor)


def round_up(value, multiple):
    return ceil_div(value, multiple) * multiple


def get_family(kernel):
    return "910b" if kernel.arch == "910b" else {"block": "gb", "mx": "mx"}.get(kernel.scaling, "plain")


def get_c0(kernel):
    return 64 if kernel.activation_format in ("e2m1", "e1m2") else 32


def select_reference_tile_shape(kernel, m, entry_count):
    """baseM, baseN and singleN."""
    if kernel.tile:
        height, width = kernel.tile
        return height, width, width
    if kernel.arch == "910b":
        return select_tile_shape_910b(kernel, m, entry_count)
    base_m = round_up(min(m, 256), get_c0(kernel) if kernel.split_k else 16)
    if get_family(kernel) == "gb":
        base_n = 128 if kernel.n <= 128 or base_m > 128 else 256
    else:
        base_n = round_up(min(kernel.n, 256), 16 if kernel.weight_transposed else get_c0(kernel))
    return base_m, base_n, base_n


def select_tile_shape_910b(kernel, m, entry_count):
    n = kernel.n
    core_count = kernel.core_count
    expected_rows = kernel.tokens_per_expert
    base_m, base_n = min(128, round_up(m, 16)), 256
    is_special_shape = kernel.out_format == "int32" and n == 2048 and kernel.k in (7168, 7680)
    if 128 < expected_rows <= 256 or (is_special_shape and 0 < expected_rows <= 128):
        base_m, base_n = min(256, round_up(m, 16)), 128
    single_n = base_n
    may_widen = kernel.weight_nz and kernel.out_format in ("fp16", "bf16")

    def count_last_wave_tiles(width):
        return entry_count * ceil_div(n, width) % core_count

    def count_tuned_tiles(width):
        return ceil_div(expected_rows, base_m) * ceil_div(n, width) * entry_count

    if may_widen and m <= 32 * entry_count and entry_count * ceil_div(n, base_n) > core_count:
        if n >= 2048:
            single_n = 1024
        elif not kernel.weight_transposed:
            for width in range(1024, base_n, -base_n):
                if count_last_wave_tiles(width) == 0:
                    single_n = width
                    break
                gain = count_last_wave_tiles(width) - count_last_wave_tiles(single_n)
                if gain > 0 or (gain == 0 and n % width == 0):
                    single_n = width
    if may_widen and expected_rows and n >= base_n and count_tuned_tiles(base_n) > core_count:
        for column_count in range(1, core_count + 1):
            width = ceil_div(n, column_count)
            tile_count = count_tuned_tiles(width)
            if (width == n or width % base_n == 0) and tile_count / round_up(tile_count, core_count) >= 0.95:
                single_n = single_n if width == base_n else width
                break
    return base_m, base_n, single_n


def locate_tile_950(grid, tile_index):
    last_band = max(grid.row_count // 4, 1) - 1
    band = min(tile_index // (4 * grid.column_count), last_band)
    band_height = grid.row_count - 4 * last_band if band == last_band else 4
    index_in_band = tile_index - 4 * band * grid.column_count
    column = index_in_band // band_height % grid.column_count
    if band % 2:
        column = grid.column_count - 1 - column
    return 4 * band + index_in_band % band_height, column


def locate_tile_910b(grid, tile_index):
    if grid.row_count <= 5:
        return divmod(tile_index, grid.column_count)
    band, index_in_band = divmod(tile_index, 8 * grid.column_count)
    height = min(8, grid.row_count - 8 * band)
    block, index_in_block = divmod(index_in_band, 8 * height)
    width = min(8, grid.column_count - 8 * block)
    column_in_block = (index_in_block + index_in_block // lcm(height, width)) % width
    return 8 * band + index_in_block % height, 8 * block + column_in_block


def get_tail_split_rule(kernel):
    """(granularity_m, granularity_n, alignment_m, alignment_n)"""
    weight_layout = "NK" if kernel.weight_transposed else "KN"
    return {
        ("plain", "KN"): (16, 128, 1, 128),
        ("plain", "NK"): (16, 16, 1, 16 if kernel.weight_nz else 1),
        ("plain", "split-K"): (128, 128, 128, 128),
        ("mx", "KN"): (1, 16, 1, get_c0(kernel)),
        ("mx", "NK"): (1, 16, 1, 16),
        ("mx", "split-K"): (16, 16, 128, 128),
    }[get_family(kernel), "split-K" if kernel.split_k else weight_layout]


def split_tail(kernel, grid, busy_core_count):
    """The number of the entry's last tiles that are split, and their pieces as (core, bounds, redundant)."""
    is_mx = get_family(kernel) == "mx"
    granularity_m, granularity_n, alignment_m, alignment_n = get_tail_split_rule(kernel)
    split_count = min(busy_core_count, grid.tile_count)
    first_core = busy_core_count - split_count
    if is_mx:
        max_piece_count = (kernel.core_count - first_core) // split_count
    else:
        max_piece_count = kernel.core_count // busy_core_count
    m0, m1, n0, n1 = grid.get_bounds(grid.row_count - 1, grid.column_count - 1)
    piece_row_count = min(ceil_div(m1 - m0, granularity_m), max_piece_count)
    piece_column_count = min(ceil_div(n1 - n0, granularity_n), max_piece_count)
    while piece_row_count * piece_column_count > max_piece_count:
        if piece_row_count >= piece_column_count:
            piece_row_count -= 1
        else:
            piece_column_count -= 1
    piece_count = piece_row_count * piece_column_count
    if piece_count == 1:
        return 0, []

    first_piece_core = first_core if is_mx else first_core * piece_count
    assignments = [
        (core, (core // piece_count - first_core) % 2**64, 1) for core in range(first_core, first_piece_core)
    ]
    assignments += [
        (first_piece_core + index, grid.tile_count - split_count + index // piece_count, 0)
        for index in range(split_count * piece_count)
    ]
    pieces = []
    for core, tile_index, redundant in assignments:
        m0, m1, n0, n1 = grid.get_bounds(*locate_tile_950(grid, tile_index))
        height = round_up(ceil_div(m1 - m0, piece_row_count), alignment_m)
        width = round_up(ceil_div(n1 - n0, piece_column_count), alignment_n)
        top = m0 + core % piece_count % piece_row_count * height
        left = n0 + core % piece_count // piece_row_count * width
        if top < m1 and left < n1:
            pieces.append((core, (top, min(top + height, m1), left, min(left + width, n1)), redundant))
    return split_count, pieces


def schedule_reference_tiles(kernel, expert_ids, sizes, m):
    """Rows of [entry, core, order, m0, m1, n0, n1, redundant], sorted by core and order."""
    family = get_family(kernel)
    core_count = kernel.core_count
    locate_tile = locate_tile_910b if family == "910b" else locate_tile_950
    tiles_by_core = [[] for _ in range(core_count)]
    first_core = 0
    for entry, size in enumerate(sizes):
        if size == 0:
            continue
        height, _, width = select_reference_tile_shape(kernel, m, len(sizes))
        entry_m = m if kernel.split_k else size
        if family == "mx" and not kernel.split_k:
            height = round_up(ceil_div(entry_m, ceil_div(entry_m, height)), 16)
        grid = Grid(entry_m, kernel.n, height, width)

        busy_core_count = (first_core + grid.tile_count - 1) % core_count + 1
        is_tail_entry = {"mx": entry, "plain": expert_ids[entry]}.get(family) == len(sizes) - 1
        split_count, pieces = 0, []
        if is_tail_entry and busy_core_count <= core_count // 2:
            split_count, pieces = split_tail(kernel, grid, busy_core_count)
        for tile_index in range(grid.tile_count - split_count):
            bounds = grid.get_bounds(*locate_tile(grid, tile_index))
            tiles_by_core[(first_core + tile_index) % core_count].append((entry, bounds, 0))
        for core, bounds, redundant in pieces:
            tiles_by_core[core].append((entry, bounds, redundant))
        first_core = busy_core_count % core_count
    return [
        [entry, core, order, *bounds, redundant]
        for core, core_tiles in enumerate(tiles_by_core)
        for order, (entry, bounds, redundant) in enumerate(core_tiles)
    ]
