from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from moe_common.errors import InputError
from moe_workloads.loading import load_trace
from tests.workloads.readers.sample_files import (
    EXPERT_IDS_BY_RANK,
    MODEL,
    RANKS,
    assert_matches_sample,
    count_assignments,
    write_file,
)

SUMMED_TABLE = "layer_id,expert_id,count\n0,0,1\n0,1,3\n"


def test_files_named_by_rank_are_summed(load_files):
    files = {f"t_rank{rank}.npy": count_assignments(EXPERT_IDS_BY_RANK[rank]) for rank in RANKS}
    assert_matches_sample(load_files(files))


def test_directories_named_by_rank_are_summed(tmp_path):
    directories = [tmp_path / f"rank{rank}" for rank in RANKS]
    for directory, ids in zip(directories, EXPERT_IDS_BY_RANK, strict=True):
        directory.mkdir()
        write_file(directory / "t.npy", count_assignments(ids))
    assert_matches_sample(load_trace(directories, model=MODEL))


def test_tables_without_steps_are_summed(load_files):
    files = {"a.csv": "layer_id,expert_id,count\n0,0,4\n", "b.csv": SUMMED_TABLE}
    trace = load_files(files, model=None, allow_summed=True)
    assert trace.counts.tolist() == [[[5, 3]]]
    assert not any("identical" in note for note in trace.notes)


def test_identical_files_add_a_warning(load_files):
    trace = load_files({"a.csv": SUMMED_TABLE, "b.csv": SUMMED_TABLE}, model=None, allow_summed=True)
    assert any("a.csv, b.csv have identical counts" in note for note in trace.notes)


def test_tables_of_different_layers_are_interleaved(load_files):
    header = "step,layer,expert,tokens,requests\n"
    trace = load_files({"1.csv": header + "0,1,1,1,4\n", "2.csv": header + "0,2,1,2,4\n"}, model=None)
    assert trace.counts.tolist() == [[[0, 1], [0, 2]]]
    assert trace.requests.tolist() == [4]


@pytest.mark.parametrize(
    ("first_phase", "second_phase", "expected"),
    [
        ("decode", "decode", "decode"),
        ("decode", "", "decode"),
        ("", "decode", "decode"),
        ("prefill", "decode", "mixed"),
    ],
)
def test_phases_of_one_step_are_merged(load_files, first_phase, second_phase, expected):
    header = "step,layer,expert,tokens,phase\n"
    files = {"1.csv": f"{header}0,1,0,1,{first_phase}\n", "2.csv": f"{header}0,2,0,1,{second_phase}\n"}
    assert load_files(files, model=None).phases.tolist() == [expected]


SPLIT_COUNTS = np.random.default_rng(0).integers(1, 9, (3, 2, 4))
SPLIT_MODEL = replace(MODEL, experts=4, top_k=1, layers=2, moe_layers=(0, 1))
SPLIT_ROWS = pd.DataFrame(
    [(*index, count, 5) for index, count in np.ndenumerate(SPLIT_COUNTS)],
    columns=["step", "layer", "expert", "tokens", "requests"],
)
FILE_KEYS = {
    "layer": SPLIT_ROWS["layer"],
    "expert range": SPLIT_ROWS["expert"] // 2,
    "alternating experts": SPLIT_ROWS["expert"] % 2,
    "step and expert range": SPLIT_ROWS["step"] * 2 + SPLIT_ROWS["expert"] // 2,
    "row count": SPLIT_ROWS.index // 7,
}


def split_rows(rows, keys, prefix="part"):
    return {f"{prefix}{key}.csv": part.to_csv(index=False) for key, part in rows.groupby(keys)}


@pytest.mark.parametrize("split", FILE_KEYS)
def test_parts_of_one_table_give_the_table(load_files, split):
    trace = load_files(split_rows(SPLIT_ROWS, FILE_KEYS[split]), model=None)
    np.testing.assert_array_equal(trace.counts, SPLIT_COUNTS)
    assert trace.requests.tolist() == [5, 5, 5]
    assert not trace.partial


@pytest.mark.parametrize("split", ["layer", "expert range"])
def test_parts_of_one_sum_give_the_sum(load_files, split):
    rows = SPLIT_ROWS.query("step == 0").drop(columns="step")
    trace = load_files(split_rows(rows, FILE_KEYS[split]), model=None, allow_summed=True)
    np.testing.assert_array_equal(trace.counts, SPLIT_COUNTS[:1])
    assert trace.summed


def test_runs_with_the_same_steps_are_concatenated(load_files):
    runs = {"a.csv": SPLIT_ROWS, "b.csv": SPLIT_ROWS.assign(tokens=SPLIT_ROWS["tokens"] + 1)}
    trace = load_files({name: rows.to_csv(index=False) for name, rows in runs.items()}, model=None)
    np.testing.assert_array_equal(trace.counts, np.concatenate([SPLIT_COUNTS, SPLIT_COUNTS + 1]))


@pytest.mark.parametrize(("split", "axis_name"), [("layer", "layers"), ("expert range", "experts")])
def test_parts_of_two_runs_are_rejected(load_files, split, axis_name):
    other_rows = SPLIT_ROWS.assign(tokens=SPLIT_ROWS["tokens"] + 1)
    files = split_rows(SPLIT_ROWS, FILE_KEYS[split], "a") | split_rows(other_rows, FILE_KEYS[split], "b")
    with pytest.raises(InputError, match=f"split by {axis_name}"):
        load_files(files, model=None)


def test_consecutive_file_names_give_the_steps(load_files):
    files = split_rows(SPLIT_ROWS.drop(columns="step"), SPLIT_ROWS["step"] + 9, "step_")
    trace = load_files(files, model=None)
    np.testing.assert_array_equal(trace.counts, SPLIT_COUNTS)
    assert trace.step_ids.tolist() == [9, 10, 11]


def test_files_named_by_distant_steps_are_sums(load_files):
    files = split_rows(SPLIT_ROWS.drop(columns="step"), SPLIT_ROWS["step"] * 100, "step_")
    assert load_files(files, model=None, allow_summed=True).summed


def test_local_expert_ids_are_offset_by_rank(load_files):
    rows = SPLIT_ROWS.assign(expert=SPLIT_ROWS["expert"] % 2)
    trace = load_files(split_rows(rows, FILE_KEYS["expert range"], "rank"), model=SPLIT_MODEL)
    np.testing.assert_array_equal(trace.counts, SPLIT_COUNTS)
