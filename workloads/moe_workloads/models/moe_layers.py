"""Which layers of a Hugging Face config are MoE layers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from moe_common.errors import InputError
from moe_workloads.limits import MAX_LAYERS
from moe_workloads.models.config_keys import Config, reject_config
from moe_workloads.models.model import check_integer, parse_layer_ids

_MOE_TYPES = ("moe", "sparse", "hash_moe", "E", 1)
_OTHER_TYPES = ("dense", "mlp", "mamba", "attention", "linear_attention", "full_attention", "M", "*", "-", 0)
_COMPLETE_LISTS = ("block_types", "layer_types", "moe_layer_ids")
"""Each of these parameters lists the MoE layers, and overrides all later rules."""


def parse_layer_count(config: Config) -> int:
    if not config.list_stated_keys("layers"):
        for parameter in ("block_types", "layer_types"):
            if "layers" not in config.defaults and config.get_value(parameter) is not None:
                length = len(_get_list(config, parameter))
                return check_integer(f"the length of {config.get_key(parameter)}", length, 1, MAX_LAYERS)
    return config.get_int("layers", high=MAX_LAYERS)


def parse_moe_layers(config: Config, layer_count: int) -> tuple[int, ...]:
    """The layers that the architecture's rules allow. Its config may repeat them under other keys."""
    parameters = [parameter for parameter in _RULES if config.get_value(parameter) is not None]
    applied_parameters = list(filter(config.has_parameter, parameters))
    if applied_parameters and applied_parameters[0] in _COMPLETE_LISTS:
        applied_parameters = applied_parameters[:1]
        if config.architecture is not None:  # a saved config keeps the defaults of the overridden rules
            parameters = applied_parameters
    allowed_layers = {parameter: set(_RULES[parameter](config, layer_count)) for parameter in parameters}
    layers = set(range(layer_count)).intersection(*(allowed_layers[name] for name in applied_parameters))
    for parameter in parameters:
        if not layers <= allowed_layers[parameter]:
            config.reject_contradiction(parameter)
    if not layers:
        keys = " and ".join(map(config.get_key, applied_parameters))
        raise InputError(
            f"all {layer_count} layers are dense, by {keys}; pass the config.json of an MoE model"
        )
    return tuple(sorted(layers))


def _get_list(config: Config, parameter: str) -> list[Any]:
    """A list, or the characters of a pattern such as `ME*E`."""
    value = config.get_value(parameter)
    if not isinstance(value, list | str):
        raise InputError(f"{config.get_key(parameter)} is {value!r}; it must be a list")
    return list(value)


def _select_by_type(parameter: str, config: Config, layer_count: int) -> Iterable[int]:
    key = config.get_key(parameter)
    layer_types = _get_list(config, parameter)
    # A list of MLP types may continue with the draft layers; a list of blocks defines the layer count.
    if len(layer_types) < layer_count or (parameter == "block_types" and len(layer_types) > layer_count):
        raise InputError(f"{key} must have one entry for each of the {layer_count} layers")
    for layer_type in layer_types:
        if layer_type not in _MOE_TYPES + _OTHER_TYPES:
            reject_config(f"{key} has the unknown layer type {layer_type!r}")
    return [layer for layer in range(layer_count) if layer_types[layer] in _MOE_TYPES]


def _select_listed(config: Config, layer_count: int) -> Iterable[int]:
    return parse_layer_ids(config.get_key("moe_layer_ids"), config.get_value("moe_layer_ids"), MAX_LAYERS)


def _select_unlisted(config: Config, layer_count: int) -> Iterable[int]:
    key = config.get_key("dense_layer_ids")
    dense_layers = [
        check_integer(key, layer, 0, MAX_LAYERS) for layer in _get_list(config, "dense_layer_ids")
    ]
    return set(range(layer_count)).difference(dense_layers)


def _select_from_first(config: Config, layer_count: int) -> Iterable[int]:
    return range(config.get_int("leading_dense_layers", low=0), layer_count)


def _select_to_last(config: Config, layer_count: int) -> Iterable[int]:
    last_layer = config.get_int("last_moe_layer", low=-1)
    return range(layer_count if last_layer == -1 else last_layer + 1)


def _select_by_frequency(config: Config, layer_count: int) -> Iterable[int]:
    """A flag per layer, or a period that starts with the MoE layer."""
    if isinstance(config.get_value("layer_frequency"), list):
        return _select_by_type("layer_frequency", config, layer_count)
    return range(0, layer_count, config.get_int("layer_frequency"))


def _select_by_step(config: Config, layer_count: int) -> Iterable[int]:
    """A period that ends with the MoE layer."""
    step = config.get_int("sparse_step")
    return range(step - 1, layer_count, step)


def _select_by_offset(config: Config, layer_count: int) -> Iterable[int]:
    period = config.get_int("layer_period")
    return range(config.get_int("layer_offset", low=0, high=period - 1), layer_count, period)


_RULES: dict[str, Callable[[Config, int], Iterable[int]]] = {
    "block_types": partial(_select_by_type, "block_types"),
    "layer_types": partial(_select_by_type, "layer_types"),
    "moe_layer_ids": _select_listed,
    "dense_layer_ids": _select_unlisted,
    "leading_dense_layers": _select_from_first,
    "last_moe_layer": _select_to_last,
    "layer_frequency": _select_by_frequency,
    "sparse_step": _select_by_step,
    "layer_period": _select_by_offset,
    "layer_offset": _select_by_offset,
}
"""Parameter -> the layers that it allows to be MoE layers. The complete lists come first."""
