import os
import signal
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import ray

from moe_common.errors import InputError
from moe_runner.execution.cluster import list_live_nodes
from moe_runner.execution.pool import MAX_RESTARTS, Patience, open_pool
from tests.runner.execution.processes import create_private_home, read_report, start_driver

pytestmark = pytest.mark.usefixtures("shared_ray")


@pytest.fixture
def pool():
    with open_pool(3) as pool:
        yield pool


def is_in_shared_memory(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        address_range, permissions, *_ = line.split()
        start, end = address_range.split("-")
        if permissions.endswith("s") and int(start, 16) <= array.ctypes.data < int(end, 16):
            return True
    return False


def describe_arguments(actor_index, operands, label):
    weights = operands["weights"]
    return {
        "actor_index": actor_index,
        "label": label,
        "sum": int(weights.sum()),
        "is_writeable": weights.flags.writeable,
        "is_in_shared_memory": is_in_shared_memory(weights),
    }


def list_heavy_imports():
    return sorted({"torch", "pandas"} & set(sys.modules))


def spin_and_get_pid(duration_s):
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline:
        pass
    return os.getpid()


def measure_sleep_interval():
    start_time = time.monotonic()
    time.sleep(0.02)
    return start_time, time.monotonic()


def crash_process(log_path):
    with log_path.open("a") as file:
        file.write("x")
    os.kill(os.getpid(), signal.SIGKILL)


def test_shared_arrays_arrive_as_read_only_views_without_heavy_imports(pool):
    operands = pool.share({"weights": np.ones(2**20, np.uint8)})
    calls = [pool.submit(index, describe_arguments, index, operands, pool.share("z")) for index in range(3)]
    expected = {"label": "z", "sum": 2**20, "is_writeable": False, "is_in_shared_memory": True}
    assert pool.gather(calls) == [expected | {"actor_index": index} for index in range(3)]
    assert pool.gather(pool.broadcast(list_heavy_imports)) == [[], [], []]


@pytest.mark.embedded_ray
def test_embedded_ray_has_one_node_with_cpus():
    [node] = list_live_nodes()
    assert node.cpu_count >= 1


def test_actor_runs_one_call_at_a_time(pool):
    intervals = sorted(pool.gather([pool.submit(0, measure_sleep_interval) for _ in range(5)]))
    for (_, end_time), (next_start_time, _) in pairwise(intervals):
        assert end_time <= next_start_time


def test_calls_can_be_gathered_in_any_order(pool):
    calls_by_base = [[pool.submit(index, pow, base, index) for index in range(3)] for base in range(4)]
    assert pool.gather([]) == []
    for base in (2, 0, 3, 1):
        assert pool.gather(calls_by_base[base]) == [1, base, base**2]
    assert pool.notes == []


@pytest.mark.embedded_ray
def test_idle_actors_and_gathered_calls_do_not_pin_shared_values(tmp_path):
    with start_driver("report_spilled_files", env=create_private_home(tmp_path / "home")) as driver:
        assert read_report(driver) == []
        assert read_report(driver) != []  # values whose handles the driver retains do spill to disk
        assert driver.wait(60) == 0


def test_busy_actor_is_not_restarted():
    with open_pool(1, patience=Patience(frozen_s=2)) as pool:
        [pid] = pool.gather(pool.broadcast(os.getpid))
        assert pool.gather(pool.broadcast(spin_and_get_pid, 3.5) + pool.broadcast(os.getpid)) == [pid, pid]
        assert pool.notes == []


def test_restart_is_noted_once_if_an_earlier_call_is_gathered_later(pool):
    earlier_call = pool.submit(1, os.getpid)
    ray.wait([earlier_call.result_handle])  # calls may run in any order
    [pid] = pool.gather([pool.submit(1, os.getpid)])
    os.kill(pid, signal.SIGKILL)
    [new_pid] = pool.gather([pool.submit(1, os.getpid)])
    assert pool.gather([earlier_call, pool.submit(1, os.getpid)]) == [pid, new_pid]
    assert new_pid != pid
    assert pool.notes == ["Actor 1 died; it was restarted and its unfinished calls were retried."]


def test_gather_raises_after_call_timeout():
    with (
        open_pool(1, patience=Patience(frozen_s=2, call_s=0.5)) as pool,
        pytest.raises(RuntimeError, match=r"sleep on actor 0 did not finish in 0\.5 s"),
    ):
        pool.gather(pool.broadcast(time.sleep, 600))


def test_gather_raises_call_error_without_waiting_for_other_calls(pool):
    calls = [pool.submit(0, time.sleep, 600), pool.submit(2, int, "seven")]
    with pytest.raises(RuntimeError, match=r"int failed on actor 2: ValueError: .*'seven'") as error_info:
        pool.gather(calls)
    assert not isinstance(error_info.value, ValueError)  # a failed run, not invalid input


def test_gather_raises_after_max_restarts(pool, tmp_path):
    log_path = tmp_path / "log"
    with pytest.raises(RuntimeError, match="crash_process failed on actor 0: the actor died"):
        pool.gather([pool.submit(0, crash_process, log_path)])
    assert log_path.read_text() == "x" * (1 + MAX_RESTARTS)


@pytest.mark.parametrize(
    ("actor_count", "resources", "message"),
    [(0, None, "at least one"), (2, {"widget": 1}, "widget.*has resources for 0")],
)
def test_open_pool_rejects_unsatisfiable_request(actor_count, resources, message):
    with pytest.raises(InputError, match=message), open_pool(actor_count, resources=resources):
        pass
