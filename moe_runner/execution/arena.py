"""Shared memory in which an executor keeps a task's arrays, and which the actors of its node map.

Unlike Ray's object store, it takes no copy, and every task reuses the same pages. It is an anonymous file: it
needs no space in /dev/shm, and disappears with the last process that uses it.
"""

import ctypes
import math
import mmap
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aicore_kernels.matmul.codegen.target import CACHE_LINE_BYTES
from moe_common.arrays import round_up

_HUGE_PAGE_BYTES = 2**21
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_LIBC = ctypes.CDLL(None, use_errno=True)  # some builds of Python lack os.memfd_create


class ArenaFile(NamedTuple):
    path: str
    """Under /proc, which gives access to the processes of the same user only."""
    inode: int

    def is_open(self) -> bool:
        try:
            return Path(self.path).stat().st_ino == self.inode
        except OSError:
            return False


class ArenaReference(NamedTuple):
    """A pickled value whose arrays are in an arena."""

    file: ArenaFile
    pickled_value: bytes
    buffer_ranges: list[slice]


class Arena:
    """A stack allocator. Memory is committed up to the highest offset ever allocated."""

    def __init__(self, capacity_bytes: int) -> None:
        descriptor = _LIBC.memfd_create(b"moe-runner", 1)  # MFD_CLOEXEC
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
        self._stream = os.fdopen(descriptor, "rb", buffering=0)  # closes the file with this object
        os.ftruncate(descriptor, round_up(capacity_bytes, _HUGE_PAGE_BYTES) + _HUGE_PAGE_BYTES)
        self._file = ArenaFile(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino)
        self._bytes = _map_aligned(descriptor)
        self._used_bytes = 0
        self.committed_bytes = 0

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialized array, aligned to a cache line. It is valid until the current scope ends."""
        start = round_up(self._used_bytes, CACHE_LINE_BYTES)
        end = start + math.prod(shape) * np.dtype(dtype).itemsize
        if end > len(self._bytes):
            raise MemoryError(
                f"a task needs more than the {len(self._bytes):,} bytes of its executor's arena"
            )
        self._used_bytes = end
        if end > self.committed_bytes:
            self._commit_pages(round_up(end, _HUGE_PAGE_BYTES))
        return self._bytes[start:end].view(dtype).reshape(shape)

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        """Free what the block allocates when it ends."""
        used_bytes = self._used_bytes
        try:
            yield
        finally:
            self._used_bytes = used_bytes

    def put_value(self, value: Any) -> ArenaReference:
        """For `load_value`. Contiguous arrays are passed by offset, after a copy if they lie elsewhere."""
        buffer_ranges = []

        def add_buffer(buffer: pickle.PickleBuffer) -> None:
            array = np.frombuffer(buffer.raw(), np.uint8)
            if not np.may_share_memory(array, self._bytes):
                source, array = array, self.allocate_array(array.shape, np.uint8)
                array[:] = source
            start = array.ctypes.data - self._bytes.ctypes.data
            buffer_ranges.append(slice(start, start + len(array)))

        return ArenaReference(self._file, pickle.dumps(value, 5, buffer_callback=add_buffer), buffer_ranges)

    def _commit_pages(self, end: int) -> None:
        """Request huge pages, without which every actor takes a page fault for every 4 KiB that it uses.

        Linux grants them from 6.1 on, for ranges that have a page. Where it does not, small pages remain.
        """
        pages = self._bytes[self.committed_bytes : end]
        pages[::_HUGE_PAGE_BYTES] = 0
        _LIBC.madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), _MADV_COLLAPSE)
        self.committed_bytes = end


_mapped_arenas: dict[ArenaFile, NDArray[np.uint8]] = {}


def load_value(reference: ArenaReference) -> Any:
    """The value that another process of this node shared. Its arrays are views of that process's arena."""
    if reference.file not in _mapped_arenas:
        for file in list(_mapped_arenas):
            if not file.is_open():  # a mapping would keep a dead executor's memory allocated
                del _mapped_arenas[file]
        with Path(reference.file.path).open("r+b") as stream:
            if os.fstat(stream.fileno()).st_ino != reference.file.inode:
                raise FileNotFoundError(f"the executor that owned {reference.file.path} has exited")
            _mapped_arenas[reference.file] = _map_aligned(stream.fileno())
    arena_bytes = _mapped_arenas[reference.file]
    buffers = [arena_bytes[buffer_range].data for buffer_range in reference.buffer_ranges]
    return pickle.loads(reference.pickled_value, buffers=buffers)


def _map_aligned(descriptor: int) -> NDArray[np.uint8]:
    """Map all but the last huge page of a file, at an address that huge pages can be mapped at."""
    address_range = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
    start = -address_range.ctypes.data % _HUGE_PAGE_BYTES
    aligned_range = address_range[start : start - _HUGE_PAGE_BYTES]
    _LIBC.mmap.restype = ctypes.c_void_p
    address = _LIBC.mmap(
        ctypes.c_void_p(aligned_range.ctypes.data),
        ctypes.c_size_t(len(aligned_range)),
        mmap.PROT_READ | mmap.PROT_WRITE,
        mmap.MAP_SHARED | _MAP_FIXED,
        descriptor,
        ctypes.c_long(0),
    )
    if address != aligned_range.ctypes.data:
        raise OSError(ctypes.get_errno(), f"mmap of an arena failed: {os.strerror(ctypes.get_errno())}")
    return aligned_range
