"""Measurable operations, such as a quantize and a matmul timed together, as the launches they consist of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.group_list import Groups
from aicore_kernels.modes import QuantMode
from aicore_kernels.schedule.kernel import Kernel
from aicore_kernels.schedule.strips import STRIP_FIELD_COUNT, schedule_strips, select_base_tile
from moe_common.arrays import FloatArray, IntArray
from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import TileShape, make_kernel
from moe_runner.deployment.operators import (
    MatmulOperator,
    Operator,
    Scope,
    VectorOperator,
    build_mlp_operators,
    make_input_operator,
    select_matmuls,
)
from moe_runner.timing.launches import (
    CLEARED_CACHE,
    COLD_WEIGHTS,
    MATMUL_INDEX,
    MATMUL_PARAMETERS,
    build_matmul_parameters,
    estimate_vector_time,
    get_hardware_rates,
)
from moe_runner.timing.model import estimate_scheduled_durations

OPERATION_NAMES = ("matmul", "quantize_matmul", "matmul_swiglu", "expert_mlp")
COLD_WEIGHT_SET_COUNT = 2**31 - 1
"""As `weight_set_count`: weights are cold, as in a running model, but the cache is not cleared."""


@dataclass(frozen=True)
class Operation:
    op: str
    mode: QuantMode
    group_sizes: tuple[int, ...]
    """Rows of each group. A single group is a dense matmul."""
    n: int
    """Columns of a weight; for `expert_mlp`, the expert's width."""
    k: int
    out_format: str = "bf16"
    weight_set_count: int = 0
    """Number of weight sets that the measurement cycles through, which may fit L2. 0 is a cleared cache."""
    tile: TileShape | None = None
    capacity: int | None = None
    """Rows of x, if it is a padded buffer with more rows than the groups."""

    @property
    def is_grouped(self) -> bool:
        return len(self.group_sizes) > 1

    @property
    def kind(self) -> tuple[str, str, bool]:
        """(op, mode name, is_grouped): the key by which errors are reported."""
        return self.op, self.mode.name, self.is_grouped

    def build_operators(self, chip: Chip) -> tuple[Operator, ...]:
        """The launches that the measured time covers."""

        def build_kernel(n: int, k: int) -> Kernel:
            kernel = make_kernel(chip, self.mode, n, k, tile=self.tile, dense=not self.is_grouped)
            return replace(kernel, out_format=self.out_format)

        if self.op == "expert_mlp":
            mlp = build_mlp_operators(build_kernel, Scope.ROUTED, input_size=self.k, width=self.n)
            # The unpermute sums the experts' rows for each token.
            return (*mlp, VectorOperator("unpermute", Scope.ROUTED, input_width=self.k, output_row_bytes=0.0))
        matmul = MatmulOperator(self.op, Scope.ROUTED, build_kernel(n=self.n, k=self.k))
        if self.op == "quantize_matmul":
            return make_input_operator("quantize", Scope.ROUTED, matmul.kernel), matmul
        return (matmul,)

    def compute_resident_bytes(self, kernels: Sequence[Kernel]) -> float:
        """Bytes of weights that are read before those of `kernels` are read again."""
        if not self.weight_set_count:  # single kernels are timed on a cleared cache, and an MLP in a loop
            return COLD_WEIGHTS if self.op == "expert_mlp" else CLEARED_CACHE
        expert_bytes = sum(self.mode.compute_weight_bytes(kernel.k, kernel.n) for kernel in kernels)
        return self.weight_set_count * len(self.group_sizes) * expert_bytes


_VECTOR_LAUNCH = np.dtype(
    [
        ("operation", np.int64),
        ("row_count", np.float64),
        ("input_width", np.float64),
        ("output_row_bytes", np.float64),
    ]
)


@dataclass(frozen=True)
class ScheduledOperations:
    """The launches of many operations. A fit reuses the schedules, which do not depend on the constants."""

    operation_count: int
    strips: IntArray
    group_sizes: IntArray
    """Those of all operations, concatenated, as are `strips`."""
    matmul_index: NDArray[np.void]
    """[matmuls] of `MATMUL_INDEX`."""
    matmul_parameters: NDArray[np.void]
    """[matmuls] of `MATMUL_PARAMETERS`."""
    vector_launches: NDArray[np.void]
    """[vector launches] of `_VECTOR_LAUNCH`."""

    @classmethod
    def from_operations(cls, chip: Chip, operations: Sequence[Operation]) -> Self:
        strips = [np.empty((0, STRIP_FIELD_COUNT), np.int64)]
        parameters = [np.empty(0, MATMUL_PARAMETERS)]
        group_sizes: list[int] = []
        matmul_index = []
        vector_launches = []
        strip_start = 0
        for operation_index, operation in enumerate(operations):
            groups = Groups.from_sizes(operation.group_sizes)
            operators = operation.build_operators(chip)
            kernels = [matmul.kernel for matmul in select_matmuls(operators)]
            resident_bytes = operation.compute_resident_bytes(kernels)
            has_swiglu = operation.op == "matmul_swiglu"
            m = operation.capacity or groups.total_size
            size_start = len(group_sizes)
            group_sizes.extend(operation.group_sizes)
            size_end = len(group_sizes)
            for kernel in kernels:
                strips.append(schedule_strips(kernel, groups, m))
                parameters.append(build_matmul_parameters(kernel, resident_bytes, has_swiglu=has_swiglu))
                base_tile = select_base_tile(kernel, m, len(operation.group_sizes))
                strip_end = strip_start + len(strips[-1])
                matmul_index.append(
                    (operation_index, strip_start, strip_end, size_start, size_end, base_tile.m, base_tile.n)
                )
                strip_start = strip_end
            vector_launches += [
                (operation_index, groups.total_size, operator.input_width, operator.output_row_bytes)
                for operator in operators
                if isinstance(operator, VectorOperator)
            ]
        return cls(
            operation_count=len(operations),
            strips=np.concatenate(strips),
            group_sizes=np.array(group_sizes, np.int64),
            matmul_index=np.array(matmul_index, MATMUL_INDEX),
            matmul_parameters=np.concatenate(parameters),
            vector_launches=np.array(vector_launches, _VECTOR_LAUNCH),
        )

    def estimate_durations(self, chip: Chip) -> FloatArray:
        """Microseconds [operations] on the chip that they were scheduled for, with any fitted constants."""
        matmul_us = estimate_scheduled_durations(
            all_strips=self.strips,
            all_group_sizes=self.group_sizes,
            matmul_index=self.matmul_index,
            parameters=self.matmul_parameters,
            rates=get_hardware_rates(chip),
            timing=chip.timing,
        )
        launches = self.vector_launches
        launch_cost_us, work_us = estimate_vector_time(
            chip, launches["row_count"], launches["input_width"], launches["output_row_bytes"]
        )
        operation_indices = np.concatenate([self.matmul_index["operation"], launches["operation"]])
        launch_us = np.concatenate([matmul_us, launch_cost_us + work_us])
        return np.asarray(np.bincount(operation_indices, launch_us, self.operation_count), np.float64)


def estimate_operation_times(chip: Chip, operations: Sequence[Operation]) -> FloatArray:
    """Microseconds [operations]."""
    return ScheduledOperations.from_operations(chip, operations).estimate_durations(chip)
