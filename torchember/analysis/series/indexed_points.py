"""Pools an indexed statistic of one layer into chart points: a matrix of heads, experts or channels by x value."""

from dataclasses import dataclass

import numpy as np

from torchember.analysis.series import pooling
from torchember.analysis.series.downsampling import find_bucket_starts, get_bucket_bounds
from torchember.analysis.series.timeline import get_timeline
from torchember.analysis.series.window import Window
from torchember.schema.arrays import get_group_indices, get_group_sizes, get_valid_mask, to_arrow, to_numpy
from torchember.schema.indexed import IndexedStatistic
from torchember.store.read.stored_run import Series, StoredRun


@dataclass(frozen=True)
class IndexedPoints:
    """The points of one layer's first call in one phase.

    Attributes:
        series: The series whose rows have the entries.
        phase: The phase that was read.
        x: The x value of each point's first row.
        last_x: The x value of each point's last row.
        indices: The heads or experts, or the top channels at the last point.
        values: For each field, a matrix of shape (indices, points), with NaN where a point lacks that index.
        row_counts: The number of rows in each point.
        is_incomplete: Whether a rank is missing from each point.
    """

    series: Series
    phase: str
    x: np.ndarray
    last_x: np.ndarray
    indices: np.ndarray
    values: dict[str, np.ndarray]
    row_counts: np.ndarray
    is_incomplete: np.ndarray


def read_indexed_points(
    stored: StoredRun, module: str, indexed: IndexedStatistic, window: Window, max_points: int | None = None
) -> IndexedPoints | None:
    """Return the points of `module` in the window's phase, or None if it has no entries there.

    With `max_points`, rows that are adjacent in x are merged into at most that many points.
    """
    timeline = get_timeline(stored)
    table = stored.read_stats(
        [module],
        ["output"],
        columns=[*pooling.list_grouping_columns(window.x), "complete", indexed.column],
        rank=window.rank,
        **timeline.build_row_filter(window.x, window.lo, window.hi, margin=1),
    )
    table = table.filter(to_arrow(get_valid_mask(table[indexed.column])))
    series_ids = to_numpy(table["series"])
    table, phase = table.slice(0, np.count_nonzero(series_ids == series_ids[:1])), timeline.resolve_phase(window)
    grouping = pooling.group_rows(table, window.x, timeline.origin_ms, phase)
    if not grouping.row_count:
        return None
    table = table.take(to_arrow(grouping.select_rows(np.arange(len(table)))))
    points = find_bucket_starts(grouping.x, max_points) if max_points else np.arange(len(grouping.x))
    (x, last_x), starts = get_bucket_bounds(grouping.x, points), grouping.point_starts[points]
    entries = indexed.merge_entries(indexed.unpack_column(table[indexed.column]), get_group_indices(starts, len(table)))
    indices = entries.indices[entries.rows == len(x) - 1] if indexed.max_entries else np.unique(entries.indices)
    return IndexedPoints(
        series=Series(**table["key"][0].as_py()),
        phase=phase or "",
        x=x,
        last_x=last_x,
        indices=indices,
        values=entries.to_matrices(indices, len(x)),
        row_counts=get_group_sizes(starts, len(table)),
        is_incomplete=np.logical_or.reduceat(~to_numpy(table["complete"]), starts),
    )
