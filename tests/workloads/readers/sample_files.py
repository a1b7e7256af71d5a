"""One small run, and helpers that write it in each format and compare the loaded trace with it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from moe_common.errors import InputError
from moe_workloads.models import MODELS

MODEL = replace(MODELS["mixtral-8x7b"], name="tiny", layers=4, moe_layers=(1, 2, 3))  # 8 experts, top-2
STEP_COUNT = 5
TOKENS_PER_STEP = 6
LAYER_COUNT = 3
EXPERT_COUNT = 8
TOP_K = 2
RANKS = (0, 1)

_SCORES = np.random.default_rng(0).random((STEP_COUNT, TOKENS_PER_STEP, LAYER_COUNT, EXPERT_COUNT))
EXPERT_IDS = _SCORES.argsort()[..., :TOP_K]  # [steps, tokens, layers, top_k]
TOKEN_ROUTES = EXPERT_IDS.reshape(-1, LAYER_COUNT, TOP_K)
TOKEN_STEPS = np.repeat(np.arange(STEP_COUNT), TOKENS_PER_STEP)
STEP_LAYER_PAIRS = list(np.ndindex(STEP_COUNT, LAYER_COUNT))
"""(step, layer index); the layer's id is its index + 1."""


def count_assignments(ids):
    """Counts [steps, layers, experts] of `ids` [steps, tokens, layers, top_k]."""
    counts = np.zeros((len(ids), LAYER_COUNT, EXPERT_COUNT), int)
    for (step, _, layer_index, _), expert in np.ndenumerate(ids):
        counts[step, layer_index, expert] += 1
    return counts


COUNTS = count_assignments(EXPERT_IDS)
LOCAL_COUNTS = np.split(COUNTS, len(RANKS), axis=2)
"""For each expert-parallel rank, [steps, layers, local experts]."""
EXPERT_IDS_BY_RANK = [EXPERT_IDS[:, rank :: len(RANKS)] for rank in RANKS]
"""For each data-parallel rank, [steps, local tokens, layers, top_k]."""


def insert_dense_layer(ids, fill_value=0):
    """Prepend layer 0 to `ids` [..., layers, top_k]."""
    return np.insert(ids, 0, fill_value, axis=-2)


def write_file(path, content):
    """Serialize `content` in the format of the path's extension."""
    if path.suffix == ".npy":
        np.save(path, content)
    elif path.suffix == ".npz":
        np.savez(path, **content)
    elif path.suffix == ".safetensors":
        save_file({key: np.ascontiguousarray(value) for key, value in content.items()}, path)
    elif path.suffix == ".pt":
        torch.save(content, path)
    elif path.suffix == ".csv" and not isinstance(content, str):
        np.savetxt(path, content, fmt="%d", delimiter=",")
    elif path.suffix in (".json", ".jsonl"):
        values = content if path.suffix == ".jsonl" else [content]
        lines = [json.dumps(value, default=lambda array: array.tolist()) + "\n" for value in values]
        path.write_text("".join(lines))
    else:
        path.write_text(content)


def assert_matches_sample(trace):
    np.testing.assert_array_equal(trace.counts, COUNTS)
    assert trace.counts.dtype == np.int32
    assert trace.layer_ids.tolist() == [1, 2, 3]
    assert not trace.partial
    assert not any("Warning" in note for note in trace.notes)


def assert_stream_matches_sample(load_files, files):
    """`files` have no step boundaries: they require `batch`, and then give the sample's steps."""
    with pytest.raises(InputError, match=r"no step boundaries \(30 tokens .*--batch"):
        load_files(files)
    trace = load_files(files, batch=TOKENS_PER_STEP)
    assert_matches_sample(trace)
    assert "into 5 steps of 6" in trace.notes[-1]
