"""Resolves a `--placement` argument (a fixed policy, a file or a record) to a validated `Placement`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from moe_common.errors import InputError
from moe_runner.deployment.placement import Placement
from moe_runner.deployment.slots import FIXED_POLICIES, build_fixed_layout, check_device_count, check_layout
from moe_runner.placement.server_files import read_placement
from moe_workloads.models import Model
from moe_workloads.traces.balance import get_default_ep
from moe_workloads.traces.trace import Trace


def resolve_placement(
    spec: str | Path | Placement,
    trace: Trace,
    model: Model,
    ep: int | None = None,
    option: str = "--placement",
) -> Placement:
    """The placement of the trace's layers that `spec` names. `option` is its name in error messages.

    Without `ep`, the device count is that of the placement, or else the default for the model.
    """
    if ep is not None:
        check_device_count(ep)
    if isinstance(spec, Placement):
        placement = _validate_placement(spec, trace, model)
    elif isinstance(spec, str) and spec in FIXED_POLICIES:
        layout = build_fixed_layout(spec, model.experts, ep or get_default_ep(model.experts))
        placement = Placement(np.tile(layout, (trace.layers, 1, 1)), name=spec)
    elif Path(spec).exists():
        model_placement = read_placement(Path(spec), model, ep)
        layer_indices = np.searchsorted(model.moe_layers, trace.layer_ids)
        placement = replace(model_placement, experts=model_placement.experts[layer_indices])
    else:
        raise FileNotFoundError(
            f"{option} {spec} is neither a file nor one of {', '.join(FIXED_POLICIES)}; "
            "`moe-runner place` writes files for the policies that depend on load"
        )
    if ep not in (None, placement.device_count):
        raise InputError(
            f"{placement.name} places experts on {placement.device_count} devices, but --ep is {ep}; "
            f"use --ep {placement.device_count}"
        )
    check_device_count(placement.device_count)
    return placement


def _validate_placement(placement: Placement, trace: Trace, model: Model) -> Placement:
    """A caller's `placement`, with its experts converted to an int64 array."""
    expected = f"give integers of shape ({trace.layers} layers, devices, slots)"
    try:
        layout = np.asarray(placement.experts)
    except ValueError:
        raise InputError(f"the placement's lists have unequal lengths; {expected}") from None
    if layout.ndim != 3 or len(layout) != trace.layers or layout.dtype.kind not in "iu":
        raise InputError(f"the placement is {layout.dtype} of shape {layout.shape}; {expected}")
    layout = layout.astype(np.int64)
    check_layout(layout, model.experts, trace.layer_ids, "the placement")
    return replace(placement, experts=layout)
