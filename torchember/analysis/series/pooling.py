"""Pools rows into chart points. The rows of one series and phase that share an x value form one point.

Each statistic's `merge_time` in the registry selects its pooling rule. Moments are merged exactly, so the std of an
epoch is the std of all its values. Custom metrics are averaged.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchember.analysis.series.timeline import AXIS_COLUMNS, NO_EPOCH, compute_x_values
from torchember.errors import InvalidArgumentError
from torchember.schema import derived, pooled
from torchember.schema.arrays import (
    find_group_starts,
    get_dictionary_codes,
    get_group_sizes,
    get_valid_mask,
    to_arrow,
    to_numpy,
)
from torchember.schema.statistics import STATISTICS, Statistic
from torchember.store.read.filters import NON_FINITE_COLUMNS
from torchember.store.read.stored_run import Series

MAX_LIST_ITEMS = 32  # the number of items charted for a custom metric that is a list


class MetricColumn(NamedTuple):
    """One custom metric, with one array element per row."""

    values: np.ndarray  # NaN where the row lacks the metric
    is_present: np.ndarray


@dataclass(frozen=True)
class Grouping:
    """The assignment of a table's rows to points. Points are sorted by line (a series in one phase), then by x.

    Attributes:
        row_order: The indices of the selected rows in point order. None means all rows, in table order.
        point_starts: The index in `row_order` of each point's first row.
        x: Each point's x value.
        line_starts: The index of each line's first point.
        row_count: The number of selected rows.
    """

    row_order: np.ndarray | None
    point_starts: np.ndarray
    x: np.ndarray
    line_starts: np.ndarray
    row_count: int

    @property
    def needs_pooling(self) -> bool:
        """Whether any point has more than one row."""
        return len(self.point_starts) < self.row_count

    def select_rows(self, values: np.ndarray) -> np.ndarray:
        """Apply `row_order` to the last axis of `values`."""
        return values if self.row_order is None else values.take(self.row_order, axis=-1)

    def get_first_rows(self, point_indices: np.ndarray) -> np.ndarray:
        """Return the table index of each point's first row."""
        starts = self.point_starts[point_indices]
        return starts if self.row_order is None else self.row_order[starts]

    def reduce_rows(self, ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce one value per row to one value per point."""
        selected = self.select_rows(values)
        return ufunc.reduceat(selected, self.point_starts) if self.needs_pooling else selected

    def reduce_any(self, flags: np.ndarray) -> np.ndarray:
        return self.reduce_rows(np.logical_or, flags) if flags.any() else np.zeros(len(self.point_starts), bool)

    def reduce_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of each point's finite values."""
        if not self.needs_pooling:
            return self.select_rows(values)
        is_finite = np.isfinite(values)
        with np.errstate(invalid="ignore", over="ignore"):
            sums = self.reduce_rows(np.add, np.where(is_finite, values, 0.0))
            return sums / self.reduce_rows(np.add, is_finite.astype(np.int64))


def check_stat(stat: str, custom: Iterable[str] = ()) -> str:
    """Return `stat` if it is a registered statistic or in `custom`, else raise `InvalidArgumentError`."""
    if stat not in (valid_names := dict.fromkeys([*STATISTICS, *custom])):
        raise InvalidArgumentError(f"stat must be one of {', '.join(valid_names)}, not {stat[:80]!r}.")
    return stat


def list_grouping_columns(x: str) -> list[str]:
    """Return the columns that `group_rows` reads for the axis `x`."""
    return ["series", "key", "phase", AXIS_COLUMNS[x]]


def list_point_columns(x: str, stats: Iterable[str], needs_pooling: bool = True) -> list[str]:
    """Return the columns that `Points` reads for `stats`. Without pooling, each needs only its own column."""
    columns = [*list_grouping_columns(x), *NON_FINITE_COLUMNS, "skipped", "complete"]
    for stat in stats:
        statistic = STATISTICS.get(stat)
        columns.append(stat if statistic else "metrics")
        if needs_pooling and statistic and statistic.merge_time == "moments":
            columns += [*derived.POOLING_COLUMNS, *statistic.source_columns]
    return columns


def group_rows(table: pa.Table, x: str, origin_ms: int, phase: str | None = None) -> Grouping:
    """Group rows that are sorted by series and time into points. If `phase` is given, select only its rows."""
    series_ids = to_numpy(table["series"])
    x_values = compute_x_values(table, x, origin_ms)
    phase_codes, phases = get_dictionary_codes(table["phase"])
    is_selected = x_values != NO_EPOCH if x == "epoch" else np.True_
    if phase is not None:
        is_selected = is_selected & (phase_codes == (phases.index(phase) if phase in phases else -2))
    row_order = None if is_selected.all() else np.flatnonzero(is_selected)
    if row_order is not None:
        series_ids, phase_codes, x_values = series_ids[row_order], phase_codes[row_order], x_values[row_order]

    has_one_phase = phase is not None or len(phases) < 2
    line_ids = series_ids if has_one_phase else series_ids.astype(np.int64) * (len(phases) + 1) + phase_codes
    is_out_of_order = (line_ids[1:] != line_ids[:-1]) | (x_values[1:] < x_values[:-1])
    if ((series_ids[1:] == series_ids[:-1]) & is_out_of_order).any():
        permutation = np.lexsort((x_values, line_ids))
        line_ids, x_values = line_ids[permutation], x_values[permutation]
        row_order = permutation if row_order is None else row_order[permutation]

    row_count, point_starts = len(line_ids), find_group_starts(line_ids, x_values)
    if len(point_starts) < row_count:
        line_ids, x_values = line_ids[point_starts], x_values[point_starts]
    return Grouping(row_order, point_starts, x_values, find_group_starts(line_ids), row_count)


@dataclass(frozen=True)
class Points:
    """Rows of the stats log, read with `list_point_columns`, and their grouping into points."""

    table: pa.Table
    grouping: Grouping
    _states: dict[str, np.ndarray] = field(default_factory=dict, init=False)  # by state name

    def get_series(self, point_indices: np.ndarray) -> list[Series]:
        keys = self.table["key"].take(to_arrow(self.grouping.get_first_rows(point_indices)))
        return [Series(**key) for key in keys.to_pylist()]

    def flag_non_finite(self, count_columns: Sequence[str] = NON_FINITE_COLUMNS) -> np.ndarray:
        """Flag the points with NaN or inf, except in steps that the GradScaler skipped, where they are expected."""
        is_non_finite = np.logical_or.reduce([to_numpy(self.table[name]) > 0 for name in count_columns])
        return self.grouping.reduce_any(is_non_finite & ~to_numpy(self.table["skipped"]))

    def flag_metric(self, stat: str) -> dict[str, np.ndarray]:
        """Flag the points at which the custom metric `stat` was "nan" or "inf". A statistic has no such flags."""
        if stat in STATISTICS or stat not in self.metrics:
            return {}
        values, is_present = self.metrics[stat]
        is_checked = is_present & ~to_numpy(self.table["skipped"])
        row_flags = {"nan": np.isnan(values), "inf": np.isinf(values)}
        return {name: self.grouping.reduce_any(mask & is_checked) for name, mask in row_flags.items()}

    def flag_non_finite_for(self, stats: Sequence[str]) -> np.ndarray:
        """Flag the points at which the tensor, or a custom metric among `stats`, had NaN or inf."""
        metric_flags = [mask for stat in stats for mask in self.flag_metric(stat).values()]
        return np.logical_or.reduce([self.flag_non_finite(), *metric_flags])

    def flag_incomplete(self) -> np.ndarray:
        """Flag the points that lack the data of some rank."""
        return self.grouping.reduce_any(~to_numpy(self.table["complete"]))

    def compute_values(self, stats: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the float64 value of each statistic or custom metric at each point, or NaN where it has none."""
        return {
            stat: self._pool_statistic(STATISTICS[stat])
            if stat in STATISTICS
            else self.grouping.reduce_mean(self.get_row_values(stat))
            for stat in stats
        }

    def count_rows(self, stat: str) -> np.ndarray:
        """Return the number of each point's rows that have `stat`. An optional statistic can be absent from some."""
        if stat in STATISTICS and STATISTICS[stat].is_optional:
            return self.grouping.reduce_rows(np.add, get_valid_mask(self.table[stat]).astype(np.int64))
        if stat not in STATISTICS and "metrics" in self.table.column_names and stat in self.metrics:
            return self.grouping.reduce_rows(np.add, self.metrics[stat].is_present.astype(np.int64))
        return self._row_counts

    @cached_property
    def _row_counts(self) -> np.ndarray:
        return get_group_sizes(self.grouping.point_starts, self.grouping.row_count)

    def get_row_values(self, stat: str) -> np.ndarray:
        """Return the float64 value of a statistic, a custom metric or a scalar's "value" in each row, or NaN."""
        if stat in STATISTICS or "metrics" not in self.table.column_names:
            return to_numpy(self.table[stat]).astype(np.float64, copy=False)
        return self.metrics[stat].values if stat in self.metrics else np.full(len(self.table), np.nan)

    @cached_property
    def metrics(self) -> dict[str, MetricColumn]:
        return parse_custom_metrics(self.table)

    def get_states(self, statistic: Statistic) -> np.ndarray:
        """Return the mergeable state of each point. The table needs the columns for pooling."""
        if (name := pooled.get_state_name(statistic)) not in self._states:
            row_states = self.grouping.select_rows(pooled.to_states(statistic, self.table))
            self._states[name] = pooled.merge_states(statistic, row_states, self.grouping.point_starts)
        return self._states[name]

    def _pool_statistic(self, statistic: Statistic) -> np.ndarray:
        if self.grouping.needs_pooling:
            return pooled.finalize_states(statistic, self.get_states(statistic))
        return self.grouping.select_rows(self.get_row_values(statistic.name))


def parse_custom_metrics(table: pa.Table) -> dict[str, MetricColumn]:
    """Return the custom metrics of the rows by name. List items are named `name[index]`."""
    row_indices = np.flatnonzero(get_valid_mask(table["metrics"]))
    json_objects = table["metrics"].drop_null().to_pylist() if len(row_indices) else []
    columns: dict[str, MetricColumn] = {}
    for row_index, metrics in zip(row_indices.tolist(), json.loads(f"[{','.join(json_objects)}]"), strict=True):
        for name, value in metrics.items():
            items = enumerate(value[:MAX_LIST_ITEMS]) if isinstance(value, list) else [(None, value)]
            for item_index, item in items:
                if isinstance(item, int | float):
                    key = name if item_index is None else f"{name}[{item_index}]"
                    if key not in columns:
                        columns[key] = MetricColumn(np.full(len(table), np.nan), np.zeros(len(table), bool))
                    columns[key].values[row_index], columns[key].is_present[row_index] = item, True
    return columns
