"""Fit a chip's constants to measured times, and cross-validate the fit on held-out shapes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from scipy.optimize import least_squares

from moe_common.arrays import FloatArray, IntArray
from moe_common.errors import InputError
from moe_runner.chips.chip import Chip, Validation
from moe_runner.chips.constants import TIMING_BOUNDS, Timing
from moe_runner.timing.operations import Operation, ScheduledOperations, estimate_operation_times

FOLD_COUNT = 5
SOFT_L1_SCALE = 0.05
"""The loss is linear in relative errors well above this, so that outliers do not dominate the fit."""
REGULARIZATION_WEIGHT = 0.02
"""Residual per unit of log(constant / initial value), so that unmeasured constants do not change."""
FULL_WEIGHT_MEASUREMENTS = 20
"""Each measurement of a kind with more than these has less weight, or dense matmuls would dominate."""


def fit_chip(
    initial_chip: Chip,
    operations: Sequence[Operation],
    measured_us: FloatArray,
    constant_names: Sequence[str] = Timing._fields,
) -> Chip:
    """`initial_chip` with the named constants fitted to `measured_us` [operations], in log space."""
    scheduled = ScheduledOperations.from_operations(initial_chip, operations)
    lower_bounds, upper_bounds = np.transpose([TIMING_BOUNDS[name] for name in constant_names])
    log_lower_bounds, log_upper_bounds = np.log([lower_bounds, upper_bounds])
    initial_log_values = np.log([getattr(initial_chip.timing, name) for name in constant_names])
    measurement_weights = _compute_measurement_weights(operations)

    def build_chip(log_values: FloatArray) -> Chip:
        values = np.clip(np.exp(log_values), lower_bounds, upper_bounds).tolist()
        constants = dict(zip(constant_names, values, strict=True))
        return replace(initial_chip, timing=initial_chip.timing._replace(**constants))

    def compute_residuals(log_values: FloatArray) -> FloatArray:
        errors = scheduled.estimate_durations(build_chip(log_values)) / measured_us - 1
        if not np.isfinite(errors).all():
            row_index = np.argmin(np.isfinite(errors))
            raise InputError(
                f"the relative error for duration_us {measured_us[row_index]} is not finite; "
                f"check that duration and the specifications of chip {initial_chip.name}"
            )
        soft_l1_errors = errors * np.sqrt(2 / (1 + np.sqrt(1 + (errors / SOFT_L1_SCALE) ** 2)))
        penalties = REGULARIZATION_WEIGHT * (log_values - initial_log_values)
        return np.concatenate([measurement_weights * soft_l1_errors, penalties])

    feasible_start = np.clip(initial_log_values, log_lower_bounds + 1e-3, log_upper_bounds - 1e-3)
    solution = least_squares(
        compute_residuals, feasible_start, bounds=(log_lower_bounds, log_upper_bounds), ftol=1e-4, max_nfev=40
    )
    rounded_values = [float(f"{value:.4g}") for value in build_chip(solution.x).timing]
    return replace(initial_chip, timing=Timing._make(rounded_values))


def _compute_measurement_weights(operations: Sequence[Operation]) -> FloatArray:
    """The weight of each measurement's residual, [operations]."""
    kinds = [(*operation.kind, operation.weight_set_count > 0) for operation in operations]
    measurement_counts = Counter(kinds)
    return np.array([min(1.0, FULL_WEIGHT_MEASUREMENTS / measurement_counts[kind]) ** 0.25 for kind in kinds])


def assign_shape_folds(operations: Sequence[Operation], fold_count: int = FOLD_COUNT) -> IntArray:
    """Fold indices [operations]. All operations of one (n, k) are in the same fold."""
    shapes = [(operation.n, operation.k) for operation in operations]
    distinct_shapes, shape_indices = np.unique(shapes, axis=0, return_inverse=True)
    permutation = np.random.default_rng(0).permutation(len(distinct_shapes))
    return np.asarray(permutation[shape_indices.ravel()] % fold_count)


def predict_held_out_times(
    initial_chip: Chip, operations: Sequence[Operation], measured_us: FloatArray, fold_indices: IntArray
) -> FloatArray:
    """Microseconds [operations], each predicted by a fit to the other folds, or else by `initial_chip`."""
    predicted_us = np.empty(len(operations))
    for test_fold in np.unique(fold_indices):
        is_test = fold_indices == test_fold
        train_operations = list(compress(operations, ~is_test))
        test_operations = list(compress(operations, is_test))
        chip = initial_chip
        if train_operations:
            chip = fit_chip(initial_chip, train_operations, measured_us[~is_test])
        predicted_us[is_test] = estimate_operation_times(chip, test_operations)
    return predicted_us


def compute_error_percentiles(predicted_us: FloatArray, measured_us: FloatArray) -> tuple[float, float]:
    """Median and p90 of the absolute error, in percent of the measured time."""
    median, p90 = np.quantile(100 * np.abs(predicted_us / measured_us - 1), [0.5, 0.9])
    return round(float(median), 1), round(float(p90), 1)


def group_by_kind(operations: Sequence[Operation]) -> dict[tuple[str, str, bool], list[int]]:
    """The indices of the operations of each `Operation.kind`, in ascending order of kind."""
    indices_by_kind = defaultdict(list)
    for index, operation in enumerate(operations):
        indices_by_kind[operation.kind].append(index)
    return dict(sorted(indices_by_kind.items()))


def summarize_errors_by_kind(
    operations: Sequence[Operation], predicted_us: FloatArray, measured_us: FloatArray
) -> tuple[Validation, ...]:
    entries = []
    for (op, quant, is_grouped), indices in group_by_kind(operations).items():
        median, p90 = compute_error_percentiles(predicted_us[indices], measured_us[indices])
        entries.append(
            Validation(op, quant, is_grouped, rows=len(indices), median_percent=median, p90_percent=p90)
        )
    return tuple(entries)
