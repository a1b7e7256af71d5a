"""A finished replay: its summary, and its tables as DataFrames."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from moe_common.errors import InputError, check_choice
from moe_common.files import RUN_RECORD_FILE
from moe_runner.deployment.workload import Workload
from moe_runner.runs import detail, totals
from moe_runner.runs.directory import read_run
from moe_runner.runs.schema import TABLES
from moe_runner.runs.selection import IdFilter, PhaseFilter, Selection
from moe_runner.runs.storage import deserialize_workload
from moe_runner.timing.trace_times import TraceTimes, estimate_workload_times

_UNFILTERED_SUMMARY_KEYS = ("output_digest", "shared_digest", "what_if", "rebalance")
"""Defined only for the entire run, and None in the summary of a selection."""
_TRACE_TIMES_TABLES = ("layer_times", "devices", "cores", "vector_cores")
_LAYER_TIMES_AGGREGATORS = {"layers": totals.build_layer_table, "steps": totals.build_step_table}
_WORKLOAD_TABLE_BUILDERS = {
    "experts": totals.build_expert_table,
    "items": detail.build_work_item_table,
    "launches": detail.build_launch_table,
    "tiles": detail.build_tile_table,
}


def _make_table_property(name: str) -> property:
    return property(lambda run: run.table(name), doc=TABLES[name])


class RunData:
    """The data of a run, or of a selection from it. `api.run.Run` adds the reports."""

    def __init__(
        self,
        record: Mapping[str, Any],
        stored_tables: Mapping[str, pa.Table],
        path: Path | None = None,
        selection: Selection | None = None,
    ) -> None:
        self.record = record
        self.path = path
        self._stored_tables = stored_tables
        self._selection = selection

    @classmethod
    def read_directory(cls, path: str | Path) -> Self:
        """`path` is a run directory or its `run.json`."""
        run_directory = Path(path)
        if run_directory.name == RUN_RECORD_FILE and run_directory.is_file():
            run_directory = run_directory.parent
        return cls(*totals.add_busy_share(*read_run(run_directory)), run_directory)

    cores = _make_table_property("cores")
    vector_cores = _make_table_property("vector_cores")
    devices = _make_table_property("devices")
    layers = _make_table_property("layers")
    steps = _make_table_property("steps")
    layer_times = _make_table_property("layer_times")
    experts = _make_table_property("experts")
    items = _make_table_property("items")
    launches = _make_table_property("launches")
    tiles = _make_table_property("tiles")
    placement = _make_table_property("placement")
    executed = _make_table_property("executed")

    @property
    def name(self) -> str:
        return self.path.resolve().name if self.path else str(self.settings["model"])

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.record["settings"])

    @property
    def filters(self) -> tuple[str, ...]:
        return self._selection.filters if self._selection else ()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The metrics that `replay --json` prints."""
        if self._selection is None:
            return dict(self.record["summary"])
        executed = self.table("executed")
        return {
            **self.record["summary"],
            **totals.summarize_run(self.workload, self._trace_times),
            "executed_items": len(executed),
            "mismatches": int(executed["mismatches"].sum()),
            **dict.fromkeys(_UNFILTERED_SUMMARY_KEYS),
        }

    @property
    def notes(self) -> tuple[str, ...]:
        """Assumptions, omissions and retries."""
        return tuple(self.record["notes"])

    @cached_property
    def workload(self) -> Workload:
        try:
            return deserialize_workload(self.record, self._stored_tables)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the run in {self.path} is damaged or was edited ({error}); replay again"
            ) from None

    @property
    def selection(self) -> Selection:
        if self._selection is not None:
            return self._selection
        return Selection(pairs=self.workload.trace.recorded, devices=np.arange(self.workload.device_count))

    def select(
        self,
        step: IdFilter = None,
        layer: IdFilter = None,
        device: IdFilter = None,
        phase: PhaseFilter = None,
    ) -> Self:
        """A subset of this run, whose times are estimated again: `select(step="1-10", phase="decode")`.

        `device` filters core times and counts. Layer times and imbalances remain those of all devices.
        """
        if all(value is None for value in (step, layer, device, phase)):
            return self
        selection = self.selection.apply_filters(self.workload.trace, step, layer, device, phase)
        subset = type(self)(self.record, self._stored_tables, self.path, selection)
        subset.workload = self.workload
        return subset

    def match_time_model(self, other: "RunData") -> Self:
        """This run, or if `other` has a later time model, this one estimated again as `other` was.

        It takes the serving options of `other`, and the fitted constants if its chip has the same name.
        """
        if self.record["time_model_version"] >= other.record["time_model_version"]:
            return self
        deployment, other_deployment = self.workload.deployment, other.workload.deployment
        chip = (
            other_deployment.chip if deployment.chip.name == other_deployment.chip.name else deployment.chip
        )
        serving = replace(other_deployment.serving, attention_tp=1)  # it affects no MoE layer
        estimated_run = type(self)(self.record, self._stored_tables, self.path, self.selection)
        estimated_run.workload = replace(
            self.workload, deployment=replace(deployment, chip=chip, serving=serving)
        )
        return estimated_run

    def table(self, name: str, **filters: Any) -> pd.DataFrame:
        """One of `TABLES`, as a new DataFrame. `filters` are the arguments of `select`."""
        check_choice("--table", name, TABLES)
        if filters:
            return self.select(**filters).table(name)
        if name in self._stored_tables and self._selection is None:
            return pd.DataFrame(self._stored_tables[name].to_pandas())
        if name in _TRACE_TIMES_TABLES:
            return pd.DataFrame(getattr(self._trace_times, name)).copy()
        if name in _LAYER_TIMES_AGGREGATORS:
            return _LAYER_TIMES_AGGREGATORS[name](self.table("layer_times"))
        if name in _WORKLOAD_TABLE_BUILDERS:
            return _WORKLOAD_TABLE_BUILDERS[name](self.workload, self.selection)
        if name not in self._stored_tables:
            raise InputError(f"{self.name} has no {name} table: only a run on real devices has one")
        return self._filter_stored_table(name)

    def _filter_stored_table(self, name: str) -> pd.DataFrame:
        """The selected rows of a table that cannot be estimated again."""
        frame: pd.DataFrame = self._stored_tables[name].to_pandas()
        workload = self.workload
        step_indices, layer_indices = np.nonzero(self.selection.pairs)
        period_starts = np.array([period.step_slice.start for period in workload.periods])
        selected_ids = {
            "step": workload.trace.step_ids[step_indices],
            "from_step": workload.trace.step_ids[period_starts[workload.period_indices[step_indices]]],
            "layer": workload.trace.layer_ids[layer_indices],
            "device": self.selection.devices,
        }
        masks = [frame[column].isin(ids) for column, ids in selected_ids.items() if column in frame]
        if not masks:
            raise InputError(
                f"the {name} table covers the entire run and cannot be filtered; omit the filters"
            )
        return frame[np.all(masks, axis=0)].reset_index(drop=True)

    @cached_property
    def _trace_times(self) -> TraceTimes:
        return estimate_workload_times(self.workload, self.selection.pairs, self.selection.devices)
