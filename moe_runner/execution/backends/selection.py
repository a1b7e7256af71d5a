"""The table of back ends, and the choice among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from moe_common.errors import InputError
from moe_common.formatting import format_count
from moe_runner.deployment.deployment import Deployment
from moe_runner.execution.backends.emulator import assign_core_actors, check_emulator_support, create_emulator
from moe_runner.execution.backends.interface import Backend, BackendUnavailableError
from moe_runner.execution.backends.npu_support import assign_npu_actors, check_npu_support, create_npu_backend
from moe_runner.execution.cluster import Node
from moe_runner.execution.options import ExecutionOptions
from moe_runner.execution.pool import Pool


@dataclass(frozen=True)
class BackendSpec:
    """The functions raise `BackendUnavailableError` if the back end cannot run the deployment."""

    check_support: Callable[[Deployment, ExecutionOptions], None]
    """Called before Ray starts."""
    assign_actors: Callable[[Deployment, ExecutionOptions, Sequence[Node]], dict[Node, int]]
    """The actor count of each node to use."""
    create_backend: Callable[[Deployment, Pool], Backend]
    """Called for each node's actors."""
    actor_noun: str
    """What one actor represents, in messages."""
    actor_resources: Mapping[str, float] = field(default_factory=dict)
    measures_device_time: bool = False


BACKENDS = {
    "npu": BackendSpec(
        check_npu_support,
        assign_npu_actors,
        create_npu_backend,
        actor_noun="NPU",
        actor_resources={"NPU": 1},
        measures_device_time=True,
    ),
    "emulate": BackendSpec(check_emulator_support, assign_core_actors, create_emulator, actor_noun="actor"),
}
"""In the order in which `auto` tries them."""


def list_supported_backends(
    deployment: Deployment, options: ExecutionOptions
) -> tuple[list[str], dict[str, str]]:
    """The requested back ends that pass the checks that need no Ray, and the error of each other one."""
    requested_names = list(BACKENDS) if options.backend == "auto" else [options.backend]
    errors: dict[str, str] = {}
    for name in requested_names:
        try:
            BACKENDS[name].check_support(deployment, options)
        except BackendUnavailableError as error:
            errors[name] = str(error)
    if len(errors) == len(requested_names):
        raise make_unavailable_error(options.backend, errors)
    return [name for name in requested_names if name not in errors], errors


def describe_auto_choice(name: str, actor_count: int, errors: Mapping[str, str]) -> str:
    preferred_names = list(BACKENDS)[: list(BACKENDS).index(name)]
    reason = "; ".join(errors[preferred_name] for preferred_name in preferred_names)
    reason = reason or f"{format_count(actor_count, BACKENDS[name].actor_noun)} can run this"
    return f"--backend auto chose {name}: {reason}"


def make_unavailable_error(requested_name: str, errors: Mapping[str, str]) -> InputError:
    if requested_name == "auto":
        return InputError(
            "no back end can run. " + ". ".join(f"{name}: {error}" for name, error in errors.items())
        )
    hint = "" if requested_name == "emulate" else ". --backend emulate needs no device"
    return InputError(f"--backend {requested_name} cannot run: {errors[requested_name]}{hint}")
