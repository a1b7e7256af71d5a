"""The weighted sum of each token's expert outputs, without a [T, k, H] temporary."""

import numpy as np
from numpy.typing import NDArray

from aicore_kernels.jit import cached_jit
from moe_common.arrays import Float32Array


@cached_jit()
def accumulate_rows(
    words: NDArray[np.uint16], slot_rows: NDArray[np.int64], weights: Float32Array, totals: Float32Array
) -> None:
    """totals[t] += weights[t, j] * rows[slot_rows[t, j]] in float32, in ascending j. `totals` is [T, H].

    `words` holds the rows: bf16 [R, H], or float32 viewed as [R, 2H]. A negative row index is skipped; the
    caller checks that the others are below R.
    """
    hidden_size = totals.shape[1]
    for token in range(len(totals)):
        total = totals[token]
        for choice in range(slot_rows.shape[1]):
            if slot_rows[token, choice] < 0:
                continue
            row, weight = words[slot_rows[token, choice]], weights[token, choice]
            if len(row) == hidden_size:
                for i in range(hidden_size):
                    total[i] += weight * np.int32(row[i] << 16).view(np.float32)
            else:
                values = row.view(np.float32)
                for i in range(hidden_size):
                    total[i] += weight * values[i]
