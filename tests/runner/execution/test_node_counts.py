import json

from tests.runner.execution.processes import start_python
from tests.runner.execution.two_nodes import start_two_nodes
from tests.runner.small_runs import write_tiny_replay_inputs


def test_sweep_executes_on_each_node_count(tmp_path):
    inputs = write_tiny_replay_inputs(tmp_path, [[[5, 1, 2, 8]] * 2] * 2)
    with start_two_nodes() as cluster:
        options = (
            "--ep",
            2,
            "--no-ray",
            "--execute",
            "--nodes",
            "2,1",
            "--actors",
            2,
            "--html",
            "page.html",
            "--json",
        )
        arguments = ("-m", "moe_runner", "sweep", *inputs, *options, "--address", cluster.address)
        with start_python(*arguments, env=cluster.env, cwd=tmp_path) as driver:
            stdout, stderr = driver.communicate(timeout=200)
    assert driver.returncode == 0, stderr
    one_node, two_nodes = json.loads(stdout)["points"]
    assert [one_node[name] for name in ("nodes", "executors", "actors")] == [1, 1, 2]
    assert [two_nodes[name] for name in ("nodes", "executors", "actors")] == [2, 2, 2]
    assert one_node["output_digest"] == two_nodes["output_digest"]
    assert "Ray nodes" in (tmp_path / "page.html").read_text()
