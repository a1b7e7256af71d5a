import numpy as np

from moe_runner.execution.operands import generate_input_rows


def generate_row(seed):
    return generate_input_rows(row_length=8, seed=seed, layer=0, steps=0, experts=0, rows=[0]).tolist()


def test_input_rows_do_not_depend_on_seed_type():
    assert generate_row(np.uint64(2**62 + 1)) == generate_row(2**62 + 1)


def test_input_rows_depend_on_lowest_bit_of_large_seed():
    assert generate_row(2**62 + 1) != generate_row(2**62)
