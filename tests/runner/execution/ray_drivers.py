"""Drivers that the Ray tests run as subprocesses: `python ray_drivers.py FUNCTION ARGS...`.

Each writes reports as lines of JSON to the original stdout.
"""

import hashlib
import inspect
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import ray  # imported before the session and without its settings, as in a notebook
from ray._private import ray_constants, services
from ray._private.node import Node

from moe_common.errors import InputError
from moe_runner.execution.cluster import list_live_nodes
from moe_runner.execution.pool import Patience, open_pool
from moe_runner.execution.ray_start import ray_session

STORE_BYTES = 2**27
UNUSED_MODULE = "tabnanny"
"""A standard module that an actor has only if it was preloaded."""


def write_report(value):
    print(json.dumps(value), file=sys.__stdout__, flush=True)


def report_and_pause(value):
    """Blocks until the test calls `resume_driver`."""
    write_report(value)
    sys.stdin.readline()


def call_actors(pool):
    """7 from each actor."""
    return pool.gather(pool.broadcast(abs, -7))


def capture_runtime_error(function, *args):
    """The message of the RuntimeError that the call raises, or None."""
    try:
        function(*args)
    except RuntimeError as error:
        return str(error)


def capture_process_state():
    return {
        "environment": dict(os.environ),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "node_methods": [Node.start_api_server, Node.start_raylet],
        "site_flags": services._site_flags,
        "is_cluster_enabled": ray_constants.ENABLE_RAY_CLUSTER,
        "stdout": sys.stdout,
        "is_ray_running": ray.is_initialized(),
    }


def run_two_sessions():
    """Pause inside each session, and after it with the names of the process state that has changed."""
    initial_state = capture_process_state()
    for _ in range(2):
        with ray_session(object_store_bytes=STORE_BYTES), open_pool(2) as pool:
            print("noise")
            report_and_pause(call_actors(pool))
        report_and_pause(
            [name for name, value in capture_process_state().items() if value != initial_state[name]]
        )


def run_until_stopped():
    with ray_session(object_store_bytes=STORE_BYTES), open_pool(2) as pool:
        call_actors(pool)
        calls = pool.broadcast(time.sleep, 600)
        write_report("busy")
        pool.gather(calls)


def report_cluster(address=None):
    """Report which Ray the session uses, and call an actor after the pause."""
    with ray_session(address, object_store_bytes=STORE_BYTES), open_pool(1) as pool:
        gcs_address = ray.get_runtime_context().gcs_address
        report_and_pause({"address": gcs_address, "node_count": len(list_live_nodes())})
        write_report(call_actors(pool))


def run_sessions_in_two_threads():
    """The session that started Ray ends while that of a second thread is still open."""
    second_session_started = threading.Event()

    def run_second_session():
        with ray_session(object_store_bytes=STORE_BYTES), open_pool(1) as pool:
            second_session_started.set()
            pool.gather(pool.broadcast(time.sleep, 0.5))
            write_report(call_actors(pool))

    with ray_session(object_store_bytes=STORE_BYTES):
        threading.Thread(target=run_second_session).start()
        second_session_started.wait(120)
    write_report({"is_ray_running": ray.is_initialized()})


def report_session_error(address, object_store_bytes):
    message = None
    try:
        with ray_session(address, object_store_bytes=int(object_store_bytes)):
            pass
    except InputError as error:
        message = str(error)
    write_report({"message": message, "is_ray_running": ray.is_initialized()})


def report_join_errors(*addresses):
    for address in addresses:
        report_session_error(address, STORE_BYTES)


def report_start_error(object_store_bytes):
    report_session_error(None, object_store_bytes)


def report_spilled_files():
    """Send each of eight actors a quarter of the store: first dropping the handles, then retaining them."""
    with ray_session(object_store_bytes=STORE_BYTES), open_pool(8) as pool:
        session_directory = Path(ray._private.worker._global_node.get_session_dir_path())
        retained_objects = []
        for retain_handles in (False, True):
            for actor_index in range(pool.size):
                handle = pool.share(np.ones(STORE_BYTES // 4, np.uint8))
                call = pool.submit(actor_index, np.count_nonzero, handle)
                assert pool.gather([call]) == [STORE_BYTES // 4]
                retained_objects.append(call)
                if retain_handles:
                    retained_objects.append(handle)
                del handle
                time.sleep(0.05)  # the store frees a dropped value asynchronously
            write_report([path.name for path in session_directory.glob("ray_spilled_objects*/*")])


def report_npu_pools():
    """Open pools on a Ray that declares two NPUs."""
    report = {}
    with ray_session(object_store_bytes=STORE_BYTES, resources={"NPU": 2}, preload=[UNUSED_MODULE]):
        with open_pool(2, resources={"NPU": 1}) as pool:
            report["visible_devices"] = pool.gather(pool.broadcast(os.getenv, "ASCEND_RT_VISIBLE_DEVICES"))
            report["is_preloaded"] = pool.gather(pool.broadcast(lambda: UNUSED_MODULE in sys.modules))
            with open_pool(1, resources={"NPU": 1}, patience=Patience(frozen_s=1, start_s=1)) as extra_pool:
                report["extra_pool_error"] = capture_runtime_error(call_actors, extra_pool)
        with open_pool(2, resources={"NPU": 1}) as pool:
            report["next_pool_results"] = call_actors(pool)
    report["closed_session_error"] = capture_runtime_error(pool.share, 1)
    report["is_ray_running"] = ray.is_initialized()
    write_report(report)


def report_preload():
    """Only a forked actor has the preloaded module."""
    with ray_session(object_store_bytes=STORE_BYTES, preload=[UNUSED_MODULE]), open_pool(1) as pool:
        report_and_pause(pool.gather(pool.broadcast(lambda: UNUSED_MODULE in sys.modules)))


def remove_fork_hook():
    """Rename the hook, as a Ray release might."""
    services._renamed_site_flags = services._site_flags
    del services._site_flags
    code = services.start_raylet.__code__
    names = tuple("_renamed_site_flags" if name == "_site_flags" else name for name in code.co_names)
    services.start_raylet.__code__ = code.replace(co_names=names)


def report_preload_without_fork_hook():
    remove_fork_hook()
    report_preload()


def run_until_stopped_without_fork_hook():
    remove_fork_hook()
    run_until_stopped()


def join_until_stopped(address):
    """Pause after a joined session with its effects on the process, then inside a second one."""
    initial_state = capture_process_state()
    with ray_session(address, object_store_bytes=STORE_BYTES):
        pass
    changed_names = [name for name, value in capture_process_state().items() if value != initial_state[name]]
    is_embedded_imported = "moe_runner.execution.ray_internals.embedded" in sys.modules
    report_and_pause({"changed_state_names": changed_names, "is_embedded_imported": is_embedded_imported})
    with ray_session(address, object_store_bytes=STORE_BYTES):
        report_and_pause("joined")


def report_join_error_without_raylet(address):
    """Hide the machine's processes, since the tests' nodes all run on it."""
    with patch("psutil.process_iter", return_value=[]):
        report_join_errors(address)


def report_actor_error(address):
    with ray_session(address, object_store_bytes=STORE_BYTES), open_pool(2) as pool:
        write_report(capture_runtime_error(call_actors, pool))


def get_node_id():
    return ray.get_runtime_context().get_node_id()


def get_result_length(response):
    _, result = response
    return len(result)


def transfer_result_between_nodes(address):
    """After the pause, the actor on the head node needs a result that is stored on the worker node."""
    with (
        ray_session(address, object_store_bytes=STORE_BYTES),
        open_pool(2, patience=Patience(frozen_s=2)) as pool,
    ):
        head_actor_index = pool.gather(pool.broadcast(get_node_id)).index(get_node_id())
        remote_handle = pool.submit(1 - head_actor_index, np.ones, 2**17).result_handle
        ray.wait([remote_handle], timeout=120, fetch_local=False)
        report_and_pause("ready")
        [length] = pool.gather([pool.submit(head_actor_index, get_result_length, remote_handle)])
        write_report({"length": length, "notes": pool.notes})


def multiply_when_released(values, factor, release_path):
    Path(f"{release_path}-awaited-by-{os.getpid()}").touch()
    while not Path(release_path).exists():
        time.sleep(0.02)
    return values * factor


def run_blocking_batches(address, release_directory):
    """Run batches of calls on four actors. Batch i blocks until the test creates `release_directory`/i.

    At the pause batch 2 is running, and the results of a repeated batch 0 are on the nodes, not yet fetched.
    """
    with (
        ray_session(address, object_store_bytes=STORE_BYTES),
        open_pool(4, patience=Patience(frozen_s=8)) as pool,
    ):
        raylet_pids = pool.gather(pool.broadcast(os.getppid))
        write_report({"raylet_pids": raylet_pids, "actor_pids": pool.gather(pool.broadcast(os.getpid))})

        def submit_batch(batch_index):
            values = pool.share(np.arange(2**17) + batch_index)
            release_path = f"{release_directory}/{batch_index}"
            return [
                pool.submit(actor_index, multiply_when_released, values, actor_index, release_path)
                for actor_index in range(pool.size)
            ]

        def report_results(calls):
            digest = hashlib.sha256(np.stack(pool.gather(calls))).hexdigest()
            write_report({"digest": digest, "notes": pool.notes})

        for batch_index in range(2):
            report_results(submit_batch(batch_index))
        finished_calls = submit_batch(0)
        result_handles = [call.result_handle for call in finished_calls]
        ray.wait(result_handles, num_returns=pool.size, timeout=120, fetch_local=False)
        running_calls = submit_batch(2)
        report_and_pause("submitted")
        report_results(running_calls)
        report_results(finished_calls)


def prefer_head_node():
    """Older Ray versions attach a driver to any node that has its IP address, which both test nodes have."""
    parameters = inspect.signature(services.get_node_to_connect_for_driver).parameters
    if "HEAD_NODE_ID" in os.environ and "gcs_address" in parameters:
        node_id = os.environ["HEAD_NODE_ID"]
        services.get_node_to_connect_for_driver = lambda address, _: services.get_node(address, node_id)


if __name__ == "__main__":
    prefer_head_node()
    _, function_name, *arguments = sys.argv
    globals()[function_name](*arguments)
