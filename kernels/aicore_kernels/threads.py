"""Runs a function on PyTorch's OpenMP threads.

Those threads busy-wait for milliseconds after each torch operation. A separate thread pool would compete with
them for the CPUs, which halves the speed of a short call.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

_OpenMpCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_IMPORT_PID = os.getpid()  # a forked child does not inherit OpenMP's threads, and would deadlock on them


@cache
def _load_gomp_parallel() -> Any:
    """None if PyTorch was built without OpenMP."""
    import torch

    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_parallel(worker: Callable[[], None], thread_count: int) -> None:
    """Call `worker` concurrently on up to `thread_count` threads.

    Each call must consume a shared queue of tasks until it is empty: the number of calls is unspecified.
    """
    errors: list[BaseException] = []
    finished = threading.Event()

    def run_worker(_: object) -> None:
        try:
            worker()
            finished.set()
        except BaseException as error:  # no exception, not even KeyboardInterrupt, propagates through OpenMP
            errors.append(error)

    if thread_count > 1 and os.getpid() == _IMPORT_PID:
        gomp_parallel = _load_gomp_parallel()
        if gomp_parallel:
            gomp_parallel(_OpenMpCallback(run_worker), None, thread_count, 0)
    if errors:
        raise errors[0]
    if not finished.is_set():
        worker()
