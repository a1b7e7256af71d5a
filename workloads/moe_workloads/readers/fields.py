"""Validated access to the fields of a record from a user's file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from moe_common.errors import InputError
from moe_workloads.integers import parse_integers


def get_field(record: Mapping[str, Any], key: str) -> Any:
    if key not in record:
        raise InputError(f"{key} is missing; the record is incomplete or of another format")
    return record[key]


def parse_integer_field(record: Mapping[str, Any], key: str, high: int, low: int = 0) -> int:
    """The single integer from `low` to `high` under `key`."""
    value = parse_integers(get_field(record, key), key, low, high)
    if value.size != 1:
        raise InputError(f"{key} has {value.size} values; give one number")
    return int(value.item())


def get_field_shape(record: Mapping[str, Any], key: str) -> tuple[int, ...]:
    """The shape of the array or nested list under `key`; () for a scalar or a missing key."""
    try:
        return tuple(np.shape(record.get(key, 0)))
    except ValueError:
        raise InputError(f"{key} is a ragged list; give a flat list of integers") from None
