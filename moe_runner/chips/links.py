"""The interconnect between the devices of an expert-parallel group."""

from dataclasses import dataclass

from moe_common.errors import InputError


def is_finite_number(value: object) -> bool:
    """For values from a chip file, where `true`, `nan`, `inf` and integers of any size can occur."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**63


@dataclass(frozen=True)
class Links:
    """Rates are the payload that one device sends or receives during an all-to-all, in GB/s (1e9 bytes)."""

    devices_per_node: int
    node_gbps: float
    """To and from devices of the same node."""
    cross_gbps: float
    """To and from devices of other nodes."""
    dispatch_latency_us: float
    combine_latency_us: float
    cross_latency_us: float
    """Added to both latencies when the group spans nodes."""
    kernel_speedup: float = 1.0
    """Of the dispatch and combine kernels for small batches (MC2), over those rates."""
    collective_speedup: float = 1.0
    """Of all-gather and reduce-scatter within a node, over `node_gbps`."""
    hierarchical: bool = False
    """A token crosses to another node once, and is forwarded inside it, as on A2."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "devices_per_node":
                is_valid = type(value) is int and value > 0
                requirement = "an integer above 0"
            elif name == "hierarchical":
                is_valid = type(value) is bool
                requirement = "true or false"
            elif name.endswith("_us"):
                is_valid = is_finite_number(value) and value >= 0
                requirement = "a number, 0 or more"
            else:
                is_valid = is_finite_number(value) and value > 0
                requirement = "a number above 0"
            if not is_valid:
                raise InputError(f"links.{name} = {value!r} is invalid; give {requirement}")


# `python -m benchmarks.links_fit` reproduces the fitted values; docs/accuracy.md gives their sources.
LINK_PRESETS = {
    # No published all-to-all: TensorCast's HCCS and RoCE rates at its 0.7 efficiency, and A3's latencies.
    "a2": Links(
        devices_per_node=8,
        node_gbps=137.2,
        cross_gbps=17.5,
        dispatch_latency_us=43.8,
        combine_latency_us=19.8,
        cross_latency_us=1.5,
        hierarchical=True,
    ),
    "a3": Links(
        devices_per_node=16,
        node_gbps=107.9,
        cross_gbps=79.1,
        dispatch_latency_us=43.8,
        combine_latency_us=19.8,
        cross_latency_us=5.5,
        kernel_speedup=1.17,
        collective_speedup=1.7,
    ),
    # Measured within one node only; cross_gbps / node_gbps is that of the 950DT.
    "950": Links(
        devices_per_node=8,
        node_gbps=157.0,
        cross_gbps=148.3,
        dispatch_latency_us=13.1,
        combine_latency_us=16.7,
        cross_latency_us=5.5,
    ),
    # Measured at large batches only; the latencies are those of "950".
    "950dt": Links(
        devices_per_node=8,
        node_gbps=333.9,
        cross_gbps=315.5,
        dispatch_latency_us=13.1,
        combine_latency_us=16.7,
        cross_latency_us=5.5,
    ),
}
