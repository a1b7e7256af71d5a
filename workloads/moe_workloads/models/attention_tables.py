"""The attention of a model file: its `[[attention]]` tables, or the records of its base."""

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any, NamedTuple

from moe_common.errors import InputError, check_choice, prefix_errors
from moe_workloads.models.attention import ATTENTION_KINDS, Attention, check_attention
from moe_workloads.models.model import MAX_SIZE, Model, check_flag, check_integer, parse_layer_ids

_INDEX_KEYS = ("index_heads", "index_dim", "index_top_k")
_REQUIRED_KEYS = {
    "gqa": ("heads", "head_dim", "kv_heads"),
    "mla": ("heads", "head_dim", "value_dim", "kv_rank", "rope_dim"),
    "compressed": ("heads", "head_dim", "window", "output_rank"),
    "linear": ("heads", "head_dim", "kv_heads"),
}
_OPTIONAL_KEYS = {
    "gqa": ("value_dim", "window", "output_gate", "shared_kv_projection"),
    "mla": ("query_rank", *_INDEX_KEYS),
    "compressed": ("query_rank", "rope_dim", "compression", "output_groups", *_INDEX_KEYS),
    "linear": ("value_dim",),
}
_DEFAULTS = {field.name: field.default for field in fields(Attention)}


class CacheShape(NamedTuple):
    """The fields of `Model` that give the tensors which a token appends to the KV cache."""

    kv_heads: int
    kv_dim: int
    kv_tensors: int


def list_cache_shapes(records: Iterable[Attention]) -> list[CacheShape]:
    """One for each record that is not linear."""
    shapes = []
    for record in records:
        if record.kind == "gqa":
            shapes.append(CacheShape(record.kv_heads, record.head_dim, 2))
        elif record.kind == "mla":
            shapes.append(CacheShape(1, record.kv_rank + record.rope_dim, 1))
        elif record.kind == "compressed":
            shapes.append(CacheShape(1, record.head_dim, 1))
    return shapes


def parse_attention_tables(value: Any, layer_count: int) -> tuple[Attention, ...]:
    tables = [value] if isinstance(value, dict) else value
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"attention is {value!r}; it must be tables, each under a line [[attention]]")
    records: list[Attention] = []
    for number, table in enumerate(tables, start=1):
        with prefix_errors(f"attention table {number}"):
            record = _parse_table(table, layer_count)
            for other_number, other in enumerate(records, start=1):
                if repeated_layers := set(record.layers).intersection(other.layers):
                    raise InputError(
                        f"layer {min(repeated_layers)} is also in table {other_number}; "
                        "give each table its own layers"
                    )
        records.append(record)
    return tuple(records)


def _parse_table(table: dict[str, Any], layer_count: int) -> Attention:
    if "kind" not in table:  # no default, since a linear table has the keys of a gqa table
        raise InputError(f"missing kind; choose from {', '.join(ATTENTION_KINDS)}")
    kind = str(table["kind"]).lower()
    check_choice("kind", kind, ATTENTION_KINDS)
    required_keys = _REQUIRED_KEYS[kind]
    keys = ("kind", "layers", *required_keys, *_OPTIONAL_KEYS[kind])
    for key in table:
        hint = "set another kind" if key in _DEFAULTS else "move a key of the model above [[attention]]"
        check_choice(f"for kind {kind!r}, the key", key, keys, hint)
    if missing_keys := [key for key in required_keys if key not in table]:
        raise InputError(f"missing {', '.join(missing_keys)}, which kind {kind!r} requires")

    values: dict[str, Any] = {"kind": kind, "layers": tuple(range(layer_count))}
    for key, value in table.items():
        if key == "layers":
            values[key] = parse_layer_ids(key, value, layer_count)
        elif isinstance(_DEFAULTS[key], bool):
            values[key] = check_flag(key, value)
        elif key != "kind":
            may_be_zero = key == "rope_dim" or (key not in required_keys and _DEFAULTS[key] == 0)
            values[key] = check_integer(key, value, 0 if may_be_zero else 1, MAX_SIZE)
    if not values["layers"]:
        raise InputError("layers is empty; list at least one layer, or omit the key for all")
    record = Attention(**{"value_dim": values["head_dim"]} | values)
    check_attention(record)
    return record


def inherit_attention(base: Model, layer_count: int, shape: CacheShape) -> tuple[Attention, ...]:
    """The records of a preset for another layer count and cache shape; empty if they cannot have the shape.

    Added layers repeat the last two, since the presets have one kind of layer or alternate two.
    """
    source_layers = list(range(min(layer_count, base.layers)))
    while len(source_layers) < layer_count:
        source_layers.append(source_layers[-2])
    records = []
    for record in base.attention:
        if layers := tuple(layer for layer, source in enumerate(source_layers) if source in record.layers):
            records.append(_resize_cache(replace(record, layers=layers), shape))
    return tuple(records) if set(list_cache_shapes(records)) == {shape} else ()


def _resize_cache(record: Attention, shape: CacheShape) -> Attention:
    """The record that is nearest to `shape`; it may still differ."""
    if record.kind == "gqa" and record.heads % shape.kv_heads == 0:
        return replace(record, kv_heads=shape.kv_heads, head_dim=shape.kv_dim, value_dim=shape.kv_dim)
    if record.kind == "mla" and shape.kv_dim > record.rope_dim:
        return replace(record, kv_rank=shape.kv_dim - record.rope_dim)
    return record
