import gzip

import pytest

from moe_common.errors import InputError
from moe_workloads.file_io.text import read_json

INVALID_JSON = {
    "utf-16": ("[1]".encode("utf-16"), "not UTF-8"),
    "truncated": (b'{\n"a": ', "line 2: not valid JSON"),
    "truncated gzip": (gzip.compress(b"[1]")[:-9], "truncated or corrupt"),
    "duplicate key": (b'{"a": 1, "a": 2}', "the key 'a' appears twice"),
    "oversized integer": (b"9" * 5000, "5000 digits"),
    "deep nesting": (b"[" * 100_000, "recursion"),
}


@pytest.mark.parametrize("variant", INVALID_JSON)
def test_invalid_json_error_names_the_file_and_cause(tmp_path, variant):
    content, message = INVALID_JSON[variant]
    (tmp_path / "t.json").write_bytes(content)
    with pytest.raises(InputError, match=rf"t\.json.*{message}"):
        read_json(tmp_path / "t.json")
