"""The arguments of a grouped matmul, and the combinations of their types that are supported.

Arguments have the logical shapes of `torch_npu.npu_grouped_matmul`. A combination is supported if the
Ascend 950 or the 910B supports it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from aicore_kernels.group_list import Groups
from aicore_kernels.matmul.weights import Weights
from moe_common.errors import InputError

Shape = tuple[int, ...]


class Operand(NamedTuple):
    codes: NDArray[Any]
    format: str
    """A key of FORMATS, or "u64" for packed scales."""


@dataclass(frozen=True)
class GroupedArguments:
    x: Operand
    """[M, K]"""
    weights: Weights
    """In split-K, a single matrix [1, K, N], stored (K, N)."""
    groups: Groups
    split_k: bool
    out_format: str
    scale: Operand | None = None
    per_token_scale: Operand | None = None
    bias: Operand | None = None
    act_type: int = 0
    antiquant_scale: Operand | None = None
    antiquant_offset: Operand | None = None

    @property
    def group_count(self) -> int:
        return len(self.groups.sizes) if self.split_k else len(self.weights.data)


class _TypeRule(NamedTuple):
    """One supported combination of formats. None stands for an omitted argument."""

    input_families: tuple[str, ...]
    output_dtype: tuple[str, ...]
    scale: tuple[str | None, ...] = (None,)
    per_token_scale: tuple[str | None, ...] = (None,)
    bias: tuple[str | None, ...] = (None,)
    supports_split_k: bool = False
    weight_families: tuple[str, ...] = ()
    """By default, the family of x."""
    antiquant_scale: tuple[str | None, ...] = (None,)
    antiquant_offset: tuple[str | None, ...] = (None,)


_FLOAT_FORMATS = ("bf16", "fp16", "fp32")
_FORMAT_FAMILIES = {"e4m3": "fp8", "e5m2": "fp8", "e2m1": "fp4", "e1m2": "fp4"}
_TYPE_RULES = (
    _TypeRule(("int8",), ("bf16", "fp16", "int8"), scale=("u64",), bias=(None, "int32")),
    _TypeRule(("int8",), ("int32",), bias=(None, "int32")),
    _TypeRule(
        ("int8",),
        ("bf16",),
        scale=("bf16", "fp32"),
        per_token_scale=(None, "fp32"),
        bias=(None, "int32", "bf16", "fp32"),
    ),
    _TypeRule(
        ("int8",),
        ("fp16",),
        scale=("fp32",),
        per_token_scale=(None, "fp32"),
        bias=(None, "int32", "fp16", "fp32"),
    ),
    _TypeRule(("fp8", "hif8"), _FLOAT_FORMATS, scale=("u64",)),
    _TypeRule(
        ("fp8", "hif8"),
        _FLOAT_FORMATS,
        scale=("fp32",),
        per_token_scale=(None, "fp32"),
        supports_split_k=True,
    ),
    _TypeRule(("fp8",), _FLOAT_FORMATS, scale=("e8m0",), per_token_scale=("e8m0",), supports_split_k=True),
    _TypeRule(("fp4",), _FLOAT_FORMATS, scale=("e8m0",), per_token_scale=("e8m0",), bias=(None, "fp32")),
    _TypeRule(("bf16",), ("bf16", "fp32"), bias=(None, "bf16", "fp32"), supports_split_k=True),
    _TypeRule(("fp16",), ("fp16", "fp32"), bias=(None, "fp16", "fp32"), supports_split_k=True),
    _TypeRule(("fp32",), ("fp32",), bias=(None, "fp32"), supports_split_k=True),
    _TypeRule(
        ("int8",),
        ("bf16", "fp16"),
        scale=("u64",),
        per_token_scale=("fp32",),
        bias=("fp32",),
        weight_families=("int4",),
    ),
    _TypeRule(
        ("e4m3",),
        ("bf16", "fp16"),
        per_token_scale=("e8m0",),
        bias=(None, "bf16", "fp16"),
        weight_families=("fp4",),
        antiquant_scale=("e8m0",),
    ),
    _TypeRule(
        ("bf16",),
        ("bf16",),
        bias=(None, "bf16", "fp32"),
        weight_families=("int4", "int8"),
        antiquant_scale=("bf16",),
        antiquant_offset=(None, "bf16"),
    ),
    _TypeRule(
        ("fp16",),
        ("fp16",),
        bias=(None, "fp16"),
        weight_families=("int4", "int8"),
        antiquant_scale=("fp16",),
        antiquant_offset=(None, "fp16"),
    ),
    _TypeRule(
        ("bf16",), ("bf16",), bias=(None, "bf16", "fp32"), weight_families=("fp4",), antiquant_scale=("e8m0",)
    ),
    _TypeRule(("fp16",), ("fp16",), bias=(None, "fp16"), weight_families=("fp4",), antiquant_scale=("e8m0",)),
)


def check_types(arguments: GroupedArguments) -> None:
    """Raise `InputError` for the first argument whose format matches no rule, given the preceding ones."""
    x_format, weight_format = arguments.x.format, arguments.weights.format
    family = _FORMAT_FAMILIES.get(x_format, x_format)
    weight_family = _FORMAT_FAMILIES.get(weight_format, weight_format)
    rules = [
        rule
        for rule in _TYPE_RULES
        if {family, x_format} & {*rule.input_families} and weight_family in (rule.weight_families or [family])
    ]
    if not rules:
        raise InputError(
            f"{x_format} x with {weight_format} weights is not supported; pass both as int8, fp8 (e4m3fn or "
            "e5m2), hifloat8, fp4, bf16, fp16 or fp32; or int8 with int4, e4m3fn with fp4, or 16-bit x with "
            "int8, int4 or fp4"
        )
    formats = {
        "antiquant_scale": arguments.antiquant_scale.format if arguments.antiquant_scale else None,
        "antiquant_offset": arguments.antiquant_offset.format if arguments.antiquant_offset else None,
        "scale": arguments.scale.format if arguments.scale else None,
        "per_token_scale": arguments.per_token_scale.format if arguments.per_token_scale else None,
        "output_dtype": arguments.out_format,
        "bias": arguments.bias.format if arguments.bias else None,
    }
    context = f"{x_format} inputs" if family == weight_family else f"{x_format} x, {weight_format} weights"
    for name, format_name in formats.items():
        matching_rules = [rule for rule in rules if format_name in getattr(rule, name)]
        if not matching_rules:
            choices = dict.fromkeys(str(choice) for rule in rules for choice in getattr(rule, name))
            raise InputError(f"{name} is {format_name}, but with {context} it must be {' or '.join(choices)}")
        rules = matching_rules
        if format_name or not name.startswith("antiquant"):
            context += f", {name} {format_name}"
    if arguments.split_k and (arguments.bias or not rules[0].supports_split_k):
        raise InputError(
            f"group_type=2 is not supported with {context}; split-K requires no bias, and either unquantized "
            "inputs or 8-bit floats with fp32 or e8m0 scales"
        )
    if family == "fp4" and arguments.weights.k == 2:
        raise InputError("K=2 is not supported for fp4; K must be even and at least 4")


def match_shape(name: str, operand: Operand, shapes: dict[str, Shape]) -> str:
    """The first key of `shapes` whose value is the operand's shape. Keys describe the use of each shape."""
    for description, shape in shapes.items():
        if operand.codes.shape == shape:
            return description
    raise make_shape_error(name, operand, shapes)


def make_shape_error(name: str, operand: Operand, shapes: dict[str, Shape]) -> InputError:
    expected = "; ".join(f"{shape} for {description}" for description, shape in shapes.items())
    return InputError(f"{name} has shape {operand.codes.shape}; expected {expected}")
