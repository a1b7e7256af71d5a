"""Formats a user's label, which may have any characters and any length, for one line of a layout."""

import re

from rich.cells import cell_len, set_cell_size

from moe_runner.console import escape_control_characters

MAX_LABEL_WIDTH = 40

# Line separators, and the bidirectional controls, which reorder the text that follows them.
_LAYOUT_CHARACTERS = re.compile("[\t\n\u2028-\u202e\u2066-\u2069]")


def escape_to_one_line(text: str) -> str:
    return _LAYOUT_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], escape_control_characters(text))


def format_label(label: str, max_width: int = MAX_LABEL_WIDTH) -> str:
    """`label` in at most `max_width` terminal cells. Both ends are kept, as labels often share a prefix."""
    text = escape_to_one_line(label)
    if cell_len(text) <= max_width:
        return text
    suffix = set_cell_size(text[::-1], max_width // 3)[::-1].lstrip()
    return f"{set_cell_size(text, max_width - cell_len(suffix) - 3).rstrip()}...{suffix}"
