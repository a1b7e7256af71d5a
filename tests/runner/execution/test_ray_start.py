import os
import signal
import socket
import tempfile
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import ray
from packaging.version import Version

from moe_common.errors import InputError
from moe_runner.execution.ray_start import ray_session
from tests.runner.execution.processes import (
    create_private_home,
    get_command_line,
    read_report,
    resume_driver,
    start_driver,
    wait_until,
)

HAS_FORK_SERVER = Version(ray.__version__).release >= (2, 61)
MALFORMED_ADDRESSES = ("auto", "local", "", "ray://127.0.0.1:1", "127.0.0.1:port", "127.0.0..1:1")


@pytest.fixture
def env(tmp_path):
    """A driver's environment variables, with a new HOME and a TMPDIR short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        yield {**create_private_home(tmp_path / "home"), "TMPDIR": temporary_directory}


def list_descendants(driver):
    return psutil.Process(driver.pid).children(recursive=True)


def filter_running(processes):
    return [process for process in processes if process.is_running() and get_command_line(process)]


def find_session_directory(processes):
    """The private directory that contains Ray's temporary directory."""
    arguments = " ".join(map(get_command_line, processes)).split()
    option = next(argument for argument in arguments if argument.startswith("--temp_dir="))
    return Path(option.removeprefix("--temp_dir=")).parent


def list_created_files(env):
    paths = [*Path(env["HOME"]).iterdir(), *Path(env["TMPDIR"]).iterdir()]
    return [path for path in paths if path.name != "ray_bootstrap_config.yaml"]


def is_loopback_connection(connection):
    addresses = [ip_address(endpoint.ip) for endpoint in (connection.laddr, connection.raddr) if endpoint]
    return all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)


def assert_loopback_only(processes):
    connections = [connection for process in processes for connection in process.net_connections()]
    assert sum(connection.status == psutil.CONN_LISTEN for connection in connections) >= 5
    assert [connection for connection in connections if not is_loopback_connection(connection)] == []


@pytest.mark.embedded_ray
def test_consecutive_embedded_sessions_are_private_and_clean_up(env, tmp_path):
    env["TMPDIR"] = str(tmp_path / ("long" * 15))
    Path(env["TMPDIR"]).mkdir()
    (tmp_path / "argparse.py").write_text("raise SystemExit('imported from the current directory')")
    with start_driver("run_two_sessions", env=env, cwd=tmp_path) as driver:
        for _ in range(2):
            assert read_report(driver) == [7, 7]
            processes = list_descendants(driver)
            session_directory = find_session_directory(processes)
            assert session_directory.stat().st_mode & 0o777 == 0o700
            assert not any("dashboard/dashboard.py" in get_command_line(process) for process in processes)
            assert_loopback_only([psutil.Process(driver.pid), *processes])
            resume_driver(driver)

            changed_state_names = read_report(driver)
            assert changed_state_names == []
            assert filter_running(processes) == []
            assert list_descendants(driver) == []
            assert not session_directory.exists()
            assert list_created_files(env) == []
            resume_driver(driver)
        stdout, stderr = driver.communicate(timeout=60)
    assert stdout == ""
    assert stderr == "noise\nnoise\n"  # printed to stdout inside the sessions


@pytest.mark.embedded_ray
@pytest.mark.parametrize(
    ("function_name", "signal_name"),
    [
        ("run_until_stopped", "SIGINT"),
        ("run_until_stopped", "SIGTERM"),
        ("run_until_stopped", "SIGKILL"),
        ("run_until_stopped_without_fork_hook", "SIGKILL"),
    ],
)
def test_signal_to_driver_leaves_no_processes_or_files(env, function_name, signal_name):
    with start_driver(function_name, env=env) as driver:
        assert read_report(driver) == "busy"
        processes = list_descendants(driver)
        assert find_session_directory(processes).parent == Path(env["TMPDIR"])
        send_signal = os.killpg if signal_name == "SIGINT" else os.kill  # Ctrl-C signals the process group
        send_signal(driver.pid, signal.Signals[signal_name])
        assert driver.wait(60) != 0
        if signal_name == "SIGTERM":
            assert "SIGTERM received" not in driver.stderr.read()  # Ray's crash report
        if signal_name == "SIGKILL":
            wait_until(lambda: not filter_running(processes), timeout_s=30)
        assert filter_running(processes) == []
        assert list_created_files(env) == []


@pytest.mark.embedded_ray
def test_sigint_during_ray_start_leaves_no_processes_or_files(env):
    with start_driver("run_until_stopped", env=env) as driver:
        wait_until(lambda: any("raylet" in get_command_line(process) for process in list_descendants(driver)))
        processes = list_descendants(driver)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(60) != 0
        assert filter_running(processes) == []
        assert list_created_files(env) == []


@pytest.mark.embedded_ray
def test_concurrent_drivers_use_separate_ray_instances_despite_ray_address(env):
    with start_driver("report_cluster", env=env) as first_driver:
        first_address = read_report(first_driver)["address"]
        with start_driver("report_cluster", env={**env, "RAY_ADDRESS": first_address}) as second_driver:
            assert read_report(second_driver)["address"] != first_address
            for driver in (second_driver, first_driver):  # the second stops its Ray before the first resumes
                stdout, _ = driver.communicate("\n", timeout=120)
                assert stdout == "[7]\n"
                assert driver.returncode == 0


def test_invalid_address_is_rejected_without_starting_ray(env):
    with socket.socket() as closed_socket, socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        closed_socket.bind(("127.0.0.1", 0))
        _, closed_port = closed_socket.getsockname()
        _, unresponsive_port = unresponsive_server.getsockname()
        expected_messages = {
            f"127.0.0.1:{closed_port}": "no Ray cluster answers",
            f"127.0.0.1:{unresponsive_port}": "not a Ray head",
            **dict.fromkeys(MALFORMED_ADDRESSES, "not HOST:PORT"),
        }
        env["RAY_AUTH_TOKEN"] = "secret"
        with start_driver("report_join_errors", *expected_messages, env=env) as driver:
            for address, expected_message in expected_messages.items():
                report = read_report(driver)
                assert expected_message in report["message"]
                assert address in report["message"]
                assert not report["is_ray_running"]


@pytest.mark.embedded_ray
def test_object_store_larger_than_memory_is_rejected(env):
    with start_driver("report_start_error", 10**15, env=env) as driver:
        report = read_report(driver)
    assert "Ray cannot start with an object store of 1000000.0 GB" in report["message"]
    assert not report["is_ray_running"]
    assert list_created_files(env) == []


@pytest.mark.embedded_ray
def test_actors_reserve_one_npu_each_and_release_it(env):
    with start_driver("report_npu_pools", env=env) as driver:
        report = read_report(driver)
    assert sorted(report["visible_devices"]) == ["0", "1"]
    assert report["is_preloaded"] == [HAS_FORK_SERVER] * 2
    assert "actor 0 did not start in 1 s" in report["extra_pool_error"]
    assert report["next_pool_results"] == [7, 7]
    assert "Ray is not running" in report["closed_session_error"]
    assert not report["is_ray_running"]


def test_running_ray_is_used_and_left_running(shared_ray):
    running_address = ray.get_runtime_context().gcs_address
    handle = ray.put(7)
    for address in (None, running_address, running_address.replace("127.0.0.1", "localhost")):
        with ray_session(address, object_store_bytes=1):
            assert ray.get_runtime_context().gcs_address == running_address
    with (
        pytest.raises(InputError, match=f"already connected to the Ray at {running_address}"),
        ray_session("127.0.0.1:1", object_store_bytes=1),
    ):
        pass
    assert ray.is_initialized()
    assert ray.get(handle, timeout=60) == 7


@pytest.mark.embedded_ray
def test_ray_stops_only_after_session_in_other_thread_ends(env):
    with start_driver("run_sessions_in_two_threads", env=env) as driver:
        assert read_report(driver) == [7]
        assert read_report(driver) == {"is_ray_running": False}


@pytest.mark.embedded_ray
@pytest.mark.parametrize(
    ("attribute", "value", "expected_cause"),
    [
        ("ray.__version__", "2.48.0", "Ray 2.48.0 is too old"),
        ("ray._private.node.Node.start_api_server", None, "lacks ray._private.node:Node.start_api_server"),
    ],
    ids=["old version", "missing attribute"],
)
def test_unsupported_ray_is_rejected_before_it_starts(cli, monkeypatch, attribute, value, expected_cause):
    if value is None:
        monkeypatch.delattr(attribute)
    else:
        monkeypatch.setattr(attribute, value)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)  # an earlier test may have left Ray running
    monkeypatch.setattr(
        "moe_runner.execution.ray_internals.embedded.run_embedded_ray", lambda *_: pytest.fail("Ray started")
    )
    result = cli("replay", "--execute", 1)
    assert result.exit_code == 2
    message = " ".join(result.stderr.split())
    for expected_text in (expected_cause, "install 'ray>=", "--address", "--execute 0"):
        assert expected_text in message


@pytest.mark.embedded_ray
@pytest.mark.parametrize(
    ("function_name", "is_forked"),
    [("report_preload", HAS_FORK_SERVER), ("report_preload_without_fork_hook", False)],
)
def test_workers_are_forked_only_if_ray_has_the_hook(env, function_name, is_forked):
    with start_driver(function_name, env=env) as driver:
        assert read_report(driver) == [is_forked]
        processes = list_descendants(driver)
        assert_loopback_only([psutil.Process(driver.pid), *processes])
        driver.communicate("\n", timeout=60)
    assert driver.returncode == 0
    assert filter_running(processes) == []
    assert list_created_files(env) == []
