"""Cross-validate the time model on published measurements, against a roofline fitted to each set.

    python -m benchmarks.time_model KERNELS.csv... [--fixed-tiles FILE] [--rows FILE] [--plot FILE]

The table is that of `estimate` with `duration_us` and `source`. A set is a chip, a source and an op.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd
import tomli_w
from scipy.optimize import least_squares

from moe_runner.chips.chip import PRESET_DIRECTORY, load_chip
from moe_runner.chips.constants import Timing
from moe_runner.timing import fitting
from moe_runner.timing.operations import COLD_WEIGHT_SET_COUNT, Operation, estimate_operation_times
from moe_runner.timing.shapes import (
    MODE_OF_DTYPE,
    OPERATION_COLUMNS,
    open_operation_table,
    read_durations,
    read_operations,
)

SET_COLUMNS = ["chip", "source", "op"]
CHIP_FITS = {
    "910b2": (None, Timing._fields),
    "950pr": (None, Timing._fields),
    "910b1": ("910b2", ("cube_efficiency", "stall", "wide_hbm_efficiency", "grouped_launch_us")),
    "a3": ("910b2", ("wide_hbm_efficiency",)),
    "950dt": (
        "950pr",
        ("dense_launch_us", "grouped_launch_us", "stall", "float_hbm_efficiency", "load_efficiency"),
    ),
}
"""Chip -> (the chip that gives its other constants, the constants to fit). Few rows determine few.

No fit starts from a preset, which was fitted to all rows.
"""
FIXED_TILE_PRESETS = {"910B-20c": "910b3", "910B1": "910b1", "A3-24c": "a3", "950": "950pr"}
"""The preset for each chip name in the table of kernels with published tiles."""


def read_measurements(path):
    table = open_operation_table(path, ("chip", "source", "duration_us", *OPERATION_COLUMNS))
    rows = pd.DataFrame({column: table.read_strings(column) for column in SET_COLUMNS})
    chips = {name: load_chip(name) for name in set(rows.chip)}
    rows["operation"] = read_operations(table, [chips[name] for name in rows.chip])
    rows["grouped"] = [operation.is_grouped for operation in rows.operation]
    return rows.assign(measured_us=read_durations(table))


def fit_chips(rows):
    chips = {}
    for name, (base_name, constant_names) in CHIP_FITS.items():
        base_timing = chips[base_name].timing if base_name else Timing()
        initial_values = {constant: Timing._field_defaults[constant] for constant in constant_names}
        chip = replace(load_chip(name), timing=base_timing._replace(**initial_values))
        chip_rows = rows[rows.chip == name]
        if len(chip_rows):
            measured_us = chip_rows.measured_us.to_numpy()
            chip = fitting.fit_chip(chip, list(chip_rows.operation), measured_us, constant_names)
        chips[name] = chip
    return chips


def compute_peak_times(chip, operation):
    """Microseconds at peak rates of the arithmetic, of its HBM traffic, and of a preceding quantization."""
    m, n, k = sum(operation.group_sizes), operation.n, operation.k
    element_bytes = operation.mode.activation_bits / 8
    if operation.op == "expert_mlp":
        weight_bytes = 3 * n * k * element_bytes
        output_bytes = 2 * m * k
        has_quantization = element_bytes < 2
    else:
        weight_bytes = n * k * element_bytes
        output_bytes = m * n * (0.5 if operation.op == "matmul_swiglu" else 2)
        has_quantization = operation.op == "quantize_matmul"
    active_expert_count = np.count_nonzero(operation.group_sizes)
    traffic_bytes = active_expert_count * weight_bytes + m * k * element_bytes + output_bytes
    quantization_bytes = m * k * (2 + element_bytes) if has_quantization else 0
    hbm_bytes_per_us = 1e3 * chip.hbm_gbps
    compute_us = m * weight_bytes / (8192 * chip.cube_cores * chip.clock_mhz)
    return compute_us, traffic_bytes / hbm_bytes_per_us, quantization_bytes / hbm_bytes_per_us


def evaluate_roofline(parameters, peak_times):
    """Microseconds [rows] from `compute_peak_times` of each row."""
    compute_efficiency, hbm_efficiency, launch_cost_us = parameters
    compute_us, hbm_us, quantization_us = np.transpose(peak_times)
    matmul_us = np.maximum(compute_us / compute_efficiency, hbm_us / hbm_efficiency)
    return matmul_us + quantization_us / hbm_efficiency + launch_cost_us


def predict_roofline_times(chip, train_rows, test_rows):
    """Microseconds of `test_rows` under a roofline fitted to `train_rows` by absolute log error."""
    train_peak_times = np.array([compute_peak_times(chip, operation) for operation in train_rows.operation])
    test_peak_times = np.array([compute_peak_times(chip, operation) for operation in test_rows.operation])
    measured_us = train_rows.measured_us.to_numpy()
    solutions = [
        least_squares(
            lambda parameters: np.log(evaluate_roofline(parameters, train_peak_times) / measured_us),
            initial_parameters,
            bounds=([0.1, 0.1, 0], [1, 1, 200]),
            loss="soft_l1",
            f_scale=0.01,
        )
        for initial_parameters in ([0.8, 0.8, 5], [0.4, 0.8, 20])
    ]
    best_solution = min(solutions, key=lambda solution: solution.cost)
    return evaluate_roofline(best_solution.x, test_peak_times)


def cross_validate(rows):
    """Add `model_us` and `roofline_us`, each from a fit that excludes the row's (n, k) on every chip."""
    fold_indices = fitting.assign_shape_folds(list(rows.operation))
    rows = rows.assign(fold=fold_indices, model_us=np.nan, roofline_us=np.nan)
    for fold, test_rows in rows.groupby("fold"):
        train_rows = rows[rows.fold != fold]
        chips = fit_chips(train_rows)
        train_sets = train_rows.groupby(SET_COLUMNS)
        for (chip_name, source, op), test_set in test_rows.groupby(SET_COLUMNS):
            chip = chips[chip_name]
            set_key = (chip_name, source, op)
            train_set = (
                train_sets.get_group(set_key)
                if set_key in train_sets.groups
                else train_rows[train_rows.chip == chip_name]
            )
            rows.loc[test_set.index, "model_us"] = estimate_operation_times(chip, list(test_set.operation))
            rows.loc[test_set.index, "roofline_us"] = predict_roofline_times(chip, train_set, test_set)
    return rows


def compute_errors(rows, column):
    """Median and p90 error in percent of the predictions in `column`."""
    return fitting.compute_error_percentiles(rows[column].to_numpy(), rows.measured_us.to_numpy())


def summarize_errors(rows, by):
    """Errors of the model and the roofline, for each group of `rows.groupby(by)`."""
    summaries = {
        key: (len(group), *compute_errors(group, "model_us"), *compute_errors(group, "roofline_us"))
        for key, group in rows.groupby(by)
    }
    columns = ["rows", "median", "p90", "roofline_median", "roofline_p90"]
    return pd.DataFrame.from_dict(summaries, orient="index", columns=columns)


def summarize_fixed_tile_ratios(path):
    """Predicted / measured time of dense kernels whose tile is published. No fit uses them."""
    rows = pd.read_csv(path)
    rows = rows[rows.dtype.isin(list(MODE_OF_DTYPE))]
    ratios = []
    for row in rows.itertuples():
        notes = dict(note.split("=") for note in row.notes.split(";"))
        tile_m, tile_n = map(int, notes["tile"].split("x")[:2])
        operation = Operation(
            op="matmul",
            mode=MODE_OF_DTYPE[row.dtype],
            group_sizes=(int(row.m_total),),
            n=row.n,
            k=row.k,
            out_format=notes["out"],
            weight_set_count=COLD_WEIGHT_SET_COUNT,
            tile=(tile_m, tile_n),
        )
        [predicted_us] = estimate_operation_times(load_chip(FIXED_TILE_PRESETS[row.chip]), [operation])
        ratios.append(predicted_us / row.duration_us)
    groups = rows.assign(ratio=ratios).groupby(["source", "chip", "dtype"])
    return groups.ratio.agg(["size", "min", "median", "max"]).round(2)


def summarize_chip_validation(chip_rows):
    """The `validation` entries of a preset, from its cross-validated rows."""
    return fitting.summarize_errors_by_kind(
        list(chip_rows.operation), chip_rows.model_us.to_numpy(), chip_rows.measured_us.to_numpy()
    )


def write_presets(rows):
    """Replace the fitted section of each measured chip's preset, and keep its published specifications."""
    marker = "\n# Fitted"
    for name, chip in fit_chips(rows).items():
        chip_rows = rows[rows.chip == name]
        path = PRESET_DIRECTORY / f"{name}.toml"
        specifications, _, _ = path.read_text().partition(marker)
        comment = f"{marker} to {len(chip_rows)} published measurements by benchmarks/time_model.py.\n"
        fitted_values = {
            "fitted_on": name,
            "timing": chip.timing._asdict(),
            "validation": [entry._asdict() for entry in summarize_chip_validation(chip_rows)],
        }
        path.write_text(specifications + comment + tomli_w.dumps(fitted_values))


def write_predictions(rows, path):
    shapes = pd.DataFrame(
        {"quant": operation.mode.name, "m": sum(operation.group_sizes), "n": operation.n, "k": operation.k}
        for operation in rows.operation
    )
    rows.drop(columns="operation").join(shapes).to_csv(path)


def plot_predictions(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.1), layout="constrained")
    limits_us = np.array([2, 2e4])
    for axes, (name, chip_rows) in zip(
        figure.subplots(1, len(CHIP_FITS), sharey=True), rows.groupby("chip"), strict=True
    ):
        axes.fill_between(limits_us, 0.8 * limits_us, 1.2 * limits_us, color="0.85", label="within 20%")
        for is_grouped, label, marker_size in (False, "dense", 5), (True, "grouped", 14):
            points = chip_rows[chip_rows.grouped == is_grouped]
            axes.scatter(
                points.measured_us, points.model_us, s=marker_size, linewidths=0, alpha=0.8, label=label
            )
        median, p90 = compute_errors(chip_rows, "model_us")
        axes.set(xscale="log", yscale="log", xlim=limits_us, ylim=limits_us, xlabel="measured (us)")
        axes.set_title(f"{name}: median {median}%, p90 {p90}%", fontsize=10)
    figure.axes[0].set_ylabel("predicted, shape left out (us)")
    figure.axes[0].legend(loc="upper left")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measured", nargs="+")
    parser.add_argument("--fixed-tiles", help="also check the presets on these kernels with published tiles")
    parser.add_argument("--rows", help="write every row's predictions to this CSV file")
    parser.add_argument("--plot", help="write predicted against measured times to this image")
    parser.add_argument("--write-presets", action="store_true", help="refit the package's chip files")
    args = parser.parse_args()
    rows = cross_validate(pd.concat(map(read_measurements, args.measured), ignore_index=True))
    for by in (lambda _: "all"), "grouped", "chip", SET_COLUMNS:
        print(summarize_errors(rows, by).to_string(), end="\n\n")
    if args.fixed_tiles:
        print(summarize_fixed_tile_ratios(args.fixed_tiles))
    if args.rows:
        write_predictions(rows, args.rows)
    if args.plot:
        plot_predictions(rows, args.plot)
    if args.write_presets:
        write_presets(rows)


if __name__ == "__main__":
    main()
