import io

import pandas as pd
import pytest

import moe_runner
from aicore_kernels.modes import QUANT_MODES
from tests.runner.small_runs import select_chip

SHAPE_OPTIONS = ("--n", 384, "--k", 1024)


def test_csv_lists_tiles_by_core_and_order(cli):
    result = cli("schedule", "--group-list", "300,0,40", *SHAPE_OPTIONS, "--cores", 4, "--format", "csv")
    assert result.stdout.splitlines()[:4] == [
        "entry,core,order,m0,m1,n0,n1,redundant",
        "0,0,0,0,256,0,128,0",
        "0,0,1,0,256,256,384,0",
        "2,0,2,0,40,256,384,0",
    ]


def test_cumulative_group_list_gives_the_same_schedule_as_sizes(cli):
    command = ("schedule", *SHAPE_OPTIONS, "--cores", 4, "--format", "csv")
    expected = cli(*command, "--group-list", "300,0,40")
    assert expected.exit_code == 0
    assert cli(*command, "--group-list", "300,300,340", "--group-list-type", 0) == expected


@pytest.mark.parametrize("quant", QUANT_MODES)
def test_tiles_cover_the_output_in_every_mode(cli, quant):
    result = cli(
        "schedule",
        "--group-list",
        "300,0,40",
        *SHAPE_OPTIONS,
        "--quant",
        quant,
        "--chip",
        select_chip(quant),
        "--format",
        "csv",
    )
    tiles = pd.read_csv(io.StringIO(result.stdout)).query("redundant == 0")
    assert ((tiles.m1 - tiles.m0) * (tiles.n1 - tiles.n0)).sum() == 340 * 384
    assert ("assumption" in result.stderr) == (quant in ("bf16", "w4a8", "w4a8-mx"))


def test_capacity_sets_the_tile_size():
    assert moe_runner.schedule([5, 6], 512, 256).base_tile[:2] == (16, 256)
    assert moe_runner.schedule([5, 6], 512, 256, capacity=4096).base_tile[:2] == (256, 128)


def test_picture_reports_padded_rows_and_padding_time_separately(cli):
    stdout = cli("schedule", "--group-list", "1,127,128,129", *SHAPE_OPTIONS).stdout
    assert "385 rows become 416 (31 wasted); wasted cube time" in stdout
    assert "Idle cores: 12-31" in stdout
    assert "entry   3 rows     0-129   9 10 11" in stdout


def test_picture_shows_redundant_tiles_and_gain_over_vendor_schedule(cli):
    command = ("schedule", "--group-list", "300,40", "--n", 256, "--k", 1024, "--cores", 8, "--quant", "w8a8")
    assert "core   2 |***" in cli(*command, "--weight-layout", "NK").stdout
    assert "gain +" in cli(*command, "--scheduler", "balanced").stdout


def test_empty_group_list_leaves_every_core_idle(cli):
    result = cli("schedule", "--group-list", "0,0", *SHAPE_OPTIONS)
    assert result.exit_code == 0
    assert "Idle cores: 0-31" in result.stdout


def test_split_k_divides_zero_fill_among_cores(cli):
    stdout = cli("schedule", "--group-list", "128,0,64", *SHAPE_OPTIONS, "--split-k", 10, "--cores", 4).stdout
    assert "K=0 in entries 1: cores 0-3 zero up to 960 elements each" in stdout


def test_sparse_list_that_the_vendor_mishandles_prints_a_note(cli):
    result = cli(
        "schedule", "--group-list", "2:64,0:32", "--group-list-type", 2, *SHAPE_OPTIONS, "--format", "csv"
    )
    assert "a device would differ" in result.stderr
    assert pd.read_csv(io.StringIO(result.stdout)).groupby("entry").m1.max().tolist() == [64, 32]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--group-list 3,2,8 --group-list-type 0", "group_list[1]=2"),
        ("--group-list 3,-2", "negative"),
        ("--chip 910b2 --quant mxfp8", "not a mode of chip 910b2"),
        ("--tile 512x256", "L0C"),
        ("--capacity 4", "--capacity 4"),
        ("--cores 0", "--cores 0"),
        ("--n 0", "n=0"),
        ("--tuning-config 4", "no effect on a 950"),
        ("--split-k 16 --quant w8a8", "no split-K kernel"),
        ("--split-k 16 --group-list 1000,1000", "more than --k 1024"),
        ("--quant mxfp4 --k 127", "even"),
        ("--weight-layout KN-NZ", "cannot be NZ"),
        ("--weight-layout MK", "--weight-layout 'MK' is unknown"),
        ("--out-dtype int4", "--out-dtype 'int4' is unknown"),
        ("--out-dtype int8", "not an output of fp8-block"),
        ("--format xml", "--format 'xml' is unknown"),
    ],
)
def test_invalid_option_exits_with_2(cli, options, message):
    result = cli("schedule", "--group-list", "5,6", *SHAPE_OPTIONS, *options.split())
    assert result.exit_code == 2
    assert result.stdout == ""
    assert message in result.stderr
