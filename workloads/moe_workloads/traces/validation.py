"""Validation of a trace against a model."""

from dataclasses import replace

import numpy as np

from moe_common.errors import InputError
from moe_common.formatting import format_ranges
from moe_workloads.models import MODELS, Model
from moe_workloads.traces.shared_experts import remove_shared_experts
from moe_workloads.traces.trace import Trace

FIRST_LAYER_HINT = "pass --first-layer 0 or --first-layer 1"
_MODEL_HINT = "pass the --model that it was recorded from"


def subtract_first_layer(trace: Trace, first_layer: int) -> Trace:
    """Apply `--first-layer`. Array indices, and layers that were aligned with a model, are unchanged."""
    if not first_layer or not trace.layers_named or trace.model_layers is not None:
        return trace
    if trace.layer_ids[0] < first_layer:
        raise InputError(f"--first-layer is {first_layer}, but the trace has layer {trace.layer_ids[0]}")
    note = f"Shifted the layer numbers by {-first_layer:+}."
    return replace(trace, layer_ids=trace.layer_ids - first_layer).add_notes(note)


def align_with_model(trace: Trace, model: Model, is_zero_based: bool = False) -> Trace:
    """Return the trace with the model's expert count, layer ids and top-k. Raise if they are incompatible.

    Unless `is_zero_based` is set, the layers may be numbered from 1.
    """
    trace = remove_shared_experts(trace, model) or trace
    if trace.top_k not in (None, model.top_k):
        raise InputError(
            f"the trace has {trace.top_k} experts per token, but {model.name} has {model.top_k}; "
            f"{_MODEL_HINT}"
        )
    trace = _align_experts(trace, model)
    trace = _map_layer_ids(trace, model, is_zero_based)
    trace = _select_moe_layers(trace, model, is_zero_based)
    moe_layer_count = len(model.moe_layers)
    if trace.layers < moe_layer_count:
        trace = trace.add_notes(
            f"The trace has only {trace.layers} of the {moe_layer_count} MoE layers of {model.name} "
            f"({format_ranges(trace.layer_ids)}): results cover those layers, not a complete step."
        )
    return replace(
        trace, top_k=model.top_k, model_layers=moe_layer_count, layers_named=True, experts_known=True
    )


def _align_experts(trace: Trace, model: Model) -> Trace:
    """Pad an expert axis that was inferred from the highest id to the model's expert count."""
    if trace.experts == model.experts:
        return trace
    if trace.experts_known or trace.experts > model.experts:
        raise InputError(
            f"the trace has {trace.experts} experts, but {model.name} has {model.experts}; {_MODEL_HINT}"
        )
    # After zero padding, a smaller model's trace would look like a very skewed trace of this model.
    for preset in MODELS.values():
        if preset.experts == trace.experts and preset.moe_layers == tuple(trace.layer_ids):
            raise InputError(
                f"the trace has {trace.experts} experts in {trace.layers} layers like {preset.name}, but "
                f"{model.name} has {model.experts} in {len(model.moe_layers)}; {_MODEL_HINT}"
            )
    if trace.assignments >= 16 * model.experts and trace.experts < 0.95 * model.experts:
        _check_not_one_rank(trace, model)
        trace = trace.add_notes(
            f"Warning: experts {trace.experts}-{model.experts - 1} never appear and count as idle. "
            "Check that the trace is from this model, and from all ranks."
        )
    return replace(trace, counts=np.pad(trace.counts, ((0, 0), (0, 0), (0, model.experts - trace.experts))))


def _check_not_one_rank(trace: Trace, model: Model) -> None:
    """A complete step has equally many assignments in all layers; one rank's part of it does not."""
    layer_totals = trace.totals.sum(axis=1)
    if model.experts % trace.experts == 0 and trace.totals.all() and len(np.unique(layer_totals)) >= 4:
        raise InputError(
            f"the trace has only experts 0-{trace.experts - 1} of the {model.experts} of {model.name}, and "
            "its layers differ in token count, like the local experts of one rank; combine all ranks with "
            f"global ids or, if the rest are idle, add a row of 0 tokens for expert {model.experts - 1}"
        )


def _map_layer_ids(trace: Trace, model: Model, is_zero_based: bool) -> Trace:
    """Convert layers that count only MoE layers, or that count from 1, to the model's layer ids.

    Numbered layers are converted only if all MoE layers are then present. In that case, every numbering that
    fits gives the same result.
    """
    moe_layer_count = len(model.moe_layers)
    model_ids = np.r_[model.moe_layers, model.layers : model.layers + model.draft_layers]
    indices = np.arange(len(model_ids))
    numberings = {"": model_ids, "MoE layers counted from 0": indices}
    if trace.layers_named and not is_zero_based:
        numberings |= {"counted from 1": model_ids + 1, "MoE layers counted from 1": indices + 1}
    active_ids = trace.layer_ids[trace.counts.any(axis=(0, 2))]
    are_array_indices = not trace.layers_named and trace.layer_ids[-1] < moe_layer_count
    for description, numbers in numberings.items():
        is_complete = np.isin(numbers[:moe_layer_count], trace.layer_ids).all()
        if (is_complete and np.isin(active_ids, numbers).all()) or (are_array_indices and numbers is indices):
            if np.array_equal(numbers, model_ids):
                return trace
            trace = trace.select_layers(np.isin(trace.layer_ids, numbers))
            layer_ids = model_ids[np.searchsorted(numbers, trace.layer_ids)]
            if np.array_equal(layer_ids, trace.layer_ids):
                return trace
            return replace(trace, layer_ids=layer_ids).add_notes(
                f"Interpreted the trace's layers as {description}: "
                f"layers {format_ranges(layer_ids)} of {model.name}."
            )
    return trace


def _select_moe_layers(trace: Trace, model: Model, is_zero_based: bool) -> Trace:
    """Drop draft layers and empty dense layers. Raise for a dense layer with tokens, or an unknown layer."""
    fits_from_one = (
        trace.layers_named and not is_zero_based and np.isin(trace.layer_ids - 1, model.moe_layers).all()
    )
    hint = f"pass --first-layer 1 if they count from 1, or {_MODEL_HINT}" if fits_from_one else _MODEL_HINT
    if trace.layer_ids[-1] >= model.layers + model.draft_layers:
        raise InputError(
            f"the trace has layer {trace.layer_ids[-1]}, but the last layer of {model.name} is "
            f"{model.layers - 1}; number the layers from 0, or {hint}"
        )
    is_moe_layer = np.isin(trace.layer_ids, model.moe_layers)
    if is_moe_layer.all():
        return trace
    non_moe_layers = trace.layer_ids[~is_moe_layer]
    has_tokens = trace.counts[:, ~is_moe_layer].any(axis=(0, 2))
    is_dense = non_moe_layers < model.layers
    if not is_moe_layer.any() or (is_dense & has_tokens).any():
        raise InputError(
            f"the trace has layers {format_ranges(non_moe_layers)}, but the MoE layers of {model.name} are "
            f"{format_ranges(model.moe_layers)}; use the model's layer numbers, or {hint}"
        )
    if fits_from_one and has_tokens.any():
        raise InputError(
            f"layer {trace.layer_ids[-1]} is a draft layer of {model.name} if the layers count from 0, "
            f"or an MoE layer if they count from 1; {FIRST_LAYER_HINT}"
        )
    note = f"Dropped dense or draft layers {format_ranges(non_moe_layers)}."
    return trace.select_layers(is_moe_layer).add_notes(note)
