"""The launches of a step other than those of the work items, with their modelled times."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moe_common.arrays import FloatArray, IntArray
from moe_runner.deployment.backbone import AttentionShard, Backbone, build_backbone, select_projection_mode
from moe_runner.deployment.batches import Batches
from moe_runner.deployment.deployment import Deployment, make_kernel
from moe_runner.timing import model as kernel_model
from moe_runner.timing.attention import estimate_attention_times
from moe_runner.timing.components import StepPart
from moe_runner.timing.exchange import Exchange, select_exchanges
from moe_runner.timing.launches import (
    COLD_WEIGHTS,
    build_matmul_parameters,
    estimate_vector_time,
    get_hardware_rates,
)
from moe_runner.timing.links import estimate_all_gather_time
from moe_workloads.models.attention import Projection

MAX_SCHEDULED_ROWS = 2**14
"""A matmul with more rows takes proportionally longer, which saves scheduling its tiles."""


class Launch(NamedTuple):
    part: StepPart
    name: str
    time_us: FloatArray
    """[steps], as are the next two."""
    vector_us: FloatArray | float = 0.0
    """The part of `time_us` that is a vector pass over the activations."""
    context_us: FloatArray | float = 0.0
    """The part that depends on the requests' lengths."""


class LaunchGroup(NamedTuple):
    launches: list[Launch]
    layer_count: int


@dataclass(frozen=True)
class BackboneEstimator:
    """Estimates launches on the busiest device, for each of `batches`."""

    deployment: Deployment
    batches: Batches

    @cached_property
    def backbone(self) -> Backbone:
        return build_backbone(self.deployment.model, self.deployment.serving, self.batches.device_count)

    def list_layer_launches(self) -> list[LaunchGroup]:
        """Those of the main model's layers."""
        model = self.deployment.model
        groups = [
            LaunchGroup(list(self._estimate_attention(shard)), shard.layer_count)
            for shard in self.backbone.attention
        ]
        if model.dense_layers:
            groups.append(LaunchGroup(list(self._estimate_dense_mlp()), len(model.dense_layers)))
        return [*groups, LaunchGroup(self._router_launches, len(model.moe_layers))]

    def list_head_launches(self) -> list[Launch]:
        """The embedding, the LM head and sampling. A prefill needs only each request's last token."""
        batches = self.batches
        row_counts = np.where(batches.is_prefill, batches.group_request_counts, batches.group_token_counts)
        return list(self._estimate_head(row_counts))

    def list_draft_launches(self) -> list[Launch]:
        """Those of one draft pass, apart from its work item. Each pass has the step's tokens."""
        launches = [
            self._estimate_matmul(StepPart.DRAFT, self.backbone.draft_input, self.batches.group_token_counts),
            *self._estimate_attention(self.backbone.draft_attention),
            *self._router_launches,
            *self._estimate_head(self.batches.group_request_counts),
        ]
        return [launch._replace(part=StepPart.DRAFT) for launch in launches]

    def _estimate_attention(self, shard: AttentionShard) -> Iterator[Launch]:
        part, attention = StepPart.ATTENTION, shard.attention
        attention_tp, output_tp = self.deployment.serving.attention_tp, self.backbone.output_tp
        token_counts = self.batches.group_token_counts
        hidden = self.deployment.model.hidden
        *projections, output = shard.projections
        yield from self._estimate_residual(part)
        yield from self._estimate_collective("gather_tokens", attention_tp, hidden)
        for projection in projections:
            yield self._estimate_matmul(part, projection, token_counts)
        rotated_width = attention.rope_dim if attention.kind == "mla" else attention.head_dim
        yield self._estimate_vector(part, "norm_rope", token_counts, attention.heads * rotated_width)
        for batches in self.batches.split_mixed_steps():
            for name, kernel_us in estimate_attention_times(self.deployment.chip, attention, batches).items():
                time_us = kernel_us * (batches.request_counts > 0)
                yield Launch(part, name, time_us, context_us=time_us)
        if output_tp > attention_tp:
            yield from self._estimate_collective("exchange_heads", output_tp, output.k)
        row_counts = token_counts * (output_tp // attention_tp)
        yield self._estimate_vector(part, "output_quantize", row_counts, output.k)
        yield self._estimate_matmul(part, output, row_counts)
        yield from self._estimate_collective("reduce_output", output_tp, hidden)

    def _estimate_dense_mlp(self) -> Iterator[Launch]:
        part, dense_tp, hidden = StepPart.DENSE, self.backbone.dense_tp, self.deployment.model.hidden
        up, down = self.backbone.dense_mlp
        row_counts = self.batches.device_token_counts * dense_tp
        yield from self._estimate_residual(part)
        yield from self._estimate_collective("gather_tokens", dense_tp, hidden)
        yield self._estimate_matmul(part, up, row_counts)
        yield self._estimate_vector(part, "dense_activation", row_counts, up.n)
        yield self._estimate_matmul(part, down, row_counts)
        yield from self._estimate_collective("reduce_output", dense_tp, hidden)

    @cached_property
    def _router_launches(self) -> list[Launch]:
        part, model, batches = StepPart.ROUTER, self.deployment.model, self.batches
        token_counts = batches.device_token_counts
        launches = [
            *self._estimate_residual(part),
            self._estimate_matmul(part, self.backbone.router, token_counts),
            self._estimate_vector(part, "top_k", token_counts, model.experts),
        ]
        # The dispatch and combine kernels sort the rows themselves. An all-to-all is sorted on both sides.
        exchanges = select_exchanges(self.deployment, batches.device_count, token_counts, batches.is_prefill)
        sort_counts = np.select([exchanges == Exchange.KERNELS, exchanges == Exchange.ALL_TO_ALL], [0, 2], 1)
        sort_counts = sort_counts if batches.device_count > 1 else np.ones_like(sort_counts)
        for name in ("permute", "unpermute"):
            sort = self._estimate_vector(part, name, token_counts * model.top_k, model.expert_input_size)
            launches.append(Launch(part, name, sort_counts * sort.time_us))
        return launches

    def _estimate_head(self, group_row_counts: IntArray) -> Iterator[Launch]:
        part, model, lm_head = StepPart.HEAD, self.deployment.model, self.backbone.lm_head
        lm_head_tp, attention_tp = self.backbone.lm_head_tp, self.deployment.serving.attention_tp
        yield self._estimate_vector(part, "embedding", self.batches.device_token_counts, model.hidden)
        yield from self._estimate_residual(part)
        yield self._estimate_matmul(part, lm_head, group_row_counts * (lm_head_tp // attention_tp))
        if lm_head_tp > 1:
            logits_us = estimate_all_gather_time(
                self.deployment.chip.links, lm_head_tp, 2 * lm_head.n * group_row_counts
            )
            yield Launch(part, "gather_logits", logits_us)
        yield self._estimate_vector(part, "sample", group_row_counts, model.vocabulary)

    def _estimate_residual(self, part: StepPart) -> Iterator[Launch]:
        """What surrounds each block: the residual connection, a norm and the quantization."""
        model, token_counts = self.deployment.model, self.batches.device_token_counts
        yield self._estimate_vector(part, "add_norm", token_counts, 2 * model.hidden)
        if (stream_count := model.residual_streams) > 1:
            width = stream_count * model.hidden
            mixer = Projection("stream_weights", width, stream_count * (stream_count + 2), is_quantized=False)
            chip = self.deployment.chip
            mixing_us = token_counts * (
                width * chip.step_timing.mixing_cycles / (chip.vector_cores * chip.clock_mhz)
            )
            weights = self._estimate_matmul(part, mixer, token_counts)
            yield weights._replace(time_us=weights.time_us + mixing_us)
            yield self._estimate_vector(part, "read_streams", token_counts, width)
            yield self._estimate_vector(part, "write_streams", token_counts, width)

    def _estimate_collective(self, name: str, device_count: int, width: int) -> Iterator[Launch]:
        """An all-gather or reduce-scatter of each device's tokens, as bf16 rows of `width`."""
        if device_count > 1:
            shard_bytes = 2 * width * self.batches.device_token_counts
            time_us = estimate_all_gather_time(self.deployment.chip.links, device_count, shard_bytes)
            yield Launch(StepPart.COLLECTIVES, name, time_us)

    def _estimate_vector(self, part: StepPart, name: str, row_counts: IntArray, width: int) -> Launch:
        launch_us, work_us = estimate_vector_time(
            self.deployment.chip, row_counts, width, output_row_bytes=width
        )
        return Launch(part, name, self._scale_launch_cost(launch_us) + work_us, vector_us=work_us)

    def _estimate_matmul(self, part: StepPart, projection: Projection, row_counts: IntArray) -> Launch:
        chip = self.deployment.chip
        mode = select_projection_mode(self.deployment.mode, projection)
        kernel = make_kernel(chip, mode, projection.n, projection.k, dense=projection.count == 1)
        scheduled_counts, inverse = np.unique(np.clip(row_counts, 1, MAX_SCHEDULED_ROWS), return_inverse=True)
        metrics = kernel_model.estimate_batch_metrics(
            kernel.tiling_rules,
            np.repeat(scheduled_counts[:, None], projection.count, axis=1),
            scheduled_counts * projection.count,
            build_matmul_parameters(kernel, COLD_WEIGHTS),
            get_hardware_rates(chip),
            chip.timing,
            np.zeros(len(scheduled_counts), np.int64),
            np.zeros((1, kernel_model.CORE_TOTAL_COUNT, chip.cube_cores)),
        )[inverse]
        span_us = metrics[:, kernel_model.SPAN_US] * np.maximum(row_counts / MAX_SCHEDULED_ROWS, 1)
        span_us *= chip.step_timing.projection_factor
        return Launch(
            part, projection.name, self._scale_launch_cost(metrics[:, kernel_model.LAUNCH_COST_US]) + span_us
        )

    def _scale_launch_cost(self, launch_cost_us: FloatArray) -> FloatArray:
        return self.deployment.serving.server.exposed_launch_fraction * launch_cost_us
