from types import SimpleNamespace

import psutil
import pytest

from moe_runner.execution import host

MACHINE_FREE_BYTES = 1000


def make_v2_files(directory, limit, usage=300):
    return {
        f"{directory}/memory.max": limit,
        f"{directory}/memory.current": usage,
        f"{directory}/memory.stat": "anon 200\nshmem 70\nactive_file 10\ninactive_file 20\n",
    }


V1_FILES = {
    "memory/memory.limit_in_bytes": 800,
    "memory/memory.usage_in_bytes": 300,
    "memory/memory.stat": "inactive_file 1\ntotal_active_file 10\ntotal_inactive_file 20\n",
}
CASES = {
    "no cgroups": (None, {}, MACHINE_FREE_BYTES),
    "no limit": ("0::/", make_v2_files(".", limit="max"), MACHINE_FREE_BYTES),
    "limit above the machine": ("0::/", make_v2_files(".", limit=5000), MACHINE_FREE_BYTES),
    "container": ("0::/", make_v2_files(".", limit=800), 530),
    "over the limit": ("0::/", make_v2_files(".", limit=100), 0),
    "ancestor": ("0::/job/step", make_v2_files("job", limit=500) | make_v2_files("job/step", limit=800), 230),
    "version 1 container": ("4:memory:/docker/abc\n3:cpu,cpuacct:/\n0::/", V1_FILES, 530),
}


@pytest.mark.parametrize(("membership", "files", "expected_bytes"), CASES.values(), ids=CASES)
def test_free_memory_is_lowest_of_machine_and_cgroups(
    tmp_path, monkeypatch, membership, files, expected_bytes
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE_FREE_BYTES))
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    if membership is not None:
        host.CGROUP_MEMBERSHIP_PATH.write_text(membership)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert host.get_free_memory_bytes() == expected_bytes
