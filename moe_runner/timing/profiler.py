"""Matmul timings from an Ascend profiler's `kernel_details.csv` or `op_summary_*.csv`."""

import math
import re
from collections import Counter, defaultdict
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from aicore_kernels.group_list import MAX_GROUP_ENTRIES, SIZES_LIST, parse_group_list
from aicore_kernels.modes import QUANT_MODES
from moe_common.arrays import FloatArray, ceil_div
from moe_common.errors import InputError, prefix_errors
from moe_runner.timing.operations import COLD_WEIGHT_SET_COUNT, Operation
from moe_workloads.file_io.columns import Table
from moe_workloads.file_io.tables import find_header, read_table

_REQUIRED_COLUMNS = (
    "type",
    "duration_us",
    "input_shapes",
    "input_data_types",
    "output_shapes",
    "output_data_types",
)
_OP_SUMMARY_ALIASES = {"op_type": "type", "task_duration_us": "duration_us"}
_MATMUL_TYPE_PATTERN = re.compile(r"(((quant)?batch)?matmul|groupedmatmul(swigluquant)?)(v\d)?")
_FORMAT_OF_DATA_TYPE = {
    "BF16": "bf16",
    "BFLOAT16": "bf16",
    "FLOAT16": "fp16",
    "FLOAT": "fp32",
    "INT8": "int8",
    "INT32": "int32",
}
_MODE_OF_FORMAT = {"bf16": "bf16", "fp16": "bf16", "int8": "w8a8"}


class _SkipReason(Enum):
    MISSING_GROUP_LIST = (
        "grouped rows, which lack their group list (give --group-list, or add a group_list column)"
    )
    GROUP_LIST_MISMATCH = "grouped rows whose weights or buffer do not match the group list"
    INVALID_SHAPES = "matmul rows whose shapes are missing or inconsistent"
    UNSUPPORTED_DTYPE = "matmul rows of other types than int8, fp16 and bf16"
    MISSING_DURATION = "matmul rows without a duration"


class _ProfilerRow(NamedTuple):
    """The text cells of a row, by column name. The last four list tensors, separated by semicolons."""

    type: str
    input_shapes: str
    input_data_types: str
    output_shapes: str
    output_data_types: str


def is_profiler_file(path: Path, encoding: str | None = None) -> bool:
    return find_header(path, lambda columns: "input_shapes" in columns, encoding=encoding) is not None


def read_profiler_file(
    path: Path, group_list: str | None = None, encoding: str | None = None
) -> tuple[list[Operation], FloatArray, list[str]]:
    """(The distinct matmuls, the median microseconds of each, notes on the skipped rows).

    A grouped row records only its buffer's size. It is used if a `group_list` column, or else the argument,
    gives the size of each group.
    """
    table = _read_matmul_rows(path, encoding)
    default_group_sizes = None if group_list is None else _parse_group_sizes(group_list)
    group_lists = table.read_strings("group_list") if "group_list" in table else [""] * len(table)
    durations_us = table.read_floats("duration_us", blank_values=("", "N/A"))
    text_columns = [table.read_strings(column) for column in _ProfilerRow._fields]

    samples_us: dict[Operation, list[float]] = defaultdict(list)
    skipped_counts: Counter[_SkipReason] = Counter()
    for row_index, cells in enumerate(zip(*text_columns, strict=True)):
        with prefix_errors(table.describe_location(row_index)):
            row_group_list = group_lists[row_index]
            group_sizes = _parse_group_sizes(row_group_list) if row_group_list else default_group_sizes
            result = _parse_operation(_ProfilerRow._make(cells), group_sizes)
        if isinstance(result, _SkipReason):
            skipped_counts[result] += 1
        elif 0 < durations_us[row_index] < math.inf:
            samples_us[result].append(durations_us[row_index])
        else:
            skipped_counts[_SkipReason.MISSING_DURATION] += 1

    notes = [f"skipped {count} {reason.value}" for reason, count in skipped_counts.items()]
    if samples_us:
        sample_count = sum(map(len, samples_us.values()))
        notes.append(f"used {sample_count} matmul rows, as the medians of {len(samples_us)} shapes")
    return list(samples_us), np.array([np.median(samples) for samples in samples_us.values()]), notes


def _read_matmul_rows(path: Path, encoding: str | None) -> Table:
    column_types = dict.fromkeys((*_REQUIRED_COLUMNS, "group_list"), pa.string())
    table = read_table(
        path, _REQUIRED_COLUMNS, aliases=_OP_SUMMARY_ALIASES, get_type=column_types.get, encoding=encoding
    )
    is_matmul = [bool(_MATMUL_TYPE_PATTERN.fullmatch(name.lower())) for name in table.read_strings("type")]
    return table.select_rows(np.array(is_matmul, bool))


def _parse_operation(row: _ProfilerRow, group_sizes: tuple[int, ...] | None) -> Operation | _SkipReason:
    """`group_sizes` applies only if the row is a grouped matmul."""
    is_grouped = row.type.lower().startswith("grouped")
    has_swiglu = "swiglu" in row.type.lower()
    if is_grouped and group_sizes is None:
        return _SkipReason.MISSING_GROUP_LIST

    x_shape = _parse_shape(row.input_shapes, 0)
    weight_shape = _parse_shape(row.input_shapes, 1)
    y_shape = _parse_shape(row.output_shapes, 0)
    if min(len(x_shape), len(weight_shape), len(y_shape)) < 2 or y_shape[-2] not in x_shape[-2:]:
        return _SkipReason.INVALID_SHAPES
    x_format = _parse_format(row.input_data_types, 0)
    weight_format = _parse_format(row.input_data_types, 1)
    out_format = _parse_format(row.output_data_types, 0)
    if x_format not in _MODE_OF_FORMAT or weight_format != x_format or not out_format:
        return _SkipReason.UNSUPPORTED_DTYPE

    # Either operand may be transposed and the weight may be NZ, so m and n are taken from the output.
    m = y_shape[-2]
    n = 2 * y_shape[-1] if has_swiglu else y_shape[-1]
    k = x_shape[-1] if x_shape[-2] == m else x_shape[-2]
    batch_size = math.prod(y_shape[:-2])
    weight_count = _count_weight_matrices(weight_shape, n, k)
    if weight_count is None:
        return _SkipReason.INVALID_SHAPES
    if is_grouped and group_sizes is not None:
        if len(group_sizes) != weight_count or sum(group_sizes) > m or batch_size > 1:
            return _SkipReason.GROUP_LIST_MISMATCH
    elif weight_count in (1, batch_size) and weight_count <= MAX_GROUP_ENTRIES:
        group_sizes = (m * batch_size // weight_count,) * weight_count
    else:
        return _SkipReason.INVALID_SHAPES
    return Operation(
        op="matmul_swiglu" if has_swiglu else "matmul",
        mode=QUANT_MODES[_MODE_OF_FORMAT[x_format]],
        group_sizes=group_sizes,
        n=n,
        k=k,
        out_format=out_format,
        weight_set_count=COLD_WEIGHT_SET_COUNT,
        capacity=m if is_grouped else None,
    )


def _count_weight_matrices(shape: list[int], n: int, k: int) -> int | None:
    """Number of [k, n] matrices in a tensor of `shape`, in any layout; None if it stores no such matrices."""
    if sorted(shape[-2:]) == sorted((n, k)):
        return math.prod(shape[:-2])
    if len(shape) >= 4:  # NZ: [..., column blocks, row blocks, 16, block width]
        for column_count, row_count in ((n, k), (k, n)):
            if shape[-4:-2] == [ceil_div(column_count, shape[-1]), ceil_div(row_count, 16)]:
                return math.prod(shape[:-4])
    return None


def _parse_group_sizes(group_list: str) -> tuple[int, ...]:
    return tuple(parse_group_list(group_list, SIZES_LIST).sizes.tolist())


def _get_tensor_field(cell: str, tensor_index: int) -> str:
    """One tensor's field of a cell such as `"64,512;1024,512"`; empty if the cell has fewer tensors."""
    fields = cell.strip('" ').split(";")
    return fields[tensor_index].strip() if tensor_index < len(fields) else ""


def _parse_shape(cell: str, tensor_index: int) -> list[int]:
    """Empty unless every dimension is a positive integer."""
    dimensions = [text.strip() for text in _get_tensor_field(cell, tensor_index).split(",")]
    if not all(text.isdecimal() for text in dimensions):
        return []
    try:
        shape = [int(text) for text in dimensions]
    except ValueError:  # Python limits the number of digits
        raise InputError(f"shape {cell[:40]}... has a dimension that is too large; delete the row") from None
    return shape if all(shape) else []


def _parse_format(cell: str, tensor_index: int) -> str:
    """Empty for an unsupported data type."""
    return _FORMAT_OF_DATA_TYPE.get(_get_tensor_field(cell, tensor_index).upper().removeprefix("DT_"), "")
