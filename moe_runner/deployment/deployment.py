"""A model served on a chip in one mode: with a group list, it determines a work item's launches."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from aicore_kernels.group_list import MAX_GROUP_TOTAL, Groups
from aicore_kernels.modes import QUANT_MODES, QuantMode
from aicore_kernels.schedule.kernel import CUBE_BLOCK_SIZE, Kernel, check_scheduler
from aicore_kernels.schedule.tiles import TileSchedule, build_tile_schedule
from moe_common.arrays import IntArray
from moe_common.errors import InputError, check_choice
from moe_runner.chips.chip import Chip, load_chip
from moe_runner.deployment.backbone import check_attention_tp
from moe_runner.deployment.operators import (
    KernelFactory,
    MatmulOperator,
    Operator,
    ScatterOperator,
    Scope,
    build_mlp_operators,
    build_projection_operators,
    select_matmuls,
)
from moe_runner.deployment.serving import Serving
from moe_runner.kv_cache import KV_LAYOUTS
from moe_workloads.models import Model, load_model
from moe_workloads.models.model import ACTIVATIONS

TileShape = tuple[int, int]

CHIP_MODES = {"950": tuple(name for name in QUANT_MODES if name != "w4a8"), "910b": ("w8a8", "w4a8", "bf16")}
"""The modes of each architecture, its default first."""


@dataclass(frozen=True)
class Deployment:
    model: Model
    chip: Chip
    mode: QuantMode
    capacity: int | None = None
    """Rows of the padded dispatch buffer, from which the vendor sizes its tiles. None is no padding."""
    tile: TileShape | None = None
    scheduler: str = "vendor"
    kv_layout: str = "BNSD"
    serving: Serving = field(default_factory=Serving)

    @cached_property
    def operators(self) -> tuple[Operator, ...]:
        """What each work item launches, in order."""
        return (
            *self.pre_dispatch_operators,
            ScatterOperator(),
            *self._build_mlp(Scope.ROUTED, self.model.expert_input_size, self.model.expert_width),
            *self.shared_expert_operators,
            *self.post_combine_operators,
        )

    @cached_property
    def pre_dispatch_operators(self) -> tuple[Operator, ...]:
        """The prefix of `operators` that precedes dispatch: the projection to the latent size, if any."""
        return self._build_latent_projection("latent_in", n=self.model.latent_size, k=self.model.hidden)

    @cached_property
    def shared_expert_operators(self) -> tuple[Operator, ...]:
        return self._build_mlp(Scope.SHARED, self.model.hidden, self.model.shared_width)

    @cached_property
    def post_combine_operators(self) -> tuple[Operator, ...]:
        """The suffix of `operators` that follows combine: the projection from the latent size, if any."""
        return self._build_latent_projection("latent_out", n=self.model.hidden, k=self.model.latent_size)

    @property
    def fuses_swiglu(self) -> bool:
        """Whether the routed gate/up launch includes SwiGLU. The fused kernels take int8 and MX operands."""
        is_swiglu = self.model.gated and self.model.activation == "silu"
        return self.serving.server.fuses_swiglu and is_swiglu and self.mode.scaling in ("channel", "mx")

    def select_operators(self, scope: Scope) -> list[Operator]:
        return [operator for operator in self.operators if operator.scope is scope]

    @property
    def routed_matmuls(self) -> list[MatmulOperator]:
        return select_matmuls(self.select_operators(Scope.ROUTED))

    def _make_kernel_factory(self, scope: Scope) -> KernelFactory:
        if scope is Scope.SHARED:  # --tile and --scheduler apply to the grouped matmuls only
            return partial(make_kernel, self.chip, self.mode, dense=True)
        return partial(make_kernel, self.chip, self.mode, tile=self.tile, scheduler=self.scheduler)

    def _build_mlp(self, scope: Scope, input_size: int, width: int) -> tuple[Operator, ...]:
        if not width:
            return ()
        build_kernel = self._make_kernel_factory(scope)
        return build_mlp_operators(
            build_kernel, scope, input_size, width, self.model.activation, is_gated=self.model.gated
        )

    def _build_latent_projection(self, name: str, n: int, k: int) -> tuple[Operator, ...]:
        if not self.model.latent_size:
            return ()
        matmul = MatmulOperator(name, Scope.SHARED, self._make_kernel_factory(Scope.SHARED)(n, k))
        return build_projection_operators(matmul, f"{name}_quantize")

    def schedule_matmul(self, operator: MatmulOperator, group_sizes: ArrayLike) -> TileSchedule:
        """The tiles of a routed matmul in the work item whose group list is `group_sizes` [slots]."""
        groups = Groups.from_sizes(group_sizes)
        m = int(self.get_buffer_row_counts(np.array(groups.total_size)))
        return build_tile_schedule(operator.kernel, groups, m)

    def get_buffer_row_counts(self, row_counts: IntArray, scope: Scope = Scope.ROUTED) -> IntArray:
        """Row counts of the x tensors of work items that receive `row_counts`, padding included."""
        if self.capacity is None or scope is not Scope.ROUTED:
            return row_counts
        max_row_count = row_counts.max(initial=0)
        if max_row_count > self.capacity:
            raise InputError(
                f"a device receives {max_row_count} rows, more than --capacity {self.capacity}; "
                "increase or omit it"
            )
        return np.full_like(row_counts, self.capacity)

    @cached_property
    def expert_bytes(self) -> int:
        """One routed expert's weights and scales."""
        return self._compute_weight_bytes(self.routed_matmuls)

    @cached_property
    def latent_bytes(self) -> int:
        """The weights and scales of one layer's latent projections."""
        return self._compute_weight_bytes(self.pre_dispatch_operators + self.post_combine_operators)

    @cached_property
    def shared_bytes(self) -> int:
        """The weights and scales of one layer's shared experts."""
        return self._compute_weight_bytes(self.shared_expert_operators)

    def _compute_weight_bytes(self, operators: Iterable[Operator]) -> int:
        kernels = [matmul.kernel for matmul in select_matmuls(operators)]
        return sum(self.mode.compute_weight_bytes(kernel.k, kernel.n) for kernel in kernels)

    def compute_resident_bytes(self, slot_count: int) -> int:
        """The weights of all operators of a device with `slot_count` experts in every MoE layer."""
        layer_bytes = slot_count * self.expert_bytes + self.shared_bytes + self.latent_bytes
        return layer_bytes * len(self.model.moe_layers)

    @property
    def notes(self) -> tuple[str, ...]:
        """The assumptions that this deployment's times depend on."""
        notes = list_assumptions(self.chip, self.mode)
        if self.serving.draft_tokens and not self.model.draft_layers:
            notes += (
                f"Warning: {self.model.name} has no draft layer, so --draft-tokens assumes a separate draft "
                "model of one such layer.",
            )
        return notes


def make_deployment(
    model: str | Path | Model,
    chip: str | Path | Chip = "950pr",
    quant: str | None = None,
    capacity: int | None = None,
    tile: str | TileShape | None = None,
    scheduler: str = "vendor",
    kv_layout: str = "BNSD",
    serving: Serving | None = None,
) -> Deployment:
    chip = load_chip(chip)
    check_scheduler(scheduler)
    if capacity is not None and not 1 <= capacity <= MAX_GROUP_TOTAL:
        raise InputError(f"--capacity {capacity} is out of range; give 1 to {MAX_GROUP_TOTAL}, or omit it")
    kv_layout = {name.upper(): name for name in KV_LAYOUTS}.get(kv_layout.upper(), kv_layout)
    check_choice("--kv-layout", kv_layout, KV_LAYOUTS)
    mode, tile, model = resolve_mode(chip, quant), resolve_tile(chip, tile), load_model(model)
    check_choice("the model's activation", model.activation, ACTIVATIONS)
    serving = serving or Serving()
    check_attention_tp(model, serving.attention_tp)
    return Deployment(
        chip=chip,
        mode=mode,
        tile=tile,
        model=model,
        capacity=capacity,
        scheduler=scheduler,
        kv_layout=kv_layout,
        serving=serving,
    )


def make_kernel(
    chip: Chip,
    mode: QuantMode,
    n: int,
    k: int,
    *,
    tile: TileShape | None = None,
    scheduler: str = "vendor",
    dense: bool = False,
) -> Kernel:
    return Kernel(
        arch=chip.arch,
        core_count=chip.cube_cores,
        activation_format=mode.activation_format,
        weight_format=mode.weight_format,
        scaling=mode.scaling,
        n=n,
        k=k,
        weight_transposed=mode.weight_transposed,
        weight_nz=mode.weight_nz or mode.scaling == "none",  # unquantized matmuls use the w8a8 schedule
        tile=tile,
        scheduler=scheduler,
        dense=dense,
    )


def resolve_mode(chip: Chip, quant: str | None) -> QuantMode:
    """The mode named `quant`, in any case, or the chip's default."""
    supported_names = CHIP_MODES[chip.arch]
    name = supported_names[0] if quant is None else quant.lower()
    if name in QUANT_MODES and name not in supported_names:
        other_chip = "910b2" if chip.arch == "950" else "950pr"
        raise InputError(
            f"--quant {quant} is not a mode of chip {chip.name}; choose from {', '.join(supported_names)}, "
            f"or use --chip {other_chip}"
        )
    check_choice("--quant", name, supported_names)
    return QUANT_MODES[name]


def resolve_tile(chip: Chip, tile: str | TileShape | None) -> TileShape | None:
    """(Height, width) from a pair or from text such as `128x256`, validated against the chip."""
    if tile is None:
        return None
    text = tile if isinstance(tile, str) else "x".join(map(str, tile))
    match = re.fullmatch(r"\s*(\d{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*", text)
    if not match:
        raise InputError(f"--tile {text} cannot be parsed; give rows x columns, such as 128x256")
    height, width = map(int, match.groups())
    if any(size == 0 or size % CUBE_BLOCK_SIZE for size in (height, width)):
        raise InputError(
            f"--tile {text} does not consist of cube blocks; give positive multiples of {CUBE_BLOCK_SIZE}"
        )
    accumulator_bytes = 4 * height * width
    if accumulator_bytes > chip.l0c_bytes:
        raise InputError(
            f"--tile {text} needs {accumulator_bytes // 1024} KiB of 32-bit accumulators, and the L0C of "
            f"{chip.name} has {chip.l0c_bytes // 1024} KiB; limit rows x columns to {chip.l0c_bytes // 4}"
        )
    return height, width


def list_assumptions(chip: Chip, mode: QuantMode) -> tuple[str, ...]:
    notes = []
    if mode.scaling == "none":
        notes.append(f"assumption: {mode.name} is scheduled like w8a8; the vendor's rule is not emulated")
    if mode.weight_bits < mode.activation_bits:
        model_name = "mxfp8" if mode.scaling == "mx" else "w8a8"
        notes.append(
            f"assumption: {mode.name} is scheduled like {model_name}, with half the weight bytes; no "
            "published time of the vendor's kernel validates it"
        )
    if chip.fitted_on != chip.name:
        notes.append(
            f"chip {chip.name} has no measurements and uses the constants fitted to {chip.fitted_on}"
        )
    return tuple(notes)
