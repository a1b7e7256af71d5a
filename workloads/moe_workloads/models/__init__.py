"""Model shapes: the `Model` record, presets, Hugging Face configs and TOML files."""

from moe_workloads.models.loading import get_model_path, load_model
from moe_workloads.models.model import Model
from moe_workloads.models.presets import MODELS

__all__ = ["MODELS", "Model", "get_model_path", "load_model"]
