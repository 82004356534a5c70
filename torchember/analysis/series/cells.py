"""Reduces all rows of one ttype to a series-by-time matrix of cells.

Rows are read in tiles (some modules over some columns) to bound memory. For a live run, only the columns whose rows
changed are read again. Where the columns are wide enough, segments supply their cell summaries in place of rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchember.analysis.series import pooling
from torchember.analysis.series.timeline import Timeline, get_timeline
from torchember.schema import pooled
from torchember.schema.arrays import find_group_starts, get_group_sizes
from torchember.schema.statistics import STATISTICS
from torchember.store.files import cell_summary
from torchember.store.files.cell_summary import SummaryEntries
from torchember.store.files.series import argsort_ids
from torchember.store.read.cell_query import CellQuery, SummarizedRows
from torchember.store.read.stored_run import LogManifest, Series, StoredRun

# A Parquet row group that crosses a tile's edge is decoded twice. A tile's column range therefore covers several of
# the largest segments, and the tile includes as many modules as `_TILE_ROWS` allows.
_RUN_ROWS_PER_TILE_RANGE = 10_000_000
_TILE_ROWS = 500_000  # halved when rows are pooled, except with cell summaries, which each tile decodes whole


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """The content and layout of a cell matrix. Column n starts at the x value `(column_offset + n) * column_width`."""

    series: list[Series]  # all of one ttype
    stat: str
    x: str
    phase: str | None
    rank: int | None
    lo: float
    column_width: float
    origin_ms: int

    @property
    def column_offset(self) -> int:
        return int(self.lo // self.column_width)

    def build_cell_query(self, lo: float, hi: float) -> CellQuery | None:
        """Return the query for the cell summaries from `lo` to `hi`, or None if no segment can have any."""
        if not (self.series and self.phase and self.x in cell_summary.AXES and self.stat in STATISTICS):
            return None
        return CellQuery(
            ttype=self.series[0].ttype,
            stat=self.stat,
            phase=self.phase,
            axis=self.x,
            column_width=int(self.column_width),
            lo=math.ceil(lo),
            hi=math.floor(hi),
        )

    def get_column_indices(self, x_values: np.ndarray) -> np.ndarray:
        return (x_values // self.column_width).astype(np.int64, copy=False) - self.column_offset


@dataclass(frozen=True)
class Cells:
    spec: CellSpec
    manifest: LogManifest  # the state of the stats log when the cells were read
    aggregates: np.ndarray  # shape (CELL_AGGREGATES, series, columns); NaN where undefined
    has_rows: np.ndarray  # per column
    is_incomplete: np.ndarray  # per column: whether values were omitted because a rank was missing


def read_cells(stored: StoredRun, spec: CellSpec, hi: float, manifest: LogManifest, previous: Cells | None) -> Cells:
    """Read the cells up to the x value `hi`. Columns whose rows are unchanged are copied from `previous`."""
    timeline = get_timeline(stored)
    column_count = max(int(hi // spec.column_width) - spec.column_offset + 1, 0)
    aggregates = np.full((len(pooled.CELL_AGGREGATES), len(spec.series), column_count), np.nan)
    cells = Cells(spec, manifest, aggregates, np.zeros(column_count, bool), np.zeros(column_count, bool))
    reused_count = 0
    if previous and previous.spec == spec:
        reused_count = min(_count_unchanged_columns(previous, manifest, timeline), column_count)
        cells.aggregates[..., :reused_count] = previous.aggregates[..., :reused_count]
        cells.has_rows[:reused_count] = previous.has_rows[:reused_count]
        cells.is_incomplete[:reused_count] = previous.is_incomplete[:reused_count]
    read_fraction = estimate_read_fraction(stored, spec, hi)
    reader = _TileReader(stored, timeline, cells, hi, reads_summaries=read_fraction < 0.5)
    for columns, batch_count in _iter_tile_ranges(spec, timeline, range(reused_count, column_count), read_fraction):
        reader.read_columns(columns, batch_count)
    return cells


def estimate_read_fraction(stored: StoredRun, spec: CellSpec, hi: float) -> float:
    """Return the approximate fraction of the rows up to `hi` that are read, given the usable cell summaries."""
    query = spec.build_cell_query(spec.lo, hi)
    return stored.estimate_read_fraction(query, spec.rank) if query else 1.0


def _count_unchanged_columns(previous: Cells, manifest: LogManifest, timeline: Timeline) -> int:
    first_changed_step = manifest.find_first_changed_step(previous.manifest)
    unchanged_batch_count = np.count_nonzero(timeline.x_values["step"] < first_changed_step)
    if not unchanged_batch_count:
        return 0
    spec = previous.spec
    first_stale_x = max(timeline.x_values[spec.x][unchanged_batch_count - 1 :].min(), spec.lo)
    return max(min(int(spec.get_column_indices(np.array(first_stale_x))), len(previous.has_rows) - 1), 0)


def _iter_tile_ranges(
    spec: CellSpec, timeline: Timeline, columns: range, read_fraction: float
) -> Iterator[tuple[range, int]]:
    """Split `columns` into the ranges that tiles cover. Yield each range with the number of batches read from it."""
    x_values = timeline.x_values[spec.x]
    batch_columns = spec.get_column_indices(x_values[x_values >= spec.lo]) - columns.start
    batch_columns = batch_columns[(batch_columns >= 0) & (batch_columns < len(columns))]
    batch_counts = np.bincount(batch_columns, minlength=len(columns)) * read_fraction
    preceding_row_counts = (np.cumsum(batch_counts) - batch_counts) * len(timeline.series)
    starts = find_group_starts(preceding_row_counts // _RUN_ROWS_PER_TILE_RANGE)
    for start, size in zip(starts.tolist(), get_group_sizes(starts, len(columns)).tolist(), strict=True):
        yield columns[start : start + size], int(batch_counts[start : start + size].sum())


class _TileReader:
    """Fills `cells` in place, one tile at a time."""

    def __init__(self, stored: StoredRun, timeline: Timeline, cells: Cells, hi: float, reads_summaries: bool) -> None:
        self._stored, self._timeline, self._cells, self._spec, self._hi = stored, timeline, cells, cells.spec, hi
        self._needs_pooling, self._reads_summaries = cells.spec.x == "epoch", reads_summaries

    def read_columns(self, columns: range, batch_count: int) -> None:
        modules = sorted({series.module for series in self._spec.series})  # the sort order of the segments
        rows_per_module = batch_count * len(self._spec.series) / max(len(modules), 1)
        while modules:
            tile_rows = _TILE_ROWS / (2 if self._needs_pooling and not self._reads_summaries else 1)
            module_count = math.ceil(tile_rows / max(rows_per_module, 1))
            self._read_tile(modules[:module_count], columns)
            del modules[:module_count]

    def _read_tile(self, modules: list[str], columns: range) -> None:
        spec = self._spec
        lo = max((spec.column_offset + columns.start) * spec.column_width, spec.lo)
        hi = min(math.nextafter((spec.column_offset + columns.stop) * spec.column_width, -math.inf), self._hi)
        (table, summary_cells, open_points), series_indices = self._read_rows(modules, lo, hi)
        points = pooling.Points(table, pooling.group_rows(table, spec.x, spec.origin_ms, spec.phase))
        x, line_starts = points.grouping.x, points.grouping.line_starts
        line_rows = np.array([series_indices.get(series, -1) for series in points.get_series(line_starts)], np.int64)
        rows = line_rows.repeat(get_group_sizes(line_starts, len(x)))
        in_tile = (x >= lo) & (x <= hi) & (rows >= 0)
        open_entries = _concatenate_entries(open_points, lo, hi)
        continuing_points = _find_continuing_points(rows, x, open_entries)
        if (points.grouping.needs_pooling or len(continuing_points)) and not self._needs_pooling:
            self._needs_pooling = True  # some steps have several batches: read again with the columns for pooling
            return self._read_tile(modules, columns)

        entry_lists = list(summary_cells)
        if len(x):
            y, is_non_finite = points.compute_values([spec.stat])[spec.stat], points.flag_non_finite_for([spec.stat])
            is_incomplete = points.flag_incomplete() & in_tile
            self._cells.is_incomplete[spec.get_column_indices(x[is_incomplete])] = True
            if len(continuing_points):
                states = points.get_states(STATISTICS[spec.stat])[:, continuing_points]
                fields = np.vstack([y[continuing_points], is_non_finite[continuing_points], states])
                open_points = [*open_points, SummaryEntries(rows[continuing_points], x[continuing_points], fields)]
                open_entries, in_tile[continuing_points] = _concatenate_entries(open_points, lo, hi), False
            point_arrays = [rows, x, np.where(is_incomplete, np.nan, y) if is_incomplete.any() else y, is_non_finite]
            entry_lists.append(
                self._aggregate_points(*(point_arrays if in_tile.all() else [array[in_tile] for array in point_arrays]))
            )
        if open_entries:
            entry_lists.append(self._merge_open_points(open_entries))
        if entries := _concatenate_entries(entry_lists, lo, hi):
            self._store_cells(entries)

    def _read_rows(self, modules: list[str], lo: float, hi: float) -> tuple[SummarizedRows, dict[Series, int]]:
        """Read a tile, and return also the matrix row of each of its series."""
        spec, module_set = self._spec, set(modules)
        series_indices = {series: index for index, series in enumerate(spec.series) if series.module in module_set}
        options = self._timeline.build_row_filter(spec.x, lo, hi)
        options |= {"columns": pooling.list_point_columns(spec.x, [spec.stat], self._needs_pooling), "rank": spec.rank}
        if query := spec.build_cell_query(lo, hi):
            return self._stored.read_summarized_stats(series_indices, query, **options), series_indices
        return SummarizedRows(self._stored.read_stats(modules, spec.series[0].ttype, **options), [], []), series_indices

    def _aggregate_points(
        self, rows: np.ndarray, x: np.ndarray, y: np.ndarray, is_non_finite: np.ndarray
    ) -> SummaryEntries:
        starts = find_group_starts(rows, self._spec.get_column_indices(x))
        return SummaryEntries(rows[starts], x[starts], pooled.aggregate_points(x, y, is_non_finite, starts))

    def _merge_open_points(self, parts: SummaryEntries) -> SummaryEntries:
        """Merge the parts of each open point, and return one cell per point."""
        statistic, starts = STATISTICS[self._spec.stat], find_group_starts(parts.series, parts.x)
        merged_values = pooled.finalize_states(statistic, pooled.merge_states(statistic, parts.fields[2:], starts))
        y = np.where(get_group_sizes(starts, len(parts.x)) > 1, merged_values, parts.fields[0, starts])
        x, is_non_finite = parts.x[starts], np.logical_or.reduceat(parts.fields[1], starts)
        return SummaryEntries(parts.series[starts], x, pooled.aggregate_points(x, y, is_non_finite, np.arange(len(x))))

    def _store_cells(self, entries: SummaryEntries) -> None:
        columns = self._spec.get_column_indices(entries.x)
        starts = find_group_starts(entries.series, columns)
        self._cells.aggregates[:, entries.series[starts], columns[starts]] = pooled.merge_cells(entries.fields, starts)
        self._cells.has_rows[columns[starts]] = True


def _concatenate_entries(entry_lists: list[SummaryEntries], lo: float, hi: float) -> SummaryEntries | None:
    """Return the entries from `lo` to `hi` that have a series, sorted by series and x, or None if there are none."""
    if not entry_lists:
        return None
    entries = SummaryEntries(*(np.concatenate(field, axis=-1) for field in zip(*entry_lists, strict=True)))
    indices = np.flatnonzero((entries.x >= lo) & (entries.x <= hi) & (entries.series >= 0))
    indices = indices[np.argsort(entries.x[indices], kind="stable")]
    return entries.select_entries(indices[argsort_ids(entries.series[indices])]) if len(indices) else None


def _find_continuing_points(rows: np.ndarray, x: np.ndarray, open_points: SummaryEntries | None) -> np.ndarray:
    """Return the indices of the points that have the matrix row and x value of one of `open_points`."""
    if open_points is None:
        return np.empty(0, np.intp)
    open_x = np.unique(open_points.x)
    candidates = np.flatnonzero(np.isin(x, open_x))
    keys = rows[candidates] * len(open_x) + np.searchsorted(open_x, x[candidates])
    return candidates[np.isin(keys, open_points.series * len(open_x) + np.searchsorted(open_x, open_points.x))]


def compute_means(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `totals / counts`, with NaN where a count is 0."""
    with np.errstate(invalid="ignore"):
        return totals / counts
