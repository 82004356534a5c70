"""Selects a query's rows from one file: a segment, or a journal that may still be growing.

Both source classes have `series_ids` (the series in the file), `row_counts` (the number of rows of each), `extent` and
`nbytes`. A `series_mask` is a boolean array indexed by series ID.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchember.schema import arrays
from torchember.store.files import journal
from torchember.store.files.directory import Directory
from torchember.store.files.documents import CorruptFileError
from torchember.store.files.layout import LogFile
from torchember.store.files.segment import Segment
from torchember.store.files.series import Extent, SeriesIndex, factorize_keys
from torchember.store.files.threads import map_in_threads
from torchember.store.read.filters import ANY_INTEGER, NON_FINITE_COLUMNS, RowFilter

RetryRead = Callable[[], object]  # repeats a failed read, and raises if the bytes are still corrupt

_ROWS_PER_READ = 1 << 17


class SelectedRows(NamedTuple):
    table: pa.Table
    series_ids: np.ndarray  # one per row


class SegmentSource:
    """Reads only the row groups of a segment that can contain selected rows."""

    def __init__(self, segment: Segment, series_index: SeriesIndex) -> None:
        self.segment = segment
        self.series_ids = series_index.register_packed_keys(segment.packed_keys)
        self.row_counts, self.extent, self.nbytes = segment.row_counts, segment.extent, segment.nbytes

    def select_rows(
        self, series_mask: np.ndarray, row_filter: RowFilter, columns: list[str], thread_count: int
    ) -> tuple[list[SelectedRows], list[RetryRead]]:
        """Return the selected rows in chunks, and a retry function for each corrupt row group that was skipped."""
        is_selected, group_size = series_mask[self.series_ids], self.segment.row_group_size
        series_ids, series_ends = self.series_ids[is_selected], np.cumsum(self.row_counts)[is_selected]
        series_starts = series_ends - self.row_counts[is_selected]
        first_groups, last_groups = series_starts // group_size, (series_ends - 1) // group_size
        all_groups = np.unique(arrays.expand_ranges(first_groups, last_groups - first_groups + 1)).tolist()
        all_groups = self._prune_row_groups(all_groups, row_filter)
        read_columns = list(dict.fromkeys([*columns, *row_filter.required_columns]))
        retries: list[RetryRead] = []

        def select_from_groups(groups: list[int]) -> list[SelectedRows]:
            try:
                table = self.segment.read_row_groups(groups, read_columns)
            except CorruptFileError:
                if len(groups) > 1:
                    return [chunk for group in groups for chunk in select_from_groups([group])]
                retries.append(partial(self.segment.read_row_groups, groups, read_columns))
                return []
            # `table` concatenates `groups`, so convert each series' bounds from file rows to table rows.
            group_starts = np.array(groups) * group_size
            starts, ends = (
                (file_rows[:, None] - group_starts).clip(0, group_size).sum(axis=1)
                for file_rows in (series_starts, series_ends)
            )
            return [_filter_ranges(table, starts, ends - starts, series_ids, row_filter, columns)]

        groups_per_read = _ROWS_PER_READ // group_size
        reads = [all_groups[start : start + groups_per_read] for start in range(0, len(all_groups), groups_per_read)]
        results = map_in_threads(select_from_groups, reads, thread_count)
        return [chunk for chunks in results for chunk in chunks], retries

    def _prune_row_groups(self, groups: list[int], row_filter: RowFilter) -> list[int]:
        """Remove the row groups in which, according to Parquet's column statistics, no row can pass."""
        get_bounds = self.segment.get_column_bounds
        if row_filter.non_finite:
            groups = [
                group for group in groups if any(get_bounds(group, name) != (0, 0) for name in NON_FINITE_COLUMNS)
            ]
        # If no series is longer than a row group, every row group spans all steps.
        if row_filter.steps != ANY_INTEGER and self.row_counts.max() > self.segment.row_group_size:
            groups = [
                group
                for group in groups
                if row_filter.steps.simplify_for_range(*get_bounds(group, "step") or self.extent.steps)
            ]
        return groups


def _filter_ranges(
    table: pa.Table,
    starts: np.ndarray,
    counts: np.ndarray,
    series_ids: np.ndarray,
    row_filter: RowFilter,
    columns: list[str],
) -> SelectedRows:
    """Return the rows that pass `row_filter`, where series `series_ids[i]` has `counts[i]` rows from `starts[i]`."""
    if not row_filter.required_columns:
        return SelectedRows(arrays.take_ranges(table, starts, counts), series_ids.repeat(counts))
    rows = arrays.expand_ranges(starts, counts)
    mask = row_filter.compute_mask(table)[rows]
    return SelectedRows(table.select(columns).take(arrays.to_arrow(rows[mask])), series_ids.repeat(counts)[mask])


@dataclass(frozen=True, kw_only=True)
class JournalSource:
    """The rows of a journal that have been read so far, in memory. `read_new_frames` returns an extended copy."""

    chunks: tuple[SelectedRows, ...] = ()
    series_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    row_counts: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    extent: Extent | None = None
    file_size: int = 0  # at the last read
    nbytes: int = 0  # the end offset of the last intact frame
    has_corrupt_frames: bool = False  # see `journal.ParsedFrames`
    has_corrupt_tail: bool = False

    def read_new_frames(
        self, directory: Directory, file: LogFile, file_size: int, series_index: SeriesIndex
    ) -> JournalSource:
        """Return a source that also has the frames between `nbytes` and `file_size`."""
        if file_size <= self.nbytes:
            return self
        frames = journal.parse_frames(directory.read_ranges(file.name, [(self.nbytes, file_size)])[0])
        source = replace(
            self,
            file_size=file_size,
            nbytes=self.nbytes + frames.end_offset,
            has_corrupt_frames=self.has_corrupt_frames or frames.has_corrupt_frames,
            has_corrupt_tail=frames.has_corrupt_tail,
        )
        if not frames.batches:
            return source
        # One process writes all frames with one schema, which may be that of a release with other columns.
        table = arrays.conform_to_schema(pa.Table.from_batches(frames.batches), series_index.log.schema)
        return source._append_table(table.combine_chunks(), series_index)

    def select_rows(self, series_mask: np.ndarray, row_filter: RowFilter, columns: list[str]) -> Iterator[SelectedRows]:
        for table, series_ids in self.chunks:
            rows = np.flatnonzero(series_mask[series_ids] & row_filter.compute_mask(table))
            yield SelectedRows(table.select(columns).take(arrays.to_arrow(rows)), series_ids[rows])

    def _append_table(self, table: pa.Table, series_index: SeriesIndex) -> JournalSource:
        keys, key_indices = factorize_keys(table, series_index.log)
        new_ids = series_index.register_keys(keys)[key_indices]
        chunks = [*self.chunks, SelectedRows(table.drop_columns(series_index.log.key_columns), new_ids)]
        # Merging chunks of similar size keeps their number logarithmic in the number of rows.
        while len(chunks) > 1 and len(chunks[-2].table) <= 2 * len(chunks[-1].table):
            tables, id_arrays = zip(*chunks[-2:], strict=True)
            chunks[-2:] = [SelectedRows(pa.concat_tables(tables).combine_chunks(), np.concatenate(id_arrays))]
        counts_by_id = np.bincount(np.concatenate([chunk.series_ids for chunk in chunks]))
        new_extent = Extent.from_table(table)
        return replace(
            self,
            chunks=tuple(chunks),
            series_ids=np.flatnonzero(counts_by_id),
            row_counts=counts_by_id[counts_by_id > 0],
            extent=Extent.from_union([self.extent or new_extent, new_extent]),
        )


Source = SegmentSource | JournalSource
