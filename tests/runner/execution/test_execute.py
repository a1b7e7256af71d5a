from dataclasses import replace

import pytest
import ray

from moe_common.errors import InputError
from moe_runner.deployment.deployment import make_deployment
from moe_runner.execution import execute, nodes, session
from moe_runner.execution.cluster import Node
from moe_runner.execution.execute import execute_work_items
from moe_runner.execution.options import ExecutionOptions
from tests.runner.execution.small_work_items import SMALL_MODEL, make_work_items


@pytest.fixture
def forbid_ray_start(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(session, "ray_session", lambda *_, **__: pytest.fail("Ray was started"))


def make_two_core_deployment():
    deployment = make_deployment(SMALL_MODEL)
    return replace(deployment, chip=replace(deployment.chip, cube_cores=2))


def test_two_actors_per_core_give_same_digest(shared_ray):
    deployment = make_two_core_deployment()
    expected = execute_work_items(make_work_items(), deployment, ExecutionOptions(actors=2))
    actual = execute_work_items(make_work_items(), deployment, ExecutionOptions(actors=4))
    assert actual.output_digest == expected.output_digest
    assert actual.mismatch_count == 0


def test_actor_count_above_core_count_must_be_a_multiple(shared_ray):
    with pytest.raises(InputError, match="give 2 or 4"):
        execute_work_items(make_work_items(), make_two_core_deployment(), ExecutionOptions(actors=3))


def test_resume_skips_journaled_layer_and_repeats_truncated_layer(shared_ray, tmp_path):
    arguments = make_work_items(), make_deployment(SMALL_MODEL), ExecutionOptions(actors=1)
    expected = execute_work_items(*arguments, journal_directory=tmp_path)
    original_inode = (tmp_path / "layer-0.json").stat().st_ino
    (tmp_path / "layer-3.json").write_text('{"items": {"st')
    resumed = execute_work_items(*arguments, journal_directory=tmp_path)
    assert resumed.output_digest == expected.output_digest
    assert "1 of 2 layers" in resumed.notes[0]
    assert (tmp_path / "layer-0.json").stat().st_ino == original_inode


def test_work_item_larger_than_free_memory_is_rejected(forbid_ray_start):
    deployment = make_deployment(replace(SMALL_MODEL, hidden=2**20, expert_width=2**20))
    with pytest.raises(InputError, match=r"step \d, layer 0, device \d .* GB of memory .* --execute 0"):
        execute_work_items(make_work_items(), deployment, ExecutionOptions())


def report_free_bytes(byte_count):
    """A function for an executor to call instead of `get_free_memory_bytes`."""
    return lambda: byte_count


@pytest.mark.parametrize(("executor_count", "free_bytes"), [(1, 5 * 10**8), (2, 10**9)])
def test_node_runs_as_many_executors_as_fit_in_its_memory(
    shared_ray, monkeypatch, executor_count, free_bytes
):
    monkeypatch.setattr(Node, "cpu_count", 2)
    monkeypatch.setattr(nodes, "get_free_memory_bytes", report_free_bytes(free_bytes))
    result = execute_work_items(make_work_items(), make_deployment(SMALL_MODEL), ExecutionOptions(actors=1))
    assert result.resources.executor_count == executor_count


def test_work_item_larger_than_a_running_nodes_memory_is_rejected(shared_ray, monkeypatch):
    monkeypatch.setattr(nodes, "get_free_memory_bytes", report_free_bytes(2 * 10**8))
    with pytest.raises(InputError, match=r"and 0\.2 GB is free on node 127\.0\.0\.1"):
        execute_work_items(make_work_items(), make_deployment(SMALL_MODEL), ExecutionOptions(actors=1))


def test_more_nodes_than_the_cluster_has_are_rejected(shared_ray):
    with pytest.raises(InputError, match="--nodes 2 is more than the 1 node that can execute"):
        execute_work_items(make_work_items(), make_deployment(SMALL_MODEL), ExecutionOptions(nodes=2))


@pytest.mark.parametrize(("verify", "expected"), [("auto", "checksum"), ("full", "full")])
def test_verify_full_overrides_the_size_limit(shared_ray, monkeypatch, verify, expected):
    monkeypatch.setattr(execute, "MAX_FULL_CHECK_MACS", 0)
    options = ExecutionOptions(actors=1, verify=verify)
    assert (
        execute_work_items(make_work_items(), make_deployment(SMALL_MODEL), options).verification == expected
    )


@pytest.mark.parametrize("dimension", ["hidden", "latent_size", "expert_width"])
def test_odd_dimension_is_rejected_for_mxfp4(forbid_ray_start, dimension):
    deployment = make_deployment(replace(SMALL_MODEL, **{dimension: 77}), quant="mxfp4")
    with pytest.raises(InputError, match=r"--quant mxfp4 .* odd \w+ \w+ 77 .* --execute 0"):
        execute_work_items(make_work_items(), deployment, ExecutionOptions())
