import subprocess
import sys
import threading

import pytest

from aicore_kernels.threads import run_parallel

FORK_SCRIPT = """
import os, signal
from aicore_kernels.threads import run_parallel
run_parallel(lambda: None, thread_count=2)
if os.fork() == 0:
    signal.alarm(20)
    run_parallel(lambda: print("worker called", flush=True), thread_count=2)
    os._exit(0)
_, status = os.wait()
print("exit status", status)
"""


def test_forked_child_does_not_deadlock_on_parent_threads():
    result = subprocess.run([sys.executable, "-c", FORK_SCRIPT], capture_output=True, check=True, text=True)
    assert result.stdout == "worker called\nexit status 0\n"


@pytest.mark.parametrize("raise_on_calling_thread", [False, True])
def test_exception_on_any_thread_propagates_to_caller(raise_on_calling_thread):
    calling_thread_id = threading.get_ident()

    def raise_on_one_thread():
        is_calling_thread = threading.get_ident() == calling_thread_id
        if is_calling_thread == raise_on_calling_thread:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_parallel(raise_on_one_thread, thread_count=2)
