"""The requests and tokens of steps, and the part of them that the busiest device serves."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_common.arrays import BoolArray, IntArray, ceil_div
from moe_runner.deployment.serving import Serving
from moe_workloads.traces.phases import match_phase
from moe_workloads.traces.trace import Trace

MAX_DECODE_QUERY_LENGTH = 8
"""A step that is labelled neither prefill nor decode is a prefill if its requests have more tokens each."""


@dataclass(frozen=True)
class Batches:
    """Arrays are [steps]. A *group* is the `attention_tp` devices that serve the same requests."""

    request_counts: IntArray
    """Over all devices, as is `token_counts`."""
    token_counts: IntArray
    is_prefill: BoolArray
    device_count: int
    serving: Serving
    mixed_request_counts: IntArray | None = None
    """Requests that decode during a prefill step. The other counts do not include them."""

    @property
    def group_request_counts(self) -> IntArray:
        """Of the busiest group."""
        return ceil_div(self.request_counts, self.device_count // self.serving.attention_tp)

    @property
    def query_lengths(self) -> IntArray:
        """New tokens of one request."""
        return ceil_div(self.token_counts, np.maximum(self.request_counts, 1))

    @property
    def group_token_counts(self) -> IntArray:
        """Of the busiest group, those of the mixed requests included."""
        counts = [
            ceil_div(part.group_request_counts * part.token_counts, np.maximum(part.request_counts, 1))
            for part in self.split_mixed_steps()
        ]
        return np.asarray(np.sum(counts, axis=0))

    @property
    def device_token_counts(self) -> IntArray:
        """The group's tokens, split over its devices between two attention layers."""
        return ceil_div(self.group_token_counts, self.serving.attention_tp)

    @property
    def context_lengths(self) -> IntArray:
        """Tokens that one request has cached after the step."""
        return np.where(self.is_prefill, self.query_lengths, self.serving.context)

    @property
    def overlaps(self) -> NDArray[np.str_]:
        """One of `OVERLAPS` for each step. Single requests and mixed steps are not split."""
        server = self.serving.server
        overlaps = np.where(self.is_prefill, server.prefill_overlap, server.decode_overlap)
        is_splittable = self.group_request_counts > 1
        if self.mixed_request_counts is not None:
            is_splittable &= self.mixed_request_counts == 0
        return np.where((overlaps == "microbatch") & ~is_splittable, "none", overlaps)

    def split_mixed_steps(self) -> list["Batches"]:
        """The steps without their mixed requests, and then, if there are any, those requests alone."""
        if self.mixed_request_counts is None:
            return [self]
        decode_batches = build_decode_batches(self.serving, self.device_count, self.mixed_request_counts)
        return [replace(self, mixed_request_counts=None), decode_batches]

    def resize_groups(self, group_request_counts: IntArray) -> Self:
        """These steps with another number of requests, of the same length, in the busiest group."""
        request_counts = group_request_counts * (self.device_count // self.serving.attention_tp)
        token_counts = request_counts * self.token_counts // np.maximum(self.request_counts, 1)
        return replace(self, request_counts=request_counts, token_counts=token_counts)

    def select_steps(self, index: ArrayLike) -> Self:
        index = np.asarray(index)
        return replace(
            self,
            request_counts=self.request_counts[index],
            token_counts=self.token_counts[index],
            is_prefill=self.is_prefill[index],
            mixed_request_counts=None
            if self.mixed_request_counts is None
            else self.mixed_request_counts[index],
        )


def build_decode_batches(serving: Serving, device_count: int, request_counts: ArrayLike) -> Batches:
    counts = np.atleast_1d(request_counts).astype(np.int64)
    token_counts = counts * (1 + serving.draft_tokens)
    return Batches(counts, token_counts, np.zeros(len(counts), bool), device_count, serving)


def build_batches(trace: Trace, top_k: int, device_count: int, serving: Serving) -> Batches:
    """The batch of each step of `trace`, from its largest layer."""
    token_counts = ceil_div(trace.counts.sum(axis=2, dtype=np.int64).max(axis=1), top_k)
    return count_requests(trace, token_counts, device_count, serving)


def count_requests(trace: Trace, token_counts: IntArray, device_count: int, serving: Serving) -> Batches:
    """The batches of the steps of `trace`, which have `token_counts` [steps]."""
    serving.check_device_count(device_count)
    is_prefill = match_phase(trace.phases, "prefill")
    decode_counts = ceil_div(token_counts, 1 + serving.draft_tokens)
    prompt_length = max(serving.context, 1)
    if trace.requests is None:
        request_counts = np.where(is_prefill, ceil_div(token_counts, prompt_length), decode_counts)
        return Batches(request_counts, token_counts, is_prefill, device_count, serving)

    recorded_counts = np.minimum(np.maximum(trace.requests, 1), token_counts)
    has_long_queries = token_counts > MAX_DECODE_QUERY_LENGTH * recorded_counts
    is_prefill |= has_long_queries & ~match_phase(trace.phases, "decode")
    request_counts = np.where(is_prefill, recorded_counts, np.minimum(decode_counts, recorded_counts))
    # A mixed step has as few prompts as its tokens allow, and its other requests decode.
    prompt_tokens = token_counts - recorded_counts * (1 + serving.draft_tokens)
    is_mixed = match_phase(trace.phases, "mixed") & (prompt_tokens > 0)
    if not is_mixed.any():
        return Batches(request_counts, token_counts, is_prefill, device_count, serving)
    mixed_counts = is_mixed * np.maximum(recorded_counts - ceil_div(prompt_tokens, prompt_length), 0)
    return Batches(
        request_counts=np.where(is_mixed, recorded_counts - mixed_counts, request_counts),
        token_counts=token_counts - mixed_counts * (1 + serving.draft_tokens),
        is_prefill=is_prefill | is_mixed,
        device_count=device_count,
        serving=serving,
        mixed_request_counts=mixed_counts,
    )
