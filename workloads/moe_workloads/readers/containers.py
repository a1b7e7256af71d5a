"""Loads binary array files without running code from them."""

import pickle
import zipfile
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from moe_common.errors import InputError
from moe_workloads.file_io.text import get_content_suffix
from moe_workloads.limits import MAX_CELLS


def read_npy(file: IO[bytes], size_bytes: int) -> NDArray[Any]:
    """Read the array in a `.npy` stream. Its header is validated before memory is allocated.

    NumPy raises `ValueError` for a malformed stream; callers convert it.
    """
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError("it contains pickled objects, which could run code; save plain numeric arrays")
    array_bytes = prod(shape) * dtype.itemsize
    if prod(shape) > MAX_CELLS or array_bytes > 8 * MAX_CELLS:
        raise InputError(f"shape {list(shape)} exceeds the limit of {MAX_CELLS:,} values")
    if array_bytes > size_bytes - file.tell():
        raise InputError(f"it is truncated: {size_bytes:,} bytes are too few for shape {list(shape)}")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _load_npy(path: Path) -> Any:
    with path.open("rb") as file:
        return read_npy(file, path.stat().st_size)


def _load_npz(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return {
            member.filename.removesuffix(".npy"): read_npy(archive.open(member), member.file_size)
            for member in archive.infolist()
        }


def _load_torch(path: Path) -> Any:
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # torch's message recommends weights_only=False, which would run code.
        raise InputError(
            "it is corrupt, or contains pickled objects, which could run code; save only tensors, numbers, "
            "lists and dicts"
        ) from None


def _load_safetensors(path: Path) -> Any:
    from safetensors import numpy

    try:
        return numpy.load_file(path)
    except TypeError:  # the file also has a bfloat16 tensor, which only torch supports
        from safetensors import torch

        return torch.load_file(path)


def _reject_pickle(path: Path) -> Any:
    raise InputError("a pickle could run code; save the arrays with numpy.savez or torch.save")


BINARY_LOADERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _load_npy,
    ".npz": _load_npz,
    ".pt": _load_torch,
    ".pth": _load_torch,
    ".safetensors": _load_safetensors,
    ".pkl": _reject_pickle,
    ".pickle": _reject_pickle,
}


def load_binary(path: Path) -> Any:
    """Load an array or tensor, or dicts and lists of them."""
    if get_content_suffix(path) != path.suffix.lower():
        raise InputError(f"{path} is compressed, which only tables and JSON support; decompress it first")
    try:
        return BINARY_LOADERS[get_content_suffix(path)](path)
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    except Exception as error:  # each library has different exception types for a corrupt file
        raise InputError(f"{path} is truncated or corrupt ({str(error)[:120]}); copy it again") from None
