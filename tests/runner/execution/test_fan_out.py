import subprocess
import sys

from moe_runner.execution import core_compute


def test_actor_modules_do_not_import_torch_pandas_or_numba():
    script = f"import sys, {core_compute.__name__}; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"torch", "pandas", "numba"} & set(process.stdout.split()) == set()
