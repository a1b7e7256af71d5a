"""Opens a file as bytes: decompressed, or for a workbook converted to CSV."""

import bz2
import gzip
import io
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from moe_common.errors import InputError

_COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zstd?|zip)$")


def get_content_name(path: Path) -> str:
    """The lowercase name of the decompressed file: `a.csv` for `a.CSV.gz`, or for a zip archive of it."""
    name = path.name
    if path.suffix.lower() == ".zip":
        with suppress(OSError, zipfile.BadZipFile, InputError), zipfile.ZipFile(path) as archive:
            name = _get_only_member(path, archive)
    return _COMPRESSION_SUFFIX.sub("", name.lower())


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def is_compressed(path: Path) -> bool:
    """True for a workbook too, which is a zip archive."""
    return _find_decompressor(path) is not None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open the content of a file. Decompression errors in the block become `InputError`."""
    open_file = _open_workbook if is_workbook(path) else _find_decompressor(path)
    if open_file is None:
        with path.open("rb") as file:
            yield file
        return
    try:
        with io.BufferedReader(open_file(path)) as file:
            yield file
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is truncated or corrupt ({error}); copy it again") from None


def _get_only_member(path: Path, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", name)]
    if {"xl/workbook.xml", "xl/workbook.bin", "mimetype"} & set(names):
        raise InputError(f"{path} is a spreadsheet; save it as CSV, or as a workbook named .xlsx")
    if len(names) != 1:
        raise InputError(f"{path} is a zip archive of {len(names)} files; extract it, and pass the files")
    return names[0]


def _open_zip(path: Path) -> IO[bytes]:
    try:
        with zipfile.ZipFile(path) as archive:  # the member keeps the file open
            return archive.open(_get_only_member(path, archive))
    except RuntimeError as error:  # encryption, or an unsupported method
        raise InputError(f"{path} cannot be extracted ({error}); extract it first") from None


def _open_zstd(path: Path) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(path.open("rb"), "zstd")


_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"PK\x03\x04": _open_zip,
}


def _find_decompressor(path: Path) -> Callable[[Path], Any] | None:
    with path.open("rb") as file:
        start = file.read(8)
    return next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)


def _open_workbook(path: Path) -> Any:
    return io.BytesIO(_convert_workbook(path, path.read_bytes()))


@lru_cache(maxsize=1)  # format detection opens a file several times
def _convert_workbook(path: Path, content: bytes) -> bytes:
    """The sheet that has numbers, as UTF-8 CSV with a line per row."""
    import pandas as pd

    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about styles
            sheets = pd.read_excel(
                io.BytesIO(content), None, header=None, dtype=str, na_filter=False, engine="openpyxl"
            )
    except Exception as error:  # each of openpyxl's parsers has its own exception types
        raise InputError(
            f"{path} is truncated, encrypted or not an .xlsx workbook ({str(error)[:120]}); save it again"
        ) from None
    names = [name for name, sheet in sheets.items() if any(map(str.isdigit, sheet.to_numpy().flat))]
    if len(names) > 1:
        raise InputError(f"{path} has numbers in the sheets {names}; save each table as its own file")
    sheet = sheets[names[0]] if names else next(iter(sheets.values()), pd.DataFrame())
    return sheet.to_csv(header=False, index=False).encode()
