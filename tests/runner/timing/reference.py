"""The time model as a plain loop over tiles. Shares no code with the compiled one."""

from typing import NamedTuple

from tests.kernels.schedule.reference import (
    ceil_div,
    schedule_reference_tiles,
    select_reference_tile_shape,
)

FORMAT_BITS = {"bf16": 16, "e2m1": 4}
"""Every other format has 8."""


class ReferenceLaunch(NamedTuple):
    time_us: float
    core_busy_us: list[float]


class ReferenceTile(NamedTuple):
    uncontended_us: float
    loaded_bytes: float
    fill_drain_us: float


def compute_overlapped_time(first_us, second_us, stall):
    return max(first_us, second_us) + stall * min(first_us, second_us) ** 2 / max(first_us, second_us)


def compute_load_slowdown(timing, row_bits):
    if row_bits % 256:
        return 1 + timing.unaligned_load
    if row_bits % 1024:
        return 1 + timing.unaligned_load / 8
    return 1


def get_operand_bits(kernel):
    return FORMAT_BITS.get(kernel.activation_format, 8)


def get_weight_bits(kernel):
    return 4 if kernel.weight_format == "int4" else FORMAT_BITS.get(kernel.weight_format, 8)


def compute_row_bytes(kernel, bits):
    scale_bytes = ceil_div(kernel.k, 32) if kernel.scaling == "mx" else 0
    return kernel.k * bits / 8 + scale_bytes


def estimate_tiles(chip, kernel, base_n, tile_shapes, output_bytes):
    """Yield a `ReferenceTile` for each (height, width)."""
    timing = chip.timing
    n, k = kernel.n, kernel.k
    bits = get_operand_bits(kernel)
    row_bytes = compute_row_bytes(kernel, get_operand_bits(kernel))
    column_bytes = compute_row_bytes(kernel, get_weight_bits(kernel))
    load_bytes_per_us = 1e3 * min(chip.core_load_gbps, chip.l2_gbps / kernel.core_count)
    load_bytes_per_us *= timing.wide_load_efficiency if bits == 16 else timing.load_efficiency
    x_slowdown = compute_load_slowdown(timing, k * bits)
    weight_slowdown = compute_load_slowdown(
        timing, (k if kernel.weight_transposed else n) * get_weight_bits(kernel)
    )
    for height, width in tile_shapes:
        cube_cycles = ceil_div(height, 16) * ceil_div(width, 16) * ceil_div(k * bits, 256)
        cube_us = cube_cycles / chip.clock_mhz / timing.cube_efficiency
        x_row_count = height * ceil_div(width, base_n)
        load_us = (
            x_row_count * x_slowdown * row_bytes + width * weight_slowdown * column_bytes
        ) / load_bytes_per_us
        load_us += timing.copy_us * row_bytes / 512
        store_us = output_bytes * height * width / (1e3 * chip.core_store_gbps * timing.load_efficiency)
        main_loop_us = max(cube_us, load_us, store_us)
        if kernel.scaling == "block":
            block_scaling_us = height * width * ceil_div(k, 128) / 64 / chip.clock_mhz
            main_loop_us = compute_overlapped_time(main_loop_us, block_scaling_us, 0.25)
        epilogue_us = 0.0
        if kernel.scaling == "channel":
            epilogue_us = height * width * timing.epilogue_cycles / chip.clock_mhz
        if output_bytes < 2:
            epilogue_us += height * width * timing.vector_cycles / 2 / chip.clock_mhz
        first_load_us = load_us * min(1, 512 / row_bytes)
        yield ReferenceTile(
            uncontended_us=compute_overlapped_time(main_loop_us, epilogue_us, timing.stall),
            loaded_bytes=x_row_count * row_bytes + width * column_bytes,
            fill_drain_us=min(1, base_n / width) * (first_load_us + store_us + epilogue_us),
        )


def estimate_hbm_time(chip, kernel, group_sizes, base_m, base_n, resident_bytes, loaded_bytes, output_bytes):
    timing = chip.timing
    active_sizes = [size for size in group_sizes if size]
    row_bytes = compute_row_bytes(kernel, get_operand_bits(kernel))
    column_bytes = compute_row_bytes(kernel, get_weight_bits(kernel))
    weight_bytes = kernel.n * column_bytes
    x_bytes = sum(group_sizes) * row_bytes
    y_bytes = output_bytes * sum(group_sizes) * kernel.n
    l2_bytes = timing.l2_usable * chip.l2_bytes

    weight_miss_rate = min(1, max(0, (resident_bytes + x_bytes + y_bytes) / l2_bytes - 1))
    weight_reads = sum(1 + timing.reread_miss * min(3, ceil_div(size, base_m) - 1) for size in active_sizes)
    hbm_bytes = weight_miss_rate * weight_bytes * weight_reads
    x_miss_rate = min(weight_miss_rate, (x_bytes + y_bytes) / l2_bytes)
    x_reads = 1 + timing.reread_miss * min(3, ceil_div(kernel.n, base_n) - 1)
    hbm_bytes += x_miss_rate * (x_bytes * x_reads + timing.write_miss * y_bytes)
    reloaded_bytes = loaded_bytes - len(active_sizes) * weight_bytes - x_bytes
    group_bytes = weight_bytes + (x_bytes + y_bytes) / len(active_sizes)
    hbm_bytes += timing.spill_miss * max(0, 1 - l2_bytes / group_bytes) * reloaded_bytes
    efficiencies = {"bf16": timing.wide_hbm_efficiency, "int8": timing.hbm_efficiency}
    efficiency = efficiencies.get(kernel.activation_format, timing.float_hbm_efficiency)
    return hbm_bytes / (1e3 * chip.hbm_gbps * efficiency)


def estimate_reference_launch(chip, kernel, group_sizes, m, resident_bytes, tiles=None, has_swiglu=False):
    """A grouped matmul with 16-bit output, or a byte for two columns after SwiGLU.

    `tiles` defaults to the reference scheduler's.
    """
    output_bytes = 0.5 if has_swiglu else 2
    timing = chip.timing
    launch_cost_us = timing.grouped_launch_us + (timing.fused_launch_us if has_swiglu else 0)
    if not any(group_sizes):
        return ReferenceLaunch(launch_cost_us, [0.0] * kernel.core_count)
    if tiles is None:
        tiles = schedule_reference_tiles(kernel, range(len(group_sizes)), group_sizes, m)
    base_m, base_n, _ = select_reference_tile_shape(kernel, m, len(group_sizes))
    tile_cores, tile_shapes = [], []
    for _entry, core, _order, m0, m1, n0, n1, _redundant in tiles:
        tile_cores.append(core)
        tile_shapes.append((m1 - m0, n1 - n0))

    uncontended_us = [0.0] * kernel.core_count
    loaded_bytes = fill_drain_us = 0.0
    for core, tile in zip(
        tile_cores, estimate_tiles(chip, kernel, base_n, tile_shapes, output_bytes), strict=True
    ):
        uncontended_us[core] += tile.uncontended_us
        loaded_bytes += tile.loaded_bytes
        fill_drain_us += tile.fill_drain_us / len(tiles)
    hbm_us = estimate_hbm_time(
        chip, kernel, group_sizes, base_m, base_n, resident_bytes, loaded_bytes, output_bytes
    )
    hbm_demand = hbm_us / sum(uncontended_us)

    active_cores = sorted(set(tile_cores), key=lambda core: uncontended_us[core])
    core_busy_us = [0.0] * kernel.core_count
    contended_us = previous_us = 0.0
    for finished_count, core in enumerate(active_cores):
        slowdown = compute_overlapped_time(1, (len(active_cores) - finished_count) * hbm_demand, timing.stall)
        contended_us += (uncontended_us[core] - previous_us) * slowdown
        previous_us = uncontended_us[core]
        core_busy_us[core] = contended_us + fill_drain_us

    if kernel.scaling in ("block", "channel") or has_swiglu:
        launch_cost_us += 2 * len(active_cores) * timing.core_start_us
    return ReferenceLaunch(launch_cost_us + max(core_busy_us), core_busy_us)
