"""Compares the step model with published figures that no fit uses."""

from dataclasses import replace

import numpy as np
import pandas as pd

import moe_runner
from moe_runner.chips.chip import load_chip
from moe_runner.runs.detail import build_launch_table
from moe_runner.runs.selection import Selection
from moe_runner.scaling.step_table import STEP_COLUMNS, read_step_specs
from moe_runner.scaling.steps import build_workload
from moe_runner.timing.backbone import BackboneEstimator
from moe_runner.timing.shapes import open_operation_table
from moe_runner.timing.trace_times import estimate_workload_times

TENSORCAST_MODELS = {
    "GLM-4.7": "glm-4.5",
    "DeepSeek-V3.1": "deepseek-v3",
    "Kimi-K2.5": "kimi-k2",
    "MiniMax-M2.7": "../configs/MiniMaxAI--MiniMax-M2.5.json",
    "Qwen3-30B-A3B": "qwen3-30b-a3b",
}
"""A model of the same shape. Paths are relative to the measurements."""
GLM_5_PROFILE = {
    "model": "glm-5",
    "chip": "a3",
    "ep": 32,
    "attention_tp": 4,
    "requests": 24,
    "draft_tokens": 2,
    "context": 20000,
}


def compare_with_tensorcast(directory):
    """TensorCast's cases, as vllm-ascend steps. Those of Qwen3 split the experts, which we place whole."""
    cases = pd.read_csv(directory / "deployments_incomplete.csv").query("source == 'msmodeling-cases'")
    models = cases.model.map(TENSORCAST_MODELS).map(lambda name: directory / name if "/" in name else name)
    steps = pd.DataFrame(
        {
            "model": models,
            "chip": cases.chip,
            "phase": cases.phase,
            "ep": cases.device_count,
            "attention_tp": cases.attention_tp,
            "requests": cases.global_batch,
            "context": cases.context_tokens.fillna(cases.input_tokens),
            "quant": cases.quant.str[:4].replace("disa", "bf16"),
            "draft_tokens": cases.draft_tokens,
        }
    )
    is_small_part = cases.notes.str.contains("560T")  # its peak rate is that of 20 cores
    small_ms = moe_runner.estimate_step(steps, replace(load_chip("a3"), cube_cores=20)).predicted_step_ms
    predicted_ms = small_ms.where(is_small_part, moe_runner.estimate_step(steps).predicted_step_ms)
    tensorcast_ms = cases.notes.str.extract(r"tensorcast_ms=([\d.]+)")[0].astype(float)
    return cases[["id", "model", "phase", "step_ms"]].assign(
        error_percent=100 * (predicted_ms / cases.step_ms - 1),
        tensorcast_error_percent=100 * (tensorcast_ms / cases.step_ms - 1),
    )


def estimate_layer_launches(step):
    """Microseconds by name of each kind of attention layer's launches, and of the mean MoE layer's."""
    [spec] = read_step_specs(open_operation_table(pd.DataFrame([step]), STEP_COLUMNS))
    groups = BackboneEstimator(spec.deployment, spec.batches).list_layer_launches()
    backbone_us = [
        pd.Series({launch.name: launch.time_us[0] for launch in group.launches}) for group in groups
    ]
    workload = build_workload(spec.deployment, spec.layout, spec.batches)
    launches = build_launch_table(
        workload, Selection(workload.trace.recorded, np.arange(workload.device_count))
    )
    layer_us = (
        estimate_workload_times(workload)
        .layer_times[["dispatch_us", "combine_us", "waiting_us", "time_us"]]
        .mean()
    )
    return backbone_us, pd.concat([launches.groupby("launch", observed=True).time_us.mean(), layer_us])


def compare_breakdowns(directory):
    """Microseconds of one layer in three profiles. Their combine includes waiting for the slowest device."""
    steps = pd.read_csv(directory / "steps.csv").set_index("id")
    table = pd.read_csv(directory / "layer_breakdowns.csv")

    def read_value(source, scope, operator):
        row = table[(table.source == source) & (table.scope == scope) & (table.operator == operator)].iloc[0]
        return row.duration_us if pd.notna(row.duration_us) else row.share_percent / 100

    (mla, _, _), moe = estimate_layer_launches(steps.loc[64])
    layer_us = 1e3 * steps.measured_step_ms[64] / 62
    v3 = [
        (
            "attention kernel",
            layer_us * read_value("xdeepserve", "step", "MultiLatentAttention"),
            mla.attention,
        ),
        (
            "projections before it",
            layer_us * read_value("xdeepserve", "step", "MlaPreprocess"),
            mla[["qkv_down", "query_up", "key_up", "norm_rope"]].sum(),
        ),
        ("dispatch", read_value("xdeepserve", "layer", "dispatch"), moe.dispatch_us),
        ("combine", read_value("xdeepserve", "layer", "combine"), moe.combine_us + moe.waiting_us),
    ]
    (_, indexed, pooled, router), moe = estimate_layer_launches(steps.loc[73])
    v4 = [
        (name, read_value("dsv4-ep16", "step", operator) / layer_count, modelled_us)
        for name, operator, layer_count, modelled_us in (
            ("attention with an indexer", "c4_attention_blocks", 21, indexed.sum()),
            ("other attention", "other_attention_blocks", 22, pooled.sum()),
            ("MoE block", "ffn_blocks", 43, router.sum() + moe.time_us),
            ("gate/up", "GroupedMatmulSwigluQuant", 43, moe.gate_up),
            ("down", "GroupedMatmul_down", 43, moe.down),
        )
    ]
    (sparse, _, router), moe = estimate_layer_launches(GLM_5_PROFILE)
    glm = [
        (name, read_value("aic-npu-glm5", "layer", operator), modelled_us)
        for name, operator, modelled_us in (
            ("sparse attention kernel", "SparseFlashAttention", sparse.attention),
            ("indexer", "LightningIndexer", sparse.indexer),
            ("output projection", "o_proj", sparse.output),
            ("router", "router_matmul", router.router),
            (
                "dispatch, experts, combine",
                "DispatchFFNCombine",
                moe[["dispatch_us", "gate_up", "down", "waiting_us", "combine_us"]].sum(),
            ),
        )
    ]
    profiles = {"DeepSeek-V3, EP288": v3, "DeepSeek-V4-Flash, EP16": v4, "GLM-5, EP32": glm}
    return pd.DataFrame(
        [(profile, *row) for profile, rows in profiles.items() for row in rows],
        columns=["profile", "part", "measured_us", "modelled_us"],
    )
