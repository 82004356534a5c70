"""Mergeable forms of a statistic: the state of a point, and the aggregates of a cell.

A *point* pools the rows of one series and phase that share an x value, by the statistic's `merge_time`. A *cell* covers
consecutive points, and keeps their extremes. Both are float64 arrays with one column per point or cell.
"""

import numpy as np
import pyarrow as pa

from torchember.schema import derived, moments
from torchember.schema.arrays import find_first_matches, find_group_starts, get_group_sizes, to_arrow, to_numpy
from torchember.schema.statistics import Statistic

# `total` and `count` cover the finite values. The last three are the x values of the minimum, of the maximum and of the
# first point with a NaN or inf. What is undefined is NaN.
CELL_AGGREGATES = ("minimum", "maximum", "total", "count", "minimum_x", "maximum_x", "non_finite_x")

_STATE_UFUNCS: dict[str, np.ufunc] = {"max": np.fmax, "min": np.fmin}  # the other states are added


def get_row_values(statistic: Statistic, table: pa.Table) -> np.ndarray:
    """Return each row's float64 value, from the statistic's own column if `table` has it."""
    if statistic.derive and statistic.name not in table.column_names:
        with np.errstate(all="ignore"):
            return statistic.derive(table)
    return to_numpy(table[statistic.name]).astype(np.float64, copy=False)


def get_state_name(statistic: Statistic) -> str:
    """Return a name that is equal for the statistics that have the same state."""
    return "moments" if statistic.merge_time == "moments" else statistic.name


def to_states(statistic: Statistic, table: pa.Table) -> np.ndarray:
    """Return the state of each row: a moment record, the sum and count for a mean, or else the value."""
    with np.errstate(all="ignore"):
        if statistic.merge_time == "moments":
            return derived.to_moment_records(table).T
        values = get_row_values(statistic, table)
        if statistic.merge_time not in ("mean", "rms"):
            return values[None]
        terms = values**2 if statistic.merge_time == "rms" else values
    is_finite = np.isfinite(terms)
    return np.stack([np.where(is_finite, terms, 0.0), is_finite])


def merge_states(statistic: Statistic, states: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Merge each group of consecutive states, given the index of each group's first."""
    with np.errstate(all="ignore"):
        if statistic.merge_time == "moments":
            return moments.merge_records(states.T, starts).T
        return _STATE_UFUNCS.get(statistic.merge_time, np.add).reduceat(states, starts, axis=1)


def finalize_states(statistic: Statistic, states: np.ndarray) -> np.ndarray:
    """Return the value of `statistic` for each state, or NaN where it has none."""
    with np.errstate(all="ignore"):
        if statistic.merge_time in ("mean", "rms"):
            means = states[0] / states[1]
            return np.sqrt(means) if statistic.merge_time == "rms" else means
        if statistic.merge_time != "moments":
            return states[0]
        columns = moments.to_columns(states.T)
        if statistic.derive is None:
            return columns[statistic.name]
        # Sampled rows are scaled up to their tensors, so the counts can be fractional. `to_columns` truncates them.
        zeros, nans, infs = states[moments.ZEROS :]
        numel = (states[moments.COUNT] + nans + infs).round()
        columns |= {"numel": numel, "sampled": numel, "cnt_zero": zeros, "cnt_nan": nans, "cnt_inf": infs}
        return statistic.derive(pa.table({name: to_arrow(columns[name]) for name in statistic.source_columns}))


def reduce_finite_values(values: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the minimum, maximum, sum and count of each group's finite values."""
    is_finite, counts, addends = np.isfinite(values), get_group_sizes(starts, len(values)), values
    if not is_finite.all():
        counts = np.add.reduceat(is_finite, starts, dtype=np.int64)
        values, addends = np.where(is_finite, values, np.nan), np.where(is_finite, values, 0.0)
    with np.errstate(invalid="ignore", over="ignore"):
        totals = np.add.reduceat(addends, starts)
    return np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts), totals, counts


def aggregate_points(x: np.ndarray, y: np.ndarray, is_non_finite: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the `CELL_AGGREGATES` of each group of consecutive points."""
    minimum, maximum, totals, counts = reduce_finite_values(y, starts)
    minimum_x, maximum_x = (x[find_first_matches(y, starts, extreme)] for extreme in (minimum, maximum))
    non_finite_x, points = np.full(len(starts), np.nan), np.flatnonzero(is_non_finite)
    if len(points):
        cell_indices = np.searchsorted(starts, points, "right") - 1
        first_points = find_group_starts(cell_indices)
        non_finite_x[cell_indices[first_points]] = x[points[first_points]]
    return np.stack([minimum, maximum, totals, counts, minimum_x, maximum_x, non_finite_x])


def merge_cells(cells: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Merge each group of consecutive cells, which must be in ascending order of x."""
    minimum, maximum = np.fmin.reduceat(cells[0], starts), np.fmax.reduceat(cells[1], starts)
    with np.errstate(invalid="ignore", over="ignore"):
        totals, counts = np.add.reduceat(cells[2:4], starts, axis=1)
    minimum_x = cells[4][find_first_matches(cells[0], starts, minimum)]
    maximum_x = cells[5][find_first_matches(cells[1], starts, maximum)]
    return np.stack([minimum, maximum, totals, counts, minimum_x, maximum_x, np.fmin.reduceat(cells[6], starts)])
