"""The sequence of module calls in a recorded batch, which later batches are expected to repeat.

A plan is a linked list with one point for each entry to and exit from a call. A point stores what follows from the
calls before it, so a batch that repeats them only follows links. One that differs replaces the rest of the plan.
"""

from dataclasses import dataclass

from torchember.record.buffer.row_buffer import Series
from torchember.record.state.tracked import TrackedModule
from torchember.schema.columns import MAX_CALLS

_MAX_PLAN_LENGTH = 1_000_000  # later points are not linked, so that they are freed


@dataclass(eq=False, slots=True, repr=False)
class CallPoint:
    """The entry to a call, with `ttype` "input", or the exit from it, with "output". A plan's start has neither."""

    module: TrackedModule = None  # type: ignore[assignment]
    ttype: str = ""
    call: int = 0  # the index among the module's calls in the batch, at most `MAX_CALLS`
    starts_call: bool = False
    depth: int = 0  # the number of calls in progress after this point
    open_entry: CallPoint | None = None  # the entry to the innermost of those
    caller_entry: CallPoint | None = None  # for an entry, the `open_entry` before it
    is_tensor_reusable: bool = False  # only `nn.Sequential.forward` runs between this point and the next one
    index: int = 0
    previous: CallPoint | None = None
    next: CallPoint = None  # type: ignore[assignment]
    # `ActivationCollector` sets these if the point has one tensor, which it can then record without the general path.
    planned_module: TrackedModule | None = None
    series: Series | None = None
    gradient_series: Series | None = None


END_OF_PLAN = CallPoint()


def create_plan() -> CallPoint:
    """Return the start of an empty plan."""
    return CallPoint(next=END_OF_PLAN)


class PlanCursor:
    """The position of one batch in a plan."""

    def __init__(self, start: CallPoint, call_counts: dict[TrackedModule, int] | None = None) -> None:
        """`call_counts` is from `count_calls` of another thread's cursor in the same batch."""
        self.point = self._counted_point = start
        self._call_counts = {} if call_counts is None else call_counts  # up to `_counted_point`

    def advance(self, module: TrackedModule, ttype: str, is_outermost_entry: bool) -> CallPoint:
        """Move to the entry to or exit from a call of `module`, and return that point."""
        point = self.point.next
        if point.module is not module or point.ttype != ttype or (is_outermost_entry and point.depth > 1):
            point = self._counted_point = self._append_point(module, ttype, is_outermost_entry)
        self.point = point
        return point

    def count_calls(self) -> dict[TrackedModule, int]:
        """Return the number of calls of each module so far."""
        point, counts = self.point, self._call_counts
        while point is not self._counted_point and point.previous is not None:
            if point.starts_call:
                counts[point.module] = counts.get(point.module, 0) + 1
            point = point.previous
        self._counted_point = self.point
        return counts

    def list_points(self) -> list[CallPoint]:
        """Return the points so far, in order."""
        points, point = [], self.point
        while point.previous is not None:
            points.append(point)
            point = point.previous
        return points[::-1]

    def _append_point(self, module: TrackedModule, ttype: str, is_outermost_entry: bool) -> CallPoint:
        counts, last = self.count_calls(), self.point
        point = CallPoint(module, ttype, index=last.index + 1, next=END_OF_PLAN)
        # After a `KeyboardInterrupt`, the previous outermost call has no exit.
        open_entry = None if is_outermost_entry else last.open_entry
        if ttype == "output" and open_entry is not None and open_entry.module is module:
            point.call, open_entry = open_entry.call, open_entry.caller_entry
        else:  # code that was compiled between recorded steps has only the exit hook, so an exit can start a call too
            call_count = counts.get(module, 0)
            point.call, point.starts_call, counts[module] = min(call_count, MAX_CALLS), True, call_count + 1
        point.depth = open_entry.depth if open_entry else 0
        if ttype == "input":
            point.caller_entry, open_entry = open_entry, point
            point.depth += 1
        point.open_entry = open_entry
        point.is_tensor_reusable = open_entry is not None and open_entry.module.can_reuse_measurements
        if point.index <= _MAX_PLAN_LENGTH:
            last.next = point
        point.previous = last if last.index <= _MAX_PLAN_LENGTH else last.previous
        return point
