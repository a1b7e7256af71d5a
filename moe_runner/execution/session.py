"""Starts Ray, a back end and the executors of a run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from moe_runner.execution.backends.interface import BackendUnavailableError
from moe_runner.execution.backends.selection import (
    BACKENDS,
    describe_auto_choice,
    list_supported_backends,
    make_unavailable_error,
)
from moe_runner.execution.dispatch import Dispatcher
from moe_runner.execution.host import get_free_memory_bytes
from moe_runner.execution.joining import parse_address
from moe_runner.execution.nodes import NodePools, RunPlan, open_nodes
from moe_runner.execution.options import uses_embedded_ray
from moe_runner.execution.prestart import preload_kernels, prestart_workers
from moe_runner.execution.ray_internals.support import check_embedded_support
from moe_runner.execution.ray_start import ray_session

RAY_RESERVED_BYTES = 2**30
"""For the processes of an embedded Ray, with its core actors."""


class Session(NamedTuple):
    backend_name: str
    dispatcher: Dispatcher


def check_plan(plan: RunPlan) -> tuple[list[str], dict[str, str]]:
    """The checks that need no running Ray -> the result of `list_supported_backends`."""
    address = plan.options.address
    if uses_embedded_ray(address):
        plan.memory.check_free_memory(get_free_memory_bytes(), RAY_RESERVED_BYTES + plan.driver_bytes)
        check_embedded_support()
    elif address is not None:
        parse_address(address)
    return list_supported_backends(plan.deployment, plan.options)


@contextmanager
def open_session(plan: RunPlan, object_store_bytes: int) -> Iterator[Session]:
    """`auto` takes the first back end that can run, and notes the reason in the dispatcher's notes."""
    options = plan.options
    names, errors = check_plan(plan)
    notes: list[str] = []
    with ExitStack() as stack:
        stack.enter_context(prestart_workers(options.address))
        preload_kernels(plan.deployment)
        stack.enter_context(
            ray_session(
                options.address, object_store_bytes=object_store_bytes, recovery_hint=options.resume_hint
            )
        )
        for name in names:
            try:
                nodes = stack.enter_context(open_nodes(plan, BACKENDS[name], notes))
                break
            except BackendUnavailableError as error:
                errors[name] = str(error)
        else:
            raise make_unavailable_error(options.backend, errors)

        def reopen_nodes() -> list[NodePools]:
            return stack.enter_context(
                open_nodes(replace(plan, options=replace(options, nodes=None)), BACKENDS[name], notes)
            )

        notes += [note for pools in nodes for note in pools.backend_notes]
        if options.backend == "auto":
            notes.insert(0, describe_auto_choice(name, sum(pools.actors.size for pools in nodes), errors))
        yield Session(name, Dispatcher(nodes, reopen_nodes, notes))
