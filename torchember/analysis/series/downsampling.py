"""Min-max downsampling and smoothing of lines. Each bucket keeps its extremes, so a spike always stays visible."""

import math

import numpy as np

from torchember.schema.arrays import find_first_matches, find_group_starts


def compute_bucket_width(span: float, bucket_count: int, is_integer: bool) -> float:
    """Return a width that divides `span` into at most about `bucket_count` buckets.

    The width is rounded up to one of four values per power of two, and buckets start at its multiples. The existing
    buckets of a growing run therefore change only when the width does.
    """
    mantissa, exponent = math.frexp(max(span / bucket_count, 1e-3))
    width = math.ldexp(math.ceil(mantissa * 8) / 8, exponent)
    return math.ceil(width) if is_integer else width


def find_bucket_starts(x: np.ndarray, bucket_count: int) -> np.ndarray:
    """Return the first index of each bucket of the ascending array `x`."""
    if len(x) <= bucket_count:
        return np.arange(len(x))
    return find_group_starts(x // compute_bucket_width(float(x[-1] - x[0]), bucket_count, x.dtype.kind == "i"))


def get_bucket_bounds(x: np.ndarray, bucket_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last value of `x` in each bucket."""
    return x[bucket_starts], x[np.append(bucket_starts[1:], len(x)) - 1]


def select_downsampled_indices(x: np.ndarray, y: np.ndarray, max_points: int, at: float | None = None) -> np.ndarray:
    """Return the indices of up to `max_points` finite values of `y`: the first, the last and each bucket's extremes.

    The point nearest to the x value `at` is added.
    """
    finite_indices = np.flatnonzero(np.isfinite(y))
    if len(finite_indices) <= max_points:
        return finite_indices
    finite_x, values = x[finite_indices], y[finite_indices]
    bucket_starts = find_bucket_starts(finite_x, (max_points - 4) // 2)
    is_selected = np.zeros(len(values), bool)
    is_selected[[0, -1]] = True
    if at is not None:
        following = int(np.searchsorted(finite_x, at))
        start = max(following - 1, 0)
        is_selected[start + np.abs(finite_x[start : following + 1] - at).argmin()] = True
    for ufunc in (np.minimum, np.maximum):
        is_selected[find_first_matches(values, bucket_starts, ufunc.reduceat(values, bucket_starts))] = True
    return finite_indices[is_selected]


def slice_with_neighbors(x: np.ndarray, lo: float, hi: float) -> slice:
    """Return the slice of the ascending array `x` from `lo` to `hi`, plus one point on each side.

    The extra points let a line reach the edges of its chart.
    """
    return slice(max(int(np.searchsorted(x, lo)) - 1, 0), int(np.searchsorted(x, hi, side="right")) + 1)


def smooth_values(y: np.ndarray, weight: float) -> np.ndarray:
    """Return the debiased exponential moving average of the finite values. Non-finite values are unchanged."""
    is_finite = np.isfinite(y)
    average = y[is_finite] * (1 - weight)
    offset, decay = 1, weight
    while offset < len(average) and decay > 0:  # a prefix scan: each pass doubles the number of terms per sum
        average[offset:] += decay * average[:-offset]
        offset, decay = 2 * offset, decay * decay
    smoothed = y.astype(np.float64)
    smoothed[is_finite] = average / (1 - weight ** np.arange(1, len(average) + 1))
    return smoothed
