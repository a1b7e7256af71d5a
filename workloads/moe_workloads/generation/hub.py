"""A Hugging Face model's config and tokenizer, by Hub name or directory. No code of the model runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moe_common.errors import InputError, prefix_errors
from moe_workloads.models import Model
from moe_workloads.models.hf_config import parse_model_config


def require_transformers(purpose: str) -> None:
    if find_spec("transformers") is None:
        raise InputError(
            f"{purpose} requires transformers; install it with: pip install 'moe-runner[record]'"
        )


@contextmanager
def convert_load_errors(hf_model: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(f"cannot load {hf_model}: {first_line}") from None


def load_config(hf_model: str | Path) -> Any:
    """That of the language model."""
    from transformers import AutoConfig

    with convert_load_errors(hf_model):
        return AutoConfig.from_pretrained(str(hf_model), trust_remote_code=False).get_text_config()


def parse_config(hf_model: str | Path, config: Any) -> Model:
    with prefix_errors(hf_model):
        return parse_model_config(config.to_dict(), config.model_type)


def load_tokenizer(hf_model: str | Path) -> Any:
    from transformers import AutoTokenizer

    with convert_load_errors(hf_model):
        return AutoTokenizer.from_pretrained(str(hf_model), trust_remote_code=False)
