"""The operators that a work item launches. Timing, execution and reports are derived from these records."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from aicore_kernels.formats import FORMATS
from aicore_kernels.schedule.kernel import Kernel

_GATED_ACTIVATION_NAMES = {"silu": "swiglu", "gelu": "geglu", "relu": "reglu", "relu2": "reglu2"}


class Scope(Enum):
    """The rows that an operator processes."""

    KV_CACHE = auto()
    """The new tokens of the requests that the device serves."""
    ROUTED = auto()
    """The assignments that the device's experts receive."""
    SHARED = auto()
    """An equal fraction of the step's tokens, for the shared expert and the latent projections."""


@dataclass(frozen=True)
class ScatterOperator:
    """The KV append. `kv_cache.append_launches` gives its launches for one work item."""

    name: str = "scatter_list"
    scope: Scope = Scope.KV_CACHE


@dataclass(frozen=True)
class VectorOperator:
    """A row-wise operator on the vector cores, which converts bf16 rows to the next matmul's input."""

    name: str
    scope: Scope
    input_width: int
    output_row_bytes: float
    activation: str | None = None
    is_gated: bool = False
    """The activations of the first half of a row multiply its second half."""


@dataclass(frozen=True)
class MatmulOperator:
    name: str
    scope: Scope
    kernel: Kernel


Operator = ScatterOperator | VectorOperator | MatmulOperator
KernelFactory = Callable[[int, int], Kernel]
"""(n, k) -> the kernel of that shape."""


def make_input_operator(
    name: str, scope: Scope, kernel: Kernel, activation: str | None = None, is_gated: bool = False
) -> VectorOperator:
    """The vector operator that produces the input `x` of `kernel`."""
    return VectorOperator(
        name=name,
        scope=scope,
        input_width=2 * kernel.k if is_gated else kernel.k,
        output_row_bytes=kernel.k * FORMATS[kernel.activation_format].bits / 8,
        activation=activation,
        is_gated=is_gated,
    )


def build_projection_operators(matmul: MatmulOperator, quantize_name: str) -> tuple[Operator, ...]:
    """The operators that apply `matmul` to bf16 rows: first a quantization, if its kernel has scales."""
    if matmul.kernel.scaling == "none":
        return (matmul,)
    return make_input_operator(quantize_name, matmul.scope, matmul.kernel), matmul


def build_mlp_operators(
    build_kernel: KernelFactory,
    scope: Scope,
    input_size: int,
    width: int,
    activation: str = "silu",
    is_gated: bool = True,
) -> tuple[Operator, ...]:
    """One MLP in launch order. The names are the values of the tables' `launch` column."""
    prefix = "shared_" if scope is Scope.SHARED else ""
    if is_gated:
        up = MatmulOperator(f"{prefix}gate_up", scope, build_kernel(2 * width, input_size))
        activation_name = _GATED_ACTIVATION_NAMES[activation]
    else:
        up = MatmulOperator(f"{prefix}up", scope, build_kernel(width, input_size))
        activation_name = activation
    down = MatmulOperator(f"{prefix}down", scope, build_kernel(input_size, width))
    return (
        *build_projection_operators(up, f"{prefix}quantize"),
        make_input_operator(f"{prefix}{activation_name}", scope, down.kernel, activation, is_gated),
        down,
    )


def select_matmuls(operators: Iterable[Operator]) -> list[MatmulOperator]:
    return [operator for operator in operators if isinstance(operator, MatmulOperator)]
