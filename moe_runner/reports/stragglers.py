"""The finding on the straggler: the device that is most often the slowest, its cause and its persistence."""

from math import exp, lgamma, log

import numpy as np
import pandas as pd

from moe_common.arrays import SignedIntArray, ceil_div
from moe_runner.deployment.operators import Scope
from moe_runner.runs.run_data import RunData

MIN_PERSISTENCE_STEPS = 8
"""Fewer steps cannot distinguish a persistent straggler from chance."""
SIGNIFICANCE_LEVEL = 0.005
"""The maximum probability that a random straggler is reported as persistent."""

_MAX_SAMPLED_STEPS = 256
_MIN_HOT_LOAD = 1.25
_MAX_LISTED_EXPERTS = 3


def describe_straggler(run: RunData, layer_times: pd.DataFrame) -> str | None:
    """The straggler of the layer that loses most time to imbalance; None if that layer is balanced."""
    imbalance_us = (layer_times["time_us"] - layer_times["balanced_us"]).groupby(layer_times["layer"]).mean()
    layer = int(imbalance_us.nlargest(1).index[0])
    steps = layer_times[layer_times["layer"] == layer]
    imbalanced_steps = steps[steps["time_imbalance"] > 1 + 1e-9]
    if imbalanced_steps.empty:
        return None
    slowest_devices = imbalanced_steps["slowest_device"].to_numpy()
    device = _find_most_frequent(slowest_devices)
    sentence = (
        f"Layer {layer} loses most to imbalance, {imbalance_us.max():,.1f} us a step. Device {device} is "
        f"its slowest in {(slowest_devices == device).sum():,} of {len(steps):,} steps"
    )
    if device in run.selection.devices:
        stride = ceil_div(len(imbalanced_steps), _MAX_SAMPLED_STEPS)
        sample = run.select(step=imbalanced_steps["step"][::stride], layer=layer)
        if _is_slowed_by_non_routed_work(sample, device):
            return (
                f"{sentence}, mostly because requests and tokens do not divide evenly over the devices: it "
                "has more KV cache to write or more shared-expert work. Placement does not change that."
            )
        if hot_experts := _list_hot_experts(run, layer, device):
            noun = "experts" if len(hot_experts) > 1 else "expert"
            sentence += f", and has the hot {noun} {', '.join(hot_experts)}"
    trace = run.workload.trace
    if trace.is_generated:  # the hot experts of such steps recur by construction
        return f"{sentence}. The steps are {trace.provenance}, so they cannot show whether it persists."
    return f"{sentence}. {describe_persistence(slowest_devices, run.settings['ep'])}"


def describe_persistence(slowest_devices: SignedIntArray, device_count: int) -> str:
    """Whether the straggler in the first half of `slowest_devices` [steps] recurs in the second half."""
    if len(slowest_devices) < MIN_PERSISTENCE_STEPS:
        return "That is too few steps to tell whether it persists."
    # The test uses only steps that did not influence the choice of the device.
    train_steps, test_steps = np.array_split(slowest_devices, 2)
    device = _find_most_frequent(train_steps)
    slowest_count = int((test_steps == device).sum())
    evidence = (
        f"device {device}, the straggler of the first half of the steps, is the slowest in "
        f"{slowest_count / len(test_steps):.0%} of the second (chance: 1 in {device_count})"
    )
    if _compute_binomial_tail(slowest_count, len(test_steps), 1 / device_count) < SIGNIFICANCE_LEVEL:
        return f"It persists, so placement can help: {evidence}."
    return f"It is not shown to persist, so a fixed placement may not help: {evidence}."


def _find_most_frequent(devices: SignedIntArray) -> int:
    return int(np.bincount(devices).argmax())


def _list_hot_experts(run: RunData, layer: int, device: int) -> list[str]:
    experts = run.table("experts", layer=layer, device=device)
    hot_experts = experts[experts["load"] >= _MIN_HOT_LOAD].nlargest(_MAX_LISTED_EXPERTS, "load")
    return [f"{row.expert} ({row.load:.1f}x the mean)" for row in hot_experts.itertuples()]


def _is_slowed_by_non_routed_work(run: RunData, device: int) -> bool:
    """Whether non-routed operators cause more of `device`'s excess over the mean time than routed ones."""
    launches = run.table("launches")
    routed_names = [operator.name for operator in run.workload.deployment.select_operators(Scope.ROUTED)]
    is_routed = launches["launch"].isin(routed_names)

    def compute_excess_us(mask: pd.Series) -> float:
        device_us = launches["time_us"].where(mask, 0).groupby(launches["device"]).sum()
        return float(device_us[device] - device_us.mean())

    return compute_excess_us(~is_routed) > max(compute_excess_us(is_routed), 1e-6)


def _compute_binomial_tail(min_successes: int, trial_count: int, probability: float) -> float:
    """The probability of at least `min_successes`. Importing SciPy would take longer than the report."""
    tail = 0.0
    for successes in range(min_successes, trial_count + 1):
        failures = trial_count - successes
        log_combinations = lgamma(trial_count + 1) - lgamma(successes + 1) - lgamma(failures + 1)
        tail += exp(log_combinations + successes * log(probability) + failures * log(1 - probability))
    return tail
