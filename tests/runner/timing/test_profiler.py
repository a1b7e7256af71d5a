import pytest

from moe_common.errors import InputError
from moe_runner.timing.profiler import read_profiler_file

TENSOR_HEADER = "Input Shapes,Input Data Types,Output Shapes,Output Data Types"
PROFILER_ROWS = '''\
MatMulV2,"50.0\t","""64,512;1024,512""",DT_BF16;DT_BF16,"""64,1024""",DT_BF16
MatMulV2,52,"""64,512;1024,512""",DT_BF16;DT_BF16,"""64,1024""",DT_BF16
MatMulV2,900,"""64,512;1024,512""",DT_BF16;DT_BF16,"""64,1024""",DT_BF16
MatMul,30,"""256,32;256,128""",FLOAT16;FLOAT16,"""32,128""",FLOAT16
BatchMatMul,40,"""2,64,32;2,32,128""",FLOAT16;FLOAT16,"""2,64,128""",FLOAT16
GroupedMatmul,20,"""96,256;2,16,16,16,32;;2,512""",INT8;INT8;INT32;FLOAT,"""96,512""",FLOAT16
GroupedMatmulSwigluQuant,25,"""96,256;2,16,16,16,32""",INT8;INT8,"""96,256;96""",INT8;FLOAT
MatMulV3,10,"""64,500;1024,512""",DT_BF16;DT_BF16,"""64,1024""",DT_BF16
MatMulV3,10,"""64,512;1024,512""",FLOAT;FLOAT,"""64,1024""",FLOAT
MatMulV3,10,N/A,N/A,N/A,N/A
Add,N/A,"""4;4""",FLOAT;FLOAT,"""4""",FLOAT
'''


@pytest.fixture(
    params=["Type,Duration(us)", "OP Type,Task Duration(us)"], ids=["kernel_details", "op_summary"]
)
def profile_path(request, tmp_path):
    path = tmp_path / "profile.csv"
    path.write_text(f"{request.param},{TENSOR_HEADER}\n{PROFILER_ROWS}")
    return path


def list_shapes(operations):
    return [(operation.group_sizes, operation.n, operation.k) for operation in operations]


def test_rows_of_one_shape_become_one_operation_with_the_median_duration(profile_path):
    operations, durations_us, _ = read_profiler_file(profile_path)
    assert list_shapes(operations) == [((64,), 1024, 512), ((32,), 128, 256), ((64, 64), 128, 32)]
    assert durations_us.tolist() == [52, 30, 40]


def test_skipped_rows_are_counted_by_reason(profile_path):
    _, _, notes = read_profiler_file(profile_path)
    expected_prefixes = [
        "skipped 2 grouped rows, which lack their group list",
        "skipped 2 matmul rows whose shapes",
        "skipped 1 matmul rows of other types",
        "used 5 matmul rows",
    ]
    for note, prefix in zip(notes, expected_prefixes, strict=True):
        assert note.startswith(prefix)


def test_group_list_gives_the_sizes_of_grouped_rows(profile_path):
    operations, _, _ = read_profiler_file(profile_path, group_list="5,3")
    grouped_operations = operations[3:]
    assert [operation.op for operation in grouped_operations] == ["matmul", "matmul_swiglu"]
    assert list_shapes(grouped_operations) == [((5, 3), 512, 256)] * 2
    assert [operation.capacity for operation in grouped_operations] == [96, 96]


def test_grouped_rows_are_skipped_if_group_list_has_another_length(profile_path):
    _, _, notes = read_profiler_file(profile_path, group_list="5,3,1")
    assert "2 grouped rows whose weights or buffer do not match" in notes[0]


def test_dimension_with_too_many_digits_is_rejected(profile_path):
    with profile_path.open("a") as file:
        file.write(f'MatMul,30,"{"9" * 5000},32;32,128",FLOAT16;FLOAT16,"32,128",FLOAT16\n')
    with pytest.raises(InputError, match=r"line 13: .* too large"):
        read_profiler_file(profile_path)


def test_published_dense_profile_is_read(data_directory):
    operations, _, _ = read_profiler_file(data_directory / "measured/kernel_details_arith_2023.csv")
    assert ((4096,), 4608, 12288) in list_shapes(operations)


def test_published_grouped_profile_needs_a_group_list(data_directory, cli):
    path = data_directory / "measured/ascend_a3_kernel_details_excerpt.csv"
    assert "skipped 2 grouped rows" in cli("calibrate", path, "--chip", "a3", "--out", "a3.toml").stderr
    operations, _, _ = read_profiler_file(path, group_list="4,0,8,4")
    actual = [(operation.op, operation.n, operation.k) for operation in operations[1:]]
    assert actual == [("matmul_swiglu", 1024, 2048), ("matmul", 2048, 512)]
