"""A trace as `place` and `sweep` use it: as recorded, at one batch size, and split for training and test."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from moe_common.arrays import BoolArray
from moe_common.errors import InputError
from moe_common.formatting import format_count
from moe_runner.placement.phases import merge_excess_phases
from moe_workloads.loading import ReadOptions, TraceSources, load_trace
from moe_workloads.models import Model
from moe_workloads.traces.phases import match_phase
from moe_workloads.traces.sampling import resample_trace
from moe_workloads.traces.trace import Trace


@dataclass(frozen=True)
class Traffic:
    """A trace as it was read, and at the batch size for which placements are evaluated."""

    source: Trace
    """Before any sampling. It may be a summed table."""
    trace: Trace
    """`source` at the requested batch size. Still summed if `source` is and no size was requested."""
    sample_trace: Callable[[Trace, int], Trace]
    """Computes `trace` from `source`, or from a subset of its steps, and a seed."""
    seed: int

    @property
    def balancer_input(self) -> Trace:
        """What EPLB is fitted to: a summed table itself, not the steps sampled from it."""
        return self.source if self.source.summed else self.trace

    def describe_size(self) -> str:
        if self.trace.summed:
            return _add_provenance("summed counts", self.trace)
        return format_count(self.trace.steps, _add_provenance("step", self.trace))

    def contains_steps(self, other: "Traffic") -> bool:
        """Whether every non-empty source step of `other` is also a source step of this traffic."""
        step_hashes = {hash(counts.tobytes()) for counts in self.source.counts}
        return all(hash(counts.tobytes()) in step_hashes for counts in other.source.counts if counts.any())

    def select_phase(self, phase: str) -> "Traffic":
        """The steps of `phase`, or all steps if it has none."""

        def select_steps(trace: Trace) -> Trace:
            step_mask = match_phase(trace.phases, phase)
            return trace.select_steps(step_mask) if step_mask.any() else trace

        return replace(self, source=select_steps(self.source), trace=select_steps(self.trace))

    def resample_steps(self, step_mask: BoolArray, seed: int) -> "Traffic":
        """The source steps in `step_mask`, sampled independently of the others."""
        # Sampling shrinks each step towards the mean step, so slices of `trace` would be correlated.
        source = self.source.select_steps(step_mask)
        return replace(self, source=source, trace=self.sample_trace(source, seed), seed=seed)


@dataclass(frozen=True)
class TrainTestSplit:
    train: Traffic
    """What placements are fitted to."""
    test: Traffic
    """What they are evaluated on."""
    test_description: str
    has_test_trace: bool = False
    """Whether `test` is a separate trace (`--test`)."""

    @cached_property
    def is_held_out(self) -> bool:
        """Whether the source of `test` is recorded, and has a step that the source of `train` does not."""
        return self.test.source.provenance == "recorded" and not self.train.contains_steps(self.test)


def load_traffic(
    sources: TraceSources, model: Model, seed: int, read_options: ReadOptions, min_sampled_steps: int = 0
) -> Traffic:
    """Read a trace. Unless `read_options` sets `steps`, a table yields at least `min_sampled_steps`."""
    batch = read_options.get("batch")
    step_count = read_options.get("steps")
    source_options: ReadOptions = {**read_options, "batch": None, "steps": None}
    source = merge_excess_phases(load_trace(sources, model=model, allow_summed=True, **source_options))
    sampled_step_count = None
    if batch is not None and source.summed and source.routes is None:
        sampled_step_count = step_count
        if step_count is None and min_sampled_steps:
            sampled_step_count = max(min_sampled_steps, source.steps)
    elif batch is not None and source.summed:  # a stream of ids is split into steps, not sampled
        source = load_trace(source, model=model, allow_summed=True, batch=batch, steps=step_count)
        batch = None
    elif step_count is not None:
        source = load_trace(source, model=model, allow_summed=True, steps=step_count)
    if not source.counts.any():
        raise InputError("the trace routes no tokens, so there is nothing to balance; record it under load")

    def sample_trace(trace: Trace, seed: int) -> Trace:
        return trace if batch is None else resample_trace(trace, batch, steps=sampled_step_count, seed=seed)

    return Traffic(source=source, trace=sample_trace(source, seed), sample_trace=sample_trace, seed=seed)


def split_by_holdout(traffic: Traffic, holdout: float) -> TrainTestSplit:
    """Hold out the last `holdout` fraction of each phase. A single summed table can only be sampled again.

    Adjacent steps serve the same requests, so a random split would leak test data into the training steps.
    """
    if not 0 <= holdout < 1:
        raise InputError(f"--holdout {holdout} is out of range; give a fraction from 0 to below 1")
    source = traffic.source
    has_tokens = source.counts.any(axis=(1, 2))
    is_test_step = np.zeros(source.steps, bool)
    for phase in np.unique(source.phases):
        is_in_phase = source.phases == phase
        # Empty steps are not counted, so that both parts have tokens.
        cumulative_step_counts = np.cumsum(is_in_phase & has_tokens)
        step_count = cumulative_step_counts[-1]
        train_step_count = step_count - int(round(step_count * holdout, 6))  # 100 * 0.29 is below 29
        is_test_step |= is_in_phase & (cumulative_step_counts > train_step_count)

    if is_test_step.any():
        unit = _add_provenance("sums" if source.summed else "steps", source)
        description = f"the last {is_test_step.sum():,} of {source.steps:,} {unit}"
        if source.provenance == "recorded":
            description += ", held out from the fit"
        test = traffic.resample_steps(is_test_step, traffic.seed + 1)
        if test.trace is not test.source:
            description = f"{test.describe_size()} drawn from {description}"
        return TrainTestSplit(traffic.resample_steps(~is_test_step, traffic.seed), test, description)
    if source.summed and not traffic.trace.summed:
        return TrainTestSplit(
            train=traffic,
            test=traffic.resample_steps(~is_test_step, traffic.seed + 1),
            test_description=f"{traffic.describe_size()}, drawn again from the training table",
        )
    return TrainTestSplit(traffic, traffic, f"the training data ({traffic.describe_size()})")


def pair_with_test_trace(train: Traffic, test: Traffic) -> TrainTestSplit:
    """Evaluate on the layers of `test` that `train` has."""
    missing_layers = np.setdiff1d(train.trace.layer_ids, test.trace.layer_ids)
    if missing_layers.size:
        raise InputError(
            f"--test lacks layer {missing_layers[0]} of the trace; give traces of the same layers"
        )
    layer_mask = np.isin(test.trace.layer_ids, train.trace.layer_ids)
    test = replace(
        test, source=test.source.select_layers(layer_mask), trace=test.trace.select_layers(layer_mask)
    )
    return TrainTestSplit(train, test, f"the test trace ({test.describe_size()})", has_test_trace=True)


def _add_provenance(noun: str, trace: Trace) -> str:
    return noun if trace.provenance == "recorded" else f"{trace.provenance} {noun}"
