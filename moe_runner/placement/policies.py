"""Fits a placement to a trace by a named policy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from moe_common.arrays import ceil_div
from moe_common.errors import InputError, check_choice
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import Placement, check_replica_rule
from moe_runner.deployment.slots import (
    FIXED_POLICIES,
    SlotExperts,
    build_fixed_layout,
    compute_slots_per_device,
)
from moe_runner.placement.eplb import compute_eplb_layout
from moe_runner.placement.traffic import Traffic

FITTED_POLICIES = ("eplb", "eplb-hierarchical", "search")
POLICIES = (*FIXED_POLICIES, *FITTED_POLICIES)
OBJECTIVES = ("time", "tokens")


@dataclass(frozen=True)
class Planner:
    """The parameters that determine a placement, other than the policy and the traffic."""

    deployment: Deployment
    device_count: int
    redundant_count: int = 0
    objective: str = "time"
    replica_rule: str = "even"
    group_count: int | None = None
    """For hierarchical EPLB. None is the model's expert group count."""
    node_count: int | None = None
    """For hierarchical EPLB. None is the number of the chip's nodes that the devices occupy."""
    distinct_replicas: bool = False
    """Prevents EPLB from putting two replicas of an expert on one device. The other policies never do."""
    seed: int = 0

    def __post_init__(self) -> None:
        compute_slots_per_device(self.deployment.model.experts, self.device_count, self.redundant_count)
        self.deployment.serving.check_device_count(self.device_count)
        check_replica_rule(self.replica_rule)
        check_choice("--objective", self.objective, OBJECTIVES)

    @property
    def min_redundant_count(self) -> int:
        """The replicas that are needed to give every device the same slot count."""
        return -self.deployment.model.experts % self.device_count

    def fit_placement(
        self, policy: str, traffic: Traffic, advance_progress: Callable[[float], None] = lambda _: None
    ) -> Placement:
        """`policy` is one of `POLICIES`. The search calls `advance_progress` after each layer."""
        if policy in FIXED_POLICIES:
            expert_count = self.deployment.model.experts
            layer_layout = build_fixed_layout(policy, expert_count, self.device_count, self.redundant_count)
            layout = np.tile(layer_layout, (traffic.trace.layers, 1, 1))
        elif policy == "search":
            layout = self._run_search(traffic, advance_progress)
        else:
            layout = self._run_eplb(traffic, is_hierarchical=policy == "eplb-hierarchical")
        return Placement(layout, name=policy, replica_rule=self.replica_rule)

    def _run_search(self, traffic: Traffic, advance_progress: Callable[[float], None]) -> SlotExperts:
        from moe_runner.placement.search import search_layout  # Numba and SciPy

        return search_layout(
            traffic.trace.counts,
            self.device_count,
            self.redundant_count,
            deployment=self.deployment if self.objective == "time" else None,
            replica_rule=self.replica_rule,
            seed=self.seed,
            advance_progress=advance_progress,
        )

    def _run_eplb(self, traffic: Traffic, is_hierarchical: bool) -> SlotExperts:
        group_count = node_count = 1
        if is_hierarchical:
            default_group_count = self.deployment.model.expert_groups
            default_node_count = ceil_div(self.device_count, self.deployment.chip.links.devices_per_node)
            group_count = default_group_count if self.group_count is None else self.group_count
            node_count = default_node_count if self.node_count is None else self.node_count
        return compute_eplb_layout(
            traffic.balancer_input.counts.sum(axis=0, dtype=np.int64),
            self.device_count,
            self.redundant_count,
            group_count=group_count,
            node_count=node_count,
            distinct_replicas=self.distinct_replicas,
        )


def resolve_policy(policy: str, group_count: int | None, node_count: int | None) -> str:
    """Validate `--policy`. `--groups` or `--nodes` makes EPLB hierarchical."""
    check_choice("--policy", policy, POLICIES)
    if group_count is None and node_count is None:
        return policy
    if not policy.startswith("eplb"):
        raise InputError(f"--groups and --nodes do not apply to {policy}; remove them, or use --policy eplb")
    return "eplb-hierarchical"


def resolve_objective(objective: str | None, policy: str, traffic: Traffic) -> str:
    """The default is "time", unless the search has only summed counts, for which no time is defined."""
    if not (traffic.trace.summed and policy == "search"):
        return objective or "time"
    if objective == "time":
        raise InputError("--objective time needs steps, and the trace is a sum; pass --batch TOKENS")
    return objective or "tokens"
