import pytest

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import (
    COUNTS,
    EXPERT_COUNT,
    LOCAL_COUNTS,
    RANKS,
    STEP_LAYER_PAIRS,
    assert_matches_sample,
)


def format_server_log():
    """Cumulative lists of each rank, wrapped as torch prints them, between unrelated lines."""
    lines = []
    for step, layer_index in STEP_LAYER_PAIRS:
        for rank in RANKS:
            first, *remaining = LOCAL_COUNTS[rank][step, layer_index].cumsum()
            labels = f"step={step} layer={layer_index + 1} rank={rank}"
            lines += [
                f"INFO [12:00:01] {labels} group_list=tensor([{first},",
                f"   {', '.join(map(str, remaining))}],",
                "   device='npu:0')",
                "INFO [12:00:02] done",
            ]
    return "\n".join(lines) + "\n"


def test_server_log_matches_sample(load_files):
    assert_matches_sample(load_files({"t.log": format_server_log()}, group_list_type=0))


def test_lists_without_labels_match_sample(load_files):
    text = "".join(f"{row}\n" for row in COUNTS.reshape(-1, EXPERT_COUNT).tolist())
    assert_matches_sample(load_files({"t.txt": text}, group_list_type=1))


def test_logs_named_by_layer_match_sample(load_files):
    files = {f"layer_{index + 1}.log": "\n".join(map(str, COUNTS[:, index].tolist())) for index in range(3)}
    assert_matches_sample(load_files(files, group_list_type=1))


def test_csv_without_header_matches_sample(load_files):
    rows = COUNTS.cumsum(axis=2).reshape(-1, EXPERT_COUNT)
    assert_matches_sample(load_files({"t.csv": rows}, group_list_type=0))


def test_array_of_lists_matches_sample(load_files):
    assert_matches_sample(load_files({"t.npy": COUNTS.cumsum(axis=2)}, group_list_type=0))


def test_group_list_column_matches_sample(load_files):
    text = "step,layer,group_list\n"
    for step, layer_index in STEP_LAYER_PAIRS:
        text += f'{step},{layer_index + 1},"{COUNTS[step, layer_index].tolist()}"\n'
    assert_matches_sample(load_files({"t.csv": text}, group_list_type=1))


def test_padded_sparse_lists_match_sample(load_files):
    records = []
    for step, layer_index in STEP_LAYER_PAIRS:
        pairs = [[expert, count] for expert, count in enumerate(COUNTS[step, layer_index]) if count]
        records.append(
            {"step": step, "layer": layer_index + 1, "group_list_type": 2, "group_list": [*pairs, [0, 0]]}
        )
    assert_matches_sample(load_files({"t.jsonl": records}))


@pytest.mark.parametrize(("text", "list_type"), [("[3, 3, 8, 10]", 0), ("3 0 5 2", 1)])
def test_dense_list_types_decode_to_counts(load_files, text, list_type):
    trace = load_files({"t.log": text}, model=None, group_list_type=list_type)
    assert trace.counts.tolist() == [[[3, 0, 5, 2]]]


@pytest.mark.parametrize(
    ("text", "list_type", "message"),
    [
        ("[3, 2, 8]", 0, "decreases from 3 to 2 .*--group-list-type 1"),
        ("group_list=[1, 2, 3]", None, "--group-list-type"),
        ("group_list=[1, 2.3.4]", 1, "not a number"),
        pytest.param(f"step={'9' * 5000} group_list=[1]", 1, "step has 5,000 digits", id="oversized label"),
    ],
)
def test_invalid_log_error_names_the_line(load_files, text, list_type, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load_files({"t.log": text}, model=None, group_list_type=list_type)


def test_global_list_per_rank_error_names_both_sizes(load_files):
    records = [{"step": 0, "layer": 3, "rank": rank, "group_list": [1] * 256} for rank in range(32)]
    with pytest.raises(InputError, match="256 entries for a rank that has 8 experts"):
        load_files({"t.jsonl": records}, model="deepseek-v3", group_list_type=1)
