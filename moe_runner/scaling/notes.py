"""The assumptions and model errors that accompany a sweep's table."""

from collections.abc import Sequence

from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.serving import make_serving
from moe_runner.placement.notes import list_split_notes, list_timing_notes
from moe_runner.placement.traffic import TrainTestSplit
from moe_runner.scaling.grid import SweepPoint
from moe_runner.scaling.points import SweepConfig, SweepResult
from moe_runner.timing.accuracy import describe_model_error, describe_step_error
from moe_workloads.traces.trace import Trace


def list_sweep_notes(
    config: SweepConfig, points: Sequence[SweepPoint], chips: Sequence[Chip], first_split: TrainTestSplit
) -> list[str]:
    """`first_split` is that of the first point's batch size."""
    source = config.trace
    test_trace = first_split.test.trace
    notes = [*test_trace.notes, f"Estimated on {first_split.test_description}."]
    if config.holdout is not None:
        notes += list_split_notes(first_split)
    if len({point.batch for point in points}) > 1:
        if source.summed and source.routes is not None:
            notes.append("The steps of each other batch size were cut from the trace's tokens.")
        else:
            notes.append(
                "The steps of each other batch size were sampled from the trace's expert frequencies."
            )
    if any(point.rebalance_every for point in points):
        notes += _list_drift_notes(source)
    serving = make_serving(**config.serving_options)
    for chip in chips:
        notes += list_timing_notes(
            make_deployment(config.model, chip, capacity=config.capacity, serving=serving), test_trace
        )
    return notes


def _list_drift_notes(source: Trace) -> list[str]:
    if source.summed and source.routes is None and source.steps == 1:
        cause = "Steps sampled from one table do not drift"
    elif source.provenance != "recorded":
        cause = f"The steps are {source.provenance}, and need not drift as real traffic does"
    else:
        return []
    return [f"{cause}, so they cannot show how often to rebalance."]


def list_model_errors(config: SweepConfig, results: Sequence[SweepResult]) -> list[str]:
    """The distinct descriptions of the time model's error for the feasible points."""
    descriptions = []
    for result in results:
        if result.placement is None:
            continue
        deployment = config.make_deployment(result.point, result.placement)
        descriptions.append(describe_model_error(deployment))
        for row in result.rows:
            if "full_step_us" in row:
                phase = "decode" if "tpot_us" in row else "prefill"
                descriptions.append(
                    f"{deployment.chip.name}, whole {phase} step: {describe_step_error(deployment, phase)}"
                )
    return list(dict.fromkeys(descriptions))
