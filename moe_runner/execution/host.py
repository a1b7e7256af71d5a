"""The resources of the machine or container that this process runs in."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class _CgroupLayout:
    controller: str
    """Also the subdirectory of `CGROUP_ROOT`. Version 2 has one hierarchy, whose name is empty."""
    limit_file: str
    usage_file: str
    cache_keys: tuple[str, ...]
    """The entries of memory.stat for the page cache, which counts as used but is reclaimed on demand."""


_CGROUP_LAYOUTS = (
    _CgroupLayout(
        controller="",
        limit_file="memory.max",
        usage_file="memory.current",
        cache_keys=("active_file", "inactive_file"),
    ),
    _CgroupLayout(
        controller="memory",
        limit_file="memory.limit_in_bytes",
        usage_file="memory.usage_in_bytes",
        cache_keys=("total_active_file", "total_inactive_file"),
    ),
)


def get_free_memory_bytes() -> int:
    """The lowest of the machine's free memory and that of each cgroup (container) of this process."""
    free_byte_counts = [psutil.virtual_memory().available]
    for layout in _CGROUP_LAYOUTS:
        with suppress(OSError):  # not Linux
            for directory in _list_cgroup_directories(layout.controller):
                with suppress(OSError, ValueError):  # no such cgroup, or its limit is "max"
                    free_byte_counts.append(_read_free_bytes(directory, layout))
    return min(free_byte_counts)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """The process's cgroup and its ancestors. A container may see its own cgroup as the root."""
    for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
        _, controllers, path = line.split(":", maxsplit=2)
        if controller in controllers.split(","):
            cgroup = PurePosixPath(path.lstrip("/"))
            yield from (CGROUP_ROOT / controller / ancestor for ancestor in (cgroup, *cgroup.parents))


def _read_free_bytes(directory: Path, layout: _CgroupLayout) -> int:
    limit_bytes = int((directory / layout.limit_file).read_text())
    usage_bytes = int((directory / layout.usage_file).read_text())
    statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    cache_bytes = sum(int(statistics.get(key, 0)) for key in layout.cache_keys)
    return max(limit_bytes - usage_bytes + cache_bytes, 0)
