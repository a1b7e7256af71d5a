from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import (
    EXPERT_IDS,
    STEP_LAYER_PAIRS,
    TOKEN_ROUTES,
    TOKEN_STEPS,
    assert_matches_sample,
    assert_stream_matches_sample,
    write_file,
)

VALID_LINE = {"layer": 1, "topk_ids": [0, 1]}
LAYER_LINES = [
    {"step": 0, "layer": 2, "topk_ids": [[0, 1]]},
    {"step": 1, "layer": 2, "topk_ids": [[0, 1], [1, 2]]},
]
LINES_WITH_DUPLICATE = [
    {"step": 0, "layer": 1, "token_idx": index, "topk_ids": [index, 7]} for index in (0, 1, 2, 1)
]


def test_line_per_token_matches_sample(load_files):
    lines = [{"step": step, "topk_ids": ids} for step, ids in zip(TOKEN_STEPS, TOKEN_ROUTES, strict=True)]
    assert_matches_sample(load_files({"t.jsonl": lines}))


def test_line_per_token_and_layer_matches_sample(load_files):
    lines = [
        {"req_id": "r", "token_idx": token_index, "layer": layer_index + 1, "topk_ids": ids}
        for step, layer_index in STEP_LAYER_PAIRS
        for token_index, ids in enumerate(EXPERT_IDS[step, :, layer_index])
    ]
    assert_matches_sample(load_files({"t.jsonl": [{"type": "meta"}, *lines]}))


def test_line_per_step_and_layer_matches_sample(load_files):
    lines = [
        {"step": step, "layer": layer_index + 1, "topk_ids": EXPERT_IDS[step, :, layer_index]}
        for step, layer_index in STEP_LAYER_PAIRS
    ]
    assert_matches_sample(load_files({"t.jsonl": lines}))


def test_token_idx_within_requests_does_not_define_steps(load_files):
    lines = [
        {"req_id": index // 10, "token_idx": index % 10, "topk_ids": ids}
        for index, ids in enumerate(TOKEN_ROUTES)
    ]
    assert_stream_matches_sample(load_files, {"t.jsonl": lines})


def test_layer_lines_may_differ_in_token_count(load_files):
    assert load_files({"t.jsonl": LAYER_LINES}).counts[:, 0, :3].tolist() == [[1, 1, 0], [1, 2, 1]]


def test_lines_with_different_routes_may_have_the_same_token_idx(load_files):
    lines = [line | {"token_idx": 9} for line in LINES_WITH_DUPLICATE]
    assert load_files({"t.jsonl": lines}).assignments == 8


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([VALID_LINE] * 5 + [VALID_LINE | {"topk_ids": [0, 9]}, VALID_LINE], "line 6: expert id 9"),
        ([*LAYER_LINES, {"step": 2, "layer": 2, "topk_ids": [[0, 1], [1, 9]]}], "line 3: expert id 9"),
        ([VALID_LINE, VALID_LINE | {"topk_ids": [0]}, VALID_LINE], "line 2: 1 values"),
        ([VALID_LINE, {"topk_ids": [0, 1]}], "line 2: layer is missing"),
        ([VALID_LINE | {"token_idx": index} for index in (0, 1, 1)], "line 3: duplicate"),
        (LINES_WITH_DUPLICATE, "line 4: duplicate"),
    ],
)
def test_invalid_line_error_names_the_line(load_files, lines, message):
    with pytest.raises(InputError, match=message):
        load_files({"t.jsonl": lines})


def test_run_directory_contains_no_prompt_or_token_id(cli, tmp_path):
    routes = np.random.default_rng(0).random((4, 32)).argsort()[:, :8]
    private_fields = {"prompt": "my-secret-prompt", "token_id": 31337313}
    lines = [{"step": 0, "layer": 0, "topk_ids": ids} | private_fields for ids in routes]
    write_file(tmp_path / "t.jsonl", lines)
    result = cli("replay", "t.jsonl", "--model", "granite-3.1-1b", "--execute", 0, "--out", "run")
    assert result.exit_code == 0
    text = ""
    for path in filter(Path.is_file, (tmp_path / "run").rglob("*")):
        text += pd.read_parquet(path).to_csv() if path.suffix == ".parquet" else path.read_text()
    assert "expert" in text
    for value in private_fields.values():
        assert str(value) not in text


@pytest.mark.parametrize("key", ["layer", "step"])
def test_key_that_only_later_lines_have_is_rejected(load_files, key):
    lines = [{"topk_ids": [0, 1]}, {key: 1, "topk_ids": [2, 3]}]
    with pytest.raises(InputError, match=f"line 1: {key} is missing, although later lines have it"):
        load_files({"t.jsonl": lines})


@pytest.mark.parametrize("unlabelled_name", ["a.jsonl", "z.jsonl"])
def test_layer_that_only_some_file_names_have_is_rejected(load_files, unlabelled_name):
    file_names = sorted([unlabelled_name, "layer_1.jsonl", "layer_2.jsonl"])
    with pytest.raises(InputError, match="has layer in its name or lines"):
        load_files({name: [{"topk_ids": [0, 1]}] for name in file_names})
