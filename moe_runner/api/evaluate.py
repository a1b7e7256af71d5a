"""`evaluate`: what each quantization mode does to a real checkpoint, beside its modelled time and memory."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from aicore_kernels.modes import QUANT_MODES
from moe_common.errors import InputError
from moe_common.files import check_output_path
from moe_runner.chips.chip import Chip, load_chip
from moe_runner.console import show_progress
from moe_runner.deployment.deployment import CHIP_MODES, Deployment, make_deployment
from moe_runner.deployment.memory import GIB, estimate_device_memory
from moe_runner.deployment.placement import PlacementPeriod
from moe_runner.deployment.slots import build_fixed_layout, check_device_count
from moe_runner.deployment.workload import Workload
from moe_runner.execution.options import ExecutionOptions
from moe_runner.placement.resolution import resolve_placement
from moe_runner.reports.evaluation import Evaluation
from moe_runner.scaling.axes import Axis, parse_choices
from moe_runner.timing.accuracy import describe_model_error
from moe_runner.timing.trace_times import estimate_workload_times
from moe_workloads.generation import hub
from moe_workloads.generation.prompts import Prompt, load_prompts, tokenize_prompt
from moe_workloads.models import Model
from moe_workloads.models.model import parse_layer_ids
from moe_workloads.traces.balance import get_default_ep
from moe_workloads.traces.trace import Trace
from moe_workloads.traces.writing import check_trace_output_path, write_trace

DEFAULT_CHIPS = ("950pr", "910b2")
"""Without `chip`, a mode runs on the first of these that has it."""


def evaluate(
    checkpoint: str | Path,
    prompts: str | Path | Sequence[Prompt],
    *,
    quant: Axis[str] | None = None,
    layers: str | Sequence[int] | None = None,
    ep: int | None = None,
    chip: str | Path | Chip | None = None,
    chat: bool = False,
    actors: int | None = None,
    address: str | None = None,
    out: str | Path | None = None,
    html: str | Path | None = None,
    force: bool = False,
) -> Evaluation:
    """Run `checkpoint` (a Hub name or a directory) on `prompts` (a file or a list) in each mode of `quant`.

    By default that is every mode, and `layers` is every MoE layer; the others stay unquantized. `out` names a
    file for the routing trace, and `html` one for the charts.
    """
    options = ExecutionOptions(backend="emulate", actors=actors, address=address)
    _check_outputs(out, html, force, inputs=[prompts, checkpoint, chip])
    prompts = load_prompts(prompts)
    hub.require_transformers("evaluate")
    from moe_runner.evaluation import forward, loading  # torch and transformers
    from moe_runner.execution.expert_layers import open_expert_runner, plan_expert_runner
    from moe_workloads.checkpoints.network import StreamedNetwork

    # Validate all input before downloading the weights.
    config = hub.load_config(checkpoint)
    loading.check_architecture(checkpoint, config)
    model = hub.parse_config(checkpoint, config)
    deployments = _make_deployments(model, quant, chip)
    quantized_layers = _parse_layers(layers, model)
    ep = get_default_ep(model.experts) if ep is None else ep
    check_device_count(ep)
    build_fixed_layout("contiguous", model.experts, ep)  # raises unless the experts divide evenly
    token_ids = _tokenize_prompts(
        checkpoint, prompts, chat, config.max_position_embeddings, config.vocab_size
    )
    token_count = sum(map(len, token_ids))
    network = StreamedNetwork(config, model.moe_layers)
    driver_bytes = loading.estimate_driver_bytes(
        network, config, model, len(deployments), list(map(len, token_ids))
    )
    plan = plan_expert_runner(deployments, token_count, ep, options, driver_bytes)
    loaded = loading.open_model(checkpoint, config, model, network)

    with (
        open_expert_runner(loaded.checkpoint.directory, plan) as runner,
        show_progress("Evaluating", model.layers, unit="layers") as advance_progress,
    ):
        result = forward.run_forward_passes(
            loaded, token_ids, deployments, quantized_layers, runner, advance_progress
        )

    trace = _build_trace(model, result.routes, token_ids)
    layer_table = pd.DataFrame(result.layer_rows)
    modes = pd.DataFrame(result.mode_rows)
    modes["layer_error"] = modes["quant"].map(layer_table.groupby("quant")["error"].mean())
    costs = pd.DataFrame([_estimate_cost(trace, deployment, ep) for deployment in deployments])
    evaluation = Evaluation(
        checkpoint=str(checkpoint),
        prompts=len(token_ids),
        tokens=token_count,
        ep=ep,
        perplexity=result.perplexity,
        modes=modes.join(costs),
        layers=layer_table,
        experts=pd.DataFrame(result.expert_rows),
        trace=trace,
        notes=[*_list_notes(config, model, deployments, quantized_layers), *runner.dispatcher.notes],
        model_errors=[describe_model_error(deployment) for deployment in deployments],
    )
    if out is not None:
        write_trace(trace, out, force)
    if html is not None:
        from moe_runner.reports.page import render_evaluation_page, write_page

        write_page(render_evaluation_page(evaluation), html, force)
    return evaluation


def _check_outputs(out: str | Path | None, html: str | Path | None, force: bool, inputs: list[Any]) -> None:
    if out is not None:
        check_trace_output_path(out, force, inputs)
    if html is not None:
        check_output_path(html, force, inputs)
    if out is not None and html is not None and Path(out).resolve() == Path(html).resolve():
        raise InputError(f"--out and --html both name {out}; give two files")


def _make_deployments(
    model: Model, quant: Axis[str] | None, chip: str | Path | Chip | None
) -> list[Deployment]:
    chips = [load_chip(name) for name in (DEFAULT_CHIPS if chip is None else [chip])]
    chip_by_mode = {mode: candidate for candidate in reversed(chips) for mode in CHIP_MODES[candidate.arch]}
    if quant is None:
        quant = [name for name in QUANT_MODES if name in chip_by_mode]
    names = parse_choices("--quant", quant, QUANT_MODES)
    return [make_deployment(model, chip_by_mode.get(name, chips[0]), name) for name in names]


def _parse_layers(layers: str | Sequence[int] | None, model: Model) -> tuple[int, ...]:
    if layers is None:
        return model.moe_layers
    layer_ids = parse_layer_ids(
        "--layers", layers if isinstance(layers, str) else np.ravel(layers).tolist(), model.layers
    )
    if not layer_ids:
        raise InputError("--layers is empty; give layer ids or ranges, such as 0,4-7")
    if dense_layers := sorted(set(layer_ids) - set(model.moe_layers)):
        raise InputError(
            f"--layers has {dense_layers[0]}, which is a dense layer of {model.name}; give MoE layers"
        )
    return layer_ids


def _tokenize_prompts(
    checkpoint: str | Path, prompts: Sequence[Prompt], chat: bool, context_length: int, vocabulary_size: int
) -> list[list[int]]:
    tokenizer = hub.load_tokenizer(checkpoint)
    if chat and not tokenizer.chat_template:
        raise InputError(f"--chat is given, but {checkpoint} has no chat template; omit it")
    token_ids = [tokenize_prompt(tokenizer, prompt, use_chat_template=chat) for prompt in prompts]
    for prompt_number, prompt_ids in enumerate(token_ids, 1):
        if not 1 <= len(prompt_ids) <= context_length:
            raise InputError(
                f"prompt {prompt_number} has {len(prompt_ids):,} tokens; "
                f"it requires 1 to {context_length:,}. Shorten it, or check the tokenizer"
            )
        if max(prompt_ids) >= vocabulary_size:
            raise InputError(
                f"prompt {prompt_number} has token {max(prompt_ids)}, outside the model's vocabulary; "
                "the tokenizer is not this model's"
            )
    if max(map(len, token_ids)) < 2:
        raise InputError("every prompt is a single token, so there is none to predict; pass longer prompts")
    return token_ids


def _build_trace(model: Model, routes: Sequence[Any], token_ids: list[list[int]]) -> Trace:
    trace = Trace.from_topk(
        np.stack(routes, axis=1),
        step=np.arange(len(token_ids)).repeat(list(map(len, token_ids))),
        experts=model.experts,
        layer_ids=model.moe_layers,
        phases=["prefill"] * len(token_ids),
        requests=[1] * len(token_ids),
        keep_dummy=True,
    )
    return replace(trace, source="recording", model_layers=trace.layers)


def _estimate_cost(trace: Trace, deployment: Deployment, ep: int) -> dict[str, float]:
    """As `replay` of `trace` reports them, but without the reserve, which depends on the chip alone."""
    placement = resolve_placement("contiguous", trace, deployment.model, ep)
    workload = Workload(trace, deployment, [PlacementPeriod(slice(0, trace.steps), placement)])
    times = estimate_workload_times(workload)
    memory = estimate_device_memory(
        deployment, workload.slot_count, workload.batches, int(times.work_item_row_counts.max())
    )
    return {"time_us": times.time_us, "memory_gib": (memory.used_bytes - memory.reserve_bytes) / GIB}


def _list_notes(
    config: Any, model: Model, deployments: list[Deployment], layers: tuple[int, ...]
) -> list[str]:
    notes = ["Experts are rounded to nearest, without calibration; everything else runs in float32."]
    if getattr(config, "quantization_config", None):
        notes.append("The checkpoint is in block FP8, so the unquantized model is its dequantized weights.")
    if layers != model.moe_layers:
        notes.append(
            f"Only {len(layers)} of {len(model.moe_layers)} MoE layers are quantized; "
            "time and memory are for all of them."
        )
    if len({deployment.chip.name for deployment in deployments}) > 1:
        notes.append("The times are for different chips, as no one chip has all these modes.")
    return notes
