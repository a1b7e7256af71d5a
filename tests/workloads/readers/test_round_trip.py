"""Seeded random traces in every container, axis order and file split are read back equal, or rejected."""

from dataclasses import dataclass, replace
from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest
import torch

from moe_common.errors import InputError
from moe_workloads.loading import load_trace
from tests.workloads.readers.sample_files import MODEL, write_file

AXES = {"counts": ("steps", "layers", "experts"), "ids": ("tokens", "layers", "top_k")}
SPLITS = {
    "counts": [(), ("layer",), ("step",), ("rank",), ("step", "layer"), ("rank", "layer"), ("rank", "step")],
    "ids": [
        (),
        ("layer",),
        ("step",),
        ("request",),
        ("step", "layer"),
        ("request", "layer"),
        ("rank", "step"),
    ],
}
KEYED_CONTAINERS = ["npz", "safetensors", "pt", "json"]
TABLE_CONTAINERS = ["csv", "savetxt", "pandas", "pandas with index", "parquet"]


@dataclass
class Run:
    model: object
    ids: np.ndarray  # [tokens, layers, top_k]
    token_labels: dict  # step, rank and request -> [tokens]

    def count(self, mask=True):
        """[steps, layers, experts] of the tokens in `mask`."""
        steps = self.token_labels["step"]
        counts = np.zeros((steps.max() + 1, self.ids.shape[1], self.model.experts), np.int64)
        for token in np.flatnonzero(np.broadcast_to(mask, steps.shape)):
            for layer, route in enumerate(self.ids[token]):
                counts[steps[token], layer, route] += 1
        return counts


def generate_run(rng):
    """Each layer has its own popular experts. The sizes are drawn so that axes are often equally long."""
    expert_count, top_k = [(8, 2), (12, 3), (16, 4), (32, 4)][rng.integers(4)]
    layer_count, step_count = rng.choice([3, 4, 8, 12]), rng.choice([3, 4, 8, 12])
    dense_count = int(rng.integers(2))
    model = replace(
        MODEL,
        experts=expert_count,
        top_k=top_k,
        layers=dense_count + int(layer_count),
        moe_layers=tuple(range(dense_count, dense_count + layer_count)),
    )
    batches = rng.integers(12, 40, step_count) if rng.integers(2) else np.full(step_count, 32)
    steps = np.repeat(np.arange(step_count), batches)
    popularity = np.stack([rng.permutation(expert_count) for _ in range(layer_count)]) * 8 / expert_count
    scores = popularity + rng.gumbel(size=(len(steps), layer_count, expert_count))
    tokens = np.arange(len(steps))
    labels = {"step": steps, "rank": tokens % 2, "request": np.searchsorted([7, 19, 30], tokens, "right")}
    return Run(model, np.argsort(-scores)[..., :top_k], labels)


def split_run(run, kind, split):
    """-> ({indices along `split`: array}, the arrays' axes)."""
    axes = tuple(name for name in AXES[kind] if name[:-1] not in split)
    values = [
        run.model.moe_layers if name == "layer" else np.unique(run.token_labels[name]) for name in split
    ]
    arrays = {}
    for indices in product(*values):
        index_by_name = dict(zip(split, indices, strict=True))
        mask = np.ones(len(run.ids), bool)
        for name in index_by_name.keys() - {"layer"}:
            mask &= run.token_labels[name] == index_by_name[name]
        array = run.ids[mask] if kind == "ids" else run.count(mask)
        if "layer" in split:
            array = array[:, run.model.moe_layers.index(index_by_name["layer"])]
        arrays[indices] = array[index_by_name["step"]] if kind == "counts" and "step" in split else array
    return arrays, axes


def write_array(stem, array, container):
    path = stem.with_suffix(
        {"savetxt": ".txt", "pandas": ".csv", "pandas with index": ".csv"}.get(container, f".{container}")
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    if container == "savetxt":
        np.savetxt(path, array, header="routing")
    elif container.startswith("pandas"):
        pd.DataFrame(array).to_csv(path, index=container != "pandas")
    elif container == "parquet":
        pd.DataFrame(array).to_parquet(path)
    elif container == "pt":
        write_file(path, torch.tensor(array))
    else:
        write_file(path, {"data": array} if container in ("npz", "safetensors") else array)
    return path


def write_arrays(directory, arrays, split, naming, rng):
    """Write `arrays` in a random container. -> (what to pass to `load_trace`, the container)."""
    names = [[f"{name}_{index}" for name, index in zip(split, indices, strict=True)] for indices in arrays]
    if naming == "keys":
        container = rng.choice(KEYED_CONTAINERS)
        values = map(torch.tensor, arrays.values()) if container == "pt" else arrays.values()
        write_file(directory / f"t.{container}", dict(zip(map("_".join, names), values, strict=True)))
        return directory, container
    is_matrix = next(iter(arrays.values())).ndim == 2
    container = rng.choice(["npy", *KEYED_CONTAINERS, *(TABLE_CONTAINERS if is_matrix else [])])
    stems = {
        "files": ["_".join(["t", *name]) for name in names],
        "directories": ["/".join([*name, "t"]) for name in names],
        "numbers": [str(number) for number in range(len(names))],
    }[naming]
    paths = [
        write_array(directory / stem, array, container)
        for stem, array in zip(stems, arrays.values(), strict=True)
    ]
    if naming != "directories":
        return directory, container
    return sorted(paths, key=str), container  # as a shell sorts them: layer_10 before layer_9


def assert_equals_run(trace, run, kind, split):
    expected = run.count()
    if kind == "ids" and "step" not in split:
        np.testing.assert_array_equal(trace.routes, np.sort(run.ids))
        expected = expected.sum(axis=0, keepdims=True)
    assert trace.summed == (kind == "ids" and "step" not in split)
    np.testing.assert_array_equal(
        np.pad(trace.counts, ((0, 0), (0, 0), (0, run.model.experts - trace.experts))), expected
    )
    if "layer" in split or trace.model_layers:
        assert tuple(trace.layer_ids) == run.model.moe_layers


def list_layouts():
    for kind, splits in SPLITS.items():
        for split in splits:
            axis_count = sum(name[:-1] not in split for name in AXES[kind])
            for order in permutations(range(axis_count)):
                yield pytest.param(
                    kind, split, order, id=f"{kind}-{'+'.join(split)}-{''.join(map(str, order))}"
                )


def check_layout(directory, kind, split, order, seed):
    rng = np.random.default_rng([seed, len(split), *order, *"".join([kind, *split]).encode()])
    run = generate_run(rng)
    arrays, axes = split_run(run, kind, split)
    arrays = {indices: array.transpose(order).copy() for indices, array in arrays.items()}
    namings = ["files", "directories", "keys", *(["numbers"] if split == ("layer",) else [])]
    naming = rng.choice(namings) if split else "files"
    sources, container = write_arrays(directory, arrays, split, naming, rng)
    is_documented = order == tuple(sorted(order)) and naming != "numbers"
    description = f"{container}, {naming}, {next(iter(arrays.values())).shape}"

    for model, stated_kind in product([run.model, None], [kind, None]):
        try:
            trace = load_trace(sources, model=model, kind=stated_kind, allow_summed=True)
        except InputError as error:
            is_ambiguous_header = container in TABLE_CONTAINERS and "that pandas writes" in str(error)
            needs_kind = stated_kind is None and (container in TABLE_CONTAINERS or model is None)
            assert not is_documented or needs_kind or is_ambiguous_header, (description, error)
        else:
            try:
                assert_equals_run(trace, run, kind, split)
            except (AssertionError, ValueError):
                pytest.fail(f"misread {description}, model={bool(model)}, kind={stated_kind}: {trace.notes}")

    if container not in TABLE_CONTAINERS:
        stated_axes = ["layers"] * (naming == "numbers") + [axes[index] for index in order]
        trace = load_trace(sources, model=run.model, axes=",".join(stated_axes), allow_summed=True)
        assert_equals_run(trace, run, kind, split)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("kind", "split", "order"), list(list_layouts()))
def test_trace_is_read_back_equal_or_rejected(tmp_path, kind, split, order, seed):
    check_layout(tmp_path, kind, split, order, seed)
