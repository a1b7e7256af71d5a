"""Options that say how a model is served. Commands forward them as keywords."""

from functools import partial

from moe_runner.cli.trace_options import add_keyword_options, make_keyword_option

_make_option = partial(make_keyword_option, panel="Serving")

add_serving_options = add_keyword_options(
    _make_option(
        "server",
        str | None,
        None,
        metavar="vllm-ascend|sglang|vendor",
        help="By default that of the placement's format, or vllm-ascend.",
    ),
    _make_option(
        "context",
        int,
        4096,
        metavar="TOKENS",
        help="Cached tokens of a decode request, or a prompt's length.",
    ),
    _make_option(
        "attention_tp",
        int | None,
        None,
        metavar="N",
        help="Devices that split the attention heads. By default 1; plan searches it.",
    ),
    _make_option(
        "draft_tokens",
        int | None,
        None,
        metavar="N",
        help="Speculative tokens of a request and step. By default 0; plan searches it.",
    ),
    _make_option(
        "accepted_draft_tokens",
        float | None,
        None,
        metavar="MEAN",
        help="By default 0.7 of one, 1.15 of two and 1.44 of three.",
    ),
    _make_option("kv_quant", str, "bf16", metavar="bf16|int8|fp8", help="Format of the KV cache."),
    _make_option(
        "phase",
        str | None,
        None,
        metavar="decode|prefill",
        help="Use only the steps with this label, or label a trace that has none.",
    ),
)
