"""The summary of a run's logs for the run list. The writer updates it incrementally, so that listing reads no log."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchember.schema import arrays
from torchember.schema.arrays import to_numpy

MAX_SCALARS = 200
SPARKLINE_POINTS = 64


def _to_json_number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


class _Line(NamedTuple):
    """The new rows of one scalar in one phase. The rows of one step form a point."""

    rows: slice
    outer_points: list[tuple[int, float, int]]  # the step, sum and count of the first point and of the last two
    inner_minimum: float  # of the finite means of the points between the first and the last; NaN if there are none
    inner_maximum: float


def _reduce_lines(line_ids: np.ndarray, steps: np.ndarray, values: np.ndarray) -> Iterator[_Line]:
    """Reduce rows that are sorted by line. The number of NumPy passes is independent of the number of lines."""
    point_starts = arrays.find_group_starts(line_ids, steps)
    point_stops = np.concatenate([point_starts[1:], [len(values)]])
    sums, counts = np.add.reduceat(values, point_starts), point_stops - point_starts
    first_points = arrays.find_group_starts(line_ids[point_starts])
    means = sums / counts
    means[np.isinf(means)] = means[first_points] = means[first_points - 1] = np.nan
    minima, maxima = (ufunc.reduceat(means, first_points).tolist() for ufunc in (np.fmin, np.fmax))
    bounds = pairwise([*first_points.tolist(), len(sums)])
    for (start, stop), minimum, maximum in zip(bounds, minima, maxima, strict=True):
        indices = (start, *range(max(stop - 2, start + 1), stop))
        points = [(steps.item(point_starts[index]), sums.item(index), counts.item(index)) for index in indices]
        yield _Line(slice(point_starts[start], point_stops[stop - 1]), points, minimum, maximum)


@dataclass
class _ScalarAccumulator:
    """The range and last value of the per-step means of one scalar in one phase, and its sparkline."""

    # The latest step can still get more values, so `minimum` and `maximum` do not include it.
    last_step: int = -1
    last_step_sum: float = 0.0
    last_step_count: int = 0
    last_batch: int = -1
    previous_mean: float = math.nan  # of the step before `last_step`
    previous_count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    buckets: np.ndarray = field(default_factory=lambda: np.zeros((2, SPARKLINE_POINTS)))  # sums and counts
    values_per_bucket: int = 1
    value_count: int = 0

    def add_line(self, line: _Line, last_batch: int) -> None:
        (step, total, count), *later_points = line.outer_points
        if step == self.last_step:
            self.last_step_sum += total
            self.last_step_count += count
        else:
            self._start_step(step, total, count)
        for point in later_points:
            self._start_step(*point)
        self._extend_range(line.inner_minimum)
        self._extend_range(line.inner_maximum)
        self.last_batch = last_batch

    def _start_step(self, step: int, total: float, count: int) -> None:
        """Complete `last_step`, and add `count` values with the sum `total` at the next `step`."""
        if self.last_step_count:
            self.previous_mean, self.previous_count = self.last_step_sum / self.last_step_count, self.last_step_count
            self._extend_range(self.previous_mean)
        self.last_step, self.last_step_sum, self.last_step_count = step, total, count

    def _extend_range(self, mean: float) -> None:
        if math.isfinite(mean):
            self.minimum, self.maximum = min(self.minimum, mean), max(self.maximum, mean)

    def extend_sparkline(self, values: np.ndarray) -> None:
        """Add `values` to the buckets, after merging adjacent buckets until they fit."""
        while self.value_count + len(values) > self.values_per_bucket * SPARKLINE_POINTS:
            merged = self.buckets[:, ::2] + self.buckets[:, 1::2]
            self.buckets = np.hstack([merged, np.zeros_like(merged)])
            self.values_per_bucket *= 2
        bucket_indices = np.arange(self.value_count, self.value_count + len(values)) // self.values_per_bucket
        self.buckets += [np.bincount(bucket_indices, weights, SPARKLINE_POINTS) for weights in (values, None)]
        self.value_count += len(values)

    def get_statistics(self, includes_last_step: bool) -> dict[str, float | None] | None:
        """Return `last`, `min` and `max`, or None if there is no step to take them from."""
        if not includes_last_step and not self.previous_count:
            return None
        minimum, maximum = self.minimum, self.maximum
        last_mean = self.last_step_sum / self.last_step_count if includes_last_step else self.previous_mean
        if (last := _to_json_number(last_mean)) is not None:
            minimum, maximum = min(minimum, last), max(maximum, last)
        return {"last": last, "min": _to_json_number(minimum), "max": _to_json_number(maximum)}

    def is_last_pass_whole(self, last_training_batch: int, is_finished: bool) -> bool:
        """Return whether the evaluation pass at `last_step` ran to its end, as far as the logs show."""
        if last_training_batch > self.last_batch:
            return True
        return self.last_step_count >= self.previous_count if self.previous_count else is_finished

    def get_sparkline(self) -> list[float | None]:
        return [_to_json_number(float(f"{total / count:.4g}")) for total, count in self.buckets.T.tolist() if count]


class Summary:
    """Accumulates the step and batch counts, and the statistics of the loss and the first `MAX_SCALARS` scalars."""

    # The columns that `add_stats` and `add_scalars` require.
    STATS_COLUMNS = ("step", "batch", "training")
    SCALARS_COLUMNS = ("name", "step", "batch", "phase", "value", "part", "parts")

    def __init__(self) -> None:
        self.step_count = self.batch_count = 0
        self._accumulators: dict[str, dict[str | None, _ScalarAccumulator]] = {}  # by scalar name, then by phase

    def add_stats(self, rows: pa.RecordBatch | pa.Table) -> None:
        self._update_counts(rows, to_numpy(rows["training"]))

    def add_scalars(self, rows: pa.RecordBatch | pa.Table) -> None:
        name_codes, names = arrays.get_dictionary_codes(rows["name"])
        phase_codes, phase_names = arrays.get_dictionary_codes(rows["phase"])
        phases: list[str | None] = [*phase_names, None]  # a null has the code -1
        is_learning_rate = np.array([name == "lr" for name in names], bool)[name_codes]  # logged at optimizer steps
        self._update_counts(rows, is_learning_rate | np.array([phase == "train" for phase in phases])[phase_codes])
        line_ids = name_codes * len(phases) + phase_codes + 1  # a line is one scalar in one phase
        order = line_ids.argsort(kind="stable")
        if rows["part"].null_count < len(rows):
            is_shard = arrays.get_valid_mask(rows["part"]) & (to_numpy(rows["parts"]) > 1)
            order = order[~is_shard[order]]
        if not len(order):
            return
        batches, values = to_numpy(rows["batch"]), to_numpy(rows["value"])[order]
        with np.errstate(invalid="ignore", over="ignore"):
            for line in _reduce_lines(line_ids[order], to_numpy(rows["step"])[order], values):
                last_row = order[line.rows.stop - 1]
                name, phase = names[name_codes[last_row]], phases[phase_codes[last_row]]
                if name == "loss" or name in self._accumulators or len(self._accumulators) < MAX_SCALARS:
                    accumulators = self._accumulators.setdefault(name, {})
                    if phase not in accumulators:
                        accumulators[phase] = _ScalarAccumulator()
                    accumulators[phase].add_line(line, int(batches[last_row]))
                    if name == "loss":
                        accumulators[phase].extend_sparkline(values[line.rows])

    def to_json(self, is_finished: bool = False) -> dict[str, Any]:
        """Return `steps`, `batches`, `loss`, `sparkline`, and under `scalars` each one's `last`, `min` and `max`.

        An evaluation pass counts only if it is whole, for which `is_finished` says whether the run ended normally.
        `evaluation_phases` has the phase of each scalar that is logged in one evaluation phase only.
        """
        optimizer_phases = self._accumulators.get("lr", {})
        training_phases = {"train", None, *(() if "train" in optimizer_phases else optimizer_phases)}
        last_training_batch = max(
            (
                accumulator.last_batch
                for accumulators in self._accumulators.values()
                for phase, accumulator in accumulators.items()
                if phase in training_phases
            ),
            default=-1,
        )

        def get_statistics(phase: str | None, accumulator: _ScalarAccumulator) -> dict[str, float | None] | None:
            is_whole = phase in training_phases or accumulator.is_last_pass_whole(last_training_batch, is_finished)
            return accumulator.get_statistics(is_whole)

        scalars, evaluation_phases = {}, {}
        for name, accumulators in self._accumulators.items():
            for phase, accumulator in accumulators.items():
                if statistics := get_statistics(phase, accumulator):
                    scalars[name if phase == "train" or len(accumulators) == 1 else f"{name} ({phase})"] = statistics
                    if len(accumulators) == 1 and phase not in training_phases:
                        evaluation_phases[name] = phase
        losses = self._accumulators.get("loss", {})
        loss_phase = min(losses, key=lambda phase: (phase != "train", phase not in training_phases), default=None)
        loss = get_statistics(loss_phase, losses[loss_phase]) if losses else None
        return {
            "steps": self.step_count,
            "batches": self.batch_count,
            "loss": loss["last"] if loss else None,
            "sparkline": losses[loss_phase].get_sparkline() if loss else [],
            "scalars": scalars,
            "evaluation_phases": evaluation_phases,
        }

    def _update_counts(self, rows: pa.RecordBatch | pa.Table, is_training: np.ndarray) -> None:
        """Count a row's own step only if `is_training`: a validation row has the number of the next, untaken step."""
        if len(rows):
            self.step_count = max(self.step_count, int((to_numpy(rows["step"]) + is_training).max()))
            self.batch_count = max(self.batch_count, int(to_numpy(rows["batch"]).max()) + 1)


def separate_phases(summaries: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return copies of several runs' `summaries` in which a scalar's name means the same phase in every run.

    An evaluation scalar gets its phase as a suffix if another run uses its name for another phase, or has that suffix.
    """
    phases_by_name: dict[str, set[str | None]] = {}
    for summary in summaries:
        for name in summary["scalars"]:
            phases_by_name.setdefault(name, set()).add(summary.get("evaluation_phases", {}).get(name))

    def rename_scalars(summary: dict[str, Any]) -> dict[str, Any]:
        new_names = {
            name: f"{name} ({phase})"
            for name, phase in summary.get("evaluation_phases", {}).items()
            if len(phases_by_name.get(name, ())) > 1 or f"{name} ({phase})" in phases_by_name
        }
        scalars = {new_names.get(name, name): statistics for name, statistics in summary["scalars"].items()}
        return summary | {"scalars": scalars} | ({"loss": None, "sparkline": []} if "loss" in new_names else {})

    return [rename_scalars(summary) for summary in summaries]
