"""Reads and writes run directories. A directory that contains `run.json` is complete.

All files are first written to the staging directory `unfinished/`. The tables are then moved up, and
`run.json` last, so a full disk stops a run before it has modified the previous one.
"""

import fcntl
import hashlib
import json
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.parquet as pq

from moe_common.errors import InputError
from moe_common.files import RUN_RECORD_FILE, copy_permissions, write_atomically
from moe_runner.runs.validation import REQUIRED_COLUMNS, find_invalid_key, is_table_consistent

FORMAT_VERSION = 1

_STAGING_DIRECTORY = "unfinished"
_SETTINGS_FILE = "settings.json"


def generate_run_path() -> Path:
    """A path under ./runs that sorts by time and is unique among concurrent runs."""
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def describe_resume(run_directory: Path, force: bool) -> str:
    """How to continue a run that was started with this `--out` and `--force`."""
    command = "the command without --force and" if force else "the command"
    out = shlex.quote(str(run_directory))
    return f"Finished layers are kept. To continue, repeat {command} with --out {out} --resume"


def is_unfinished(run_directory: Path) -> bool:
    return (run_directory / _STAGING_DIRECTORY / _SETTINGS_FILE).is_file()


def read_run(run_directory: Path) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    """The contents of `run.json`, and the tables. The errors say why there is no readable run."""
    record = _read_record(run_directory)
    if invalid_key := find_invalid_key(record):
        raise _make_corruption_error(
            run_directory / RUN_RECORD_FILE, f"{invalid_key} is missing or invalid", hint="replay again"
        )
    table_names = dict.fromkeys([*record["tables"], *REQUIRED_COLUMNS])
    return record, {name: _read_table(run_directory, name, record) for name in table_names}


def list_run_files(run_directory: Path) -> list[Path]:
    """The files of the run in `run_directory`; none if it contains no complete run."""
    try:
        table_names = _read_record(run_directory)["tables"]
    except (InputError, FileNotFoundError):
        return []
    return [run_directory / RUN_RECORD_FILE, *(_get_table_path(run_directory, name) for name in table_names)]


def _read_record(run_directory: Path) -> dict[str, Any]:
    """Validates only what identifies a run and its files, so that `--force` can replace a damaged run."""
    path_hint = "give a directory that `moe-runner replay` wrote"
    record_path = run_directory / RUN_RECORD_FILE
    if not run_directory.exists():
        raise FileNotFoundError(f"{run_directory} does not exist; {path_hint}")
    if not record_path.is_file():
        if is_unfinished(run_directory):
            raise InputError(
                f"the run in {run_directory} is incomplete: it was interrupted or is still running; "
                f"to finish it, repeat the replay with --out {run_directory} --resume"
            )
        raise InputError(
            f"{run_directory} is not a complete run directory: it has no {RUN_RECORD_FILE}; {path_hint}"
        )
    record = _read_json_object(record_path, hint="replay again")
    format_version = record.get("format_version")
    if not isinstance(format_version, int):
        raise _make_corruption_error(record_path, "no integer format_version", hint="replay again")
    if format_version > FORMAT_VERSION:
        raise InputError(
            f"{run_directory} has run format {format_version}, newer than the format {FORMAT_VERSION} "
            "that this version reads; upgrade moe-runner"
        )
    table_names = record.get("tables")
    if "moe_runner_version" not in record or not isinstance(table_names, list):
        raise _make_corruption_error(record_path, "no moe_runner_version or tables", hint="replay again")
    return record | {"tables": list(map(str, table_names))}


def _read_table(run_directory: Path, name: str, record: Mapping[str, Any]) -> pa.Table:
    path = _get_table_path(run_directory, name)
    hint = "restore the file or replay again"
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read()
        if isinstance(record.get("checksums"), dict):
            is_intact = _hash_file(path) == record["checksums"].get(name)
        else:
            is_intact = is_table_consistent(name, table, record)
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise InputError(
            f"the run in {run_directory} is incomplete: {path.name} is missing or damaged ({error}); {hint}"
        ) from None
    if not is_intact:
        raise InputError(
            f"the run in {run_directory} is damaged: {path.name} does not match {RUN_RECORD_FILE}, "
            f"so one of them was replaced or edited; {hint}"
        )
    return table


def check_destination(run_directory: Path, force: bool, resume: bool, inputs: Iterable[object] = ()) -> None:
    """Raise unless a run with these options may write to `run_directory`, and keeps its `inputs`.

    Elements of `inputs` that name no file or directory are ignored.
    """
    _check_inputs_are_kept(run_directory, inputs)
    if force and resume:
        raise InputError("--force restarts a run and --resume continues it; pass only one of them")
    if resume:
        if not is_unfinished(run_directory):
            state = (
                "is already complete" if (run_directory / RUN_RECORD_FILE).exists() else "was never started"
            )
            raise InputError(
                f"the run in {run_directory} {state}, so there is nothing to resume; omit --resume"
            )
    elif is_unfinished(run_directory):
        if not force:
            raise FileExistsError(
                f"{run_directory} already contains an unfinished run; continue it with --resume, "
                "restart it with --force, or choose another --out"
            )
    elif run_directory.exists() and not _is_empty_directory(run_directory):
        if not list_run_files(run_directory):
            raise FileExistsError(
                f"{run_directory} already exists and is not a run directory of this version, so --force "
                "does not replace it; choose another --out"
            )
        if not force:
            raise FileExistsError(
                f"{run_directory} already contains a run; replace it with --force or choose another --out"
            )


@contextmanager
def lock_run_directory(
    run_directory: Path, settings: Mapping[str, Any], force: bool, resume: bool
) -> Iterator[Path]:
    """Lock `run_directory` for one run, which must call `commit_run`. Yields the journal directory.

    `settings` has every value that determines the result. If the run fails, the journal is kept for `resume`.
    """
    check_destination(run_directory, force, resume)
    created_directories = [path for path in (run_directory, *run_directory.parents) if not path.exists()]
    staging_directory = run_directory / _STAGING_DIRECTORY
    journal_directory = staging_directory / "journal"
    with _acquire_lock(run_directory):
        check_destination(run_directory, force, resume)  # another run may have locked it since the check
        if resume:
            _check_settings_unchanged(run_directory, settings)
        try:
            if not resume:
                shutil.rmtree(journal_directory, ignore_errors=True)
                _write_json(staging_directory / _SETTINGS_FILE, settings)
            journal_directory.mkdir(exist_ok=True)
            yield journal_directory
        except BaseException:
            for table_path in staging_directory.glob("*.parquet"):
                table_path.unlink()
            if not any(journal_directory.glob("*")):  # nothing to resume, so a retry must not need --force
                shutil.rmtree(staging_directory, ignore_errors=True)
                with suppress(OSError):
                    for path in created_directories:
                        path.rmdir()
            raise
        shutil.rmtree(staging_directory, ignore_errors=True)
    with suppress(OSError):
        staging_directory.rmdir()  # NFS keeps the directory while the lock file is open


def commit_run(run_directory: Path, record: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> None:
    """Write a run into the locked `run_directory`. It replaces a previous run's files, and no others."""
    staging_directory = run_directory / _STAGING_DIRECTORY
    for name, table in tables.items():
        staged_path = _get_table_path(staging_directory, name)
        with write_atomically(staged_path) as temporary_path, temporary_path.open("wb") as file:
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)
    checksums = {name: _hash_file(_get_table_path(staging_directory, name)) for name in tables}
    stored_record = {
        "format_version": FORMAT_VERSION,
        **record,
        "tables": list(tables),
        "checksums": checksums,
    }
    _write_json(staging_directory / RUN_RECORD_FILE, stored_record)

    record_path = run_directory / RUN_RECORD_FILE
    if previous_paths := list_run_files(run_directory):
        for name in tables:
            previous_path = _get_table_path(run_directory, name)
            if previous_path.exists() and previous_path not in previous_paths:
                raise FileExistsError(
                    f"{previous_path} is not part of the previous run, so --force does not replace it; "
                    "move it or choose another --out"
                )
            permission_source = previous_path if previous_path.exists() else record_path
            copy_permissions(permission_source, _get_table_path(staging_directory, name))
        copy_permissions(record_path, staging_directory / RUN_RECORD_FILE)
        for previous_path in previous_paths:  # run.json is first
            previous_path.unlink(missing_ok=True)
    for name in tables:
        _get_table_path(staging_directory, name).replace(_get_table_path(run_directory, name))
    (staging_directory / RUN_RECORD_FILE).replace(record_path)


@contextmanager
def _acquire_lock(run_directory: Path) -> Iterator[None]:
    """Create the staging directory and lock it. The kernel releases the lock if the process dies."""
    staging_directory = run_directory / _STAGING_DIRECTORY
    lock_path = staging_directory / "lock"
    if staging_directory.exists() and not lock_path.exists() and any(staging_directory.iterdir()):
        raise FileExistsError(
            f"{staging_directory} was not written by moe-runner; move it or choose another --out"
        )
    staging_directory.mkdir(parents=True, exist_ok=True)
    with lock_path.open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"another run is writing to {run_directory}; wait, or choose another --out"
            ) from None
        yield


def _check_inputs_are_kept(run_directory: Path, inputs: Iterable[object]) -> None:
    run_files = {path.resolve() for path in list_run_files(run_directory)}
    staging_directory = (run_directory / _STAGING_DIRECTORY).resolve()
    for value in inputs:
        # Path.exists raises on a name that is too long.
        if not isinstance(value, str | Path) or not os.path.exists(value):  # noqa: PTH110
            continue
        path = Path(value).resolve()
        is_run_directory = bool(run_files) and path == run_directory.resolve()
        if path in run_files or is_run_directory or path.is_relative_to(staging_directory):
            raise InputError(
                f"a run in {run_directory} would replace the input {value}; choose another --out"
            )


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_empty_directory(path: Path) -> bool:
    """Whether `path` is a directory with no entries other than the staging directory."""
    return path.is_dir() and all(entry.name == _STAGING_DIRECTORY for entry in path.iterdir())


def _get_table_path(directory: Path, table_name: str) -> Path:
    return directory / Path(f"{table_name}.parquet").name  # prevents path traversal from names in run.json


def _check_settings_unchanged(run_directory: Path, settings: Mapping[str, Any]) -> None:
    settings_path = run_directory / _STAGING_DIRECTORY / _SETTINGS_FILE
    stored_settings = _read_json_object(settings_path, hint="restart the run with --force")
    changes = []
    for name, value in json.loads(json.dumps(settings)).items():  # the round trip converts tuples to lists
        stored_value = stored_settings.get(name)
        if stored_value == value:
            continue
        if isinstance(value, dict):
            changes.append(f"{name} differs")
        else:
            changes.append(f"{name} was {stored_value} and is now {value}")
    if changes:
        raise InputError(
            f"cannot resume {run_directory} with changed settings: {'; '.join(changes)}. "
            "Repeat the original command (--actors and --address may change), or restart with --force"
        )


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def _read_json_object(path: Path, hint: str) -> dict[str, Any]:
    """Read a file from `_write_json`. If it is damaged, the error ends with `hint`."""

    def reject_constant(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not valid JSON")

    try:
        content = json.loads(path.read_bytes(), parse_constant=reject_constant)
    except (ValueError, RecursionError) as error:
        raise _make_corruption_error(path, str(error), hint) from None
    if not isinstance(content, dict):
        raise _make_corruption_error(path, "not a JSON object", hint)
    return content


def _make_corruption_error(path: Path, cause: str, hint: str) -> InputError:
    return InputError(f"{path} is damaged or was not written by moe-runner ({cause}); {hint}")
