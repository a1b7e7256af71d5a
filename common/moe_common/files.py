"""Output files that are complete or absent, and that never replace an input or part of a run."""

import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moe_common.errors import InputError
from moe_common.signals import exit_on_signals

RUN_RECORD_FILE = "run.json"
"""Marks a run directory, and lists its tables."""

_REPORT_SUFFIXES = (".html", ".md")  # never read from an input directory
_MAX_LINK_DEPTH = 40  # the kernel's limit


def check_output_path(path: str | Path, force: bool = False, inputs: Iterable[object] = ()) -> None:
    """Raise unless `path` may be written. Call it before long work.

    `force` allows replacing a file, unless it belongs to a run directory or is one of `inputs`: the
    command's input files and directories. Elements of `inputs` that name no file are ignored.
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory; give a file name")
    if not path.exists():
        return
    for input_path in _list_input_files(inputs):
        if path.samefile(input_path):
            raise InputError(
                f"the output {path} is the same file as the input {input_path}; choose another name"
            )
    if _find_descriptor(path) is not None:
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; give a file name")
    if _is_run_file(path.resolve()):
        raise InputError(f"{path} is part of the run in {path.resolve().parent}; choose another name")
    if any(_is_redirected_to(path, descriptor) for descriptor in (1, 2)):
        raise InputError(f"stdout or stderr is redirected to {path}; choose another name, or use /dev/stdout")
    if not force:
        raise FileExistsError(f"{path} already exists; choose another name, or pass --force to replace it")


@contextmanager
def write_output(path: str | Path, force: bool = False) -> Iterator[Path]:
    """`write_atomically` for a path that a user gave. A stream such as /dev/stdout is appended to."""
    check_output_path(path, force)
    descriptor = _find_descriptor(Path(path))
    if descriptor is None:
        with write_atomically(path) as temporary_path:
            yield temporary_path
            check_output_path(path, force)  # another process may have created it meanwhile
        return
    with exit_on_signals(), tempfile.NamedTemporaryFile(suffix=Path(path).name[-100:]) as temporary_file:
        yield Path(temporary_file.name)
        sys.stdout.flush()
        with os.fdopen(descriptor, "wb", closefd=False) as stream:
            shutil.copyfileobj(temporary_file, stream)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path with the same extension; on success, sync it and rename it to `path`.

    A replaced file's permissions are kept. The temporary file is also removed on SIGTERM.
    """
    target_path = Path(path).resolve()
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(f".{secrets.token_hex(4)}.{Path(path).name[-100:]}")
    with exit_on_signals():
        try:
            temporary_path.touch(0o600 if target_path.exists() else 0o666, exist_ok=False)
            yield temporary_path
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            if target_path.exists():
                copy_permissions(target_path, temporary_path)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)


def copy_permissions(source_path: Path, target_path: Path) -> None:
    """Copy the mode, and the group and owner as far as this user may set them."""
    status = source_path.stat()
    with suppress(OSError):
        os.chown(target_path, -1, status.st_gid)
        os.chown(target_path, status.st_uid, -1)
    shutil.copymode(source_path, target_path)


def _list_input_files(inputs: Iterable[object]) -> Iterator[Path]:
    for value in inputs:
        if not isinstance(value, str | Path):
            continue
        if os.path.isfile(value):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            yield Path(value)
        elif os.path.isdir(value):  # noqa: PTH112
            for path in Path(value).rglob("*"):
                if path.is_file() and path.suffix.lower() not in _REPORT_SUFFIXES:
                    yield path


def _find_descriptor(path: Path) -> int | None:
    """The file descriptor of this process that `path` links to, such as 1 for /dev/stdout."""
    for _ in range(_MAX_LINK_DEPTH):
        path = path.parent.resolve() / path.name
        if match := re.fullmatch(rf"(?:/proc/{os.getpid()}|/dev)/fd/(\d+)", str(path)):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _is_redirected_to(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:  # the descriptor is closed
        return False


def _is_run_file(path: Path) -> bool:
    try:
        table_names = json.loads((path.parent / RUN_RECORD_FILE).read_bytes())["tables"]
        return path.name in (RUN_RECORD_FILE, *(f"{name}.parquet" for name in table_names))
    except (OSError, ValueError, KeyError, TypeError):  # not a run directory
        return False
