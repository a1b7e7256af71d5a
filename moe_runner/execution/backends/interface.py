"""What a back end implements, and the records that it receives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from aicore_kernels.matmul.operands import MatmulOperands
from moe_common.arrays import Bf16Array, FloatArray, IntArray
from moe_common.errors import InputError
from moe_runner.deployment.operators import MatmulOperator
from moe_runner.deployment.work_items import WorkItems
from moe_runner.execution.arena import Arena
from moe_runner.execution.chains import RowGroups, ScheduledTiles
from moe_runner.execution.kv_append import KvAppends


class BackendUnavailableError(InputError):
    """A back end cannot run this deployment here. `--backend auto` then tries the next one."""


@dataclass(frozen=True)
class MatmulLaunch:
    """One matmul operator of all the work items of a task."""

    operator: MatmulOperator
    operands: MatmulOperands
    groups: RowGroups
    schedule: ScheduledTiles
    output: Bf16Array
    """[rows, N] in the arena, for the back end to fill."""


@dataclass(frozen=True)
class StageLaunches:
    """Launches that do not depend on each other."""

    work_items: WorkItems
    matmuls: list[MatmulLaunch]
    appends: KvAppends | None


@dataclass
class ExecutionMetrics:
    """What a back end measures during a task."""

    core_seconds: FloatArray
    """[cube cores]: CPU time of the emulating actors."""
    measured_us: FloatArray
    """[items]: device time, if the back end measures it."""
    measurements: list[dict[str, Any]] = field(default_factory=list)
    """Rows of the `measurements` table."""


class ActorClient(Protocol):
    """How a back end calls the actors of its node: `PoolClient`, or `InlineClient` without Ray."""

    @property
    def size(self) -> int: ...

    def submit(self, actor_index: int, function: Callable[..., Any], *args: Any) -> Any: ...

    def gather(self, calls: Sequence[Any]) -> list[Any]: ...


class Backend(Protocol):
    """Launches operators on the actors of one node. It is sent to that node's executors, and runs there."""

    @property
    def notes(self) -> list[str]: ...

    def round_scales(self, operands: MatmulOperands) -> MatmulOperands:
        """`operands` with the weight scales that the device would use."""

    def run_launches(
        self, actors: ActorClient, arena: Arena, launches: StageLaunches, metrics: ExecutionMetrics
    ) -> IntArray:
        """Fill the matmuls' outputs and the KV caches -> the mismatch counts [items] of the appends."""
