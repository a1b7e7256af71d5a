from dataclasses import replace

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_workloads.loading import load_trace
from tests.workloads.readers.sample_files import (
    COUNTS,
    LOCAL_COUNTS,
    MODEL,
    assert_matches_sample,
    write_file,
)

CUMULATIVE_ROWS = [np.concatenate(counts.cumsum(axis=0)) for counts in LOCAL_COUNTS]
DUMPS = {f"decode_{rank}.csv": rows for rank, rows in enumerate(CUMULATIVE_ROWS)}
CONFIG = {"num_moe_layers": 3, "num_of_experts": 8, "collection_Interval": 1}


def test_dumps_match_sample(load_files):
    assert_matches_sample(load_files(DUMPS | {"model_gen_config.json": CONFIG}))


def test_snapshots_of_several_passes_require_batch(load_files):
    with pytest.raises(InputError, match="--batch"):
        load_files(DUMPS | {"model_gen_config.json": CONFIG | {"collection_Interval": 8}})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"decode_0.csv": CUMULATIVE_ROWS[0]}, "4 entries for a rank that has 8"),
        (DUMPS | {"decode_1.csv": CUMULATIVE_ROWS[1][:-1]}, "truncated"),
        (DUMPS | {"decode_1.csv": CUMULATIVE_ROWS[1][::-1]}, "cumulative count .* decreases"),
    ],
)
def test_invalid_dumps_raise(load_files, files, message):
    with pytest.raises(InputError, match=message):
        load_files(files)


def make_dumps(rank_counts, phase="decode"):
    """`rank_counts` has counts [steps, layers, slots] for each rank."""
    return {
        f"{phase}_{rank}.csv": np.concatenate(counts.cumsum(axis=0))
        for rank, counts in enumerate(rank_counts)
    }


def make_map(layers):
    return {
        "layer_list": [{"device_list": [{"device_expert": ids} for ids in devices]} for devices in layers]
    }


def test_directory_with_both_phases_skips_backups_and_top_k_files(tmp_path):
    for phase in ("decode", "prefill"):
        (tmp_path / phase).mkdir()
        write_file(tmp_path / phase / "model_gen_config.json", CONFIG)
        for name, rows in make_dumps(LOCAL_COUNTS, phase).items():
            for suffix in (".csv", "_bak.csv"):
                write_file(tmp_path / phase / name.replace(".csv", suffix), rows)
                write_file(tmp_path / phase / f"{phase}_topk_0{suffix}", '"[0, 1]","[2, 5]"\n')
    trace = load_trace(tmp_path, model=MODEL)
    np.testing.assert_array_equal(trace.counts, np.concatenate([COUNTS, COUNTS]))
    assert trace.phases.tolist() == ["prefill"] * 5 + ["decode"] * 5
    assert_matches_sample(load_trace(tmp_path / "decode", model=MODEL))


def test_draft_layer_at_the_end_is_dropped(load_files):
    dumps = make_dumps([np.insert(counts, 3, 20, axis=1) for counts in LOCAL_COUNTS])
    files = dumps | {"model_gen_config.json": CONFIG | {"num_moe_layers": 4}}
    assert_matches_sample(load_files(files, model=replace(MODEL, draft_layers=1)))


@pytest.mark.parametrize("last_id", [0, 8], ids=["replica", "shared_expert"])
@pytest.mark.parametrize("shared_rank_count", [0, 1])
def test_slots_are_mapped_through_the_static_map(load_files, last_id, shared_rank_count):
    rng = np.random.default_rng(0)
    experts = np.array([rng.permutation(8) for _ in range(3)])
    counts = np.take_along_axis(COUNTS, experts[None], axis=2)
    extra_counts = np.full((5, 3, 1), 3)
    if last_id == 0:  # each rank's extra slot takes a third of expert 0
        extra_counts = COUNTS[..., :1] // 3
        counts -= 2 * extra_counts * (experts == 0)
    rank_counts = [np.concatenate([part, extra_counts], axis=2) for part in np.split(counts, 2, axis=2)]
    layers = [[[0]] * shared_rank_count + [[*row[:4], last_id], [*row[4:], last_id]] for row in experts]
    config = {"eplb_expert_map_file": "/server/map.json", "num_dangling_shared_experts": shared_rank_count}
    files = make_dumps([extra_counts] * shared_rank_count + rank_counts)
    files |= {"model_gen_config.json": CONFIG | config, "map.json": make_map(layers)}
    assert_matches_sample(load_files(files))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "slots of the static map 'map.json' .* not found"),
        ({"map.json": make_map([[[0, 1], [2, 3], [4, 5], [6, 7]]] * 3)}, r"\[3, 4, 2\], but the dump has"),
        ({"map.json": make_map([[[0, 1, 2, 3], [4, 5, 6, 6]]] * 3)}, "no slot for expert 7"),
        ({"map.json": make_map([])}, "the map has"),
        ({"map.json": [1]}, "layer_list is missing"),
    ],
)
def test_missing_or_mismatched_static_map_raises(load_files, files, message):
    config = {"model_gen_config.json": CONFIG | {"eplb_expert_map_file": "map.json"}}
    with pytest.raises(InputError, match=message):
        load_files(DUMPS | config | files)


def test_extra_slot_without_a_map_must_have_the_load_of_a_shared_expert(load_files):
    def make_files(extra_count):
        dumps = make_dumps([np.insert(counts, 4, extra_count, axis=2) for counts in LOCAL_COUNTS])
        return dumps | {"model_gen_config.json": CONFIG | {"num_of_selected_experts": [2]}}

    assert_matches_sample(load_files(make_files(extra_count=3)))
    with pytest.raises(InputError, match="redundant experts"):
        load_files(make_files(extra_count=1))
