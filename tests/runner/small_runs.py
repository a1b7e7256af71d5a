"""Small seeded traces for the tests of replay and reports."""

import json

import numpy as np

from moe_workloads.models import Model
from moe_workloads.traces.trace import Trace

TINY_MODEL = Model(
    name="tiny",
    experts=8,
    top_k=2,
    hidden=256,
    expert_width=128,
    layers=4,
    moe_layers=(1, 2, 3),
    shared_width=128,
    kv_heads=2,
    kv_dim=32,
)


def select_chip(quant):
    """A chip that has this mode."""
    return "910b2" if quant == "w4a8" else "950pr"


def make_tiny_trace(steps=10, seed=0, hot=5, phases=("prefill", "decode")):
    """A trace of `TINY_MODEL`: one step of 90 tokens, then steps of 12. Expert `hot` has the highest load."""
    rng = np.random.default_rng(seed)
    weights = np.where(np.arange(8) == hot, 30.0, 1.0)
    counts = np.zeros((steps, 3, 8), int)
    for step, layer in np.ndindex(steps, 3):
        for _ in range(12 if step else 90):
            counts[step, layer, rng.choice(8, 2, replace=False, p=weights / weights.sum())] += 1
    step_phases = [phases[0]] + [phases[1]] * (steps - 1)
    return Trace.from_counts(
        counts, step_ids=10 * np.arange(steps), layer_ids=[1, 2, 3], phases=step_phases, requests=6
    )


def write_tiny_replay_inputs(directory, counts):
    """Write `counts` [steps, layers, 4] and a two-layer model with top-1 routing -> CLI arguments."""
    config = {
        "num_experts": 4,
        "num_experts_per_tok": 1,
        "hidden_size": 256,
        "moe_intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    (directory / "four.json").write_text(json.dumps(config))
    rows = [f"{step},{layer},{expert},{count}" for (step, layer, expert), count in np.ndenumerate(counts)]
    (directory / "trace.csv").write_text("\n".join(["step,layer,expert,tokens", *rows]))
    return directory / "trace.csv", "--model", directory / "four.json"
