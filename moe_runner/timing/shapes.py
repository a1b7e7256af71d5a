"""Tables of operations, as `estimate` and `calibrate` read them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from aicore_kernels.group_list import SIZES_LIST, parse_group_list
from aicore_kernels.modes import QUANT_MODES
from aicore_kernels.schedule.kernel import MAX_DIMENSION
from moe_common.arrays import FloatArray
from moe_common.errors import InputError, check_choice, prefix_errors
from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import CHIP_MODES
from moe_runner.timing.operations import OPERATION_NAMES, Operation
from moe_workloads.file_io.columns import Table, normalize_column_name
from moe_workloads.file_io.tables import read_table

OPERATION_COLUMNS = ("op", "dtype", "group_list", "n", "k")
MODE_OF_DTYPE = {"int8": QUANT_MODES["w8a8"], "fp16": QUANT_MODES["bf16"], **QUANT_MODES}
"""The quantization mode in which a row of each `dtype` is estimated."""
OUT_DTYPES = ("bf16", "fp16", "fp32", "int8", "int32")

TableSource = str | Path | pd.DataFrame


def open_operation_table(
    source: TableSource, required_columns: tuple[str, ...], encoding: str | None = None
) -> Table:
    if not isinstance(source, pd.DataFrame):
        return read_table(source, required_columns, encoding=encoding)
    titles = {normalize_column_name(str(title)): title for title in source.columns}
    if missing_columns := [column for column in required_columns if column not in titles]:
        raise InputError(
            f"the table has no column {', '.join(missing_columns)}; it needs {', '.join(required_columns)}"
        )
    text_columns = {
        column: pa.array(source[title].astype("string").fillna(""), pa.string())
        for column, title in titles.items()
    }
    text_titles = {column: str(title) for column, title in titles.items()}
    return Table(Path("the table"), pa.table(text_columns), text_titles)


def read_operations(table: Table, chips: list[Chip]) -> list[Operation]:
    """One operation for each row, validated against that row's element of `chips`."""
    ops = _read_choices(table, "op", OPERATION_NAMES)
    dtypes = _read_choices(table, "dtype", tuple(MODE_OF_DTYPE))
    out_dtypes = _read_choices(table, "out_dtype", OUT_DTYPES)
    n_values = table.read_integers("n", 1, MAX_DIMENSION).tolist()
    k_values = table.read_integers("k", 1, MAX_DIMENSION).tolist()
    weight_set_counts = _read_optional_counts(table, "weight_sets")
    capacities = _read_optional_counts(table, "capacity")
    operations = []
    for row_index, (chip, group_list) in enumerate(zip(chips, table.read_strings("group_list"), strict=True)):
        mode = MODE_OF_DTYPE[dtypes[row_index]]
        out_dtype = out_dtypes[row_index] or ("fp16" if dtypes[row_index] == "fp16" else "bf16")
        with prefix_errors(table.describe_location(row_index)):
            _check_type_support(
                chip, ops[row_index], dtypes[row_index], out_dtype, k_values[row_index], n_values[row_index]
            )
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", group_list):
            reason = "could be thousands or two groups; separate groups with spaces, and omit commas"
            table.reject_cell(row_index, "group_list", reason)
        capacity = capacities[row_index] or None
        with prefix_errors(table.describe_location(row_index)):
            # A spreadsheet may save a single group as a float.
            groups = parse_group_list(group_list.removesuffix(".0"), SIZES_LIST)
            if capacity is not None and capacity < groups.total_size:
                raise InputError(
                    f"capacity {capacity} is less than the {groups.total_size} rows; increase it"
                )
        operations.append(
            Operation(
                op=ops[row_index],
                mode=mode,
                group_sizes=tuple(groups.sizes.tolist()),
                n=n_values[row_index],
                k=k_values[row_index],
                out_format=out_dtype,
                weight_set_count=weight_set_counts[row_index],
                capacity=capacity,
            )
        )
    return operations


def list_out_dtypes(input_format: str) -> tuple[str, ...]:
    """The output types of a matmul whose operands are in the number format `input_format`."""
    if input_format == "int8":
        return ("bf16", "fp16", "int8", "int32")
    if input_format in ("bf16", "fp16"):
        return (input_format, "fp32")
    return ("bf16", "fp16", "fp32")


def _check_type_support(chip: Chip, op: str, dtype: str, out_dtype: str, k: int, n: int) -> None:
    """Raise for a combination of types that `chip` has no kernel for."""
    mode = MODE_OF_DTYPE[dtype]
    if mode.name not in CHIP_MODES[chip.arch]:
        raise InputError(
            f"dtype {dtype!r} is not a mode of chip {chip.name}; "
            f"choose from {', '.join(CHIP_MODES[chip.arch])}"
        )
    if op in ("quantize_matmul", "matmul_swiglu") and mode.scaling == "none":
        raise InputError(
            f"dtype {dtype!r} is not quantized, as {op} requires; use the op matmul, or a dtype such as int8"
        )
    out_dtypes = list_out_dtypes("fp16" if dtype == "fp16" else mode.activation_format)
    if op == "expert_mlp":  # its output is the layer's, which is never an integer
        out_dtypes = tuple(name for name in out_dtypes if not name.startswith("int"))
    if out_dtype not in out_dtypes:
        raise InputError(
            f"out_dtype {out_dtype!r} is not an output of {op} in {dtype}; "
            f"choose from {', '.join(out_dtypes)}"
        )
    packed_sizes = {"k": k, "n": n} if op == "expert_mlp" else {"k": k}
    for column, size in packed_sizes.items():
        if mode.weight_bits == 4 and (size % 2 or size == 2):
            raise InputError(f"{column} {size} is invalid for {dtype}; give an even number above 2")
    if op == "matmul_swiglu" and n % 2:
        raise InputError(f"n {n} is invalid for {op}, which splits it into gate and up; give an even number")


def read_durations(table: Table, column: str = "duration_us", unit: str = "microseconds") -> FloatArray:
    """[rows]."""
    durations = table.read_floats(column)
    is_valid = np.isfinite(durations) & (durations > 0)
    if not is_valid.all():
        reason = f"is not a valid duration; give {unit} above 0, or delete the row"
        table.reject_cell(int(is_valid.argmin()), column, reason)
    return durations


def _read_choices(table: Table, column: str, choices: tuple[str, ...]) -> list[str]:
    """Lowercase cells. In an optional column, "" where the cell is blank or the column is missing."""
    if column not in table:
        return [""] * len(table)
    values = [cell.lower() for cell in table.read_strings(column)]
    for row_index, value in enumerate(values):
        if value or column in OPERATION_COLUMNS:
            with prefix_errors(table.describe_location(row_index)):
                check_choice(table.titles[column], value, choices)
    return values


def _read_optional_counts(table: Table, column: str) -> list[int]:
    """0 where the cell is blank or the column is missing."""
    counts = np.zeros(len(table), np.int64)
    if column in table:
        has_value = ~np.isnan(table.read_floats(column))
        counts[has_value] = table.select_rows(has_value).read_integers(column, 0, 2**31 - 1)
    return list(counts.tolist())
