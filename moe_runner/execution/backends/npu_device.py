"""The torch_npu calls of an NPU actor. Ray reserves one device for each actor."""

import os
import statistics
from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import numpy as np
import ray
import torch
from numpy.typing import NDArray

from aicore_kernels.formats import FORMATS, encode
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.torch_api.matmul import SPLIT_M
from aicore_kernels.torch_api.tensors import FORMAT_TAGS, float8_e8m0fnu, to_tensor
from aicore_kernels.torch_api.weight_formats import ACL_FORMAT_FRACTAL_NZ
from moe_common.arrays import Bf16Array, Float32Array
from moe_runner.execution.backends.device_tensors import unpack_weights
from moe_runner.execution.backends.npu_launches import DeviceSettings, GroupedLaunch, ScatterLaunch

WARM_UP_LAUNCH_COUNT = 2
TIMED_LAUNCH_COUNT = 5
MAX_CACHED_WEIGHT_BYTES = 4 * 2**30
MIN_CACHED_WEIGHT_COUNT = 2
"""The two projections of one work item stay on the device, whatever their size."""

Result = TypeVar("Result")


class _DeviceWeight(NamedTuple):
    tensor: Any
    """[G, K, N]"""
    arguments: dict[str, Any]
    """The scale and dtype arguments of `npu_grouped_matmul` for this weight."""
    byte_count: int


_weight_cache: dict[Hashable, _DeviceWeight] = {}
"""By `GroupedLaunch.weight_key`, with the least recently used first."""


def get_device_name() -> str:
    return str(_load_torch_npu().npu.get_device_name(_get_device_index()))


def run_grouped_matmul(
    operands: MatmulOperands, launch: GroupedLaunch, settings: DeviceSettings
) -> tuple[Bf16Array, float]:
    """The launch's output rows, and its microseconds."""
    weight = _get_cached_weight(operands, launch, settings)
    x_codes = _pad_rows(operands.x[launch.row_indices], launch.buffer_row_count)
    x = _upload_tensor(_view_as_format(x_codes, operands.x_format))
    arguments = weight.arguments | {
        "group_list": _upload_tensor(torch.tensor(launch.group_sizes, dtype=torch.int64)),
        "group_list_type": 1,
        "group_type": SPLIT_M,
        "split_item": 2,
        "output_dtype": torch.bfloat16,
    }
    if operands.x_scale is not None:
        x_scales = _convert_row_scales(operands.x_scale[launch.row_indices], operands.scaling)
        arguments["per_token_scale"] = [_upload_tensor(_pad_rows(x_scales, launch.buffer_row_count))]
    (output,), duration_us = _measure_launch(
        lambda: _load_torch_npu().npu_grouped_matmul([x], [weight.tensor], **arguments), settings
    )
    # The device does not write the padding rows.
    return _download_tensor(output[: len(launch.row_indices)]), duration_us


def run_scatter_list(launch: ScatterLaunch, settings: DeviceSettings) -> tuple[Bf16Array, float]:
    """The updated `var`, and the launch's microseconds."""
    # The arrays are views of the executor's arena. Each cache is a separate allocation, as in a server.
    caches = [_upload_tensor(to_tensor(entry.copy(), "bf16")) for entry in launch.var]
    updates = _upload_tensor(to_tensor(launch.updates.copy(), "bf16"))
    is_active = launch.lengths > 0
    has_partial_update = (launch.lengths[is_active] < updates.shape[-2]).any()
    host_indices = np.column_stack([launch.starts, launch.lengths]) if has_partial_update else launch.starts
    indices = _upload_tensor(torch.tensor(host_indices, dtype=torch.int32))
    mask = None if is_active.all() else _upload_tensor(torch.tensor(is_active, dtype=torch.uint8))
    _, duration_us = _measure_launch(
        lambda: _load_torch_npu().npu_scatter_list_(caches, indices, updates, mask, "update", -2), settings
    )
    return _download_tensor(torch.stack(caches)), duration_us


def _measure_launch(launch_kernel: Callable[[], Result], settings: DeviceSettings) -> tuple[Result, float]:
    """The last result, and the median microseconds between two events around `launch_kernel`.

    A model's other layers evict these weights from L2, so L2 is overwritten before each launch. That also
    keeps the device busy while the host queues the launch.
    """
    npu = _load_torch_npu().npu
    flush_buffer = _allocate_flush_buffer(settings.l2_bytes)
    for _ in range(WARM_UP_LAUNCH_COUNT):
        result = launch_kernel()
    event_pairs = [
        (npu.Event(enable_timing=True), npu.Event(enable_timing=True)) for _ in range(TIMED_LAUNCH_COUNT)
    ]
    for start_event, end_event in event_pairs:
        flush_buffer.zero_()
        start_event.record()
        result = launch_kernel()
        end_event.record()
    npu.synchronize()
    durations_ms = [start_event.elapsed_time(end_event) for start_event, end_event in event_pairs]
    return result, 1e3 * statistics.median(durations_ms)


def _get_cached_weight(
    operands: MatmulOperands, launch: GroupedLaunch, settings: DeviceSettings
) -> _DeviceWeight:
    """Uploads the weight on a cache miss, and evicts the least recently used ones."""
    weight = _weight_cache.pop(launch.weight_key, None)
    if weight is None:
        weight = _upload_weight(operands, launch.weight_indices, settings)
    _weight_cache[launch.weight_key] = weight
    while (
        len(_weight_cache) > MIN_CACHED_WEIGHT_COUNT
        and sum(entry.byte_count for entry in _weight_cache.values()) > MAX_CACHED_WEIGHT_BYTES
    ):
        del _weight_cache[next(iter(_weight_cache))]
    return weight


def _upload_weight(
    operands: MatmulOperands, weight_indices: list[int], settings: DeviceSettings
) -> _DeviceWeight:
    mode = settings.mode
    codes, scales = unpack_weights(operands, weight_indices, "cpu")
    host_weight = _view_as_format(codes, mode.weight_format)
    if mode.weight_transposed:
        weight = _upload_tensor(host_weight).transpose(1, 2)
    else:
        weight = _upload_tensor(host_weight.transpose(1, 2).contiguous())
    if mode.weight_nz:
        weight = _load_torch_npu().npu_format_cast(weight, ACL_FORMAT_FRACTAL_NZ)

    arguments: dict[str, Any] = {}
    for parameter, format_name in ("x_dtype", mode.activation_format), ("weight_dtype", mode.weight_format):
        if format_name in FORMAT_TAGS:
            arguments[parameter] = FORMAT_TAGS[format_name]
    if scales is not None and mode.scaling == "mx":
        device_scales = [_upload_tensor(scales.unflatten(2, (-1, 2))).transpose(1, 2)]
        arguments["per_token_scale_dtype"] = float8_e8m0fnu
        if mode.weight_bits < mode.activation_bits:
            arguments["antiquant_scale"] = device_scales
        else:
            arguments |= {"scale": device_scales, "scale_dtype": float8_e8m0fnu}
    elif scales is not None:
        if mode.scaling == "channel":
            scales = scales.squeeze(1)
        arguments["scale"] = [_upload_tensor(scales.bfloat16() if settings.has_bf16_scales else scales)]
    return _DeviceWeight(tensor=weight, arguments=arguments, byte_count=codes.numel())


def _convert_row_scales(scales: Float32Array, scaling: str) -> NDArray[Any]:
    """`scales` [rows, blocks] as `per_token_scale`. MX takes pairs of e8m0 codes, padded with that of 1."""
    if scaling == "mx":
        codes = np.pad(encode(scales, "e8m0"), [(0, 0), (0, scales.shape[1] % 2)], constant_values=127)
        return codes.reshape(len(scales), -1, 2)
    return scales.squeeze(1) if scaling == "channel" else scales


def _pad_rows(array: NDArray[Any], row_count: int) -> torch.Tensor:
    padded_array = np.zeros((row_count, *array.shape[1:]), array.dtype)
    padded_array[: len(array)] = array
    return torch.from_numpy(padded_array)


def _view_as_format(codes: torch.Tensor, format_name: str) -> torch.Tensor:
    return to_tensor(codes.numpy().view(FORMATS[format_name].storage), format_name)


def _get_device_index() -> int:
    """The index of this actor's NPU among the visible ones.

    Ray makes only that one visible, unless RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES is set, as
    vllm-ascend's guide has it. The actor then sees the node's selection, or every NPU.
    """
    [device_id] = ray.get_runtime_context().get_accelerator_ids()["NPU"]
    visible_ids = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    return visible_ids.split(",").index(device_id) if visible_ids else int(device_id)


@cache
def _load_torch_npu() -> Any:
    torch_npu = import_module("torch_npu")
    torch_npu.npu.set_device(_get_device_index())
    torch_npu.npu.config.allow_internal_format = True  # otherwise a cast to NZ is ignored
    return torch_npu


@cache
def _allocate_flush_buffer(l2_bytes: int) -> Any:
    return _upload_tensor(torch.empty(2 * l2_bytes, dtype=torch.int8))


def _upload_tensor(tensor: Any) -> Any:
    _load_torch_npu()  # adds the method `Tensor.npu`
    return tensor.npu()


def _download_tensor(tensor: Any) -> Bf16Array:
    return np.asarray(tensor.cpu().view(torch.uint16).numpy())
