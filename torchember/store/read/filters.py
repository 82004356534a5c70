"""Row filters on step, batch and non-finite counts, which also let a query skip whole files and row groups."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from torchember.schema.arrays import get_dictionary_codes, to_numpy
from torchember.store.files.series import Extent

Range = tuple[int | None, int | None]  # inclusive; None is unbounded
UNBOUNDED: Range = (None, None)

NON_FINITE_COLUMNS = ("cnt_nan", "cnt_inf")
_EVALUATION_PHASE_PREFIXES = ("eval", "val", "test")


@dataclass(frozen=True)
class IntegerFilter:
    """Accepts the integers from `low` to `high`, inclusive. If `values` is given (sorted), they must also be in it."""

    low: int | None = None
    high: int | None = None
    values: tuple[int, ...] | None = None

    @staticmethod
    def from_argument(selected: Range | np.ndarray | None) -> IntegerFilter:
        """Build a filter from an inclusive range or an array of values. None accepts every integer."""
        if isinstance(selected, np.ndarray):
            return IntegerFilter(values=tuple(np.unique(selected).tolist()))
        return IntegerFilter(*(selected or UNBOUNDED))

    def intersect_range(self, low: int | None, high: int | None) -> IntegerFilter:
        lows = [bound for bound in (self.low, low) if bound is not None]
        highs = [bound for bound in (self.high, high) if bound is not None]
        return IntegerFilter(max(lows, default=None), min(highs, default=None), self.values)

    def clip_range(self, first: int, last: int) -> tuple[int, int]:
        """Clip the inclusive range `first` to `last` to this filter's bounds."""
        return first if self.low is None else max(self.low, first), last if self.high is None else min(self.high, last)

    def simplify_for_range(self, first: int, last: int) -> IntegerFilter | None:
        """Drop the bounds that all of `first` to `last` satisfy. Return None if no integer in that range passes."""
        low, high = self.clip_range(first, last)
        if self.values is not None:
            values = self.values[bisect_left(self.values, low) : bisect_right(self.values, high)]
            return IntegerFilter(values=values) if values else None
        return IntegerFilter(None if low == first else low, None if high == last else high) if low <= high else None

    def estimate_selectivity(self, first: int, last: int) -> float:
        """Return an upper bound on the fraction of the rows in `first` to `last` that pass.

        The length of `values` does not lower the bound, because a sampled run may have rows at only those steps.
        """
        low, high = self.clip_range(first, last)
        return (high - low + 1) / (last - first + 1) if self.simplify_for_range(first, last) else 0.0

    def is_aligned(self, width: int) -> bool:
        """Return whether the filter accepts all or none of each aligned range of `width` integers."""
        edges = [self.low or 0, 0 if self.high is None else self.high + 1]
        return self.values is None and not any(edge % width for edge in edges)

    def compute_mask(self, integers: np.ndarray) -> np.ndarray:
        mask = np.ones(len(integers), bool) if self.values is None else np.isin(integers, self.values)
        if self.low is not None:
            mask &= integers >= self.low
        if self.high is not None:
            mask &= integers <= self.high
        return mask


ANY_INTEGER = IntegerFilter()


@dataclass(frozen=True)
class RowFilter:
    """Accepts the rows that satisfy all its conditions."""

    steps: IntegerFilter = ANY_INTEGER
    batches: IntegerFilter = ANY_INTEGER
    non_finite: bool = False  # accept only rows with a NaN or inf count above 0
    cutoff_step: int | None = None  # at this step, accept only the rows of evaluation phases

    @property
    def required_columns(self) -> list[str]:
        """The columns that `compute_mask` reads. Empty if every row passes."""
        cutoff_columns = () if self.cutoff_step is None else ("step", "phase")
        return [*self._get_active_filters(), *(NON_FINITE_COLUMNS if self.non_finite else ()), *cutoff_columns]

    def apply_cutoff(self, cutoff_step: int | None) -> RowFilter:
        """Return a filter that also rejects the rows that a resume at `cutoff_step` supersedes.

        Evaluation at `cutoff_step` is kept. It ran on the weights of the checkpoint, and is usually not repeated.
        """
        if cutoff_step is None:
            return self
        return replace(self, steps=self.steps.intersect_range(None, cutoff_step), cutoff_step=cutoff_step)

    def simplify_for_extent(self, extent: Extent) -> RowFilter | None:
        """Drop the bounds that every row in `extent` satisfies. Return None if no row in it can pass."""
        steps, batches = self.steps.simplify_for_range(*extent.steps), self.batches.simplify_for_range(*extent.batches)
        cutoff_step = self.cutoff_step if (self.cutoff_step or 0) <= extent.steps[1] else None
        return replace(self, steps=steps, batches=batches, cutoff_step=cutoff_step) if steps and batches else None

    def compute_mask(self, table: pa.Table) -> np.ndarray:
        mask = np.ones(len(table), bool)
        for name, integer_filter in self._get_active_filters().items():
            mask &= integer_filter.compute_mask(to_numpy(table[name]))
        if self.non_finite:
            mask &= np.logical_or.reduce([to_numpy(table[name]) > 0 for name in NON_FINITE_COLUMNS])
        if self.cutoff_step is not None:
            phase_codes, phases = get_dictionary_codes(table["phase"])
            is_evaluation = np.array(
                [*(phase.lower().startswith(_EVALUATION_PHASE_PREFIXES) for phase in phases), False]
            )
            mask &= (to_numpy(table["step"]) != self.cutoff_step) | is_evaluation[phase_codes]
        return mask

    def _get_active_filters(self) -> dict[str, IntegerFilter]:
        filters = (("step", self.steps), ("batch", self.batches))
        return {name: integer_filter for name, integer_filter in filters if integer_filter != ANY_INTEGER}
