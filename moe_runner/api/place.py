"""`place`: fit a placement, evaluate it on held-out steps, and export it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from moe_common.files import check_output_path
from moe_runner.api.options import ScenarioOptions, split_options
from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.placement import Placement
from moe_runner.deployment.serving import make_serving
from moe_runner.deployment.slots import compute_slots_per_device
from moe_runner.placement.evaluation import evaluate_policy
from moe_runner.placement.notes import list_export_notes, list_timing_notes
from moe_runner.placement.policies import Planner, resolve_objective, resolve_policy
from moe_runner.placement.resolution import resolve_placement
from moe_runner.placement.server_files import check_export_format, write_placement
from moe_runner.placement.traffic import load_traffic, pair_with_test_trace, split_by_holdout
from moe_workloads.loading import TraceSources, list_source_paths
from moe_workloads.models import Model, get_model_path
from moe_workloads.traces.balance import get_default_ep

MIN_SAMPLED_STEPS = 128
"""Steps drawn from a summed table by default: enough that the search does not fit sampling noise."""


@dataclass(frozen=True)
class Plan:
    placement: Placement
    """For the layers of the trace, fitted to all of its steps."""
    comparison: pd.DataFrame
    """A row for each phase and placement: `redundant`; `fitted_imbalance` on the training steps; and on the
    test steps, `imbalance`, `slowest_tokens` (mean assignments of a layer's busiest device), modelled
    `step_ms` (null if a step lacks MoE layers), `layer_ms` (per traced layer) and the `saving` against the
    phase's first row. These cover the MoE layers; `full_step_ms`, `tpot_ms` and `full_step_saving` cover the
    whole step, and are null where it cannot be computed."""
    judged_on: str
    """Describes the test steps."""
    unseen: bool
    """Whether the test steps come from a recording, and were held out from the fit."""
    worthwhile: bool | None
    """Whether the placement saves significant modelled time in any phase. None for a summed trace, and for a
    saving on a trace that is itself sampled or synthetic."""
    findings: tuple[str, ...]
    notes: tuple[str, ...]
    settings: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """The object that `moe-runner place --json` prints."""
        table = self.comparison.astype(object)
        return self.settings | {
            "judged_on": self.judged_on,
            "unseen": self.unseen,
            "worthwhile": self.worthwhile,
            "comparison": table.where(table.notna(), None).to_dict("records"),
            "findings": list(self.findings),
            "notes": list(self.notes),
        }


def place(
    traces: TraceSources,
    *,
    model: str | Path | Model,
    ep: int | None = None,
    redundant: int = 0,
    at_most: bool = False,
    policy: str = "search",
    objective: str | None = None,
    format: str = "sglang",  # noqa: A002
    out: str | Path | None = None,
    force: bool = False,
    test: TraceSources | None = None,
    holdout: float = 0.5,
    current: str | Path | Placement | None = None,
    separate: bool = False,
    replica_rule: str | None = None,
    groups: int | None = None,
    nodes: int | None = None,
    chip: str | Path | Chip = "950pr",
    quant: str | None = None,
    capacity: int | None = None,
    seed: int = 0,
    **options: Unpack[ScenarioOptions],
) -> Plan:
    """Place experts by `policy`, compare it with contiguous, EPLB and `current`, and write it to `out`.

    The comparison uses `test`, or else the last `holdout` fraction of each phase's steps. `separate` adds a
    placement fitted to each phase (or to the first half of `test`) alone. `at_most` omits redundant
    replicas that save no time or do not fit. By default `objective` is "time", and `replica_rule` that of
    each placement's server. Raises `InputError` if the placement exceeds a device's memory or `capacity`.
    """
    serving_options, read_options = split_options(options)
    policy = resolve_policy(policy, groups, nodes)
    check_export_format(format, out)
    if out is not None:
        trace_paths = [*list_source_paths(traces), *list_source_paths(test)]
        check_output_path(out, force, [*trace_paths, get_model_path(model), chip, current])
    deployment = make_deployment(
        model, chip, quant, capacity, serving=make_serving(format, **serving_options)
    )
    model = deployment.model
    if ep is not None:
        compute_slots_per_device(model.experts, ep, redundant)  # fails before a long trace is read
    traffic = load_traffic(traces, model, seed, read_options, MIN_SAMPLED_STEPS)
    if current is not None:
        current = resolve_placement(current, traffic.trace, model, ep, option="--current")
        current = replace(current, replica_rule=replica_rule or current.replica_rule)
        ep = current.device_count
    planner = Planner(
        deployment=deployment,
        device_count=get_default_ep(model.experts) if ep is None else ep,
        redundant_count=redundant,
        objective=resolve_objective(objective, policy, traffic),
        replica_rule=replica_rule or ("rank" if format == "vllm-ascend" else "even"),
        group_count=groups,
        node_count=nodes,
        distinct_replicas=format == "vllm-ascend",
        seed=seed,
    )
    if test is None:
        split = split_by_holdout(traffic, holdout)
    else:
        test_traffic = load_traffic(test, model, seed + 1, read_options, MIN_SAMPLED_STEPS)
        split = pair_with_test_trace(traffic, test_traffic)

    result = evaluate_policy(
        planner, policy, traffic, split, current=current, at_most=at_most, separate=separate
    )
    if out is not None:
        write_placement(Path(out), result.placement.experts, traffic.trace.layer_ids, model, format, force)

    notes = list(traffic.trace.notes)
    if planner.objective == "tokens" and not objective:
        notes.append("Balancing summed tokens; pass --batch TOKENS to minimize and report modelled time.")
    notes += [*result.notes, *list_export_notes(result.placement, model, format)]
    if not split.test.trace.summed:
        notes += [*list_timing_notes(deployment, split.test.trace), *deployment.notes]
    return Plan(
        placement=result.placement,
        comparison=result.table,
        judged_on=split.test_description,
        unseen=split.is_held_out,
        worthwhile=result.is_worthwhile,
        findings=tuple(result.findings),
        notes=tuple(dict.fromkeys(notes)),
        settings=_collect_settings(planner, policy, result.redundant_count, out),
    )


def _collect_settings(
    planner: Planner, policy: str, redundant_count: int, output_path: str | Path | None
) -> dict[str, Any]:
    return {
        "model": planner.deployment.model.name,
        "chip": planner.deployment.chip.name,
        "quant": planner.deployment.mode.name,
        "server": planner.deployment.serving.server.name,
        "ep": planner.device_count,
        "redundant": redundant_count,
        "policy": policy,
        "objective": planner.objective if policy == "search" else None,
        "replica_rule": planner.replica_rule,
        "out": None if output_path is None else str(output_path),
    }
