"""Reading and tokenizing of prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from moe_common.errors import InputError
from moe_workloads.file_io.text import (
    get_content_suffix,
    is_json_lines,
    open_text,
    read_json,
    read_json_lines,
)

Prompt = str | list[dict[str, str]]  # text, or chat messages


def load_prompts(prompts: str | Path | Sequence[Prompt]) -> list[Prompt]:
    """From a file or a list; at least one."""
    loaded_prompts = read_prompts(Path(prompts)) if isinstance(prompts, str | Path) else list(prompts)
    if not loaded_prompts:
        raise InputError("--prompts is empty; write one prompt per line")
    return loaded_prompts


def read_prompts(path: Path) -> list[Prompt]:
    """Read text with one prompt per line, a JSON list, or JSON Lines.

    Each JSON entry is a string, or an object with the key `prompt`, `text` or `messages`.
    """
    if is_json_lines(path):
        entries = [entry for _, entry in read_json_lines(path)]
    elif get_content_suffix(path) == ".json":
        document = read_json(path)
        entries = document if isinstance(document, list) else [document]
    else:
        with open_text(path) as file:
            return [line.strip() for line in file if line.strip()]
    prompts = []
    for entry_number, entry in enumerate(entries, 1):
        prompt = entry
        if isinstance(entry, dict):
            prompt = entry.get("prompt") or entry.get("text") or entry.get("messages")
        if not prompt or not (isinstance(prompt, str) or _is_message_list(prompt)):
            raise InputError(
                f"{path}: entry {entry_number} must be a string, or an object with prompt, text or messages"
            )
        prompts.append(prompt)
    return prompts


def _is_message_list(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(message, dict) and "content" in message for message in value)


def tokenize_prompt(tokenizer: Any, prompt: Prompt, use_chat_template: bool) -> list[int]:
    """Return token ids. Messages always use the chat template; text does if `use_chat_template` is set."""
    if isinstance(prompt, str) and not (use_chat_template and tokenizer.chat_template):
        return list(tokenizer.encode(prompt))
    if not tokenizer.chat_template:
        raise InputError("the model has no chat template for messages; pass the prompts as text")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    except (ValueError, TemplateError) as error:
        raise InputError(
            f"cannot apply the chat template: {error}; pass text prompts, without the template (--no-chat)"
        ) from None
