from dataclasses import replace

import pytest

from moe_common.errors import InputError
from moe_workloads.models import MODELS, Model, load_model

SIZES = "experts = 8\ntop_k = 2\nhidden = 64\nexpert_width = 32\nlayers = 12\nkv_heads = 2\nkv_dim = 16\n"


def load_model_text(directory, text):
    """Write `text` as a Windows editor does, and load it."""
    path = directory / "mine.TOML"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    return load_model(str(path))


def test_file_sets_each_field(tmp_path):
    text = SIZES + 'shared_width = 48\nlatent_size = 24\ngated = false\nactivation = "relu2"\n'
    assert load_model_text(tmp_path, text) == Model(
        name="mine",
        experts=8,
        top_k=2,
        hidden=64,
        expert_width=32,
        layers=12,
        moe_layers=tuple(range(12)),
        shared_width=48,
        kv_heads=2,
        kv_dim=16,
        latent_size=24,
        gated=False,
        activation="relu2",
        attention_error="the model file has no [[attention]] table",
    )


@pytest.mark.parametrize("name", MODELS)
def test_base_alone_equals_preset(tmp_path, name):
    assert load_model_text(tmp_path, f'base = "{name.upper()}"') == replace(MODELS[name], name="mine")


@pytest.mark.parametrize("layer_count", [10, 70])
def test_moe_layers_of_base_follow_layer_count(tmp_path, layer_count):
    model = load_model_text(tmp_path, f'base = "deepseek-v3"\nlayers = {layer_count}')
    assert model.moe_layers == tuple(range(3, layer_count))


@pytest.mark.parametrize("value", ['"1, 3-4, 7-11/2"', '[11, 1, "3 - 4", 7, 9]', '"1,3,4,7-11/2,"'])
def test_layer_ranges_include_both_ends(tmp_path, value):
    assert load_model_text(tmp_path, f"{SIZES}moe_layers = {value}").moe_layers == (1, 3, 4, 7, 9, 11)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("expert = 8", "the key 'expert' is unknown.*experts"),
        ("experts = 0", "experts is 0"),
        ("experts = 4", "top_k is 8; it must not exceed experts, 4"),
        ("experts = 100", "expert_groups is 8; it must divide experts, 100"),
        ("hidden = true", "hidden is True"),
        ("layers = 1_000_000_000", "layers is 1000000000"),
        ("layers = 3", "all 3 layers are dense"),
        ("moe_layers = []", "all 61 layers are dense"),
        ("moe_layers = 58", "moe_layers is 58; it must be a list"),
        ('moe_layers = "3-61"', "moe_layers has '3-61'.* 0 to 60"),
        ('moe_layers = "9-3"', "moe_layers has '9-3'"),
        ('moe_layers = "3-9/0"', "moe_layers has '3-9/0'"),
        ("moe_layers = [0, 1, 1]", "moe_layers has layer 1 twice"),
        ("moe_layers = 3-60", "invalid TOML.*line 2"),
        ('gated = "no"', "gated is 'no'"),
        ('activation = "tanh"', "activation 'tanh' is unknown"),
        ("name = 3", "name is 3"),
        ('attention_error = "none"', "the key 'attention_error' is unknown"),
        ("vocabulary = 0", "vocabulary is 0"),
        ("residual_streams = 0", "residual_streams is 0"),
        ("tied_embeddings = 1", "tied_embeddings is 1"),
        ('dense_layers = "0-3"', "layer 3 is in dense_layers and moe_layers"),
        ('attention = "mla"', "attention is 'mla'; it must be tables"),
    ],
)
def test_invalid_value_error_names_file_and_key(tmp_path, line, message):
    with pytest.raises(InputError, match=rf"mine\.TOML: .*{message}"):
        load_model_text(tmp_path, f'base = "deepseek-v3"\n{line}')


@pytest.mark.parametrize(
    ("text", "message"), [("experts = 8", "missing top_k, hidden"), ('base = "gpt"', "base 'gpt' is unknown")]
)
def test_incomplete_file_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_model_text(tmp_path, text)
