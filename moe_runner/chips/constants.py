"""The fitted constants of the time model: their meaning, bounds and initial values."""

from typing import NamedTuple


class Timing(NamedTuple):
    """Rates are fractions of a chip's published rates, or are in cycles, so related chips can reuse them.

    The defaults are the initial values of a fit for a chip without measurements.
    """

    dense_launch_us: float = 3.0
    """Fixed cost of a dense matmul."""
    grouped_launch_us: float = 5.0
    """Fixed cost of a grouped matmul."""
    vector_launch_us: float = 1.5
    """Fixed cost of a vector operator."""
    fused_launch_us: float = 7.0
    """Added for a fused SwiGLU, whose second phase waits behind a barrier."""
    core_start_us: float = 0.02
    """Added for each vector core that a launch uses."""
    row_us: float = 0.2
    """Fixed cost of one row in a vector operator."""
    copy_us: float = 0.05
    """Fixed cost of the copies that load a tile's next 512 bytes along K."""
    cube_efficiency: float = 0.98
    """Fraction of the cube's peak."""
    load_efficiency: float = 0.8
    """Fraction of one core's peak copy rates, with 8- and 4-bit operands and for all stores."""
    wide_load_efficiency: float = 0.8
    """The same for loads of 16-bit operands, whose kernels and weight layout differ."""
    hbm_efficiency: float = 0.85
    """Fraction of the HBM's rate, with integer operands and in vector operators."""
    float_hbm_efficiency: float = 0.85
    """The same with 8- and 4-bit floats. Above 1, it offsets a `stall` that was fitted to other kernels."""
    wide_hbm_efficiency: float = 0.85
    """The same with 16-bit operands."""
    l2_usable: float = 0.7
    """Fraction of the L2 that retains data until it is reused."""
    reread_miss: float = 0.2
    """Fraction of a cold operand that its second to fourth readers fetch from HBM again."""
    spill_miss: float = 0.1
    """Fraction of repeated reads that go to HBM when one group's operands far exceed the L2."""
    write_miss: float = 0.6
    """Fraction of the output that is written back to HBM before the launch ends."""
    l2_dirty: float = 0.1
    """Fraction of a cleared L2 that a dense kernel evicts as it loads. A replay clears no cache."""
    stall: float = 0.25
    """Fraction of one of two equally long concurrent activities that is not hidden: 0 is perfect overlap."""
    unaligned_load: float = 2.0
    """Extra load time, as a multiple, of an operand whose row size is not a multiple of 32 bytes."""
    epilogue_cycles: float = 0.15
    """Cycles of a core's two vector cores to dequantize one output element."""
    vector_cycles: float = 0.15
    """Cycles of one vector core to quantize or activate one input element."""


TIMING_BOUNDS = {
    "dense_launch_us": (0.5, 30.0),
    "grouped_launch_us": (0.5, 30.0),
    "vector_launch_us": (1.0, 15.0),
    "fused_launch_us": (0.5, 30.0),
    "core_start_us": (0.001, 0.5),
    "row_us": (0.01, 1.0),
    "copy_us": (0.001, 0.5),
    "cube_efficiency": (0.5, 1.0),
    "load_efficiency": (0.2, 1.0),
    "wide_load_efficiency": (0.2, 1.0),
    "hbm_efficiency": (0.4, 1.0),
    "float_hbm_efficiency": (0.4, 1.2),
    "wide_hbm_efficiency": (0.4, 1.0),
    "l2_usable": (0.5, 1.0),
    "reread_miss": (0.001, 1.0),
    "spill_miss": (0.001, 1.0),
    "write_miss": (0.05, 1.0),
    "l2_dirty": (0.001, 1.0),
    "stall": (0.001, 1.0),
    "unaligned_load": (0.01, 20.0),
    "epilogue_cycles": (0.01, 1.0),
    "vector_cycles": (0.01, 1.0),
}


class StepTiming(NamedTuple):
    """The constants of the operators around the experts. Cycles are those of one cube core or vector core."""

    attention_launch_us: float
    """Fixed cost of an attention kernel."""
    attention_hbm_efficiency: float
    """Fraction of the HBM's rate at which it reads the cache."""
    attention_cube_efficiency: float
    """Fraction of the cube's 16-bit peak."""
    softmax_cycles: float
    """For each attention score."""
    gather_cycles: float
    """For each cache entry that sparse attention gathers for a query."""
    index_launch_us: float
    """Fixed cost of an indexer, with the small operators that prepare its queries and keys."""
    index_cycles: float
    """For each key that an indexer ranks for a query."""
    mixing_cycles: float
    """For each element of the streams that a hyper-connection mixes, beyond reading and writing it."""
    projection_factor: float = 1.0
    """Time of the servers' dense matmuls over that of the kernels to which `Timing` was fitted."""


# `python -m benchmarks.step_model` reproduces the fitted values; docs/accuracy.md lists their sources.
STEP_TIMINGS = {
    "910b": StepTiming(
        attention_launch_us=20.0,
        attention_hbm_efficiency=0.556,
        attention_cube_efficiency=0.9,
        softmax_cycles=0.224,
        gather_cycles=70.0,
        index_launch_us=207.0,
        index_cycles=3.36,
        mixing_cycles=5.02,
    ),
    "950": StepTiming(
        attention_launch_us=9.3,
        attention_hbm_efficiency=0.739,
        attention_cube_efficiency=0.412,
        softmax_cycles=0.0,
        gather_cycles=70.0,
        index_launch_us=207.0,
        index_cycles=0.783,
        mixing_cycles=0.0,
    ),
}
"""The defaults of each architecture."""
