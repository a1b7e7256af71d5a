"""The titles that people and their scripts give to the columns of the native table."""

from collections.abc import Iterable, Mapping
from itertools import product


def _join_words(first_words: str, second_words: str) -> list[str]:
    return [f"{first}_{second}" for first, second in product(first_words.split(), second_words.split())]


def _build_aliases(titles_by_column: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Map normalized titles to columns. `layerId` is normalized to `layerid`, without an underscore."""
    return {
        alias: column
        for column, titles in titles_by_column.items()
        for title in titles
        for alias in (title, title.replace("_", ""))
    }


_ID_WORDS = "id idx index no number"

ALIASES = _build_aliases(
    {
        "step": [
            *("steps", "iter", "iteration", "forward_pass_id", "步", "步数"),
            *_join_words("step iter iteration", f"{_ID_WORDS} num"),
        ],
        "layer": [*_join_words("layer moe_layer", _ID_WORDS), "层", "层号"],
        "expert": [
            *_join_words("expert logical_expert global_expert", _ID_WORDS),
            "专家",
            "专家id",
            "专家编号",
        ],
        "tokens": [
            *("count", "counts", "assignments", "token数"),
            *_join_words("num n", "tokens assignments routed_tokens"),
            *_join_words("token tokens", "count counts assignments num"),
            *_join_words("routed assigned expert", "tokens"),
        ],
        "requests": ["num_requests"],
    }
)
"""Titles with one meaning. Two of them for the same column are an error."""

FALLBACK_ALIASES = _build_aliases(
    {
        "step": [
            *("global_step", "decode_step", "time_step", "forward_pass", "forward_step"),
            *_join_words("batch pass forward", "id idx index"),
        ],
        "layer": ["layers", "layer_num", "moe_layer", "layer_name", "block", "block_id", "block_idx"],
        "expert": ["experts", "expert_num", "logical_expert", "global_expert", "exp", "exp_id", "eid"],
        "tokens": [
            *("load", "hits", "frequency", "freq", "activations", "selections", "cnt", "n", "value", "次数"),
            *("tokens_per_expert", "tokens_routed", "tokens_assigned", "tokens_received", "number_of_tokens"),
            *_join_words("expert token", "load hits"),
            *_join_words("expert hit activation assignment selection routing routed logical", "count counts"),
        ],
        "requests": ["n_requests", "num_reqs", "request_count"],
        "phase": ["phase_name", "phase_label"],
    }
)
"""Titles that an extra column may have too. They apply only to a column that has no other title."""
