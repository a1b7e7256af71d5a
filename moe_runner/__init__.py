"""Replay MoE routing traces on Huawei Ascend AI cores.

Names are imported lazily: actors and `--help` import this package, and must not import pandas or Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_MODULE_BY_NAME = {
    "InputError": "moe_common.errors",
    "Run": "moe_runner.api.run",
    "Trace": "moe_workloads.traces.trace",
    "calibrate": "moe_runner.api.calibrate",
    "estimate": "moe_runner.timing.estimation",
    "estimate_step": "moe_runner.api.estimate_step",
    "evaluate": "moe_runner.api.evaluate",
    "inspect": "moe_runner.api.inspect",
    "load_trace": "moe_workloads.loading",
    "open_cores": "moe_runner.api.core_pool",
    "open_run": "moe_runner.api.run",
    "place": "moe_runner.api.place",
    "plan": "moe_runner.api.plan",
    "record": "moe_workloads.generation.recording",
    "replay": "moe_runner.driver",
    "report": "moe_runner.api.report",
    "schedule": "moe_runner.timing.scheduled_matmul",
    "sweep": "moe_runner.api.sweep",
    "synth": "moe_workloads.generation.synthesis",
}

if TYPE_CHECKING:
    from moe_common.errors import InputError as InputError
    from moe_runner.api.calibrate import calibrate as calibrate
    from moe_runner.api.core_pool import open_cores as open_cores
    from moe_runner.api.estimate_step import estimate_step as estimate_step
    from moe_runner.api.evaluate import evaluate as evaluate
    from moe_runner.api.inspect import inspect as inspect
    from moe_runner.api.place import place as place
    from moe_runner.api.plan import plan as plan
    from moe_runner.api.report import report as report
    from moe_runner.api.run import Run as Run
    from moe_runner.api.run import open_run as open_run
    from moe_runner.api.sweep import sweep as sweep
    from moe_runner.driver import replay as replay
    from moe_runner.timing.estimation import estimate as estimate
    from moe_runner.timing.scheduled_matmul import schedule as schedule
    from moe_workloads.generation.recording import record as record
    from moe_workloads.generation.synthesis import synth as synth
    from moe_workloads.loading import load_trace as load_trace
    from moe_workloads.traces.trace import Trace as Trace


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_BY_NAME)
