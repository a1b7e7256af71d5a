"""The time model's inputs for a matmul launch, and the time of a vector launch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aicore_kernels.formats import FORMATS
from aicore_kernels.modes import count_row_scales
from aicore_kernels.schedule.kernel import Kernel
from moe_common.arrays import FloatArray, ceil_div
from moe_runner.chips.chip import Chip

CLEARED_CACHE = np.inf
"""As `resident_bytes`: the L2 was flushed before the launch, as kernel benchmarks do."""
COLD_WEIGHTS = 1e18
"""As `resident_bytes`: one layer of a large model, whose weights are always read from HBM."""

MATMUL_PARAMETERS = np.dtype(
    [
        (name, np.float64)
        for name in (
            "n",
            "k",
            "operand_bits",
            "is_integer",
            "operand_row_bytes",  # one row of x, scales included
            "weight_size_ratio",  # the bytes of a weight's column over those of a row of x
            "output_element_bytes",  # written for each accumulator
            "x_misalignment",
            "weight_misalignment",
            "has_dequantization",  # the vector cores scale the output
            "scale_block_count",  # blocks of K that the vector cores scale and sum
            "has_swiglu",  # SwiGLU and requantization are fused in
            "is_dense",
            "resident_bytes",  # weights read before these are read again; infinite for a cleared cache
        )
    ]
)
"""What a matmul's time depends on besides its tiles."""

MATMUL_INDEX = np.dtype(
    [
        (name, np.int64)
        for name in ("operation", "strip_start", "strip_end", "size_start", "size_end", "base_m", "base_n")
    ]
)
"""A scheduled matmul: its operation, its ranges in concatenated strips and group sizes, and its base tile."""


class HardwareRates(NamedTuple):
    """A chip's published specifications, as a tuple that compiled code can read."""

    core_count: int
    clock_mhz: float
    hbm_bytes_per_us: float
    load_bytes_per_us: float
    """Of one core, as is `store_bytes_per_us`."""
    store_bytes_per_us: float
    l2_bytes: float


def get_hardware_rates(chip: Chip) -> HardwareRates:
    return HardwareRates(
        core_count=chip.cube_cores,
        clock_mhz=float(chip.clock_mhz),
        hbm_bytes_per_us=1e3 * chip.hbm_gbps,
        load_bytes_per_us=1e3 * min(chip.core_load_gbps, chip.l2_gbps / chip.cube_cores),
        store_bytes_per_us=1e3 * chip.core_store_gbps,
        l2_bytes=float(chip.l2_bytes),
    )


def build_matmul_parameters(
    kernel: Kernel, resident_bytes: float, *, has_swiglu: bool = False
) -> NDArray[np.void]:
    """[1] of `MATMUL_PARAMETERS`."""
    activation_bits = FORMATS[kernel.activation_format].bits
    weight_bits = FORMATS[kernel.weight_format].bits
    operand_bits = max(activation_bits, weight_bits)
    row_scale_count = count_row_scales(kernel.scaling, kernel.k)
    # The cube loads only MX scales, of one byte each; the vector cores apply the others.
    scale_bytes = row_scale_count if kernel.scaling == "mx" else 0
    row_bytes = kernel.k * operand_bits / 8 + scale_bytes
    weight_row_length = kernel.k if kernel.weight_transposed else kernel.n
    # int32 needs no scaling, and a dense kernel's Fixpipe scales to fp16 as it writes.
    skips_epilogue = kernel.out_format == "int32" or (kernel.dense and kernel.out_format == "fp16")
    fields = {
        "n": kernel.n,
        "k": kernel.k,
        "operand_bits": operand_bits,
        "is_integer": kernel.activation_format == "int8",
        "operand_row_bytes": row_bytes,
        "weight_size_ratio": (kernel.k * weight_bits / 8 + scale_bytes) / row_bytes,
        "output_element_bytes": 0.5 if has_swiglu else FORMATS[kernel.out_format].bits / 8,
        "x_misalignment": _compute_misalignment(kernel.k * activation_bits),
        "weight_misalignment": _compute_misalignment(weight_row_length * weight_bits),
        "has_dequantization": kernel.scaling == "channel" and not skips_epilogue,
        "scale_block_count": row_scale_count if kernel.scaling == "block" else 0,
        "has_swiglu": has_swiglu,
        "is_dense": kernel.dense,
        "resident_bytes": resident_bytes,
    }
    parameters = np.empty(1, MATMUL_PARAMETERS)
    for name, value in fields.items():
        parameters[name] = value
    return parameters


def _compute_misalignment(row_bits: int) -> float:
    """The fraction of `Timing.unaligned_load` that rows of this size incur."""
    if row_bits % 256:  # not a multiple of a 32-byte block
        return 1.0
    if row_bits % 1024:  # not a multiple of a 128-byte cache line
        return 0.125
    return 0.0


def estimate_vector_time(
    chip: Chip, row_counts: ArrayLike, input_width: ArrayLike, output_row_bytes: ArrayLike
) -> tuple[FloatArray, FloatArray]:
    """(Launch cost, working time) in microseconds of an operator over 16-bit [row_counts, input_width].

    Each row is assigned to one vector core.
    """
    row_counts, input_width = np.asarray(row_counts), np.asarray(input_width)
    timing = chip.timing
    active_core_counts = np.minimum(row_counts, chip.vector_cores)
    launch_cost_us = timing.vector_launch_us + timing.core_start_us * active_core_counts
    row_us = timing.row_us + input_width * timing.vector_cycles / chip.clock_mhz
    compute_us = ceil_div(row_counts, chip.vector_cores) * row_us
    traffic_bytes = row_counts * (2.0 * input_width + np.asarray(output_row_bytes))
    l2_miss_bytes = np.maximum(traffic_bytes - timing.l2_usable * chip.l2_bytes, 0)
    l2_us = traffic_bytes / (1e3 * chip.l2_gbps)
    hbm_us = l2_miss_bytes / (1e3 * chip.hbm_gbps * timing.hbm_efficiency)
    return launch_cost_us, np.maximum(compute_us, l2_us + hbm_us)
