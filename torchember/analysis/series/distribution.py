"""A tensor's histograms over time."""

from dataclasses import dataclass

import numpy as np

from torchember.analysis.series import pooling
from torchember.analysis.series.downsampling import find_bucket_starts, get_bucket_bounds, slice_with_neighbors
from torchember.analysis.series.timeline import get_timeline
from torchember.analysis.series.window import Window
from torchember.schema import histogram
from torchember.schema.arrays import find_group_starts, get_group_sizes, get_valid_mask, to_arrow, to_numpy
from torchember.store.read.stored_run import StoredRun

MAX_COLUMNS = 120

_VALUE_COLUMNS = ("call", "numel", "cnt_nan", "cnt_inf", "min", "max", "complete", "hist")


@dataclass(frozen=True)
class Histograms:
    """A batch of n histograms, with the exact minimum (`low`) and maximum (`high`) of each.

    Values are assumed to be uniform within a bin. The outer bins are clipped to the extremes, which matters for a
    tensor that occupies only one or two bins, such as the weight of a normalization layer.
    """

    counts: np.ndarray  # shape (n, histogram.BIN_COUNT)
    low: np.ndarray
    high: np.ndarray

    def compute_quantiles(self, fractions: list[float]) -> np.ndarray:
        """Return the quantiles at `fractions`, with shape (n, len(fractions))."""
        return histogram.compute_quantiles(self.counts, fractions, self.low, self.high)[0]

    def has_unresolved_quantiles(self, fractions: list[float]) -> bool:
        """Return whether a quantile is outside the range of the bins, so that only the extremes bound it."""
        return not histogram.compute_quantiles(self.counts, fractions, self.low, self.high)[1].all()

    def compute_out_of_range_fractions(self, number_format: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the fractions of the non-zero values that would underflow and overflow in `number_format`."""
        value_counts = self.counts.sum(axis=1)
        return histogram.compute_out_of_range_fractions(self.counts, number_format, self.low, self.high, value_counts)

    def compute_bin_fractions(self, edges: np.ndarray) -> np.ndarray:
        """Return the fraction of values between consecutive `edges`, with shape (n, len(edges) - 1)."""
        occupied_bins = np.flatnonzero(self.counts.any(axis=0))
        bounds = histogram.clip_bin_bounds(occupied_bins[None, :], self.low, self.high)
        lower, upper = (bound[:, None, :] for bound in bounds)
        fraction_below = ((edges[:, None] - lower) / np.maximum(upper - lower, 1e-200)).clip(0, 1)  # (n, edges, bins)
        counts = self.counts[:, occupied_bins]
        totals = np.maximum(counts.sum(axis=1, keepdims=True), 1)
        return np.diff(np.einsum("neb,nb->ne", fraction_below, counts), axis=1) / totals


@dataclass(frozen=True)
class Distribution:
    x: np.ndarray  # the first x value of each time bucket
    last_x: np.ndarray  # the last x value of each time bucket
    over_time: Histograms  # one summed histogram per time bucket
    cursor_x: float  # the x value nearest to `window.at` that has a histogram
    at_cursor: Histograms  # the single histogram at `cursor_x`
    sampled: bool  # whether the histograms count only a sample of the tensor's values


def read_distribution(stored: StoredRun, module: str, ttype: str, tname: str, window: Window) -> Distribution | None:
    """Read the histograms of a tensor in the module's first call, or return None if it has none.

    Only the window's phase is read, by default the main phase.
    """
    timeline = get_timeline(stored)
    columns = [*pooling.list_grouping_columns(window.x), *_VALUE_COLUMNS]
    row_filter = timeline.build_row_filter(window.x, window.lo, window.hi, margin=1)
    table = stored.read_stats([module], [ttype], [tname], columns=columns, rank=window.rank, **row_filter)
    is_usable = get_valid_mask(table["hist"]) & (to_numpy(table["call"]) == 0) & to_numpy(table["complete"])
    if not is_usable.all():
        table = table.filter(to_arrow(is_usable))
    grouping = pooling.group_rows(table, window.x, timeline.origin_ms, timeline.resolve_phase(window))
    if not len(grouping.x):
        return None
    finite_counts = to_numpy(table["numel"]) - to_numpy(table["cnt_nan"]) - to_numpy(table["cnt_inf"])
    rows = grouping.select_rows(np.arange(len(table)))
    row_x_values = grouping.x.repeat(get_group_sizes(grouping.point_starts, grouping.row_count))

    def sum_histograms(row_mask: np.ndarray, left_edges: np.ndarray) -> Histograms:
        buckets = np.searchsorted(left_edges, row_x_values[row_mask], side="right") - 1
        selected_rows, bucket_starts = rows[row_mask], find_group_starts(buckets)
        packed_counts = table["hist"].take(to_arrow(selected_rows))
        counts = histogram.sum_by_group(packed_counts, buckets, finite_counts[selected_rows], len(left_edges))
        low = np.fmin.reduceat(to_numpy(table["min"])[selected_rows], bucket_starts)
        high = np.fmax.reduceat(to_numpy(table["max"])[selected_rows], bucket_starts)
        return Histograms(counts, low, high)

    x = grouping.x[slice_with_neighbors(grouping.x, window.lo, window.hi)]
    left_edges, last_x = get_bucket_bounds(x, find_bucket_starts(x, min(window.points, MAX_COLUMNS)))
    cursor_x = x[-1] if window.at is None else x[np.abs(x - window.at).argmin()]
    cursor_row = int(rows[np.searchsorted(row_x_values, cursor_x)])
    return Distribution(
        x=left_edges,
        last_x=last_x,
        over_time=sum_histograms((row_x_values >= x[0]) & (row_x_values <= x[-1]), left_edges),
        cursor_x=cursor_x.item(),
        at_cursor=sum_histograms(row_x_values == cursor_x, np.array([cursor_x])),
        sampled=bool(histogram.unpack_counts(table["hist"].slice(cursor_row, 1)).sum() < finite_counts[cursor_row]),
    )
