import pytest

from moe_runner.deployment.deployment import make_deployment
from moe_runner.deployment.serving import make_serving
from moe_runner.timing.accuracy import describe_model_error, describe_step_error


@pytest.mark.parametrize(
    ("chip", "options", "is_validated"),
    [
        ("950pr", {"quant": "w8a8"}, True),
        ("910b2", {}, True),
        ("950pr", {}, False),
        ("910b3", {}, False),
        ("910b2", {"scheduler": "balanced"}, False),
    ],
)
def test_error_is_reported_only_for_measured_configurations(chip, options, is_validated):
    description = describe_model_error(make_deployment("deepseek-v3", chip, **options))
    assert ("median" in description) == is_validated
    assert ("grouped matmul: not validated" in description) != is_validated
    assert "scatter_list: not validated" in description


@pytest.mark.parametrize(
    ("model", "options", "is_validated"),
    [
        ("deepseek-v3", {"server": "vendor"}, True),
        ("deepseek-v3", {"server": "vendor", "attention_tp": 2}, False),
        ("deepseek-v3", {"server": "vllm-ascend"}, False),
        ("qwen3-30b-a3b", {"server": "vendor"}, False),
    ],
)
def test_step_error_is_reported_only_for_published_kinds_of_deployment(model, options, is_validated):
    deployment = make_deployment(model, "a3", serving=make_serving(**options))
    assert ("median" in describe_step_error(deployment, "decode")) == is_validated
