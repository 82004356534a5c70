"""Series keys and IDs, and the step, batch and epoch ranges of a file's rows."""

import json
import threading
import zlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from torchember.schema import arrays
from torchember.schema.types import DICTIONARY_STRING
from torchember.store.files.layout import Log

SeriesKey = tuple[Any, ...]  # the values of a log's key columns


def factorize_keys(table: pa.Table, log: Log) -> tuple[list[SeriesKey], np.ndarray]:
    """Return the series keys that occur in `table`, and each row's index into that list."""
    combined_codes = np.zeros(len(table), np.int64)
    for name in log.key_columns:
        column = arrays.combine_chunks(table[name])
        codes = arrays.to_numpy(column.indices if column.type == DICTIONARY_STRING else column)
        if max_code := int(codes.max(initial=0)):
            combined_codes *= max_code + 1
            combined_codes += codes
    key_indices = arrays.to_numpy(arrays.to_arrow(combined_codes).dictionary_encode().indices)
    representative_rows = np.empty(key_indices.max(initial=-1) + 1, np.int64)
    representative_rows[key_indices] = np.arange(len(table))
    key_values = [
        (column.cast(pa.string()) if column.type == DICTIONARY_STRING else column).to_pylist()
        for column in table.select(log.key_columns).take(arrays.to_arrow(representative_rows)).columns
    ]
    return list(zip(*key_values, strict=True)), key_indices


def argsort_ids(ids: np.ndarray) -> np.ndarray:
    """Return a stable argsort of non-negative integers, as uint16 if they fit: NumPy radix-sorts that type."""
    return np.argsort(ids.astype(np.uint16) if ids.max(initial=0) < 1 << 16 else ids, kind="stable")


def pack_bytes(data: bytes) -> str:
    """Compress `data` and encode it as base64, for a segment's JSON index."""
    return b64encode(zlib.compress(data, 1)).decode()


def unpack_bytes(packed: str) -> bytes:
    return zlib.decompress(b64decode(packed))


def pack_keys(keys: list[SeriesKey]) -> str:
    """Encode `keys` as one JSON list per key column, packed with `pack_bytes`."""
    return pack_bytes(json.dumps(list(zip(*keys, strict=True))).encode())


def unpack_keys(packed: str) -> list[SeriesKey]:
    return list(zip(*json.loads(unpack_bytes(packed)), strict=True))


@dataclass(frozen=True)
class Extent:
    """The inclusive step, batch and epoch ranges of a set of rows."""

    steps: tuple[int, int]
    batches: tuple[int, int]
    has_shards: bool  # some row has `parts` above 1
    epochs: tuple[int, int] | None  # None if no row has an epoch

    def get_axis_range(self, axis: str) -> tuple[int, int] | None:
        """Return the range of the column `axis`, which is "step" or "epoch"."""
        return self.steps if axis == "step" else self.epochs

    @staticmethod
    def from_table(table: pa.Table) -> Extent:
        steps, batches, parts = (arrays.to_numpy(table[name]) for name in ("step", "batch", "parts"))
        epochs = None
        if table["epoch"].null_count < len(table):
            column = arrays.combine_chunks(table["epoch"])
            epochs = _compute_range(arrays.to_numpy(column)[arrays.get_valid_mask(column)])
        return Extent(_compute_range(steps), _compute_range(batches), bool(parts.max() > 1), epochs)

    @staticmethod
    def from_union(extents: Collection[Extent]) -> Extent:
        """Return the smallest extent that contains all of `extents`."""
        steps = [step for extent in extents for step in extent.steps]
        batches = [batch for extent in extents for batch in extent.batches]
        has_shards = any(extent.has_shards for extent in extents)
        epochs = [epoch for extent in extents for epoch in extent.epochs or ()]
        epoch_range = (min(epochs), max(epochs)) if epochs else None
        return Extent((min(steps), max(steps)), (min(batches), max(batches)), has_shards, epoch_range)


def _compute_range(values: np.ndarray) -> tuple[int, int]:
    return int(values.min()), int(values.max())


class SeriesIndex:
    """Assigns consecutive IDs to the series of one log, so that a query matches files with array lookups."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.keys: list[SeriesKey] = []  # indexed by series ID
        self._id_by_key: dict[SeriesKey, int] = {}
        self._ids_by_column_value: dict[str, dict[Any, list[int]]] = {
            name: defaultdict(list) for name in log.key_columns
        }
        self._ids_by_packed_keys: dict[str, np.ndarray] = {}
        self._lock = threading.RLock()

    def register_keys(self, keys: Iterable[SeriesKey]) -> np.ndarray:
        """Return the ID of each of `keys`, and assign IDs to the new ones."""
        with self._lock:
            return np.array([self._register_key(key) for key in keys], np.int32)

    def register_packed_keys(self, packed_keys: str) -> np.ndarray:
        """Like `register_keys`, for the output of `pack_keys`. Cached, since most segments list the same series."""
        with self._lock:
            if packed_keys not in self._ids_by_packed_keys:
                self._ids_by_packed_keys[packed_keys] = self.register_keys(unpack_keys(packed_keys))
            return self._ids_by_packed_keys[packed_keys]

    def match_series(self, allowed_values: Mapping[str, Collection[Any] | None]) -> np.ndarray:
        """Return a mask of the series IDs whose key columns all have `allowed_values`. None allows any value."""
        with self._lock:
            series_mask = np.ones(len(self.keys), bool)
            for name, values in allowed_values.items():
                if values is not None:
                    ids_by_value, column_mask = self._ids_by_column_value[name], np.zeros_like(series_mask)
                    column_mask[[series_id for value in values for series_id in ids_by_value.get(value, ())]] = True
                    series_mask &= column_mask
            return series_mask

    def _register_key(self, key: SeriesKey) -> int:
        series_id = self._id_by_key.setdefault(key, len(self.keys))
        if series_id == len(self.keys):
            self.keys.append(key)
            for name, value in zip(self.log.key_columns, key, strict=True):
                self._ids_by_column_value[name][value].append(series_id)
        return series_id
