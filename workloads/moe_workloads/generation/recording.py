"""`record`: the routing trace of a Hugging Face model on a set of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from moe_common.errors import InputError, check_choice
from moe_workloads.generation import hub
from moe_workloads.generation.prompts import Prompt, load_prompts, tokenize_prompt
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.writing import check_trace_output_path, write_trace

_DTYPES = ("auto", "float32", "bfloat16", "float16")


def record(
    hf_model: str | Path,
    prompts: str | Path | Sequence[Prompt],
    *,
    out: str | Path | None = None,
    decode_steps: int = 32,
    requests: int = 32,
    temperature: float = 0.0,
    chat: bool = True,
    device: str = "cpu",
    dtype: str = "auto",
    seed: int = 0,
    force: bool = False,
    advance: Callable[[float], None] = lambda fraction: None,
) -> Trace:
    """Run a model (a Hub name or a directory) on prompts (a file or a list); write the trace to `out` if set.

    Prompts run in batches of `requests`: one prefill step, then up to `decode_steps` decode steps. If `chat`
    is set, text is wrapped in the tokenizer's chat template, if it has one. `advance` is called after each
    step with that step's fraction of the total work.
    """
    if out is not None:
        check_trace_output_path(out, force, [prompts])
    _check_minimum("--decode-steps", decode_steps, 0)
    _check_minimum("--requests", requests, 1)
    _check_minimum("--temperature", temperature, 0)
    check_choice("--dtype", dtype, _DTYPES)
    prompts = load_prompts(prompts)
    hub.require_transformers("recording")
    from moe_workloads.generation import inference

    # Validate all input before downloading the weights.
    inference.check_device(device)
    generator = inference.create_generator(seed)
    config = hub.load_config(hf_model)
    model = hub.parse_config(hf_model, config)
    tokenizer = hub.load_tokenizer(hf_model)
    tokenized_prompts = [tokenize_prompt(tokenizer, prompt, use_chat_template=chat) for prompt in prompts]
    _check_prompt_lengths(tokenized_prompts, decode_steps, getattr(config, "max_position_embeddings", 2**31))

    network = _load_network(hf_model, dtype, device)
    options = inference.DecodeOptions(
        max_steps=decode_steps,
        eos_token_ids=_get_eos_token_ids(network, tokenizer),
        temperature=temperature,
        generator=generator,
    )
    steps = []
    for start in range(0, len(prompts), requests):
        batch = tokenized_prompts[start : start + requests]
        for step in inference.record_batch(network, model, batch, options):
            steps.append(step)
            advance(len(batch) / len(prompts) / (decode_steps + 1))

    trace = Trace.from_counts(
        [step.counts for step in steps],
        layer_ids=model.moe_layers,
        phases=[step.phase for step in steps],
        requests=[step.request_count for step in steps],
    )
    trace = replace(trace, source="recording", top_k=model.top_k, model_layers=trace.layers)
    if chat and tokenizer.chat_template:
        trace = trace.add_notes("Applied the model's chat template to the prompts; --no-chat disables it.")
    if out is not None:
        write_trace(trace, out, force)
    return trace


def _check_minimum(option: str, value: float, minimum: int) -> None:
    if not value >= minimum:  # also true for NaN
        raise InputError(f"{option} {value} is out of range; pass {minimum} or more")


def _check_prompt_lengths(prompts: list[list[int]], decode_steps: int, context_length: int) -> None:
    for prompt_number, token_ids in enumerate(prompts, 1):
        if not 1 <= len(token_ids) <= context_length - decode_steps:
            raise InputError(
                f"prompt {prompt_number} has {len(token_ids):,} tokens; it requires at least 1, and at most "
                f"{context_length:,} including {decode_steps:,} decode steps. "
                "Shorten it, lower --decode-steps or check the tokenizer"
            )


def _load_network(hf_model: str | Path, dtype: str, device: str) -> Any:
    from transformers import AutoModelForCausalLM

    with hub.convert_load_errors(hf_model):
        network = AutoModelForCausalLM.from_pretrained(str(hf_model), trust_remote_code=False, dtype=dtype)
        return network.to(device).eval()


def _get_eos_token_ids(network: Any, tokenizer: Any) -> list[int]:
    eos_token_ids = network.generation_config.eos_token_id  # one id, a list or None
    if eos_token_ids is None:
        eos_token_ids = tokenizer.eos_token_id
    return [] if eos_token_ids is None else list(np.ravel(eos_token_ids).tolist())
