"""Runs prompts through a model layer by layer: once unquantized, and once for each mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from moe_common.arrays import IntArray
from moe_common.errors import InputError
from moe_runner.deployment.deployment import Deployment
from moe_runner.evaluation.moe_block import (
    BlockOutput,
    Gating,
    Routing,
    route_tokens,
    run_on_cores,
    run_unquantized,
)
from moe_runner.execution.expert_layers import ExpertRunner
from moe_workloads.checkpoints.experts import find_moe_block
from moe_workloads.checkpoints.network import LayerInput, StreamedNetwork
from moe_workloads.checkpoints.tensors import Checkpoint
from moe_workloads.models import Model

LOGIT_BATCH_TOKENS = 256


class LoadedModel(NamedTuple):
    model: Model
    gating: Gating
    checkpoint: Checkpoint
    network: StreamedNetwork


@dataclass
class ForwardResult:
    """The lists are rows of the tables of `Evaluation`."""

    routes: list[IntArray] = field(default_factory=list)
    """[tokens, top_k] for each MoE layer of the unquantized model."""
    layer_rows: list[dict[str, Any]] = field(default_factory=list)
    expert_rows: list[dict[str, Any]] = field(default_factory=list)
    mode_rows: list[dict[str, Any]] = field(default_factory=list)
    perplexity: float = np.nan
    """Of the unquantized model."""


@torch.no_grad()
def run_forward_passes(
    loaded: LoadedModel,
    prompts: list[list[int]],
    deployments: Sequence[Deployment],
    quantized_layers: Sequence[int],
    runner: ExpertRunner,
    advance_progress: Callable[[float], None],
) -> ForwardResult:
    """Each mode carries its own hidden states, so its errors accumulate and can change the routing."""
    model, _, checkpoint, network = loaded
    result = ForwardResult()
    inputs = network.embed_prompts(checkpoint, prompts)
    states = [torch.cat([layer_input.hidden_states for layer_input in inputs])] * (1 + len(deployments))
    for layer in range(model.layers):
        has_diverged = layer >= min(quantized_layers)
        with network.load_layer(checkpoint, layer):
            for index, deployment in enumerate([None, *deployments] if has_diverged else [None]):
                states[index], moe_input = _run_attention(loaded, layer, states[index], inputs)
                if moe_input is not None:
                    is_quantized = layer in quantized_layers
                    moe_output = _run_moe_block(
                        loaded, layer, moe_input, deployment, is_quantized, runner, result
                    )
                    states[index] += network.residual_multiplier * moe_output
        if not has_diverged:
            states = [states[0]] * len(states)
        advance_progress(1)
    _compare_predictions(loaded, prompts, states, deployments, result)
    return result


def _run_attention(
    loaded: LoadedModel, layer: int, states: torch.Tensor, inputs: list[LayerInput]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """All prompts' states after everything of the layer but its MoE block, and that block's input, if any."""
    outputs, moe_inputs = [], []
    lengths = [len(layer_input.hidden_states) for layer_input in inputs]
    for prompt_states, layer_input in zip(states.split(lengths), inputs, strict=True):
        outputs.append(loaded.network.run_layer(layer, layer_input._replace(hidden_states=prompt_states)))
        if layer in loaded.model.moe_layers:
            moe_inputs.append(loaded.network.get_moe_input())
    return torch.cat(outputs), torch.cat(moe_inputs) if moe_inputs else None


def _run_moe_block(
    loaded: LoadedModel,
    layer: int,
    x: torch.Tensor,
    deployment: Deployment | None,
    is_quantized: bool,
    runner: ExpertRunner,
    result: ForwardResult,
) -> torch.Tensor:
    """The block's output. A `deployment` of None is the unquantized model, which runs first."""
    _check_finite(x, f"the attention of layer {layer}")
    block = find_moe_block(loaded.checkpoint, layer)
    routing = route_tokens(block, loaded.model, loaded.gating, x)
    expected = run_unquantized(block, loaded.model, x, routing)
    _check_finite(expected.total, f"the MoE block of layer {layer}")
    if deployment is None:
        result.routes.append(routing.expert_ids.numpy())
    if deployment is None or not is_quantized:
        return expected.total
    actual = run_on_cores(runner, deployment, layer, x, routing)
    _record_errors({"quant": deployment.mode.name, "layer": layer}, routing, actual, expected, result)
    return actual.total


def _check_finite(values: torch.Tensor, source: str) -> None:
    if not values.isfinite().all():
        raise InputError(
            f"{source} gives NaN or infinity; the checkpoint's weights up to there may be damaged"
        )


def _record_errors(
    keys: dict[str, Any], routing: Routing, actual: BlockOutput, expected: BlockOutput, result: ForwardResult
) -> None:
    is_same_expert = routing.expert_ids.numpy()[:, :, None] == result.routes[-1][:, None, :]
    shared_error = np.nan
    if actual.shared_rows is not None and expected.shared_rows is not None:
        shared_error = _compute_relative_error(actual.shared_rows, expected.shared_rows)
    result.layer_rows.append(
        keys
        | {
            "error": _compute_relative_error(actual.total, expected.total),
            "shared_error": shared_error,
            "routing_agreement": float(is_same_expert.any(axis=2).mean()),
        }
    )
    sizes = routing.group_sizes.tolist()
    groups = zip(actual.expert_rows.split(sizes), expected.expert_rows.split(sizes), strict=True)
    for expert, (actual_rows, expected_rows) in enumerate(groups):
        if len(actual_rows):
            error = _compute_relative_error(actual_rows, expected_rows)
            result.expert_rows.append(keys | {"expert": expert, "tokens": len(actual_rows), "error": error})


def _compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The L2 norm of the difference over that of `expected`: 0 if both are 0, and 1 if only `expected` is."""
    error_norm, expected_norm = (
        torch.linalg.vector_norm(rows, dtype=torch.float64) for rows in (actual - expected, expected)
    )
    return float(error_norm / expected_norm) if expected_norm else float(error_norm > 0)


def _compare_predictions(
    loaded: LoadedModel,
    prompts: list[list[int]],
    states: list[torch.Tensor],
    deployments: Sequence[Deployment],
    result: ForwardResult,
) -> None:
    """`states` are the last layer's outputs, the unquantized model's first."""
    next_tokens = torch.tensor([token for prompt in prompts for token in (*prompt[1:], -1)])
    divergence_sums, agreement_counts, loss_sums = np.zeros((3, len(states)))
    with loaded.network.load_head(loaded.checkpoint):
        for start in range(0, len(next_tokens), LOGIT_BATCH_TOKENS):
            batch = slice(start, start + LOGIT_BATCH_TOKENS)
            for index, mode_states in enumerate(states):
                log_probabilities = (
                    loaded.network.compute_logits(mode_states[batch]).double().log_softmax(dim=1)
                )
                _check_finite(log_probabilities, "the head")
                if index == 0:
                    expected, expected_probabilities = log_probabilities, log_probabilities.exp()
                divergence_sums[index] += float(
                    torch.vdot(expected_probabilities.ravel(), (expected - log_probabilities).ravel())
                )
                agreement_counts[index] += int(
                    (log_probabilities.argmax(dim=1) == expected.argmax(dim=1)).sum()
                )
                loss = torch.nn.functional.nll_loss(
                    log_probabilities, next_tokens[batch], ignore_index=-1, reduction="sum"
                )
                loss_sums[index] += float(loss)
    perplexities = np.exp(loss_sums / int((next_tokens >= 0).sum()))
    result.perplexity = float(perplexities[0])
    for index, deployment in enumerate(deployments, start=1):
        result.mode_rows.append(
            {
                "quant": deployment.mode.name,
                "chip": deployment.chip.name,
                "kl_divergence": divergence_sums[index] / len(next_tokens),
                "top1_agreement": agreement_counts[index] / len(next_tokens),
                "perplexity": perplexities[index],
            }
        )
