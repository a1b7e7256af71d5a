"""Serialization of a workload to the record and tables of a run directory."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from moe_runner.chips.chip import Chip
from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.placement import Placement, PlacementPeriod
from moe_runner.deployment.serving import UNFUSED_SERVER, Serving, ServingOptions, make_serving
from moe_runner.deployment.workload import Workload
from moe_workloads.models import Model
from moe_workloads.traces.trace import PROVENANCES, Provenance, Trace


def serialize_workload_record(workload: Workload) -> dict[str, Any]:
    """The workload's keys of `run.json`. `deserialize_workload` also needs the settings and the tables."""
    trace = workload.trace
    requests = np.zeros(0) if trace.requests is None else trace.requests
    metadata = (trace.step_ids, trace.layer_ids, trace.recorded, requests, np.array(trace.counts.shape))
    return {
        "model": asdict(workload.deployment.model),
        "chip": workload.deployment.chip.to_dict(),
        "fingerprints": {
            "counts": _hash_arrays(trace.counts, *metadata),
            "placement": _hash_arrays(*(period.placement.experts for period in workload.periods)),
        },
    }


def serialize_workload_tables(workload: Workload) -> dict[str, pa.Table]:
    trace, periods = workload.trace, workload.periods
    first_step_ids = trace.step_ids[[period.step_slice.start for period in periods]]
    slot_experts = np.array([period.placement.experts for period in periods], np.int32)
    period_indices, layer_indices, devices, slots = np.indices(slot_experts.shape, np.int32).reshape(4, -1)
    placement = {
        "from_step": first_step_ids[period_indices],
        "layer": trace.layer_ids[layer_indices],
        "device": devices,
        "slot": slots,
        "expert": slot_experts.ravel(),
    }
    rebalances = {
        "step": first_step_ids[1:],
        "moved_experts": np.array([period.moved_expert_count for period in periods[1:]], np.int64),
        "move_us": np.array([period.move_us for period in periods[1:]], np.float64),
    }
    return {
        "counts": _serialize_trace(trace),
        "placement": pa.table(placement),
        "rebalances": pa.table(rebalances),
    }


def deserialize_workload(record: Mapping[str, Any], tables: Mapping[str, pa.Table]) -> Workload:
    settings = record["settings"]
    trace = replace(_deserialize_trace(tables["counts"]), provenance=read_provenance(record))
    model = Model.from_dict(record["model"])
    options = {name: settings[name] for name in ("quant", "capacity", "tile", "scheduler", "kv_layout")}
    deployment = make_deployment(
        model, Chip.from_dict(record["chip"]), **options, serving=_deserialize_serving(settings)
    )
    return Workload(
        trace, deployment, _deserialize_periods(trace, settings, tables), settings["replica_rule"]
    )


def read_provenance(record: Mapping[str, Any]) -> Provenance:
    """The provenance of a run's steps. If the summary lacks it, only the notes can show generated steps."""
    stored_provenance = record["summary"].get("provenance")
    if stored_provenance in PROVENANCES:
        return cast(Provenance, stored_provenance)
    if any(str(note).startswith("Synthetic routing") for note in record["notes"]):
        return "synthetic"
    return "sampled" if any(str(note).startswith("Sampled ") for note in record["notes"]) else "unknown"


def _serialize_trace(trace: Trace) -> pa.Table:
    # A list for each step and layer is written several times as fast as a row for each expert.
    columns = {
        "step": trace.step_ids.repeat(trace.layers),
        "layer": np.tile(trace.layer_ids, trace.steps),
        "phase": pa.array(trace.phases.tolist()).take(np.arange(trace.steps).repeat(trace.layers)),
        "recorded": trace.recorded.ravel(),
        "tokens": pa.FixedSizeListArray.from_arrays(trace.counts.ravel(), trace.experts),
    }
    if trace.requests is not None:
        columns["requests"] = trace.requests.repeat(trace.layers)
    return pa.table(columns)


def _deserialize_trace(table: pa.Table) -> Trace:
    layer_ids = np.unique(table["layer"].to_numpy())
    layer_count = len(layer_ids)
    step_count = len(table) // layer_count
    step_rows = table.drop_columns("tokens").take(np.arange(0, len(table), layer_count))
    return Trace(
        counts=table["tokens"].combine_chunks().flatten().to_numpy().reshape(step_count, layer_count, -1),
        step_ids=step_rows["step"].to_numpy(),
        layer_ids=layer_ids,
        phases=np.array(step_rows["phase"].to_pylist(), np.str_),
        requests=step_rows["requests"].to_numpy() if "requests" in table.column_names else None,
        recorded=table["recorded"].to_numpy().reshape(step_count, layer_count),
    )


def _deserialize_periods(
    trace: Trace, settings: Mapping[str, Any], tables: Mapping[str, pa.Table]
) -> list[PlacementPeriod]:
    rebalances = tables["rebalances"].to_pylist()
    step_index_by_id = {step_id: index for index, step_id in enumerate(trace.step_ids.tolist())}
    step_bounds = [0, *(step_index_by_id[rebalance["step"]] for rebalance in rebalances), trace.steps]
    slot_experts = tables["placement"]["expert"].to_numpy().astype(np.int64)
    slot_experts = slot_experts.reshape(len(rebalances) + 1, trace.layers, settings["ep"], -1)
    periods = [
        PlacementPeriod(slice(start, stop), Placement(period_experts, settings["placement"]))
        for (start, stop), period_experts in zip(pairwise(step_bounds), slot_experts, strict=True)
    ]
    for index, rebalance in enumerate(rebalances, start=1):
        periods[index] = replace(
            periods[index], moved_expert_count=rebalance["moved_experts"], move_us=rebalance["move_us"]
        )
    return periods


def _deserialize_serving(settings: Mapping[str, Any]) -> Serving:
    if "server" not in settings:  # version 1 of the time model
        return Serving(UNFUSED_SERVER)
    return make_serving(**{name: settings[name] for name in ServingOptions.__annotations__})


def _hash_arrays(*arrays: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
