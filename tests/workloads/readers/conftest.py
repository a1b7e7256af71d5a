import pytest

from moe_workloads.loading import load_trace
from tests.workloads.readers.sample_files import MODEL, write_file


@pytest.fixture
def load_files(tmp_path_factory):
    """A function that writes {file name: content} to a new directory and loads it as a trace."""

    def write_and_load(files, model=MODEL, **options):
        directory = tmp_path_factory.mktemp("trace")
        for name, content in files.items():
            write_file(directory / name, content)
        return load_trace(directory, model=model, **options)

    return write_and_load
