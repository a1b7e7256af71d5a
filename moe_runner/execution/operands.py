"""Seeded weights and input rows. Each depends only on its coordinates, never on the placement."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Protocol

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, DTypeLike, NDArray

from aicore_kernels.formats import FORMATS, code_values, decode
from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.matmul.weights import Weights, get_stored_shape
from aicore_kernels.modes import count_row_scales, get_weight_scale_shape
from aicore_kernels.schedule.kernel import Kernel
from moe_common.arrays import Bf16Array, IntArray, ceil_div, round_up
from moe_common.errors import InputError
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import MatmulOperator, Scope
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.chains import RowGroups
from moe_runner.execution.kv_append import KvAppends, generate_appends

# Coordinates that separate the random streams. Changing one changes every digest.
_WEIGHT_STREAMS = {
    "gate_up": 0,
    "up": 0,
    "down": 1,
    "shared_gate_up": 4,
    "shared_up": 4,
    "shared_down": 5,
    "latent_in": 6,
    "latent_out": 7,
}
_INPUT_STREAM = 2
_SCALE_STREAM = 3
_SHARED_INPUT_STREAM = 8

Allocator = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]
"""(shape, dtype) -> an uninitialized array"""

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_EACH_BYTE = 0x0101010101010101
"""Multiplying a byte by this repeats it across a 64-bit word."""
_E8M0_BIAS = 127


@dataclass(frozen=True)
class _CodeMasks:
    """Maps a random 64-bit word to finite codes: `word & and_mask | or_mask`, without `excluded_code`."""

    and_mask: int = 0xFF * _EACH_BYTE
    or_mask: int = 0
    excluded_code: int | None = None
    """A byte whose low seven bits equal this has its lowest bit flipped, whatever its sign."""


_ALL_CODES = _CodeMasks()
_FORMAT_MASKS = {
    "int8": _ALL_CODES,
    "int4": _ALL_CODES,
    "e2m1": _ALL_CODES,
    "e4m3": _CodeMasks(excluded_code=0x7F),
    "hif8": _CodeMasks(and_mask=0xBF * _EACH_BYTE, excluded_code=0),
    "bf16": _CodeMasks(and_mask=0x81FF81FF81FF81FF, or_mask=0x3E003E003E003E00),  # magnitudes from 1/8 to 2
}


class OperandSource(Protocol):
    """Where an executor gets a task's operands. It travels with the task."""

    @property
    def returns_outputs(self) -> bool:
        """Whether the caller uses the output rows, and not only their digests."""

    def load_weights(
        self, operator: MatmulOperator, layer: int, experts: IntArray, allocate: Allocator
    ) -> MatmulOperands:
        """The packed weights and scales of `experts`, with an x of no rows."""

    def load_rows(
        self, operator: MatmulOperator, work_items: WorkItems, groups: RowGroups, allocate: Allocator
    ) -> Bf16Array:
        """[rows, K]: the input of the chain whose first matmul is `operator`."""

    def load_appends(self, work_items: WorkItems, deployment: Deployment) -> KvAppends | None: ...


@dataclass(frozen=True)
class SeededOperands:
    seed: int
    returns_outputs: ClassVar[bool] = False

    def load_weights(
        self, operator: MatmulOperator, layer: int, experts: IntArray, allocate: Allocator
    ) -> MatmulOperands:
        return generate_expert_operands(operator, self.seed, layer, experts, allocate)

    def load_rows(
        self, operator: MatmulOperator, work_items: WorkItems, groups: RowGroups, allocate: Allocator
    ) -> Bf16Array:
        return generate_chain_rows(operator, self.seed, work_items, groups, allocate)

    def load_appends(self, work_items: WorkItems, deployment: Deployment) -> KvAppends:
        return generate_appends(work_items, deployment, self.seed)


def check_packable_widths(deployment: Deployment, hint: str = "") -> None:
    model, mode = deployment.model, deployment.mode
    sizes = {
        "latent size": model.latent_size,
        "expert width": model.expert_width,
        "shared width": model.shared_width,
    }
    for name, size in ({"hidden size": model.hidden} | sizes).items():
        if size * min(mode.activation_bits, mode.weight_bits) % 8:
            raise InputError(
                f"--quant {mode.name} packs two values a byte, so it cannot execute the odd {name} {size} of "
                f"{model.name}; choose another --quant{hint}"
            )


def build_weight_operands(
    kernel: Kernel, weights: Weights, weight_scale: NDArray[Any] | None
) -> MatmulOperands:
    """Operands with an x of no rows, for `attach_activations`."""
    x_scale_shape = (0, count_row_scales(kernel.scaling, kernel.k))
    return MatmulOperands(
        x=np.empty((0, ceil_div(kernel.k * FORMATS[kernel.activation_format].bits, 8)), np.uint8),
        x_format=kernel.activation_format,
        weights=weights,
        scaling=kernel.scaling,
        x_scale=None if weight_scale is None else np.empty(x_scale_shape, np.float32),
        weight_scale=weight_scale,
    )


def generate_expert_operands(
    operator: MatmulOperator,
    seed: int,
    layer: int,
    experts: NDArray[np.integer],
    allocate: Allocator = np.empty,
) -> MatmulOperands:
    """The packed weights and scales of `experts`, with an x of no rows. Scales keep the outputs near 1."""
    kernel = operator.kernel
    n, k, weight_format = kernel.n, kernel.k, kernel.weight_format
    coordinates = (seed, layer, experts, _WEIGHT_STREAMS[operator.name])
    packed_shape = get_stored_shape("packed", weight_format, k, n)
    codes = _generate_random_rows(
        math.prod(packed_shape), _FORMAT_MASKS[weight_format], *coordinates, allocate=allocate
    )
    weights = Weights(codes.reshape(len(experts), *packed_shape), "packed", weight_format, k, n)
    if kernel.scaling == "none":
        return build_weight_operands(kernel, weights, None)

    scale_shape = get_weight_scale_shape(kernel.scaling, k, n)
    random_byte_count = 2 * math.prod(scale_shape)
    mean_scale = 1 / (_estimate_code_rms(weight_format) * math.sqrt(k))
    scales: NDArray[Any]
    if kernel.scaling == "mx":  # pairs of e8m0 codes, from a quarter of `mean_scale` to twice it
        two_bits = _CodeMasks(and_mask=0b11 * _EACH_BYTE)
        exponent_offsets = _generate_random_rows(random_byte_count, two_bits, *coordinates, _SCALE_STREAM)
        min_code = _E8M0_BIAS + round(math.log2(mean_scale)) - 2
        scales = (exponent_offsets + min_code).view(np.uint16)
    else:
        draws = _generate_random_rows(random_byte_count, _ALL_CODES, *coordinates, _SCALE_STREAM)
        scales = ((draws.view(np.uint16) / 2**16 + 0.5) * mean_scale).astype(np.float32)
    return build_weight_operands(kernel, weights, scales.reshape(len(experts), *scale_shape))


def generate_chain_rows(
    operator: MatmulOperator, seed: int, work_items: WorkItems, groups: RowGroups, allocate: Allocator
) -> Bf16Array:
    """[rows, K]: the input of the chain whose first matmul is `operator`."""
    work_item_indices, slots, rows = groups.locate_rows()
    layers, steps = work_items.layer_ids[work_item_indices], work_items.step_ids[work_item_indices]
    k = operator.kernel.k
    if operator.scope is Scope.ROUTED:
        experts = work_items.slot_experts[work_item_indices, slots]
        rows += work_items.expert_row_offsets[work_item_indices, slots]
        return generate_input_rows(k, seed, layers, steps, experts, rows, allocate)
    tokens = work_items.device_ids[work_item_indices] + rows * work_items.device_count
    coordinates = (seed, layers, _WEIGHT_STREAMS[operator.name], _SHARED_INPUT_STREAM, steps, tokens)
    return _generate_random_rows(2 * k, _FORMAT_MASKS["bf16"], *coordinates, allocate=allocate).view(
        np.uint16
    )


def generate_input_rows(
    row_length: int,
    seed: int,
    layer: ArrayLike,
    steps: ArrayLike,
    experts: ArrayLike,
    rows: ArrayLike,
    allocate: Allocator = np.empty,
) -> Bf16Array:
    """[rows, row_length]: row `rows[i]` of those that expert `experts[i]` receives at step `steps[i]`."""
    coordinates = (seed, layer, experts, _INPUT_STREAM, steps, rows)
    return _generate_random_rows(2 * row_length, _FORMAT_MASKS["bf16"], *coordinates, allocate=allocate).view(
        np.uint16
    )


def attach_activations(
    operands: MatmulOperands, codes: NDArray[Any], scales: NDArray[Any] | None
) -> MatmulOperands:
    """`operands` with a quantizer's output `codes` and `scales` as x and its scales."""
    if scales is not None and operands.x_scale is not None:
        if operands.scaling == "mx":
            scales = code_values("e8m0")[scales]
        row_scales = scales.reshape(len(codes), math.prod(scales.shape[1:]))
        scales = np.ascontiguousarray(row_scales[:, : operands.x_scale.shape[1]])
    return replace(operands, x=codes.view(np.uint8), x_scale=scales)


@cache
def _estimate_code_rms(format_name: str) -> float:
    """The root mean square of the values generated in this format."""
    codes = _generate_random_rows(4096, _FORMAT_MASKS[format_name], [0]).view(FORMATS[format_name].storage)
    return math.sqrt(np.mean(decode(codes, format_name).astype(float) ** 2))


def _generate_random_rows(
    row_bytes: int, masks: _CodeMasks, *coordinates: ArrayLike, allocate: Allocator = np.empty
) -> NDArray[np.uint8]:
    """[rows, row_bytes]. `coordinates` broadcast to [rows], and together seed each row."""
    row_coordinates = np.stack(np.broadcast_arrays(*coordinates), axis=1, dtype=np.uint64, casting="unsafe")
    out = allocate((len(row_coordinates), round_up(row_bytes, 8)), np.uint8)
    _fill_random_words(
        out.view(np.uint64),
        row_coordinates,
        and_mask=np.uint64(masks.and_mask),
        or_mask=np.uint64(masks.or_mask),
        excluded_codes=np.uint64((masks.excluded_code or 0) * _EACH_BYTE),
        flip_mask=np.uint64(0 if masks.excluded_code is None else _EACH_BYTE),
    )
    return np.ascontiguousarray(out[:, :row_bytes])


@njit(cache=True, nogil=True)
def _fill_random_words(
    out: NDArray[np.uint64],
    row_coordinates: NDArray[np.uint64],
    and_mask: np.uint64,
    or_mask: np.uint64,
    excluded_codes: np.uint64,
    flip_mask: np.uint64,
) -> None:
    """Fill each row of `out` [rows, words] with the SplitMix64 stream that its coordinates seed."""
    magnitude_mask = np.uint64(0x7F * _EACH_BYTE)
    for row in range(len(out)):
        state = _SPLITMIX_INCREMENT
        for coordinate in row_coordinates[row]:
            state = _mix_bits(state + coordinate) + _SPLITMIX_INCREMENT
        for word_index in range(out.shape[1]):
            word = (_mix_bits(state) & and_mask) | or_mask
            state += _SPLITMIX_INCREMENT
            # The addition carries into bit 7 of each byte that differs from the excluded code.
            carries = ((word ^ excluded_codes) & magnitude_mask) + magnitude_mask
            out[row, word_index] = word ^ ((~carries >> np.uint64(7)) & flip_mask)


@njit(cache=True, inline="always")
def _mix_bits(word: Any) -> Any:
    """The finalizer of SplitMix64."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))
