"""Fit the step model's constants to published measurements, and cross-validate it.

Run `python -m benchmarks.step_model [DIRECTORY]`; the default is `measured` under MOE_RUNNER_DATA.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import least_squares, lsq_linear

from benchmarks.harness import get_measured_directory
from benchmarks.step_checks import compare_breakdowns, compare_with_tensorcast
from moe_runner.chips.chip import load_chip
from moe_runner.scaling.step_table import STEP_COLUMNS, estimate_spec, estimate_spec_parts, read_step_specs
from moe_runner.scaling.steps import estimate_moe_layers
from moe_runner.timing.attention import estimate_attention_kernel
from moe_runner.timing.shapes import open_operation_table

STEP_CONSTANTS = {
    ("all servers", "overlap_efficiency"): 0.5,
    ("all servers", "attention_imbalance"): 0.1,
    ("vendor", "exposed_launch_fraction"): 0.5,
    ("vllm-ascend", "operator_gap_us"): 2.0,
    ("vllm-ascend", "extra_vector_passes"): 1.0,
    ("all chips", "index_launch_us"): 60.0,
    ("910b", "index_cycles"): 1.0,
    ("950", "index_cycles"): 1.0,
    ("910b", "mixing_cycles"): 1.0,
    ("950dt", "projection_factor"): 1.0,
}
"""(owner, constant) -> initial value. No fit starts from the presets, which were fitted to all rows."""
ATTENTION_CONSTANTS = {
    "910b2": ("attention_hbm_efficiency", "softmax_cycles"),
    "950pr": ("attention_launch_us", "attention_hbm_efficiency", "attention_cube_efficiency"),
}
"""Fitted to single kernels, and not to steps."""
MIN_EVENT_TIMED_US = 500
"""Shorter kernels that were timed with events mostly show the host's dispatch."""
REGULARIZATION_WEIGHT = 0.005
"""Residual for a change by the initial value, so that a constant that affects no row keeps it."""
ITERATION_COUNT = 2


def apply_constants(spec, values):
    chip, serving = spec.deployment.chip, spec.deployment.serving
    server, step_timing = serving.server, chip.step_timing
    for (owner, name), value in zip(STEP_CONSTANTS, values, strict=True):
        if owner in ("all servers", server.name):
            server = replace(server, **{name: value})
        elif owner in ("all chips", chip.arch, chip.name):
            step_timing = step_timing._replace(**{name: value})
    serving = replace(serving, server=server)
    deployment = replace(spec.deployment, chip=replace(chip, step_timing=step_timing), serving=serving)
    return replace(spec, deployment=deployment, batches=replace(spec.batches, serving=serving))


def estimate_moe_extremes(spec):
    """The MoE layer with every constant 0, and 1. It depends only on the overlap efficiency, and linearly."""
    specs = [apply_constants(spec, [value] * len(STEP_CONSTANTS)) for value in (0.0, 1.0)]
    return [estimate_moe_layers(spec.deployment, spec.layout, spec.batches)[0] for spec in specs]


def compute_errors(rows, values):
    """Relative errors [rows] with these values of `STEP_CONSTANTS`."""
    predicted_ms = []
    for spec, (serial, overlapped) in zip(rows.spec, rows.moe_extremes, strict=True):
        spec = apply_constants(spec, values)
        saved_us = spec.deployment.serving.server.overlap_efficiency * (serial.layer_us - overlapped.layer_us)
        parts = estimate_spec_parts(spec, serial._replace(layer_us=serial.layer_us - saved_us))
        predicted_ms.append(sum(parts.values())[0] / 1e3)
    return np.array(predicted_ms) / rows.measured_step_ms.to_numpy() - 1


def fit_constants(rows, jacobian):
    """Least squares on relative errors. The model is almost linear, so one `jacobian` suffices."""
    initial_values = values = np.array(list(STEP_CONSTANTS.values()))
    penalties = np.diag(REGULARIZATION_WEIGHT / initial_values)
    for _ in range(ITERATION_COUNT):
        targets = np.concatenate(
            [jacobian @ values - compute_errors(rows, values), penalties @ initial_values]
        )
        values = lsq_linear(
            np.concatenate([jacobian, penalties]), targets, bounds=(0, np.inf), method="bvls"
        ).x
    return values


def compute_jacobian(rows):
    values = np.array(list(STEP_CONSTANTS.values()))
    errors = compute_errors(rows, values)
    return np.stack(
        [(compute_errors(rows, values + step) - errors) / step.sum() for step in np.diag(values)], axis=1
    )


def cross_validate(rows, jacobian, folds):
    """Relative errors [rows], each from a fit without the rows of its fold."""
    errors = np.empty(len(rows))
    for fold in set(folds):
        is_test = np.asarray(folds == fold)
        errors[is_test] = compute_errors(rows[is_test], fit_constants(rows[~is_test], jacobian[~is_test]))
    return errors


def read_steps(directory):
    path = directory / "steps.csv"
    rows = pd.read_csv(path).assign(spec=read_step_specs(open_operation_table(path, STEP_COLUMNS)))
    rows["moe_extremes"] = [estimate_moe_extremes(spec) for spec in rows.spec]
    return rows


def report_steps(directory):
    rows = read_steps(directory)
    jacobian = compute_jacobian(rows)
    for (owner, name), value in zip(STEP_CONSTANTS, fit_constants(rows, jacobian), strict=True):
        print(f"{owner}: {name} = {value:.3g}")
    errors = 100 * pd.DataFrame(
        {
            "presets": [estimate_spec(spec).step_ms for spec in rows.spec] / rows.measured_step_ms - 1,
            "without the row": cross_validate(rows, jacobian, rows.id),
            "without the model": cross_validate(rows, jacobian, rows.model),
        }
    )
    print(
        rows[["id", "model", "chip", "server", "phase", "measured_step_ms"]].join(errors.round(1)).to_string()
    )
    print(errors.abs().agg(["median", "max"]).round(1).to_string())
    for columns in ["model"], ["chip", "server", "phase"]:
        print(
            errors.abs()
            .groupby([rows[name] for name in columns])
            .agg(["size", "median", "max"])
            .round(1)
            .to_string()
        )


def report_attention_kernels(directory):
    table = pd.read_csv(directory / "attention.csv").fillna({"rope_dim": 0})
    is_reliable = ~table.notes.str.contains("timing=event") | (table.duration_us > MIN_EVENT_TIMED_US)
    for chip_name, rows in table[table.op.isin(["gqa", "mha", "mla"]) & is_reliable].groupby("chip"):
        chip, names = load_chip(chip_name), ATTENTION_CONSTANTS[chip_name]
        solution = least_squares(
            lambda values, chip=chip, names=names, rows=rows: np.log(
                _compute_kernel_ratios(chip, names, values, rows)
            ),
            [
                0.5 if name.endswith("efficiency") else 0.1 if name.endswith("cycles") else 10
                for name in names
            ],
            bounds=(0.01, [1 if name.endswith("efficiency") else 100 for name in names]),
            loss="soft_l1",
            f_scale=0.05,
        )
        print(chip_name, dict(zip(names, solution.x.round(3).tolist(), strict=True)))
        errors = 100 * abs(_compute_kernel_ratios(chip, (), (), rows) - 1)
        print(
            errors.groupby([rows.op.replace("mha", "gqa"), rows.phase])
            .agg(["size", "median"])
            .round()
            .to_string()
        )


def _compute_kernel_ratios(chip, names, values, rows):
    """Modelled over measured time of the rows of `attention.csv`."""
    chip = replace(
        chip, step_timing=chip.step_timing._replace(**dict(zip(names, map(float, values), strict=True)))
    )
    visible_counts = rows.kv_tokens - rows.causal * (rows.query_tokens - 1) / 2
    score_counts = rows.batch * rows.query_tokens * rows.query_heads * visible_counts
    entry_sizes = np.where(rows.op == "mla", rows.head_dim + rows.rope_dim, 2 * rows.head_dim)
    cache_bytes = 2 * rows.batch * rows.kv_tokens * rows.kv_heads * entry_sizes
    score_flops = 2 * (2 * rows.head_dim + rows.rope_dim)
    query_bytes = rows.batch * rows.query_tokens * rows.query_heads * score_flops
    return (
        estimate_attention_kernel(chip, score_counts * score_flops, score_counts, cache_bytes + query_bytes)
        / rows.duration_us
    )


def main():
    directory = get_measured_directory()
    report_attention_kernels(directory)
    report_steps(directory)
    print(compare_breakdowns(directory).round(1).to_string(index=False))
    print(compare_with_tensorcast(directory).round(1).to_string(index=False))


if __name__ == "__main__":
    main()
