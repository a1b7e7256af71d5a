from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import moe_runner
from moe_common.errors import InputError
from moe_runner.chips.chip import load_chip
from tests.runner.timing.cases import make_shape_table


def make_single_measurement(duration_us):
    return make_shape_table(["a3,matmul,int8,4,64,64"]).assign(duration_us=duration_us)


def test_calibrate_recovers_the_constants_of_a_slower_chip(cli):
    preset = load_chip("950pr")
    slower_chip = replace(preset, timing=preset.timing._replace(hbm_efficiency=0.6, grouped_launch_us=12.0))
    shapes = product((256, 1024, 4096), (512, 2048, 7168), (2, 60, 500))
    table = make_shape_table(f"950pr,matmul,int8,{m} {m} {m} {m},{n},{k}" for n, k, m in shapes)
    table["duration_us"] = moe_runner.estimate(table, slower_chip).predicted_us
    pd.concat([table, table.head(2).assign(chip="a3")]).to_csv("measured.csv", index=False)

    result = cli("calibrate", "measured.csv", "--chip", "950pr", "--out", "fitted.toml")
    _, row_count, before_median, _, after_median, _ = result.stdout.splitlines()[-1].split()
    assert int(row_count) == 27
    assert float(before_median) > 25
    assert float(after_median) < 2
    assert "skipped 2 rows of other chips" in result.stderr
    fitted_chip = load_chip("fitted.toml")
    assert fitted_chip.timing.hbm_efficiency == pytest.approx(0.6, rel=0.05)
    assert fitted_chip.timing.grouped_launch_us == pytest.approx(12, rel=0.05)
    assert fitted_chip.timing.fused_launch_us == preset.timing.fused_launch_us  # affects no row
    [validation] = fitted_chip.validation
    assert validation.op == "matmul"
    assert validation.quant == "w8a8"
    assert validation.rows == 27


def test_calibrate_rejects_existing_output_file(cli):
    make_single_measurement(9.0).to_csv("measured.csv", index=False)
    Path("fitted.toml").touch()
    result = cli("calibrate", "measured.csv", "--chip", "a3", "--out", "fitted.toml")
    assert "already exists" in result.stderr


def test_calibrate_rejects_table_without_rows_of_the_chip():
    with pytest.raises(InputError, match="none of 910b2"):
        moe_runner.calibrate(make_single_measurement(9.0), "910b2")


def test_single_shape_is_fitted_without_cross_validation():
    result = moe_runner.calibrate(make_single_measurement(9.0), "a3")
    assert result.chip.validation == ()
    assert result.errors.after_median_percent.isna().all()
    assert "cannot be cross-validated" in result.notes[0]


@pytest.mark.parametrize("duration_us", [0, -1, np.nan, np.inf])
def test_calibrate_rejects_invalid_duration(duration_us):
    with pytest.raises(InputError, match=r"row 1: duration_us .* is not a valid duration"):
        moe_runner.calibrate(make_single_measurement(duration_us), "a3")


@pytest.mark.filterwarnings("ignore:overflow")
def test_calibrate_rejects_duration_whose_relative_error_overflows():
    with pytest.raises(InputError, match="duration_us 1e-320 is not finite"):
        moe_runner.calibrate(make_single_measurement(1e-320), "a3")
