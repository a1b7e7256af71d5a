"""Statistics that show whether an array [steps or tokens, layers, experts or top_k] is in that order."""

import numpy as np

from moe_common.arrays import SignedIntArray

SAMPLE_SIZE = 64
"""Steps and layers from which `compute_similarity_score` is estimated."""

_ID_BIN_COUNT = 512


def count_equal_totals(totals: SignedIntArray) -> int | None:
    """How many of `totals` [steps, layers] repeat that of another layer of the step; None if they differ.

    Empty layers are ignored. The last of 3 or more layers may differ, as a draft layer does, and so may a
    tenth of the steps.
    """
    equal_counts = []
    for layer_totals in [totals, totals[:, :-1]] if totals.shape[1] > 2 else [totals]:
        is_used = layer_totals > 0
        is_equal = ((layer_totals == layer_totals.max(axis=1, keepdims=True)) | ~is_used).all(axis=1)
        repeat_counts = (is_used.sum(axis=1) - 1).clip(min=0)
        if repeat_counts[is_equal].sum() >= 0.9 * repeat_counts.sum():
            equal_counts.append(int(repeat_counts[is_equal].sum()))
    return max(equal_counts, default=None)


def has_wide_spread(totals: SignedIntArray) -> bool:
    """Whether most steps of `totals` [steps, layers] vary by more than dropped tokens explain."""
    highest = totals.max(axis=1, keepdims=True)
    return bool(((totals > 0) & (2 * totals < highest)).any(axis=1).mean() > 0.5)


def compute_duplicate_fraction(array: SignedIntArray) -> float:
    """The fraction of nonzero rows that contain a value twice, which the ids of one token never do."""
    rows = array.reshape(-1, array.shape[-1])[:65536]
    rows = np.sort(rows[rows.any(axis=1)], axis=1)
    has_duplicate = ((rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] >= 0)).any(axis=1)
    return float(has_duplicate.sum() / max(len(rows), 1))


def estimate_duplicate_count(array: SignedIntArray) -> float:
    """The number of equal pairs that the rows of `array` would contain if its values were independent."""
    _, value_counts = np.unique(array[array >= 0], return_counts=True)
    match_probability = np.square(value_counts / max(value_counts.sum(), 1)).sum()
    return float(array.size * (array.shape[-1] - 1) / 2 * match_probability)


def compute_similarity_score(sample: SignedIntArray, kind: str) -> float:
    """By how many standard errors adjacent layers are more correlated than adjacent steps or tokens.

    A layer keeps its popular experts from step to step, and different layers have unrelated ones, so the
    score of the correct axis order is not positive.
    """
    if kind == "ids":
        bins = sample.clip(min=0) % _ID_BIN_COUNT
        loads = np.zeros((*sample.shape[:2], int(bins.max()) + 1))
        np.put_along_axis(loads, bins, 1, axis=2)
        loads[sample.max(axis=2) <= 0] = 0  # padding and dense layers
    else:
        loads = sample[..., :_ID_BIN_COUNT].astype(np.float64)
    loads -= loads.mean(axis=2, keepdims=True)
    norms = np.linalg.norm(loads, axis=2, keepdims=True)
    loads /= np.where(norms > 0, norms, np.nan)
    difference = variance = 0.0
    for sign, products in ((1, loads[:, 1:] * loads[:, :-1]), (-1, loads[1:] * loads[:-1])):
        correlations = products.sum(axis=2)
        correlations = correlations[~np.isnan(correlations)]
        if correlations.size:
            difference += sign * correlations.mean()
            variance += 1 / (correlations.size * (loads.shape[2] - 1))
    return float(difference / np.sqrt(variance)) if variance else 0.0
