"""Synthetic runs for tests and benchmarks. They are written by the real `RunWriter`, without torch."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchember.schema import arrays, histogram, moments
from torchember.schema.columns import SCALARS_SCHEMA, STATS_SCHEMA
from torchember.schema.types import DICTIONARY_STRING
from torchember.store.catalog import Catalog
from torchember.store.write.run_writer import RunWriter

START_MS = 1_760_000_000_000
# The (ttype, tname) pairs that each layer has by default.
TENSOR_KINDS = (
    ("input", "input"),
    ("output", "output"),
    ("output_grad", "output"),
    ("weight", "weight"),
    ("grad", "weight"),
)

_CONTEXT_DEFAULTS = {"step": 0, "phase": "train", "marks": "{}"}
_SCALARS_DEFAULTS = {**_CONTEXT_DEFAULTS, "name": "loss", "value": 1.0}
_STATS_DEFAULTS = {
    **_CONTEXT_DEFAULTS,
    **{"module": "", "ttype": "output", "tname": "output", "call": 0, "training": True},
    **{"shape": "[32, 64]", "dtype": "float32", "numel": 2048, "mean": 0.0, "std": 1.0, "min": -3.0, "max": 3.0},
    **{"cnt_zero": 0, "cnt_nan": 0, "cnt_inf": 0, "skipped": False, "tripwire": False, "part": 0, "parts": 1},
}
_SEQUENCE_TYPES = (list, tuple, range, np.ndarray, pa.Array)


def _make_column(value, arrow_type, length):
    if isinstance(value, pa.Array):
        return value
    if not isinstance(value, _SEQUENCE_TYPES):
        if arrow_type == pa.string() and value is not None:
            return arrays.make_string_array([value] * length)
        return arrays.make_constant_array(value, arrow_type, length)
    if isinstance(value, np.ndarray) and arrow_type not in (DICTIONARY_STRING, pa.string()):
        return arrays.to_arrow(value, arrow_type)
    return arrays.from_list(list(value), arrow_type)


def _make_batch(schema, columns):
    assert columns.keys() <= {*schema.names, "order"}, columns.keys() - set(schema.names)
    length = max((len(value) for value in columns.values() if isinstance(value, _SEQUENCE_TYPES)), default=1)
    timestamps = START_MS + 100 * np.broadcast_to(columns["step"], length)
    columns = {"batch": columns["step"], "ts": timestamps, "order": np.arange(length), **columns}
    return pa.RecordBatch.from_arrays(
        [_make_column(columns.get(field.name), field.type, length) for field in schema], schema=schema
    )


def make_stats_batch(**columns):
    """Return rows of the stats log. Each argument is a constant or one value per row; other columns get defaults."""
    return _make_batch(STATS_SCHEMA, _STATS_DEFAULTS | columns)


def make_scalars_batch(**columns):
    """Return rows of the scalars log. The arguments are as in `make_stats_batch`."""
    return _make_batch(SCALARS_SCHEMA, _SCALARS_DEFAULTS | columns)


def compute_stat_columns(*tensors):
    """Return the moment, `hist` and `shape` columns of one row for each of the NumPy arrays `tensors`."""
    records, counts = [], []
    for tensor in tensors:
        values = np.asarray(tensor, np.float64).ravel()
        finite = values[np.isfinite(values)]
        if len(finite):
            finite_fields = len(finite), finite.mean(), finite.var() * len(finite), finite.min(), finite.max()
        else:
            finite_fields = moments.EMPTY_RECORD[: moments.ZEROS]
        records.append([*finite_fields, (values == 0).sum(), np.isnan(values).sum(), np.isinf(values).sum()])
        counts.append(np.bincount(histogram.get_bin_indices(finite), minlength=histogram.BIN_COUNT))
    return {
        **moments.to_columns(np.array(records, float)),
        "hist": histogram.pack_counts(np.array(counts)),
        "shape": [json.dumps(list(np.shape(tensor))) for tensor in tensors],
    }


def make_structure(paths, labels=None, model="Net"):
    """Return a module tree with a Linear layer at each of `paths`."""

    def make_node(path, short_name, long_name, type_name):
        names = {"name": long_name, "short": short_name, "path": path, "type": type_name}
        label = (labels or {}).get(path)
        return {**names, "label": label, "params": 0, "trainable_params": 0, "settings": "", "tensors": []}

    nodes = {"": make_node("", f"model({model})", f"model({model})", model)}
    for path in filter(None, paths):
        node, keys = nodes[""], path.split(".")
        for depth, key in enumerate(keys, 1):
            node["params"] = node["trainable_params"] = node["params"] + 4096
            if (child_path := ".".join(keys[:depth])) not in nodes:
                type_name = "Linear" if child_path == path else "Sequential"
                short_name = f"{key}({type_name})"
                nodes[child_path] = make_node(child_path, short_name, f"{node['name']}.{short_name}", type_name)
                node.setdefault("children", []).append(nodes[child_path])
            node = nodes[child_path]
        weight = {"name": "weight", "kind": "parameter", "shape": [64, 64], "dtype": "float32", "trainable": True}
        node.update(params=4096, trainable_params=4096, settings="in_features=64, out_features=64", tensors=[weight])
    return nodes[""]


def make_layer_paths(layers):
    """Return `layers` as a list of module paths. For a count, they are blocks.0.fc1, blocks.0.fc2, blocks.1.fc1, ..."""
    if isinstance(layers, int):
        return [f"blocks.{index // 2}.fc{index % 2 + 1}" for index in range(layers)]
    return list(layers)


def append_steps(
    writer, steps, layers=4, *, kinds=TENSOR_KINDS, ranks=1, steps_per_epoch=10, hist=False, edit=None, seed=0
):
    """Append training steps with `loss`, `lr`, and noisy, drifting statistics that compress no better than real ones.

    Args:
        writer: The `RunWriter`.
        steps: The step numbers.
        layers: A layer count or a list of module paths.
        kinds: The (ttype, tname) pairs of each layer.
        ranks: The number of shards of each tensor. `writer.rank` is this writer's shard.
        steps_per_epoch: Determines the `epoch` column.
        hist: Whether the rows have histograms.
        edit: Called before writing with a dict of the stats columns as NumPy arrays, which it may modify.
        seed: Seeds the noise, together with the rank and the first step.
    """
    steps = np.asarray(steps)
    series_keys = [(path, *kind) for kind in kinds for path in make_layer_paths(layers)]
    rng = np.random.default_rng([seed, writer.rank, int(steps[0])])
    row_steps, series_indices = np.repeat(steps, len(series_keys)), np.tile(np.arange(len(series_keys)), len(steps))
    row_count = len(row_steps)
    is_activation = np.isin([ttype for _, ttype, _ in series_keys], ["input", "output"])
    scales = np.where(is_activation, 1.0, 0.01) * (1 + np.arange(len(series_keys)) % 7 / 10)
    std = scales[series_indices] * (1 + 0.1 * np.log1p(row_steps)) * rng.lognormal(0, 0.02, row_count)
    columns = {
        "step": row_steps,
        "epoch": row_steps // steps_per_epoch,
        "order": series_indices,
        "mean": std * rng.normal(0, 0.05, row_count),
        "std": std,
        "min": (-std * rng.uniform(3, 4, row_count)).astype(np.float32).astype(float),
        "max": (std * rng.uniform(3, 4, row_count)).astype(np.float32).astype(float),
        "cnt_zero": rng.integers(900, 1100, row_count) * is_activation[series_indices],
        "cnt_nan": np.zeros(row_count, int),
        "cnt_inf": np.zeros(row_count, int),
        "ts": START_MS + 100 * row_steps + np.repeat(rng.integers(0, 50, len(steps)), len(series_keys)),
    }
    for name, values in zip(("module", "ttype", "tname"), zip(*series_keys, strict=True), strict=True):
        if edit:
            columns[name] = np.array(values, object)[series_indices]
        else:
            columns[name] = arrays.make_dictionary_array(values, series_indices)
    if edit:
        edit(columns)
    if hist:
        samples = rng.normal(size=(row_count, 256)) * np.nan_to_num(columns["std"], posinf=1)[:, None]
        flat_bins = histogram.get_bin_indices(samples) + np.arange(row_count)[:, None] * histogram.BIN_COUNT
        counts = np.bincount(flat_bins.ravel(), minlength=row_count * histogram.BIN_COUNT)
        columns["hist"] = histogram.pack_counts(counts.reshape(row_count, -1))
    losses = 0.3 + 2 / np.sqrt(1 + steps / 5) + rng.normal(0, 0.02, len(steps))
    scalars = make_scalars_batch(
        name=["loss", "lr"] * len(steps),
        step=steps.repeat(2),
        epoch=steps.repeat(2) // steps_per_epoch,
        value=np.stack([losses, np.full(len(steps), 1e-3)], axis=1).ravel(),
    )
    writer.append(make_stats_batch(**{"part": writer.rank, "parts": ranks, **columns}), scalars)


def write_run(
    name="run",
    logdir=None,
    *,
    steps=20,
    layers=4,
    ranks=1,
    status="finished",
    meta=None,
    labels=None,
    policy=None,
    steps_per_append=None,
    **options,
):
    """Write a run and return its `StoredRun`, with the added attribute `writers`: one `RunWriter` per rank.

    `steps` and `layers` are counts or lists, and `options` are passed to `append_steps`. With `status=None` the run
    stays open, so the caller can continue with `append_steps(run.writers[0], ...)` and close it.
    """
    paths, steps = make_layer_paths(layers), np.arange(steps) if isinstance(steps, int) else np.asarray(steps)
    meta = {"model": "Net", "config": {}, "tags": [], "world_size": ranks, **(meta or {})}
    leader = RunWriter.create(logdir, name, meta)
    writers = [leader, *(RunWriter.join(logdir, leader.name, rank) for rank in range(1, ranks))]
    leader.write_document("structure", make_structure(paths, labels, meta["model"]))
    sampling = {"every": 1, "budget": 0.02, "interval": 1, "cost": 0.01}
    state = {"sampling": sampling, "call_order": paths, "unobserved": [], "faults": [], "trace": None}
    leader.write_document("state", state)
    steps_per_append = steps_per_append or max(1, 4000 // len(paths))
    for writer in writers:
        writer.policy = policy or writer.policy
        for start in range(0, len(steps), steps_per_append):
            append_steps(writer, steps[start : start + steps_per_append], paths, ranks=ranks, **options)
    for writer in writers if status else ():
        writer.close(status, {"type": "RuntimeError", "message": "out of memory"} if status == "failed" else None)
    run = Catalog(logdir).open_run(leader.name)
    run.writers = writers
    return run


def read_steps(run):
    """Refresh a `StoredRun` from `write_run`, and return the steps of its first layer's output rows."""
    run.refresh()
    return run.read_stats(["blocks.0.fc1"], ["output"], columns=["step"])["step"].to_pylist()


def read_files(directory):
    """Return the contents of all files under `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
