import pytest

from moe_common.errors import InputError
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.writing import write_trace


@pytest.mark.parametrize("file_name", ["trace.txt", "trace.gz", ".csv", "trace.csv.bz2"])
def test_write_trace_requires_table_extension(tmp_path, file_name):
    with pytest.raises(InputError, match=r"use the extension \.csv"):
        write_trace(Trace.from_counts([[[1, 1]]]), tmp_path / file_name)
