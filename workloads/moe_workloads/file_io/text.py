"""Reads text, JSON and JSON Lines, compressed or not. An `encoding` of None is UTF-8."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

from moe_common.errors import InputError
from moe_workloads.file_io.streams import get_content_name, is_workbook, open_bytes

BYTE_ORDER_MARK = "\ufeff"
_ERROR_BY_SIGNATURE = {
    rb"\xd0\xcf\x11\xe0": "is an .xls spreadsheet; save it as .xlsx or CSV",
    rb"(?s).{257}ustar[\0 ]|7z\xbc\xaf|Rar!\x1a": "is a tar, 7z or RAR archive; extract it first",
    rb"PAR1\x15": "is a Parquet file; give it the extension .parquet",
    rb"ARROW1\0": "is a Feather file; give it the extension .feather",
    rb"\x93NUMPY": "is a NumPy array; give it the extension .npy",
}


def get_content_suffix(path: Path) -> str:
    """The lowercase extension of the decompressed file: `.csv` for `a.CSV.gz`."""
    return Path(get_content_name(path)).suffix


def make_encoding_error(path: Path, encoding: str | None) -> InputError:
    return InputError(
        f"{path} is not {encoding or 'UTF-8'} text; save it as UTF-8, or for a table or trace pass its "
        "--encoding, such as utf-16, gbk or cp1252"
    )


@contextmanager
def open_text(path: Path, errors: str = "strict", encoding: str | None = None) -> Iterator[TextIO]:
    """Open text. Decoding and decompression errors in the block become `InputError`."""
    if is_workbook(path):
        encoding = None
    with open_bytes(path) as file:
        start = file.peek(512)[:512]
        for signature, message in _ERROR_BY_SIGNATURE.items():
            if re.match(signature, start):
                raise InputError(f"{path} {message}")
        try:
            text_file = io.TextIOWrapper(file, encoding or "utf-8-sig", errors)
        except (LookupError, ValueError):
            raise InputError(f"--encoding {encoding!r} is unknown; try utf-16, gbk or cp1252") from None
        try:
            if "\0" in start.decode(text_file.encoding, "ignore"):  # UTF-16 can be valid UTF-8
                raise make_encoding_error(path, encoding)
            yield text_file
        except UnicodeError:
            raise make_encoding_error(path, encoding) from None


def read_json(path: str | Path, encoding: str | None = None) -> Any:
    with open_text(Path(path), encoding=encoding) as file:
        return _parse_json(file.read(), Path(path))


def is_json_lines(path: Path, encoding: str | None = None) -> bool:
    suffix = get_content_suffix(path)
    if suffix != ".json":
        return suffix in (".jsonl", ".ndjson")
    with open_text(path, encoding=encoding) as file:  # JSON Lines files are often named .json
        return re.match(r"\ufeff?\s*\{[^\n]*\}\s*\n\{", file.read(2**22)) is not None


def read_json_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each line that is not blank."""
    with open_text(path, encoding=encoding) as file:
        for line_number, line in enumerate(file, 1):
            if not line.isspace():
                yield line_number, _parse_json(line, path, line_number)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`dict(pairs)`, except that a duplicate key is an error."""
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        duplicate_key = next(key for key, next_key in pairwise(keys) if key == next_key)
        raise InputError(f"the key {duplicate_key[:40]!r} appears twice; keep one")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def _parse_json(text: str, path: Path, line_number: int | None = None) -> Any:
    try:
        return _DECODER.decode(text.removeprefix(BYTE_ORDER_MARK))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line_number or error.lineno}: not valid JSON ({error.msg}, "
            f"column {error.colno}); correct it, or copy the file again if it is truncated"
        ) from None
    except (ValueError, RecursionError) as error:  # a duplicate key, too many digits or too deep nesting
        location = f"{path}, line {line_number}" if line_number else path
        raise InputError(f"{location}: {error}") from None
