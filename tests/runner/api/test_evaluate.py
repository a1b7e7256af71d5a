import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import moe_runner
from aicore_kernels.modes import QUANT_MODES
from moe_common.errors import InputError
from tests.workloads.generation.tiny_models import PROMPTS, VOCABULARY, save_tiny_model, transformers

pytestmark = pytest.mark.usefixtures("shared_ray")

# Small weights keep a random model from amplifying rounding errors. The sizes span two scale blocks.
SIZES = {"hidden_size": 160, "initializer_range": 0.06}
FAMILY_OPTIONS = {
    "granitemoe": {
        "residual_multiplier": 0.5,
        "logits_scaling": 3,
        "embedding_multiplier": 2,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {"norm_topk_prob": True},
    "deepseek_v3": {"n_group": 2, "topk_group": 1},
    "mixtral": {"sliding_window": 3},
    "olmoe": {"pad_token_id": None},  # a padding token's zero embedding ties all experts
}
TOKEN_IDS = [[VOCABULARY.index(word) for word in prompt.split()] for prompt in PROMPTS]


def save_model(directory, family="deepseek_v3", **options):
    return save_tiny_model(directory, family, **SIZES | FAMILY_OPTIONS[family] | options)


def evaluate(directory, **options):
    return moe_runner.evaluate(directory, PROMPTS, **{"quant": "bf16", "ep": 2, "actors": 2} | options)


@torch.no_grad()
def compute_log_probabilities(network):
    return [network(torch.tensor([token_ids])).logits[0].double().log_softmax(1) for token_ids in TOKEN_IDS]


def compute_perplexity(network):
    pairs = zip(compute_log_probabilities(network), TOKEN_IDS, strict=True)
    losses = [-rows[range(len(ids) - 1), ids[1:]] for rows, ids in pairs]
    return float(torch.cat(losses).mean().exp())


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_unquantized_pass_and_routing_match_transformers_and_bf16_is_close(tmp_path, family):
    network = save_model(tmp_path, family)
    evaluation = evaluate(tmp_path)
    assert evaluation.perplexity == pytest.approx(compute_perplexity(network), rel=1e-5)
    recorded_trace = moe_runner.record(tmp_path, PROMPTS, decode_steps=0, requests=1)
    np.testing.assert_array_equal(evaluation.trace.counts, recorded_trace.counts)
    [mode] = evaluation.modes.to_dict("records")
    assert 0 < mode["kl_divergence"] < 1e-4
    assert evaluation.layers["error"].between(1e-3, 1e-2).all()
    assert evaluation.layers["shared_error"].notna().all() == (family == "deepseek_v3")


@pytest.mark.download
def test_bf16_agrees_with_transformers_on_granite():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompts = (Path(__file__).parents[3] / "docs/prompts.txt").read_text().splitlines()
    network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(
        False
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    losses = []
    for prompt in prompts:
        token_ids = tokenizer(prompt, return_tensors="pt").input_ids
        logits = network(token_ids).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, token_ids[0, 1:], reduction="none"))
    expected_perplexity = float(torch.cat(losses).mean().exp())
    evaluation = moe_runner.evaluate(name, prompts, quant="bf16", actors=2)
    assert evaluation.perplexity == pytest.approx(expected_perplexity, rel=1e-4)
    assert evaluation.modes["perplexity"].item() == pytest.approx(expected_perplexity, rel=0.01)


def test_every_mode_has_its_error_and_the_time_and_memory_of_replay(tmp_path):
    save_model(tmp_path)
    evaluation = evaluate(tmp_path, quant=None, ep=4)
    modes = evaluation.modes.set_index("quant")
    assert list(modes.index) == list(QUANT_MODES)
    error_ranges = {
        "bf16": (0.002, 0.008),
        "w8a8": (0.008, 0.025),
        "w4a8": (0.1, 0.3),
        "w4a8-mx": (0.12, 0.3),
        "mxfp4": (0.15, 0.4),
    }
    for quant, mode in modes.iterrows():
        low, high = error_ranges.get(quant, (0.04, 0.11))  # the 8-bit floats
        assert low < mode["layer_error"] < high, quant
        run = moe_runner.replay(evaluation.trace, tmp_path, chip=mode["chip"], quant=quant, ep=4, execute=0)
        assert mode["time_us"] == pytest.approx(run.summary["time_us"])
        assert mode["memory_gib"] * 2**30 == pytest.approx(
            run.summary["memory"]["used_bytes"] - run.summary["memory"]["reserve_bytes"]
        )
    assert modes["chip"][["w8a8", "w4a8"]].tolist() == ["950pr", "910b2"]
    assert (evaluation.experts.groupby(["quant", "layer"])["tokens"].sum() == 2 * evaluation.tokens).all()
    pd.testing.assert_frame_equal(evaluate(tmp_path, quant=None, ep=1).layers, evaluation.layers)


def test_metrics_match_transformers_with_fake_quantized_weights(tmp_path):
    """In w4a8 the rounding of the weights dominates, which plain torch can reproduce."""
    network = save_model(tmp_path, "mixtral")
    evaluation = evaluate(tmp_path, quant="w4a8", layers="2")
    expected = torch.cat(compute_log_probabilities(network))
    for weight in network.model.layers[2].mlp.experts.parameters():
        scales = weight.data.abs().amax(dim=2, keepdim=True) / 7
        weight.data = (weight.data / scales).round() * scales
    actual = torch.cat(compute_log_probabilities(network))
    [mode] = evaluation.modes.to_dict("records")
    assert evaluation.layers["layer"].tolist() == [2]
    assert mode["kl_divergence"] == pytest.approx(
        float((expected.exp() * (expected - actual)).sum(1).mean()), rel=0.1
    )
    assert mode["top1_agreement"] == float((expected.argmax(1) == actual.argmax(1)).double().mean())
    assert mode["perplexity"] == pytest.approx(compute_perplexity(network), rel=1e-3)


def test_expert_with_an_outlier_is_the_worst(tmp_path):
    network = save_model(tmp_path, "mixtral")
    expert = int(evaluate(tmp_path).trace.counts[:, 1].sum(axis=0).argmax())
    experts = network.model.layers[1].mlp.experts
    experts.gate_up_proj.data[expert, 0] = 0  # the outliers multiply zeros, so only the scales change
    experts.down_proj.data[expert, :, 0] = 20
    network.save_pretrained(tmp_path)
    worst = evaluate(tmp_path, quant="w8a8").worst_experts.iloc[0]
    assert (worst["layer"], worst["expert"]) == (1, expert)
    assert worst["error"] > 0.3


def convert_to_block_fp8(directory):
    """Rewrite the checkpoint as DeepSeek-V3's is stored -> the dequantized tensors."""
    tensors = load_file(directory / "model.safetensors")
    dequantized = dict(tensors)
    for name in [name for name in tensors if "proj" in name]:
        weight = tensors[name]
        scales = torch.tensor(
            [[block.abs().max() / 448 for block in rows.split(128, 1)] for rows in weight.split(128)]
        )
        cell_scales = torch.kron(scales, torch.ones(128, 128))[: len(weight), : weight.shape[1]]
        tensors[name], tensors[f"{name}_scale_inv"] = (weight / cell_scales).to(torch.float8_e4m3fn), scales
        dequantized[name] = tensors[name].float() * cell_scales
    save_file(tensors, directory / "model.safetensors")
    edit_config(
        directory, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    )
    return dequantized


def edit_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_block_fp8_checkpoint_matches_its_dequantized_weights(tmp_path):
    for name in "fp8", "float":
        save_model(tmp_path / name)
    save_file(convert_to_block_fp8(tmp_path / "fp8"), tmp_path / "float" / "model.safetensors")
    actual, expected = (evaluate(tmp_path / name, quant="w8a8") for name in ("fp8", "float"))
    pd.testing.assert_frame_equal(actual.modes, expected.modes)
    assert any("block FP8" in note for note in actual.notes)


def test_command_reads_shards_and_writes_trace_json_and_page(cli, tmp_path):
    save_model(tmp_path / "model").save_pretrained(tmp_path / "model", max_shard_size="100KB")
    (tmp_path / "model" / "model.safetensors").unlink(missing_ok=True)
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    command = ("evaluate", "model", "--prompts", "prompts.txt", "--quant", "w8a8,MXFP8", "--actors", 1)
    result = cli(*command, "--json", "--html", "page.html")
    assert result.exit_code == 0, result.stderr
    summary = json.loads(result.stdout)
    assert [mode["quant"] for mode in summary["modes"]] == ["w8a8", "mxfp8"]
    assert len(summary["layers"]) == 4
    assert moe_runner.load_trace(summary["out"]).counts.sum() == summary["tokens"] * 2 * 2
    assert "Error of each MoE block" in (tmp_path / "page.html").read_text()
    assert f"{summary['modes'][0]['kl_divergence']:.5f}" in cli(*command).stdout


def test_nan_weight_is_an_error_that_names_its_layer(tmp_path):
    network = save_model(tmp_path)
    network.model.layers[2].mlp.shared_experts.down_proj.weight.data[0, 0] = torch.nan
    network.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="MoE block of layer 2 gives NaN"):
        evaluate(tmp_path, quant="fp8-block")


def remove_tensor(directory):
    tensors = load_file(directory / "model.safetensors")
    del tensors["model.layers.2.mlp.experts.7.up_proj.weight"]
    save_file(tensors, directory / "model.safetensors")


def replace_with_index(directory):
    (directory / "model.safetensors").rename(directory / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


def truncate_shard(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def add_custom_code(directory):
    (directory / "custom.py").write_text(f"open({str(directory / 'executed')!r}, 'w')")
    edit_config(directory, model_type="custom", auto_map={"AutoConfig": "custom.Config"})


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (replace_with_index, {}, r"shard .*model-2\.safetensors is missing"),
        (truncate_shard, {}, "is damaged"),
        (remove_tensor, {}, r"no tensor model\.layers\.2\.mlp\.experts\.7\.up_proj"),
        (lambda path: (path / "model.safetensors").rename(path / "pytorch_model.bin"), {}, "pickled weights"),
        (lambda path: edit_config(path, moe_intermediate_size=32), {}, r"has shape \[16, 160\]"),
        (lambda path: edit_config(path, model_type="llama"), {}, "'llama', which evaluate does not support"),
        (
            lambda path: edit_config(path, quantization_config={"quant_method": "awq"}),
            {},
            "quantized with 'awq'",
        ),
        (lambda path: edit_config(path, vocab_size=2**33), {}, "GB of memory"),
        (lambda path: edit_config(path, max_position_embeddings=4), {}, "prompt 1 has 7 tokens"),
        (add_custom_code, {}, "custom"),
        (str, {"layers": "0"}, "dense layer"),
        (str, {"ep": 3}, "3"),
        (str, {"chat": True}, "no chat template"),
        (str, {"address": "nowhere"}, "not HOST:PORT"),
        (str, {"quant": "w4a8", "chip": "950pr"}, "not a mode of chip 950pr"),
    ],
)
def test_invalid_input_is_rejected_before_any_work(tmp_path, monkeypatch, damage, options, message):
    monkeypatch.setattr(
        "moe_runner.execution.expert_layers.open_session", lambda *_: pytest.fail("work started")
    )
    save_model(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        evaluate(tmp_path, **options)
    assert not (tmp_path / "executed").exists()
