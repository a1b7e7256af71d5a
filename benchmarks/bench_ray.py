"""Ray's overhead: starting a pool of 32 actors, and one call to each actor."""

import time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.harness import BenchmarkResult, measure_best_seconds
from moe_runner.execution.pool import open_pool
from moe_runner.execution.ray_internals import embedded
from moe_runner.execution.ray_start import ray_session

ACTOR_COUNT = 32


class PoolMetrics(NamedTuple):
    start_seconds: float
    memory_mib: int
    """The PSS of Ray's processes."""
    fan_out_seconds: dict[str, float]


def measure_pool():
    start_time = time.perf_counter()
    with ray_session(object_store_bytes=2**28), open_pool(ACTOR_COUNT) as pool:
        weights = pool.share(np.ones(2**20, np.uint8))
        pool.gather(pool.broadcast(len, weights))
        start_seconds = time.perf_counter() - start_time
        processes = psutil.Process().children(recursive=True)
        memory_mib = sum(process.memory_full_info().pss for process in processes) // 2**20
        fan_outs = {
            "no data": lambda: pool.gather(pool.broadcast(int)),
            "1 MiB shared": lambda: pool.gather(pool.broadcast(len, weights)),
        }
        return PoolMetrics(start_seconds, memory_mib, measure_best_seconds(fan_outs, rounds=30))


def run_benchmarks():
    with patch.object(embedded, "can_fork_workers", lambda: False):
        baseline = measure_pool()
    forked = measure_pool()
    yield BenchmarkResult(
        work="Start Ray and a pool",
        case=f"{ACTOR_COUNT} actors",
        interface="ray_session, open_pool",
        seconds=forked.start_seconds,
        baseline="Ray's default worker start",
        baseline_seconds=baseline.start_seconds,
        detail=f"{forked.memory_mib} MiB against {baseline.memory_mib} MiB (PSS)",
    )
    for case, seconds in forked.fan_out_seconds.items():
        yield BenchmarkResult(
            work="One call to each actor",
            case=f"{ACTOR_COUNT} actors, {case}",
            interface="Pool.submit, gather",
            seconds=seconds,
        )
