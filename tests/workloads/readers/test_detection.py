import gzip
import json

import pytest

from moe_common.errors import InputError
from moe_workloads.loading import load_trace
from tests.workloads.readers.sample_files import (
    COUNTS,
    EXPERT_IDS_BY_RANK,
    MODEL,
    assert_matches_sample,
    count_assignments,
    write_file,
)


def test_files_are_read_in_natural_sort_order(load_files):
    assert_matches_sample(load_files({"part2.npy": COUNTS[:2], "part10.npy": COUNTS[2:]}))


def test_unknown_format_error_lists_the_keys(load_files):
    with pytest.raises(InputError, match="no routing among the keys prompt"):
        load_files({"t.jsonl": [{"prompt": "secret"}]})


def test_mixed_formats_raise(load_files):
    with pytest.raises(InputError, match="different formats"):
        load_files({"t.npy": COUNTS, "u.csv": "layer,expert,tokens\n1,0,1\n"})


def test_subdirectories_are_read_if_a_directory_has_no_trace_file(tmp_path):
    for name, counts in {"part2": COUNTS[:2], "part10": COUNTS[2:]}.items():
        (tmp_path / name).mkdir()
        write_file(tmp_path / name / "t.npy", counts)
    assert_matches_sample(load_trace(tmp_path, model=MODEL))


def test_compressed_copy_is_skipped(tmp_path):
    content = json.dumps({"counts": COUNTS.tolist()}).encode()
    (tmp_path / "t.json").write_bytes(content)
    (tmp_path / "t.json.gz").write_bytes(gzip.compress(content))
    assert_matches_sample(load_trace(tmp_path, model=MODEL))


def test_encoding_applies_to_json(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"counts": COUNTS.tolist()}), encoding="utf-16")
    assert_matches_sample(load_trace(tmp_path, model=MODEL, encoding="utf-16"))


def test_files_of_one_rank_are_joined_before_ranks_are_summed(load_files):
    files = {
        f"t_rank{rank}_{part}.npy": count_assignments(ids[steps])
        for rank, ids in enumerate(EXPERT_IDS_BY_RANK)
        for part, steps in enumerate([slice(2), slice(2, None)])
    }
    assert_matches_sample(load_files(files))


def test_axes_are_rejected_for_other_formats_than_arrays(load_files):
    with pytest.raises(InputError, match=r"--axes applies to arrays, but .* is SGLang stat"):
        load_files({"t.json": {"logical_count": COUNTS}}, axes="layers,steps,experts")
