"""Random grouped matmul calls, each with its expected output."""

import ctypes
import math
import mmap
from dataclasses import dataclass, replace

import numpy as np
import torch

from aicore_kernels.matmul.reference import compute_ulp, decode_to_float64
from aicore_kernels.torch_api import npu_grouped_matmul
from moe_common.arrays import round_up
from tests.kernels.matmul.modes import MatmulMode
from tests.kernels.matmul.reference import (
    K_PER_SCALE_INDEX,
    ReferenceOperands,
    compute_reference,
    truncate_to_19_bits,
)

DTYPES = {
    "int8": torch.int8,
    "int32": torch.int32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}
# torch_npu's values, repeated here so that the tests detect a change in the product's constants.
TAGS = {"hif8": 290, "e8m0": 293, "e2m1": 296, "e1m2": 297}
NZ_FORMAT = 29
PROT_NONE = 0
FP4_FORMATS = ("e2m1", "e1m2")


@dataclass(frozen=True)
class MatmulCase:
    mode: MatmulMode
    x: torch.Tensor
    weight: torch.Tensor
    options: dict
    """The keyword arguments of the call."""
    expected: np.ndarray
    error_bound: np.ndarray
    """Excludes the rounding of the final cast."""

    @property
    def tensors(self):
        """The tensor arguments other than `group_list`, by parameter name."""
        optional_names = [name for name in ("scale", "per_token_scale", "bias") if name in self.options]
        return {"x": self.x, "weight": self.weight} | {name: self.options[name][0] for name in optional_names}

    def replace_tensors(self, **new_tensors):
        tensors = self.tensors | new_tensors
        x, weight = tensors.pop("x"), tensors.pop("weight")
        options = self.options | {name: [tensor] for name, tensor in tensors.items()}
        return replace(self, x=x, weight=weight, options=options)

    def call_operator(self, operator):
        return operator([self.x], [self.weight], **self.options)

    def compute_output(self, operator=npu_grouped_matmul):
        (out,) = self.call_operator(operator)
        return out

    def assert_matches_reference(self, actual):
        assert actual.dtype == DTYPES[self.mode.out_format]
        assert actual.shape == self.expected.shape
        if self.mode.x_format == "int8" and self.mode.act_type < 2:  # exact, unless the activation uses exp
            expected = torch.from_numpy(self.expected).to(actual.dtype)
            np.testing.assert_array_equal(actual.double(), expected.double())
            return
        error = abs(actual.double().numpy() - self.expected)
        tolerance = self.error_bound + compute_ulp(self.expected, self.mode.out_format)
        mismatches = np.argwhere(~(error <= tolerance))
        assert len(mismatches) == 0, f"{len(mismatches)} mismatched cells, the first at {mismatches[0]}"


def assert_bit_identical(actual, expected):
    np.testing.assert_array_equal(
        actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8)
    )


def copy_before_guard_page(tensor):
    """A copy of `tensor` whose last byte is followed by an inaccessible page."""
    byte_count = tensor.untyped_storage().nbytes()
    guard_offset = round_up(byte_count, mmap.PAGESIZE)
    pages = torch.frombuffer(mmap.mmap(-1, guard_offset + mmap.PAGESIZE), dtype=torch.uint8)
    guard_address = ctypes.c_void_p(pages.data_ptr() + guard_offset)
    assert ctypes.CDLL(None).mprotect(guard_address, mmap.PAGESIZE, PROT_NONE) == 0
    storage = pages[guard_offset - byte_count : guard_offset].view(tensor.dtype)
    return storage.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def make_case(mode, group_sizes, n, *, k=None, m=None, seed=0, transposed=False, list_type=1, padding=0):
    """Pass `k` for split-M and `m` for split-K. The other axis has length `sum(group_sizes) + padding`."""
    rng = np.random.default_rng(seed)
    group_count = len(group_sizes)
    if mode.split_k:
        k = sum(group_sizes) + padding
        weight_shape = (k, n)
    else:
        m = sum(group_sizes) + padding
        weight_shape = (group_count, k, n)
    x, x_values = _generate_matrix(rng, mode.x_format, (m, k), transposed=mode.split_k)
    weight, weight_values = _generate_matrix(rng, mode.weight_format, weight_shape, transposed)
    entries, group_list = _generate_group_list(rng, group_sizes, list_type)
    options = {
        "group_list": torch.tensor(group_list),
        "group_list_type": list_type,
        "group_type": 2 if mode.split_k else 0,
        "split_item": 2,
        "act_type": mode.act_type,
        "output_dtype": DTYPES[mode.out_format],
        "x_dtype": TAGS.get(mode.x_format),
        "weight_dtype": TAGS.get(mode.weight_format),
    }

    x_scale = weight_scale = None
    if mode.scaling in K_PER_SCALE_INDEX:
        x_scale, weight_scale = _generate_block_scales(rng, mode, group_count, m, k, n)
    elif mode.scaling:
        x_scale, weight_scale = _generate_channel_scales(rng, mode, group_count, m, n)
    if weight_scale is not None:
        options["scale"] = [_to_scale_tensor(mode, weight_scale, transposed)]
    if x_scale is not None:
        options["per_token_scale"] = [torch.from_numpy(x_scale)]
    if mode.scaling == "mx":
        options["scale_dtype"] = options["per_token_scale_dtype"] = TAGS["e8m0"]

    bias_values = None
    if mode.bias_format:
        standard_deviation = 1e4 if mode.bias_format == "int32" else 1
        bias = torch.from_numpy(rng.normal(0, standard_deviation, (group_count, n))).to(
            DTYPES[mode.bias_format]
        )
        options["bias"] = [bias]
        bias_values = bias.double().numpy()

    operands = ReferenceOperands(x_values, weight_values, x_scale, weight_scale, bias_values)
    expected, error_bound = compute_reference(mode, operands, entries)
    return MatmulCase(mode, x, weight, options, expected, error_bound)


def make_ragged_case(mode, seed):
    """Empty, short and long groups. `seed` also selects the weight layout, list type and padding."""
    rng = np.random.default_rng(seed)
    group_sizes = [0, 1, *rng.integers(0, 7, 2), rng.integers(5, 40), rng.choice([0, 130, 300])]
    group_sizes = rng.permutation(group_sizes).tolist()
    values_per_byte = 2 if mode.x_format in FP4_FORMATS else 1

    def draw_length():
        return int(rng.choice([rng.integers(3, 40), rng.integers(129, 600)]))

    n = draw_length() * values_per_byte
    unsplit_length = (draw_length() + 7) * values_per_byte
    return make_case(
        mode,
        group_sizes,
        n,
        k=unsplit_length,
        m=unsplit_length,
        seed=seed,
        transposed=seed % 2 == 1,
        list_type=seed % (2 if mode.split_k else 3),
        padding=seed % 3,
    )


def _generate_matrix(rng, format_name, shape, transposed):
    """(tensor of logical `shape`, its float64 values). `transposed` swaps the last two stored axes."""
    stored_shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    if format_name in ("bf16", "fp16", "fp32"):
        tensor = torch.from_numpy(rng.normal(size=stored_shape)).to(DTYPES[format_name])
        values = tensor.double().numpy()
    else:
        all_codes = np.arange(256, dtype=np.uint8)
        is_in_range = (abs(decode_to_float64(all_codes[:, None], format_name)) <= 448).all(axis=1)
        row_bytes = stored_shape[-1] // (2 if format_name in FP4_FORMATS else 1)
        codes = rng.choice(all_codes[is_in_range], (*stored_shape[:-1], row_bytes))
        tensor = torch.from_numpy(codes).view(DTYPES.get(format_name, torch.uint8))
        values = decode_to_float64(codes, format_name)
    if transposed:
        return tensor.transpose(-1, -2), values.swapaxes(-1, -2)
    return tensor, values


def _generate_group_list(rng, group_sizes, list_type):
    """((expert, size) pairs in row order, the values of `group_list`)"""
    entries = list(enumerate(group_sizes))
    if list_type == 0:
        return entries, np.cumsum(group_sizes).tolist()
    if list_type == 1:
        return entries, group_sizes

    def make_sort_key(entry):
        """Random order, except that empty groups must be last, and a late expert 0 would emit a warning."""
        expert, size = entry
        return size == 0, expert != 0, rng.random()

    entries.sort(key=make_sort_key)
    return entries, entries


def _generate_block_scales(rng, mode, group_count, m, k, n):
    k_per_index = K_PER_SCALE_INDEX[mode.scaling]
    if mode.split_k:
        block_count = k // k_per_index + group_count
        leading_shape = (block_count,)
    else:
        block_count = math.ceil(k / k_per_index)
        leading_shape = (group_count, block_count)
    if mode.scaling == "block":
        x_scale = rng.uniform(0.001, 0.01, (m, block_count)).astype(np.float32)
        weight_scale = rng.uniform(0.001, 0.01, (*leading_shape, math.ceil(n / 128))).astype(np.float32)
    else:
        x_scale = rng.integers(116, 122, (m, block_count, 2), np.uint8)
        weight_scale = rng.integers(116, 122, (*leading_shape, n, 2), np.uint8)
    return x_scale, weight_scale


def _generate_channel_scales(rng, mode, group_count, m, n):
    weight_scale_shape = (group_count,) if mode.scaling == "tensor" else (group_count, n)
    weight_scale = rng.uniform(1e-4, 1e-3, weight_scale_shape).astype(np.float32)
    if mode.x_scaling is None:
        return None, weight_scale
    if mode.x_scaling == "tensor":
        x_scale_shape = (group_count, 1)
    else:
        x_scale_shape = (group_count, m) if mode.split_k else (m,)
    return rng.uniform(0.01, 0.1, x_scale_shape).astype(np.float32), weight_scale


def _to_scale_tensor(mode, weight_scale, transposed):
    if mode.scaling == "u64":
        return torch.from_numpy(
            truncate_to_19_bits(weight_scale).view(np.uint32).astype(np.int64) | (1 << 46)
        )
    tensor = torch.from_numpy(weight_scale)
    if transposed and mode.scaling in K_PER_SCALE_INDEX:
        k_axis = 0 if mode.split_k else 1
        return tensor.transpose(k_axis, k_axis + 1).contiguous().transpose(k_axis, k_axis + 1)
    return tensor
