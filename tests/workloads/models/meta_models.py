"""The MoE architectures of transformers, built on the meta device. Shares no table with the config reader."""

import copy
import dataclasses
import importlib
import re
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

EXPERT_COUNT_FIELD = re.compile(r"^    (\w*(?:experts|expert_num|expert_count)): ", re.MULTILINE)
EXPERTS_MODULE = re.compile(r"(?P<layer_name>(?:.*\.)?(?:layers|blocks)\.(?P<layer>\d+))\.(?:\w+\.)?experts")
SHARED_MODULE = re.compile(r"(\w+\.)?shared_(experts?|mlp)")
LAYER_CHILD = re.compile(r"(?:layers|blocks)\.(\d+)\.(?:norm_attn_norm\.)?\w+")
ATTENTION_CLASS = re.compile(r"(Attention|DeltaNet|Mamba(2Mixer|Layer))$")
ACTIVATION_FUNCTIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x) ** 2,
}


def find_moe_config_classes():
    """Model type -> class, for each config with an expert count, directly or in a default sub-config."""
    auto = importlib.import_module("transformers.models.auto.configuration_auto")
    directory = Path(transformers.__file__).parent / "models"
    sources = {path.parent.name: path.read_text() for path in directory.glob("*/configuration_*.py")}
    module_names = {name: auto.model_type_to_module_name(name) for name in auto.CONFIG_MAPPING_NAMES}
    moe_modules = {name for name, source in sources.items() if EXPERT_COUNT_FIELD.search(source)}
    moe_type = re.compile("|".join(f'"{name}"' for name in module_names if module_names[name] in moe_modules))
    moe_modules |= {name for name, source in sources.items() if moe_type.search(source)}
    moe_modules.remove("gemma4_assistant")  # its validation forbids the experts of its sub-config
    classes = {name: auto.CONFIG_MAPPING[name] for name in module_names if module_names[name] in moe_modules}
    return {name: config_class for name, config_class in classes.items() if has_experts(config_class)}


def has_experts(config_class):
    if any(name.endswith("experts") for name in list_field_names(config_class)):
        return True
    return bool(config_class.sub_configs) and bool(re.search(r"experts': ", str(config_class().to_dict())))


def list_field_names(config_class):
    return [field.name for field in dataclasses.fields(config_class)]


def build_config(config_class, values):
    return config_class(**copy.deepcopy(values))


def build_network(config):
    """The model without a head, whose weights take no memory."""
    if type(config) in transformers.MODEL_MAPPING:
        network_class = transformers.MODEL_MAPPING[type(config)]
    else:
        module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
        network_class = next(
            value
            for name, value in vars(module).items()
            if re.search(r"(?<!PreTrained)Model$", name)
            and getattr(value, "config_class", None) is type(config)
        )
    with torch.device("meta"):
        return network_class(config)


def count_weights(module):
    parameters = module.named_parameters()
    return sum(value.numel() for name, value in parameters if not re.search("bias|norm", name))


def identify_activation(experts):
    function = getattr(experts, "act_fn", None) or getattr(
        getattr(experts, "mlp", None), "activation_fn", None
    )
    if function is None or "SwiGLU" in type(function).__name__:
        return "silu"  # a clamped variant of SwiGLU
    x = torch.tensor([-1.0, 2.0])
    return next(
        name for name, f in ACTIVATION_FUNCTIONS.items() if torch.allclose(function(x), f(x), atol=1e-3)
    )


def measure_moe_layers(network):
    """Layer id -> (routed parameter count, shared parameter count, activation)."""
    layers = {}
    for name, experts in network.named_modules():
        if match := EXPERTS_MODULE.fullmatch(name):
            layer = network.get_submodule(match["layer_name"])
            shared_modules = [
                module for name, module in layer.named_modules() if SHARED_MODULE.fullmatch(name)
            ]
            if hasattr(layer, "experts"):  # Gemma's dense MLP is a sibling of its experts
                shared_modules.append(layer.mlp)
            shared_count = sum(map(count_weights, shared_modules))
            layers[int(match["layer"])] = (count_weights(experts), shared_count, identify_activation(experts))
    return layers


def count_matrix_weights(module):
    """Without norms, biases and convolutions. Only the experts are stored as 3-D arrays."""
    return sum(
        value.numel()
        for name, value in module.named_parameters()
        if value.ndim >= 2 and not re.search(r"bias|conv1d", name)
    )


def find_attention_modules(network):
    """Layer id -> its attention, linear attention or Mamba module."""
    return {
        int(match[1]): module
        for name, module in network.named_modules()
        if (match := LAYER_CHILD.fullmatch(name)) and ATTENTION_CLASS.search(type(module).__name__)
    }


def measure_cached_size(attention):
    """Elements that a token adds to the KV cache, from the projections that produce them; 0 for a state."""
    outputs = {name: module.out_features for name, module in attention.named_children() if is_linear(module)}
    if "k_proj" in outputs:  # Gemma's values may come from the key projection
        return outputs["k_proj"] + outputs.get("v_proj", outputs["k_proj"])
    if "Lightning" not in type(attention).__name__ and (name := {"Wqkv", "qkv_proj"} & outputs.keys()):
        output = attention.o_proj if hasattr(attention, "o_proj") else attention.out_proj
        return outputs[name.pop()] - output.in_features
    return outputs.get("kv_a_proj_with_mqa") or outputs.get("kv_proj", 0)


def is_linear(module):
    return isinstance(module, torch.nn.Linear)


def measure_windows(config):
    """For each layer, the window of the cache that transformers allocates, or 0."""
    return [getattr(layer, "sliding_window", 0) for layer in transformers.DynamicCache(config=config).layers]


def measure_states(config):
    """Layer id -> sorted shape of a request's recurrent state, after one token through a real network."""
    with torch.no_grad():
        cache = transformers.AutoModel.from_config(config)(
            torch.tensor([[0]]), use_cache=True
        ).past_key_values
    if hasattr(cache, "linear_cache"):  # MiniMax
        states = dict(enumerate(cache.linear_cache))
    else:
        states = {
            index: getattr(layer, "recurrent_states", {}).get(0) for index, layer in enumerate(cache.layers)
        }
    return {index: sorted(state.shape[1:]) for index, state in states.items() if torch.is_tensor(state)}
