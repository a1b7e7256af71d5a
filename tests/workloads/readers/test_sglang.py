import numpy as np
import pytest
import torch

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import (
    COUNTS,
    EXPERT_COUNT,
    EXPERT_IDS,
    EXPERT_IDS_BY_RANK,
    LAYER_COUNT,
    MODEL,
    RANKS,
    STEP_COUNT,
    TOP_K,
    assert_matches_sample,
    count_assignments,
    insert_dense_layer,
)

# Ten slots per layer: experts 0 and 5 have a second replica, which rank 1 uses.
SLOT_EXPERTS = np.tile([7, 6, 5, 4, 3, 2, 1, 0, 0, 5], (MODEL.layers, 1))
EXPERT_SLOTS = np.array([[7, 6, 5, 4, 3, 2, 1, 0], [8, 6, 5, 4, 3, 9, 1, 0]])  # [ranks, experts]
PROMPT_TOKEN_ID = 31337


def make_rank_dump(rank, per_token):
    """Step 0 prefills one request; the other steps decode."""
    records = []
    for step, ids in enumerate(EXPERT_IDS_BY_RANK[rank]):
        slots = insert_dense_layer(EXPERT_SLOTS[rank][ids], fill_value=-1).swapaxes(0, 1)
        slot_counts = (slots[..., None] == np.arange(SLOT_EXPERTS.shape[1])).sum(axis=(1, 2))
        record = {
            "forward_pass_id": step + 7,
            "rank": rank,
            "global_physical_count": torch.tensor(slot_counts),
        }
        if per_token:
            padded_slots = np.pad(slots, ((0, 0), (0, 0), (0, 6)), constant_values=-1)
            record |= {
                "topk_ids_of_layer": torch.tensor(padded_slots, dtype=torch.int32),
                "input_ids": [PROMPT_TOKEN_ID] * 3,
                "forward_mode": 2 if step else 1,
                "extend_seq_lens": None if step else [3],
            }
        records.append(record)
    return {"records": records, "last_physical_to_logical_map": torch.tensor(SLOT_EXPERTS)}


def make_dump_files(per_token):
    return {f"recorder_1.5_{rank}.pt": make_rank_dump(rank, per_token) for rank in RANKS}


def test_stat_dump_matches_sample(load_files):
    counts = torch.tensor(np.pad(COUNTS, ((0, 9), (1, 0), (0, 0))))
    assert_matches_sample(load_files({"t.pt": {"rank": 0, "logical_count": counts}}))


def test_stat_dump_drops_dummy_steps_unless_keep_dummy(load_files):
    dummy_step = np.zeros((1, LAYER_COUNT, EXPERT_COUNT), int)
    dummy_step[..., :TOP_K] = 512
    files = {"t.json": {"logical_count": np.concatenate([dummy_step, COUNTS])}}
    np.testing.assert_array_equal(load_files(files).counts, COUNTS)
    assert load_files(files, keep_dummy=True).steps == STEP_COUNT + 1


def test_stat_dump_above_the_size_limit_raises(load_files):
    counts = torch.zeros(1).expand(2**20, 2**10, 2**10)
    with pytest.raises(InputError, match="limit"):
        load_files({"t.pt": {"logical_count": counts}}, model=None)


@pytest.mark.parametrize("per_token", [False, True], ids=["per_pass", "per_token"])
def test_rank_dumps_match_sample(load_files, per_token):
    assert_matches_sample(load_files(make_dump_files(per_token)))


def test_per_token_dumps_provide_phases_and_requests(load_files):
    trace = load_files(make_dump_files(per_token=True))
    assert trace.phases.tolist() == ["prefill"] + ["decode"] * 4
    assert trace.requests.tolist() == [2, 6, 6, 6, 6]


def test_per_token_trace_contains_no_token_ids(load_files):
    assert str(PROMPT_TOKEN_ID) not in repr(vars(load_files(make_dump_files(per_token=True))))


def test_extend_seq_lens_may_be_a_tensor(load_files):
    dump = make_rank_dump(0, per_token=True)
    dump["records"][0]["extend_seq_lens"] = torch.tensor([1, 2])
    assert load_files({"t.pt": dump}).requests[0] == 2


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("forward_pass_id", [1, 2], "has 2 values"),
        ("forward_mode", [1, 2], "has 2 values"),
        ("extend_seq_lens", [1, [2]], "is a ragged list"),
        ("topk_ids_of_layer", [[[0, 1]]] * MODEL.layers, r"has \[2, 8\] ids per token"),
    ],
)
def test_invalid_field_error_names_the_key(load_files, key, value, message):
    dump = make_rank_dump(0, per_token=True)
    dump["records"][0][key] = value
    with pytest.raises(InputError, match=f"{key} {message}"):
        load_files({"t.pt": dump})


@pytest.mark.parametrize("token_count", [1, 2, 6])
@pytest.mark.parametrize("rank_count", [2, 4])
def test_common_factor_requires_duplicate_ranks(load_files, token_count, rank_count):
    counts = count_assignments(EXPERT_IDS[:, :token_count])
    np.testing.assert_array_equal(load_files({"t.json": {"logical_count": counts}}).counts, counts)
    files = {"t.json": {"logical_count": rank_count * counts}}
    with pytest.raises(InputError, match=f"multiple of {rank_count}.*--duplicate-ranks {rank_count}"):
        load_files(files)
    np.testing.assert_array_equal(load_files(files, duplicate_ranks=rank_count).counts, counts)
    np.testing.assert_array_equal(load_files(files, duplicate_ranks=1).counts, rank_count * counts)


def test_common_factor_of_a_summed_table_is_ignored(load_files):
    trace = load_files({"t.json": {"logical_count": 4 * COUNTS.sum(axis=0)}}, allow_summed=True)
    assert not any("multiple" in note for note in trace.notes)


def test_dummy_step_does_not_hide_a_common_factor(load_files):
    dummy_step = np.zeros((1, LAYER_COUNT, EXPERT_COUNT), int)
    dummy_step[..., :TOP_K] = 511
    with pytest.raises(InputError, match="--duplicate-ranks 4"):
        load_files({"t.json": {"logical_count": np.concatenate([dummy_step, 4 * COUNTS])}})


@pytest.mark.parametrize("per_token", [False, True], ids=["per_pass", "per_token"])
def test_duplicate_rank_dumps_require_duplicate_ranks(load_files, per_token):
    files = make_dump_files(per_token)
    files |= {f"recorder_1.5_{rank + 2}.pt": make_rank_dump(rank, per_token) for rank in RANKS}
    with pytest.raises(InputError, match="--duplicate-ranks 2"):
        load_files(files)
    trace = load_files(files, duplicate_ranks=2)
    assert_matches_sample(trace)
    if per_token:
        assert trace.requests.tolist() == [2, 6, 6, 6, 6]


def test_missing_rank_raises(load_files):
    dump = make_rank_dump(0, per_token=False)
    dump["records"] = [dump["records"][0] | {"rank": 3}]
    with pytest.raises(InputError, match="ranks 0-1, 3 have a gap"):
        load_files(make_dump_files(per_token=False) | {"recorder_1.5_3.pt": dump})


def test_verification_pass_is_a_decode_step(load_files):
    dump = make_rank_dump(0, per_token=True)
    dump["records"][1] |= {"forward_mode": 5, "positions": [40, 41, 7]}
    trace = load_files({"t.pt": dump})
    assert trace.phases[1] == "decode"
    assert trace.requests[1] == 2


def test_slots_after_the_map_are_shared_only_if_every_token_has_one(load_files):
    files = make_dump_files(per_token=True)
    for rank, dump in enumerate(files.values()):
        for record in dump["records"]:
            record["topk_ids_of_layer"][1:, :, TOP_K] = SLOT_EXPERTS.shape[1] + rank
    assert_matches_sample(load_files(files))
    record["topk_ids_of_layer"][1, 0, TOP_K] = -1
    with pytest.raises(InputError, match="slot 11 is out of range"):
        load_files(files)
