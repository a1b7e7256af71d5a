"""The conclusions that `place` draws from the scores of placements."""

from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.memory import GIB, Memory
from moe_runner.placement.comparison import (
    MIN_SIGNIFICANT_SAVING,
    NO_REPLICAS_LABEL,
    PERFECT_BALANCE_LABEL,
    SEPARATE_FIT_LABEL,
    PlacementScores,
    Saving,
)
from moe_runner.placement.traffic import TrainTestSplit
from moe_workloads.traces.trace import Provenance


def assess_placement(
    scores: PlacementScores, label: str, provenance: Provenance
) -> tuple[bool | None, list[str]]:
    """(whether placement `label` saves significant time, the findings). The first is None without times.

    The reference is the current placement if there is one, or else the baseline. `provenance` is that of the
    test steps' source: unless it was recorded, a significant saving also gives None.
    """
    baseline_label = next(iter(scores.step_costs))
    savings = {
        other_label: scores.compute_saving(label, other_label)
        for other_label in (baseline_label, "eplb", "current")
        if other_label in scores.step_costs and other_label != label
    }
    if not savings:
        return None, []
    changes = [
        f"{-scores.compute_reported_saving(label, other_label):+z.1%} against {other_label}"
        for other_label in savings
    ]
    findings = [f"{label} changes {_describe_metric(scores)} by {', '.join(changes)}."]
    if not scores.has_times or label == baseline_label:
        return None, findings

    reference_label = "current" if "current" in savings else baseline_label
    is_worthwhile = savings[reference_label].is_significant
    table = scores.table.set_index("placement")
    if not is_worthwhile:
        max_saving = scores.compute_reported_saving(PERFECT_BALANCE_LABEL, reference_label)
        findings.append(
            f"Not worthwhile against {reference_label}: {_explain_insignificance(savings[reference_label])}. "
            f"Perfect balance would save {max_saving:z.1%}."
        )
    elif "eplb" in savings and not savings["eplb"].is_significant:
        findings.append("EPLB, which the servers have built in, performs about as well or better.")
    if NO_REPLICAS_LABEL in scores.step_costs and table["redundant"][label] > 0:
        slowdown = -scores.compute_reported_saving(label, NO_REPLICAS_LABEL)
        if slowdown > 0:
            findings.append(
                f"The redundant replicas save no time: it is {slowdown:.1%} slower than EPLB without any, "
                "since every active replica reads its weights. Use --redundant 0, or --at-most."
            )
    if is_worthwhile and provenance != "recorded":
        findings.append(f"That saving is on {provenance} steps; confirm it with --test on recorded ones.")
        return None, findings
    return is_worthwhile, findings


def describe_separate_fit(scores: PlacementScores, common_label: str, split: TrainTestSplit) -> str:
    """Whether the placement fitted to the test traffic alone improves on placement `common_label`."""
    saving = scores.compute_saving(SEPARATE_FIT_LABEL, common_label)
    change = -scores.compute_reported_saving(SEPARATE_FIT_LABEL, common_label)
    finding = (
        f"This traffic {'needs' if saving.is_significant else 'does not need'} a separate placement, "
        f"which changes {_describe_metric(scores)} by {change:+z.1%}."
    )
    if split.test.source.provenance != "recorded":
        return f"{finding} That placement was evaluated on {split.test.source.provenance} steps."
    return finding if split.is_held_out else f"{finding} That placement was evaluated on its training data."


def describe_expert_memory(deployment: Deployment, memory: Memory, redundant_count: int) -> str:
    usage = f"Experts use {memory.moe_weight_bytes / GIB:.2f} of a device's {memory.hbm_bytes / GIB:.0f} GiB"
    if not redundant_count:
        return f"{usage}."
    redundant_bytes = memory.expert_bytes * redundant_count / (deployment.model.experts + redundant_count)
    return f"{usage}, {redundant_bytes / GIB:.2f} of it for redundant replicas."


def _describe_metric(scores: PlacementScores) -> str:
    if scores.has_whole_steps:
        return "the modelled whole step"
    return "modelled time" if scores.has_times else "the slowest device's tokens"


def _explain_insignificance(saving: Saving) -> str:
    if saving.fraction < 0:
        return "it is slower"
    if saving.fraction > MIN_SIGNIFICANT_SAVING:
        return f"the error margin over the steps is {saving.error_margin:.1%}"
    return f"it saves under {MIN_SIGNIFICANT_SAVING:.0%} of the MoE layers' time"
