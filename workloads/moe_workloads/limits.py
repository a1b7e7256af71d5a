"""Size limits above which a file is assumed to be corrupt. Each is checked before memory is allocated."""

from moe_common.errors import InputError

MAX_EXPERTS = 16_384
MAX_LAYERS = 1_024
MAX_TOP_K = 64
MAX_CELLS = 2**30  # steps x layers x experts
MAX_COUNT = 10**13  # tokens of one expert, summed over a run
MAX_STEP_TOKENS = 2**22  # a larger step is treated as a sum of steps
MAX_SINGLE_STEP_ASSIGNMENTS = 2**21  # per layer; above this, an array's only step is treated as a sum
MAX_STEP_ID = 2**53  # step ids may be timestamps


def check_trace_size(
    step_count: int, layer_count: int, expert_count: int, entry_count: int | None = None
) -> None:
    """Raise if a trace exceeds a limit, or is implausibly sparse for an input of `entry_count` entries."""
    for axis, size, limit in (("layers", layer_count, MAX_LAYERS), ("experts", expert_count, MAX_EXPERTS)):
        if size > limit:
            raise InputError(f"{size:,} {axis} exceed the limit of {limit:,}; check the axis order")
    cell_count = step_count * layer_count * expert_count
    shape = f"{step_count:,} steps x {layer_count:,} layers x {expert_count:,} experts"
    if cell_count > MAX_CELLS:
        raise InputError(f"{shape} exceeds the limit of {MAX_CELLS:,} counts; use fewer steps")
    if entry_count is not None and cell_count > max(2**24, 1024 * entry_count):
        raise InputError(f"only {entry_count:,} entries for {shape}; check the step, layer and expert ids")
