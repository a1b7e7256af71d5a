"""What Ray would detect on this machine. Starts no Ray."""

from ray._private.accelerators import NPUAcceleratorManager


def count_local_npus() -> int:
    """The number of NPUs that a Ray node on this machine would declare."""
    return NPUAcceleratorManager.get_current_node_num_accelerators()
