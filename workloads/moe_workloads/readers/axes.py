"""Infers what arrays contain, and their axis order."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import NoReturn

import numpy as np

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError
from moe_workloads.limits import MAX_LAYERS, MAX_TOP_K
from moe_workloads.models import Model
from moe_workloads.readers import axis_evidence
from moe_workloads.readers.fields import get_field_shape
from moe_workloads.readers.parts import AXES_BY_KIND, Axes, Part, group_parts, has_layer_per_row
from moe_workloads.readers.source import ReaderOptions

_DECISIVE_PENALTY = 3
_MIN_EQUAL_TOTALS = 3  # fewer can be a coincidence
_MIN_SIMILARITY_SCORE = 4
_MAX_USUAL_LAYERS = 128


@dataclass(frozen=True)
class _Candidate:
    """An axis order, and the evidence about it."""

    axes: Axes
    layer_count: int
    has_model_layers: bool
    equal_total_count: int | None  # see `count_equal_totals`; 0 for ids
    has_wide_spread: bool
    similarity_score: float
    is_impossible: bool  # the last axis contradicts the model, or a token has an expert twice
    has_consistent_layers: bool  # the same count in every file


def infer_axes(parts: Sequence[Part], options: ReaderOptions) -> tuple[str, Axes]:
    """-> (kind, axes) of all `parts`. Raises if they are ambiguous.

    The documented order is chosen unless the evidence favors another; that one requires decisive evidence.
    """
    groups = group_parts(parts)
    stated_kind = next((part.kind for part in parts if part.kind), None)
    kind = stated_kind or _infer_kind(groups[0], options.model)
    if "experts" in parts[0].indices:
        _reject(parts, kind, "the names differ in an expert number")
    if has_layer_per_row(parts[0], kind):
        return kind, ("tokens", "top_k")
    default_axes = _get_default_axes(parts[0], kind)
    candidates = _list_candidates(groups, kind, options.model)
    if not candidates:
        if default_axes and not parts[0].is_single_layer and parts[0].labels:
            return kind, default_axes  # `Trace` reports the label whose length is wrong
        _reject(parts, kind, "no axis order fits the shape and the names")
    penalties = {
        candidate: _compute_penalty(candidate, candidates, options.model) for candidate in candidates
    }
    # The sort is stable, so the default order is first in a tie.
    best, *alternatives = sorted(candidates, key=lambda candidate: penalties[candidate])
    if (
        best.axes != default_axes
        and alternatives
        and penalties[alternatives[0]] - penalties[best] < _DECISIVE_PENALTY
    ):
        _reject(parts, kind, "more than one axis order fits", [best.axes, alternatives[0].axes])
    if stated_kind is None:
        _check_kind(groups, kind, best, options.model)
    _check_layers(groups, kind, best, options.model)
    _check_unnamed_files(groups, kind, best, options.model)
    return kind, best.axes


def _infer_kind(group: Sequence[Part], model: Model | None) -> str:
    """`ids` or `counts`. Raises unless the model or the values exclude one of them."""
    array = group[0].array
    width = array.shape[-1]
    if array.ndim == 1:
        return "counts"
    if model is None:
        rows = np.concatenate(
            [part.array.reshape(-1, width) for part in group if part.array.shape[-1] == width]
        )
        duplicate_fraction = 1 if width > MAX_TOP_K else axis_evidence.compute_duplicate_fraction(rows)
        if duplicate_fraction > 0.1:
            return "counts"
        if (rows == -1).all(axis=-1).any():
            return "ids"
        if len(group) > 1 and len(array) >= 16 and not duplicate_fraction:
            totals = _compute_totals([group], _get_default_axes(group[0], "counts"))
            if totals is None or axis_evidence.count_equal_totals(totals) is None:
                return "ids"
    elif model.top_k != model.experts:
        if width in (model.top_k, model.experts):
            return "ids" if width == model.top_k else "counts"
        return "ids" if _list_transposed_candidates([group], "ids", model) else "counts"
    raise InputError(
        f"{group[0].location}: an array of {list(array.shape)} could contain top-{width} ids or counts of "
        f"{width} experts; pass --kind ids or --kind counts{'' if model else ', or --model'}"
    )


def _get_default_axes(part: Part, kind: str) -> Axes:
    """The documented order; () if there is none."""
    row_axis, _, value_axis = AXES_BY_KIND[kind]
    if part.array.ndim == 2:
        has_rows = kind == "ids" or "step" in part.labels or part.is_single_layer
        return (row_axis if has_rows else "layers", value_axis)
    return {1: (value_axis,) if kind == "counts" else (), 3: AXES_BY_KIND[kind]}.get(part.array.ndim, ())


def _list_candidates(groups: Sequence[Sequence[Part]], kind: str, model: Model | None) -> list[_Candidate]:
    """The distinct orders of the default axes that fit the parts, with the default first."""
    parts = [part for group in groups for part in group]
    candidates = {}
    for axes in permutations(_get_default_axes(parts[0], kind)):
        # Orders that differ only in axes of size 1 are the same.
        key = tuple(
            name for index, name in enumerate(axes) if any(part.array.shape[index] > 1 for part in parts)
        )
        if axes and key not in candidates and all(_fits_labels(part, kind, axes) for part in parts):
            candidate = _evaluate_axes(groups, kind, axes, model)
            if candidate is not None:
                candidates[key] = candidate
    return list(candidates.values())


def _list_transposed_candidates(
    groups: Sequence[Sequence[Part]], kind: str, model: Model | None
) -> list[_Candidate]:
    """The candidates in which the experts or the top-k ids are not the last axis."""
    value_axis = AXES_BY_KIND[kind][2]
    return [
        candidate for candidate in _list_candidates(groups, kind, model) if candidate.axes[-1] != value_axis
    ]


def _fits_labels(part: Part, kind: str, axes: Axes) -> bool:
    row_count, layer_count, _ = part.transpose(axes, kind).shape
    return (
        get_field_shape(part.labels, "step") in ((), (row_count,))
        and get_field_shape(part.labels, "layer_ids") in ((), (layer_count,))
        and (layer_count == 1 or not part.is_single_layer)
    )


def _evaluate_axes(
    groups: Sequence[Sequence[Part]], kind: str, axes: Axes, model: Model | None
) -> _Candidate | None:
    """None if the experts or top-k ids are not the last axis, and nothing shows that they are elsewhere."""
    views = [[part.transpose(axes, kind) for part in group] for group in groups]
    layer_counts = [sum(view.shape[1] for view in group) for group in views]
    width = views[0][0].shape[2]
    is_transposed = axes[-1] != AXES_BY_KIND[kind][2]
    if is_transposed and any(view.shape[2] != width for group in views for view in group):
        return None
    sample = _take_sample(views)
    equal_total_count: int | None = 0
    has_wide_spread = False
    if kind == "counts":
        rank_count = len({group[0].indices.get("ranks") for group in groups})
        is_impossible = model is not None and model.experts not in (width, width * rank_count)
        if (totals := _compute_totals(groups, axes)) is not None:
            equal_total_count = axis_evidence.count_equal_totals(totals)
            has_wide_spread = equal_total_count is None and axis_evidence.has_wide_spread(totals)
        # Uniform loads have equal totals along the experts too.
        is_uniform = is_transposed and not any(np.ptp(part.array, axis=-1).any() for part in groups[0])
        is_supported = bool(equal_total_count) and width > 1 and not (is_uniform and model is None)
    else:
        is_impossible = width > MAX_TOP_K or axis_evidence.compute_duplicate_fraction(sample) > 0
        if is_transposed and is_impossible:
            return None
        if model:
            is_impossible |= width != model.top_k
            is_supported = int(sample.max()) < model.experts
        else:
            is_supported = is_transposed and axis_evidence.estimate_duplicate_count(sample) >= 4
    if is_transposed and (is_impossible or not is_supported):
        return None
    return _Candidate(
        axes=axes,
        layer_count=max(layer_counts),
        has_model_layers=_is_model_layer_count(max(layer_counts), model),
        equal_total_count=equal_total_count,
        has_wide_spread=has_wide_spread,
        similarity_score=0 if is_impossible else axis_evidence.compute_similarity_score(sample, kind),
        is_impossible=is_impossible,
        has_consistent_layers=(
            len(set(layer_counts)) == 1
            or "layers" in groups[0][0].indices
            or "layer_ids" in groups[0][0].labels
        ),
    )


def _take_sample(views: Sequence[Sequence[SignedIntArray]]) -> SignedIntArray:
    """The first rows and layers of `views`, which has each group's arrays [rows, layers, values]."""
    size = axis_evidence.SAMPLE_SIZE
    blocks: list[SignedIntArray] = []
    for group in views[:size]:
        row_count = min(size, *map(len, group))
        width = min(4096, *(view.shape[2] for view in group))
        block = np.concatenate([view[:row_count, :size, :width] for view in group[:size]], axis=1)
        if not blocks or block.shape[1:] == blocks[0].shape[1:]:
            blocks.append(block)
        if sum(map(len, blocks)) >= size:
            break
    return np.concatenate(blocks)[:size, :size]


def _compute_totals(groups: Sequence[Sequence[Part]], axes: Axes) -> SignedIntArray | None:
    """Assignments [steps, layers], summed over ranks. None if the layers differ in steps."""
    totals_by_rank = defaultdict(list)
    for group in groups:
        layer_totals = [part.transpose(axes, "counts").sum(axis=2) for part in group]
        if len(set(map(len, layer_totals))) > 1:
            return None
        totals_by_rank[group[0].indices.get("ranks")].append(np.hstack(layer_totals))
    layer_count = max(block.shape[1] for blocks in totals_by_rank.values() for block in blocks)
    rank_totals = [
        np.vstack([np.pad(block, ((0, 0), (0, layer_count - block.shape[1]))) for block in blocks])
        for blocks in totals_by_rank.values()
    ]
    return np.sum(rank_totals, axis=0) if len(set(map(len, rank_totals))) == 1 else np.vstack(rank_totals)


def _is_model_layer_count(layer_count: int, model: Model | None) -> bool:
    if model is None:
        return False
    counts = (len(model.moe_layers), model.layers)
    return layer_count in counts or layer_count - model.draft_layers in counts


def _get_max_layer_count(model: Model | None) -> int:
    return model.layers + model.draft_layers if model else MAX_LAYERS


def _compute_penalty(candidate: _Candidate, candidates: Sequence[_Candidate], model: Model | None) -> int:
    """The weight of the evidence against `candidate`. Only differences between `candidates` matter."""
    penalty = 0
    if candidate.is_impossible:
        penalty += 2 * _DECISIVE_PENALTY
    if candidate.layer_count > _get_max_layer_count(model):
        penalty += _DECISIVE_PENALTY
    elif not candidate.has_model_layers if model else candidate.layer_count > _MAX_USUAL_LAYERS:
        penalty += 2
    if candidate.equal_total_count is None:
        best_count = max(other.equal_total_count or 0 for other in candidates)
        if best_count >= _MIN_EQUAL_TOTALS:
            penalty += _DECISIVE_PENALTY
        elif best_count or candidate.has_wide_spread:
            penalty += 1
    if candidate.similarity_score > _MIN_SIMILARITY_SCORE:
        penalty += 2
    if not candidate.has_consistent_layers:
        penalty += 2
    return penalty


def _check_kind(groups: Sequence[Sequence[Part]], kind: str, best: _Candidate, model: Model | None) -> None:
    """Raise if the inferred `kind` does not fit the model, or a transposed array of the other kind does."""
    part = groups[0][0]
    if model and kind == "counts" and best.is_impossible:
        raise InputError(
            f"{part.location}: the last axis of {list(part.array.shape)} is neither the top-k "
            f"({model.top_k}) nor the expert count ({model.experts}) of {model.name}; pass the --model that "
            "it was recorded from, --kind ids, or --axes"
        )
    if kind == "ids":
        alternatives = _list_transposed_candidates(groups, "counts", model)
        alternatives = [
            alternative
            for alternative in alternatives
            if (alternative.equal_total_count or 0) >= _MIN_EQUAL_TOTALS
        ]
    elif (best.equal_total_count or 0) < _MIN_EQUAL_TOTALS:
        alternatives = _list_transposed_candidates(groups, "ids", model)
    else:
        return
    if alternatives:
        _reject(groups[0], kind, "it could contain ids or counts", [best.axes, alternatives[0].axes])


def _check_layers(groups: Sequence[Sequence[Part]], kind: str, best: _Candidate, model: Model | None) -> None:
    """Raise if the axis that `best` reads as layers is unlikely to be layers."""
    part = groups[0][0]
    if "layers" not in best.axes or "layers" in part.indices or "layer_ids" in part.labels:
        return
    row_axis = AXES_BY_KIND[kind][0]
    swapped_axes = tuple({"layers": row_axis, row_axis: "layers"}.get(name, name) for name in best.axes)
    if len(groups) > 1 and len(best.axes) == 2:
        swapped_axes = ("layers", *swapped_axes)
    is_similar = best.similarity_score > _MIN_SIMILARITY_SCORE
    if best.layer_count > _get_max_layer_count(model):
        owner = f"{model.name} has (check --model)" if model else f"the limit of {MAX_LAYERS:,}"
        cause = f"{best.layer_count:,} layers are more than {owner}"
    elif not best.has_consistent_layers:
        cause = "the arrays differ in their number of layers"
    elif best.has_model_layers:
        return
    elif (
        best.equal_total_count is None
        and (best.has_wide_spread or is_similar)
        and len(part.transpose(best.axes, kind)) == 1
    ):
        cause = "its rows differ in total, unlike the layers of one step"
    elif is_similar and len(best.axes) == 2 and (model or len(groups) > 1):
        cause = "its rows have the same popular experts, like the steps of one layer"
    else:
        return
    _reject(groups[0], kind, cause, [best.axes, swapped_axes])


def _check_unnamed_files(
    groups: Sequence[Sequence[Part]], kind: str, best: _Candidate, model: Model | None
) -> None:
    """Raise if arrays whose names give no index, which would be summed or concatenated, may be layers."""
    parts = [group[0] for group in groups]
    if len(parts) < 2 or parts[0].indices or parts[0].labels.keys() & {"layer_ids"}:
        return
    views = [part.transpose(best.axes, kind) for part in parts]
    if len({part.array.shape for part in parts}) > 1 and len(set(map(len, views))) > 1:
        return
    has_layer_axis = "layers" in best.axes
    are_numbered = len({re.sub(r"\d+", "0", Path(part.location).name) for part in parts}) == 1
    is_file_per_layer = len(best.axes) == 2 and _is_model_layer_count(len(parts), model)
    if best.has_model_layers:
        is_contradicted = best.equal_total_count is None or best.similarity_score > _MIN_SIMILARITY_SCORE
        may_be_layers = is_file_per_layer and (is_contradicted or are_numbered)
    else:
        may_be_layers = is_file_per_layer or _is_model_layer_count(
            sum(view.shape[1] for view in views), model
        )
    if not has_layer_axis:
        may_be_layers |= are_numbered and len(parts) <= _get_max_layer_count(model)
    elif kind == "counts" and not best.has_model_layers:
        step_totals = np.stack([view.sum(axis=2).max(axis=1) for view in views])
        may_be_layers |= bool(np.ptp(step_totals[0]) and (step_totals == step_totals[0]).all())
    if may_be_layers:
        row_axis = AXES_BY_KIND[kind][0]
        file_axes = tuple(row_axis if name == "layers" else name for name in best.axes)
        layer_hint = (
            f"pass --axes layers,{','.join(file_axes)}"
            if len(best.axes) < 3
            else "name them like layers_0-11"
        )
        raise InputError(
            f"{parts[0].location} and {len(parts) - 1} more arrays may be layers of the same tokens; "
            f"if so, {layer_hint}, and otherwise pass --axes {','.join(best.axes)}"
        )


def _reject(parts: Sequence[Part], kind: str, cause: str, examples: Sequence[Axes] = ()) -> NoReturn:
    choices = " or ".join(f"--axes {','.join(axes)}" for axes in examples)
    raise InputError(
        f"{parts[0].location}: cannot determine the axes of an array of {list(parts[0].array.shape)}: "
        f"{cause}; pass {choices or '--axes, such as ' + ','.join(AXES_BY_KIND[kind])}"
    )
