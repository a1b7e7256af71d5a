import csv

import pytest

from aicore_kernels.schedule.strips import select_base_tile
from tests.kernels.schedule.cases import build_kernel


@pytest.mark.parametrize(
    ("n", "m", "options", "expected"),
    [
        (4096, 256, {}, (128, 256, 128, 1024)),  # decode widening
        (4096, 257, {}, (128, 256, 128, 256)),  # more than 32 rows per expert
        (4096, 256, {"weight_nz": False}, (128, 256, 128, 256)),
        (4096, 256, {"out_format": "int8"}, (128, 256, 128, 256)),
        (1536, 40, {}, (48, 256, 128, 512)),  # 8 x 3 tiles are exactly one wave
        (1536, 40, {"weight_transposed": True}, (48, 256, 128, 256)),
        (1000, 1600, {"tokens_per_expert": 200}, (256, 128, 128, 128)),
        (2048, 800, {"tokens_per_expert": 100, "out_format": "int32"}, (256, 128, 128, 128)),
        (3072, 800, {"tokens_per_expert": 100}, (128, 256, 128, 1024)),
    ],
)
def test_910b_tile_depends_on_decode_widening_and_tuning(n, m, options, expected):
    kernel = build_kernel("910b", core_count=24, n=n, k=7168, **{"weight_nz": True} | options)
    assert select_base_tile(kernel, m, entry_count=8) == expected


def test_950_base_tiles_match_vendor_unit_tests(data_directory):
    with (data_directory / "operator-cases/ascend950_base_tiles.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) >= 22
    for row in rows:
        case = {key: int(value) if value.isdigit() else value for key, value in row.items()}
        kernel = build_kernel(
            "fp4" if case["fp4"] else case["mode"],
            core_count=case["cores"],
            n=case["n"],
            k=case["k"],
            weight_transposed=bool(case["trans_w"]),
            weight_nz=case["weight_format"] == "NZ",
            split_k=bool(case["split_k"]),
        )
        tile = select_base_tile(kernel, case["m"], entry_count=case["groups"])
        assert (tile.m, tile.n, tile.k) == (case["base_m"], case["base_n"], case["base_k"])
