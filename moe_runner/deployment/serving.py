"""What a serving stack does, and the options with which it runs a model."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypedDict, Unpack

from moe_common.errors import InputError, check_choice

DEFAULT_CONTEXT = 4096
MAX_CONTEXT = 2**24
MAX_DRAFT_TOKENS = 16
KV_ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "int8": 1, "fp8": 1}
OVERLAPS = ("none", "multi_stream", "microbatch")
"""multi_stream: the shared expert runs during dispatch and combine.
microbatch: the batch is halved, and one half computes while the other communicates."""

FIRST_ACCEPTANCE_RATE = 0.7
LATER_ACCEPTANCE_RATE = 0.6436
"""Given that the preceding draft token was accepted. The publishers assume 0.7 of one and 1.44 of three."""


@dataclass(frozen=True)
class Server:
    name: str
    fuses_quantization: bool = True
    """Rows are quantized as they are dispatched, so the experts need no quantize launch."""
    fuses_swiglu: bool = True
    """One launch runs gate/up, SwiGLU and the requantization."""
    uses_all_gather: bool = False
    """Some batches are gathered on every device instead of dispatched; see `exchange.select_exchanges`."""
    decode_overlap: str = "none"
    prefill_overlap: str = "none"
    overlap_efficiency: float = 0.745
    """Fitted: the hidden fraction of the shorter of two overlapped activities."""
    attention_imbalance: float = 0.139
    """Fitted: the excess of the slowest device's attention kernels over the mean, as requests differ."""
    lm_head_tp: int = 1
    """The LM head is split over up to this many devices, if attention's tensor parallelism is lower."""
    exposed_launch_fraction: float = 1.0
    """Fitted: the part of the launch costs outside the work items that fusion and parallel streams leave."""
    operator_gap_us: float = 0.0
    """Fitted: the time of the small unfused operators and the idle time that accompany each launch."""
    extra_vector_passes: float = 0.0
    """Fitted: the passes of those operators over the activations, for each modelled pass."""


# `python -m benchmarks.step_model` reproduces the fitted values. SGLang has no measurements, and uses
# vllm-ascend's.
SERVERS = {
    server.name: server
    for server in (
        Server(
            "vendor",
            decode_overlap="multi_stream",
            prefill_overlap="microbatch",
            lm_head_tp=16,
            exposed_launch_fraction=0.0,
        ),
        Server("vllm-ascend", uses_all_gather=True, operator_gap_us=1.11, extra_vector_passes=3.45),
        Server("sglang", fuses_swiglu=False, operator_gap_us=1.11, extra_vector_passes=3.45),
    )
}
DEFAULT_SERVER = "vllm-ascend"
UNFUSED_SERVER = Server("unfused", fuses_quantization=False, fuses_swiglu=False)
"""The operator sequence of a run that was stored without a server."""


@dataclass(frozen=True)
class Serving:
    server: Server = SERVERS[DEFAULT_SERVER]
    context: int = DEFAULT_CONTEXT
    """Cached tokens of a decode request, and the length of a prompt whose length is not recorded."""
    attention_tp: int = 1
    draft_tokens: int = 0
    accepted_draft_tokens: float = 0.0
    kv_quant: str = "bf16"
    output_tp: int = 1
    """Devices that share attention's output projection, if above `attention_tp`; likewise the dense MLPs."""
    dense_tp: int = 1

    def check_device_count(self, device_count: int) -> None:
        if device_count % self.attention_tp:
            raise InputError(
                f"--attention-tp {self.attention_tp} does not divide the {device_count} devices; "
                "give a divisor of --ep"
            )

    def to_options(self) -> "ServingOptions":
        """The arguments from which `make_serving` builds this record, as JSON values."""
        return {
            "server": self.server.name,
            "context": self.context,
            "attention_tp": self.attention_tp,
            "draft_tokens": self.draft_tokens,
            "accepted_draft_tokens": self.accepted_draft_tokens,
            "kv_quant": self.kv_quant,
        }


class ServingOptions(TypedDict, total=False):
    """The keywords of `make_serving`. None is the default."""

    server: str | None
    context: int | None
    attention_tp: int | None
    draft_tokens: int | None
    accepted_draft_tokens: float | None
    kv_quant: str | None


def make_serving(implied_server: str | None = None, **options: Unpack[ServingOptions]) -> Serving:
    """`implied_server` is that of a placement's format."""
    server_name = (options.get("server") or implied_server or DEFAULT_SERVER).lower()
    check_choice("--server", server_name, SERVERS)
    kv_quant = (options.get("kv_quant") or "bf16").lower()
    check_choice("--kv-quant", kv_quant, KV_ELEMENT_BYTES)
    draft_tokens = _parse_count("--draft-tokens", options.get("draft_tokens"), 0, 0, MAX_DRAFT_TOKENS)
    accepted_count = options.get("accepted_draft_tokens")
    if accepted_count is None:
        accepted_count = estimate_accepted_draft_tokens(draft_tokens)
    elif not (isinstance(accepted_count, Real) and 0 <= accepted_count <= draft_tokens):
        raise InputError(
            f"--accepted-draft-tokens {accepted_count} is out of range; give 0 to --draft-tokens, "
            f"which is {draft_tokens}"
        )
    return Serving(
        server=SERVERS[server_name],
        context=_parse_count("--context", options.get("context"), DEFAULT_CONTEXT, 0, MAX_CONTEXT),
        attention_tp=_parse_count("--attention-tp", options.get("attention_tp"), 1, 1, 384),
        draft_tokens=draft_tokens,
        accepted_draft_tokens=float(accepted_count),
        kv_quant=kv_quant,
    )


def estimate_accepted_draft_tokens(draft_tokens: int) -> float:
    return round(
        sum(FIRST_ACCEPTANCE_RATE * LATER_ACCEPTANCE_RATE**index for index in range(draft_tokens)), 2
    )


def _parse_count(option: str, value: object, default: int, low: int, high: int) -> int:
    if value is None:
        return default
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        raise InputError(f"{option} {value!r} is out of range; give an integer from {low} to {high:,}")
    return int(value)
