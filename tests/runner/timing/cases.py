"""Inputs that several tests of the time model use."""

import io

import numpy as np
import pandas as pd
import pytest

from moe_runner.deployment.placement import Placement

SHAPE_HEADER = "chip,op,dtype,group_list,n,k"

DEPLOYMENT_OPTIONS = [
    {"model": "deepseek-v3", "chip": "950pr"},
    {"model": "granite-3.1-1b", "chip": "950pr", "quant": "w8a8"},
    {"model": "gpt-oss-120b", "chip": "950dt", "quant": "mxfp4"},
    {"model": "qwen3-30b-a3b", "chip": "950dt", "quant": "mxfp8", "capacity": 9000},
    {"model": "qwen1.5-moe", "chip": "950pr", "quant": "hif8-block", "tile": "64x128"},
    {"model": "deepseek-v3", "chip": "910b2"},
    {"model": "qwen3-30b-a3b", "chip": "a3", "quant": "w4a8"},
    {"model": "gpt-oss-120b", "chip": "950pr", "quant": "w4a8-mx"},
    {"model": "mixtral-8x7b", "chip": "910b4", "quant": "bf16"},
    {"model": "olmoe-1b-7b", "chip": "a3", "scheduler": "balanced"},
]
parametrize_deployments = pytest.mark.parametrize(
    "options", DEPLOYMENT_OPTIONS, ids=lambda options: f"{options['model']}-{options['chip']}"
)

REPLICATED_PLACEMENT = Placement(np.tile([[0, 1, 5], [2, 3, 5], [4, 5, 0], [6, 7, 5]], (3, 1, 1)))
"""The three MoE layers of `TINY_MODEL` on four devices, with replicas of experts 0 and 5."""


def make_shape_table(rows, header=SHAPE_HEADER):
    """A DataFrame from CSV lines."""
    return pd.read_csv(io.StringIO("\n".join([header, *rows])))
