"""Compares a run with one baseline run, or with several seeds of the baseline."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torchember.analysis.comparison.divergence import compare_with_tolerance
from torchember.analysis.comparison.exact import compare_exactly
from torchember.analysis.comparison.result import ComparisonResult, SeriesPairing
from torchember.analysis.series.grid import Grid, get_layer_grid
from torchember.analysis.series.timeline import get_timeline
from torchember.analysis.series.window import Window
from torchember.errors import InvalidArgumentError
from torchember.schema.statistics import STATISTICS
from torchember.store.read.stored_run import Series, StoredRun

MAX_BASELINES = 19


def check_baselines(baselines: Sequence[StoredRun], exact: bool) -> None:
    """Raise `InvalidArgumentError` if the number of baselines is invalid or one is repeated."""
    if not 1 <= len(baselines) <= MAX_BASELINES:
        raise InvalidArgumentError(f"A comparison takes from 1 to {MAX_BASELINES} baseline runs, not {len(baselines)}.")
    if exact and len(baselines) > 1:
        raise InvalidArgumentError(f"An exact comparison takes one baseline run, not {len(baselines)}.")
    locations = [run.directory.location for run in baselines]
    for run, location in zip(baselines, locations, strict=True):
        if locations.count(location) > 1:
            raise InvalidArgumentError(
                f"The baseline run {run.name!r} is named twice, which would understate the variance between seeds."
            )


def compare_stored_runs(baselines: Sequence[StoredRun], other: StoredRun, *, exact: bool = False) -> ComparisonResult:
    """Compare `other` with `baselines`: bit for bit if `exact`, else within a tolerance for noise."""
    check_baselines(baselines, exact)
    return compare_exactly(baselines[0], other) if exact else compare_with_tolerance(baselines, other)


def compute_difference_grid(
    baselines: Sequence[StoredRun], other: StoredRun, ttype: str, stat: str, window: Window
) -> Grid:
    """Return the grid of `other` relative to the mean of `baselines`, over the x range that all runs cover.

    The values are ratios if the statistic has `is_ratio_scale`, else differences.
    """
    extents = np.array([get_timeline(run).extents.get(window.x, (0, 0)) for run in (*baselines, other)])
    lo, hi = max(extents[:, 0].max(), window.lo), min(extents[:, 1].min(), window.hi)
    if lo > hi:
        return get_layer_grid(other, ttype, stat, replace(window, lo=hi, hi=hi)).select_rows([])
    window = replace(window, lo=lo, hi=hi)
    pairing, grid = SeriesPairing(baselines, other), get_layer_grid(other, ttype, stat, window)
    baseline_values = np.full((len(baselines), *grid.values.shape), np.nan)
    baseline_series = [pairing.get_baseline_series(series) for series in grid.series]
    for index, baseline in enumerate(baselines):
        baseline_grid = get_layer_grid(baseline, ttype, stat, window, grid.column_width)
        baseline_rows: dict[Series | None, int] = {series: row for row, series in enumerate(baseline_grid.series)}
        for row, baseline_row in enumerate(baseline_rows.get(matches[index]) for matches in baseline_series):
            if baseline_row is not None and (is_valid := ~np.isnan(baseline_grid.values[baseline_row])).any():
                x, y = baseline_grid.x_values[baseline_row, is_valid], baseline_grid.values[baseline_row, is_valid]
                baseline_values[index, row] = np.interp(grid.x_values[row], x, y)
    expected = baseline_values.mean(axis=0)
    with np.errstate(all="ignore"):
        if stat in STATISTICS and STATISTICS[stat].is_ratio_scale:
            values = np.where(grid.values == expected, 1.0, grid.values / expected)
        else:
            values = grid.values - expected
    merged_series = [pairing.get_merged_series(series) for series in grid.series]
    difference = replace(grid, series=merged_series, values=np.where(np.isinf(values), np.nan, values))
    return difference.select_rows(np.flatnonzero(~np.isnan(expected).all(axis=1)).tolist())
