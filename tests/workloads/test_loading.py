import subprocess
import sys

import numpy as np
import pytest

from moe_common.errors import InputError
from moe_workloads.example import EXAMPLE_MODEL, EXAMPLE_TRACE
from moe_workloads.loading import load_trace
from moe_workloads.traces.trace import Trace

TOTALS = np.random.default_rng(0).integers(10**9, 3 * 10**9, (24, 32))


def sample_from_totals(seed):
    return load_trace(Trace.from_counts(TOTALS), model=EXAMPLE_MODEL, batch=4096, steps=50, seed=seed)


@pytest.mark.parametrize("counts", [TOTALS, TOTALS[None]], ids=["no_step_axis", "oversized_step"])
def test_summed_trace_requires_batch(counts):
    with pytest.raises(InputError, match=r"is a sum of many steps .*--batch"):
        load_trace(Trace.from_counts(counts), model=EXAMPLE_MODEL)


def test_sampling_summed_trace_preserves_load_fractions():
    trace = sample_from_totals(seed=1)
    assert "Sampled 50 steps of 4,096 tokens (seed 1)" in trace.notes[-1]
    expected = TOTALS / TOTALS.sum(axis=1, keepdims=True)
    actual = trace.totals / (50 * 4096 * 8)
    np.testing.assert_allclose(actual, expected, rtol=0.03)


def test_seed_determines_sampled_counts():
    counts = sample_from_totals(seed=1).counts
    np.testing.assert_array_equal(sample_from_totals(seed=1).counts, counts)
    assert (sample_from_totals(seed=2).counts != counts).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "logits"}, "--kind 'logits' is unknown; choose from ids, counts"),
        ({"group_list_type": 3}, "--group-list-type 3 is unknown; choose from 0, 1, 2"),
        ({"duplicate_ranks": 0}, "--duplicate-ranks 0 is out of range"),
        ({"first_layer": 2}, "--first-layer 2 is out of range"),
        ({"batch": 8, "seed": -1}, "--seed -1 is out of range"),
    ],
)
def test_load_trace_rejects_invalid_option(arguments, message):
    with pytest.raises(InputError, match=message):
        load_trace(Trace.from_counts(TOTALS), model=EXAMPLE_MODEL, **arguments)


def test_loading_table_imports_no_heavy_dependency():
    script = """
import sys
import moe_workloads.generation.recording
import moe_workloads.generation.synthesis
from moe_workloads.loading import load_trace

load_trace(sys.argv[1])
print(*sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script, EXAMPLE_TRACE], text=True)
    imported_modules = output.split()
    forbidden_modules = {"moe_runner", "aicore_kernels", "torch", "transformers", "numba", "ray"}
    assert "moe_workloads" in imported_modules
    assert not forbidden_modules.intersection(imported_modules)
