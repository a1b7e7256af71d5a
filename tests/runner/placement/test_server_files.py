import json
from dataclasses import replace

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_runner.deployment.slots import EMPTY_SLOT
from moe_runner.placement.eplb import compute_eplb_layout
from moe_runner.placement.resolution import resolve_placement
from moe_runner.placement.server_files import write_placement
from moe_workloads.models import MODELS
from moe_workloads.traces.trace import Trace

MODEL = replace(MODELS["granite-3.1-1b"], name="tiny", experts=4, top_k=2, layers=4, moe_layers=(1, 2, 3))
TRACE = Trace.from_counts(np.ones((1, 2, 4), int), layer_ids=[1, 3])
LAYOUT = np.array([[[3, 1, 0], [2, 0, 1]], [[2, 3, 1], [0, 3, 2]]])


@pytest.fixture
def json_path(tmp_path):
    return tmp_path / "map.json"


def make_sglang_content(slot_experts, layer_count=4):
    return {"physical_to_logical_map": [slot_experts] * layer_count}


def make_vllm_content(*device_experts, layer_count=3):
    devices = [{"device_expert": experts} for experts in device_experts]
    return {"layer_list": [{"device_list": devices}] * layer_count}


def test_sglang_file_has_one_key_and_includes_dense_layers(json_path):
    write_placement(json_path, LAYOUT, TRACE.layer_ids, MODEL, "sglang")
    contiguous = [0, 1, 2, 2, 3, 0]
    assert json.loads(json_path.read_text()) == {
        "physical_to_logical_map": [contiguous, [3, 1, 0, 2, 0, 1], contiguous, [2, 3, 1, 0, 3, 2]]
    }
    np.testing.assert_array_equal(resolve_placement(json_path, TRACE, MODEL, ep=2).experts, LAYOUT)


def test_vllm_file_lists_moe_layers_only(json_path):
    write_placement(json_path, LAYOUT, TRACE.layer_ids, MODEL, "vllm-ascend")
    content = json.loads(json_path.read_text())
    assert content["moe_layer_count"] == 3
    assert len(content["layer_list"]) == 3
    assert content["layer_list"][2] == {
        "layer_id": 2,
        "device_count": 2,
        "device_list": [
            {"device_id": 0, "device_expert": [2, 3, 1]},
            {"device_id": 1, "device_expert": [0, 3, 2]},
        ],
    }
    np.testing.assert_array_equal(resolve_placement(json_path, TRACE, MODEL).experts, LAYOUT)


def test_file_for_another_device_count_raises(json_path):
    write_placement(json_path, LAYOUT, TRACE.layer_ids, MODEL, "vllm-ascend")
    with pytest.raises(InputError, match="on 2 devices, but --ep is 4"):
        resolve_placement(json_path, TRACE, MODEL, ep=4)


def test_duplicate_replicas_are_written_for_sglang_only(json_path):
    layout = compute_eplb_layout([[90, 4, 3, 3]] * 2, device_count=2, redundant_count=2)
    with pytest.raises(ValueError, match="two replicas of an expert on one device"):
        write_placement(json_path, layout, TRACE.layer_ids, MODEL, "vllm-ascend")
    write_placement(json_path, layout, TRACE.layer_ids, MODEL, "sglang")
    assert "2 layers have two replicas" in resolve_placement(json_path, TRACE, MODEL, ep=2).notes[0]


def test_sglang_map_is_read_from_torch_file(tmp_path):
    import torch

    path = tmp_path / "map.pt"
    torch.save({"physical_to_logical_map": torch.tensor([[3, 2, 1, 0]] * 4)}, path)
    assert resolve_placement(path, TRACE, MODEL, ep=2).experts[1].tolist() == [[3, 2], [1, 0]]


def test_omni_devices_with_fewer_experts_get_empty_slots(tmp_path):
    mask = np.zeros((2, 3, 4), np.int32)  # [devices, layers, experts]
    mask[0, :, :2] = 1
    mask[1, :, 2:] = 1
    mask[1, 2, 0] = 1
    np.save(tmp_path / "map.npy", mask)
    assert resolve_placement(tmp_path / "map.npy", TRACE, MODEL).experts.tolist() == [
        [[0, 1, EMPTY_SLOT], [2, 3, EMPTY_SLOT]],
        [[0, 1, EMPTY_SLOT], [0, 2, 3]],
    ]


def test_omni_array_with_non_binary_value_raises(tmp_path):
    np.save(tmp_path / "map.npy", np.full((2, 3, 4), 7))
    with pytest.raises(InputError, match="contains 7, but a placement contains only 0 and 1"):
        resolve_placement(tmp_path / "map.npy", TRACE, MODEL)


def test_published_omni_array_is_read(data_directory):
    path = data_directory / "traces/dsv3_omni_placement_16ranks.npy"
    trace = Trace.from_counts(np.ones((1, 2, 256), int), layer_ids=[3, 60])
    placement = resolve_placement(path, trace, MODELS["deepseek-v3"])
    assert placement.experts.shape == (2, 16, 16)
    np.testing.assert_array_equal(placement.experts[1, 5], np.flatnonzero(np.load(path)[5, 57]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_sglang_content([0, 1, 2, 2]), "layer 1 assigns expert 3 to no device"),
        (make_sglang_content([0, 1, 2, 4]), "names expert 4"),
        (make_sglang_content([0, 1, 2, -1]), "-1 is not an expert id"),
        (make_sglang_content([0, 1, 2, 2.5]), "2.5 is not an expert id"),
        (make_sglang_content([0, 1, 2, 10**30]), "beyond 64 bits is not an expert id"),
        (make_sglang_content([0, 1, 2, 3, 0]), "5 slots per layer, which --ep 2"),
        (make_sglang_content([0, 1, 2, 3], layer_count=7), "has 7 layers"),
        (make_sglang_content([0, 1, "2", 3]), "'2' is not an expert id"),
        (make_sglang_content([0, 1, None, 3]), "None is not an expert id"),
        ({"physical_to_logical_map": None}, "expected expert ids"),
        ({"logical_count": [[1, 2, 3, 4]] * 4}, "is not a placement"),
        ([1, 2], "is not a placement"),
        (make_vllm_content([0, 1], [2, 3], layer_count=4), "has 4 layers"),
        (make_vllm_content([0, 1, 2], [3]), "equal length"),
        (make_vllm_content([0, 1, 1], [2, 3, 0]), "layer 1, device 0 has two replicas"),
        ({"layer_list": [{"devices": []}]}, "device_list"),
    ],
)
def test_invalid_json_content_raises(json_path, content, message):
    json_path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        resolve_placement(json_path, TRACE, MODEL, ep=2)


@pytest.mark.parametrize("file_name", ["map.json", "map.npy", "map.pt"])
@pytest.mark.parametrize("content", [b"", b"\xff\xfe damaged"])
def test_unreadable_file_raises(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(InputError, match=file_name):
        resolve_placement(tmp_path / file_name, TRACE, MODEL, ep=2)


def test_vllm_draft_layer_is_ignored_with_note(json_path):
    json_path.write_text(json.dumps(make_vllm_content([0, 1], [2, 3], layer_count=4)))
    assert "draft" in resolve_placement(json_path, TRACE, replace(MODEL, draft_layers=1)).notes[0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (make_vllm_content([0, 1, 4], [2, 3, 4]), [[0, 1], [2, 3]]),
        (make_sglang_content([0, 1, 4, 5, 2, 3]), [[0, 1], [2, 3]]),
        (make_sglang_content([0, 1, 2, 3, 4, 0]), [[0, 1, 2], [3, 0, EMPTY_SLOT]]),
    ],
)
def test_slots_of_a_fused_shared_expert_are_dropped(json_path, content, expected):
    json_path.write_text(json.dumps(content))
    placement = resolve_placement(json_path, TRACE, replace(MODEL, shared_width=512), ep=2)
    assert placement.experts.tolist() == [expected] * 2
    with pytest.raises(InputError, match="names expert 4"):
        resolve_placement(json_path, TRACE, MODEL, ep=2)


def test_map_of_a_larger_model_is_not_read_as_fused(json_path):
    json_path.write_text(json.dumps(make_vllm_content([0, 1, 4, 5], [2, 3, 6, 7])))
    with pytest.raises(InputError, match="names expert 4"):
        resolve_placement(json_path, TRACE, replace(MODEL, shared_width=512))
