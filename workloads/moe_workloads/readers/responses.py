"""The routed experts that vLLM and SGLang return with each response."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moe_common.arrays import SignedIntArray
from moe_common.errors import InputError, prefix_errors
from moe_workloads.integers import parse_integers
from moe_workloads.readers.containers import read_npy
from moe_workloads.readers.fields import get_field_shape
from moe_workloads.readers.source import ReaderOptions, Source, TraceFormat, make_multi_file_reader
from moe_workloads.traces.trace import Trace

_ROUTE_KEYS = ("prompt_routed_experts", "routed_experts")
_WRAPPER_KEYS = ("response", "responses", "body", "choices", "outputs", "meta_info", "sglext")
_INTEGER_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "int64")


def _iterate_route_fields(value: Any) -> Iterator[tuple[Any, str]]:
    """Yield (value, dtype name) for each of the `_ROUTE_KEYS` nested in `value`, in order."""
    if isinstance(value, list):
        for element in value:
            yield from _iterate_route_fields(element)
    elif isinstance(value, dict):
        for key in _ROUTE_KEYS:
            if key in value:
                yield value[key], str(value.get("routed_experts_dtype", "int32"))
        yield from _iterate_route_fields([value[key] for key in _WRAPPER_KEYS if key in value])


def _has_routed_experts(source: Source, options: ReaderOptions) -> bool:
    return any(next(_iterate_route_fields(record), None) for record in source.iterate_first_records())


def _decode_routes(text: str, dtype: str, options: ReaderOptions) -> NDArray[Any]:
    """Decode base64 that contains a `.npy` file (vLLM) or raw integers of `dtype` (SGLang)."""
    try:
        content = base64.b64decode(text, validate=True)
    except ValueError:
        raise InputError("routed_experts is not valid base64; the response may be truncated") from None
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        try:
            return read_npy(io.BytesIO(content), len(content))
        except ValueError as error:
            raise InputError(f"routed_experts cannot be read as a .npy array: {error}") from None
    if options.model is None:
        raise InputError("SGLang's routed_experts has no shape; pass --model")
    if dtype not in _INTEGER_DTYPES:
        raise InputError(f"routed_experts_dtype {dtype[:20]!r} is not an integer type")
    layer_count = options.model.layers
    top_k = options.model.top_k
    if len(content) % (layer_count * top_k * np.dtype(dtype).itemsize):
        raise InputError(
            f"{len(content):,} bytes of {dtype} are not a multiple of {layer_count} layers x top-{top_k}; "
            "pass the --model that it was recorded from"
        )
    return np.frombuffer(content, dtype).reshape(-1, layer_count, top_k)


def _read_responses(source: Source, options: ReaderOptions) -> Trace:
    routes: list[SignedIntArray] = []
    null_count = 0
    for location, record in source.iterate_records():
        for value, dtype in _iterate_route_fields(record):
            if value is None:
                null_count += 1
                continue
            with prefix_errors(location):
                if isinstance(value, str):
                    value = _decode_routes(value, dtype, options)
                ids = parse_integers(value, "expert id", -1, options.max_expert_id).astype(np.int16)
                if ids.size and routes and ids.shape[1:] != routes[0].shape[1:]:
                    raise InputError(
                        f"ids of shape {list(ids.shape)} follow ids of shape {list(routes[0].shape)}"
                    )
            if ids.ndim and ids.size:
                routes.append(ids)
    if not routes:
        raise InputError("every routed_experts is null or empty; start the server with them enabled")

    token_steps = None
    if isinstance(source.document, dict) and len(routes) == 1 and get_field_shape(source.document, "step"):
        token_steps = source.document["step"]
    trace = Trace.from_topk(
        np.concatenate(routes), token_steps, experts=options.expert_count, keep_dummy=options.keep_dummy
    )
    if token_steps is None:
        trace = trace.add_notes("Responses do not record the server's batches; tokens are in request order.")
    if null_count:
        trace = trace.add_notes(f"Skipped {null_count:,} null routed_experts.")
    return trace


RESPONSE_FORMAT = TraceFormat(
    "routed experts (vLLM, SGLang)", _has_routed_experts, make_multi_file_reader(_read_responses)
)
