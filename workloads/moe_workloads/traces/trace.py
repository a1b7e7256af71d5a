"""`Trace`: the in-memory representation of every routing trace format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_common.arrays import BoolArray, IntArray, SignedIntArray
from moe_common.errors import InputError
from moe_common.formatting import format_ranges
from moe_workloads.integers import parse_integers
from moe_workloads.limits import MAX_COUNT, MAX_EXPERTS, MAX_LAYERS, MAX_STEP_ID, check_trace_size
from moe_workloads.traces.routes import clean_routes, count_routes

AxisIndex = slice | Sequence[int] | NDArray[Any]
PhaseNames = str | Sequence[str] | NDArray[np.str_]
Provenance = Literal["recorded", "sampled", "synthetic"]
"""Whether the steps were observed in a model, drawn from observed loads, or generated from a pattern."""


@dataclass(frozen=True, eq=False)
class Trace:
    """The number of tokens routed to each expert. It never contains prompt text or token ids."""

    counts: SignedIntArray  # int32 [steps, layers, experts]; int64 only for sums that overflow int32
    step_ids: SignedIntArray  # [steps]
    layer_ids: SignedIntArray  # [layers], ascending
    phases: NDArray[np.str_]  # [steps]: "prefill", "decode", another label, or "" if unknown
    requests: SignedIntArray | None  # [steps]: request counts
    recorded: BoolArray  # [steps, layers]; where False, the counts are zero placeholders
    notes: tuple[str, ...] = ()  # every assumption and omission
    source: str = "counts"  # the input format
    provenance: Provenance = "recorded"
    summed: bool = False  # each step is a sum of forward passes, so a replay requires a batch size
    top_k: int | None = None  # from the expert ids or the model
    model_layers: int | None = None  # MoE layer count of the model that it was validated against
    layers_named: bool = True  # False: `layer_ids` are only array indices
    experts_known: bool = True  # False: the expert count is inferred from the highest expert id
    dummy_tokens: int = 0  # tokens in start-up dummy batches
    # Expert ids [tokens, layers, top_k] of a stream without step boundaries; a replay splits it.
    routes: SignedIntArray | None = field(default=None, repr=False)

    @property
    def steps(self) -> int:
        return int(self.counts.shape[0])

    @property
    def layers(self) -> int:
        return int(self.counts.shape[1])

    @property
    def experts(self) -> int:
        return int(self.counts.shape[2])

    @property
    def assignments(self) -> int:
        return int(self.counts.sum(dtype=np.int64))

    @property
    def totals(self) -> SignedIntArray:
        """int64 [layers, experts], summed over the steps."""
        return np.asarray(self.counts.sum(axis=0, dtype=np.int64))

    @property
    def size_description(self) -> str:
        shape = f"{self.steps:,} steps x {self.layers} layers x {self.experts} experts"
        return f"{shape}, {self.assignments:,} assignments"

    @property
    def partial(self) -> bool:
        """Whether any step is known to lack an MoE layer of the model."""
        return self.layers < (self.model_layers or 0) or not self.recorded.all()

    @classmethod
    def from_counts(
        cls,
        counts: ArrayLike,
        *,
        step_ids: ArrayLike | None = None,
        layer_ids: ArrayLike | None = None,
        phases: PhaseNames | None = None,
        requests: ArrayLike | None = None,
        recorded: ArrayLike | None = None,
        notes: Sequence[str] = (),
    ) -> "Trace":
        """Build a trace from token counts [steps, layers, experts], or [layers, experts] summed over a run.

        Without `layer_ids`, layers are matched to a model's by index. `phases` and `requests` take one value
        per step, or one value for all steps.
        """
        counts = parse_integers(counts, "count", 0, MAX_COUNT)
        if not 1 <= counts.ndim <= 3 or not counts.size:
            raise InputError(
                f"counts have shape {list(counts.shape)}; pass [steps, layers, experts] or [layers, experts]"
            )
        is_summed = counts.ndim < 3
        counts = counts.reshape((1,) * (3 - counts.ndim) + counts.shape)
        step_count, layer_count, expert_count = counts.shape
        check_trace_size(step_count, layer_count, expert_count)
        if counts.dtype != np.int32 and int(counts.max()) < 2**31:
            counts = counts.astype(np.int32)
        trace = cls(
            counts=np.ascontiguousarray(counts),
            requests=None if requests is None else _parse_request_counts(requests, step_count),
            step_ids=_parse_ids(step_ids, "step", step_count, MAX_STEP_ID),
            layer_ids=_parse_ids(layer_ids, "layer", layer_count, MAX_LAYERS - 1),
            phases=_parse_phases("" if phases is None else phases, step_count),
            recorded=_parse_recorded_mask(True if recorded is None else recorded, step_count, layer_count),
            notes=tuple(notes),
            summed=is_summed,
            layers_named=layer_ids is not None,
        )
        if (np.diff(trace.step_ids) < 0).any():
            trace = trace.select_steps(np.argsort(trace.step_ids))
        return trace.select_layers(np.argsort(trace.layer_ids))

    @classmethod
    def from_topk(
        cls,
        topk_ids: ArrayLike,
        step: ArrayLike | None = None,
        *,
        experts: int | None = None,
        layer_ids: ArrayLike | None = None,
        phases: PhaseNames | None = None,
        requests: ArrayLike | None = None,
        keep_dummy: bool = False,
    ) -> "Trace":
        """Build a trace from expert ids [tokens, layers, top_k] or [tokens, top_k]; -1 is padding.

        `step` [tokens] is the step id of each token; without it the trace is one stream, which a replay
        splits into steps. `phases` and `requests` take one value per distinct step id, in ascending order.
        """
        topk_ids = parse_integers(topk_ids, "expert id", -1, (experts or MAX_EXPERTS) - 1)
        if topk_ids.ndim not in (2, 3) or not topk_ids.size:
            raise InputError(f"ids have shape {list(topk_ids.shape)}; pass [tokens, layers, top_k]")
        routes = clean_routes(topk_ids[:, None] if topk_ids.ndim == 2 else topk_ids, keep_dummy)
        step_ids, step_indices = np.unique(_parse_token_steps(step, len(topk_ids)), return_inverse=True)
        expert_ids = routes.expert_ids if routes.is_kept.all() else routes.expert_ids[routes.is_kept]
        expert_count = experts or int(expert_ids.max()) + 1
        counts = count_routes(expert_ids, step_indices[routes.is_kept], len(step_ids), expert_count)
        trace = replace(
            cls.from_counts(counts, step_ids=step_ids, phases=phases, requests=requests, notes=routes.notes),
            layer_ids=_parse_ids(layer_ids, "layer", counts.shape[1], MAX_LAYERS - 1),
            source="top-k ids",
            summed=step is None,
            top_k=routes.top_k,
            layers_named=layer_ids is not None,
            experts_known=experts is not None,
            dummy_tokens=routes.dummy_token_count,
            routes=expert_ids if step is None else None,
        )
        trace = trace.select_layers(np.argsort(trace.layer_ids))
        return trace.drop_empty_layers().drop_empty_steps("padding or dummy tokens only")

    def add_notes(self, *notes: str) -> "Trace":
        """Return a copy with `notes` appended, without duplicates."""
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def replace_step_ids(self, step_ids: SignedIntArray) -> "Trace":
        return replace(self, step_ids=step_ids)

    def select_steps(self, index: AxisIndex) -> "Trace":
        """Select steps by a slice, a mask or indices (not by step id)."""
        if not isinstance(index, slice):
            index = np.asarray(index)
        return replace(
            self,
            counts=self.counts[index],
            step_ids=self.step_ids[index],
            phases=self.phases[index],
            requests=None if self.requests is None else self.requests[index],
            recorded=self.recorded[index],
        )

    def select_layers(self, index: AxisIndex) -> "Trace":
        """Select layers by a slice, a mask or indices (not by layer id)."""
        if not isinstance(index, slice):
            index = np.asarray(index)
        layer_indices = np.arange(self.layers)[index]
        if np.array_equal(layer_indices, np.arange(self.layers)):
            return self
        return replace(
            self,
            counts=self.counts.take(layer_indices, axis=1),
            layer_ids=self.layer_ids[layer_indices],
            recorded=self.recorded.take(layer_indices, axis=1),
            routes=None if self.routes is None else self.routes.take(layer_indices, axis=1),
        )

    def drop_empty_layers(self) -> "Trace":
        """Drop layers without tokens, such as dense layers. A trace without any token is unchanged."""
        has_tokens = np.asarray(self.counts.max(axis=0).any(axis=1))
        if has_tokens.all() or not has_tokens.any():
            return self
        empty_layers = format_ranges(self.layer_ids[~has_tokens])
        trace = self.select_layers(has_tokens).add_notes(
            f"Dropped layers {empty_layers}, which route no tokens (dense or not recorded)."
        )
        # In an array that includes the leading dense layers, the indices are the model's layer ids.
        return replace(trace, layers_named=self.layers_named or not has_tokens[0])

    def drop_empty_steps(self, reason: str) -> "Trace":
        """Drop steps without tokens, noting `reason`, and mark other empty layers as not recorded."""
        pair_has_tokens = self.counts.max(axis=2) > 0
        if pair_has_tokens.all() or not pair_has_tokens.any():
            return self
        trace = replace(self, recorded=pair_has_tokens)
        step_has_tokens = pair_has_tokens.any(axis=1)
        if step_has_tokens.all():
            return trace
        note = f"Dropped {(~step_has_tokens).sum():,} of {self.steps:,} steps: {reason}."
        return trace.select_steps(step_has_tokens).add_notes(note)


def _parse_ids(ids: ArrayLike | None, axis_name: str, axis_size: int, max_id: int) -> IntArray:
    """Distinct ids [axis_size] of the steps or layers; by default, their indices."""
    if ids is None:
        return np.arange(axis_size, dtype=np.int64)
    ids = parse_integers(ids, f"{axis_name} number", 0, max_id)
    distinct_count = len(np.unique(ids))
    if ids.shape != (axis_size,) or distinct_count < axis_size:
        raise InputError(
            f"{axis_size:,} {axis_name}s require {axis_size:,} distinct {axis_name} numbers, "
            f"not {distinct_count:,}"
        )
    return ids.astype(np.int64)


def _parse_token_steps(step_ids: ArrayLike | None, token_count: int) -> SignedIntArray:
    """The step id [tokens] of each token; by default, all tokens are in step 0."""
    if step_ids is None:
        return np.zeros(token_count, np.int64)
    step_ids = parse_integers(step_ids, "step", 0, MAX_STEP_ID)
    if step_ids.shape != (token_count,):
        raise InputError(f"{step_ids.size:,} step numbers for {token_count:,} tokens; pass one per token")
    return step_ids


def _parse_request_counts(requests: ArrayLike, step_count: int) -> IntArray:
    request_counts = parse_integers(requests, "request count", 1, 2**31 - 1)
    return _broadcast_to_steps(request_counts.astype(np.int64), "requests", step_count)


def _parse_phases(phases: PhaseNames, step_count: int) -> NDArray[np.str_]:
    """Normalize labels to short lowercase identifiers, which need no escaping in CSV, HTML or a terminal."""
    try:
        phases = np.asarray(phases, np.str_)
    except ValueError:
        raise InputError("a phase is a list; pass one label per step") from None
    labels, label_indices = np.unique(phases, return_inverse=True)
    identifiers = [re.sub(r"[\W_]+", "_", label.lower()).strip("_")[:40] for label in labels]
    normalized_phases = np.array(identifiers, np.str_)[label_indices].reshape(phases.shape)
    return _broadcast_to_steps(normalized_phases, "phases", step_count)


def _parse_recorded_mask(recorded: ArrayLike, step_count: int, layer_count: int) -> BoolArray:
    try:
        return np.broadcast_to(recorded, (step_count, layer_count)).astype(bool)
    except ValueError:
        raise InputError(f"recorded must be a boolean mask of shape [{step_count}, {layer_count}]") from None


def _broadcast_to_steps(values: NDArray[Any], parameter: str, step_count: int) -> NDArray[Any]:
    if values.shape not in ((), (step_count,)):
        raise InputError(
            f"{parameter} has {values.size:,} values for {step_count:,} steps; pass one per step"
        )
    return np.broadcast_to(values, step_count).copy()
