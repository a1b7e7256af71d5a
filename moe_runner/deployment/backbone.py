"""The parts of a model around its experts, as one device stores them: attention, dense MLPs, the LM head."""

import math
from dataclasses import dataclass, replace

from aicore_kernels.modes import QUANT_MODES, QuantMode
from moe_common.arrays import ceil_div
from moe_common.errors import InputError
from moe_runner.deployment.serving import Serving
from moe_workloads.models import Model
from moe_workloads.models.attention import Attention, Projection, list_projections

_DENSE_MODE_NAMES = {"w4a8": "w8a8", "w4a8-mx": "mxfp8", "mxfp4": "mxfp8"}
"""Published 4-bit checkpoints keep 8 bits outside the experts."""


@dataclass(frozen=True)
class AttentionShard:
    attention: Attention
    """With the heads of one device."""
    projections: tuple[Projection, ...]
    layer_count: int


@dataclass(frozen=True)
class Backbone:
    """A `*_tp` is the number of devices over which those weights are split."""

    attention: tuple[AttentionShard, ...]
    draft_attention: AttentionShard
    """Its `layer_count` is the number of draft layers in memory."""
    output_tp: int
    dense_mlp: tuple[Projection, Projection]
    dense_tp: int
    router: Projection
    draft_input: Projection
    """Merges a draft token's embedding with the hidden state."""
    lm_head: Projection
    lm_head_tp: int


def describe_coverage_gap(model: Model) -> str | None:
    """Why the whole step of `model` cannot be estimated; None if it can."""
    if model.attention:
        return None
    reason = model.attention_error or "it is not described (docs/models.md)"
    return f"the attention of {model.name} is not covered: {reason}"


def check_attention_tp(model: Model, attention_tp: int) -> None:
    for attention in model.attention:
        if attention.heads % attention_tp:
            raise InputError(
                f"--attention-tp {attention_tp} does not divide the {attention.heads} attention heads of "
                f"{model.name}; give a divisor"
            )


def build_backbone(model: Model, serving: Serving, device_count: int) -> Backbone:
    """`model` must describe its attention."""
    attention_tp = serving.attention_tp
    output_tp, dense_tp, lm_head_tp = (
        math.lcm(attention_tp, math.gcd(tp, device_count))
        for tp in (serving.output_tp, serving.dense_tp, serving.server.lm_head_tp)
    )

    def shard_attention(attention: Attention, layer_count: int) -> AttentionShard:
        attention = attention.shard(attention_tp)
        *projections, output = list_projections(attention, model.hidden)
        output = output._replace(k=ceil_div(output.k, output_tp // attention_tp))
        return AttentionShard(attention, (*projections, output), layer_count)

    # A draft layer is like the last one, except that DeepSeek-V4's has only its window.
    draft_attention = max(model.attention, key=lambda attention: max(attention.layers))
    if draft_attention.compression:
        draft_attention = replace(draft_attention, compression=0, index_top_k=0)
    draft_layer_count = min(serving.draft_tokens, max(model.draft_layers, 1))
    dense_width = ceil_div(model.dense_width, dense_tp)
    return Backbone(
        attention=tuple(shard_attention(attention, len(attention.layers)) for attention in model.attention),
        draft_attention=shard_attention(draft_attention, draft_layer_count),
        output_tp=output_tp,
        dense_mlp=(
            Projection("dense_up", model.hidden, dense_width * (2 if model.gated else 1)),
            Projection("dense_down", dense_width, model.hidden),
        ),
        dense_tp=dense_tp,
        router=Projection("router", model.hidden, model.experts, is_quantized=False),
        draft_input=Projection("draft_input", 2 * model.hidden, model.hidden, is_quantized=False),
        lm_head=Projection(
            "lm_head", model.hidden, ceil_div(model.vocabulary, lm_head_tp), is_quantized=False
        ),
        lm_head_tp=lm_head_tp,
    )


def select_projection_mode(expert_mode: QuantMode, projection: Projection) -> QuantMode:
    """The mode of `projection` in a deployment whose experts are in `expert_mode`."""
    mode = QUANT_MODES[_DENSE_MODE_NAMES.get(expert_mode.name, expert_mode.name)]
    lacks_kernel = projection.count > 1 and mode.weight_format == "int8"  # for a transposing batch matmul
    return mode if projection.is_quantized and not lacks_kernel else QUANT_MODES["bf16"]


def compute_projection_bytes(expert_mode: QuantMode, *projections: Projection) -> int:
    return sum(
        projection.count
        * select_projection_mode(expert_mode, projection).compute_weight_bytes(projection.k, projection.n)
        for projection in projections
    )
