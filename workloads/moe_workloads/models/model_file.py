"""A user's description of a model: a TOML file whose keys are the fields of `Model`."""

from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from moe_common.errors import InputError, check_choice, prefix_errors
from moe_common.toml import parse_toml
from moe_workloads.file_io.text import open_text
from moe_workloads.limits import MAX_EXPERTS, MAX_LAYERS, MAX_TOP_K
from moe_workloads.models.attention import Attention
from moe_workloads.models.attention_tables import (
    CacheShape,
    inherit_attention,
    list_cache_shapes,
    parse_attention_tables,
)
from moe_workloads.models.model import (
    ACTIVATIONS,
    MAX_SIZE,
    Model,
    check_flag,
    check_integer,
    parse_layer_ids,
)
from moe_workloads.models.presets import MODELS

_MAX_RESIDUAL_STREAMS = 64
_INTEGER_BOUNDS = {
    "experts": (1, MAX_EXPERTS),
    "top_k": (1, MAX_TOP_K),
    "hidden": (1, MAX_SIZE),
    "expert_width": (1, MAX_SIZE),
    "layers": (1, MAX_LAYERS),
    "shared_width": (0, MAX_SIZE),
    "kv_heads": (1, MAX_SIZE),
    "kv_dim": (1, MAX_SIZE),
    "kv_tensors": (1, 2),
    "expert_groups": (1, MAX_EXPERTS),
    "draft_layers": (0, MAX_LAYERS),
    "latent_size": (0, MAX_SIZE),
    "vocabulary": (1, MAX_SIZE),
    "dense_width": (0, MAX_SIZE),
    "residual_streams": (1, _MAX_RESIDUAL_STREAMS),
}


def read_model_file(path: Path) -> Model:
    with open_text(path) as file:
        text = file.read()
    with prefix_errors(path):
        return _parse_model({"name": path.stem} | parse_toml(text))


def _parse_model(stated_values: dict[str, Any]) -> Model:
    keys = [field.name for field in fields(Model) if field.name != "attention_error"]
    for key in stated_values:
        check_choice("the key", key, ["base", *keys])
    defaults = {field.name: field.default for field in fields(Model) if field.default is not MISSING}
    defaults |= {"shared_width": 0, "moe_layers": (0,)}
    base = None
    if "base" in stated_values:
        base_name = str(stated_values.pop("base")).lower()
        check_choice("base", base_name, MODELS)
        base = MODELS[base_name]
        defaults = vars(base)
    values = defaults | stated_values
    if "attention" in stated_values and "layers" in values:
        layer_count = check_integer("layers", values["layers"], *_INTEGER_BOUNDS["layers"])
        values["attention"] = parse_attention_tables(values["attention"], layer_count)
        values |= _select_cache_shape(values["attention"], stated_values)
    if missing_keys := [key for key in keys if key not in values]:
        raise InputError(f'missing {", ".join(missing_keys)}; add them, or extend a preset: base = "glm-4.5"')

    for key, (low, high) in _INTEGER_BOUNDS.items():
        if key in stated_values:
            values[key] = check_integer(key, values[key], low, high)
    if "moe_layers" in stated_values:
        values["moe_layers"] = parse_layer_ids("moe_layers", values["moe_layers"], values["layers"])
    else:  # the base's leading dense layers are kept if `layers` changes
        values["moe_layers"] = tuple(range(defaults["moe_layers"][0], values["layers"]))
    if "dense_layers" in stated_values:
        values["dense_layers"] = parse_layer_ids("dense_layers", values["dense_layers"], values["layers"])
    else:
        values["dense_layers"] = tuple(sorted(set(range(values["layers"])).difference(values["moe_layers"])))
    model = Model(**values)
    _check_model(model)

    if base is not None and "attention" not in stated_values:
        return _apply_base_attention(model, base)
    if not model.attention:
        return _remove_attention(model, "the model file has no [[attention]] table")
    _check_whole_model(model)
    return model


def _select_cache_shape(records: tuple[Attention, ...], stated_values: dict[str, Any]) -> dict[str, Any]:
    """The first record's cache shape that agrees with the stated keys; empty if no record has a cache."""
    shapes = [shape._asdict() for shape in list_cache_shapes(records)]
    stated_shape = {key: stated_values[key] for key in CacheShape._fields if key in stated_values}
    for shape in shapes:
        if shape | stated_shape == shape:
            return shape
    if shapes:
        raise InputError(
            f"the model has {_format_values(stated_shape)}, but its attention has "
            f"{_format_values(shapes[0])}; omit {' and '.join(stated_shape)} above the tables"
        )
    return {}


def _format_values(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {value!r}" for key, value in values.items())


def _apply_base_attention(model: Model, base: Model) -> Model:
    shape = CacheShape(model.kv_heads, model.kv_dim, model.kv_tensors)
    records = inherit_attention(base, model.layers, shape)
    if not records:
        reason = f"the attention of base {base.name!r} cannot have {_format_values(shape._asdict())}"
        return _remove_attention(model, reason)
    if model.dense_layers and not model.dense_width:
        return _remove_attention(model, f"dense_width is missing, and base {base.name!r} has no dense layers")
    return replace(model, attention=records)


def _remove_attention(model: Model, reason: str) -> Model:
    dense_layers = model.dense_layers if model.dense_width else ()
    return replace(model, attention=(), attention_error=reason, dense_layers=dense_layers)


def _check_model(model: Model) -> None:
    if not isinstance(model.name, str) or not model.name.strip() or not model.name.isprintable():
        raise InputError(f"name is {model.name!r}; it must be one line of text, in quotes")
    check_flag("gated", model.gated)
    check_flag("tied_embeddings", model.tied_embeddings)
    check_choice("activation", model.activation, ACTIVATIONS)
    if not model.moe_layers:
        raise InputError(f"all {model.layers} layers are dense; list at least one layer in moe_layers")
    if model.top_k > model.experts:
        raise InputError(f"top_k is {model.top_k}; it must not exceed experts, {model.experts}")
    if model.experts % model.expert_groups:
        raise InputError(f"expert_groups is {model.expert_groups}; it must divide experts, {model.experts}")
    if repeated_layers := set(model.dense_layers).intersection(model.moe_layers):
        raise InputError(f"layer {min(repeated_layers)} is in dense_layers and moe_layers; list it in one")


def _check_whole_model(model: Model) -> None:
    """A file that describes the attention must describe the rest of a step too."""
    if not model.vocabulary:
        raise InputError("missing vocabulary, which [[attention]] requires; add it above the tables")
    if model.dense_layers and not model.dense_width:
        raise InputError(
            f"missing dense_width for layer {model.dense_layers[0]}, which is not in moe_layers; "
            "add it, or set dense_layers = [] if the other layers have no MLP"
        )
    attention_layers = (record.layers for record in model.attention)
    if layers := set(range(model.layers)).difference(model.moe_layers, model.dense_layers, *attention_layers):
        raise InputError(
            f"layer {min(layers)} is empty; list it in moe_layers, dense_layers or an [[attention]] table"
        )
