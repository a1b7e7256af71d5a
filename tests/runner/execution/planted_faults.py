"""A back end that plants one fault in each layer, as an executor runs it. Layer i gets `FAULTS[i]`."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from aicore_kernels.matmul.reference import decode_to_float64
from moe_runner.execution import pipeline
from moe_runner.execution.backends import emulator

BF16_NAN = 0x7FC0
BF16_INFINITY = 0x7F80
BF16_SIGN = 0x8000


def flip_median_cell(block):
    magnitudes = abs(decode_to_float64(block.copy(), "bf16")).ravel()
    block[np.unravel_index(np.argsort(magnitudes)[len(magnitudes) // 2], block.shape)] ^= BF16_SIGN


def swap_extreme_neighbours(block):
    values = decode_to_float64(block[0].copy(), "bf16")
    column = abs(np.diff(values)).argmax()
    block[0, [column, column + 1]] = block[0, [column + 1, column]]


BLOCK_FAULTS = {
    "NaN cell": lambda block: block[-1, -1:].fill(BF16_NAN),
    "infinite cell": lambda block: block[0, :1].fill(BF16_INFINITY),
    "zeroed tile row": lambda block: block[-1].fill(0),
    "sign flip": flip_median_cell,
    "swapped cells": swap_extreme_neighbours,
}
FAULTS = [
    None,
    *((name, operator) for name in BLOCK_FAULTS for operator in ("gate_up", "down")),
    ("sign flip", "shared_down"),
    ("swapped gate and up", "down"),
    ("doubled x scales", "gate_up"),
    ("doubled x scales", "down"),
    ("one wrong code", "gate_up"),
    ("one wrong code", "down"),
    ("one wrong cache value", "scatter_list"),
    ("tiles with another expert's weights", "down"),
]
"""(fault, the matmul whose input or output has it)"""


def create_backend(deployment, actors):
    return FaultyBackend()


class FaultyBackend(emulator.EmulatorBackend):
    def run_launches(self, actors, arena, launches, metrics):
        name, operator_name = FAULTS[launches.work_items.layer_ids[0]] or (None, None)
        target = next((launch for launch in launches.matmuls if launch.operator.name == operator_name), None)
        if target and name == "doubled x scales" and target.operands.x_scale is not None:
            target.operands.x_scale[:] *= 2
        if target and name == "one wrong code":
            target.operands.x[-1, 1] ^= 4
        if target and name == "tiles with another expert's weights":
            target.schedule.tiles["expert"] = (
                target.schedule.tiles["expert"].max() - target.schedule.tiles["expert"]
            )
        with corrupt_slices(name == "one wrong cache value"):
            mismatch_counts = super().run_launches(actors, arena, launches, metrics)
        if target and name in BLOCK_FAULTS:
            tiles = target.schedule.tiles
            tile = tiles[((tiles["m1"] - tiles["m0"]) * (tiles["n1"] - tiles["n0"])).argmax()]
            BLOCK_FAULTS[name](target.output[tile["m0"] : tile["m1"], tile["n0"] : tile["n1"]])
        if name == "swapped gate and up" and launches.appends is not None:
            swap_next_gate_and_up()
        return mismatch_counts


def swap_next_gate_and_up():
    quantize_activations = pipeline.quantize_activations

    def quantize_swapped_halves(rows, *args, **options):
        pipeline.quantize_activations = quantize_activations
        return quantize_activations(np.roll(rows, rows.shape[1] // 2, axis=1), *args, **options)

    pipeline.quantize_activations = quantize_swapped_halves


@contextmanager
def corrupt_slices(is_enabled):
    finish_appends = emulator.finish_appends

    def finish_with_wrong_value(appends, actor_slices):
        first_slices, *other_slices = actor_slices
        values = first_slices.values.copy()
        values[0, 0] ^= is_enabled
        return finish_appends(appends, [replace(first_slices, values=values), *other_slices])

    with patch.object(emulator, "finish_appends", finish_with_wrong_value):
        yield
