"""The tensors of a directory of safetensors files."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from moe_common.arrays import ceil_div
from moe_common.errors import InputError
from moe_workloads.file_io.text import read_json

INDEX_NAME = "model.safetensors.index.json"
SINGLE_FILE_NAME = "model.safetensors"
FP8_BLOCK_SIZE = 128

_SCALE_SUFFIX = "_scale_inv"
"""Appended to the name of a block-FP8 weight. Despite the name, these scales multiply."""
_FLOAT_DTYPES = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class TensorInfo:
    file_name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    tensors: dict[str, TensorInfo]

    def check_tensor(self, name: str, expected_shape: tuple[int, ...]) -> None:
        """Raise `InputError` unless `read_tensor` will return this shape."""
        if name not in self.tensors:
            raise InputError(f"{self.directory} has no tensor {name}; the weights do not match config.json")
        info = self.tensors[name]
        if info.shape != expected_shape:
            raise InputError(
                f"{self.directory}: {name} has shape {list(info.shape)}, "
                f"but config.json implies {list(expected_shape)}"
            )
        if info.dtype == "F8_E4M3" and len(info.shape) == 2:
            self.check_tensor(
                name + _SCALE_SUFFIX, tuple(ceil_div(size, FP8_BLOCK_SIZE) for size in info.shape)
            )
        elif info.dtype not in _FLOAT_DTYPES:
            raise InputError(
                f"{self.directory}: {name} is {info.dtype}; "
                "pass a checkpoint in bf16, fp16, fp32 or block FP8"
            )

    def read_tensor(self, name: str, index: Any = slice(None)) -> torch.Tensor:
        """`tensor[index]` as float32. Block-FP8 matrices are dequantized."""
        # The file is mapped only while it is open, so that its pages do not accumulate in this process.
        with safe_open(self.directory / self.tensors[name].file_name, framework="pt") as file:
            if self.tensors[name].dtype != "F8_E4M3":
                return file.get_slice(name)[index].to(torch.float32, copy=True)  # type: ignore[no-any-return]
            values: torch.Tensor = file.get_tensor(name).float()
        column_scales = self.read_tensor(name + _SCALE_SUFFIX).repeat_interleave(FP8_BLOCK_SIZE, dim=1)
        for rows, scales in zip(values.split(FP8_BLOCK_SIZE), column_scales, strict=True):
            rows *= scales[: values.shape[1]]
        return values[index]


def open_checkpoint(directory: Path) -> Checkpoint:
    """Read every shard's header, so that a missing or truncated shard is an error before any work."""
    tensors = {}
    for file_name in _list_shards(directory):
        try:
            with safe_open(directory / file_name, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    tensors[name] = TensorInfo(file_name, tuple(tensor.get_shape()), tensor.get_dtype())
        except FileNotFoundError:
            raise InputError(f"the shard {directory / file_name} is missing; download it again") from None
        except SafetensorError as error:
            raise InputError(
                f"the shard {directory / file_name} is damaged ({error}); download it again"
            ) from None
    return Checkpoint(directory, tensors)


open_cached_checkpoint = lru_cache(maxsize=1)(open_checkpoint)
"""For a process that lives only as long as one evaluation."""


def _list_shards(directory: Path) -> list[str]:
    if (directory / SINGLE_FILE_NAME).exists():  # as in transformers, it takes precedence over an index
        return [SINGLE_FILE_NAME]
    if not (directory / INDEX_NAME).exists():
        raise InputError(
            f"{directory} has neither {SINGLE_FILE_NAME} nor {INDEX_NAME}; pass a checkpoint in safetensors "
            "(pickled weights are not read, as they can run code)"
        )
    index = read_json(directory / INDEX_NAME)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise InputError(f"{directory / INDEX_NAME} has no weight_map object; download it again")
    return sorted(set(map(str, weight_map.values())))
