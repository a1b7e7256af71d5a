"""Estimates the step of a deployment from its request count, with generated routing."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from moe_common.arrays import FloatArray, IntArray, SignedIntArray, ceil_div
from moe_common.errors import InputError
from moe_runner.deployment.batches import Batches
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import Placement, PlacementPeriod
from moe_runner.deployment.slots import EMPTY_SLOT, build_fixed_layout, compute_slots_per_device
from moe_runner.deployment.workload import Workload
from moe_runner.placement.eplb import compute_eplb_layout
from moe_runner.timing.non_routed import estimate_non_routed_times
from moe_runner.timing.step import MoeLayerTimes
from moe_runner.timing.work_item_times import estimate_chunk_times
from moe_workloads.limits import MAX_STEP_TOKENS
from moe_workloads.traces.sampling import create_rng, sample_counts
from moe_workloads.traces.trace import Trace

ROUTINGS = ("uniform", "eplb", "contiguous")
"""uniform replaces the router with an even assignment. The others are real routing under that placement."""
DEFAULT_SKEW = 0.3
"""Without a trace, the logarithms of the experts' loads have this standard deviation."""
DEFAULT_DRIFT = 0.1
"""The same for the ratio of a step's loads to those that the placement was fitted to."""
SAMPLED_LAYER_COUNT = 16


@dataclass(frozen=True, eq=False)
class ExpertLoads:
    """Relative loads [sampled layers, experts]."""

    train: FloatArray
    """What a placement is fitted to."""
    test: FloatArray
    """What tokens are drawn from."""


def generate_default_loads(expert_count: int, routing: str) -> ExpertLoads:
    if routing == "uniform":
        return ExpertLoads(*np.ones((2, 1, expert_count)))
    noise = create_rng(0).standard_normal((2, SAMPLED_LAYER_COUNT, expert_count))
    train_loads = np.exp(DEFAULT_SKEW * noise[0])
    return ExpertLoads(train_loads, train_loads * np.exp(DEFAULT_DRIFT * noise[1]))


@dataclass(frozen=True)
class ExpertLayout:
    """A placement of the experts on `device_count` devices, and the routing that it serves."""

    loads: ExpertLoads
    routing: str
    device_count: int
    redundant_count: int = 0
    shared_device_count: int = 0
    """Among `device_count`: the devices that store only the shared expert."""
    max_layer_count: int = SAMPLED_LAYER_COUNT
    """How many of the sampled layers to estimate."""

    @property
    def slot_count(self) -> int:
        routed_device_count = self.device_count - self.shared_device_count
        return compute_slots_per_device(self.loads.train.shape[1], routed_device_count, self.redundant_count)

    @cached_property
    def placement(self) -> Placement:
        """On its own devices, the shared expert is the expert after the last."""
        train_loads = self.loads.train[: self.max_layer_count]
        layer_count, expert_count = train_loads.shape
        routed_device_count = self.device_count - self.shared_device_count
        if self.routing == "eplb":
            layout = compute_eplb_layout(
                train_loads, routed_device_count, self.redundant_count, distinct_replicas=True
            )
        else:
            layer_layout = build_fixed_layout(
                "contiguous", expert_count, routed_device_count, self.redundant_count
            )
            layout = np.tile(layer_layout, (layer_count, 1, 1))
        shared_layout = np.full((layer_count, self.shared_device_count, self.slot_count), EMPTY_SLOT)
        shared_layout[:, :, 0] = expert_count
        return Placement(np.concatenate([layout, shared_layout], axis=1))


def move_shared_expert(deployment: Deployment, layout: ExpertLayout) -> Deployment:
    """If the shared expert has its own devices, it is dispatched to like one more routed expert."""
    model = deployment.model
    if not layout.shared_device_count:
        return deployment
    if model.shared_width != model.expert_width or model.latent_size:
        raise InputError(
            f"shared_expert_devices {layout.shared_device_count} needs a shared expert of a routed expert's "
            f"shape, and {model.name} has none; give 0"
        )
    return replace(
        deployment, model=replace(model, experts=model.experts + 1, top_k=model.top_k + 1, shared_width=0)
    )


def build_workload(deployment: Deployment, layout: ExpertLayout, batches: Batches) -> Workload:
    """A step for each of `batches`, in the sampled layers."""
    if batches.token_counts.max() > MAX_STEP_TOKENS:
        raise InputError(
            f"a step of {batches.token_counts.max():,} tokens exceeds the limit of {MAX_STEP_TOKENS:,}"
        )
    counts = np.stack(
        [_generate_counts(layout, int(count), deployment.model.top_k) for count in batches.token_counts]
    )
    phases = np.where(batches.is_prefill, "prefill", "decode")
    trace = Trace.from_counts(counts, phases=phases.tolist(), requests=batches.request_counts)
    period = PlacementPeriod(slice(0, trace.steps), layout.placement)
    return Workload(trace, move_shared_expert(deployment, layout), [period])


def estimate_moe_layers(
    deployment: Deployment, layout: ExpertLayout, batches: Batches
) -> tuple[MoeLayerTimes, IntArray]:
    """(The mean MoE layer of each of `batches`, the maximum row count [steps] of a device)."""
    workload = build_workload(deployment, layout, batches)
    trace = workload.trace
    non_routed = estimate_non_routed_times(workload, trace.recorded)
    layer_us, active_experts, row_counts = [], [], []
    for chunk in workload.iterate_chunks(trace.recorded):
        times = estimate_chunk_times(workload, non_routed, chunk)
        layer_us.append(times.dispatch_us + times.item_us.max(axis=1) + times.combine_us)
        active_experts.append((chunk.group_sizes > 0).sum(axis=2).mean(axis=1))
        row_counts.append(times.row_counts.max(axis=1))

    def stack_steps(chunk_values: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(chunk_values).reshape(trace.steps, trace.layers)

    moe = MoeLayerTimes(stack_steps(layer_us).mean(axis=1), stack_steps(active_experts).mean(axis=1))
    return moe, stack_steps(row_counts).max(axis=1)


def _generate_counts(layout: ExpertLayout, token_count: int, top_k: int) -> IntArray:
    """[sampled layers, experts]. The same for every layout, so that layouts are compared on equal routing."""
    layer_count, expert_count = layout.loads.test.shape
    if layout.routing == "uniform":
        offsets = ceil_div(np.arange(expert_count + 1) * token_count * top_k, expert_count)
        counts = np.tile(np.diff(offsets), (layer_count, 1))
    else:
        counts = _sample_counts(layout.loads, token_count, top_k)
    if layout.shared_device_count:
        counts = np.pad(counts, ((0, 0), (0, 1)), constant_values=token_count)
    return counts[: layout.max_layer_count].astype(np.int64)


@lru_cache(64)
def _sample_counts(loads: ExpertLoads, token_count: int, top_k: int) -> SignedIntArray:
    return sample_counts(loads.test, token_count, top_k, create_rng(token_count))
