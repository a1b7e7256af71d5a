import numpy as np
import pytest

from aicore_kernels.matmul import checksum
from aicore_kernels.matmul.codegen.target import detect_targets
from aicore_kernels.matmul.compute import multiply_tiles
from aicore_kernels.matmul.reference import compute_ulp, decode_to_float64, round_to_bf16
from aicore_kernels.matmul.tile_table import build_tile_table
from aicore_kernels.modes import QUANT_MODES
from aicore_kernels.quantize import quantize_rows
from moe_runner.chips.chip import load_chip
from moe_runner.deployment.deployment import make_kernel
from moe_runner.deployment.operators import MatmulOperator, Scope
from moe_runner.execution.operands import attach_activations, generate_expert_operands


def make_operands(quant, m, k, n):
    mode = QUANT_MODES[quant]
    operator = MatmulOperator("down", Scope.ROUTED, make_kernel(load_chip("950pr"), mode, n, k))
    x = np.random.default_rng(0).standard_normal((m, k), np.float32)
    operands = generate_expert_operands(operator, seed=0, layer=0, experts=np.arange(2))
    return attach_activations(operands, *quantize_rows(x, mode.activation_format, mode.scaling))


def compute_output(operands):
    out = np.empty((len(operands.x), operands.weights.n), np.uint16)
    multiply_tiles(out, operands, build_tile_table(expert=1, m0=[0], m1=len(out), n0=0, n1=out.shape[1]))
    return out


@pytest.mark.parametrize("target", detect_targets())
@pytest.mark.parametrize("quant", QUANT_MODES)
def test_right_output_has_no_suspect_cell(quant, target, monkeypatch):
    for m, k, n in (7, 330, 600), (13, 1024, 512), (2, 30, 20):
        operands = make_operands(quant, m, k, n)
        out = compute_output(operands)
        with monkeypatch.context() as context:
            context.setenv("AICORE_KERNELS_TARGET", target)
            context.setattr(checksum, "_MAX_BATCH_VALUES", 5000)
            rows, _ = checksum.find_suspect_cells(operands, 1, 1, m, out)
        # A checksum of one or two cells can exceed its tolerance by the error of its own arithmetic.
        assert len(rows) <= (n == 20)


@pytest.mark.parametrize("quant", QUANT_MODES)
def test_error_above_the_documented_bound_is_suspect_in_any_cell(quant):
    operands = make_operands(quant, m=5, k=256, n=300)
    out = compute_output(operands)
    values = decode_to_float64(out, "bf16")
    checksum_indices = checksum.get_checksum_indices(np.arange(300))
    for column in range(300):
        row = column % 5
        error = 1.1 * compute_ulp(values[row, checksum_indices == checksum_indices[column]], "bf16").sum()
        error += compute_ulp(values[row, column], "bf16")  # the wrong value is itself rounded
        wrong_out = out.copy()
        wrong_out[row, column] = round_to_bf16(
            np.array(values[row, column] + (-1) ** column * error, np.float32)
        )
        rows, columns = checksum.find_suspect_cells(operands, 1, 0, 5, wrong_out)
        assert row in rows
        assert column in columns
