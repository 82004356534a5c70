"""Reads the cell summaries of the segments that have a usable one, and the rows of all other files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchember.schema.statistics import STATISTICS
from torchember.store.files import cell_summary
from torchember.store.files.cell_summary import SummaryEntries
from torchember.store.files.documents import CorruptFileError
from torchember.store.files.layout import LogFile
from torchember.store.files.series import SeriesKey
from torchember.store.files.threads import map_in_threads
from torchember.store.read.filters import IntegerFilter
from torchember.store.read.log_reader import LogSnapshot
from torchember.store.read.query import Query, execute_query
from torchember.store.read.sources import SegmentSource


@dataclass(frozen=True, kw_only=True)
class CellQuery:
    """Selects the summaries of `stat` from `lo` to `hi`, inclusive, whose buckets divide `column_width`."""

    ttype: str
    stat: str
    phase: str
    axis: str
    column_width: int
    lo: int
    hi: int


class SummarizedRows(NamedTuple):
    """Together, the three fields cover each selected row once. They may also cover rows outside the x range."""

    rows: pa.Table
    cells: list[SummaryEntries]
    open_points: list[SummaryEntries]


def execute_cell_query(
    snapshot: LogSnapshot, query: Query, cell_query: CellQuery, series_indices: Mapping[SeriesKey, int]
) -> SummarizedRows:
    """Execute `query`, but read a summary in place of a segment's rows where possible.

    The entries are those of the series in `series_indices`, and have its values as their `series`.
    """
    index_by_id = np.array([series_indices.get(key, -1) for key in snapshot.keys], np.int64)
    sources = _select_summarized_sources(snapshot, cell_query, query.rank is None)

    def read_entries(source: SegmentSource) -> list[SummaryEntries] | None:
        try:
            cells, open_points = (
                source.segment.read_summary_chunk(cell_query.axis, cell_query.ttype, name)
                for name in (cell_query.stat, cell_summary.OPEN_POINTS)
            )
        except CorruptFileError:
            return None  # the row groups have the same data
        entry_lists = (
            cell_summary.decode_cells(cells, cell_query.phase),
            cell_summary.decode_open_points(open_points, cell_query.phase, STATISTICS[cell_query.stat]),
        )
        return [entries._replace(series=index_by_id[source.series_ids][entries.series]) for entries in entry_lists]

    results = map_in_threads(read_entries, list(sources.values()), snapshot.thread_count)
    entries_by_file = {file: result for file, result in zip(sources, results, strict=True) if result}
    return SummarizedRows(
        execute_query(snapshot.exclude_files(entries_by_file), query),
        [cells for cells, _ in entries_by_file.values()],
        [open_points for _, open_points in entries_by_file.values()],
    )


def estimate_read_fraction(snapshot: LogSnapshot, cell_query: CellQuery, is_merged: bool) -> float:
    """Return the approximate size of the result of `execute_cell_query`, as a fraction of the rows in its x range."""
    summarized = _select_summarized_sources(snapshot, cell_query, is_merged)
    total_count = read_count = 0.0
    for file, (first, last) in snapshot.get_axis_ranges(cell_query.axis).items():
        selectivity = IntegerFilter(cell_query.lo, cell_query.hi).estimate_selectivity(first, last)
        row_count = selectivity * int(snapshot.sources[file].row_counts.sum())
        total_count += row_count
        read_count += row_count / (cell_summary.ROWS_PER_BUCKET if file in summarized else 1)
    return read_count / total_count if total_count else 1.0


def _select_summarized_sources(
    snapshot: LogSnapshot, query: CellQuery, is_merged: bool
) -> dict[LogFile, SegmentSource]:
    """Return the segments in the query's x range whose summaries give the same cells as their rows."""
    is_multi_rank = len({file.stream.rank for file in snapshot.sources}) > 1
    if is_multi_rank or (is_merged and any(extent.has_shards for extent in snapshot.extents)):
        return {}  # ranks are merged row by row
    x_ranges = snapshot.get_axis_ranges(query.axis)
    firsts, lasts = np.array(list(x_ranges.values()), np.int64).reshape(-1, 2).T
    selected = {}
    for file, (first, last) in x_ranges.items():
        source = snapshot.sources[file]
        if not isinstance(source, SegmentSource) or snapshot.has_superseded_rows(file):
            continue
        width = source.segment.get_bucket_width(query.axis, query.ttype, query.stat)
        x_filter = IntegerFilter(query.lo, query.hi).simplify_for_range(first, last)
        if not (width and query.column_width % width == 0 and x_filter and x_filter.is_aligned(width)):
            continue
        # Only open points can be merged, so no other file may have rows strictly inside this one's range.
        if last - first < 2 or np.count_nonzero((firsts < last) & (lasts > first)) == 1:
            selected[file] = source
    return selected
