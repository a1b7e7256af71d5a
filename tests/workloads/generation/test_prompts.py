import json

import pytest

from moe_common.errors import InputError
from moe_workloads.generation.prompts import read_prompts


def test_json_lines_may_contain_strings_objects_and_messages(tmp_path):
    messages = [{"role": "user", "content": "c"}]
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, ["a", {"prompt": "b"}, {"messages": messages}])))
    assert read_prompts(path) == ["a", "b", messages]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("prompts.jsonl", b'{"question": "a"}', "entry 1 must be a string"),
        ("prompts.json", b'["a"', "not valid JSON"),
        ("prompts.txt", b"\xff", "not UTF-8"),
    ],
)
def test_read_prompts_rejects_malformed_file(tmp_path, file_name, content, message):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / file_name)
