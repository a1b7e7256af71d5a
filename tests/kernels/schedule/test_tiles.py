from dataclasses import replace

import numpy as np
import pytest

from aicore_kernels.group_list import Groups, read_group_list
from aicore_kernels.schedule import schedule_tiles
from aicore_kernels.schedule.tiles import build_tile_schedule
from moe_common.errors import InputError
from tests.kernels.schedule.cases import FAMILIES, build_kernel, generate_launch
from tests.kernels.schedule.reference import schedule_reference_tiles


def schedule_sizes(kernel, sizes):
    return build_tile_schedule(kernel, Groups.from_sizes(sizes), sum(sizes))


def format_core_tiles(kernel, sizes):
    """Each core's tiles in execution order, as `entry:m0-m1,n0-n1`, followed by `*` if redundant."""
    labels_by_core = [[] for _ in range(kernel.core_count)]
    for tile in schedule_sizes(kernel, sizes):
        label = f"{tile['entry']}:{tile['m0']}-{tile['m1']},{tile['n0']}-{tile['n1']}"
        labels_by_core[tile["core"]].append(f"{label}*" if tile["redundant"] else label)
    return [" ".join(labels) for labels in labels_by_core]


def assert_valid_ranges(starts, ends, size):
    assert (starts >= 0).all()
    assert (starts < ends).all()
    assert (ends <= size).all()


def assert_each_cell_written_once(tiles, m, n):
    assert_valid_ranges(tiles["m0"], tiles["m1"], m)
    assert_valid_ranges(tiles["n0"], tiles["n1"], n)
    # Counting on the grid of the tiles' edges is exact, and that grid is much smaller than the output.
    row_edges = np.unique([0, m, *tiles["m0"], *tiles["m1"]])
    column_edges = np.unique([0, n, *tiles["n0"], *tiles["n1"]])
    write_counts = np.zeros((len(row_edges) - 1, len(column_edges) - 1), int)
    written = tiles[tiles["redundant"] == 0]
    row_ranges = row_edges.searchsorted(np.c_[written["m0"], written["m1"]]).tolist()
    column_ranges = column_edges.searchsorted(np.c_[written["n0"], written["n1"]]).tolist()
    for (top, bottom), (left, right) in zip(row_ranges, column_ranges, strict=True):
        write_counts[top:bottom, left:right] += 1
    assert (write_counts == 1).all()


def assert_valid_schedule(kernel, groups, m):
    tiles = build_tile_schedule(kernel, groups, m)
    for entry, size in enumerate(groups.sizes):
        entry_m = m if kernel.split_k and size > 0 else size
        assert_each_cell_written_once(tiles[tiles["entry"] == entry], entry_m, kernel.n)
    assert np.isin(tiles["core"], range(kernel.core_count)).all()
    expected_orders = [order for tile_count in np.bincount(tiles["core"]) for order in range(tile_count)]
    assert tiles["order"].tolist() == expected_orders


def test_round_robin_continues_across_empty_entry():
    assert format_core_tiles(build_kernel("gb", core_count=4, n=384), [300, 0, 40]) == [
        "0:0-256,0-128 0:0-256,256-384 2:0-40,256-384",
        "0:256-300,0-128 0:256-300,256-384",
        "0:0-256,128-256 2:0-40,0-128",
        "0:256-300,128-256 2:0-40,128-256",
    ]


@pytest.mark.parametrize(
    ("family", "tile_row_count", "expected"),
    [
        ("gb", 9, "00 10 20 30 01 11 21 31 41 51 61 71 81 40 50 60 70 80"),
        ("910b", 6, "00 11 20 31 40 51 01 10 21 30 41 50"),
        ("910b", 3, "00 01 10 11 20 21"),
    ],
    ids=["banded", "diagonal", "row_major"],
)
def test_tile_order_depends_on_family_and_grid(family, tile_row_count, expected):
    tiles = schedule_sizes(build_kernel(family, core_count=1, n=32, tile=(16, 16)), [16 * tile_row_count])
    assert " ".join(f"{tile['m0'] // 16}{tile['n0'] // 16}" for tile in tiles) == expected


def test_plain_tail_split_runs_redundant_pieces_on_skipped_cores():
    kernel = build_kernel("plain", core_count=8, n=256, weight_transposed=True)
    assert format_core_tiles(kernel, [300, 40]) == [
        "0:0-256,0-256",
        "0:256-300,0-256",
        "1:0-40,0-128*",
        "1:0-40,128-256*",
        "1:0-40,0-128",
        "1:0-40,128-256",
        "",
        "",
    ]


def test_mx_equalizes_heights_and_fills_last_wave():
    kernel = build_kernel("mx", core_count=8, n=256, weight_transposed=True)
    assert format_core_tiles(kernel, [300, 40]) == [
        "0:0-160,0-256",
        "0:160-300,0-256",
        "1:0-20,96-192",
        "1:20-40,96-192",
        "1:0-20,192-256",
        "1:20-40,192-256",
        "1:0-20,0-96",
        "1:20-40,0-96",
    ]


@pytest.mark.parametrize("family", ["plain", "mx"])
def test_empty_last_expert_prevents_tail_split(family):
    kernel = build_kernel(family, core_count=8, n=256)
    assert format_core_tiles(kernel, [40, 0]) == ["0:0-40,0-256"] + [""] * 7


@pytest.mark.parametrize("family", FAMILIES)
def test_vendor_schedule_matches_reference_and_covers_each_cell_once(family):
    rng = np.random.default_rng(1)
    for _ in range(250):
        kernel, groups, m = generate_launch(rng, family)
        expected = schedule_reference_tiles(kernel, groups.expert_ids.tolist(), groups.sizes.tolist(), m)
        assert schedule_tiles(kernel, groups, m).tolist() == expected
        assert_valid_schedule(kernel, groups, m)


@pytest.mark.parametrize("overrides", [{"scheduler": "balanced"}, {"dense": True}])
def test_balanced_and_dense_schedules_cover_each_cell_once(overrides):
    rng = np.random.default_rng(2)
    for family in ["gb", "plain", "fp4", "910b"] * 60:
        kernel, groups, m = generate_launch(rng, family)
        assert_valid_schedule(replace(kernel, **overrides), groups, m)


def test_balanced_scheduler_splits_partial_wave_over_idle_cores():
    kernel = build_kernel("gb", core_count=4, n=1280, scheduler="balanced")  # five equal tiles
    tiles = schedule_sizes(kernel, [128])
    columns_per_core = np.bincount(tiles["core"], weights=tiles["n1"] - tiles["n0"])
    assert columns_per_core.tolist() == [384, 384, 256, 256]


def test_balanced_scheduler_assigns_longest_tiles_first():
    kernel = build_kernel("gb", core_count=2, n=128, scheduler="balanced")
    expected = ["1:0-256,0-128 0:0-16,0-128", "3:0-256,0-128 2:0-16,0-128"]
    assert format_core_tiles(kernel, [16, 256, 16, 256]) == expected


@pytest.mark.parametrize(
    ("kernel", "sizes", "m", "message"),
    [
        (build_kernel("gb", core_count=4, n=128), [5, 6], 10, "11 rows but x has 10"),
        (
            build_kernel("910b", core_count=4, n=128, tokens_per_expert=11),
            [5, 5],
            10,
            r"tuning_config\[0\]=11",
        ),
        (build_kernel("gb", core_count=4, n=2**20), [2**30], 2**30, "the limit is 4,194,304"),
    ],
)
def test_invalid_launch_raises(kernel, sizes, m, message):
    with pytest.raises(InputError, match=message):
        schedule_tiles(kernel, read_group_list(sizes, 1), m)
