"""The journal of an unfinished run: one atomically written JSON file for each finished layer."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from moe_common.files import write_atomically


class Resources(NamedTuple):
    """What executed a layer."""

    backend: str
    node_count: int
    executor_count: int
    actor_count: int


class LayerResult(NamedTuple):
    """Stored as a JSON array in field order, with each table as an object of columns."""

    resources: Resources
    items: pd.DataFrame
    cores: pd.DataFrame
    measurements: pd.DataFrame


def write_layer(journal_directory: Path, layer: int, result: LayerResult) -> None:
    with write_atomically(journal_directory / f"layer-{layer}.json") as path:
        path.write_text(json.dumps(result, default=lambda table: table.to_dict("list")))


def read_journal(journal_directory: Path) -> dict[int, LayerResult]:
    """The results by layer id. A corrupt file, as after a power failure, is skipped: its layer runs again."""
    results = {}
    for path in journal_directory.glob("layer-*.json"):
        with suppress(ValueError):
            results[int(path.stem.removeprefix("layer-"))] = _read_layer(path)
    return results


def _read_layer(path: Path) -> LayerResult:
    resources, items, cores, measurements = json.loads(path.read_bytes())
    return LayerResult(
        resources=Resources(*resources),
        items=pd.DataFrame(items),
        cores=pd.DataFrame(cores),
        measurements=pd.DataFrame(measurements),
    )
