"""`moe-runner record`."""

from pathlib import Path
from typing import Annotated

import typer

from moe_runner import console
from moe_runner.cli import trace_options


def run_command(
    hf_model: Annotated[str, typer.Argument(help="A Hugging Face model's name, or its directory.")],
    prompts: Annotated[Path, typer.Option(help="Text with one prompt per line, or JSON Lines.")],
    out: trace_options.TraceOutputPath,
    decode_steps: Annotated[int, typer.Option(help="Maximum decode steps after each prefill.")] = 32,
    requests: Annotated[int, typer.Option(help="Prompts per batch.")] = 32,
    temperature: Annotated[float, typer.Option(help="Sampling temperature; 0 for greedy decoding.")] = 0.0,
    chat: Annotated[bool, typer.Option(help="Apply the model's chat template, if it has one.")] = True,
    device: Annotated[str, typer.Option(help="A torch device.")] = "cpu",
    dtype: Annotated[str, typer.Option(help="auto (as stored), float32, bfloat16 or float16.")] = "auto",
    seed: trace_options.Seed = 0,
    force: trace_options.Force = False,
) -> None:
    """Run a Hugging Face MoE model on prompts and save its routing trace."""
    from moe_workloads.generation.recording import record

    with console.show_progress("Recording", 1) as advance:
        trace = record(
            hf_model,
            prompts,
            out=out,
            decode_steps=decode_steps,
            requests=requests,
            temperature=temperature,
            chat=chat,
            device=device,
            dtype=dtype,
            seed=seed,
            force=force,
            advance=advance,
        )
    for note in (*trace.notes, f"Wrote {out}: {trace.size_description}."):
        console.print_note(note)
