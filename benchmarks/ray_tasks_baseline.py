"""The baseline of `replay --execute all`: a plain Ray task for each work item, running PyTorch.

`python -m benchmarks.ray_tasks_baseline TRACE MODEL EP QUANT IMPLEMENTATION` is timed as a whole.
It gets this project's forked workers, random generator and quantizers, and has no scatter_list and no
verification.
"""

import hashlib
import sys
import warnings
from typing import NamedTuple

import numpy as np
import ray

import moe_runner
from aicore_kernels.formats import FORMATS
from aicore_kernels.quantize import quantize_rows, swiglu_quantize
from moe_runner.deployment.deployment import make_deployment
from moe_runner.execution.operands import generate_expert_operands, generate_input_rows
from moe_runner.execution.ray_start import ray_session

LAYER_PREFIX = "layer: "
"""Marks the implementations of `torch_layer`, most of which do not quantize the activations."""


class Implementation(NamedTuple):
    quant: str
    name: str


def select_chip(quant):
    return "910b2" if quant == "w4a8" else "950pr"


def list_implementation_names(mode):
    from benchmarks import torch_baselines, torch_layer

    names = []
    if mode.weight_format == mode.activation_format:
        names += torch_baselines.list_implementations(mode.weight_format, mode.scaling, k=128)
    if mode.name in ("w8a8", "w4a8", "w4a8-mx"):
        names += [LAYER_PREFIX + name for name in torch_layer.list_implementations(mode.name)]
    return names


def _get_layer_implementation(implementation):
    from benchmarks import torch_layer

    name = implementation.name.removeprefix(LAYER_PREFIX)
    return torch_layer.list_implementations(implementation.quant)[name]


def generate_weights(implementation, operators, layer, experts, is_unpacked=False):
    """(codes, scales) of each matmul. Random codes suit any layout, so only a comparison unpacks them."""
    projections = []
    for operator in operators:
        operands = generate_expert_operands(operator, 0, layer, experts)
        codes, scales = operands.weights.data, operands.weight_scale
        if is_unpacked:
            codes = _unpack_codes(implementation, operator.kernel, codes)
        if operands.scaling == "mx":
            scales = scales.swapaxes(1, 2).copy()
        projections.append((codes, scales))
    return projections


def _unpack_codes(implementation, kernel, packed_codes):
    import torch

    words = packed_codes.view(np.uint32).reshape(*packed_codes.shape[:2], -1, 16)
    codes = words.swapaxes(2, 3).copy().view(FORMATS[kernel.weight_format].storage)
    codes = codes.reshape(len(codes), kernel.n, -1)
    if kernel.weight_format == "int4":
        signed_bytes = torch.from_numpy(codes.view(np.int8))
        values = torch.stack([signed_bytes << 4, signed_bytes], dim=-1).flatten(2) >> 4
        return np.stack(list(map(_get_layer_implementation(implementation).convert_codes, values)))
    if kernel.scaling == "mx" or implementation.name.startswith(LAYER_PREFIX):
        return codes
    return codes.swapaxes(1, 2).copy()


def run_expert_mlp(implementation, operators, projections, x, group_sizes):
    """One work item. `x` and the result are bf16 bits."""
    from benchmarks.harness import keep_freed_memory

    keep_freed_memory()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    run_mlp = _run_layer_mlp if implementation.name.startswith(LAYER_PREFIX) else _run_quantized_mlp
    return run_mlp(implementation, operators, projections, x, group_sizes)


def _run_layer_mlp(implementation, operators, projections, x, group_sizes):
    import torch

    from benchmarks.torch_layer import run_expert

    multiply, _, convert_scale = _get_layer_implementation(implementation)

    def get_expert_weight(kernel, codes, scales):
        if kernel.scaling == "mx":
            return torch.from_numpy(codes.reshape(kernel.n, -1)), torch.from_numpy(scales.view(np.uint8))
        scale = convert_scale(torch.from_numpy(scales).T.bfloat16(), kernel.k)
        return torch.from_numpy(codes.view(np.int8).reshape(kernel.n, -1)), scale

    outputs = []
    for expert, rows in enumerate(torch.from_numpy(x).view(torch.bfloat16).split(group_sizes)):
        if len(rows):
            weights = [
                get_expert_weight(operator.kernel, codes[expert], scales[expert])
                for operator, (codes, scales) in zip(operators, projections, strict=True)
            ]
            outputs.append(run_expert(multiply, weights, rows))
    return torch.cat(outputs).view(torch.uint16).numpy()


def _run_quantized_mlp(implementation, operators, projections, x, group_sizes):
    import torch

    from aicore_kernels.torch_api.tensors import to_tensor
    from benchmarks import torch_baselines

    for quantize, operator, (codes, scales) in zip(
        (quantize_rows, swiglu_quantize), operators, projections, strict=True
    ):
        kernel = operator.kernel
        format_name = kernel.weight_format
        x_codes, x_scale = quantize(x, format_name, kernel.scaling)
        codes = codes.view(FORMATS[format_name].storage)
        weight_scale = None if scales is None else torch.from_numpy(scales)
        if kernel.scaling == "mx":
            weight = to_tensor(codes.reshape(len(codes), kernel.n, -1), format_name).transpose(1, 2)
            weight_scale = weight_scale.view(torch.uint8).unflatten(2, (-1, 2)).transpose(1, 2)
        else:
            weight = to_tensor(codes.reshape(len(codes), kernel.k, -1), format_name)
            weight_scale = weight_scale.squeeze(1) if kernel.scaling == "channel" else weight_scale
        multiply = torch_baselines.list_implementations(format_name, kernel.scaling, kernel.k)[
            implementation.name
        ]
        x_scale = None if x_scale is None else torch.from_numpy(x_scale)
        out = torch_baselines.multiply_groups(
            multiply, to_tensor(x_codes, format_name), x_scale, weight, weight_scale, group_sizes
        )
        x = out.view(torch.uint16).numpy()
    return x


def generate_rows(operators, layer, step, experts, group_sizes):
    rows = np.concatenate([np.arange(size) for size in group_sizes])
    return generate_input_rows(operators[0].kernel.k, 0, layer, step, experts.repeat(group_sizes), rows)


def run_work_item(implementation, operators, projections, layer, step, experts, group_sizes):
    x = generate_rows(operators, layer, step, experts, group_sizes)
    return hashlib.sha256(run_expert_mlp(implementation, operators, projections, x, group_sizes)).hexdigest()


def main(trace_path, model, ep, quant, implementation_name):
    implementation = Implementation(quant, implementation_name)
    operators = make_deployment(model, select_chip(quant), quant).routed_matmuls
    trace = moe_runner.load_trace(trace_path, model=model)
    device_experts = np.arange(trace.counts.shape[2]).reshape(int(ep), -1)
    preload = ["benchmarks.torch_layer", "aicore_kernels.torch_api", "benchmarks.ray_tasks_baseline"]
    with ray_session(object_store_bytes=2**32, preload=preload):
        remote_generate, remote_run = ray.remote(generate_weights), ray.remote(run_work_item)
        previous_handles = []
        for layer_index, layer in enumerate(trace.layer_ids):
            for experts in device_experts:
                weights = remote_generate.remote(implementation, operators, layer, experts)
                step_sizes = zip(trace.step_ids, trace.counts[:, layer_index, experts].tolist(), strict=True)
                handles = [
                    remote_run.remote(implementation, operators, weights, layer, step, experts, sizes)
                    for step, sizes in step_sizes
                    if any(sizes)
                ]
                ray.get(previous_handles)  # two devices' weights are in the store at a time
                previous_handles = handles
        ray.get(previous_handles)


if __name__ == "__main__":
    from benchmarks import (
        ray_tasks_baseline,  # so that workers import its functions instead of unpickling them
    )

    ray_tasks_baseline.main(*sys.argv[1:])
