import base64
import io

import numpy as np
import pytest

from moe_common.errors import InputError
from tests.workloads.readers.sample_files import (
    TOKEN_ROUTES,
    assert_stream_matches_sample,
    insert_dense_layer,
)


def serialize_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def encode_base64(content):
    return base64.b64encode(content).decode()


def make_vllm_response(npy_content):
    routed_experts = None if npy_content is None else encode_base64(npy_content)
    return {"choices": [{"text": "secret", "routed_experts": routed_experts}]}


ROUTES = insert_dense_layer(TOKEN_ROUTES).astype(np.uint8)
FILES = {
    "vllm": {
        "t.jsonl": [
            make_vllm_response(serialize_npy(ROUTES[:11])),
            make_vllm_response(None),
            make_vllm_response(serialize_npy(ROUTES[11:])),
        ]
    },
    "vllm with separate prompt routes": {
        "t.npz": {"routed_experts": TOKEN_ROUTES[11:], "prompt_routed_experts": TOKEN_ROUTES[:11]}
    },
    "sglang": {"t.json": {"meta_info": {"routed_experts": encode_base64(ROUTES.astype(np.int32).tobytes())}}},
}


@pytest.mark.parametrize("variant", FILES)
def test_responses_are_split_by_batch(load_files, variant):
    assert_stream_matches_sample(load_files, FILES[variant])


def test_trace_contains_no_response_text(load_files):
    assert "secret" not in repr(vars(load_files(FILES["vllm"], allow_summed=True)))


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ({"routed_experts": "not base64"}, "not valid base64"),
        (make_vllm_response(serialize_npy(ROUTES)[:20]), r"cannot be read as a \.npy array"),
        ({"routed_experts": ROUTES, "step": [0, [1]]}, "step is a ragged list"),
    ],
)
def test_invalid_response_raises(load_files, response, message):
    with pytest.raises(InputError, match=message):
        load_files({"t.json": response})
