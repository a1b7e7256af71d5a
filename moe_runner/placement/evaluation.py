"""Fits a policy and its baselines to the training steps, and compares them on the test steps."""

from dataclasses import dataclass, replace

import pandas as pd

from moe_runner.console import show_progress
from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import Placement
from moe_runner.deployment.slots import FIXED_POLICIES
from moe_runner.placement.comparison import (
    CONTIGUOUS_REPLICAS_LABEL,
    NO_REPLICAS_LABEL,
    SEPARATE_FIT_LABEL,
    score_placements,
)
from moe_runner.placement.findings import assess_placement, describe_expert_memory, describe_separate_fit
from moe_runner.placement.limits import (
    DeviceLimitError,
    check_balanced_memory,
    estimate_weight_memory,
    find_cache_error,
    find_limit_error,
)
from moe_runner.placement.notes import list_split_notes
from moe_runner.placement.phases import format_phase, list_phases
from moe_runner.placement.policies import Planner
from moe_runner.placement.traffic import Traffic, TrainTestSplit, split_by_holdout

_NO_REPLICAS_NOTE = "Warning: no replicas were placed, as they {cause}; run the server with none."


@dataclass(frozen=True)
class PolicyEvaluation:
    placement: Placement
    """Fitted to all steps, including the held-out ones."""
    redundant_count: int
    """That of the planner, or 0 if `at_most` removed the replicas."""
    table: pd.DataFrame
    is_worthwhile: bool | None
    findings: list[str]
    notes: list[str]


@dataclass(frozen=True)
class _Comparison:
    table: pd.DataFrame
    is_worthwhile: bool | None
    findings: list[str]


def evaluate_policy(
    planner: Planner,
    policy: str,
    traffic: Traffic,
    split: TrainTestSplit,
    *,
    current: Placement | None,
    at_most: bool,
    separate: bool,
) -> PolicyEvaluation:
    """Compare `policy` with the baselines in each phase of `split`, then fit it to all of `traffic`.

    The keyword arguments are those of `place`. Raises `DeviceLimitError` if the result does not fit.
    """
    try:
        return _fit_and_compare(planner, policy, traffic, split, current, at_most, separate)
    except DeviceLimitError:
        if not (at_most and planner.redundant_count) or planner.min_redundant_count:
            raise
    unreplicated_planner = replace(planner, redundant_count=0)
    result = _fit_and_compare(unreplicated_planner, policy, traffic, split, current, at_most, separate)
    return replace(result, notes=[*result.notes, _NO_REPLICAS_NOTE.format(cause="do not fit")])


def _fit_and_compare(
    planner: Planner,
    policy: str,
    traffic: Traffic,
    split: TrainTestSplit,
    current: Placement | None,
    at_most: bool,
    separate: bool,
) -> PolicyEvaluation:
    deployment = planner.deployment
    traces = [traffic.trace, split.test.trace] if split.has_test_trace else [traffic.trace]
    check_balanced_memory(deployment, planner.device_count, planner.redundant_count, traces)
    notes = list_split_notes(split)
    if current is not None:
        notes += current.notes
    needs_refit = split.train is not traffic and policy not in FIXED_POLICIES

    def refit_placement(planner: Planner, placement: Placement) -> Placement:
        return _fit_with_progress(planner, policy, traffic) if needs_refit else placement

    candidates = _fit_baselines(planner, split.train, current)
    label = CONTIGUOUS_REPLICAS_LABEL if policy == "contiguous" and planner.redundant_count else policy
    candidates[label] = _fit_with_progress(planner, policy, split.train)
    placement = None
    if at_most and NO_REPLICAS_LABEL in candidates:
        unreplicated_planner = replace(planner, redundant_count=0)
        candidate = _fit_with_progress(unreplicated_planner, policy, split.train)
        if _is_no_slower(candidate, candidates[label], deployment, split.train):
            refitted = refit_placement(unreplicated_planner, candidate)
            if not find_limit_error(deployment, refitted, traces):
                planner, candidates[label], placement = unreplicated_planner, candidate, refitted
                notes.append(_NO_REPLICAS_NOTE.format(cause="save no time"))
    placement = placement or refit_placement(planner, candidates[label])
    if error := find_limit_error(deployment, placement, traces):
        cluster = f"{planner.device_count} x {deployment.chip.name}"
        raise DeviceLimitError(f"the {policy} placement does not fit on {cluster}: {error}")
    if error := find_cache_error(deployment, placement, traffic.trace):
        notes.append(f"Warning: the placement fits, but not with the KV cache of this batch: {error}.")
    if needs_refit:
        notes.append(f"After the comparison, the placement was refitted to all {traffic.describe_size()}.")
    for name, baseline in candidates.items():
        if name != label and (error := find_limit_error(deployment, baseline, traces)):
            notes.append(f"The baseline '{name}' does not fit, and is compared as if it did: {error}.")

    comparison = _compare_phases(candidates, label, planner, split, policy if separate else None)
    memory = estimate_weight_memory(deployment, placement.device_count, placement.slot_count)
    return PolicyEvaluation(
        placement=placement,
        redundant_count=planner.redundant_count,
        table=comparison.table,
        is_worthwhile=comparison.is_worthwhile,
        findings=[*comparison.findings, describe_expert_memory(deployment, memory, planner.redundant_count)],
        notes=notes,
    )


def _fit_baselines(planner: Planner, train: Traffic, current: Placement | None) -> dict[str, Placement]:
    """The placements to compare with, by row label. The first is a server's default."""
    minimal_planner = replace(planner, redundant_count=planner.min_redundant_count)
    baselines = {"contiguous": minimal_planner.fit_placement("contiguous", train)}
    if current is not None:
        baselines["current"] = current
    if planner.redundant_count and not planner.min_redundant_count:
        baselines[NO_REPLICAS_LABEL] = minimal_planner.fit_placement("eplb", train)
    baselines["eplb"] = planner.fit_placement("eplb", train)
    return baselines


def _fit_with_progress(planner: Planner, policy: str, traffic: Traffic) -> Placement:
    with show_progress(
        f"Placing experts ({policy})", traffic.trace.layers, unit="layers"
    ) as advance_progress:
        return planner.fit_placement(policy, traffic, advance_progress)


def _is_no_slower(candidate: Placement, baseline: Placement, deployment: Deployment, train: Traffic) -> bool:
    """Decided on the training steps, so that the test steps do not influence the placement."""
    placements = {"baseline": baseline, "candidate": candidate}
    train_traces = dict.fromkeys(placements, train.balancer_input)
    scores = score_placements(placements, train_traces, train.trace, deployment)
    return scores.compute_saving("candidate", "baseline").fraction >= 0


def _compare_phases(
    candidates: dict[str, Placement],
    label: str,
    planner: Planner,
    split: TrainTestSplit,
    separate_policy: str | None,
) -> _Comparison:
    """The concatenated results of `_compare_phase` for each phase of the test steps."""
    phases = list_phases(split.test.trace)
    tables, verdicts, findings = [], [], []
    for phase in phases:
        comparison = _compare_phase(candidates, label, planner, split, phase, separate_policy)
        tables.append(comparison.table)
        verdicts.append(comparison.is_worthwhile)
        prefix = f"{format_phase(phase)}: " if len(phases) > 1 else ""
        findings += [prefix + finding for finding in comparison.findings]
    is_worthwhile = None if None in verdicts else any(verdicts)
    return _Comparison(pd.concat(tables, ignore_index=True), is_worthwhile, findings)


def _compare_phase(
    candidates: dict[str, Placement],
    label: str,
    planner: Planner,
    split: TrainTestSplit,
    phase: str,
    separate_policy: str | None,
) -> _Comparison:
    """Score `candidates` on the test steps of `phase`, and assess the one named `label`.

    `separate_policy` adds a placement fitted to that phase alone: to its training steps, or to the first
    half of a test trace, in which case all placements are scored on the second half.
    """
    phase_split = replace(split, train=split.train.select_phase(phase), test=split.test.select_phase(phase))
    placements = dict(candidates)
    train_traces = dict.fromkeys(candidates, phase_split.train.balancer_input)
    if separate_policy:
        if split.has_test_trace:
            phase_split = split_by_holdout(phase_split.test, 0.5)
        placements[SEPARATE_FIT_LABEL] = _fit_with_progress(planner, separate_policy, phase_split.train)
        train_traces[SEPARATE_FIT_LABEL] = phase_split.train.balancer_input
    test_trace = phase_split.test.trace
    scores = score_placements(placements, train_traces, test_trace, planner.deployment)
    is_worthwhile, findings = assess_placement(scores, label, split.test.source.provenance)
    if separate_policy:
        findings.append(describe_separate_fit(scores, label, phase_split))
    scores.table.insert(0, "phase", phase)
    scores.table.insert(1, "steps", test_trace.steps)
    return _Comparison(scores.table, is_worthwhile, findings)
