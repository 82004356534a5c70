"""Reads a run's tensor statistics and scalars as lines over an x axis."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from torchember.analysis.series import pooling
from torchember.analysis.series.batch_coverage import BatchCounts, count_batches, estimate_margins
from torchember.analysis.series.downsampling import select_downsampled_indices, slice_with_neighbors, smooth_values
from torchember.analysis.series.layers import ACTIVATION_TTYPES
from torchember.analysis.series.timeline import get_timeline
from torchember.analysis.series.window import Window
from torchember.schema.arrays import get_valid_mask, to_arrow, to_numpy
from torchember.schema.statistics import STATISTICS
from torchember.store.read.stored_run import StoredRun

_METADATA_COLUMNS = ["shape", "dtype", "numel", "sampled"]
_SAMPLED_SCALAR_PREFIXES = ("grad_norm", "stale_grad_norm", "peak_memory")  # not logged at every step


@dataclass(frozen=True, kw_only=True)
class Line:
    """The points of one tensor or one scalar in one phase.

    Attributes:
        tname: The name of the tensor or the scalar.
        values: The y values, by statistic. A scalar has the single key "value".
        flags: Masks of the points that are "nan", "inf", "skipped" or "incomplete". All-false masks are omitted.
        metric_flags: Likewise, the points at which a custom metric was "nan" or "inf", by metric.
        batch_counts: How many of each point's batches have a value, by statistic. Empty for a scalar that is
            logged whether or not its batch is recorded.
        margins: The half-widths of the points' 95% intervals, by statistic. Omitted if no point is sampled.
        metadata: The shape, dtype, numel and sampled columns of the last point.
    """

    tname: str
    phase: str
    x: np.ndarray
    values: dict[str, np.ndarray]
    flags: dict[str, np.ndarray]
    module: str = ""
    ttype: str = ""
    call: int = 0
    metric_flags: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    batch_counts: dict[str, BatchCounts] = field(default_factory=dict)
    margins: dict[str, np.ndarray] = field(default_factory=dict)
    metadata: dict[str, object] = field(default_factory=dict)

    def get_complete_values(self, stat: str) -> np.ndarray:
        """Return the values of `stat`, with NaN where a rank is missing: that value describes only part of a tensor."""
        y = self.values[stat]
        return np.where(self.flags["incomplete"], np.nan, y) if "incomplete" in self.flags else y

    def get_flags(self, stats: Sequence[str]) -> dict[str, np.ndarray]:
        """Return `flags`, combined with those of the custom metrics among `stats`."""
        flags = dict(self.flags)
        for stat in stats:
            for name, mask in self.metric_flags.get(stat, {}).items():
                flags[name] = flags.get(name, False) | mask
        return flags

    def select_plot_points(self, stat: str, window: Window, smooth: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and y values of the finite points in `window`, smoothed and then downsampled.

        The point at `window.at` is never dropped.
        """
        y = self.get_complete_values(stat)
        if smooth and window.smooth:
            y = smooth_values(y, window.smooth)
        visible = slice_with_neighbors(self.x, window.lo, window.hi)
        indices = visible.start + select_downsampled_indices(self.x[visible], y[visible], window.points, window.at)
        return indices, y[indices]

    def get_plot_points(self, stat: str, window: Window, smooth: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return x and y of the points that `select_plot_points` selects."""
        indices, y = self.select_plot_points(stat, window, smooth)
        return self.x[indices], y


def read_layer_lines(
    stored: StoredRun,
    modules: Sequence[str],
    window: Window,
    *,
    ttypes: Sequence[str] | None = None,
    tnames: Sequence[str] | None = None,
    stats: Sequence[str] | None = None,
) -> list[Line]:
    """Read one line per series and phase of `modules`.

    If `stats` is None, each line gets its metadata and every statistic and custom metric that it has values for.
    """
    selected_stats, metadata_columns = (list(STATISTICS), _METADATA_COLUMNS) if stats is None else (stats, [])
    columns = [*pooling.list_point_columns(window.x, selected_stats), "step"]
    if stats is None:
        columns += [*metadata_columns, "metrics"]
    timeline = get_timeline(stored)
    # The moving average depends on all earlier points, so smoothing reads from the start of the run.
    row_filter = timeline.build_row_filter(window.x, -np.inf if window.smooth else window.lo, window.hi, margin=1)
    table = stored.read_stats(modules, ttypes, tnames, columns=columns, rank=window.rank, **row_filter)
    grouping = pooling.group_rows(table, window.x, timeline.origin_ms, window.phase)
    points = pooling.Points(table, grouping)
    values = points.compute_values([*selected_stats, *(points.metrics if stats is None else ())])
    metric_flags = {stat: points.flag_metric(stat) for stat in values if stat not in STATISTICS}
    flags = {
        "nan": points.flag_non_finite(["cnt_nan"]),
        "inf": points.flag_non_finite(["cnt_inf"]),
        "skipped": grouping.reduce_any(to_numpy(table["skipped"])),
        "incomplete": points.flag_incomplete(),
    }
    required_stats = {name for name, statistic in STATISTICS.items() if not statistic.is_optional}.union(stats or ())
    slices, lines = [], []
    for point_slice, last_row, line_flags in _iter_lines(table, grouping, flags, ["key", "phase", *metadata_columns]):
        line_metric_flags = {stat: _slice_flags(masks, point_slice) for stat, masks in metric_flags.items()}
        line_values = {
            stat: column[point_slice]
            for stat, column in values.items()
            if stat in required_stats or line_metric_flags.get(stat) or not np.isnan(column[point_slice]).all()
        }
        slices.append(point_slice)
        lines.append(
            Line(
                **last_row["key"],
                phase=last_row["phase"],
                x=grouping.x[point_slice],
                values=line_values,
                flags=line_flags,
                metric_flags=line_metric_flags,
                metadata={name: last_row[name] for name in metadata_columns},
            )
        )
    return _add_batch_coverage(stored, window.x, points, values, list(zip(slices, lines, strict=True)))


def _add_batch_coverage(
    stored: StoredRun, x: str, points: pooling.Points, values: dict[str, np.ndarray], lines: list[tuple[slice, Line]]
) -> list[Line]:
    """Fill in the lines' `batch_counts` and `margins`, and return them. Each comes with the slice of its points."""
    row_counts = {stat: points.count_rows(stat) for stat in values}
    fractions: dict[str, np.ndarray] = defaultdict(lambda: np.ones(len(points.grouping.x)))  # only of sampled stats
    for point_slice, line in lines:
        is_per_step = line.ttype not in ACTIVATION_TTYPES
        counts_by_array: dict[int, BatchCounts] = {}  # most statistics share one array of row counts
        for stat in line.values if line.ttype or line.tname.startswith(_SAMPLED_SCALAR_PREFIXES) else ():
            if (counts := counts_by_array.get(id(row_counts[stat]))) is None:
                counts = count_batches(stored, x, line.phase, line.x, row_counts[stat][point_slice], is_per_step)
                counts_by_array[id(row_counts[stat])] = counts
            line.batch_counts[stat] = counts
            if counts.is_sampled.any():
                fractions[stat][point_slice] = np.where(counts.is_lower_bound, 0, counts.recorded / counts.total)
    for stat, stat_fractions in fractions.items():
        margins = estimate_margins(points, stat, values[stat], stat_fractions, x)
        for point_slice, line in lines:
            if (stat_fractions[point_slice] < 1).any():
                line.margins[stat] = margins[point_slice]
    return [line for _, line in lines]


def read_scalar_lines(stored: StoredRun, names: Sequence[str], window: Window) -> list[Line]:
    """Read one line per scalar and phase. Values that share an x value are averaged."""
    columns = [*pooling.list_grouping_columns(window.x), "step", "value", "complete"]
    table = stored.read_scalars(names, columns=columns, rank=window.rank)
    grouping = pooling.group_rows(table, window.x, get_timeline(stored).origin_ms, window.phase)
    values = to_numpy(table["value"])
    flags = {
        "nan": grouping.reduce_any(np.isnan(values) & get_valid_mask(table["value"])),
        "inf": grouping.reduce_any(np.isinf(values)),
        "incomplete": grouping.reduce_any(~to_numpy(table["complete"])),
    }
    means = grouping.reduce_mean(values)
    lines = []
    for point_slice, last_row, line_flags in _iter_lines(table, grouping, flags, ["key", "phase"]):
        name, x, y = last_row["key"]["name"], grouping.x[point_slice], means[point_slice]
        lines.append(
            (point_slice, Line(tname=name, phase=last_row["phase"], x=x, values={"value": y}, flags=line_flags))
        )
    return _add_batch_coverage(stored, window.x, pooling.Points(table, grouping), {"value": means}, lines)


def _slice_flags(flags: dict[str, np.ndarray], point_slice: slice) -> dict[str, np.ndarray]:
    """Return the masks of one line's points, except the all-false ones."""
    return {name: mask[point_slice] for name, mask in flags.items() if mask[point_slice].any()}


def _iter_lines(
    table: pa.Table, grouping: pooling.Grouping, flags: dict[str, np.ndarray], columns: list[str]
) -> Iterator[tuple[slice, dict[str, Any], dict[str, np.ndarray]]]:
    """Yield for each line the slice of its points, the `columns` of its last point, and its non-empty flag masks."""
    if not len(grouping.x):
        return
    flags = {name: mask for name, mask in flags.items() if mask.any()}
    line_stops = np.append(grouping.line_starts[1:], len(grouping.x))
    last_rows = table.select(columns).take(to_arrow(grouping.get_first_rows(line_stops - 1))).to_pylist()
    for start, stop, last_row in zip(grouping.line_starts, line_stops, last_rows, strict=True):
        yield slice(start, stop), last_row, _slice_flags(flags, slice(start, stop))
