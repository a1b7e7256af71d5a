"""Parses the TOML of chip and model files."""

import re
import tomllib
from typing import Any

from moe_common.errors import InputError


def parse_toml(text: str) -> dict[str, Any]:
    """`tomllib.loads`, with an `InputError` that quotes the invalid line."""
    try:
        values = tomllib.loads(text)
        repr(values)  # error messages print values, which fails for a very long hexadecimal integer
    except (ValueError, RecursionError) as error:  # invalid syntax, too many digits or too deep nesting
        location = re.search(r"at line (\d+)", str(error))
        lines = text.split("\n")
        # `ascii` reveals a non-breaking space or a typographic quote.
        quoted_line = f": {lines[int(location[1]) - 1][:80]!a}" if location else ""
        raise InputError(f"invalid TOML: {error}{quoted_line}") from None
    return values
