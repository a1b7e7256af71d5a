"""The traces that the benchmarks of execution replay."""

import json
from pathlib import Path
from typing import NamedTuple

import moe_runner
from benchmarks.harness import run_command
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.traces.writing import write_trace


class ReplayCase(NamedTuple):
    model: str
    ep: int
    layer_count: int
    step_count: int | None = None
    batch: int | None = None
    """Tokens of each step, drawn with the bundled trace's skew. None is the bundled trace itself."""

    def __str__(self):
        steps = f"{self.step_count} x {self.batch:,} tokens" if self.batch else "the bundled trace"
        return f"{self.model}, EP{self.ep}, {self.layer_count} layers, {steps}"

    def write_arguments(self, directory):
        """Write the trace -> the arguments of `replay` that execute all of it."""
        trace = moe_runner.load_trace(EXAMPLE_TRACE)
        if self.batch:
            trace = moe_runner.synth(self.model, batch=self.batch, steps=self.step_count, like=trace)
        path = Path(directory, "-".join(map(str, self)) + ".parquet")
        if not path.exists():
            write_trace(trace.select_layers(slice(self.layer_count)), path)
        return [path, "--model", self.model, "--ep", self.ep, "--execute", "all"]


GRANITE = ReplayCase(EXAMPLE_MODEL, ep=8, layer_count=24)
QWEN_SHORT = ReplayCase("qwen3-30b-a3b", ep=8, layer_count=12, step_count=8, batch=64)
QWEN_LONG = QWEN_SHORT._replace(step_count=48)
DEEPSEEK_STEP = ReplayCase("deepseek-v3", ep=32, layer_count=1, step_count=1, batch=256)
DEEPSEEK_LONG = DEEPSEEK_STEP._replace(step_count=32, batch=64)


def run_replay(*arguments, samples_memory=False, **options):
    """(the command's `CommandMetrics`, its summary)"""
    metrics = run_command("replay", *arguments, "--json", samples_memory=samples_memory, **options)
    return metrics, json.loads(metrics.stdout)
