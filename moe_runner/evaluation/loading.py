"""Validates a checkpoint, the prompts and the free memory, before any layer runs."""

from pathlib import Path
from typing import Any

from moe_common.errors import InputError
from moe_runner.evaluation.forward import LOGIT_BATCH_TOKENS, LoadedModel
from moe_runner.evaluation.moe_block import GATING_READERS
from moe_runner.execution.host import get_free_memory_bytes
from moe_workloads.checkpoints.experts import find_moe_block
from moe_workloads.checkpoints.network import StreamedNetwork
from moe_workloads.checkpoints.tensors import FP8_BLOCK_SIZE, INDEX_NAME, open_checkpoint
from moe_workloads.generation.hub import convert_load_errors
from moe_workloads.models import Model


def check_architecture(name: str | Path, config: Any) -> None:
    if config.model_type not in GATING_READERS:
        raise InputError(
            f"{name} has model_type {config.model_type!r}, which evaluate does not support; "
            f"it supports {', '.join(GATING_READERS)}"
        )
    if config.hidden_act not in ("silu", "swish"):
        raise InputError(
            f"{name} has hidden_act {config.hidden_act!r}; evaluate supports SwiGLU experts (silu) only"
        )
    quantization = getattr(config, "quantization_config", None)
    if quantization and (
        quantization.get("quant_method") != "fp8"
        or list(quantization.get("weight_block_size") or ()) != [FP8_BLOCK_SIZE] * 2
    ):
        raise InputError(
            f"{name} is quantized with {quantization.get('quant_method')!r}; pass the unquantized "
            f"checkpoint, or one in FP8 with blocks of {FP8_BLOCK_SIZE} x {FP8_BLOCK_SIZE}"
        )


def estimate_driver_bytes(
    network: StreamedNetwork, config: Any, model: Model, mode_count: int, prompt_lengths: list[int]
) -> int:
    """The driver's peak, without one expert's weights. Raises `InputError` if that much is not free."""
    token_count, max_length = sum(prompt_lengths), max(prompt_lengths)
    weight_bytes = 2 * network.estimate_module_bytes()  # reading a tensor briefly holds it twice
    state_bytes = 4 * token_count * model.hidden * (mode_count + 6)
    # One block's rows exist as input, as both outputs, as their difference and in bf16.
    row_bytes = 4 * token_count * model.hidden * 6 * model.top_k
    logit_bytes = 5 * 8 * min(token_count, LOGIT_BATCH_TOKENS) * config.vocab_size
    # With unequal head sizes for keys and values, torch's attention stores all the scores.
    score_bytes = 3 * 4 * config.num_attention_heads * max_length**2 if hasattr(config, "v_head_dim") else 0
    required_bytes = weight_bytes + state_bytes + max(row_bytes, logit_bytes, score_bytes)
    free_bytes = get_free_memory_bytes()
    if required_bytes > free_bytes:
        raise InputError(
            f"evaluating {token_count:,} tokens needs at least {required_bytes / 1e9:.1f} GB of memory and "
            f"{free_bytes / 1e9:.1f} GB is free; pass fewer or shorter prompts, or fewer modes"
        )
    return int(required_bytes)


def open_model(name: str | Path, config: Any, model: Model, network: StreamedNetwork) -> LoadedModel:
    """Download the weights if `name` is no directory, and check every tensor that will be read."""
    directory = Path(name)
    if not directory.is_dir():
        from huggingface_hub import snapshot_download

        with convert_load_errors(name):
            directory = Path(snapshot_download(str(name), allow_patterns=[INDEX_NAME, "model*.safetensors"]))
    checkpoint = open_checkpoint(directory)
    gating = GATING_READERS[config.model_type](config)
    for tensor_name, shape in network.list_tensor_shapes().items():
        checkpoint.check_tensor(tensor_name, shape)
    for layer in model.moe_layers:
        find_moe_block(checkpoint, layer).check_shapes(model, has_router_bias=gating.uses_sigmoid)
    return LoadedModel(model, gating, checkpoint, network)
