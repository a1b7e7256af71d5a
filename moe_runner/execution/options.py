"""Where and how work items execute. `--help` imports this module, so it imports neither NumPy nor Ray."""

import sys
from dataclasses import dataclass

from moe_common.errors import InputError, check_choice

BACKEND_CHOICES = ("auto", "emulate", "npu")
"""`auto`, and the keys of `backends.selection.BACKENDS`."""

VERIFY_CHOICES = ("auto", "checksum", "full")

MAX_ACTOR_COUNT = 1024
"""Each actor is a process. This many emulate the largest chip that a chip file can describe."""


def uses_embedded_ray(address: str | None) -> bool:
    """Whether a run would start a Ray of its own at this moment."""
    return address is None and not ("ray" in sys.modules and sys.modules["ray"].is_initialized())


@dataclass(frozen=True)
class ExecutionOptions:
    backend: str = "auto"
    actors: int | None = None
    """None is one actor for each cube core of each node, or for each free NPU."""
    nodes: int | None = None
    """None is all that can execute."""
    address: str | None = None
    seed: int = 0
    verify: str = "auto"
    resume_hint: str = ""
    """How to continue the run, for the case that Ray terminates the driver."""
    warms_up: bool = False
    """Whether start-up includes one discarded task on each executor, so that the rest is steady state."""

    def __post_init__(self) -> None:
        check_choice("--backend", self.backend, BACKEND_CHOICES)
        if self.actors is not None and not 1 <= self.actors <= MAX_ACTOR_COUNT:
            raise InputError(f"--actors {self.actors} is out of range; give 1 to {MAX_ACTOR_COUNT:,}")
        if self.nodes is not None and self.actors is not None and self.actors < self.nodes:
            raise InputError(
                f"--actors {self.actors} is fewer than --nodes {self.nodes}; each node needs an actor"
            )
        check_choice("--verify", self.verify, VERIFY_CHOICES)
        if not 0 <= self.seed < 2**63:
            raise InputError(f"--seed {self.seed} is out of range; give an integer from 0 to 2^63 - 1")
