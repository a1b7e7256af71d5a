"""A trace on a cluster, and the group lists of its work items."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from moe_common.arrays import BoolArray, IntArray, ceil_div, split_by_key
from moe_runner.deployment.batches import Batches, count_requests
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import PlacementPeriod, compute_group_sizes, compute_slot_row_ranges
from moe_runner.deployment.work_items import WorkItems
from moe_workloads.traces.trace import Trace

# A chunk is large enough to keep every thread busy, and small enough to stay in the CPU's cache.
MAX_CHUNK_WORK_ITEMS = 2**16
MAX_CHUNK_SLOTS = 2**21


@dataclass(frozen=True)
class WorkloadChunk:
    """Ascending (step, layer) pairs, as indices along the trace's axes."""

    step_indices: IntArray
    layer_indices: IntArray
    group_sizes: IntArray
    """[pairs, devices, slots]: the group list of each work item."""


@dataclass(frozen=True, eq=False)
class Workload:
    trace: Trace
    deployment: Deployment
    periods: Sequence[PlacementPeriod]
    replica_rule: str = "even"

    @property
    def device_count(self) -> int:
        return self.periods[0].placement.device_count

    @property
    def slot_count(self) -> int:
        return self.periods[0].placement.slot_count

    @cached_property
    def token_counts(self) -> IntArray:
        """[steps, layers]: the step's tokens over all devices."""
        assignment_counts = self.trace.counts.sum(axis=2, dtype=np.int64)
        return np.asarray(ceil_div(assignment_counts, self.deployment.model.top_k))

    @cached_property
    def request_counts(self) -> IntArray:
        """[steps, layers]: the KV append's entries; one for each token, unless the trace records fewer."""
        if self.trace.requests is None:
            return self.token_counts
        return np.asarray(np.minimum(self.trace.requests[:, None], self.token_counts))

    @cached_property
    def batches(self) -> Batches:
        return count_requests(
            self.trace, self.token_counts.max(axis=1), self.device_count, self.deployment.serving
        )

    @cached_property
    def period_indices(self) -> IntArray:
        """[steps]: each step's index in `periods`."""
        starts = [period.step_slice.start or 0 for period in self.periods]
        return np.searchsorted(starts, np.arange(self.trace.steps), side="right") - 1

    def iterate_chunks(self, pairs: BoolArray) -> Iterator[WorkloadChunk]:
        """The group lists of the selected `pairs` [steps, layers], in chunks of bounded size."""
        all_step_indices = np.flatnonzero(pairs.any(axis=1))
        layer_indices = np.flatnonzero(pairs.any(axis=0))
        max_work_item_count = min(MAX_CHUNK_WORK_ITEMS, MAX_CHUNK_SLOTS // self.slot_count)
        steps_per_chunk = max(1, max_work_item_count // max(1, len(layer_indices) * self.device_count))
        for start in range(0, len(all_step_indices), steps_per_chunk):
            step_indices = all_step_indices[start : start + steps_per_chunk]
            group_sizes = self._compute_group_sizes(step_indices, layer_indices)
            is_selected = pairs[np.ix_(step_indices, layer_indices)]
            if is_selected.all():  # avoids a copy
                group_sizes = group_sizes.reshape(-1, self.device_count, self.slot_count)
            else:
                group_sizes = group_sizes[is_selected]
            rows, columns = np.nonzero(is_selected)
            yield WorkloadChunk(step_indices[rows], layer_indices[columns], group_sizes)

    def _compute_group_sizes(self, step_indices: IntArray, layer_indices: IntArray) -> IntArray:
        """[steps, layers, devices, slots] for ascending `step_indices`."""
        shape = (len(step_indices), len(layer_indices), self.device_count, self.slot_count)
        group_sizes = np.empty(shape, np.int64)
        period_indices, starts = np.unique(self.period_indices[step_indices], return_index=True)
        ends = [*starts[1:], len(step_indices)]
        for period_index, start, end in zip(period_indices, starts, ends, strict=True):
            slot_experts = self.periods[period_index].placement.experts
            counts = self.trace.counts[step_indices[start:end]]
            for column, layer_index in enumerate(layer_indices):
                group_sizes[start:end, column] = compute_group_sizes(
                    counts[:, layer_index], slot_experts[layer_index], self.replica_rule
                )
        return group_sizes

    def compute_max_row_count(self) -> int:
        """The maximum number of assignments of any work item."""
        chunks = self.iterate_chunks(self.trace.recorded)
        return max(int(chunk.group_sizes.sum(axis=2).max()) for chunk in chunks)

    def build_work_items(
        self, step_indices: IntArray, layer_indices: IntArray, device_ids: IntArray
    ) -> WorkItems:
        """The work items at these indices [items] along the trace's axes, in the same order."""
        slot_experts, row_offsets, group_sizes = np.empty((3, len(step_indices), self.slot_count), np.int64)
        # Work items of one period and layer have the same placement, and are computed together.
        keys = self.period_indices[step_indices] * self.trace.layers + layer_indices
        order = np.argsort(keys, kind="stable")
        for work_item_indices in split_by_key(order, keys[order]):
            period_index, layer_index = divmod(int(keys[work_item_indices[0]]), self.trace.layers)
            layer_experts = self.periods[period_index].placement.experts[layer_index]
            distinct_steps, step_inverse = np.unique(step_indices[work_item_indices], return_inverse=True)
            layer_offsets, layer_sizes = compute_slot_row_ranges(
                self.trace.counts[distinct_steps, layer_index], layer_experts, self.replica_rule
            )
            devices = device_ids[work_item_indices]
            slot_experts[work_item_indices] = layer_experts[devices]
            row_offsets[work_item_indices] = layer_offsets[step_inverse, devices]
            group_sizes[work_item_indices] = layer_sizes[step_inverse, devices]
        return WorkItems(
            step_ids=self.trace.step_ids[step_indices],
            layer_ids=self.trace.layer_ids[layer_indices],
            device_ids=device_ids,
            slot_experts=slot_experts,
            group_sizes=group_sizes,
            expert_row_offsets=row_offsets,
            token_counts=self.token_counts[step_indices, layer_indices],
            request_counts=self.request_counts[step_indices, layer_indices],
            device_count=self.device_count,
        )
