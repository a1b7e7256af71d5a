"""Tables of numbers without column names, in which pandas may have numbered the columns or the rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.file_io.delimited import read_first_lines
from moe_workloads.file_io.tables import INDEX_COLUMN, infer_matrix_header, read_matrix
from moe_workloads.limits import MAX_COUNT
from moe_workloads.readers.axis_evidence import compute_duplicate_fraction
from moe_workloads.readers.source import ReaderOptions

_MIN_SEQUENCE_LENGTH = 8
"""Counts do not begin with this many consecutive numbers by chance."""


def read_matrices(paths: Sequence[Path], kind: str | None, options: ReaderOptions) -> list[SignedIntArray]:
    """Each file's values [rows, columns], without the header and the index that `DataFrame.to_csv` adds."""
    matrices = [read_matrix(path, -1, MAX_COUNT, options.encoding) for path in paths]
    # The files come from one program, so all have a header or an index column, or none does.
    lines = [_read_numbered_row(path, matrix, options) for path, matrix in zip(paths, matrices, strict=True)]
    if all(lines):
        is_repeated = len(paths) > 1 and len(paths) * matrices[0].shape[1] >= _MIN_SEQUENCE_LENGTH
        if is_repeated or _is_header(paths[0], matrices[0], lines[0], kind, options):
            return [matrix[1:] for matrix in matrices]
        return matrices
    are_numbered = all(np.array_equal(matrix[:, 0], np.arange(len(matrix))) for matrix in matrices)
    if are_numbered and _is_index(paths[0], matrices[0], kind, options):
        return [matrix[:, 1:] for matrix in matrices]
    return matrices


def _read_numbered_row(path: Path, matrix: SignedIntArray, options: ReaderOptions) -> list[str]:
    """The lines from the first row on, if it is 0, 1, 2, ... and nothing above marks it as data."""
    if len(matrix) < 2 or not np.array_equal(matrix[0], np.arange(matrix.shape[1])):
        return []
    header = infer_matrix_header(path, options.encoding)
    if header is None or header.line_number is None or INDEX_COLUMN in header.columns:
        return []
    lines = read_first_lines(path, options.encoding)
    previous_line = lines.get(header.line_number, "").strip()
    if previous_line == "#" or previous_line.lstrip("# ") == lines[header.line_number + 1].strip():
        return []
    return [line for number, line in lines.items() if number > header.line_number]


def _is_header(
    path: Path, matrix: SignedIntArray, lines: Sequence[str], kind: str | None, options: ReaderOptions
) -> bool:
    """Whether the first row, which is 0, 1, 2, ..., is a header. Raises if it could as well be data."""
    model = options.model
    is_float = "." in lines[0]  # pandas never writes the header so, but a spreadsheet may reformat it
    if not is_float and "." in lines[-1]:
        return True
    if kind == "counts":
        totals = matrix.sum(axis=1)
        data_totals = set(totals[1:].tolist()) - {0}
        if data_totals != {totals[0]}:
            is_only_outlier = len(data_totals) == 1 and np.count_nonzero(totals[1:]) > 1
            if is_only_outlier or (matrix.shape[1] >= _MIN_SEQUENCE_LENGTH and not is_float):
                return True
        elif model and len(matrix) - 1 <= model.layers + model.draft_layers:
            layer_counts = (len(model.moe_layers), model.layers)
            if (len(matrix) in layer_counts) != (len(matrix) - 1 in layer_counts):
                return len(matrix) not in layer_counts
    elif model and matrix.shape[1] > model.experts:
        return True
    if is_float:
        return False
    raise InputError(
        f"{path}: the first row, {lines[0].strip()[:40]}, could be data or the header that pandas writes; "
        "if it is the header, put # before it, and if it is data, put a line with only # above it"
    )


def _is_index(path: Path, matrix: SignedIntArray, kind: str | None, options: ReaderOptions) -> bool:
    """Whether the first column, which is 0, 1, 2, ..., numbers the rows. Raises if it could be data."""
    header = infer_matrix_header(path, options.encoding)
    row_count, width = matrix.shape
    if (header and INDEX_COLUMN in header.columns) or width < 2:
        return False
    if options.model:
        return bool(width - 1 == (options.model.top_k if kind == "ids" else options.model.experts))
    if row_count < 2:
        return False
    if kind == "counts":
        if not np.ptp(matrix.sum(axis=1)):
            return False
        if not np.ptp(matrix[:, 1:].sum(axis=1)) or row_count >= _MIN_SEQUENCE_LENGTH:
            return True
    elif compute_duplicate_fraction(matrix):
        return True
    raise InputError(
        f"{path}: the first column, 0, 1, 2, ..., could be data or the index that pandas writes; "
        "pass --model, or save the table without its index"
    )
