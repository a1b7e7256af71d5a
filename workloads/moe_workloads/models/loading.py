"""From a `--model` argument to a `Model`."""

from pathlib import Path

from moe_common.errors import InputError, prefix_errors
from moe_workloads.file_io.text import read_json
from moe_workloads.models.hf_config import parse_model_config
from moe_workloads.models.model import Model
from moe_workloads.models.model_file import read_model_file
from moe_workloads.models.presets import MODELS


def get_model_path(model: str | Path | Model | None) -> Path | None:
    """The file that `load_model` reads for `model`; None for a preset or a record."""
    if model is None or isinstance(model, Model) or (isinstance(model, str) and model.lower() in MODELS):
        return None
    return Path(model) / "config.json" if Path(model).is_dir() else Path(model)


def load_model(model: str | Path | Model) -> Model:
    """Resolve a preset name, a TOML file, a `config.json`, or a directory that contains one."""
    if isinstance(model, Model):
        return model
    path = get_model_path(model)
    if path is None:
        return MODELS[str(model).lower()]
    if not path.is_file():
        raise InputError(
            f"unknown model {str(model)!r}; pass a config.json, a TOML file or one of: {', '.join(MODELS)}"
        )
    if path.suffix.lower() == ".toml":
        return read_model_file(path)
    config = read_json(path)
    with prefix_errors(path):
        if not isinstance(config, dict):
            raise InputError("a model config must be a JSON object; pass the model's config.json")
        name = config.get("model_type", "config") if path.name.lower() == "config.json" else path.stem
        return parse_model_config(config, str(name))
