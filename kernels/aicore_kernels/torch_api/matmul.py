"""`npu_grouped_matmul` with torch_npu's signature, on CPU tensors."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from aicore_kernels.formats import FORMATS
from aicore_kernels.group_list import SPARSE_LIST, Groups, describe_vendor_difference, read_group_list
from aicore_kernels.matmul.arguments import GroupedArguments, Operand
from aicore_kernels.matmul.compute import multiply_tiles
from aicore_kernels.matmul.grouped_call import GroupedCall, resolve_call
from aicore_kernels.matmul.tile_table import plan_host_tiles
from aicore_kernels.threads import run_parallel
from aicore_kernels.torch_api.tensors import (
    DtypeOverride,
    float8_e8m0fnu,
    get_format_name,
    require_cpu_tensor,
    require_integers,
    to_array,
    to_tensor,
)
from aicore_kernels.torch_api.weights import PackedWeight, resolve_weights
from moe_common.errors import InputError

# Values of group_type.
NO_SPLIT = -1
SPLIT_M = 0
SPLIT_K = 2

MAX_X_RANK = 6
_PER_WEIGHT_PARAMETERS = ("bias", "antiquant_scale", "antiquant_offset")

OptionalTensors: TypeAlias = Sequence[torch.Tensor] | None
GroupList: TypeAlias = torch.Tensor | Sequence[int]
ComputeOutput: TypeAlias = Callable[[GroupedCall, bool, int], NDArray[Any]]
"""(call, whether the weight is stored transposed, tuning_config[0]) -> `call.allocate_output()`, filled."""


class DeviceDiffersWarning(UserWarning):
    """The result is correct, but a real device would return a different one or reject the call."""


class _CallOptions(NamedTuple):
    """The arguments that apply to every x tensor of a call."""

    compute_output: ComputeOutput
    weight_dtype: DtypeOverride
    bias: OptionalTensors
    antiquant_scale: OptionalTensors
    antiquant_offset: OptionalTensors
    scale: OptionalTensors
    scale_dtype: DtypeOverride
    per_token_scale: OptionalTensors
    per_token_scale_dtype: DtypeOverride
    out_format: str
    split_k: bool
    group_list_type: int
    act_type: int
    tokens_per_expert: int


def run_grouped_matmul(
    compute_output: ComputeOutput,
    x: Sequence[torch.Tensor],
    weight: Sequence[torch.Tensor | PackedWeight],
    *,
    bias: OptionalTensors = None,
    scale: OptionalTensors = None,
    offset: OptionalTensors = None,
    antiquant_scale: OptionalTensors = None,
    antiquant_offset: OptionalTensors = None,
    per_token_scale: OptionalTensors = None,
    group_list: GroupList | None = None,
    activation_input: OptionalTensors = None,
    activation_quant_scale: OptionalTensors = None,
    activation_quant_offset: OptionalTensors = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: DtypeOverride = None,
    x_dtype: DtypeOverride = None,
    weight_dtype: DtypeOverride = None,
    scale_dtype: DtypeOverride = None,
    per_token_scale_dtype: DtypeOverride = None,
) -> list[torch.Tensor]:
    """torch_npu's grouped matmul. Rows after the last group are zero; a device does not write them."""
    _reject_unsupported_arguments(
        offset=offset,
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
    )
    weight_tensors = read_tensor_list("weight", weight)
    split_item, group_list_type, act_type = _read_integer_options(split_item, group_list_type, act_type)
    inputs = [_to_operand("x", tensor, x_dtype) for tensor in read_tensor_list("x", x)]
    _check_input_format(inputs, weight_tensors, group_list, split_item)
    _check_group_type(group_list, group_type, group_list_type, act_type, per_token_scale)
    options = _CallOptions(
        compute_output=compute_output,
        weight_dtype=weight_dtype,
        bias=bias,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        scale=scale,
        scale_dtype=scale_dtype,
        per_token_scale=per_token_scale,
        per_token_scale_dtype=per_token_scale_dtype,
        out_format=inputs[0].format
        if output_dtype is None
        else get_format_name(output_dtype, "output_dtype"),
        split_k=group_type == SPLIT_K,
        group_list_type=group_list_type,
        act_type=act_type,
        tokens_per_expert=0 if tuning_config is None else _read_tuning_config(tuning_config),
    )
    if len(inputs) > 1 or group_list is None:
        return _multiply_pairwise(inputs, weight_tensors, group_list, split_item, options)
    out, groups = _multiply_groups(inputs[0], weight_tensors, _to_group_array(group_list), options)
    return _split_output(out, groups, split_item, options.split_k)


def _split_output(out: torch.Tensor, groups: Groups, split_item: int, split_k: bool) -> list[torch.Tensor]:
    if split_item >= 2:
        return [out]
    if split_k:
        return list(out.unbind())
    return list(out[: groups.total_size].split(groups.sizes.tolist()))


def compute_in_process(call: GroupedCall, weight_transposed: bool, tokens_per_expert: int) -> NDArray[Any]:
    out = call.allocate_output()
    _, m, n = out.shape
    thread_count = torch.get_num_threads()
    # Parallelize over split-K's groups if there are many, and otherwise over the tiles of each matmul.
    if len(call.matmuls) >= 4 * thread_count:
        matmul_thread_count, tile_thread_count = thread_count, 1
    else:
        matmul_thread_count, tile_thread_count = 1, thread_count
    row_groups = Groups.from_sizes([m]) if call.arguments.split_k else call.arguments.groups
    tiles = plan_host_tiles(row_groups, n, tile_thread_count)
    tasks = [(operands, out[index]) for index, operands in enumerate(call.matmuls) if operands]
    task_queue = iter(sorted(tasks, key=lambda task: -task[0].weights.k))  # largest K first

    def compute_remaining_matmuls() -> None:
        for operands, matmul_out in task_queue:
            multiply_tiles(matmul_out, operands, tiles, tile_thread_count)

    run_parallel(compute_remaining_matmuls, matmul_thread_count)
    return out


npu_grouped_matmul = partial(run_grouped_matmul, compute_in_process)
npu_grouped_matmul.__doc__ = run_grouped_matmul.__doc__


def _multiply_groups(
    x: Operand, weight_tensors: list[Any], group_list: ArrayLike, options: _CallOptions
) -> tuple[torch.Tensor, Groups]:
    """Multiply one x tensor, which `group_list` splits along M or K."""
    split_k = options.split_k
    if x.codes.ndim != 2 or (x.codes.shape[1] == 0 and not split_k):
        raise InputError(f"x has shape {x.codes.shape}; expected (M, K) with K of at least 1")
    m = len(x.codes)
    k = x.codes.shape[1] * FORMATS[x.format].values_per_element
    if weight_tensors[0].dtype == torch.float32 and x.format != "fp32" and not options.antiquant_scale:
        raise InputError(
            f"weight is fp32 but x is {x.format}; convert the weight, or pass antiquant_scale if it packs fp4"
        )
    weights, weight_transposed = resolve_weights(weight_tensors, options.weight_dtype, x.format, k, split_k)
    if not split_k:
        groups = read_group_list(
            group_list, options.group_list_type, expert_count=len(weights.data), axis_length=m
        )
    elif options.group_list_type == SPARSE_LIST:
        raise InputError("group_list_type=2 requires split-M; use 0 (cumulative sizes) or 1 (sizes)")
    else:
        groups = read_group_list(group_list, options.group_list_type, axis_length=k)
    is_per_group = len(weight_tensors[0].shape) == 2 and not split_k
    arguments = GroupedArguments(
        x=x,
        weights=weights,
        groups=groups,
        split_k=split_k,
        out_format=options.out_format,
        scale=_stack_operands("scale", options.scale, options.scale_dtype, is_per_group),
        per_token_scale=_stack_operands(
            "per_token_scale", options.per_token_scale, options.per_token_scale_dtype
        ),
        bias=_stack_operands("bias", options.bias, is_per_group=is_per_group),
        antiquant_scale=_stack_operands(
            "antiquant_scale", options.antiquant_scale, is_per_group=is_per_group
        ),
        antiquant_offset=_stack_operands(
            "antiquant_offset", options.antiquant_offset, is_per_group=is_per_group
        ),
        act_type=options.act_type,
    )
    call = resolve_call(arguments)
    if not 0 <= options.tokens_per_expert <= m:
        raise InputError(f"tuning_config[0]={options.tokens_per_expert} is out of range; expected 0 to {m}")
    difference = describe_vendor_difference(groups)
    if difference:
        warnings.warn(difference, DeviceDiffersWarning, stacklevel=3)  # the caller of run_grouped_matmul
    out = options.compute_output(call, weight_transposed, options.tokens_per_expert)
    out_format = "fp32" if out.dtype == np.float32 else options.out_format  # fused operators widen it
    return to_tensor(out if split_k else out[0], out_format), groups


def _multiply_pairwise(
    inputs: list[Operand],
    weight_tensors: list[Any],
    group_list: GroupList | None,
    split_item: int,
    options: _CallOptions,
) -> list[torch.Tensor]:
    """Multiply lists of matrices, with one unquantized x and one weight per group."""
    if len(inputs) != len(weight_tensors) or options.split_k or options.group_list_type:
        raise InputError(
            f"the call has {len(inputs)} x and {len(weight_tensors)} weights; pass one x and a group_list, "
            "or lists of equal length with group_type -1 or 0 and group_list_type 0"
        )
    group_tensors = {name: read_tensor_list(name, getattr(options, name)) for name in _PER_WEIGHT_PARAMETERS}
    for name, tensors in group_tensors.items():
        if len(tensors) not in (0, len(inputs)):
            raise InputError(f"{name} has {len(tensors)} tensors; pass one per weight, {len(inputs)}")
    if any(x.codes.ndim == 0 for x in inputs):
        raise InputError("x contains a scalar tensor; expected shape [M, K]")
    max_rank = MAX_X_RANK if group_list is None and split_item < 2 else 2
    for x in inputs:
        if not 2 <= x.codes.ndim <= max_rank:
            raise InputError(
                f"x has shape {x.codes.shape}; expected (M, K), or up to {MAX_X_RANK} axes with "
                "split_item 0 or 1 and no group_list"
            )
    cumulative_rows = np.cumsum([len(x.codes) for x in inputs]).tolist()
    if group_list is not None and _to_group_array(group_list).tolist() != cumulative_rows:
        raise InputError(
            f"group_list does not match the row counts of the x tensors; pass {cumulative_rows} or omit it"
        )
    outputs = []
    for index, (x, weight) in enumerate(zip(inputs, weight_tensors, strict=True)):
        *batch_shape, k = x.codes.shape
        rows = x._replace(codes=x.codes.reshape(math.prod(batch_shape), k))
        group_options: dict[str, Any] = {
            name: tensors[index : index + 1] for name, tensors in group_tensors.items()
        }
        out, _ = _multiply_groups(rows, [weight], [len(rows.codes)], options._replace(**group_options))
        outputs.append(out.unflatten(0, batch_shape))
    if split_item < 2:
        return outputs
    if len({out.shape[1] for out in outputs}) > 1:
        raise InputError(
            f"the weights differ in N, so split_item={split_item} cannot concatenate the outputs; use 0"
        )
    return [torch.cat(outputs)]


def _reject_unsupported_arguments(**arguments: OptionalTensors) -> None:
    for parameter, value in arguments.items():
        if value is not None and read_tensor_list(parameter, value):
            raise InputError(f"{parameter} is not supported; omit it")


def _read_integer_options(
    split_item: int | None, group_list_type: int | None, act_type: int | None
) -> tuple[int, int, int]:
    """None stands for the default, 0."""
    split_item, group_list_type, act_type = (
        0 if value is None else value for value in (split_item, group_list_type, act_type)
    )
    require_integers(split_item=split_item, group_list_type=group_list_type, act_type=act_type)
    if split_item not in range(4):
        raise InputError(
            f"split_item={split_item} is unknown; use 2 or 3 for one output, 0 or 1 for one per group"
        )
    return split_item, group_list_type, act_type


def _read_tuning_config(tuning_config: Sequence[int]) -> int:
    """The expected number of rows per expert, or 0 if it is unspecified."""
    if not isinstance(tuning_config, list | tuple):
        raise InputError(
            f"tuning_config={tuning_config!r:.40} is not a list; pass [expected rows per expert]"
        )
    tokens_per_expert: int = tuning_config[0] if tuning_config else 0
    require_integers(**{"tuning_config[0]": tokens_per_expert})
    return tokens_per_expert


def _check_input_format(
    inputs: list[Operand], weight_tensors: list[Any], group_list: GroupList | None, split_item: int
) -> None:
    """Reject int4 x, and a quantized x in the call forms that do not support it."""
    if not inputs or not weight_tensors:
        raise InputError("x and weight must each be a list of at least one tensor")
    if inputs[0].format == "int32":
        raise InputError("int32 x contains packed int4, which is supported only for weights; use int8")
    is_quantized = FORMATS[inputs[0].format].bits < 16
    if is_quantized and (split_item < 2 or group_list is None or len(inputs) > 1):
        raise InputError(
            f"a quantized call requires one x, a group_list and split_item 2 or 3, but has {len(inputs)} x, "
            f"{'no' if group_list is None else 'a'} group_list and split_item={split_item}"
        )


def _check_group_type(
    group_list: GroupList | None,
    group_type: int | None,
    group_list_type: int,
    act_type: int,
    per_token_scale: OptionalTensors,
) -> None:
    if group_type is not None:
        require_integers(group_type=group_type)
    if isinstance(group_list, torch.Tensor):
        if group_type not in (SPLIT_M, SPLIT_K):
            raise InputError(
                f"group_type={group_type} is not supported with a group_list; use 0 (split M) or 2 (split K)"
            )
    elif (
        read_tensor_list("per_token_scale", per_token_scale)
        or group_list_type
        or act_type
        or group_type == SPLIT_K
    ):
        raise InputError(
            "torch_npu ignores per_token_scale, group_type, group_list_type and act_type unless group_list "
            "is a tensor; pass torch.tensor(group_list)"
        )
    elif group_type not in (None, NO_SPLIT, SPLIT_M):
        raise InputError(
            f"group_type={group_type} is not supported; use 0 (split M) or -1 (lists of tensors)"
        )


def read_tensor_list(parameter: str, value: Any) -> list[Any]:
    """Validate a list of tensors. None is an empty list."""
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise InputError(
            f"{parameter} is a {type(value).__name__}; pass a list of tensors, as in {parameter}=[tensor]"
        )
    for tensor in value:
        if not (parameter == "weight" and isinstance(tensor, PackedWeight)):
            require_cpu_tensor(tensor, parameter)
    return list(value)


def _to_operand(parameter: str, tensor: torch.Tensor, tag: DtypeOverride) -> Operand:
    if parameter == "scale" and tensor.dtype in (torch.int64, torch.uint64):
        return Operand(tensor.numpy(), "u64")
    if parameter == "antiquant_scale" and tensor.dtype == torch.uint8:  # it has no dtype parameter
        tag = float8_e8m0fnu
    codes, format_name = to_array(tensor, tag, parameter)
    return Operand(codes, format_name)


def _stack_operands(
    parameter: str, tensors: OptionalTensors, tag: DtypeOverride = None, is_per_group: bool = False
) -> Operand | None:
    """An optional argument as one array. If `is_per_group`, it has one tensor per group, like `weight`."""
    operands = [_to_operand(parameter, tensor, tag) for tensor in read_tensor_list(parameter, tensors)]
    if not operands:
        return None
    if len(operands) > 1:
        is_uniform = len({(operand.codes.shape, operand.format) for operand in operands}) == 1
        if not is_per_group or not is_uniform:
            raise InputError(
                f"{parameter} has {len(operands)} tensors; pass one per weight tensor, all of the same shape "
                "and dtype"
            )
    if is_per_group:
        return Operand(np.stack([operand.codes for operand in operands]), operands[0].format)
    return operands[0]


def _to_group_array(group_list: GroupList) -> NDArray[Any]:
    if not isinstance(group_list, torch.Tensor):
        try:
            return np.asarray(group_list)
        except ValueError:
            raise InputError(
                f"group_list={group_list!r:.40} is ragged; pass a flat list of integers"
            ) from None
    require_cpu_tensor(group_list, "group_list")
    if group_list.dtype != torch.int64:
        raise InputError(f"group_list is {group_list.dtype}; expected torch.int64")
    return group_list.numpy()
