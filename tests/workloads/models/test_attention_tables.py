"""The attention, dense layers and vocabulary of TOML model files."""

import json
import re
from dataclasses import asdict, fields, replace
from pathlib import Path

import pytest

from moe_common.errors import InputError
from moe_workloads.models import MODELS, load_model
from moe_workloads.models.attention import Attention

SIZES = "experts = 8\ntop_k = 2\nhidden = 64\nexpert_width = 32\nlayers = 4\n"
WHOLE_SIZES = SIZES + "vocabulary = 100\n"
GQA = '[[attention]]\nkind = "gqa"\nheads = 8\nkv_heads = 2\nhead_dim = 16\n'
MLA = '[[attention]]\nkind = "mla"\nheads = 8\nhead_dim = 24\nvalue_dim = 16\nkv_rank = 32\nrope_dim = 8\n'
LINEAR = '[[attention]]\nkind = "linear"\nheads = 8\nkv_heads = 4\nhead_dim = 32\n'
COMPRESSED = '[[attention]]\nkind = "compressed"\nheads = 8\nhead_dim = 32\nwindow = 16\noutput_rank = 8\n'
INDEXER = "index_heads = 2\nindex_dim = 8\nindex_top_k = 64\n"


def load_model_text(directory, text):
    path = directory / "mine.toml"
    path.write_text(text)
    return load_model(path)


def format_values(values):
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())


def get_cache_shape(model):
    return model.kv_heads, model.kv_dim, model.kv_tensors


@pytest.mark.parametrize("name", MODELS)
def test_file_can_describe_each_preset(tmp_path, name):
    """The cache shape and the dense layers are left to their defaults."""
    omitted_keys = ("attention", "attention_error", "kv_heads", "kv_dim", "kv_tensors", "dense_layers")
    text = format_values({key: value for key, value in vars(MODELS[name]).items() if key not in omitted_keys})
    defaults = {field.name: field.default for field in fields(Attention)}
    for record in MODELS[name].attention:
        values = {key: value for key, value in asdict(record).items() if value != defaults[key]}
        if record.kind == "compressed":
            del values["value_dim"]
        text += "[[attention]]\n" + format_values(values)
    assert load_model_text(tmp_path, text) == MODELS[name]


@pytest.mark.parametrize(
    "table", [GQA, GQA.replace("gqa", "GQA"), GQA.replace("[[attention]]", "[attention]")]
)
def test_table_defaults_to_all_layers(tmp_path, table):
    model = load_model_text(tmp_path, WHOLE_SIZES + table)
    assert model.attention == (
        Attention("gqa", (0, 1, 2, 3), heads=8, head_dim=16, value_dim=16, kv_heads=2),
    )


def test_layers_may_have_one_block_each(tmp_path):
    layers = 'moe_layers = "1-3/2"\ndense_layers = []\n'
    model = load_model_text(tmp_path, f"{WHOLE_SIZES}{layers}{LINEAR}layers = [0]\n{GQA}layers = [2]")
    assert [(record.kind, record.layers) for record in model.attention] == [("linear", (0,)), ("gqa", (2,))]
    assert get_cache_shape(model) == (2, 16, 2)
    expert_count, linear_count, gqa_count = 8 * 64 * (3 * 32 + 1), 64 * (256 + 768 + 16), 64 * (256 + 64)
    assert model.parameter_count == 2 * expert_count + linear_count + gqa_count + 2 * 100 * 64


def test_stated_cache_shape_selects_table(tmp_path):
    text = f'{WHOLE_SIZES}kv_tensors = 1\n{GQA}layers = [0]\n{MLA}layers = "1-3"'
    assert get_cache_shape(load_model_text(tmp_path, text)) == (1, 40, 1)


def test_tables_replace_attention_and_cache_shape_of_base(tmp_path):
    model = load_model_text(tmp_path, f'base = "deepseek-v3"\n{GQA}')
    assert [(record.kind, len(record.layers)) for record in model.attention] == [("gqa", 61)]
    assert get_cache_shape(model) == (2, 16, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GQA.replace("gqa", "mha"), "attention table 1: kind 'mha' is unknown"),
        (GQA.replace('kind = "gqa"', ""), "missing kind"),
        (GQA + "kv_rank = 8", "for kind 'gqa', the key 'kv_rank' is unknown.*set another kind"),
        (GQA + "dense_width = 8", r"the key 'dense_width' is unknown.*above \[\[attention"),
        (GQA.replace("kv_heads = 2\n", ""), "missing kv_heads, which kind 'gqa' requires"),
        (MLA.replace("value_dim = 16\n", ""), "missing value_dim, which kind 'mla' requires"),
        (GQA.replace("heads = 8", "heads = 0"), "heads is 0"),
        (GQA.replace("kv_heads = 2", "kv_heads = 3"), "kv_heads is 3; it must divide heads, 8"),
        (GQA + "value_dim = 0", "value_dim is 0"),
        (GQA + "window = -1", "window is -1"),
        (GQA + "output_gate = 1", "output_gate is 1"),
        (GQA + "shared_kv_projection = true\nvalue_dim = 8", "value_dim is 8; .* equal head_dim"),
        (GQA + "layers = []", "layers is empty"),
        (GQA + 'layers = "0-4"', "layers has '0-4'.* 0 to 3"),
        (GQA + MLA + "layers = [2]", "attention table 2: layer 2 is also in table 1"),
        (MLA.replace("rope_dim = 8", "rope_dim = 24"), "rope_dim is 24; it must be less than head_dim"),
        (MLA.replace("kv_rank = 32", "kv_rank = 0"), "kv_rank is 0"),
        (MLA + "index_top_k = 64", "index_heads, index_dim and index_top_k .* set all or none"),
        (COMPRESSED.replace("window = 16", "window = 0"), "window is 0"),
        (COMPRESSED + "output_groups = 0", "output_groups is 0"),
        (COMPRESSED + "output_groups = 3", "output_groups is 3; it must divide heads"),
        (COMPRESSED + INDEXER, "compression is 0"),
        (LINEAR, "missing kv_heads, kv_dim"),
        ("kv_dim = 32\n" + GQA, "the model has kv_dim = 32, but its attention has .*kv_dim = 16"),
        ('moe_layers = "1-3"\n' + GQA, "missing dense_width for layer 0"),
        (f'moe_layers = "1-3"\ndense_layers = []\n{GQA}layers = [1]', "layer 0 is empty"),
    ],
)
def test_invalid_table_error_names_file_and_key(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"mine\.toml: .*{message}"):
        load_model_text(tmp_path, WHOLE_SIZES + text)


def test_attention_requires_vocabulary(tmp_path):
    with pytest.raises(InputError, match="missing vocabulary"):
        load_model_text(tmp_path, SIZES + GQA)


@pytest.mark.parametrize("layer_count", [4, 100])
@pytest.mark.parametrize("name", MODELS)
def test_inherited_attention_has_each_layer_once(tmp_path, name, layer_count):
    model = load_model_text(tmp_path, f'base = "{name}"\nlayers = {layer_count}')
    assert sorted(layer for record in model.attention for layer in record.layers) == list(range(layer_count))
    assert model.dense_layers == MODELS[name].dense_layers


@pytest.mark.parametrize(
    ("name", "layer_count", "expected"),
    [
        ("gpt-oss-120b", 41, [range(0, 41, 2), range(1, 41, 2)]),
        ("deepseek-v4-flash", 48, [range(2), range(2, 48, 2), range(3, 48, 2)]),
        ("deepseek-v4-flash", 3, [range(2), [2]]),
    ],
)
def test_inherited_layer_kinds_keep_alternating(tmp_path, name, layer_count, expected):
    model = load_model_text(tmp_path, f'base = "{name}"\nlayers = {layer_count}')
    assert [record.layers for record in model.attention] == list(map(tuple, expected))


def test_inherited_dense_layers_follow_moe_layers(tmp_path):
    model = load_model_text(tmp_path, 'base = "deepseek-v3"\nlayers = 6\nmoe_layers = "1-5/2"')
    assert (model.dense_layers, model.dense_width, model.attention_error) == ((0, 2, 4), 18432, "")


@pytest.mark.parametrize(
    ("name", "line", "changes"),
    [
        ("gpt-oss-120b", "kv_heads = 4", {"kv_heads": 4}),
        ("gpt-oss-120b", "kv_dim = 128", {"head_dim": 128, "value_dim": 128}),
        ("deepseek-v3", "kv_dim = 320", {"kv_rank": 256}),
    ],
)
def test_inherited_attention_follows_cache_shape(tmp_path, name, line, changes):
    expected = tuple(replace(record, **changes) for record in MODELS[name].attention)
    assert load_model_text(tmp_path, f'base = "{name}"\n{line}').attention == expected


@pytest.mark.parametrize(
    ("name", "line", "reason"),
    [
        ("deepseek-v3", "kv_heads = 8", "kv_heads = 8"),
        ("deepseek-v3", "kv_dim = 64", "kv_dim = 64"),
        ("deepseek-v3", "attention = []", "no [[attention]] table"),
        ("deepseek-v4-pro", "kv_dim = 256", "kv_dim = 256"),
        ("mixtral-8x7b", "kv_heads = 5", "kv_heads = 5"),
        ("mixtral-8x7b", "kv_tensors = 1", "kv_tensors = 1"),
        ("mixtral-8x7b", 'moe_layers = "1-31"', "dense_width is missing"),
    ],
)
def test_attention_that_cannot_be_inherited_is_uncovered(tmp_path, name, line, reason):
    model = load_model_text(tmp_path, f'base = "{name}"\n{line}')
    assert model.attention == ()
    assert reason in model.attention_error


def test_documented_examples_load(tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "models.md").read_text(encoding="utf-8")
    models = [load_model_text(tmp_path, text) for text in re.findall(r"```toml\n(.*?)```", page, re.DOTALL)]
    assert [bool(model.attention) for model in models] == [False, True, True]
