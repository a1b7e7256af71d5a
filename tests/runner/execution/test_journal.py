import json

import pytest

from moe_runner.execution.journal import Resources, read_journal, write_layer

STORED_LAYER = [
    ["emulate", 1, 2, 32],
    {"step": [0, 1], "digest": ["ab", "cd"]},
    {"core": [0], "tiles": [7]},
    {},
]


def test_layer_file_format_round_trips(tmp_path):
    (tmp_path / "layer-3.json").write_text(json.dumps(STORED_LAYER))
    result = read_journal(tmp_path)[3]
    assert result.resources == Resources("emulate", node_count=1, executor_count=2, actor_count=32)
    assert result.items["digest"].tolist() == ["ab", "cd"]
    assert result.cores["tiles"].tolist() == [7]
    write_layer(tmp_path, 4, result)
    assert json.loads((tmp_path / "layer-4.json").read_text()) == STORED_LAYER


@pytest.mark.parametrize("content", [b"", b'["emulate", 2, {"st', b"\xff\x00\xfe", b'["emulate", 2, {}]'])
def test_corrupt_layer_file_is_skipped(tmp_path, content):
    (tmp_path / "layer-0.json").write_bytes(content)
    assert read_journal(tmp_path) == {}
