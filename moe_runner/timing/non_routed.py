"""Modelled time of the operators that routing does not affect: the KV append and those of `Scope.SHARED`.

It depends only on a step's token and request counts. A *shard* is one device's part of those, and each
distinct shard is estimated once.
"""

from dataclasses import dataclass, replace

import numpy as np

from moe_common.arrays import BoolArray, FloatArray, IntArray
from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.operators import Scope
from moe_runner.deployment.work_items import count_shared_rows
from moe_runner.deployment.workload import Workload
from moe_runner.kv_cache import compute_request_lengths, compute_scatter_core_bytes
from moe_runner.timing.components import WORK_ITEM_COMPONENTS, TimeComponent
from moe_runner.timing.operator_times import (
    MlpTimes,
    ScatterTimes,
    estimate_mlp_times,
    estimate_scatter_times,
)


@dataclass(frozen=True)
class NonRoutedTimes:
    batch_indices: IntArray
    """[steps, layers]: index of the distinct (token count, request count); valid for selected pairs only."""
    shard_indices: IntArray
    """[distinct batches, devices]."""
    scatter: ScatterTimes
    """[shards, scatter_list launches], padded with zeros where a shard has fewer launches."""
    kv_token_counts: IntArray
    """[shards]: tokens appended to the cache."""
    shared_token_counts: IntArray
    """[shards]: rows of the shared expert and of the latent projections."""
    shared: MlpTimes | None
    """[shards], with one bin for each; None for a model with neither."""

    def get_shard_indices(self, step_indices: IntArray, layer_indices: IntArray) -> IntArray:
        """[pairs, devices]."""
        return self.shard_indices[self.batch_indices[step_indices, layer_indices]]

    def estimate_shared_expert_us(self, deployment: Deployment) -> FloatArray:
        """[shards]: the shared expert's launches, without the latent projections."""
        time_us = np.zeros(len(self.kv_token_counts))
        if self.shared is not None:
            for operator in deployment.shared_expert_operators:
                time_us += self.shared.operator_us[operator.name]
        return time_us

    @property
    def scatter_us(self) -> FloatArray:
        """[shards]: duration of the scatter_list launches without launch cost."""
        return np.asarray((self.scatter.time_us - self.scatter.launch_cost_us).sum(axis=1))

    @property
    def component_us(self) -> dict[TimeComponent, FloatArray]:
        """[shards] for each of `WORK_ITEM_COMPONENTS`."""
        component_us = dict.fromkeys(WORK_ITEM_COMPONENTS, np.zeros(len(self.kv_token_counts)))
        component_us[TimeComponent.VECTOR] = self.scatter_us
        component_us[TimeComponent.LAUNCH] = self.scatter.launch_cost_us.sum(axis=1)
        if self.shared is None:
            return component_us
        return {
            component: time_us + self.shared.component_us[component]
            for component, time_us in component_us.items()
        }

    @property
    def time_us(self) -> FloatArray:
        """[shards]."""
        return np.asarray(sum(self.component_us.values()))


def estimate_non_routed_times(workload: Workload, pairs: BoolArray) -> NonRoutedTimes:
    """Estimate the shards that the selected (step, layer) `pairs` [steps, layers] need."""
    deployment = workload.deployment
    model, chip = deployment.model, deployment.chip
    device_count = workload.device_count
    has_shared_scope = bool(deployment.select_operators(Scope.SHARED))
    # One integer key for each (token count, request count), since np.unique over rows is much slower.
    radix = int(workload.request_counts.max()) + 1
    batch_keys = (workload.token_counts * radix + workload.request_counts)[pairs]
    batch_indices = np.zeros(pairs.shape, np.int64)
    batch_keys, batch_indices[pairs] = np.unique(batch_keys, return_inverse=True)

    shard_indices = np.empty((len(batch_keys), device_count), np.int64)
    index_of_shard: dict[tuple[int, int, int], int] = {}
    core_bytes: list[IntArray] = []
    for batch_index, batch_key in enumerate(batch_keys.tolist()):
        token_count, request_count = divmod(batch_key, radix)
        # Requests, their extra tokens and the tokens are each assigned round-robin, so a shard changes only
        # at the device where one of them ends.
        counts = (0, token_count, request_count, token_count % max(request_count, 1))
        for device in sorted({count % device_count for count in counts}):
            lengths = compute_request_lengths(token_count, request_count, device_count, device)
            shared_token_count = (
                count_shared_rows(token_count, device, device_count) if has_shared_scope else 0
            )
            # Lengths differ by at most one, the longer first, so their sum and count determine them.
            shard = (shared_token_count, int(lengths.sum()), len(lengths))
            if shard not in index_of_shard:
                index_of_shard[shard] = len(index_of_shard)
                core_bytes.append(compute_scatter_core_bytes(model, chip, deployment.kv_layout, lengths))
            shard_indices[batch_index, device:] = index_of_shard[shard]

    shared_token_counts, kv_token_counts, _ = np.array(list(index_of_shard), np.int64).T
    shared_times = None
    if has_shared_scope:
        shared_times = estimate_mlp_times(
            deployment,
            shared_token_counts[:, None],
            bin_indices=np.arange(len(index_of_shard)),
            scope=Scope.SHARED,
            resident_bytes=deployment.compute_resident_bytes(workload.slot_count),
        )
    return NonRoutedTimes(
        batch_indices=batch_indices,
        shard_indices=shard_indices,
        scatter=_estimate_append_times(chip, core_bytes),
        kv_token_counts=kv_token_counts,
        shared_token_counts=shared_token_counts,
        shared=shared_times,
    )


def _estimate_append_times(chip: Chip, core_bytes: list[IntArray]) -> ScatterTimes:
    """Times [shards, max launches] from each shard's bytes [launches, vector cores]."""
    padded_bytes = np.zeros((len(core_bytes), max(map(len, core_bytes)), chip.vector_cores))
    for shard, launch_bytes in enumerate(core_bytes):
        padded_bytes[shard, : len(launch_bytes)] = launch_bytes
    times = estimate_scatter_times(chip, padded_bytes)
    is_launched = padded_bytes.any(axis=2)
    return replace(
        times, time_us=times.time_us * is_launched, launch_cost_us=times.launch_cost_us * is_launched
    )
