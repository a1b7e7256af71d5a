"""Reads and writes the placement files of SGLang, vllm-ascend and omni-infer.

SGLang numbers all layers of the model, dense ones included; the other two number MoE layers only.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_common.errors import InputError, check_choice, prefix_errors
from moe_common.files import write_output
from moe_runner.deployment.placement import Placement
from moe_runner.deployment.slots import (
    EMPTY_SLOT,
    MAX_DEVICES,
    SlotExperts,
    build_fixed_layout,
    check_layout,
    find_duplicate_replicas,
)
from moe_workloads.file_io.text import read_json
from moe_workloads.models import Model
from moe_workloads.readers.slots import LAYER_LIST_KEY, list_device_experts
from moe_workloads.traces.balance import get_default_ep
from moe_workloads.traces.shared_experts import list_shared_id_counts

SERVER_FORMATS = ("sglang", "vllm-ascend")
SGLANG_KEY = "physical_to_logical_map"
TORCH_SUFFIXES = (".pt", ".pth")


def read_placement(path: Path, model: Model, device_count: int | None) -> Placement:
    """The validated placement of all MoE layers of `model`. Only SGLang's format needs `device_count`."""
    if path.suffix.lower() == ".npy":
        return _read_omni_placement(path, model)
    content = _read_torch_file(path) if path.suffix.lower() in TORCH_SUFFIXES else read_json(path)
    if isinstance(content, dict) and LAYER_LIST_KEY in content:
        return _parse_vllm_placement(path, content[LAYER_LIST_KEY], model)
    if isinstance(content, dict) and SGLANG_KEY in content:
        return _parse_sglang_placement(path, content, model, device_count)
    raise InputError(
        f"{path} is not a placement: expected the key {SGLANG_KEY} (SGLang) or {LAYER_LIST_KEY} "
        "(vllm-ascend), or omni-infer's .npy; to compute one from expert loads, use `moe-runner place`"
    )


def _read_torch_file(path: Path) -> Any:
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many types for a damaged or unsafe file
        raise InputError(f"{path} is not a file of plain tensors; save the map again as JSON") from error


def _parse_sglang_placement(
    path: Path, content: dict[str, Any], model: Model, device_count: int | None
) -> Placement:
    slot_experts = _parse_expert_ids(path, content[SGLANG_KEY], axes=("layers", "slots"))
    notes = []
    extra_keys = [key for key in content if key != SGLANG_KEY]
    if extra_keys:
        notes.append(
            f"{path.name} also has the key {extra_keys[0]!r:.40}, which SGLang would pass as an argument"
        )
    if len(slot_experts) == model.layers:
        slot_experts = slot_experts[list(model.moe_layers)]
    elif len(slot_experts) == len(model.moe_layers):
        notes.append(f"{path.name} lists MoE layers only; SGLang itself needs all {model.layers} layers")
    if device_count is None:
        device_count = get_default_ep(model.experts)
        notes.append(f"{path.name} does not specify its device count: assuming {device_count}; set --ep")
    layer_count, total_slot_count = slot_experts.shape
    if total_slot_count % device_count:
        raise InputError(
            f"{path} has {total_slot_count} slots per layer, which --ep {device_count} does not divide; "
            "give the device count that the file was written for"
        )
    layout = slot_experts.reshape(layer_count, device_count, -1)
    layout, shared_notes = _remove_shared_slots(path, layout, model)
    notes += shared_notes
    _check_file_layout(path, layout, model)

    duplicates = np.argwhere(find_duplicate_replicas(layout))
    if duplicates.size:
        layer_indices, devices = duplicates.T
        notes.append(
            f"{path.name}: {len(np.unique(layer_indices))} layers have two replicas of an expert on one "
            f"device (first: layer {model.moe_layers[layer_indices[0]]}, device {devices[0]}); that wastes "
            "a slot, and vllm-ascend does not allow it"
        )
    return Placement(layout, name=path.name, notes=tuple(notes), server="sglang")


def _parse_vllm_placement(path: Path, layers: Any, model: Model) -> Placement:
    with prefix_errors(path):
        expert_ids = list_device_experts(layers)
    layout = _parse_expert_ids(path, expert_ids, axes=("layers", "devices", "slots"))
    notes = []
    if unsorted_key := _find_unsorted_id_key(layers):
        notes.append(
            f"{path.name}: {unsorted_key} is out of order; the list index is used, as in vllm-ascend"
        )
    if 0 < len(layout) - len(model.moe_layers) <= model.draft_layers:
        notes.append(f"{path.name}: ignored the entries after the last MoE layer, as draft layers")
        layout = layout[: len(model.moe_layers)]
    layout, shared_notes = _remove_shared_slots(path, layout, model)
    notes += shared_notes
    _check_file_layout(path, layout, model)

    duplicates = np.argwhere(find_duplicate_replicas(layout))
    if duplicates.size:
        layer_index, device = duplicates[0]
        raise InputError(
            f"{path}: layer {model.moe_layers[layer_index]}, device {device} has two replicas of an expert, "
            "which vllm-ascend does not allow; `moe-runner place --format vllm-ascend` writes a valid file"
        )
    if (layout[0] != EMPTY_SLOT).sum() > model.experts:
        notes.append(f"{path.name}: vllm-ascend selects a replica by the sender, as --replica-rule rank does")
    return Placement(layout, name=path.name, notes=tuple(notes), replica_rule="rank")


def _find_unsorted_id_key(layers: list[dict[str, Any]]) -> str | None:
    """`layer_id` or `device_id`, if its values do not ascend in a vllm-ascend file."""

    def is_sorted(entries: list[dict[str, Any]], key: str) -> bool:
        ids = [entry[key] for entry in entries if isinstance(entry.get(key), int)]
        return ids == sorted(ids)

    if not is_sorted(layers, "layer_id"):
        return "layer_id"
    if not all(is_sorted(layer["device_list"], "device_id") for layer in layers):
        return "device_id"
    return None


def _read_omni_placement(path: Path, model: Model) -> Placement:
    """The file is a mask [devices, layers, experts]. Devices with fewer experts get empty slots."""
    try:
        mask = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"{path} is not a NumPy array of numbers ({error}); export it again") from error
    layer_count = len(model.moe_layers)
    id_counts = [model.experts + id_count for id_count in (0, *list_shared_id_counts(model))]
    has_valid_shape = (
        mask.shape[1:] in [(layer_count, id_count) for id_count in id_counts]
        and 1 <= len(mask) <= MAX_DEVICES
    )
    if not has_valid_shape or mask.dtype.kind not in "biuf":
        raise InputError(
            f"{path} is {mask.dtype.name} of shape {mask.shape}; omni-infer's array for {model.name} is "
            f"0 or 1 in shape (up to {MAX_DEVICES} devices, {layer_count}, {model.experts}); check --model"
        )
    invalid_values = mask[(mask != 0) & (mask != 1)]
    if invalid_values.size:
        raise InputError(
            f"{path} contains {invalid_values[0]}, but a placement contains only 0 and 1; is it a trace?"
        )
    is_absent = np.asarray(mask == 0).transpose(1, 0, 2)
    slot_count = (~is_absent).sum(axis=-1).max()
    experts = np.argsort(is_absent, kind="stable")[..., :slot_count]
    layout = np.where(np.take_along_axis(is_absent, experts, axis=-1), EMPTY_SLOT, experts)
    layout, notes = _remove_shared_slots(path, layout, model)
    _check_file_layout(path, layout, model)
    return Placement(layout, name=path.name, notes=tuple(notes))


def _remove_shared_slots(path: Path, layout: SlotExperts, model: Model) -> tuple[SlotExperts, list[str]]:
    """The layout without the slots of a fused shared expert, whose ids follow the routed ones, and notes."""
    is_shared = layout >= model.experts
    id_count = int(layout.max(initial=0)) + 1 - model.experts
    if not model.shared_width or not is_shared.any(axis=(1, 2)).all():
        return layout, []
    # A shared expert may have an id for each device. A map of a larger model has more.
    max_id_count = max(*list_shared_id_counts(model), layout.shape[1])
    if id_count > max_id_count or id_count >= model.experts:
        return layout, []
    layout = np.where(is_shared, EMPTY_SLOT, layout)
    layout = np.take_along_axis(layout, np.argsort(layout == EMPTY_SLOT, kind="stable"), axis=-1)
    note = (
        f"{path.name}: ids from {model.experts} are the fused shared expert; dropped its slots, as every "
        "device runs the shared expert on its own tokens"
    )
    return layout[..., (layout != EMPTY_SLOT).any(axis=(0, 1))], [note]


def _parse_expert_ids(path: Path, values: Any, axes: tuple[str, ...]) -> SlotExperts:
    shape_message = f"{path}: expected expert ids shaped [{', '.join(axes)}], in lists of equal length"
    try:
        ids = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(shape_message) from error
    if ids.ndim != len(axes) or not ids.size:
        raise InputError(f"{shape_message}; the shape is {ids.shape}")
    if ids.dtype.kind not in "iuf":
        non_numbers = [value for value in np.asarray(values, object).flat if type(value) not in (int, float)]
        description = f"{non_numbers[0]!r:.40}" if non_numbers else "an integer beyond 64 bits"
        raise InputError(f"{path}: {description} is not an expert id; write integers, without quotes")
    invalid_ids = ids[~((ids >= 0) & (ids < 2**31) & (ids == np.floor(ids)))]
    if invalid_ids.size:
        raise InputError(f"{path}: {invalid_ids[0]} is not an expert id; ids are integers from 0")
    return ids.astype(np.int64)


def _check_file_layout(path: Path, layout: SlotExperts, model: Model) -> None:
    layer_count, _, slot_count = layout.shape
    if layer_count != len(model.moe_layers):
        raise InputError(
            f"{path} has {layer_count} layers, but {model.name} has {len(model.moe_layers)} MoE layers of "
            f"{model.layers} (SGLang lists all layers, vllm-ascend and omni-infer MoE layers); check --model"
        )
    if slot_count > model.experts:
        raise InputError(
            f"{path} gives a device {slot_count} slots for {model.experts} experts; check --ep and --model"
        )
    check_layout(layout, model.experts, np.array(model.moe_layers), str(path))


def check_export_format(server_format: str, path: str | Path | None = None) -> None:
    check_choice("--format", server_format, SERVER_FORMATS)
    if path is not None and Path(path).suffix.lower() in (*TORCH_SUFFIXES, ".npy"):
        raise InputError(f"--out {path} has the extension of another format; the file is JSON, so use .json")


def write_placement(
    path: Path,
    layout: SlotExperts,
    layer_ids: NDArray[np.integer],
    model: Model,
    server_format: str,
    force: bool = False,
) -> None:
    """Write `layout` [layers, devices, slots]. Layers not in `layer_ids` get the contiguous layout."""
    check_export_format(server_format, path)
    check_layout(layout, model.experts, layer_ids, "the placement")
    if (layout == EMPTY_SLOT).any():
        raise ValueError(f"{server_format} does not allow empty slots")
    if server_format == "vllm-ascend" and find_duplicate_replicas(layout).any():
        raise ValueError("vllm-ascend does not allow two replicas of an expert on one device")
    _, device_count, slot_count = layout.shape
    redundant_count = device_count * slot_count - model.experts
    contiguous_layout = build_fixed_layout("contiguous", model.experts, device_count, redundant_count)
    model_layout = np.tile(contiguous_layout, (model.layers, 1, 1))
    model_layout[layer_ids] = layout
    if server_format == "sglang":
        # SGLang would pass any other key as an argument.
        content = {SGLANG_KEY: model_layout.reshape(model.layers, -1).tolist()}
    else:
        content = _serialize_vllm_layout(model_layout[list(model.moe_layers)])
    with write_output(path, force) as temporary_path:
        temporary_path.write_text(json.dumps(content) + "\n")


def _serialize_vllm_layout(layout: SlotExperts) -> dict[str, Any]:
    layers = [
        {
            "layer_id": layer_index,
            "device_count": len(layer_layout),
            "device_list": [
                {"device_id": device, "device_expert": experts} for device, experts in enumerate(layer_layout)
            ],
        }
        for layer_index, layer_layout in enumerate(layout.tolist())
    ]
    return {"moe_layer_count": len(layers), LAYER_LIST_KEY: layers}
