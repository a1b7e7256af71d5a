"""A test double of torch_npu. It computes with the emulator, and raises where a real device would.

NPU_DOUBLE_SETTINGS names a JSON file with `device_name`, `fault`, and the `log_directory` for the calls.
"""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch

from aicore_kernels import torch_api

SETTINGS = json.loads(Path(os.environ["NPU_DOUBLE_SETTINGS"]).read_text())
FAULT = SETTINGS["fault"]
IS_950 = SETTINGS["device_name"].startswith("Ascend950")
if FAULT == "import":
    raise ImportError("libhccl.so: cannot open shared object file")

MATMUL_MS = 0.04
SCATTER_MS = 0.003
FIRST_LAUNCH_MS = 500.0
"""For the first launch of each shape."""
MAX_CLONED_ELEMENTS = 2**26
"""Larger uploads, such as the buffer that flushes L2, are not copied."""


@dataclass
class DeviceState:
    selected_id: str | None = None
    is_l2_flushed: bool = False
    clock_ms: float = 0.0
    synchronized_ms: float = -1.0
    launched_shapes: set = field(default_factory=set)


device = DeviceState()


def check_contract(condition, message):
    if not condition:
        raise RuntimeError(f"torch_npu double: {message}")


def log_call(event, **fields):
    with Path(SETTINGS["log_directory"], device.selected_id).open("a") as file:
        print(json.dumps({"event": event, **fields}), file=file)


class DeviceTensor(torch.Tensor):
    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()

    def numpy(self):
        raise TypeError("can't convert npu:0 device type tensor to numpy")

    def zero_(self):
        device.is_l2_flushed = True


def upload_tensor(tensor):
    check_contract(device.selected_id is not None, "set_device was not called")
    log_call("upload", shape=list(tensor.shape))
    if tensor.numel() <= MAX_CLONED_ELEMENTS:
        tensor = tensor.clone()
    return tensor.as_subclass(DeviceTensor)


def unwrap_tensors(value):
    """`value` with its device tensors, also in a list, as plain tensors that share their memory."""
    if isinstance(value, list):
        return [unwrap_tensors(element) for element in value]
    if isinstance(value, torch.Tensor):
        check_contract(isinstance(value, DeviceTensor), "expected all tensors to be on the NPU")
        return value.as_subclass(torch.Tensor)
    return value


def record_launch(duration_ms, shape):
    device.clock_ms += duration_ms if shape in device.launched_shapes else FIRST_LAUNCH_MS
    device.launched_shapes.add(shape)
    device.is_l2_flushed = False


class Event:
    def __init__(self, enable_timing=False):
        self.enable_timing = enable_timing
        self.time_ms = None
        self.is_l2_flushed = False

    def record(self):
        self.time_ms = device.clock_ms
        self.is_l2_flushed = device.is_l2_flushed

    def elapsed_time(self, end_event):
        check_contract(self.enable_timing and end_event.enable_timing, "both events need enable_timing=True")
        check_contract(end_event.time_ms is not None, "the end event was not recorded")
        check_contract(end_event.time_ms <= device.synchronized_ms, "the end event has not completed")
        elapsed_ms = end_event.time_ms - self.time_ms
        return elapsed_ms if self.is_l2_flushed else elapsed_ms / 2


def set_device(device_index):
    visible_ids = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
    check_contract(device_index < len(visible_ids), f"device {device_index} is not visible")
    device.selected_id = visible_ids[device_index]


def synchronize_device():
    device.synchronized_ms = device.clock_ms


torch.Tensor.npu = upload_tensor
npu = SimpleNamespace(
    Event=Event,
    config=SimpleNamespace(allow_internal_format=False),
    set_device=set_device,
    get_device_name=lambda device_name=None: SETTINGS["device_name"],
    synchronize=synchronize_device,
)


def npu_format_cast(input, acl_format, *, customize_dtype=None, input_dtype=None):  # noqa: A002
    check_contract(acl_format == 29, "acl_format must be FRACTAL_NZ")
    check_contract(npu.config.allow_internal_format, "allow_internal_format is off")
    check_contract(input.dtype == torch.int8 and input.is_contiguous(), "the input must be contiguous int8")
    return torch_api.npu_format_cast(unwrap_tensors(input), acl_format).as_subclass(DeviceTensor)


def check_matmul_arguments(x, weight, arguments):
    group_list = arguments["group_list"]
    check_contract(isinstance(group_list, torch.Tensor), "group_list must be a tensor")
    check_contract(len(group_list) == weight.shape[0], "group_list must have one size for each weight")
    check_contract(len(group_list) <= 1024, "group_list must have at most 1024 groups")
    check_contract(arguments["split_item"] in (2, 3), "split_item must request one output")
    check_contract(arguments["group_type"] == 0, "group_type must split along M")
    check_contract(len(x) > 0, "x must have rows")
    check_contract(x.is_contiguous(), "x must not be transposed")
    check_contract(IS_950 or x.dtype in (torch.int8, torch.bfloat16), f"the 910B has no {x.dtype}")
    if not arguments.get("scale"):
        return
    [weight_scale] = arguments["scale"]
    [x_scale] = arguments["per_token_scale"]
    check_contract(
        IS_950 or (weight_scale.dtype == torch.bfloat16) == (arguments["output_dtype"] == torch.bfloat16),
        "on the 910B, scale must be bf16 exactly when the output is",
    )
    check_contract(x_scale.is_contiguous(), "per_token_scale must not be transposed")
    if weight_scale.ndim > 2:
        check_contract(torch_api.get_npu_format(weight) != 29, "block-scaled weights must be ND")
        check_contract(
            weight_scale.is_contiguous() == weight.is_contiguous(),
            "scale must be transposed exactly when the weight is",
        )


def npu_grouped_matmul(x, weight, **options):
    arguments = {name: unwrap_tensors(value) for name, value in options.items()}
    [host_x] = unwrap_tensors(x)
    [host_weight] = unwrap_tensors(weight)
    check_matmul_arguments(host_x, host_weight, arguments)
    [output] = torch_api.npu_grouped_matmul([host_x], [host_weight], **arguments)
    output[arguments["group_list"].sum() :] = torch.nan  # a device does not write the padding rows
    if FAULT == "matmul":
        output.view(torch.int16)[0, 0] ^= 1
    log_call("matmul", is_nz=torch_api.get_npu_format(host_weight) == 29, row_count=len(host_x))
    record_launch(MATMUL_MS, host_x.shape)
    return [output.as_subclass(DeviceTensor)]


def npu_scatter_list_(input, indices, updates, mask=None, reduce="update", axis=-2):  # noqa: A002
    check_contract(updates.dtype in (torch.bfloat16, torch.float16), "updates must be 16-bit floats")
    check_contract(mask is None or mask.dtype == torch.uint8, "mask must be uint8")
    if FAULT != "scatter":
        torch_api.npu_scatter_list_(*unwrap_tensors([input, indices, updates, mask]), reduce, axis)
    log_call("scatter", has_lengths=indices.ndim == 2, has_mask=mask is not None)
    record_launch(SCATTER_MS, updates.shape)
