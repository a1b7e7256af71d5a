import pytest

from moe_workloads.loading import load_trace
from tests.workloads.generation.tiny_models import PROMPTS, TOP_K, save_tiny_model

COMMAND = ["record", "model", "--prompts", "prompts.txt", "--out", "trace.csv", "--requests", 2]


@pytest.fixture(autouse=True)
def write_model_and_prompts(tmp_path):
    save_tiny_model(tmp_path / "model", "mixtral")
    (tmp_path / "prompts.txt").write_text("\n\n".join(PROMPTS))


def test_record_writes_prefill_and_decode_steps_of_each_batch(cli):
    assert cli(*COMMAND, "--decode-steps", 1).exit_code == 0
    trace = load_trace("trace.csv", model="model/config.json")
    assert trace.phases.tolist() == ["prefill", "decode"] * 2
    token_counts = trace.counts[:, 0].sum(axis=1) // TOP_K
    assert token_counts.tolist() == [9, 2, 4, 1]


def test_record_rejects_existing_output(cli, tmp_path):
    (tmp_path / "trace.csv").touch()
    assert "already exists" in cli(*COMMAND).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--device", "invalid"], "--device 'invalid'"), (["--decode-steps", 10**9], "prompt 1 has 7 tokens")],
)
def test_record_rejects_invalid_option(cli, tmp_path, flags, message):
    (tmp_path / "trace.csv").touch()
    result = cli(*COMMAND, "--force", *flags)
    assert result.exit_code == 2
    assert message in result.stderr
