"""Ungated and latent experts, from the operator list to a run's tables, against hand-derived values."""

from dataclasses import replace

import numpy as np
import pytest

import moe_runner
from moe_common.errors import InputError
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.memory import GIB
from moe_runner.deployment.operators import select_matmuls
from moe_runner.placement.limits import estimate_weight_memory
from moe_runner.placement.rebalance import plan_rebalancing
from moe_runner.timing.exchange import estimate_exchange_times
from tests.runner.small_runs import TINY_MODEL, make_tiny_trace
from tests.runner.timing.cases import REPLICATED_PLACEMENT

LATENT_MODEL = replace(TINY_MODEL, latent_size=64, shared_width=192, gated=False, activation="relu2")
NEMOTRON_3_NANO = replace(
    LATENT_MODEL,
    experts=128,
    hidden=2688,
    latent_size=0,
    expert_width=1856,
    shared_width=3712,
    layers=52,
    moe_layers=tuple(range(23)),
)
NEMOTRON_3_SUPER = replace(
    LATENT_MODEL,
    experts=512,
    hidden=4096,
    latent_size=1024,
    expert_width=2688,
    shared_width=5376,
    layers=88,
    moe_layers=tuple(range(40)),
)


def test_latent_projections_enclose_the_other_operators():
    deployment = make_deployment(LATENT_MODEL)
    assert [operator.name for operator in deployment.operators] == [
        *("latent_in_quantize", "latent_in", "scatter_list"),
        *("quantize", "up", "relu2", "down"),
        *("shared_quantize", "shared_up", "shared_relu2", "shared_down"),
        *("latent_out_quantize", "latent_out"),
    ]
    shapes = {
        matmul.name: (matmul.kernel.k, matmul.kernel.n) for matmul in select_matmuls(deployment.operators)
    }
    assert shapes == {
        "latent_in": (256, 64),
        "up": (64, 128),
        "down": (128, 64),
        "shared_up": (256, 192),
        "shared_down": (192, 256),
        "latent_out": (64, 256),
    }


@pytest.mark.parametrize(
    ("activation", "gated", "name", "input_width"),
    [("gelu", True, "geglu", 256), ("relu2", True, "reglu2", 256), ("silu", False, "silu", 128)],
)
def test_activation_operator_reads_the_up_projection(activation, gated, name, input_width):
    deployment = make_deployment(replace(TINY_MODEL, activation=activation, gated=gated))
    operators = {operator.name: operator for operator in deployment.operators}
    assert operators[name].input_width == input_width


def test_unknown_activation_is_rejected():
    with pytest.raises(InputError, match="'tanh' is unknown; choose from silu"):
        make_deployment(replace(TINY_MODEL, activation="tanh"))


@pytest.mark.parametrize(
    ("model", "routed_count", "shared_count", "latent_count"),
    [
        (NEMOTRON_3_NANO, 23 * 128 * 2 * 2688 * 1856, 23 * 2 * 2688 * 3712, 0),
        (NEMOTRON_3_SUPER, 40 * 512 * 2 * 1024 * 2688, 40 * 2 * 4096 * 5376, 40 * 2 * 4096 * 1024),
        (replace(TINY_MODEL, latent_size=64, shared_width=0), 3 * 8 * 3 * 64 * 128, 0, 3 * 2 * 256 * 64),
    ],
)
def test_bf16_weight_bytes_are_twice_the_parameter_counts(model, routed_count, shared_count, latent_count):
    deployment = make_deployment(model, quant="bf16")
    memory = estimate_weight_memory(deployment, 1, slot_count=model.experts)
    assert memory.expert_bytes == 2 * routed_count
    assert memory.shared_bytes == 2 * shared_count
    assert memory.latent_bytes == 2 * latent_count
    assert memory.moe_weight_bytes == 2 * (routed_count + shared_count + latent_count)
    assert deployment.compute_resident_bytes(model.experts) == memory.moe_weight_bytes


@pytest.mark.parametrize(("model", "expected_gib"), [(NEMOTRON_3_NANO, 3.4), (NEMOTRON_3_SUPER, 13.1)])
def test_nemotron_3_expert_memory_on_8_devices(model, expected_gib):
    memory = estimate_weight_memory(make_deployment(model), 8, slot_count=model.experts // 8)
    assert memory.expert_bytes / GIB == pytest.approx(expected_gib, abs=0.05)


def test_buffers_contain_latent_rows_and_no_gate():
    memory = estimate_weight_memory(
        make_deployment(LATENT_MODEL, quant="w8a8"), 1, slot_count=1, max_row_count=10
    )
    assert memory.buffer_bytes == 10 * ((64 + 4) + 2 * 128 + (128 + 4) + 2 * 64)


def test_dispatch_and_combine_carry_latent_rows():
    actual = estimate_exchange_times(make_deployment(LATENT_MODEL), [900, 100])
    expected = estimate_exchange_times(make_deployment(replace(TINY_MODEL, hidden=64)), [900, 100])
    np.testing.assert_array_equal(actual, expected)


def test_rebalancing_transfers_two_latent_matrices_per_expert():
    def compute_move_us(model):
        deployment = make_deployment(model, quant="bf16")
        return sum(
            period.move_us
            for period in plan_rebalancing(make_tiny_trace(), deployment, REPLICATED_PLACEMENT, 3)
        )

    same_size_model = replace(LATENT_MODEL, latent_size=384)  # 2 x 384 x 128 = 3 x 256 x 128
    assert compute_move_us(same_size_model) > 0
    assert compute_move_us(same_size_model) == pytest.approx(compute_move_us(TINY_MODEL))


@pytest.mark.parametrize(
    ("changes", "assignment_macs", "token_macs"),
    [
        ({"gated": False}, 2 * 256 * 128, 2 * 256 * 128),
        ({"latent_size": 64, "shared_width": 0}, 3 * 64 * 128, 2 * 256 * 64),
        ({"latent_size": 64, "gated": False}, 2 * 64 * 128, 2 * 256 * 64 + 2 * 256 * 128),
    ],
)
def test_stored_run_counts_every_mac(tmp_path, changes, assignment_macs, token_macs):
    trace, model = make_tiny_trace(3), replace(TINY_MODEL, **changes)
    moe_runner.replay(trace, model, ep=4, quant="bf16", execute=0, out=tmp_path / "run")
    run = moe_runner.open_run(tmp_path / "run")
    deployment = run.workload.deployment
    expected_macs = trace.assignments * assignment_macs + trace.assignments // 2 * token_macs
    macs_per_us = 16**3 * deployment.chip.clock_mhz
    assert run.table("cores")["compute_us"].sum() * macs_per_us == pytest.approx(expected_macs)

    tiles = run.table("tiles").query("redundant == 0")
    k_by_launch = {matmul.name: matmul.kernel.k for matmul in select_matmuls(deployment.operators)}
    tile_macs = tiles.eval("(m1 - m0) * (n1 - n0)") * tiles["launch"].astype(str).map(k_by_launch)
    assert tile_macs.sum() == expected_macs
    assert run.table("launches")["time_us"].sum() == pytest.approx(run.table("items")["item_us"].sum())
