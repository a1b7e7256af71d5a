import json

import numpy as np
import pytest

from moe_workloads.example import EXAMPLE_TRACE

EXAMPLE_SUMMARY = {
    "steps": 97,
    "layers": 24,
    "experts": 32,
    "assignments": 1_006_080,
    "expert_imbalance": 2.767,
    "device_imbalance": 1.5372,
}


def assert_summary_matches(cli, arguments, expected):
    """Run `inspect --json` and compare the keys of `expected`."""
    result = cli("inspect", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    summary = json.loads(result.stdout)
    actual = {key: summary[key] for key in expected}
    assert actual == pytest.approx(expected, abs=5e-4, rel=0)


def test_conversion_to_parquet_preserves_summary(cli):
    assert_summary_matches(cli, [EXAMPLE_TRACE, "--ep", 8, "--out", "trace.parquet"], EXAMPLE_SUMMARY)
    expected = EXAMPLE_SUMMARY | {"partial": False}
    assert_summary_matches(cli, ["trace.parquet", "--model", "granite-3.1-1b"], expected)


def test_conversion_preserves_summed_flag(cli):
    np.savez("trace.npz", counts=[[5, 3], [4, 4]])
    assert_summary_matches(cli, ["trace.npz", "--out", "trace.csv"], {"summed": True})
    assert_summary_matches(cli, ["trace.csv"], {"summed": True, "assignments": 16})


def test_conversion_rejects_existing_output(cli, tmp_path):
    (tmp_path / "trace.parquet").touch()
    assert cli("inspect", EXAMPLE_TRACE, "--out", "trace.parquet").exit_code == 2


def test_text_output_includes_size_phases_layers_and_drift(cli):
    output = cli("inspect", EXAMPLE_TRACE).stdout
    for expected in ("1,006,080", "prefill", "decode", "2.767", "p99", "Drift"):
        assert expected in output


def test_ep_must_divide_expert_count(cli):
    assert "--ep 5 does not divide the 32 experts" in cli("inspect", EXAMPLE_TRACE, "--ep", 5).stderr


@pytest.mark.parametrize(("counts", "device_imbalance"), [([0, 0, 5, 0], 2), ([0, 0, 0, 0], 1)])
def test_inspect_accepts_empty_experts_and_empty_trace(cli, counts, device_imbalance):
    np.save("trace.npy", [[counts]])
    arguments = ["trace.npy", "--kind", "counts"]
    assert_summary_matches(cli, [*arguments, "--ep", 2], {"device_imbalance": device_imbalance})
    assert cli("inspect", *arguments).exit_code == 0


@pytest.mark.parametrize(
    ("file_name", "model", "flags", "expected"),
    [
        ("granite_chat_topk.npz", "granite-3.1-1b", [], EXAMPLE_SUMMARY),
        (
            "granite_code.csv",
            "granite-3.1-1b",
            ["--ep", 8],
            {"assignments": 999_936, "expert_imbalance": 2.976, "device_imbalance": 1.6212},
        ),
        (
            "dsv3_sglang_decode_in1000out1000.json",
            "deepseek-v3",
            ["--ep", 32],
            {
                "layers": 58,
                "expert_imbalance": 5.564,
                "device_imbalance": 2.880,
                "worst_layer": 30,
                "worst_layer_imbalance": 10.277,
            },
        ),
        ("dsv3_sglang_prefill_in1000out1000.json", "deepseek-v3", [], {"layers": 58, "summed": True}),
        (
            "mixtral_mtbench_reasoning_topk.json",
            "mixtral-8x7b",
            [],
            {"layers": 32, "expert_imbalance": 1.392, "worst_layer_imbalance": 2.170},
        ),
        (
            "qwen15moe_vllm_layer0_routes.jsonl",
            "qwen1.5-moe",
            [],
            {"steps": 104, "assignments": 9736, "dummy_tokens": 16_384},
        ),
        ("qwen15moe_vllm_layer0_routes.jsonl", "qwen1.5-moe", ["--keep-dummy"], {"steps": 106}),
    ],
)
def test_public_trace_summary_with_and_without_model(cli, data_directory, file_name, model, flags, expected):
    path = data_directory / "traces" / file_name
    assert_summary_matches(cli, [path, "--model", model, *flags], expected)
    assert_summary_matches(cli, [path, *flags], expected)


def test_public_single_layer_trace_summary_with_model(cli, data_directory):
    path = data_directory / "traces" / "qwen3_30b_b1024_step22_layer16.npz"
    expected = {"assignments": 8192, "largest_count": 814, "dead_experts": 45, "expert_imbalance": 12.719}
    assert_summary_matches(cli, [path, "--model", "qwen3-30b-a3b"], expected)


def test_public_placement_file_is_rejected(cli, data_directory):
    result = cli("inspect", data_directory / "traces" / "dsv3_omni_placement_16ranks.npy")
    assert result.exit_code == 2
    assert "is an expert placement" in result.stderr
