"""The KV cache or state that one request has in one attention layer."""

from typing import NamedTuple

import numpy as np

from moe_common.arrays import IntArray
from moe_runner.deployment.serving import KV_ELEMENT_BYTES
from moe_workloads.models.attention import Attention

STATE_ELEMENT_BYTES = 4
CONVOLUTION_HISTORY = 3
"""Tokens whose 16-bit inputs a linear layer keeps for its short convolution."""


class CacheLayout(NamedTuple):
    entry_bytes: int
    """The keys and values of one token, or of one pooled entry."""
    index_entry_bytes: int
    """The indexer's key for that entry."""
    entries_per_token: float
    """Growth with the context, apart from the window."""
    window: int
    state_bytes: int

    @property
    def token_bytes(self) -> float:
        return self.entries_per_token * (self.entry_bytes + self.index_entry_bytes)

    def compute_bounded_bytes(self, context_lengths: IntArray) -> IntArray:
        """The part that stops growing with the context: the window and the state."""
        return np.asarray(np.minimum(context_lengths, self.window) * self.entry_bytes + self.state_bytes)


def get_cache_layout(attention: Attention, kv_quant: str) -> CacheLayout:
    element_bytes = KV_ELEMENT_BYTES[kv_quant]
    if attention.kind == "linear":
        value_size = attention.heads * attention.value_dim
        input_size = 2 * attention.kv_heads * attention.head_dim + value_size
        state_bytes = STATE_ELEMENT_BYTES * value_size * attention.head_dim
        return CacheLayout(0, 0, 0.0, 0, state_bytes + 2 * CONVOLUTION_HISTORY * input_size)
    if attention.kind == "gqa":
        entry_bytes = attention.kv_heads * (attention.head_dim + attention.value_dim) * element_bytes
    else:  # one latent is both key and value, and its RoPE part is never quantized
        latent_size = (
            attention.kv_rank if attention.kind == "mla" else attention.head_dim - attention.rope_dim
        )
        entry_bytes = latent_size * element_bytes + 2 * attention.rope_dim
    entries_per_token = 1 / attention.compression if attention.compression else float(not attention.window)
    index_element_bytes = (
        1 if attention.kind == "compressed" else element_bytes
    )  # DeepSeek-V4's is always quantized
    index_entry_bytes = attention.index_dim * index_element_bytes if attention.index_top_k else 0
    return CacheLayout(entry_bytes, index_entry_bytes, entries_per_token, attention.window, state_bytes=0)
