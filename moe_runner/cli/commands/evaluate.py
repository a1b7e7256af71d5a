"""`moe-runner evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from moe_runner.cli import trace_options
from moe_runner.console import escape_control_characters, print_json, print_note


def run_command(
    checkpoint: Annotated[str, typer.Argument(help="A Hugging Face model's name, or its directory.")],
    prompts: Annotated[Path, typer.Option(help="Text with one prompt per line, or JSON Lines.")],
    quant: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="The modes to compare. By default all.")
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="The MoE layers to quantize, such as 0,4-7. By default all."),
    ] = None,
    ep: Annotated[
        int | None, typer.Option(help="Devices. By default the largest divisor of the expert count up to 8.")
    ] = None,
    chip: Annotated[
        str | None,
        typer.Option(help="A preset or a TOML file. By default 950pr, or 910b2 for a mode that it lacks."),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat/--no-chat", help="Apply the model's chat template to text prompts.")
    ] = False,
    actors: Annotated[int | None, typer.Option(help="Ray actors. By default one for each cube core.")] = None,
    address: Annotated[
        str | None,
        typer.Option(help="Join this Ray cluster. Every node needs the checkpoint at the same path."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The routing trace to write. By default a new file under ./runs.")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write charts to this self-contained page.")] = None,
    force: trace_options.Force = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Run a checkpoint's experts on the emulated cores, and measure the error of each quantization mode."""
    from moe_runner.api.evaluate import evaluate
    from moe_runner.runs.directory import generate_run_path

    out = out or generate_run_path().with_suffix(".parquet")
    evaluation = evaluate(
        checkpoint,
        prompts,
        quant=quant,
        layers=layers,
        ep=ep,
        chip=chip,
        chat=chat,
        actors=actors,
        address=address,
        out=out,
        html=html,
        force=force,
    )
    if as_json:
        print_json(evaluation.summary | {"out": str(out)})
    else:
        print(escape_control_characters(repr(evaluation)))
    for note in (*evaluation.notes, f"Saved the routing in {out}."):
        print_note(note)
