"""Builds a trace from top-k ids that have one row for each token and layer."""

import numpy as np

from moe_common.arrays import SignedIntArray, compute_offsets
from moe_common.errors import InputError
from moe_workloads.integers import parse_integers
from moe_workloads.readers.source import ReaderOptions
from moe_workloads.traces.trace import Trace


def build_trace_from_layer_rows(
    ids: SignedIntArray,
    *,
    row_layers: SignedIntArray,
    row_steps: SignedIntArray | None,
    options: ReaderOptions,
    phases: list[str] | None = None,
) -> Trace:
    """`ids` is [rows, top_k]; `row_layers` and `row_steps` are [rows]; `phases` is [distinct steps].

    Within a step, the n-th row of each layer belongs to the same token.
    """
    row_count = len(ids)
    if row_steps is not None and row_steps.shape != row_layers.shape:
        raise InputError(f"{row_steps.size:,} step numbers for {row_count:,} routes; give one for each")
    layer_ids, layer_indices = np.unique(row_layers, return_inverse=True)
    step_ids, step_indices = np.unique(
        np.zeros(row_count, np.int64) if row_steps is None else row_steps, return_inverse=True
    )
    pair_indices = step_indices * len(layer_ids) + layer_indices
    order = np.argsort(pair_indices, kind="stable")
    sorted_pairs = pair_indices[order]
    indices_in_step = np.empty(row_count, np.int64)
    indices_in_step[order] = np.arange(row_count) - np.searchsorted(sorted_pairs, sorted_pairs)
    token_counts = np.zeros(len(step_ids), np.int64)
    np.maximum.at(token_counts, step_indices, indices_in_step + 1)

    missing_count = int(token_counts.sum()) * len(layer_ids) - row_count
    if missing_count > max(2**20, 16 * row_count):
        raise InputError(f"only {row_count:,} routes for {len(layer_ids):,} layers; check the layer numbers")
    routes = np.full((token_counts.sum(), len(layer_ids), ids.shape[1]), -1, np.int16)
    token_indices = compute_offsets(token_counts)[step_indices] + indices_in_step
    routes[token_indices, layer_indices] = parse_integers(ids, "expert id", -1, options.max_expert_id)
    trace = Trace.from_topk(
        routes,
        None if row_steps is None else np.repeat(step_ids, token_counts),
        experts=options.expert_count,
        layer_ids=layer_ids,
        phases=phases,
        keep_dummy=options.keep_dummy,
    )
    if missing_count:
        trace = trace.add_notes(
            f"Warning: the layers differ in token count ({missing_count:,} routes are missing); "
            "the file may be truncated."
        )
    return trace
