"""The layouts and serving options that `plan` searches: every value of each option that is not given."""

from collections.abc import Sequence
from itertools import product
from typing import Unpack

import numpy as np

from moe_common.errors import InputError, check_choice
from moe_runner.chips.chip import Chip
from moe_runner.deployment.backbone import check_attention_tp
from moe_runner.deployment.serving import Serving, ServingOptions, make_serving
from moe_runner.deployment.slots import (
    MAX_DEVICES,
    check_device_count,
    compute_slots_per_device,
)
from moe_runner.placement.traffic import Traffic, split_by_holdout
from moe_runner.scaling.axes import parse_redundant_count
from moe_runner.scaling.steps import SAMPLED_LAYER_COUNT, ExpertLayout, ExpertLoads
from moe_workloads.models import Model
from moe_workloads.traces.sampling import estimate_load_fractions

DEVICE_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 256, 288, 320, 384)
ATTENTION_TPS = (1, 2, 4, 8, 16)
MAX_SEARCHED_DRAFT_TOKENS = 3
EXTRA_SLOT_COUNTS = (0, 1, 2)
"""Of one device, beyond the fewest that store every expert."""
PLAN_POLICIES = ("eplb", "contiguous")


def list_device_counts(model: Model, chip: Chip, ep: int | None, max_devices: int) -> list[int]:
    """Part of a node, or whole nodes, with no more than two devices for an expert."""
    if not 1 <= max_devices <= MAX_DEVICES:
        raise InputError(f"--max-devices {max_devices} is out of range; give 1 to {MAX_DEVICES}")
    if ep is not None:
        check_device_count(ep)
        if ep > max_devices:
            raise InputError(f"--ep {ep} exceeds --max-devices {max_devices}; omit one")
        return [ep]
    node_size = chip.links.devices_per_node
    return [
        count
        for count in sorted({*DEVICE_COUNTS, max_devices - max_devices % node_size} - {0})
        if count <= min(max_devices, 2 * model.experts) and (count < node_size or count % node_size == 0)
    ]


def list_layouts(
    loads: ExpertLoads, policy: str, device_counts: Sequence[int], redundant: int | str | None
) -> list[ExpertLayout]:
    """Raises `InputError` if `redundant` suits none of `device_counts`."""
    check_choice("--placement", policy, PLAN_POLICIES)
    expert_count = loads.train.shape[1]
    layouts, errors = [], []
    for device_count in device_counts:
        if redundant is not None:
            redundant_counts = [parse_redundant_count(redundant, device_count)]
        else:
            extra_counts = EXTRA_SLOT_COUNTS if policy == "eplb" else (0,)
            redundant_counts = [-expert_count % device_count + extra * device_count for extra in extra_counts]
        for redundant_count in redundant_counts:
            try:
                compute_slots_per_device(expert_count, device_count, redundant_count)
            except InputError as error:
                errors.append(error)
            else:
                layouts.append(ExpertLayout(loads, policy, device_count, redundant_count))
    if not layouts:
        raise errors[-1]
    return layouts


def list_servings(model: Model, chip: Chip, **options: Unpack[ServingOptions]) -> list[Serving]:
    """Draft tokens are searched only if the model has a draft layer, and their acceptance is not given."""
    attention_tp, draft_tokens = options.get("attention_tp"), options.get("draft_tokens")
    if attention_tp is None:
        attention_tps = [
            tp
            for tp in ATTENTION_TPS
            if tp <= chip.links.devices_per_node
            and all(attention.heads % tp == 0 for attention in model.attention)
        ]
    else:
        attention_tps = [make_serving(attention_tp=attention_tp).attention_tp]
        check_attention_tp(model, attention_tp)
    if draft_tokens is None and options.get("accepted_draft_tokens") is not None:
        raise InputError("--accepted-draft-tokens needs the --draft-tokens that it applies to")
    searched_counts = range(MAX_SEARCHED_DRAFT_TOKENS + 1 if model.draft_layers else 1)
    return [
        make_serving(**options | {"attention_tp": tp, "draft_tokens": count})
        for tp, count in product(attention_tps, searched_counts if draft_tokens is None else [draft_tokens])
    ]


def sample_trace_loads(traffic: Traffic) -> ExpertLoads:
    """Evenly spaced layers: their totals over the first half of the steps, and steps of the second half."""
    split = split_by_holdout(traffic, 0.5)
    train, test = split.train.source, split.test.source
    step_indices, layer_indices = np.nonzero(test.counts.any(axis=2))
    order = np.lexsort((step_indices, layer_indices))
    # The golden ratio spreads the samples over the steps as well as the layers.
    fractions = np.arange(1, SAMPLED_LAYER_COUNT + 1) * (5**0.5 - 1) / 2 % 1
    samples = order[(fractions * len(order)).astype(np.int64)]
    sampled_layers, layer_inverse = np.unique(layer_indices[samples], return_inverse=True)
    test_loads = estimate_load_fractions(test.select_layers(sampled_layers))[
        step_indices[samples], layer_inverse
    ]
    return ExpertLoads(train.totals[layer_indices[samples]].astype(np.float64), test_loads.astype(np.float64))
