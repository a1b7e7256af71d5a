"""Descriptions of a run's tables and columns. `--help` imports this, so it must not import NumPy."""

TABLES = {
    "cores": "A row for each cube core of each device",
    "vector_cores": "A row for each vector core of each device, in scatter_list",
    "devices": "A row for each device",
    "layers": "A row for each layer, over all steps",
    "steps": "A row for each step, over its traced layers",
    "layer_times": "A row for each step and layer",
    "experts": "A row for each layer and expert",
    "items": "A row for each step, layer and device",
    "launches": "A row for each operator of each item",
    "tiles": "A row for each tile of each matmul",
    "placement": "A row for each slot of each device and layer, for each placement period",
    "rebalances": "A row for each rebalancing",
    "executed": "A row for each executed item",
    "host_cores": "A row for each emulated core: measured host time",
    "measurements": "Kernel times measured on real devices, in the input format of `calibrate`",
}

DIFFERENCE_KINDS = ("model", "chip", "quant", "ep", "batch", "layers")
"""The differences that make two runs incomparable, as `--allow-different` names them."""

_US = "modelled us"
_MAX_OVER_MEAN = "max/mean"
_QUANTILE_NAMES = {"p50": "Median", "p90": "90th percentile", "max": "Largest"}

COLUMNS: dict[str, tuple[str, str]] = {
    "step": ("id", "The step's id in the trace"),
    "from_step": ("id", "First step under this placement"),
    "layer": ("id", "The layer's index in the model"),
    "phase": ("text", "prefill, decode or another label from the trace; empty if unknown"),
    "device": ("id", "Rank in the expert-parallel group"),
    "core": ("id", "Core of the device"),
    "expert": (
        "id",
        "Routed expert; -1 is an empty slot, or in tiles the shared expert or a latent projection",
    ),
    "slot": ("id", "Index in the device's group list"),
    "launch": (
        "text",
        "scatter_list, quantize, gate_up or up, the activation (such as swiglu), down; shared_ marks the "
        "shared expert's, and latent_ the latent projections'",
    ),
    "steps": ("count", "Steps in which the trace has the layer"),
    "layers": ("count", "Layers that the trace has in the step"),
    "items": ("count", "Items of the device, empty ones included"),
    "tokens": ("count", "Tokens of the step, over all devices"),
    "assignments": ("count", "Tokens sent to routed experts: the rows of their matmuls"),
    "padded_rows": ("count", "Those rows after each group is padded to a multiple of 16"),
    "active_experts": ("count", "Groups that are not empty"),
    "rows": ("count", "Rows that the launch processes; for scatter_list, the tokens that the item appends"),
    "tiles": ("count", "Matmul tiles"),
    "expert_imbalance": (_MAX_OVER_MEAN, "Assignments over experts in one step and layer, then averaged"),
    "device_imbalance": (_MAX_OVER_MEAN, "The same over devices"),
    "time_imbalance": (_MAX_OVER_MEAN, "The same for the devices' modelled item times"),
    **{
        f"{column}_{suffix}": (_MAX_OVER_MEAN, f"{quantile_name} {column} among the layer's steps")
        for column in ("expert_imbalance", "device_imbalance")
        for suffix, quantile_name in _QUANTILE_NAMES.items()
    },
    "slowest_device": ("id", "Device with the longest item; ties are broken round-robin"),
    "slowest_count": ("count", "Steps and layers in which this device was the slowest"),
    "straggler": ("id", "Device that is most often the layer's slowest"),
    "straggler_share": ("share", "Fraction of the layer's steps in which the straggler is the slowest"),
    "load": ("ratio", "Assignments relative to the step's mean over experts, averaged; 1 is balanced"),
    "hottest_share": ("share", "Fraction of the steps in which no expert of the layer has more assignments"),
    "empty_share": ("share", "Fraction of the steps in which the expert has no assignments"),
    "time_us": (_US, "Layer time: dispatch + slowest item + combine. In launches, the launch's duration"),
    "balanced_us": (_US, "Layer time if every device had the mean row count and the mean item time"),
    "dispatch_us": (_US, "Dispatch, where nothing overlaps it"),
    "combine_us": (_US, "Combine, where nothing overlaps it"),
    "slowest_item_us": (_US, "The longest item"),
    "item_us": (_US, "The device's launches, including the KV append, shared expert and latent projections"),
    "busy_us": (_US, "A core's time on tiles or slices, including stalls on its loads"),
    "matmul_us": (_US, "Duration of the device's matmul launches, excluding launch cost"),
    "scatter_us": (_US, "Duration of the device's scatter_list launches, excluding launch cost"),
    "utilization": ("share", "busy_us / matmul_us, or busy_us / scatter_us; 0 without work"),
    "core_utilization": ("share", "busy_us / matmul_us over the cube cores"),
    "mac_efficiency": ("share", "compute_us / layer time"),
    "compute_us": (_US, "A cube core's useful multiply-accumulates, at peak rate"),
    "padding_us": (_US, "A cube core's work on padding and redundant tiles, at peak rate"),
    "memory_us": (_US, "Stalls on loads and stores, and any other shortfall from peak rate within tiles"),
    "vector_us": (_US, "Stalls on vector work: scaling, quantization, activations, scatter_list"),
    "last_wave_us": (_US, "Idle time while other cores of the device finish a matmul"),
    "waiting_us": (_US, "Idle time until the slowest device finishes"),
    "communication_us": (_US, "Dispatch and combine"),
    "launch_us": (_US, "Fixed cost of launches"),
    "start_us": (_US, "Start time, relative to the start of the layer"),
    "end_us": (_US, "End time, relative to the same origin"),
    "order": ("id", "Index among the core's tiles of the launch"),
    "m0": ("id", "First row, within the expert's group"),
    "m1": ("id", "One past the last row"),
    "n0": ("id", "First column"),
    "n1": ("id", "One past the last column"),
    "redundant": ("0 or 1", "Whether the tile repeats another's work"),
    "moved_experts": ("count", "Expert weights copied between devices before the step, over all layers"),
    "move_us": (_US, "The pause to copy those weights; not part of time_us"),
    "digest": ("text", "SHA-256 of the routed experts' outputs and the KV cache"),
    "shared_digest": ("text", "SHA-256 of the outputs of the shared expert and the latent projections"),
    "mismatches": ("count", "Tiles and other launches that differ from the reference"),
    "host_cpu_s": ("measured s", "CPU time of the emulating actors; unrelated to device time"),
    "kernels_us": (_US, "The item's two routed matmuls and its scatter_list launches"),
    "measured_us": ("measured us", "The same launches on a real device"),
    "npu": ("text", "Name of the real device"),
    "op": ("text", "The operator, as `estimate` names it"),
    "dtype": ("text", "Quantization mode"),
    "n": ("count", "Columns of the matmul's output"),
    "k": ("count", "Length of the matmul's reduction axis"),
    "capacity": ("count", "Rows of the matmul's x tensor"),
    "group_list": ("text", "Rows of each group"),
    "duration_us": ("measured us", "The launch on a real device"),
}
"""(unit, meaning) by column. A share is from 0 to 1. A row of several cores has their mean times."""
