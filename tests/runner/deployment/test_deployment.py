import pytest

from moe_common.errors import InputError
from moe_runner.chips.chip import CHIP_NAMES
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.operators import Scope

UNMEASURED_CHIPS = ("910b3", "910b4")


@pytest.mark.parametrize(
    ("model", "quant", "routed_names", "shared_names"),
    [
        ("qwen3-30b-a3b", "w8a8", ["quantize", "gate_up", "swiglu", "down"], []),
        ("qwen3-30b-a3b", "bf16", ["gate_up", "swiglu", "down"], []),
        (
            "deepseek-v3",
            "fp8-block",
            ["quantize", "gate_up", "swiglu", "down"],
            ["shared_quantize", "shared_gate_up", "shared_swiglu", "shared_down"],
        ),
        (
            "deepseek-v3",
            "bf16",
            ["gate_up", "swiglu", "down"],
            ["shared_gate_up", "shared_swiglu", "shared_down"],
        ),
    ],
)
def test_operators_are_kv_append_then_routed_then_shared(model, quant, routed_names, shared_names):
    expected = [("scatter_list", Scope.KV_CACHE)]
    expected += [(name, Scope.ROUTED) for name in routed_names]
    expected += [(name, Scope.SHARED) for name in shared_names]
    operators = make_deployment(model, quant=quant).operators
    assert [(operator.name, operator.scope) for operator in operators] == expected


@pytest.mark.parametrize(
    ("name", "n", "k"),
    [
        ("gate_up", 2 * 1408, 2048),
        ("down", 2048, 1408),
        ("shared_gate_up", 2 * 5632, 2048),
        ("shared_down", 2048, 5632),
    ],
)
def test_matmul_shapes_follow_routed_and_shared_widths(name, n, k):
    operators = {operator.name: operator for operator in make_deployment("qwen1.5-moe").operators}
    assert operators[name].kernel.n == n
    assert operators[name].kernel.k == k


def test_tile_option_applies_only_to_routed_matmuls():
    deployment = make_deployment("deepseek-v3", tile="64x128")
    operators = {operator.name: operator for operator in deployment.operators}
    assert operators["gate_up"].kernel.tile == (64, 128)
    assert operators["shared_gate_up"].kernel.tile is None


@pytest.mark.parametrize("chip", CHIP_NAMES)
def test_unmeasured_chip_has_a_note_and_no_validation(chip):
    deployment = make_deployment("granite-3.1-1b", chip)
    has_note = any("uses the constants fitted to 910b2" in note for note in deployment.notes)
    assert has_note == (chip in UNMEASURED_CHIPS)
    assert bool(deployment.chip.validation) == (chip not in UNMEASURED_CHIPS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chip": "h100"}, "'h100' is unknown; choose from 910b1"),
        ({"chip": "910b2", "quant": "fp8-block"}, "not a mode of chip 910b2; choose from w8a8, w4a8, bf16"),
        ({"quant": "int4"}, "'int4' is unknown"),
        ({"chip": "910b2", "tile": "256x256"}, "256 KiB .* has 128 KiB"),
        ({"tile": (100, 128)}, "cube blocks"),
        ({"tile": "128"}, "such as 128x256"),
        ({"capacity": 0}, "--capacity 0"),
        ({"scheduler": "fast"}, "vendor, balanced"),
        ({"kv_layout": "NCHW"}, "BNSD"),
    ],
)
def test_make_deployment_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        make_deployment("granite-3.1-1b", **options)
