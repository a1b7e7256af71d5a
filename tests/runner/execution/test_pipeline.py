from dataclasses import replace

import numpy as np
import pytest

from aicore_kernels.matmul.reference import decode_to_float64
from aicore_kernels.modes import QUANT_MODES
from moe_runner.deployment.deployment import make_deployment
from moe_runner.execution import tasks
from moe_runner.execution.chains import list_chains
from moe_runner.execution.operands import generate_chain_rows, generate_expert_operands, generate_input_rows
from moe_workloads.models.model import ACTIVATIONS
from tests.kernels.quantize.reference import apply_activation
from tests.runner.execution.small_work_items import (
    CONTIGUOUS_LAYOUT,
    EXPERT_ROW_COUNTS,
    SMALL_MODEL,
    count_mismatches,
    make_work_items,
    run_pipeline,
)
from tests.runner.small_runs import select_chip

SHARED_MODEL = replace(SMALL_MODEL, latent_size=136, shared_width=72)


def collect_digests(runs):
    """(step, layer, device) -> the digests of that work item"""
    digests = {}
    for run in runs:
        keys = zip(*run.work_items.key_columns.values(), strict=True)
        digests.update(
            zip(keys, zip(run.result.digests, run.result.shared_digests, strict=True), strict=True)
        )
    return digests


def collect_output_rows(runs):
    """(step, layer, expert, row) -> the bytes of that output row"""
    output_rows = {}
    for work_items, _, (chain, *_) in runs:
        for (work_item_index, slot), group_size in np.ndenumerate(work_items.group_sizes):
            for row in range(group_size):
                key = (
                    work_items.step_ids[work_item_index],
                    work_items.layer_ids[work_item_index],
                    work_items.slot_experts[work_item_index, slot],
                    work_items.expert_row_offsets[work_item_index, slot] + row,
                )
                assert key not in output_rows
                output_rows[key] = chain.rows[chain.groups.row_offsets[work_item_index, slot] + row].tobytes()
    return output_rows


@pytest.mark.parametrize("quant", QUANT_MODES)
def test_output_is_verified_and_independent_of_schedule_and_task_size(quant, monkeypatch):
    runs = run_pipeline(
        make_deployment(SHARED_MODEL, chip=select_chip(quant), quant=quant), make_work_items()
    )
    assert count_mismatches(runs) == 0
    for chain in runs[0].chains:
        output = decode_to_float64(chain.rows, "bf16")
        assert np.isfinite(output).all()
        assert (output != 0).mean() > 0.9

    def check_variant(actor_count=2, **options):
        deployment = make_deployment(SHARED_MODEL, chip=select_chip(quant), quant=quant, **options)
        variant_runs = run_pipeline(
            deployment, make_work_items(), checks_all_cells=False, actor_count=actor_count
        )
        assert count_mismatches(variant_runs) == 0
        assert collect_digests(variant_runs) == collect_digests(runs)

    check_variant(tile="16x48", actor_count=96)
    monkeypatch.setattr(tasks, "MAX_TASK_BYTES", 1)
    check_variant(scheduler="balanced")
    check_variant(capacity=4096)


def dequantize_weight(operator, layer, expert):
    """float64 [k, n] of a generated weight, unpacked and scaled without the kernels' code."""
    n, k, scaling = operator.kernel.n, operator.kernel.k, operator.kernel.scaling
    operands = generate_expert_operands(operator, seed=0, layer=layer, experts=np.array([expert]))
    panels = operands.weights.data[0].view(np.uint32)
    column_words = panels.reshape(len(panels), -1, 16).transpose(0, 2, 1).reshape(16 * len(panels), -1)
    weight = decode_to_float64(column_words.copy(), operands.weights.format)[:n, :k].T
    if scaling == "none":
        return weight
    scales = operands.weight_scale[0]
    if scaling == "block":
        scales = scales.repeat(128, axis=0).repeat(128, axis=1)[:k, :n]
    elif scaling == "mx":
        scales = decode_to_float64(scales.T.copy(), "e8m0").repeat(32, axis=1)[:, :k].T
    return weight * scales


# The reference does not round the activations, so the bound follows the format's mantissa width; MX scales
# also clip a block's largest values. Swapping gate and up gives an error above 1.
MLP_RELATIVE_ERRORS = {
    "bf16": 0.008,
    "w8a8": 0.04,
    "fp8-block": 0.1,
    "hif8-block": 0.1,
    "mxfp8": 0.1,
    "mxfp4": 0.4,
    "w4a8": 0.04,
    "w4a8-mx": 0.1,
}


def check_expert_mlp(model, quant):
    """Execute `model`, and compare the output rows of one expert with float64."""
    deployment = make_deployment(model, chip=select_chip(quant), quant=quant)
    step, layer, expert = 0, 3, 6
    row_indices = np.arange(EXPERT_ROW_COUNTS[step, expert])
    runs = run_pipeline(deployment, make_work_items(layer_ids=[layer]))
    assert count_mismatches(runs) == 0
    output_rows = collect_output_rows(runs)
    output = [np.frombuffer(output_rows[step, layer, expert, row], np.uint16) for row in row_indices]
    actual = decode_to_float64(np.array(output), "bf16")

    row_length = model.latent_size or model.hidden
    x = generate_input_rows(row_length, seed=0, layer=layer, steps=step, experts=expert, rows=row_indices)
    up_operator, down_operator = deployment.routed_matmuls
    up = decode_to_float64(x, "bf16") @ dequantize_weight(up_operator, layer, expert)
    activations = apply_activation(up, model.activation, model.gated)
    assert activations.shape == (len(x), model.expert_width)
    expected = activations @ dequantize_weight(down_operator, layer, expert)
    assert actual.shape == x.shape
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < MLP_RELATIVE_ERRORS[quant]


@pytest.mark.parametrize("quant", QUANT_MODES)
def test_quantized_expert_mlp_matches_float64(quant):
    check_expert_mlp(SMALL_MODEL, quant)


@pytest.mark.parametrize("quant", QUANT_MODES)
@pytest.mark.parametrize("gated", [False, True])
def test_latent_expert_mlp_matches_float64(gated, quant):
    check_expert_mlp(replace(SMALL_MODEL, latent_size=136, gated=gated, shared_width=64), quant)


@pytest.mark.parametrize("quant", ["bf16", "w8a8", "fp8-block"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_expert_mlp_of_each_activation_matches_float64(activation, gated, quant):
    check_expert_mlp(replace(SMALL_MODEL, activation=activation, gated=gated), quant)


@pytest.mark.parametrize(("chip", "quant"), [("950pr", "fp8-block"), ("910b2", "w8a8")])
def test_expert_output_depends_on_seed_but_not_on_placement(chip, quant):
    deployment = make_deployment(SMALL_MODEL, chip, quant)

    def compute_output_rows(layout, seed=0):
        return collect_output_rows(run_pipeline(deployment, make_work_items(layout), seed=seed))

    single_device_layout = np.arange(8).reshape(1, 8)
    round_robin_layout = np.arange(8).reshape(2, 4).T
    replicated_layout = np.array([[6, 0, 1], [0, 7, 2], [3, 4, 0], [5, 6, 7]])
    expected = compute_output_rows(single_device_layout)
    assert len(expected) == 2 * EXPERT_ROW_COUNTS.sum()
    for layout in CONTIGUOUS_LAYOUT, round_robin_layout, replicated_layout:
        assert compute_output_rows(layout) == expected
    assert compute_output_rows(CONTIGUOUS_LAYOUT, seed=1) != expected


@pytest.mark.parametrize("dimension", ["hidden", "expert_width"])
@pytest.mark.parametrize("quant", ["fp8-block", "mxfp8", "w8a8", "bf16"])
def test_odd_dimension_matches_reference(dimension, quant):
    deployment = make_deployment(
        replace(SMALL_MODEL, **{dimension: 77}), chip=select_chip(quant), quant=quant
    )
    for checks_all_cells in True, False:
        assert (
            count_mismatches(run_pipeline(deployment, make_work_items(layer_ids=[0]), checks_all_cells)) == 0
        )


@pytest.mark.parametrize("quant", QUANT_MODES)
def test_shared_expert_and_latent_projections_match_float64(quant):
    deployment = make_deployment(SHARED_MODEL, chip=select_chip(quant), quant=quant)
    [(work_items, result, (_, *chains))] = run_pipeline(deployment, make_work_items(layer_ids=[3]))
    assert not result.mismatch_counts.any()
    names = [[stage.matmul.name for stage in stages] for stages in list_chains(deployment)[1:]]
    assert names == [["latent_in"], ["shared_gate_up", "shared_down"], ["latent_out"]]
    for chain in chains:
        first_operator, *other_operators = (stage.matmul for stage in chain.stages)
        x = generate_chain_rows(first_operator, 0, work_items, chain.groups, np.empty)
        assert len(x) == EXPERT_ROW_COUNTS.sum() // SHARED_MODEL.top_k  # each token once
        expected = decode_to_float64(x, "bf16") @ dequantize_weight(first_operator, layer=3, expert=0)
        for operator in other_operators:
            expected = apply_activation(expected, "silu", True) @ dequantize_weight(
                operator, layer=3, expert=0
            )
        error = decode_to_float64(chain.rows, "bf16") - expected
        assert np.linalg.norm(error) / np.linalg.norm(expected) < MLP_RELATIVE_ERRORS[quant]


def test_shared_expert_output_does_not_depend_on_device_count():
    def compute_output_rows(layout):
        runs = run_pipeline(make_deployment(SHARED_MODEL), make_work_items(layout, layer_ids=[0]))
        return sorted(row.tobytes() for run in runs for row in run.chains[2].rows)

    expected = compute_output_rows(np.arange(8).reshape(1, 8))
    assert len(set(expected)) == EXPERT_ROW_COUNTS.sum() // SHARED_MODEL.top_k
    assert compute_output_rows(CONTIGUOUS_LAYOUT) == expected


def test_shared_expert_changes_only_the_shared_digest():
    def compute_result(shared_width):
        deployment = make_deployment(replace(SMALL_MODEL, shared_width=shared_width))
        return run_pipeline(deployment, make_work_items(layer_ids=[0]))[0].result

    without_shared, narrow, wide = map(compute_result, (0, 32, 64))
    assert without_shared.digests == narrow.digests == wide.digests
    assert without_shared.shared_digests == []
    assert narrow.shared_digests != wide.shared_digests
