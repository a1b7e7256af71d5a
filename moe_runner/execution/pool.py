"""A pool of stateless Ray actors that recovers from killed actors, frozen actors and lost nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from moe_common.errors import InputError
from moe_runner.execution import actor as actor_module
from moe_runner.execution.actor import Actor, ActorIncarnation, get_installed_version, kill_frozen_actor
from moe_runner.execution.cluster import Node, check_ray_running, distribute_actors, list_live_nodes
from moe_runner.execution.options import MAX_ACTOR_COUNT

MAX_RESTARTS = 2
"""For each actor. The limit ends a crash loop."""
MAX_MISSED_CHECKS = 10
"""An actor that misses this many consecutive health checks is considered frozen."""

ObjectHandle: TypeAlias = "ray.ObjectRef[Any]"

ray.cloudpickle.register_pickle_by_value(actor_module)


@dataclass(frozen=True)
class Patience:
    """The timeouts of `Pool.gather`, in seconds."""

    frozen_s: float = 30
    """For a running actor to respond to a health check. The actor is then restarted."""
    start_s: float = 300
    """For an actor to start or restart."""
    call_s: float = 3600
    """For any one of the awaited calls to finish, even if the actors are healthy."""

    @property
    def check_interval_s(self) -> float:
        return self.frozen_s / MAX_MISSED_CHECKS


@dataclass
class PendingCall:
    """A submitted call. It can be gathered once."""

    actor_index: int
    function_name: str
    result_handle: Any
    arguments: tuple[Any, ...]
    """Keeps their values in the object store for as long as a retry may need them."""


@dataclass(frozen=True)
class PoolClient:
    """Calls a pool's actors from another process. It has no timeouts: the pool's owner watches the actors."""

    handles: Sequence[Any]
    label: str
    """Names an actor in messages, with {} for its index."""
    incarnations: dict[int, ActorIncarnation] = field(default_factory=dict)
    """Of the restarted actors that have responded, for `Pool.record_incarnation`."""

    @property
    def size(self) -> int:
        return len(self.handles)

    def submit(self, actor_index: int, function: Callable[..., Any], *args: Any) -> PendingCall:
        result_handle = self.handles[actor_index].call_function.remote(function, *args)
        return PendingCall(actor_index, function.__name__, result_handle, arguments=args)

    def gather(self, calls: Sequence[PendingCall]) -> list[Any]:
        try:
            responses = ray.get([call.result_handle for call in calls])
        except RayError as error:
            raise RuntimeError(_describe_failure(calls, error, self.label)) from error
        for call, (incarnation, _) in zip(calls, responses, strict=True):
            *_, is_restart = incarnation
            if is_restart:
                self.incarnations[call.actor_index] = incarnation
        return [result for _, result in responses]


@dataclass
class _ActorState:
    handle: Any
    node_id: str | None
    """The node on which the actor last ran, or was scheduled."""
    health_check_handle: Any
    incarnations: list[ActorIncarnation] = field(default_factory=list)
    """Those that have responded, in order."""
    missed_check_count: int = 0
    """Consecutive health checks without a response."""
    failed_check_count: int = 0
    """Consecutive health checks that Ray failed, because the actor was restarting."""
    is_restart_noted: bool = False
    """Whether `Pool.notes` already reports the next restart."""


class Pool:
    """Actors 0 to size - 1. Each runs one call at a time, as their arguments arrive. Not thread-safe."""

    def __init__(self, actors: Sequence[_ActorState], timeouts: Patience, label: str) -> None:
        self.size = len(actors)
        self.notes: list[str] = []
        self.timeouts = timeouts
        self.client = PoolClient([actor.handle for actor in actors], label)
        self._actors = actors

    def share(self, value: Any) -> ObjectHandle:
        """Put `value` into the object store. As a top-level argument of a call, the handle becomes the value.

        Contiguous arrays of built-in dtypes, also inside tuples and records, arrive as read-only views of
        the node's store; anything else is copied for each call. The memory is freed when the handle is
        dropped and the calls that received it have been gathered.
        """
        check_ray_running()
        try:
            return ray.put(value)
        except RayError as error:
            raise RuntimeError(f"Ray could not store a value: {_describe_ray_error(error)}") from error

    def submit(self, actor_index: int, function: Callable[..., Any], *args: Any) -> PendingCall:
        """Queue `function(*args)` on an actor. It must be a module-level function that is safe to retry."""
        check_ray_running()
        return self.client.submit(actor_index, function, *args)

    def broadcast(self, function: Callable[..., Any], *args: Any) -> list[PendingCall]:
        """Queue one call on every actor. A restarted actor does not repeat it."""
        return [self.submit(actor_index, function, *args) for actor_index in range(self.size)]

    def gather(self, calls: Sequence[PendingCall]) -> list[Any]:
        """Wait for the results of `calls`, whose arrays are read-only. A failure raises RuntimeError."""
        check_ray_running()
        results = []
        for call, (incarnation, result) in zip(calls, self._wait_for_responses(calls), strict=True):
            self.record_incarnation(call.actor_index, incarnation)
            call.result_handle = None
            call.arguments = ()
            results.append(result)
        return results

    def _wait_for_responses(self, calls: Sequence[PendingCall]) -> list[tuple[ActorIncarnation, Any]]:
        """Timeouts count check intervals, not wall time, so that suspending the driver triggers none."""
        result_handles = [call.result_handle for call in calls]
        unfinished_count = len(calls)
        stalled_check_count = 0
        while True:
            try:
                return ray.get(result_handles, timeout=self.timeouts.check_interval_s)
            except GetTimeoutError:
                unfinished_calls = [call for call in calls if not _is_ready(call.result_handle)]
            except RayError as error:
                raise RuntimeError(_describe_failure(calls, error, self.client.label)) from error
            stalled_check_count = stalled_check_count + 1 if len(unfinished_calls) == unfinished_count else 0
            unfinished_count = len(unfinished_calls)
            if stalled_check_count * self.timeouts.check_interval_s > self.timeouts.call_s:
                stalled_call = (unfinished_calls or calls)[0]
                raise RuntimeError(
                    f"{stalled_call.function_name} on {self.client.label.format(stalled_call.actor_index)} "
                    f"did not finish in {self.timeouts.call_s:g} s"
                )
            list_live_nodes()  # raises if the driver's own node has died
            self.check_health({call.actor_index for call in unfinished_calls})

    def check_health(self, actor_indices: Iterable[int]) -> None:
        """Restart frozen actors, and raise if a start has timed out. Call it every `check_interval_s`."""
        actors = {index: self._actors[index] for index in actor_indices}
        check_handles = [actor.health_check_handle for actor in actors.values()]
        finished_handles, _ = ray.wait(check_handles, num_returns=len(check_handles), timeout=0)
        for actor_index, actor in actors.items():
            if actor.health_check_handle in finished_handles:
                try:
                    self.record_incarnation(actor_index, ray.get(actor.health_check_handle))
                    actor.failed_check_count = 0
                except RayError:
                    actor.failed_check_count += 1
                actor.health_check_handle = actor.handle.check_health.remote()
                actor.missed_check_count = 0
            else:
                actor.missed_check_count += 1
                if actor.missed_check_count == MAX_MISSED_CHECKS and actor.incarnations:
                    self._restart_frozen_actor(actor_index)
            waited_check_count = actor.failed_check_count + actor.missed_check_count
            if actor.incarnations:  # until then it counts as running, not as starting
                waited_check_count -= MAX_MISSED_CHECKS
            if waited_check_count * self.timeouts.check_interval_s > self.timeouts.start_s:
                raise RuntimeError(
                    f"{self.client.label.format(actor_index)} did not start in {self.timeouts.start_s:g} s; "
                    "the cluster is overloaded, or the resources that the actor needs are in use or were on "
                    "a lost node"
                )

    def _restart_frozen_actor(self, actor_index: int) -> None:
        actor = self._actors[actor_index]
        node_id, pid, start_time, _ = actor.incarnations[-1]
        if node_id in {node.node_id for node in list_live_nodes()}:
            self._add_restart_note(actor_index, f"did not answer for {self.timeouts.frozen_s:g} s")
            actor.is_restart_noted = True
            _call_on_node(node_id, kill_frozen_actor, actor.handle, pid, start_time)

    def record_incarnation(self, actor_index: int, incarnation: ActorIncarnation) -> None:
        """Add a note if a response comes from a restarted process. Ray does not report restarts."""
        actor = self._actors[actor_index]
        if incarnation in actor.incarnations:
            return
        node_id, *_, is_restart = incarnation
        if is_restart:
            if not actor.is_restart_noted:
                live_node_ids = {node.node_id for node in list_live_nodes()}
                is_node_lost = actor.node_id is not None and actor.node_id not in live_node_ids
                self._add_restart_note(actor_index, "lost its node" if is_node_lost else "died")
            actor.is_restart_noted = False
        actor.incarnations.append(incarnation)
        actor.node_id = node_id

    def _add_restart_note(self, actor_index: int, cause: str) -> None:
        name = self.client.label.format(actor_index)
        self.notes.append(
            f"{name.capitalize()} {cause}; it was restarted and its unfinished calls were retried."
        )


def open_pool(
    actor_count: int, *, resources: Mapping[str, float] | None = None, patience: Patience | None = None
) -> AbstractContextManager[Pool]:
    """Start actors on the running Ray, each reserving `resources`. Calls are queued while they start.

    The actors of a lost node restart on the others.
    """
    if not 1 <= actor_count <= MAX_ACTOR_COUNT:
        raise InputError(
            f"a pool needs at least one actor and at most {MAX_ACTOR_COUNT:,}, not {actor_count}"
        )
    resources = {name: amount for name, amount in (resources or {}).items() if amount}
    strategies: list[Any]
    if resources:
        _check_cluster_capacity(actor_count, resources)
        strategies = ["SPREAD"] * actor_count  # Ray chooses nodes that have the resources
    else:
        nodes = distribute_actors(actor_count, list_live_nodes())
        strategies = [NodeAffinitySchedulingStrategy(node.node_id, soft=True) for node in nodes]
    return _open_actors(Actor, strategies, resources, patience or Patience(), label="actor {}")


def open_node_pool(
    node: Node, actor_class: type[Actor], actor_count: int, label_suffix: str, resources: Mapping[str, float]
) -> AbstractContextManager[Pool]:
    """A pool whose actors only ever run on `node`, so that they can share its memory."""
    strategies = [NodeAffinitySchedulingStrategy(node.node_id, soft=False)] * actor_count
    label = f"{actor_class.__name__.lower()} {{}}{label_suffix}"
    return _open_actors(actor_class, strategies, resources, Patience(), label)


@contextmanager
def _open_actors(
    actor_class: type[Actor],
    strategies: Sequence[Any],
    resources: Mapping[str, float],
    timeouts: Patience,
    label: str,
) -> Iterator[Pool]:
    remote_class = _create_remote_class(actor_class, resources, MAX_RESTARTS)
    driver_version = get_installed_version()
    actors = []
    try:
        for strategy in strategies:
            handle = remote_class.options(scheduling_strategy=strategy).remote(driver_version)
            node_id = getattr(strategy, "node_id", None)
            actors.append(_ActorState(handle, node_id, health_check_handle=handle.check_health.remote()))
        yield Pool(actors, timeouts, label)
    finally:
        if ray.is_initialized():
            for actor in actors:
                ray.kill(actor.handle)


def _create_remote_class(actor_class: type[Actor], resources: Mapping[str, float], max_restarts: int) -> Any:
    options: dict[str, Any] = {
        "num_cpus": 0,  # cores outnumber CPUs, and an actor that requests a busy CPU waits indefinitely
        "memory": 1,  # an actor that requests nothing goes to a random node, whatever its strategy
        "resources": dict(resources),
        "max_restarts": max_restarts,
        "max_task_retries": -1,
        "enable_task_events": False,  # they grow by 70 MiB every 1,000 fan-outs
        # A health check neither waits for a call nor queues behind one whose arguments are being transferred.
        "concurrency_groups": {"calls": 1},
        "max_concurrency": 2,
    }
    return ray.remote(**options)(actor_class)


def _call_on_node(node_id: str, function: Callable[..., Any], *args: Any) -> ObjectHandle:
    """Call `function` in a new actor. Unlike a Ray task, that needs no request to the driver's raylet."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    remote_class = _create_remote_class(Actor, resources={}, max_restarts=0).options(
        scheduling_strategy=strategy
    )
    result_handle: ObjectHandle = remote_class.remote(get_installed_version()).call_function.remote(
        function, *args
    )
    return result_handle


def is_node_responsive(node: Node, timeouts: Patience) -> bool:
    """Whether `node` can start an actor. Ray itself reports a lost node some seconds after its calls fail."""
    with suppress(RayError):
        ray.get(_call_on_node(node.node_id, int), timeout=timeouts.frozen_s)
        return True
    return node in list_live_nodes()


def _check_cluster_capacity(actor_count: int, resources: Mapping[str, float]) -> None:
    max_actor_count = 0
    for node in list_live_nodes():
        ratios = [node.resources.get(name, 0) / amount for name, amount in resources.items()]
        max_actor_count += int(min(ratios) + 1e-9)  # fractional amounts do not divide exactly
    if max_actor_count < actor_count:
        raise InputError(
            f"{actor_count} actors need {dict(resources)} each, but the Ray cluster has resources for "
            f"{max_actor_count}; use fewer actors or add nodes that have these resources"
        )


def _is_ready(handle: ObjectHandle) -> bool:
    ready_handles, _ = ray.wait([handle], timeout=0, fetch_local=False)
    return bool(ready_handles)


def _describe_failure(calls: Sequence[PendingCall], error: RayError, label: str) -> str:
    """Name the first of `calls` that failed, since `error` does not identify it."""
    for call in calls:
        try:
            ray.get(call.result_handle, timeout=0)
        except GetTimeoutError:
            continue
        except RayError as call_error:
            cause = _describe_ray_error(call_error)
            return f"{call.function_name} failed on {label.format(call.actor_index)}: {cause}"
    return f"Ray failed: {_describe_ray_error(error)}"


def _describe_ray_error(error: RayError) -> str:
    """The cause on one line, without Ray's traceback."""
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}"
    lines = str(error).strip().splitlines()
    if isinstance(error, RayActorError):
        if error.actor_init_failed:
            return lines[-1].removeprefix("RuntimeError: ")
        return f"the actor died and is not restarted again (the limit is {MAX_RESTARTS}). {lines[-1]}"
    return " ".join(lines)
