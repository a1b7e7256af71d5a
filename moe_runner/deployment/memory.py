"""The memory that one device needs."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from aicore_kernels.modes import QuantMode
from moe_common.arrays import IntArray
from moe_runner.deployment.attention_cache import get_cache_layout
from moe_runner.deployment.backbone import AttentionShard, Backbone, build_backbone, compute_projection_bytes
from moe_runner.deployment.batches import Batches
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.serving import KV_ELEMENT_BYTES

GIB = 2**30
RESERVE_FRACTION = 0.1
"""Of the HBM, for the runtime, communication buffers and graphs: what vLLM leaves free by default."""


def compute_exchange_row_bytes(mode: QuantMode, row_length: int) -> tuple[int, int]:
    """Bytes of one assignment in dispatch (quantized, with its scales) and in combine (bf16)."""
    return mode.compute_row_bytes(row_length), 2 * row_length


@dataclass(frozen=True)
class Memory:
    """Bytes of one device."""

    expert_bytes: int
    shared_bytes: int
    latent_bytes: int
    """The projections to and from the latent size."""
    backbone_bytes: int
    """All other weights, the draft layers' included. 0 if the model's attention is not covered."""
    buffer_bytes: int
    kv_bytes: int
    """The cache and state of the device's requests."""
    state_bytes: int
    """The part of `kv_bytes` that stops growing with the context: windows and recurrent states."""
    reserve_bytes: int
    hbm_bytes: int
    kv_token_bytes: int
    """What one more token adds to the cache, in all layers."""

    @property
    def moe_weight_bytes(self) -> int:
        return self.expert_bytes + self.shared_bytes + self.latent_bytes

    @property
    def used_bytes(self) -> int:
        weight_bytes = self.moe_weight_bytes + self.backbone_bytes
        return weight_bytes + self.buffer_bytes + self.kv_bytes + self.reserve_bytes

    @property
    def free_bytes(self) -> int:
        """Negative if the deployment does not fit."""
        return self.hbm_bytes - self.used_bytes

    @property
    def kv_room_tokens(self) -> int:
        """Tokens of KV cache that fit in the HBM that everything else leaves free."""
        return max(0, self.free_bytes + self.kv_bytes - self.state_bytes) // max(1, self.kv_token_bytes)

    @property
    def capacity_error(self) -> str | None:
        """An error message if `used_bytes` exceeds the HBM, otherwise None."""
        if self.free_bytes >= 0:
            return None
        if self.free_bytes + self.kv_bytes > 0:
            advice = "use fewer requests, a shorter --context, more devices, or --kv-quant int8"
        else:
            advice = "use more devices or a narrower --quant"
        used_gib = math.ceil(10 * self.used_bytes / GIB) / 10  # so that it never equals the HBM
        return (
            f"a device needs {used_gib} GiB (experts {self.moe_weight_bytes / GIB:.1f}, "
            f"other weights {self.backbone_bytes / GIB:.1f}, buffers {self.buffer_bytes / GIB:.1f}, KV cache "
            f"{self.kv_bytes / GIB:.1f}, reserve {self.reserve_bytes / GIB:.1f}) and has "
            f"{self.hbm_bytes / GIB:.0f}; {advice}"
        )

    def to_dict(self) -> dict[str, Any]:
        """The `memory` of a run's summary."""
        derived = {"used_bytes": self.used_bytes, "kv_room_tokens": self.kv_room_tokens}
        return asdict(self) | derived | {"problem": self.capacity_error}


def estimate_device_memory(
    deployment: Deployment, slot_count: int, batches: Batches, max_row_count: int = 0
) -> Memory:
    """Memory of a device with `slot_count` experts in every MoE layer of the model, traced or not.

    It serves the largest of `batches`, and receives up to `max_row_count` assignments in one step and layer.
    """
    model = deployment.model
    row_count = max(int(max_row_count), deployment.capacity or 0)
    buffer_bytes = row_count * _compute_expert_row_bytes(deployment)
    shards: Sequence[AttentionShard]
    if model.attention:
        backbone = build_backbone(model, deployment.serving, batches.device_count)
        backbone_bytes = _compute_backbone_bytes(deployment, backbone, int(slot_count))
        buffer_bytes += _compute_activation_bytes(deployment, backbone, batches)
        shards = (*backbone.attention, backbone.draft_attention)
        token_bytes = _compute_token_bytes(shards, deployment.serving.kv_quant)
    else:
        backbone_bytes, shards = 0, ()
        token_bytes = model.kv_bytes_per_token * KV_ELEMENT_BYTES[deployment.serving.kv_quant] // 2
    state_bytes, kv_bytes = np.zeros((2, len(batches.token_counts)))
    for part in batches.split_mixed_steps():
        state_bytes += _compute_state_bytes(shards, part)
        kv_bytes += part.group_request_counts * part.context_lengths * float(token_bytes)
    kv_bytes += state_bytes
    layer_count = len(model.moe_layers)
    return Memory(
        expert_bytes=layer_count * int(slot_count) * deployment.expert_bytes,
        shared_bytes=layer_count * deployment.shared_bytes,
        latent_bytes=layer_count * deployment.latent_bytes,
        backbone_bytes=backbone_bytes,
        buffer_bytes=buffer_bytes,
        kv_bytes=int(kv_bytes.max(initial=0)),
        state_bytes=int(state_bytes[kv_bytes.argmax()]) if len(kv_bytes) else 0,
        reserve_bytes=int(RESERVE_FRACTION * deployment.chip.hbm_bytes),
        hbm_bytes=int(deployment.chip.hbm_bytes),
        kv_token_bytes=token_bytes,
    )


def _compute_expert_row_bytes(deployment: Deployment) -> int:
    """The buffers of one assignment, from dispatch to combine."""
    up, down = deployment.routed_matmuls
    exchange_bytes = compute_exchange_row_bytes(deployment.mode, deployment.model.expert_input_size)
    return sum(exchange_bytes) + 2 * up.kernel.n + deployment.mode.compute_row_bytes(down.kernel.k)


def _compute_backbone_bytes(deployment: Deployment, backbone: Backbone, slot_count: int) -> int:
    model, mode = deployment.model, deployment.mode
    attention_bytes = sum(
        shard.layer_count * compute_projection_bytes(mode, *shard.projections)
        for shard in (*backbone.attention, backbone.draft_attention)
    )
    moe_layer_bytes = deployment.compute_resident_bytes(slot_count) // len(model.moe_layers)
    draft_layer_bytes = moe_layer_bytes + compute_projection_bytes(
        mode, backbone.router, backbone.draft_input
    )
    table_count = 1 if model.tied_embeddings else 2  # the embedding table is split like the LM head
    return (
        attention_bytes
        + len(model.dense_layers) * compute_projection_bytes(mode, *backbone.dense_mlp)
        + len(model.moe_layers) * compute_projection_bytes(mode, backbone.router)
        + backbone.draft_attention.layer_count * draft_layer_bytes
        + table_count * compute_projection_bytes(mode, backbone.lm_head)
    )


def _compute_activation_bytes(deployment: Deployment, backbone: Backbone, batches: Batches) -> int:
    """The residual streams and the outputs of the widest attention layer, in 16 bits."""
    model = deployment.model
    output_width = max(
        sum(projection.count * projection.n for projection in shard.projections)
        for shard in backbone.attention
    )
    row_bytes = 2 * (output_width + model.residual_streams * model.hidden)
    return int(batches.group_token_counts.max(initial=0)) * row_bytes


def _compute_token_bytes(shards: Sequence[AttentionShard], kv_quant: str) -> int:
    return math.ceil(
        sum(shard.layer_count * get_cache_layout(shard.attention, kv_quant).token_bytes for shard in shards)
    )


def _compute_state_bytes(shards: Sequence[AttentionShard], batches: Batches) -> IntArray:
    """[steps]: the windows and states of a device's requests."""
    request_bytes = np.zeros_like(batches.token_counts)
    for shard in shards:
        layout = get_cache_layout(shard.attention, batches.serving.kv_quant)
        request_bytes += shard.layer_count * layout.compute_bounded_bytes(batches.context_lengths)
    return batches.group_request_counts * request_bytes
