"""A segment's cell summaries, from which a wide heatmap by step or by epoch is drawn without decoding the rows.

An axis is divided into buckets whose width is a power of two. For each statistic, series, phase and bucket, a summary
has one cell; see `schema/pooled.py`. The first and last point of a series may continue in another row group or segment.
These *open points* are in no cell, and are stored with their mergeable states.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchember.schema import arrays, derived, pooled
from torchember.schema.arrays import find_group_starts, to_arrow, to_numpy
from torchember.schema.statistics import STATISTICS, Statistic
from torchember.store.files.series import Extent, SeriesKey

AXES = ("step", "epoch")
ROWS_PER_BUCKET = 128  # of one series, approximately
OPEN_POINTS = "open_points"  # the name of their chunk; a chunk of cells has the name of its statistic

_MIN_BUCKETS_PER_SERIES = 4  # a shorter segment is read in full
_MAX_BUCKET_WIDTH = 1 << 24  # a cell's x values are stored as float32 offsets
_MIN_ROWS_PER_ENTRY = 8  # a summary with more cells and open points, as with many phases, is not stored
_OFFSET_AGGREGATES = pooled.CELL_AGGREGATES[4:]
_FLOAT32_AGGREGATES = ("count", *_OFFSET_AGGREGATES)
_SOURCE_COLUMNS = ["phase", "skipped", "cnt_zero", *derived.POOLING_COLUMNS]


class SummaryEntries(NamedTuple):
    """Cells or open points of one statistic and phase, with one element or column per entry."""

    series: np.ndarray  # an index into a list of series
    x: np.ndarray  # of a cell, that of its first point
    # Of cells, the `CELL_AGGREGATES`. Of open points: the value, whether there was a NaN or inf, and the state.
    fields: np.ndarray

    def select_entries(self, selection: np.ndarray) -> SummaryEntries:
        return SummaryEntries(self.series[selection], self.x[selection], self.fields[:, selection])


def decode_cells(table: pa.Table, phase: str) -> SummaryEntries:
    """Return the cells of `phase` in a statistic's chunk."""
    cells = _decode_entries(table, phase, list(pooled.CELL_AGGREGATES))
    cells.fields[-len(_OFFSET_AGGREGATES) :] += cells.x
    return cells


def decode_open_points(table: pa.Table, phase: str, statistic: Statistic) -> SummaryEntries:
    """Return the open points of `phase` in the `OPEN_POINTS` chunk, with the values and states of `statistic`."""
    state_columns = [name for name in table.column_names if name.startswith(f"{pooled.get_state_name(statistic)}.")]
    return _decode_entries(table, phase, [statistic.name, "non_finite", *state_columns])


def _decode_entries(table: pa.Table, phase: str, field_names: list[str]) -> SummaryEntries:
    phase_codes, phases = arrays.get_dictionary_codes(table["phase"])
    fields = np.array([to_numpy(table[name]) for name in field_names], np.float64)
    entries = SummaryEntries(to_numpy(table["series_index"]), to_numpy(table["x"]), fields)
    is_selected = phase_codes == (phases.index(phase) if phase in phases else -2)
    return entries if is_selected.all() else entries.select_entries(is_selected)


def create_builders(keys: list[SeriesKey], row_counts: np.ndarray, extent: Extent) -> list[SummaryBuilder]:
    """Return a builder for each axis on which a summary would be much smaller than the segment's rows."""
    builders, rows_per_series = [], int(row_counts.max())
    for axis in AXES if rows_per_series >= _MIN_BUCKETS_PER_SERIES * ROWS_PER_BUCKET else ():
        if x_range := extent.get_axis_range(axis):
            width = ROWS_PER_BUCKET * (x_range[1] - x_range[0] + 1) / rows_per_series
            if axis == "step":
                width = max(width, ROWS_PER_BUCKET)  # equal widths with and without gradient accumulation
            bucket_width = min(2 ** max(round(math.log2(width)), 0), _MAX_BUCKET_WIDTH)
            builders.append(SummaryBuilder(axis, bucket_width, keys, row_counts))
    return builders


class SummaryBuilder:
    """Summarizes a segment's row groups on one axis. They must be added in order."""

    def __init__(self, axis: str, bucket_width: int, keys: list[SeriesKey], row_counts: np.ndarray) -> None:
        self.axis, self.bucket_width = axis, bucket_width
        self._keys = keys
        self._ttype_indices = np.unique([key[0] for key in keys], return_inverse=True)[1]
        self._series_ends = np.cumsum(row_counts)
        self._row_count = self._entry_count = 0
        self._last_position = (-1, 0)  # the series index and x value of the last row
        self._is_ordered = True  # whether x never decreases within a series, so that no other point can continue
        self._tables: dict[tuple[str, str], list[pa.Table]] = defaultdict(list)  # by ttype and chunk name

    def add_row_group(self, table: pa.Table) -> None:
        row_counts = np.diff((self._series_ends - self._row_count).clip(0, len(table)), prepend=0)
        series_indices = np.arange(len(row_counts), dtype=np.int32).repeat(row_counts)
        self._row_count += len(table)
        for start, stop in pairwise([*find_group_starts(self._ttype_indices[series_indices]).tolist(), len(table)]):
            if self._is_ordered:
                self._add_rows(table[start:stop], series_indices[start:stop])

    def iter_chunks(self) -> Iterator[tuple[str, str, pa.Buffer]]:
        """Yield (ttype, chunk name, compressed Arrow stream), or nothing if the rows cannot be summarized."""
        if self._is_ordered and self._entry_count * _MIN_ROWS_PER_ENTRY <= self._row_count:
            options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
            for (ttype, name), tables in self._tables.items():
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, tables[0].schema, options=options) as writer:
                    writer.write_table(pa.concat_tables(tables).combine_chunks())
                yield ttype, name, sink.getvalue()

    def _add_rows(self, table: pa.Table, series_indices: np.ndarray) -> None:
        """Add rows of one ttype."""
        ttype = self._keys[series_indices[0]][0]
        statistics = [statistic for statistic in STATISTICS.values() if ttype in statistic.ttypes]
        rows = np.flatnonzero(arrays.get_valid_mask(table[self.axis]))
        x, series_indices = to_numpy(table[self.axis])[rows], series_indices[rows]
        if not len(rows) or not self._check_order(series_indices, x):
            return
        phase_codes = to_numpy(arrays.combine_chunks(table["phase"]).indices, -1)[rows]
        if len(rows) < len(table) or phase_codes.min() < phase_codes.max():
            order = np.lexsort((phase_codes, series_indices))
            names = {*_SOURCE_COLUMNS, *(statistic.name for statistic in statistics if not statistic.derive)}
            table = table.select(list(names)).take(to_arrow(rows[order]))
            x, series_indices, phase_codes = x[order], series_indices[order], phase_codes[order]

        point_starts = find_group_starts(series_indices, phase_codes, x)
        is_non_finite = (to_numpy(table["cnt_nan"]) + to_numpy(table["cnt_inf"]) > 0) & ~to_numpy(table["skipped"])
        if len(point_starts) < len(table):
            is_non_finite = np.logical_or.reduceat(is_non_finite, point_starts)
            x, series_indices, phase_codes = x[point_starts], series_indices[point_starts], phase_codes[point_starts]
        line_starts = find_group_starts(series_indices, phase_codes)
        is_open = np.zeros(len(x), bool)
        is_open[line_starts] = is_open[line_starts - 1] = True
        open_points, closed_points = np.flatnonzero(is_open), np.flatnonzero(~is_open)
        closed_x, closed_non_finite = x[closed_points], is_non_finite[closed_points]
        # Consecutive closed points belong to one line, since the open points separate the lines.
        cell_starts = find_group_starts(closed_points - np.arange(len(closed_points)), closed_x // self.bucket_width)
        self._entry_count += len(open_points) + len(cell_starts)

        def make_key_columns(points: np.ndarray) -> dict[str, arrays.Column]:
            phases = table["phase"].take(to_arrow(point_starts[points]))
            return {"series_index": to_arrow(series_indices[points]), "phase": phases, "x": to_arrow(x[points])}

        cell_keys = make_key_columns(closed_points[cell_starts])
        open_columns = make_key_columns(open_points) | {"non_finite": to_arrow(is_non_finite[open_points])}
        values, open_states = _pool_rows(table, statistics, point_starts, open_points)
        for name, states in open_states.items():
            open_columns |= {f"{name}.{index}": to_arrow(field) for index, field in enumerate(states)}
        for name, y in values.items():
            open_columns[name] = to_arrow(y[open_points])
            cells = pooled.aggregate_points(closed_x, y[closed_points], closed_non_finite, cell_starts)
            cells[-len(_OFFSET_AGGREGATES) :] -= closed_x[cell_starts]
            cell_columns = {
                aggregate: to_arrow(field, pa.float32() if aggregate in _FLOAT32_AGGREGATES else pa.float64())
                for aggregate, field in zip(pooled.CELL_AGGREGATES, cells, strict=True)
            }
            self._tables[ttype, name].append(_make_table(cell_keys | cell_columns))
        self._tables[ttype, OPEN_POINTS].append(_make_table(open_columns))

    def _check_order(self, series_indices: np.ndarray, x: np.ndarray) -> bool:
        """Update and return `_is_ordered`."""
        is_decreasing = (series_indices[1:] == series_indices[:-1]) & (x[1:] < x[:-1])
        self._is_ordered = self._last_position <= (int(series_indices[0]), int(x[0])) and not is_decreasing.any()
        self._last_position = int(series_indices[-1]), int(x[-1])
        return self._is_ordered


def _make_table(columns: dict[str, arrays.Column]) -> pa.Table:
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def _pool_rows(
    table: pa.Table, statistics: list[Statistic], point_starts: np.ndarray, open_points: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the values of all points by statistic, and the states of `open_points` by state name."""
    statistic_by_state = {pooled.get_state_name(statistic): statistic for statistic in statistics}
    if len(point_starts) == len(table):
        open_rows = table.take(to_arrow(open_points))
        return (
            {statistic.name: pooled.get_row_values(statistic, table) for statistic in statistics},
            {name: pooled.to_states(statistic, open_rows) for name, statistic in statistic_by_state.items()},
        )
    states = {
        name: pooled.merge_states(statistic, pooled.to_states(statistic, table), point_starts)
        for name, statistic in statistic_by_state.items()
    }
    values = {
        statistic.name: pooled.finalize_states(statistic, states[pooled.get_state_name(statistic)])
        for statistic in statistics
    }
    return values, {name: point_states[:, open_points] for name, point_states in states.items()}
