"""The operand source of `evaluate`: an executor reads and quantizes a checkpoint's experts on its node."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.matmul.operands import MatmulOperands
from aicore_kernels.matmul.weights import Weights, get_stored_shape, pack_weights
from aicore_kernels.modes import SCALE_BLOCK_SIZE
from aicore_kernels.quantize import quantize_blocks, quantize_rows
from aicore_kernels.schedule.kernel import Kernel
from moe_common.arrays import Bf16Array, Float32Array, IntArray
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import MatmulOperator, Scope
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.chains import RowGroups
from moe_runner.execution.operands import Allocator, build_weight_operands


@dataclass(frozen=True)
class CheckpointOperands:
    directory: Path
    rows: dict[Scope, Bf16Array]
    """The task's inputs, in the order of their `RowGroups`."""
    returns_outputs: ClassVar[bool] = True

    def load_weights(
        self, operator: MatmulOperator, layer: int, experts: IntArray, allocate: Allocator
    ) -> MatmulOperands:
        from moe_workloads.checkpoints.experts import find_moe_block  # torch
        from moe_workloads.checkpoints.tensors import open_cached_checkpoint

        block = find_moe_block(open_cached_checkpoint(self.directory), layer)
        kernel = operator.kernel
        packed_shape = get_stored_shape("packed", kernel.weight_format, kernel.k, kernel.n)
        panels = allocate((len(experts), *packed_shape), np.uint8)
        expert_scales = []
        for index, expert in enumerate(experts.tolist()):
            codes, scales = quantize_weight(block.read_weight(operator.name, expert).numpy(), kernel)
            stored_weights = Weights(
                codes.view(np.uint8)[None], "nk", kernel.weight_format, kernel.k, kernel.n
            )
            panels[index] = pack_weights(stored_weights).data[0]
            if scales is not None:
                expert_scales.append(scales)
        weights = Weights(panels, "packed", kernel.weight_format, kernel.k, kernel.n)
        return build_weight_operands(
            kernel, weights, np.array(expert_scales, order="C") if expert_scales else None
        )

    def load_rows(
        self, operator: MatmulOperator, work_items: WorkItems, groups: RowGroups, allocate: Allocator
    ) -> Bf16Array:
        rows = allocate((groups.row_count, operator.kernel.k), np.uint16)
        rows[:] = self.rows[operator.scope]
        return rows

    def load_appends(self, work_items: WorkItems, deployment: Deployment) -> None:
        """Attention runs in the driver, so there is no KV cache to append to."""


def quantize_weight(weight: Float32Array, kernel: Kernel) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Round `weight` [N, K] to nearest -> (codes [N, K], one expert's `MatmulOperands.weight_scale`)."""
    if kernel.scaling == "block":
        codes, block_scales = quantize_blocks(
            weight[None], kernel.weight_format, SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE
        )
        return codes[0], block_scales[0].T
    codes, scales = quantize_rows(weight, kernel.weight_format, kernel.scaling)
    if scales is None:
        return codes, None
    return codes, scales.view(np.uint16)[..., 0].T if kernel.scaling == "mx" else scales[None]
