"""Options of the commands that take traces.

Commands name these parameters as `load_trace` does, and forward them as keywords.
"""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

_HELP_PANEL = "Reading the trace"
_ENCODING_HELP = "Encoding of text files, such as utf-16 or gbk. By default UTF-8."
_TRACES_ARGUMENT = typer.Argument(
    metavar="TRACE...", help="Trace files, or a directory of them.", show_default=False
)
_MODEL_OPTION = typer.Option(
    "--model", help="A preset such as deepseek-v3 or qwen3-30b-a3b, a config.json or a TOML file."
)

Command = Callable[..., None]
Traces = Annotated[list[Path], _TRACES_ARGUMENT]
OptionalTraces = Annotated[list[Path] | None, _TRACES_ARGUMENT]
ModelName = Annotated[str, _MODEL_OPTION]
OptionalModelName = Annotated[str | None, _MODEL_OPTION]
Seed = Annotated[int, typer.Option("--seed", min=0, help="Seed for all random sampling.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Encoding = Annotated[str | None, typer.Option(help=_ENCODING_HELP)]
TraceOutputPath = Annotated[
    Path, typer.Option("--out", help="The trace to write: .csv, .csv.gz or .parquet.")
]
Batch = Annotated[
    int | None,
    typer.Option(
        "--batch",
        metavar="TOKENS",
        help="Tokens per step: required for a trace without steps; resamples any other trace.",
        rich_help_panel=_HELP_PANEL,
    ),
]
Steps = Annotated[
    int | None,
    typer.Option(
        "--steps",
        help="Use only the first N steps; from a summed table, sample N (default 32).",
        rich_help_panel=_HELP_PANEL,
    ),
]


def make_keyword_option(
    name: str, value_type: Any, default: Any, panel: str, **option: Any
) -> inspect.Parameter:
    flag = "--" + name.replace("_", "-")
    if value_type == bool | None:
        flag += f"/--no-{flag[2:]}"
    annotation = Annotated[value_type, typer.Option(flag, rich_help_panel=panel, **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def add_keyword_options(*options: inspect.Parameter) -> Callable[[Command], Command]:
    """A decorator that declares `options` to typer, in place of the command's `**` parameter."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        command.__signature__ = signature.replace(parameters=[*parameters, *options])  # type: ignore[attr-defined]
        return command

    return decorate


_make_format_option = partial(make_keyword_option, panel=_HELP_PANEL)

add_format_options = add_keyword_options(
    _make_format_option(
        "kind",
        str | None,
        None,
        metavar="ids|counts",
        help="Contents of an array, if neither its name nor the model determines them.",
    ),
    _make_format_option(
        "axes",
        str | None,
        None,
        metavar="A,B,C",
        help="Axis order of an array, such as layers,steps,experts, if its shape is ambiguous.",
    ),
    _make_format_option(
        "group_list_type",
        int | None,
        None,
        metavar="0|1|2",
        help="The file contains group lists: cumulative (0), counts (1) or (expert, count) pairs (2).",
    ),
    _make_format_option(
        "duplicate_ranks",
        int | None,
        None,
        metavar="N",
        help="N ranks counted the same tokens, so counts are divided by N. 1 keeps them.",
    ),
    _make_format_option(
        "cumulative", bool | None, None, help="Whether the counts are running totals over the steps."
    ),
    _make_format_option(
        "first_layer",
        int | None,
        None,
        metavar="N",
        help="The trace's number for the model's first layer, such as 0 or 1, if it is ambiguous.",
    ),
    _make_format_option("encoding", str | None, None, help=_ENCODING_HELP),
    _make_format_option("keep_dummy", bool, False, help="Keep start-up dummy batches."),
)
"""Declares `loading.FormatOptions`."""
