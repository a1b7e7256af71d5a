import io
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import moe_runner
from benchmarks import step_model
from moe_runner import InputError
from moe_runner.timing.accuracy import STEP_VALIDATIONS

STEP = {"model": "deepseek-v3", "chip": "a3", "ep": 32, "requests": 256, "routing": "uniform"}


def estimate_rows(*rows, chip=None):
    return moe_runner.estimate_step(pd.DataFrame([STEP | row for row in rows]), chip)


def estimate_ms(*rows, chip=None):
    return estimate_rows(*rows, chip=chip)["predicted_step_ms"].tolist()


@pytest.fixture(scope="module")
def published_steps(data_directory):
    rows = step_model.read_steps(data_directory / "measured")
    jacobian = step_model.compute_jacobian(rows)
    return rows.assign(error=100 * abs(step_model.cross_validate(rows, jacobian, rows.id)))


def test_leave_one_out_error_on_published_steps_is_within_bounds(published_steps):
    assert published_steps["error"].median() <= 5
    assert published_steps["error"].max() <= 15


def test_reported_errors_are_those_of_the_cross_validation(published_steps):
    for key, errors in published_steps.groupby(["chip", "server", "phase"])["error"]:
        assert STEP_VALIDATIONS[key][:3] == pytest.approx(
            (errors.median(), errors.max(), len(errors)), abs=0.6
        )


def test_presets_match_published_steps_which_all_fit_in_memory(data_directory):
    table = moe_runner.estimate_step(data_directory / "measured/steps.csv")
    errors = abs(table["predicted_step_ms"] / table["measured_step_ms"] - 1)
    assert errors.median() < 0.03
    assert errors.max() < 0.11
    assert table.attrs["notes"] == ()


def test_command_prints_the_rows_as_typed_with_two_more_columns(cli):
    Path("steps.csv").write_text(
        "\ufeffID;Model;Chip;EP;Requests;Context\r\n007;DeepSeek-V3;A3;32;256.0;\r\n"
    )
    result = cli("estimate-step", "steps.csv")
    [row] = pd.read_csv(io.StringIO(result.stdout), dtype={"ID": str}).to_dict("records")
    assert list(row) == [
        "ID",
        "Model",
        "Chip",
        "EP",
        "Requests",
        "Context",
        "predicted_step_ms",
        "memory_gib",
    ]
    assert row["ID"] == "007"
    assert [row["predicted_step_ms"]] == estimate_ms(
        {"routing": "contiguous", "context": 4096, "server": "vllm-ascend"}
    )


@pytest.mark.parametrize(
    ("faster", "slower"),
    [
        ({"context": 1024}, {"context": 32_768}),
        ({"draft_tokens": 0}, {"draft_tokens": 1}),
        ({"scope": "layers"}, {"scope": "step"}),
        ({"overlap": "multi_stream"}, {"overlap": "none"}),
        (
            {"overlap": "none"},
            {"overlap": "microbatch"},
        ),  # in a small decode batch, it reads the weights twice
        (
            {"phase": "prefill", "requests": 96, "context": 1024, "overlap": "microbatch"},
            {"phase": "prefill", "requests": 96, "context": 1024},
        ),
        ({"routing": "eplb", "requests": 4096}, {"routing": "contiguous", "requests": 4096}),
        ({"attention_tp": 4, "requests": 8}, {"attention_tp": 1, "requests": 8}),
        ({"notes": "anything; lm_head_tp=8"}, {}),
        ({"notes": "o_proj_tp=4"}, {}),
        ({"model": "qwen3-30b-a3b", "kv_quant": "int8"}, {"model": "qwen3-30b-a3b"}),
        ({"ep": 288, "shared_expert_devices": 32, "requests": 288}, {"ep": 256}),
    ],
)
def test_each_setting_changes_the_step_in_its_direction(faster, slower):
    faster_ms, slower_ms = estimate_ms(faster, slower)
    assert faster_ms < slower_ms


def test_uncovered_model_and_exceeded_memory_have_warnings(tmp_path):
    model_path = tmp_path / "mine.toml"
    model_path.write_text("experts=32\ntop_k=2\nhidden=64\nexpert_width=64\nlayers=2\nkv_heads=1\nkv_dim=64")
    table = estimate_rows({"model": model_path}, {"ep": 8})
    assert table["predicted_step_ms"].isna().tolist() == [True, False]
    coverage_note, memory_note = table.attrs["notes"]
    assert "attention of mine is not covered" in coverage_note
    assert "does not fit" in memory_note


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"server": "mindie"}, "server 'mindie' is unknown"),
        ({"phase": "train"}, "phase 'train' is unknown"),
        ({"requests": 0}, "requests"),
        ({"requests": None}, "requests"),
        ({"model": None}, "model is blank"),
        ({"chip": None}, "chip is blank"),
        ({"attention_tp": 3}, "does not divide"),
        ({"redundant": 5}, "does not divide"),
        ({"shared_expert_devices": 32}, "leaves none"),
        ({"model": "qwen3-30b-a3b", "ep": 48, "shared_expert_devices": 16}, "needs a shared expert"),
        ({"notes": "lm_head_tp=many"}, "lm_head_tp=many"),
        ({"phase": "prefill", "requests": 10**6}, "exceeds the limit"),
    ],
)
def test_invalid_row_is_rejected_with_its_cause(row, message):
    with pytest.raises(InputError, match=message):
        estimate_rows(row)


def test_one_measured_step_corrects_the_other_steps_of_its_server(cli):
    rows = ({}, {"requests": 1024}, {"phase": "prefill", "requests": 1, "context": 256}, {"server": "vendor"})
    before_ms = np.array(estimate_ms(*rows))
    pd.DataFrame([STEP | {"measured_step_ms": 1.25 * before_ms[0]}]).to_csv("measured.csv", index=False)
    assert cli("calibrate", "measured.csv", "--chip", "a3", "--out", "mine.toml").exit_code == 0
    assert estimate_ms(*rows, chip="mine.toml") == pytest.approx(before_ms * [1.25, 1.25, 1.25, 1], rel=1e-3)

    cli("calibrate", "measured.csv", "--chip", "mine.toml", "--out", "a3.toml")
    assert tomllib.loads(Path("a3.toml").read_text())["step_corrections"][0]["factor"] == 1.25


def test_calibration_error_is_cross_validated():
    steps = estimate_rows({}, {"requests": 512}, {"requests": 1024})
    steps["measured_step_ms"] = steps["predicted_step_ms"] * [1.0, 1.2, 1.2]
    [errors] = moe_runner.calibrate(steps, "a3").errors.to_dict("records")
    assert errors["factor"] == pytest.approx(1.2, abs=1e-3)
    assert errors["after_median_percent"] == pytest.approx(100 * (1 - 1.1 / 1.2), abs=0.1)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"measured_step_ms": 50_000}, "check its unit"),
        ({"measured_step_ms": -1}, "above 0"),
        ({}, "no column measured_step_ms"),
    ],
)
def test_calibration_rejects_invalid_measurement(cells, message):
    with pytest.raises(InputError, match=message):
        moe_runner.calibrate(pd.DataFrame([STEP | cells]), "a3")


def test_single_request_is_not_split_into_microbatches():
    step = {"phase": "prefill", "requests": 32, "context": 512}
    assert estimate_ms(step | {"overlap": "microbatch"}) == estimate_ms(step | {"overlap": "none"})
