import numpy as np
import pandas as pd
import pytest

from moe_common.errors import InputError
from moe_workloads.loading import load_trace
from tests.workloads.readers.sample_files import (
    EXPERT_IDS,
    MODEL,
    assert_matches_sample,
    assert_stream_matches_sample,
)

ROWS = [
    {"step": step, "token_idx": token, "layer_id": layer + 1, "ids": EXPERT_IDS[step, token, layer].tolist()}
    for step, token, layer in np.ndindex(EXPERT_IDS.shape[:3])
]
ID_COLUMNS = {
    "spaces": lambda ids: {"expert_ids": f"{ids[0]} {ids[1]}"},
    "semicolons": lambda ids: {"experts": f"{ids[0]};{ids[1]}"},
    "list": lambda ids: {"topk_ids": ids, "topk_weights": [0.7, 0.3]},
    "tensor": lambda ids: {"Selected Experts": f"tensor({ids}, device='npu:0')"},
    "choices": lambda ids: {"top1": ids[0], "top2": ids[1]},
    "experts": lambda ids: {"expert_0": ids[0], "expert_1": ids[1], "weight_0": 0.7},
}


def build_frame(variant):
    return pd.DataFrame([row | ID_COLUMNS[variant](row["ids"]) for row in ROWS]).drop(columns="ids")


@pytest.mark.parametrize("variant", ID_COLUMNS)
def test_csv_of_ids_matches_sample(load_files, variant):
    assert_matches_sample(load_files({"t.csv": build_frame(variant).to_csv()}))


def test_parquet_of_lists_matches_sample(tmp_path):
    build_frame("list").to_parquet(tmp_path / "t.parquet")
    assert_matches_sample(load_trace(tmp_path / "t.parquet", model=MODEL))


def test_restarts_of_token_idx_define_steps(load_files):
    assert_matches_sample(
        load_files({"t.csv": build_frame("spaces").drop(columns="step").to_csv(index=False)})
    )


def test_table_with_only_a_layer_column_is_a_stream(load_files):
    text = build_frame("spaces")[["layer_id", "expert_ids"]].to_csv(index=False)
    assert_stream_matches_sample(load_files, {"t.csv": text})


def test_row_per_choice_matches_sample(load_files):
    frame = pd.DataFrame(ROWS).explode("ids").rename(columns={"ids": "expert_id"})
    assert_matches_sample(load_files({"t.csv": frame.to_csv(index=False)}))


def test_line_per_token_takes_its_layer_from_the_file_name(load_files):
    frame = build_frame("spaces")
    files = {
        f"layer_{layer}.csv": rows.drop(columns="layer_id").to_csv()
        for layer, rows in frame.groupby("layer_id")
    }
    assert_matches_sample(load_files(files))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,1 x", "line 3: expert_ids '1 x' is not the ids"),
        ("1,[1 2", "line 3: .* is not the ids"),
        ("1,", r"line 3: expert_ids \(blank\)"),
        ("1,1 9", "line 3: expert id 9"),
        ("1,1", "line 3: 1 values where the first line has 2"),
        ("-1,1 2", "line 3: layer -1 is negative"),
    ],
)
def test_invalid_row_error_names_the_line(load_files, row, message):
    with pytest.raises(InputError, match=message):
        load_files({"t.csv": f"layer,expert_ids\n1,0 1\n{row}\n"})
