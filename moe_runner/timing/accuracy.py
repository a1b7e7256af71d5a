"""The cross-validated error that applies to a deployment's modelled times."""

from typing import NamedTuple

from moe_common.formatting import format_count
from moe_runner.deployment.deployment import Deployment

NOT_VALIDATED = "not validated"
MIN_MEASUREMENT_COUNT = 3
"""An error from fewer measurements is not reported."""


class StepValidation(NamedTuple):
    """Leave-one-out errors, from `python -m benchmarks.step_model`."""

    median_percent: int
    max_percent: int
    rows: int
    kinds: tuple[str, ...]
    """Of the attention of those rows' models. None of them has attention TP."""
    scope: str = "steps"


STEP_VALIDATIONS = {
    ("a3", "vendor", "decode"): StepValidation(4, 13, 11, ("mla", "compressed")),
    ("a3", "vendor", "prefill"): StepValidation(6, 10, 3, ("mla",)),
    ("a3", "vllm-ascend", "decode"): StepValidation(
        2, 3, 4, ("compressed",), "steps without LM head and draft passes"
    ),
    ("950dt", "vendor", "decode"): StepValidation(4, 7, 9, ("compressed",)),
}
"""By (chip, server, phase)."""


def describe_operator_errors(deployment: Deployment) -> dict[str, str]:
    """Cross-validated error of each operator of a work item, on this chip in this mode."""
    errors = {}
    if not deployment.tile and deployment.scheduler == "vendor":  # no device has run the other schedules
        for entry in deployment.chip.validation:
            # The routed experts run no dense kernels.
            if entry.quant == deployment.mode.name and entry.grouped and entry.rows >= MIN_MEASUREMENT_COUNT:
                errors[f"grouped {entry.op}"] = (
                    f"median {entry.median_percent}%, p90 {entry.p90_percent}% on {entry.rows} rows"
                )
    return (errors or {"grouped matmul": NOT_VALIDATED}) | {"scatter_list": NOT_VALIDATED}


def describe_model_error(deployment: Deployment) -> str:
    """`describe_operator_errors` as one line."""
    errors = [f"{operator}: {error}" for operator, error in describe_operator_errors(deployment).items()]
    return f"{deployment.chip.name} {deployment.mode.name}: {'; '.join(errors)}"


def describe_step_error(deployment: Deployment, phase: str) -> str:
    """The error to expect in the whole step."""
    chip, serving = deployment.chip, deployment.serving
    server_name = serving.server.name
    if row_count := sum(entry.rows for entry in chip.step_corrections if entry.server == server_name):
        return f"calibrated to {format_count(row_count, 'measured step')}; not validated on others"
    validation = STEP_VALIDATIONS.get((chip.name, server_name, phase))
    kinds = {attention.kind for attention in deployment.model.attention}
    if validation and kinds <= set(validation.kinds) and serving.attention_tp == 1:
        return (
            f"median {validation.median_percent}%, worst {validation.max_percent}% on {validation.rows} "
            f"published {validation.scope}, cross-validated"
        )
    return "not validated; errors of 10-30% are likely until you calibrate it"
