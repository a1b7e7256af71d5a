from pathlib import Path

import pytest

import moe_runner
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.serving import make_serving
from moe_runner.timing.operator_times import estimate_mlp_times
from tests.runner.timing.cases import SHAPE_HEADER, make_shape_table


def estimate_row_times(rows, header=SHAPE_HEADER):
    return moe_runner.estimate(make_shape_table(rows, header)).predicted_us.to_numpy()


def test_estimate_command_appends_predicted_us_to_the_input_rows(cli):
    input_lines = [
        f"{SHAPE_HEADER},weight_sets,label",
        "910b3,matmul,fp16,64,512,256,,007",
        "950pr,matmul,int8,3 0,64,32,6,b",
    ]
    Path("shapes.csv").write_text("\n".join(input_lines))
    result = cli("estimate", "shapes.csv")
    output_rows = [line.rsplit(",", 1) for line in result.stdout.splitlines()]
    assert [prefix for prefix, _ in output_rows] == input_lines
    title, *predicted_us = [last_cell for _, last_cell in output_rows]
    assert title == "predicted_us"
    assert all(2 < float(time_us) < 20 for time_us in predicted_us)
    assert "uses the constants fitted to 910b2" in result.stderr


def test_chip_option_overrides_the_chip_column(cli):
    Path("shapes.csv").write_text(f"{SHAPE_HEADER}\n910b3,matmul,fp16,64,512,256\n950pr,matmul,int8,3,64,32")
    assert cli("estimate", "shapes.csv", "--chip", "a3").stdout.count("\na3,matmul") == 2


def test_estimate_matches_the_operator_times_of_a_replay():
    mlp_times = estimate_mlp_times(
        make_deployment("deepseek-v3", "910b2", serving=make_serving(server="sglang")), [[40, 0, 300, 7]]
    )
    operator_us = {name: times_us[0] for name, times_us in mlp_times.operator_us.items()}
    rows = [
        "910b2,matmul,int8,40 0 300 7,4096,7168,99",
        "910b2,quantize_matmul,int8,40 0 300 7,4096,7168,99",
        "910b2,expert_mlp,int8,40 0 300 7,2048,7168,",
    ]
    matmul_us, quantize_matmul_us, mlp_us = estimate_row_times(rows, f"{SHAPE_HEADER},weight_sets")
    assert matmul_us == pytest.approx(operator_us["gate_up"], abs=1e-3)
    assert quantize_matmul_us == pytest.approx(operator_us["quantize"] + operator_us["gate_up"], abs=1e-3)
    unpermute_us = mlp_us - sum(operator_us.values())
    assert 0 < unpermute_us < operator_us["quantize"] + 1e-3


def test_950pr_decode_times_match_published_measurements():
    group_lists = ["16 " * 8, "32 " * 8, "22 22 0 21 21 0 21 21"]
    rows = [f"950pr,matmul_swiglu,int8,{group_list},4096,7168" for group_list in group_lists]
    times_us = estimate_row_times(rows)
    assert times_us == pytest.approx([192, 196, 142], rel=0.03)
    assert times_us[0] < times_us[1]


def compute_misalignment_slowdown(chip):
    prefix = f"{chip},matmul,bf16,{'256 ' * 8}"
    unaligned_us, aligned_us = estimate_row_times([f"{prefix},2047,1023", f"{prefix},2048,1024"])
    return unaligned_us / aligned_us


def test_unaligned_shapes_are_much_slower_only_on_the_910b():
    assert compute_misalignment_slowdown("910b2") > 2
    assert 1 < compute_misalignment_slowdown("950pr") < 1.5


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("h100,matmul,int8,4,64,64", "chip 'h100' is unknown"),
        ("a3,conv,int8,4,64,64", "op 'conv' is unknown"),
        ("a3,matmul,int4,4,64,64", "dtype 'int4' is unknown"),
        ("a3,matmul,mxfp8,4,64,64", "not a mode of chip a3"),
        ("a3,quantize_matmul,bf16,4,64,64", "not quantized"),
        ("a3,matmul,int8,4 -1,64,64", "negative"),
        ("a3,matmul,int8,,64,64", "cannot be read"),
        ('a3,matmul,int8,"1,024",64,64', "thousands"),
        ("a3,matmul,int8,4,0,64", "n '0'"),
        ("a3,matmul,int8,2000000000,1000000,64", "the limit is"),
    ],
)
def test_invalid_row_is_rejected_with_its_line_number(cli, row, message):
    Path("shapes.csv").write_text(f"{SHAPE_HEADER}\na3,matmul,int8,4,64,64\n{row}\n")
    result = cli("estimate", "shapes.csv")
    assert result.exit_code == 2
    assert result.stdout == ""
    assert "line 3" in result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("950pr,matmul,int8,4,64,64,fp32", "out_dtype 'fp32' is not an output of matmul in int8"),
        ("950pr,matmul,mxfp8,4,64,64,int32", "choose from bf16, fp16, fp32"),
        ("910b2,matmul,bf16,4,64,64,int8", "choose from bf16, fp32"),
        ("910b2,matmul,bf16,4,64,64,fp16", "choose from bf16, fp32"),
        ("910b2,matmul,fp16,4,64,64,bf16", "choose from fp16, fp32"),
        ("910b2,expert_mlp,int8,4 4,64,64,int32", "choose from bf16, fp16"),
        ("910b2,matmul_swiglu,bf16,4 4,64,64,", "is not quantized"),
        ("910b2,matmul_swiglu,int8,4 4,65,64,", "n 65 is invalid"),
        ("950pr,matmul,mxfp4,4,64,65,", "k 65 is invalid"),
        ("950pr,expert_mlp,mxfp4,4 4,65,64,", "n 65 is invalid"),
    ],
)
def test_type_combination_without_a_kernel_is_rejected(cli, row, message):
    Path("shapes.csv").write_text(f"{SHAPE_HEADER},out_dtype\n{row}\n")
    result = cli("estimate", "shapes.csv")
    assert result.exit_code == 2
    assert message in result.stderr


def test_function_returns_numbers_and_command_keeps_the_cells(cli):
    header = f"{SHAPE_HEADER},weight_sets,duration_us,run,note"
    rows = ["a3,matmul,fp16,4,64,128,,9.10,007,1", "a3,matmul,int8,8,64,128,2,12,008,slow"]
    Path("shapes.csv").write_text("\n".join([header, *rows]))
    frame = moe_runner.estimate("shapes.csv")
    assert frame["duration_us"].tolist() == [9.1, 12.0]
    assert frame["k"].dtype == "int64"
    assert frame["weight_sets"].fillna(0).tolist() == [0, 2]
    assert frame[["group_list", "run", "note"]].to_numpy().tolist() == [
        ["4", "007", "1"],
        ["8", "008", "slow"],
    ]
    printed_rows = cli("estimate", "shapes.csv").stdout.splitlines()[1:]
    assert [row.rpartition(",")[0] for row in printed_rows] == rows


def test_estimate_and_calibrate_take_an_encoding(cli):
    table = f"{SHAPE_HEADER},duration_us,note\na3,matmul,int8,4,64,64,9,\u89e3\u7801\n"
    Path("shapes.csv").write_text(table, encoding="gbk")
    assert "--encoding" in cli("estimate", "shapes.csv").stderr
    assert "\u89e3\u7801" in cli("estimate", "shapes.csv", "--encoding", "gbk").stdout
    assert (
        cli("calibrate", "shapes.csv", "--encoding", "gbk", "--chip", "a3", "--out", "a.toml").exit_code == 0
    )
