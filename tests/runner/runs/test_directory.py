import errno
import json
import shutil
from dataclasses import asdict
from functools import reduce
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from moe_common.errors import InputError
from moe_runner import open_run, replay
from moe_runner.runs.directory import check_destination, generate_run_path, lock_run_directory
from moe_runner.runs.schema import TABLES
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace

FORMAT_1_RUN = Path(__file__).parents[1] / "released" / "format_1" / "run"
STORED_TABLES = sorted(path.stem for path in FORMAT_1_RUN.glob("*.parquet"))


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    return save_run(tmp_path_factory.mktemp("run"), ep=4).path


def save_run(out, ep=2, **options):
    return replay(make_tiny_trace(2), TINY_MODEL, ep=ep, execute=0, out=out, **options)


def read_tree(directory):
    """The bytes of each file under `directory`, and None for each subdirectory."""
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def create_interrupted_run(run_directory, settings):
    with (
        pytest.raises(KeyboardInterrupt),
        lock_run_directory(run_directory, settings, force=False, resume=False) as journal_directory,
    ):
        (journal_directory / "layer").write_text("done")
        raise KeyboardInterrupt


def update_record(run_directory, **changes):
    path = run_directory / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_opened_run_equals_the_saved_run(tmp_path):
    run_directory = tmp_path / "parent" / "run"
    expected = save_run(run_directory)
    actual = open_run(run_directory)
    assert actual.summary == expected.summary
    assert repr(actual) == repr(expected)
    for name in TABLES.keys() - {"measurements"}:
        pd.testing.assert_frame_equal(actual.table(name), expected.table(name))


def test_replacing_a_run_requires_force_and_keeps_other_files(tmp_path):
    save_run(tmp_path)
    (tmp_path / "notes.txt").write_text("unrelated")
    original_tree = read_tree(tmp_path)
    with pytest.raises(FileExistsError, match="--force"):
        save_run(tmp_path, ep=4)
    assert read_tree(tmp_path) == original_tree
    save_run(tmp_path, ep=4, force=True)
    assert open_run(tmp_path).summary["ep"] == 4
    assert read_tree(tmp_path).keys() == original_tree.keys()


@pytest.mark.parametrize("file_name", ["thesis.tex", "run.json", "unfinished/chapter.tex"])
def test_force_does_not_replace_what_is_not_a_run(tmp_path, file_name):
    path = tmp_path / file_name
    path.parent.mkdir(exist_ok=True)
    path.write_text('{"unrelated": 1}')
    original_tree = read_tree(tmp_path)
    for out in (tmp_path, path):
        with pytest.raises(FileExistsError):
            save_run(out, force=True)
    assert read_tree(tmp_path) == original_tree


def test_full_disk_leaves_the_previous_run_intact(tmp_path, monkeypatch):
    save_run(tmp_path)
    original_tree = read_tree(tmp_path)
    original_write_table = pq.write_table
    written_tables = []

    def write_until_disk_is_full(table, file, **options):
        if len(written_tables) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_write_table(table, file, **options)
        written_tables.append(table)

    monkeypatch.setattr(pq, "write_table", write_until_disk_is_full)
    with pytest.raises(OSError, match="No space"):
        save_run(tmp_path, ep=4, force=True)
    assert read_tree(tmp_path) == original_tree


def test_generated_run_paths_are_unique():
    assert generate_run_path() != generate_run_path()


@pytest.mark.parametrize("options", [{}, {"force": True}, {"resume": True}])
def test_locked_directory_rejects_a_second_run(tmp_path, options):
    with lock_run_directory(tmp_path, {}, force=False, resume=False) as journal_directory:
        with pytest.raises(FileExistsError):
            save_run(tmp_path, **options)
        assert journal_directory.is_dir()


def test_errors_for_an_interrupted_run_suggest_resume(tmp_path):
    create_interrupted_run(tmp_path, {})
    with pytest.raises(InputError, match=r"incomplete.*--resume"):
        open_run(tmp_path)
    with pytest.raises(FileExistsError, match="--resume"):
        save_run(tmp_path)


def test_resume_keeps_the_journal_and_requires_the_same_settings(tmp_path):
    create_interrupted_run(tmp_path, {"seed": 0})
    with (
        pytest.raises(InputError, match="seed was 0 and is now 1"),
        lock_run_directory(tmp_path, {"seed": 1}, force=False, resume=True),
    ):
        pass
    with lock_run_directory(tmp_path, {"seed": 0}, force=False, resume=True) as journal_directory:
        assert (journal_directory / "layer").read_text() == "done"


@pytest.mark.parametrize("content", [b"{", b"[]", b"\xff"])
def test_resume_rejects_damaged_settings(tmp_path, content):
    create_interrupted_run(tmp_path, {})
    (tmp_path / "unfinished" / "settings.json").write_bytes(content)
    with pytest.raises(InputError, match=r"settings\.json is damaged.*--force"):
        save_run(tmp_path, resume=True)


def test_force_clears_the_journal_of_an_interrupted_run(tmp_path):
    create_interrupted_run(tmp_path, {})
    with lock_run_directory(tmp_path, {}, force=True, resume=False) as journal_directory:
        assert list(journal_directory.iterdir()) == []


def test_resume_rejects_a_complete_or_missing_run(tmp_path):
    save_run(tmp_path)
    with pytest.raises(InputError, match="already complete"):
        save_run(tmp_path, resume=True)
    with pytest.raises(InputError, match="never started"):
        save_run(tmp_path / "missing", resume=True)


@pytest.mark.parametrize(
    ("corrupt_run", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda path: (path / "run.json").unlink(), "not a complete run"),
        (lambda path: (path / "run.json").write_text('{"format_version": 1'), "damaged"),
        (lambda path: (path / "run.json").write_text("[]"), "damaged"),
        (lambda path: (path / "run.json").write_text('{"format_version": 1}'), "damaged"),
        (lambda path: (path / "run.json").write_bytes(b"\xff"), "damaged"),
        (lambda path: (path / "cores.parquet").unlink(), "cores.parquet is missing"),
        (lambda path: (path / "counts.parquet").write_bytes(b"PAR1"), "counts.parquet is missing or damaged"),
        (lambda path: update_record(path, model={"moe_layers": [1]}), "model.experts is missing"),
        (lambda path: update_record(path, model=asdict(TINY_MODEL) | {"unknown_key": 1}), "edited"),
        (lambda path: update_record(path, summary={"time_us": float("nan")}), "NaN is not valid JSON"),
        (lambda path: update_record(path, settings="text"), "settings is missing or invalid"),
        (lambda path: update_record(path, summary={"steps": "2"}), "summary.steps is missing or invalid"),
        (lambda path: update_record(path, format_version="1"), "no integer format_version"),
        (lambda path: update_record(path, format_version=2), "upgrade"),
    ],
)
def test_unreadable_run_exits_with_2(cli, tmp_path, corrupt_run, message):
    shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    corrupt_run(tmp_path / "run")
    result = cli("report", "run", "--step", 0)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert message in result.stderr


def test_force_keeps_the_permissions_of_each_file(tmp_path):
    save_run(tmp_path)
    expected = {path: 0o600 if path.stem in ("run", "counts") else 0o640 for path in tmp_path.iterdir()}
    for path, mode in expected.items():
        path.chmod(mode)
    save_run(tmp_path, ep=4, force=True)
    assert {path: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == expected


def test_force_replaces_a_damaged_run(tmp_path):
    save_run(tmp_path)
    update_record(tmp_path, summary=None)
    (tmp_path / "cores.parquet").write_text("damaged")
    save_run(tmp_path, ep=4, force=True)
    assert open_run(tmp_path).summary["ep"] == 4


def test_force_keeps_a_file_that_only_has_the_name_of_a_table(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("moe_runner.driver.MAX_STORED_LAUNCH_WORK_ITEMS", 0)
        save_run(tmp_path)
    (tmp_path / "launches.parquet").write_text("unrelated")
    original_tree = read_tree(tmp_path)
    with pytest.raises(FileExistsError, match="not part of the previous run"):
        save_run(tmp_path, force=True)
    assert read_tree(tmp_path) == original_tree


@pytest.mark.parametrize("input_name", ["run/counts.parquet", "link", "run", "run/unfinished/trace.csv"])
def test_destination_must_not_replace_an_input(tmp_path, input_name):
    run_directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    (tmp_path / "link").symlink_to(run_directory / "placement.parquet")
    (run_directory / "unfinished").mkdir()
    for name in ("unfinished/trace.csv", "trace.csv"):
        (run_directory / name).touch()
    kept_inputs = [run_directory / "trace.csv", "950pr", None]
    check_destination(run_directory, force=True, resume=False, inputs=kept_inputs)
    with pytest.raises(InputError, match="would replace the input"):
        check_destination(run_directory, force=True, resume=False, inputs=[tmp_path / input_name])


@pytest.mark.parametrize("table_name", STORED_TABLES)
@pytest.mark.parametrize("is_format_1", [False, True])
def test_table_replaced_by_another_table_is_detected(saved_run, tmp_path, is_format_1, table_name):
    run_directory = shutil.copytree(FORMAT_1_RUN if is_format_1 else saved_run, tmp_path / "run")
    other_name = STORED_TABLES[STORED_TABLES.index(table_name) - 1]
    shutil.copy(run_directory / f"{other_name}.parquet", run_directory / f"{table_name}.parquet")
    with pytest.raises(InputError, match=f"damaged: {table_name}.parquet does not match"):
        open_run(run_directory)


@pytest.mark.parametrize("table_name", STORED_TABLES)
def test_table_of_another_run_is_detected(saved_run, tmp_path, table_name):
    run_directory = shutil.copytree(saved_run, tmp_path / "run")
    shutil.copy(FORMAT_1_RUN / f"{table_name}.parquet", run_directory)
    with pytest.raises(InputError, match=f"damaged: {table_name}.parquet does not match"):
        open_run(run_directory)


@pytest.mark.parametrize("table_name", [name for name in STORED_TABLES if name != "host_cores"])
def test_table_of_another_run_is_detected_without_checksums(saved_run, tmp_path, table_name):
    run_directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    shutil.copy(saved_run / f"{table_name}.parquet", run_directory)
    with pytest.raises(InputError, match=f"damaged: {table_name}.parquet does not match"):
        open_run(run_directory)


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        ("summary.memory.used_bytes", "1"),
        ("summary.memory.problem", False),
        ("summary.phases.decode.breakdown", []),
        ("summary.phases.decode.steps", 0),
        ("summary.rebalance.gain", None),
        ("summary.host_seconds.total", "1"),
        ("summary.time_us", 10**400),
        ("settings.traces", [1]),
        ("settings.ep", 2.0),
        ("model.moe_layers", 3),
        ("model.latent_size", "64"),
        ("model.gated", "false"),
        ("chip.links", "950"),
        ("notes", [None]),
    ],
)
def test_invalid_nested_value_is_named(tmp_path, key_path, value):
    run_directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    record = json.loads((run_directory / "run.json").read_text())
    *parent_keys, key = key_path.split(".")
    reduce(dict.get, parent_keys, record)[key] = value
    update_record(run_directory, **record)
    with pytest.raises(InputError, match=rf"damaged.*\({key_path}(\.0)? is missing or invalid"):
        open_run(run_directory)
