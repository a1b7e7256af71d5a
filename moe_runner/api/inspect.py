"""`inspect`: the size and imbalance of a trace, independent of any chip."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from moe_common.errors import InputError, check_choice
from moe_workloads.loading import ReadOptions, TraceSources, list_source_paths, load_trace
from moe_workloads.models import Model, get_model_path
from moe_workloads.traces import statistics
from moe_workloads.traces.balance import check_ep, get_default_ep
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.writing import check_trace_output_path, write_trace

if TYPE_CHECKING:
    import pandas as pd

TABLE_NAMES = ("phases", "per_layer", "hot_experts", "drift")


@dataclass(frozen=True)
class Inspection:
    trace: Trace
    summary: dict[str, Any]  # the output of `inspect --json`

    @property
    def notes(self) -> tuple[str, ...]:
        return self.trace.notes

    def table(self, name: str) -> "pd.DataFrame":
        """Return one of `TABLE_NAMES` as a DataFrame."""
        import pandas as pd

        check_choice("table", name, TABLE_NAMES)
        return pd.DataFrame(self.summary[name])


def inspect(
    sources: TraceSources,
    *,
    model: str | Path | Model | None = None,
    ep: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    force: bool = False,
    **read_options: Unpack[ReadOptions],
) -> Inspection:
    """Summarize a trace in any format. If `out` is set, also write the trace there as the native table.

    Device imbalance assumes contiguous placement over `ep` devices.
    """
    if out is not None:
        check_trace_output_path(out, force, [*list_source_paths(sources), get_model_path(model)])
    trace = load_trace(sources, model=model, seed=seed, allow_summed=True, **read_options)
    ep = get_default_ep(trace.experts) if ep is None else ep
    if not trace.experts_known and ep > 0 and trace.experts % ep:
        raise InputError(
            f"--ep {ep} does not divide the {trace.experts} experts inferred from the highest id; "
            "pass --model, or another --ep"
        )
    check_ep(trace.experts, ep)
    if trace.summed:
        trace = trace.add_notes(
            "The trace has no individual steps, so imbalance is computed on sums; a replay requires --batch."
        )
    if out is not None:
        write_trace(trace, out, force)
    return Inspection(trace, _summarize_trace(trace, ep))


def _summarize_trace(trace: Trace, ep: int) -> dict[str, Any]:
    layer_rows = statistics.summarize_layers(trace, ep)
    worst_layer = max(layer_rows, key=lambda row: row["expert_imbalance"])
    return {
        "format": trace.source,
        "provenance": trace.provenance,
        "steps": trace.steps,
        "layers": trace.layers,
        "experts": trace.experts,
        "top_k": trace.top_k,
        "ep": ep,
        **statistics.summarize_balance(trace, ep),
        "summed": trace.summed,
        "partial": trace.partial,
        "model_layers": trace.model_layers,
        "dummy_tokens": trace.dummy_tokens,
        "worst_layer": worst_layer["layer"],
        "worst_layer_imbalance": worst_layer["expert_imbalance"],
        "largest_count": int(trace.counts.max()),
        "dead_experts": sum(len(row["dead_experts"]) for row in layer_rows),
        "phases": statistics.summarize_phases(trace, ep),
        "per_layer": layer_rows,
        "hot_experts": statistics.find_hot_experts(trace),
        "drift": statistics.measure_drift(trace),
        "notes": list(trace.notes),
    }
