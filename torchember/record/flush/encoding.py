"""Converts pending rows to Arrow record batches. It works on whole columns, normally on the flush thread."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch import Tensor

from torchember.record.buffer.measurements import Measurements, read_record, read_scalar
from torchember.record.buffer.row_buffer import ROW_WIDTH, PendingRows, Series
from torchember.record.buffer.row_context import RowContext
from torchember.schema import histogram, moments
from torchember.schema.arrays import make_dictionary_array, make_string_array, to_arrow
from torchember.schema.columns import MAX_CALLS, SCALARS_SCHEMA, STATS_SCHEMA
from torchember.schema.moments import COUNT, INFS, M2, MAX, MEAN, MIN, NANS
from torchember.schema.statistics import INDEXED_STATISTICS, encode_indexed, get_optional_statistics


@dataclass
class DictionaryColumn:
    """A column of Python objects, stored as its distinct values and each row's index into them."""

    values: list[Any]
    codes: np.ndarray

    @classmethod
    def from_objects(cls, objects: Sequence[Any]) -> DictionaryColumn:
        if objects and objects[0] is objects[-1] and objects.count(objects[0]) == len(objects):
            return cls([objects[0]], np.zeros(len(objects), np.int32))
        code_by_value: dict[Any, int] = defaultdict(count().__next__)
        codes = np.fromiter(map(code_by_value.__getitem__, objects), np.int32, len(objects))
        return cls(list(code_by_value), codes)

    def __getitem__(self, row: int) -> Any:
        return self.values[self.codes[row]]

    def get_numbers(self, attribute: str) -> np.ndarray:
        """Return `attribute` of each row's object as float64, with NaN for None."""
        return np.array(list(map(attrgetter(attribute), self.values)), np.float64)[self.codes]

    def encode_attributes(self, names: Sequence[str], rows: np.ndarray) -> dict[str, pa.Array]:
        """Return, for `rows`, the Arrow columns that have the same names as these attributes."""
        columns = {}
        for name in names:
            dtype = STATS_SCHEMA.field(name).type
            if pa.types.is_dictionary(dtype):
                columns[name] = make_dictionary_array(list(map(attrgetter(name), self.values)), self.codes[rows])
            else:
                columns[name] = _to_nullable_array(self.get_numbers(name)[rows], dtype)
        return columns


class RowTable:
    """The pending tensor rows as NumPy columns, with gradients unscaled and pooled calls merged.

    Construction waits for the copies from the devices. `is_kept` selects the rows that `to_arrow` encodes.
    """

    def __init__(self, pending: PendingRows) -> None:
        series, contexts, order, metadata, tables, slots = (
            pending.items[offset::ROW_WIDTH] for offset in range(ROW_WIDTH)
        )
        self._pending = pending
        self.series, self.contexts = DictionaryColumn.from_objects(series), DictionaryColumn.from_objects(contexts)
        self._metadata, self._tables = DictionaryColumn.from_objects(metadata), DictionaryColumn.from_objects(tables)
        self.order = np.fromiter(order, np.int32, len(order))
        slot_indices = np.fromiter(slots, np.intp, len(slots))
        self.records = _gather_records(self._tables, slot_indices)
        self._histograms, self._histogram_indices = _gather_histograms(self._tables, slot_indices)
        self.is_skipped = np.array(list(map(_is_step_skipped, self.contexts.values)), bool)[self.contexts.codes]
        self.is_kept = np.ones(len(series), bool)
        self._unscale_gradients()
        self._merge_pooled_calls()

    def __len__(self) -> int:
        return len(self.is_kept)

    def count_device_bytes(self) -> float:
        """Return the total size of the measured tensors that were not on the CPU."""
        is_on_device = np.array([table.meter.device.type != "cpu" for table in self._tables.values])[self._tables.codes]
        return float((self._metadata.get_numbers("numel") * self._metadata.get_numbers("itemsize"))[is_on_device].sum())

    def drop_unchanged_rows(self, last_records: dict[Series, bytes]) -> None:
        """Drop each of `deduplicated_rows` that equals its series' entry in `last_records`, and update the entry."""
        rows, has_changed = np.array(self._pending.deduplicated_rows, np.intp), []
        records = self.records[rows].view(f"V{self.records.itemsize * moments.RECORD_WIDTH}").ravel().tolist()
        for series, record in zip(
            map(self.series.values.__getitem__, self.series.codes[rows].tolist()), records, strict=True
        ):
            has_changed.append(last_records.get(series) != record)
            last_records[series] = record
        self.is_kept[rows] = has_changed

    def drop_check_rows(self, except_batches_of: list[int]) -> None:
        """Drop the rows of the non-finite check, except those in the same batch as one of the given rows."""
        batches = self.contexts.get_numbers("batch")
        self.is_kept &= (self.contexts.get_numbers("tripwire") == 0) | np.isin(batches, batches[except_batches_of])

    def to_arrow(self) -> pa.RecordBatch:
        rows = np.flatnonzero(self.is_kept)
        columns = {statistic.name: pa.nulls(len(rows), statistic.dtype) for statistic in get_optional_statistics()}
        columns |= _encode_position(self.contexts, rows)
        columns |= self.contexts.encode_attributes(("training", "tripwire"), rows)
        columns |= self.series.encode_attributes(("module", "ttype", "tname", "call"), rows)
        columns |= self._metadata.encode_attributes(("shape", "dtype", "part", "parts", "group"), rows)

        required = moments.to_columns(self.records) | {"order": self.order, "skipped": self.is_skipped}
        # An update is measured on a sample, so its record counts fewer values than a large tensor has.
        is_update = np.array([series.ttype == "update" for series in self.series.values])[self.series.codes]
        measured_counts, numel = required["numel"], self._metadata.get_numbers("numel")
        nullable = {"sampled": np.where(is_update & (measured_counts < numel), measured_counts, np.nan)}
        required["numel"][is_update] = numel[is_update]
        nullable |= self._finalize_statistics()
        for name, values in required.items():
            columns[name] = to_arrow(values if len(rows) == len(self) else values[rows], STATS_SCHEMA.field(name).type)
        for name, values in nullable.items():
            columns[name] = _to_nullable_array(values[rows], STATS_SCHEMA.field(name).type)

        columns |= self._encode_indexed_statistics(len(rows))

        indices = self._histogram_indices[rows]
        columns["hist"] = histogram.pack_counts(self._histograms).take(to_arrow(indices.clip(0), valid=indices >= 0))
        if metrics_json := self._pending.metrics_json:
            columns["metrics"] = make_string_array(list(map(metrics_json.get, rows.tolist())))
        else:
            columns["metrics"] = pa.nulls(len(rows), pa.utf8())
        return pa.RecordBatch.from_arrays([columns[name] for name in STATS_SCHEMA.names], schema=STATS_SCHEMA)

    def _finalize_statistics(self) -> dict[str, np.ndarray]:
        """Return the values of each optional statistic that any row has, with NaN for the other rows."""
        columns = {}
        for statistic in get_optional_statistics():
            if entries := self._pending.statistic_measurements.get(statistic.name):
                values = columns[statistic.name] = np.full(len(self), np.nan)
                rows = np.array([row for row, _ in entries], np.intp)
                records = _read_records(Measurements.from_refs([measurement for _, measurement in entries]))
                values[rows] = statistic.finalize(records, self.records[rows])
        return columns

    def _encode_indexed_statistics(self, kept_count: int) -> dict[str, pa.Array]:
        """Return the columns of the indexed statistics that any kept row has, and of their summaries."""
        columns: dict[str, pa.Array] = {}
        for indexed in INDEXED_STATISTICS.values():
            cells = {
                row: values.finalize(*map(Tensor.numpy, values.tensors))
                for row, series, values in self._pending.indexed_values.get(indexed.name, ())
                if row < len(self) and self.series[row] is series and self.is_kept[row]
            }
            if cells:
                entries = indexed.stack_cells(list(cells), list(cells.values()))
                entries = indexed.merge_entries(entries, np.cumsum(self.is_kept) - 1)
                columns |= encode_indexed(indexed, entries, kept_count)
            else:
                columns[indexed.column] = pa.nulls(kept_count, pa.binary())
        return columns

    def _unscale_gradients(self) -> None:
        factors = np.array(
            [1 / _read_loss_scale(context) / context.gradient_divisor for context in self.contexts.values]
        )[self.contexts.codes]
        for factor in set(factors[factors != 1].tolist()):
            rows = np.flatnonzero(factors == factor)
            self.records[rows[:, None], [MEAN, MIN, MAX]] *= factor
            self.records[rows, M2] *= factor * factor
            indices = self._histogram_indices[rows[self._histogram_indices[rows] >= 0]]
            self._histograms[indices] = histogram.rescale_counts(self._histograms[indices], factor)

    def _merge_pooled_calls(self) -> None:
        """Merge the rows of each series and batch whose call index is `MAX_CALLS` into the first of them."""
        rows = np.flatnonzero(self.series.get_numbers("call") == MAX_CALLS)
        if not len(rows):
            return
        keys = np.stack([self.series.codes[rows], self.contexts.get_numbers("batch")[rows]])
        key_order = np.lexsort(keys)
        rows, starts = rows[key_order], np.flatnonzero(np.diff(keys[:, key_order], prepend=-1).any(axis=0))
        self.is_kept[rows] = False
        self.is_kept[rows[starts]] = True
        self.records[rows[starts]] = moments.merge_records(self.records[rows], starts)
        for indices in np.split(self._histogram_indices[rows], starts[1:]):
            if indices.min() >= 0:
                counts = self._histograms[indices].sum(axis=0)
                self._histograms[indices[0]] = np.ceil(counts / max(counts.max() / np.iinfo(np.uint16).max, 1))


class _ScalarRow(NamedTuple):
    name: str
    context: RowContext
    value: float
    part: int | None = None  # with `parts`, the shard that a norm covers
    parts: int | None = None


def encode_scalars(pending: PendingRows) -> pa.RecordBatch | None:
    """Return the pending scalars as a record batch, or None if there are none."""
    rows: list[tuple[Any, ...]] = [
        (name, context, value if isinstance(value, float) else read_scalar(value), None, None)
        for name, context, value in pending.scalars
    ]
    if pending.reduced_scalars:
        rows += _compute_reduced_scalars(pending)
    if not rows:
        return None
    names, contexts, values, part, parts = zip(*rows, strict=True)
    columns = _encode_position(DictionaryColumn.from_objects(contexts), np.arange(len(names))) | {
        "name": make_dictionary_array(names),
        "value": to_arrow(np.array(values), pa.float64()),
        "part": _to_nullable_array(np.array(part, float), pa.int32()),
        "parts": _to_nullable_array(np.array(parts, float), pa.int32()),
    }
    return pa.RecordBatch.from_arrays([columns[name] for name in SCALARS_SCHEMA.names], schema=SCALARS_SCHEMA)


def _compute_reduced_scalars(pending: PendingRows) -> list[_ScalarRow]:
    """Compute all reductions in one vectorized pass, because every recorded step has some."""
    groups = [group for _, _, _, group in pending.reduced_scalars]
    measurements = Measurements.concatenate(groups)
    starts = np.cumsum([0, *map(len, groups[:-1])])
    records = _read_records(measurements)
    finite_norms = np.sqrt(moments.compute_m2_about(0.0, records[:, COUNT], records[:, MEAN], records[:, M2]))
    norms = np.where(records[:, NANS] > 0, np.nan, np.where(records[:, INFS] > 0, np.inf, finite_norms))
    shard_counts = DictionaryColumn.from_objects(measurements.metadata).get_numbers("parts")
    max_shard_counts = np.maximum.reduceat(shard_counts, starts)
    results = {
        # The reader sums the squared norms of `max_shard_counts` shards. A tensor with fewer shards is replicated among
        # them, so it is weighted down to be counted once.
        "norm": np.sqrt(np.add.reduceat(norms**2 * shard_counts, starts) / max_shard_counts).tolist(),
        "min_norm": np.minimum.reduceat(norms, starts).tolist(),
        "any": np.logical_or.reduceat(norms != 0, starts).tolist(),
    }
    rows = []
    for index, (name, context, reduction, group) in enumerate(pending.reduced_scalars):
        value = results[reduction][index] / _read_loss_scale(context)
        if reduction == "norm":
            shard = next(metadata for metadata in group.metadata if metadata.parts == max_shard_counts[index])
            rows.append(_ScalarRow(name, context, value, shard.part, shard.parts))
        else:
            rows.append(_ScalarRow(name, context, value))
    return rows


def _read_records(measurements: Measurements) -> np.ndarray:
    slots = np.fromiter(measurements.slots, np.intp, len(measurements))
    return _gather_records(DictionaryColumn.from_objects(measurements.tables), slots)


def _gather_records(tables: DictionaryColumn, slots: np.ndarray) -> np.ndarray:
    """Return the moment record in each row's table and slot."""
    records = np.empty((len(slots), moments.RECORD_WIDTH))
    for code, table in enumerate(tables.values):
        rows = np.flatnonzero(tables.codes == code)
        records[rows] = table.results.records.take(slots[rows], axis=0)
    return records


def _gather_histograms(tables: DictionaryColumn, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows' histograms, and each row's index into them, which is -1 if it has none."""
    indices, sources, row_count = np.full(len(slots), -1), [], 0
    for code, table in enumerate(tables.values):
        rows = np.flatnonzero(tables.codes == code)
        source_indices = table.results.histogram_rows[slots[rows]]
        rows, source_indices = rows[source_indices >= 0], source_indices[source_indices >= 0]
        indices[rows] = np.arange(row_count, row_count + len(rows))
        row_count += len(rows)
        sources.append(table.results.histograms.take(source_indices, axis=0))
    return np.concatenate(sources) if len(sources) > 1 else sources[0], indices


def _read_loss_scale(context: RowContext) -> float:
    """Return 1 if there is no scale, or if it has decayed to 0, which cannot be divided out."""
    return (context.loss_scale and float(read_record(context.loss_scale)[MEAN])) or 1.0


def _is_step_skipped(context: RowContext) -> bool:
    return any(read_record(flag)[MEAN] for flag in context.overflow_flags)


def _encode_position(contexts: DictionaryColumn, rows: np.ndarray) -> dict[str, pa.Array]:
    """Return the columns that tensor rows and scalars have in common."""
    columns = contexts.encode_attributes(("step", "batch", "phase", "epoch", "marks"), rows)
    return columns | {"ts": to_arrow(contexts.get_numbers("ts")[rows] * 1000, STATS_SCHEMA.field("ts").type)}


def _to_nullable_array(values: np.ndarray, dtype: pa.DataType) -> pa.Array:
    """Convert `values` to Arrow, with null for NaN."""
    is_null = np.isnan(values)
    return to_arrow(np.where(is_null, 0, values), dtype, ~is_null) if is_null.any() else to_arrow(values, dtype)
