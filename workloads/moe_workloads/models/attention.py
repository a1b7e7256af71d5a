"""The kinds of attention layer, and the weights that each has."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from moe_common.arrays import ceil_div
from moe_common.errors import InputError

ATTENTION_KINDS = ("gqa", "mla", "compressed", "linear")
"""gqa: grouped-query or multi-head attention, optionally over a sliding window.
mla: latent attention; with an indexer, the sparse attention of DeepSeek-V3.2 and GLM-5.
compressed: DeepSeek-V4's window of tokens and pooled entries, optionally with an indexer.
linear: a recurrent state, as in Gated DeltaNet and Mamba-2."""


@dataclass(frozen=True)
class Attention:
    """The attention of some layers. The field names are keys in stored files."""

    kind: str
    layers: tuple[int, ...]  # layer ids
    heads: int  # query heads; for linear, value heads
    head_dim: int  # of a query and a key, RoPE dimensions included; for Mamba, the state size
    value_dim: int
    kv_heads: int = 1  # for linear, key heads or Mamba's groups
    window: int = 0  # if not 0, a query attends to at most this many uncompressed tokens
    output_gate: bool = False  # gqa: a projection of the query's size gates the output
    query_rank: int = 0  # if not 0, queries are projected through this rank
    kv_rank: int = 0  # mla: size of the cached latent
    rope_dim: int = 0  # mla and compressed
    index_heads: int = 0
    index_dim: int = 0
    index_top_k: int = 0  # if not 0, an indexer selects this many cached entries for each query
    compression: int = 0  # compressed: tokens pooled into one entry; 0 is the window alone
    output_groups: int = 1  # compressed: groups of heads, each projected to `output_rank`
    output_rank: int = 0
    shared_kv_projection: bool = False  # gqa: one projection gives keys and values; both are cached

    def shard(self, device_count: int) -> Self:
        """One device's part under tensor parallelism. Latents and indexers are replicated."""
        return replace(
            self,
            heads=ceil_div(self.heads, device_count),
            kv_heads=ceil_div(self.kv_heads, device_count),
            output_groups=ceil_div(self.output_groups, device_count),
        )


def check_attention(attention: Attention) -> None:
    """Raise if the sizes contradict each other. The readers check the range of each."""
    for name in ("kv_heads", "output_groups"):
        if attention.heads % (count := getattr(attention, name)):
            raise InputError(f"{name} is {count}; it must divide heads, {attention.heads}")
    if attention.rope_dim >= attention.head_dim:
        raise InputError(
            f"rope_dim is {attention.rope_dim}; it must be less than head_dim, {attention.head_dim}, "
            "which includes it"
        )
    index_sizes = (attention.index_heads, attention.index_dim, attention.index_top_k)
    if any(index_sizes) and not all(index_sizes):
        raise InputError(f"index_heads, index_dim and index_top_k are {index_sizes}; set all or none")
    if attention.kind == "compressed" and attention.index_top_k and not attention.compression:
        raise InputError("compression is 0; it must be positive, since the indexer selects pooled entries")
    if attention.shared_kv_projection and attention.value_dim != attention.head_dim:
        raise InputError(
            f"value_dim is {attention.value_dim}; with shared_kv_projection it must equal head_dim, "
            f"{attention.head_dim}"
        )


class Projection(NamedTuple):
    """`count` weights of shape [k, n], which one launch applies."""

    name: str
    k: int
    n: int
    count: int = 1  # type: ignore[assignment]  # hides tuple.count
    is_quantized: bool = True
    """Otherwise the servers keep it in bf16 in every mode."""

    @property
    def parameter_count(self) -> int:
        return self.count * self.k * self.n


def list_projections(attention: Attention, hidden: int) -> list[Projection]:
    """The weights of one layer. The last, named "output", produces the layer's output."""
    heads, head_dim = attention.heads, attention.head_dim
    value_size = heads * attention.value_dim
    if attention.kind == "gqa":
        kv_size = attention.kv_heads * head_dim
        if not attention.shared_kv_projection:
            kv_size += attention.kv_heads * attention.value_dim
        gate_size = value_size if attention.output_gate else 0
        projections = [Projection("qkv", hidden, heads * head_dim + kv_size + gate_size)]
    elif attention.kind == "linear":  # queries, keys, values, the output gate, and each head's decay and rate
        projections = [Projection("qkv", hidden, 2 * (attention.kv_heads * head_dim + value_size + heads))]
    elif attention.kind == "mla":
        projections = [
            *_list_latent_projections(attention, hidden, attention.kv_rank + attention.rope_dim),
            Projection("key_up", head_dim - attention.rope_dim, attention.kv_rank, heads, is_quantized=False),
            Projection("value_up", attention.kv_rank, attention.value_dim, heads, is_quantized=False),
        ]
    else:
        groups = attention.output_groups
        projections = [
            *_list_latent_projections(attention, hidden, head_dim),
            *_list_compressor_projections("compressor", attention, hidden, head_dim),
            Projection("output_down", value_size // groups, attention.output_rank, groups),
        ]
        value_size = groups * attention.output_rank
    return [
        *projections,
        *_list_indexer_projections(attention, hidden),
        Projection("output", value_size, hidden),
    ]


def _list_latent_projections(attention: Attention, hidden: int, cached_size: int) -> list[Projection]:
    query_size = attention.heads * attention.head_dim
    if not attention.query_rank:
        return [Projection("qkv", hidden, query_size + cached_size)]
    return [
        Projection("qkv_down", hidden, attention.query_rank + cached_size),
        Projection("query_up", attention.query_rank, query_size),
    ]


def _list_compressor_projections(name: str, attention: Attention, hidden: int, size: int) -> list[Projection]:
    """Values and pooling weights. With an indexer the pools overlap, so a token is in two."""
    if not attention.compression:
        return []
    pool_count = 2 if attention.index_top_k else 1
    return [Projection(name, hidden, 2 * pool_count * size, is_quantized=False)]


def _list_indexer_projections(attention: Attention, hidden: int) -> list[Projection]:
    if not attention.index_top_k:
        return []
    keys = _list_compressor_projections("index_key", attention, hidden, attention.index_dim)
    return [
        Projection(
            "index_query", attention.query_rank or hidden, attention.index_heads * attention.index_dim
        ),
        *(keys or [Projection("index_key", hidden, attention.index_dim, is_quantized=False)]),
        Projection("index_weights", hidden, attention.index_heads, is_quantized=False),
    ]
