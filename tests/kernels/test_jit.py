"""Cached machine code is reused until a module that it depends on changes."""

import pkgutil
import subprocess
import sys

import pytest

from aicore_kernels.jit import find_dependencies
from aicore_kernels.schedule import strips
from moe_runner.timing import model

COMPILED_MODULE = """
from aicore_kernels.jit import cached_jit
from sample.intermediate import (
    RATE,
)

@cached_jit()
def get_rate():
    return RATE

print(get_rate(), sum(get_rate.stats.cache_hits.values()))
"""


@pytest.fixture
def package_directory(tmp_path):
    directory = tmp_path / "sample"
    directory.mkdir()
    (directory / "__init__.py").touch()
    (directory / "compiled.py").write_text(COMPILED_MODULE)
    return directory


def run_compiled_module(package_directory, rate):
    (package_directory / "constants.py").write_text(f"RATE = {rate}")
    command = [sys.executable, "-B", "-c", "import sample.compiled"]
    result, cache_hits = subprocess.check_output(command, cwd=package_directory.parent, text=True).split()
    return {"result": int(result), "cache_hits": int(cache_hits)}


@pytest.mark.parametrize(
    "intermediate_source",
    ["from sample.constants import RATE", "from . import constants\nRATE = constants.RATE"],
    ids=["imported_name", "imported_submodule"],
)
def test_change_in_transitive_import_recompiles(package_directory, intermediate_source):
    (package_directory / "intermediate.py").write_text(intermediate_source)
    assert run_compiled_module(package_directory, rate=1) == {"result": 1, "cache_hits": 0}
    assert run_compiled_module(package_directory, rate=1) == {"result": 1, "cache_hits": 1}
    assert run_compiled_module(package_directory, rate=2) == {"result": 2, "cache_hits": 0}


def test_time_model_depends_on_every_scheduler_module():
    expected = {module.name for module in pkgutil.iter_modules(strips.__path__, f"{strips.__name__}.")}
    expected |= {"aicore_kernels.schedule.kernel", "moe_runner.chips.constants"}
    assert expected <= find_dependencies(model.__name__)


def test_third_party_modules_are_not_dependencies():
    assert "numpy" not in find_dependencies(model.__name__)
