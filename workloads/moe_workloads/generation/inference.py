"""Batched prefill and decode of a Hugging Face model, with hooks that capture its routing.

Importing this module imports torch.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch

from moe_common.arrays import IntArray
from moe_common.errors import InputError
from moe_workloads.models import Model

_EXPERTS_MODULE_NAME = re.compile(r"(?:.*\.)?layers\.(?P<layer>\d+)\.(?:.*\.)?experts")


@dataclass(frozen=True)
class DecodeOptions:
    max_steps: int
    eos_token_ids: list[int]
    temperature: float  # 0 for greedy decoding
    generator: torch.Generator


@dataclass(frozen=True)
class RecordedStep:
    phase: str
    counts: IntArray  # [MoE layers, experts], without padding and finished requests
    request_count: int  # unfinished requests


def check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"--device {device!r} is not available; use cpu, cuda or npu") from None


def create_generator(seed: int) -> torch.Generator:
    try:
        return torch.Generator().manual_seed(seed)
    except (ValueError, RuntimeError):  # the type depends on the torch version
        raise InputError(f"--seed {seed} is out of range; pass 0 to {2**64 - 1}") from None


def record_batch(
    network: Any, model: Model, prompts: list[list[int]], options: DecodeOptions
) -> Iterator[RecordedStep]:
    """Yield the prefill step of the tokenized `prompts`, then decode steps until all requests finish."""
    input_ids, attention_mask = _pad_left(prompts)
    is_active = torch.ones(len(prompts), dtype=torch.bool)
    eos_token_ids = torch.tensor(options.eos_token_ids, dtype=torch.long)
    cache = None
    with _capture_routes(network, model.top_k) as routes:
        for step in range(options.max_steps + 1):
            routes.clear()
            logits, cache = _run_forward_pass(network, input_ids, attention_mask, cache)
            is_counted = attention_mask[:, -input_ids.shape[1] :].bool() & is_active[:, None]
            yield RecordedStep(
                phase="decode" if step else "prefill",
                counts=_count_tokens(routes, is_counted.reshape(-1), model),
                request_count=int(is_active.sum()),
            )
            input_ids = _sample_next_tokens(logits, options)
            attention_mask = torch.cat([attention_mask, torch.ones_like(input_ids)], dim=1)
            is_active &= ~torch.isin(input_ids[:, 0], eos_token_ids)
            if not is_active.any():
                return


def _pad_left(prompts: list[list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and attention mask, both [requests, max prompt length]."""
    max_length = max(map(len, prompts))
    input_ids = [[0] * (max_length - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (max_length - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(input_ids), torch.tensor(attention_mask)


@contextmanager
def _capture_routes(network: Any, top_k: int) -> Iterator[dict[int, torch.Tensor]]:
    """Yield a dict in which each forward pass stores the expert ids [tokens, top_k] of each layer id.

    The hooks read the input of the `experts` modules. The top-k of the router's logits would be wrong for a
    router that adds a bias or limits groups, as DeepSeek-V3's does.
    """
    routes: dict[int, torch.Tensor] = {}

    def store_expert_ids(layer: int, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for argument in (*args, *kwargs.values()):
            if torch.is_tensor(argument) and not argument.is_floating_point() and argument.shape[-1] == top_k:
                routes[layer] = argument.reshape(-1, top_k).cpu()

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if match := _EXPERTS_MODULE_NAME.fullmatch(name):
                hook = partial(store_expert_ids, int(match["layer"]))
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield routes


def _run_forward_pass(
    network: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, cache: Any
) -> tuple[torch.Tensor, Any]:
    """Return the logits [requests, vocabulary] of the last position, and the updated KV cache."""
    # The argument's name differs between releases of transformers 5.
    cache_keyword = "cache" if "cache" in signature(network.forward).parameters else "past_key_values"
    position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
    try:
        with torch.inference_mode():
            output = network(
                input_ids=input_ids.to(network.device),
                attention_mask=attention_mask.to(network.device),
                position_ids=position_ids.to(network.device),
                use_cache=True,
                logits_to_keep=1,
                **{cache_keyword: cache},
            )
    except ValueError as error:
        raise InputError(f"cannot run {network.name_or_path}: {error}") from None
    return output.logits[:, -1].float().cpu(), output[cache_keyword]


def _count_tokens(routes: dict[int, torch.Tensor], is_counted: torch.Tensor, model: Model) -> IntArray:
    """Counts [MoE layers, experts] of the tokens that `is_counted` [tokens] selects."""
    if tuple(sorted(routes)) != model.moe_layers:
        raise InputError(
            f"{model.name} passed expert ids to an `experts` module in {len(routes)} layers, but its config "
            f"has {len(model.moe_layers)} MoE layers; capture the ids and use Trace.from_topk"
        )
    expert_ids = [routes[layer][is_counted].reshape(-1) for layer in model.moe_layers]
    return torch.stack([ids.bincount(minlength=model.experts) for ids in expert_ids]).numpy()


def _sample_next_tokens(logits: torch.Tensor, options: DecodeOptions) -> torch.Tensor:
    """Token ids [requests, 1]."""
    if not options.temperature:
        return logits.argmax(1, keepdim=True)
    return torch.multinomial((logits / options.temperature).softmax(1), 1, generator=options.generator)
