"""The keywords that `replay`, `sweep`, `place` and `plan` have in common."""

from collections.abc import Mapping
from typing import Any, cast

from moe_runner.deployment.serving import ServingOptions
from moe_workloads.loading import FormatOptions, ReadOptions


class ScenarioOptions(ReadOptions, ServingOptions, total=False):
    """How the trace is read, and how the model is served."""


class SweepOptions(FormatOptions, ServingOptions, total=False):
    """`ScenarioOptions` without the batch, which is an axis."""

    steps: int | None
    phase: str | None


def split_options(options: Mapping[str, Any]) -> tuple[ServingOptions, ReadOptions]:
    if unknown_names := sorted(options.keys() - ScenarioOptions.__annotations__.keys()):
        raise TypeError(f"got an unexpected keyword argument {unknown_names[0]!r}")
    serving_options = {
        name: value for name, value in options.items() if name in ServingOptions.__annotations__
    }
    read_options = {name: value for name, value in options.items() if name not in serving_options}
    return cast(ServingOptions, serving_options), cast(ReadOptions, read_options)
