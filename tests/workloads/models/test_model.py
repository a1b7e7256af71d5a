import pytest

from moe_common.errors import InputError
from moe_workloads.models import MODELS, load_model


def test_presets_have_known_kv_cache_sizes():
    expected = {
        "granite-3.1-1b": 49_152,
        "deepseek-v3": 70_272,
        "qwen3-30b-a3b": 98_304,
        "qwen3-235b-a22b": 192_512,
        "qwen1.5-moe": 196_608,
        "mixtral-8x7b": 131_072,
        "olmoe-1b-7b": 131_072,
        "kimi-k2": 70_272,
        "glm-4.5": 376_832,
        "gpt-oss-120b": 73_728,
        "deepseek-v3.2": 70_272,
        "deepseek-v4-flash": 44_032,
        "deepseek-v4-pro": 62_464,
        "glm-5": 89_856,
    }
    actual = {name: model.kv_bytes_per_token for name, model in MODELS.items()}
    assert actual == expected


def test_preset_parameter_counts_match_published_totals():
    expected_billions = {  # docs/models.md names the sources
        "granite-3.1-1b": 1.33,
        "deepseek-v3": 671,
        "deepseek-v3.2": 671,
        "deepseek-v4-flash": 284,
        "deepseek-v4-pro": 1600,
        "qwen3-30b-a3b": 31,
        "qwen3-235b-a22b": 235,
        "qwen1.5-moe": 14.3,
        "mixtral-8x7b": 47,
        "olmoe-1b-7b": 6.9,
        "kimi-k2": 1040,
        "glm-4.5": 355,
        "glm-5": 744,
        "gpt-oss-120b": 117,
    }
    actual_billions = {name: model.parameter_count / 1e9 for name, model in MODELS.items()}
    assert actual_billions == pytest.approx(expected_billions, rel=0.02)


def test_unknown_model_error_lists_presets():
    with pytest.raises(InputError, match=r"unknown model 'granite'.*granite-3\.1-1b"):
        load_model("granite")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"[]", "must be a JSON object"), (b"{", "not valid JSON"), (b"\xff", "not UTF-8")],
)
def test_load_model_rejects_malformed_config_file(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)
