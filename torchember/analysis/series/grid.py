"""One statistic of every layer over time, as the grid of a heatmap.

Each cell shows its minimum or its maximum, whichever is further from the local mean, so a spike stays visible.
"""

from dataclasses import dataclass, replace

import numpy as np

from torchember.analysis.series.cells import Cells, CellSpec, compute_means, estimate_read_fraction, read_cells
from torchember.analysis.series.downsampling import compute_bucket_width
from torchember.analysis.series.layers import list_series_in_call_order
from torchember.analysis.series.result_cache import update_cached
from torchember.analysis.series.timeline import get_timeline
from torchember.analysis.series.window import Window
from torchember.schema.arrays import find_group_starts
from torchember.schema.pooled import reduce_finite_values
from torchember.schema.statistics import STATISTICS
from torchember.store.files.cell_summary import AXES, ROWS_PER_BUCKET
from torchember.store.read.stored_run import Series, StoredRun

MAX_COLUMNS = 200

_MAX_DECODED_ROWS = 750_000  # about 0.2 s; above this, columns are widened if the cell summaries then apply
_MAX_WIDENING_FACTOR = 4


@dataclass(frozen=True)
class Grid:
    """A matrix with one row per series and one column per range of x values.

    Attributes:
        series: The series of the rows, in call order.
        edges: The column edges. A column without data is merged into the column before it.
        values: Shape (series, columns). NaN where no finite value was recorded.
        x_values: The x value of each cell's value, or of the cell's first NaN or inf. An empty cell has its start.
        non_finite: Whether each cell had a NaN or inf.
        phase: The phase that was read.
        incomplete: Whether any value was omitted because a rank was missing.
        column_width: The width of a column before the empty ones are merged into it.
    """

    series: list[Series]
    edges: np.ndarray
    values: np.ndarray
    x_values: np.ndarray
    non_finite: np.ndarray
    phase: str | None
    incomplete: bool
    column_width: float = 1

    @property
    def has_data(self) -> np.ndarray:
        """Whether each cell has a value, NaN or inf."""
        return np.isfinite(self.values) | self.non_finite

    def select_rows(self, rows: list[int]) -> Grid:
        return replace(
            self,
            series=[self.series[row] for row in rows],
            values=self.values[rows],
            x_values=self.x_values[rows],
            non_finite=self.non_finite[rows],
        )


# The cells are kept only for a live run, so that its next grid reads only new rows.
type _CacheEntry = tuple[Grid, Cells | None]


def get_layer_grid(stored: StoredRun, ttype: str, stat: str, window: Window, column_width: float | None = None) -> Grid:
    """Return the grid of `stat` for all series of `ttype`. It is cached until the run changes.

    If `window` selects no phase, a custom metric that the main phase lacks is read from the first phase that has it.
    `column_width` replaces the width that suits this run, so that the columns match those of another run's grid.
    """
    grid = _get_phase_grid(stored, ttype, stat, window, column_width)
    if stat in STATISTICS or window.phase or np.isfinite(grid.values).any():
        return grid
    phases = get_timeline(stored).phases[1:]
    grids = (_get_phase_grid(stored, ttype, stat, replace(window, phase=phase), column_width) for phase in phases)
    return next((other for other in grids if np.isfinite(other.values).any()), grid)


def _get_phase_grid(stored: StoredRun, ttype: str, stat: str, window: Window, column_width: float | None) -> Grid:
    column_count = min(window.points // 3, MAX_COLUMNS)

    def build_entry(previous: _CacheEntry | None) -> _CacheEntry:
        manifest = stored.get_manifest()  # before any read, so that rows appended during the read count as changed
        timeline = get_timeline(stored)
        first_x, last_x = timeline.extents.get(window.x, (0, 0))
        lo, hi = max(window.lo, first_x), min(window.hi, last_x)
        spec = CellSpec(
            series=list_series_in_call_order(stored, ttype),
            stat=stat,
            x=window.x,
            phase=timeline.resolve_phase(window),
            rank=window.rank,
            lo=lo,
            column_width=compute_bucket_width(hi - lo, column_count, is_integer=window.x != "time"),
            origin_ms=timeline.origin_ms,
        )
        spec = replace(spec, column_width=column_width) if column_width else _align_columns(stored, spec, hi)
        cells = read_cells(stored, spec, hi, manifest, previous and previous[1])
        return _build_grid(cells), cells if stored.status == "running" else None

    key = ("grid", stored, ttype, stat, window.x, window.lo, window.hi, window.rank, window.phase, column_count)
    return update_cached((*key, column_width), stored.version, build_entry, _estimate_entry_bytes)[0]


def _align_columns(stored: StoredRun, spec: CellSpec, hi: float) -> CellSpec:
    """Return `spec` with a power of two as its column width, if that lets the segments' cell summaries be read."""
    if spec.x not in AXES:
        return spec
    max_width, width = _MAX_WIDENING_FACTOR * spec.column_width, 1 << (int(spec.column_width) - 1).bit_length()
    if spec.column_width > ROWS_PER_BUCKET / 2:
        spec = replace(spec, column_width=width)
    x_values = get_timeline(stored).x_values[spec.x]
    row_count = len(spec.series) * np.count_nonzero((x_values >= spec.lo) & (x_values <= hi))
    if row_count > _MAX_DECODED_ROWS:
        read_fraction = estimate_read_fraction(stored, spec, hi)
        while row_count * read_fraction > _MAX_DECODED_ROWS and width <= max_width:
            if estimate_read_fraction(stored, wider := replace(spec, column_width=width), hi) < read_fraction / 2:
                return wider
            width *= 2
    return spec


def _estimate_entry_bytes(entry: _CacheEntry) -> int:
    grid, cells = entry
    grid_bytes = grid.values.nbytes + grid.x_values.nbytes + grid.non_finite.nbytes
    return grid_bytes + (cells.aggregates.nbytes if cells else 0)


def _build_grid(cells: Cells) -> Grid:
    spec, has_data = cells.spec, cells.has_rows
    if spec.stat in STATISTICS and STATISTICS[spec.stat].summary:  # only batches with histograms have it
        minimum, *_, non_finite_x = cells.aggregates
        has_data = has_data & ~(np.isnan(minimum) & np.isnan(non_finite_x)).all(axis=0)
    columns = np.flatnonzero(has_data)
    minimum, maximum, totals, counts, minimum_x, maximum_x, non_finite_x = cells.aggregates[:, :, columns]
    mean = compute_means(totals, counts)
    shows_minimum, non_finite = _is_minimum_more_extreme(minimum, maximum, mean), ~np.isnan(non_finite_x)
    values = np.choose(shows_minimum, [maximum, minimum])
    x_values = np.where(non_finite, non_finite_x, np.where(shows_minimum, minimum_x, maximum_x))
    column_starts = np.maximum((columns + spec.column_offset) * float(spec.column_width), spec.lo)
    x_values = np.where(np.isnan(values) & ~non_finite, column_starts, x_values)
    edge_indices = np.append(columns, columns[-1:] + 1) + spec.column_offset
    edges = edge_indices * float(spec.column_width) - (0 if spec.x == "time" else 0.5)
    is_incomplete = bool(cells.is_incomplete.any())
    return Grid(spec.series, edges, values, x_values, non_finite, spec.phase, is_incomplete, spec.column_width)


def _is_minimum_more_extreme(minimum: np.ndarray, maximum: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return whether each cell's minimum is further than its maximum from the local mean.

    All arrays have shape (series, columns). The local mean averages a cell and the previous non-empty cell, or the next
    one for the first cell of a series. The cell's own mean is not sufficient: two values are equally far from theirs.
    """
    rows, columns = np.nonzero(~np.isnan(mean))
    row_starts = find_group_starts(rows)
    neighbors = np.arange(len(rows)) - 1
    neighbors[row_starts] = np.minimum(row_starts + 1, np.append(row_starts[1:], len(rows)) - 1)
    local_mean = mean.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        local_mean[rows, columns] = (mean[rows, columns] + mean[rows, columns[neighbors]]) / 2
        return local_mean - minimum > maximum - local_mean


def compute_trends(grid: Grid, max_points: int) -> dict[str, np.ndarray]:
    """Return up to `max_points` sparkline values per module, from its first series. NaN marks a NaN or inf."""
    if not grid.values.size:
        return {}
    first_rows = {series.module: row for row, series in reversed(list(enumerate(grid.series)))}
    rows = list(first_rows.values())
    # Buckets are equal ranges of x, not equal numbers of columns: columns are wider where sampling is sparse.
    buckets = ((grid.edges[:-1] - grid.edges[0]) / (grid.edges[-1] - grid.edges[0]) * max_points).astype(np.int64)
    bucket_starts = find_group_starts(buckets)
    flat_starts = (np.arange(len(rows))[:, None] * len(buckets) + bucket_starts).ravel()
    minimum, maximum, totals, counts = (
        aggregate.reshape(len(rows), -1) for aggregate in reduce_finite_values(grid.values[rows].ravel(), flat_starts)
    )
    values = np.where(_is_minimum_more_extreme(minimum, maximum, compute_means(totals, counts)), minimum, maximum)
    non_finite = np.logical_or.reduceat(grid.non_finite[rows], bucket_starts, axis=1)
    return {
        module: np.where(is_non_finite, np.nan, trend)[is_non_finite | ~np.isnan(trend)]
        for module, trend, is_non_finite in zip(first_rows, values, non_finite, strict=True)
    }
