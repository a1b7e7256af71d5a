"""The assumptions and warnings that accompany a placement and its modelled times."""

from moe_runner.deployment.deployment import Deployment
from moe_runner.deployment.placement import Placement
from moe_runner.deployment.slots import find_duplicate_replicas
from moe_runner.placement.phases import format_phase, list_phases
from moe_runner.placement.traffic import TrainTestSplit
from moe_runner.timing.links import describe_link_validation
from moe_runner.timing.step import list_step_notes
from moe_workloads.models import Model
from moe_workloads.traces.phases import match_phase
from moe_workloads.traces.trace import Trace


def list_split_notes(split: TrainTestSplit) -> list[str]:
    notes = []
    if split.has_test_trace:
        train_notes = split.train.trace.notes
        notes += [f"Test trace: {note}" for note in split.test.trace.notes if note not in train_notes]
    provenance = split.test.source.provenance
    if provenance != "recorded":
        notes.append(
            f"There are no held-out steps of real traffic: the test steps are {provenance}, so these results "
            "can overstate the gain of every fitted policy; evaluate on a recorded trace."
        )
    elif not split.is_held_out:
        notes.append(
            "There are no held-out steps, so these results overstate the gain of every fitted policy; "
            "evaluate on other recorded steps."
        )
    untested_phases = [
        phase
        for phase in list_phases(split.train.trace)
        if phase and not match_phase(split.test.trace.phases, phase).any()
    ]
    if untested_phases:
        notes.append(f"The test steps include no {' or '.join(map(format_phase, untested_phases))} step.")
    return notes


def list_export_notes(placement: Placement, model: Model, server_format: str) -> list[str]:
    """`placement` is named after its policy."""
    notes = []
    layer_count = len(placement.experts)
    if untraced_count := len(model.moe_layers) - layer_count:
        notes.append(
            f"The trace lacks {untraced_count} of the model's MoE layers; the file keeps them contiguous."
        )
    if duplicate_layer_count := int(find_duplicate_replicas(placement.experts).any(axis=1).sum()):
        notes.append(
            "As published, EPLB puts two replicas of an expert on one device, here in "
            f"{duplicate_layer_count} of {layer_count} layers. SGLang accepts that; --format vllm-ascend "
            "separates them."
        )
    if server_format == "vllm-ascend":
        if placement.name.startswith("eplb"):
            notes.append("EPLB's replicas of an expert are on different devices, as vllm-ascend requires.")
        notes.append(
            "vllm-ascend marks static maps for removal in v0.25.1; its Model Runner V2 rejects them."
        )
    return notes


def list_timing_notes(deployment: Deployment, trace: Trace) -> list[str]:
    """The scope and the assumptions of modelled step times."""
    notes = [
        f"Times are modelled. Dispatch and combine on {deployment.chip.name}: "
        f"{describe_link_validation(deployment.chip.links)}."
    ]
    if trace.partial:
        notes.append("Where steps lack MoE layers, times are per traced layer, with no per-step figure.")
    return notes + list_step_notes(deployment, trace)
