"""The state of one batch's forward calls in one thread."""

import threading
import weakref
from typing import Any

from torch import Tensor

from torchember.record.buffer.measurements import MeasurementRef
from torchember.record.buffer.row_buffer import Series
from torchember.record.buffer.row_context import Batch, RowContext
from torchember.record.state.call_plan import PlanCursor
from torchember.record.state.clock import Clock
from torchember.record.state.tracked import TrackedModule
from torchember.torch_private.module_hooks import GLOBAL_FORWARD_HOOK_TABLES

MAX_NON_FINITE_CANDIDATES = 512
_MAX_RETAINED_NUMEL = 2**18  # retaining larger outputs could increase peak memory

# A tensor that the non-finite check may store as a row: its module, ttype and tname, then either the tensor and its
# version, or its measurement and None. A candidate without a measurement only counts as a call.
type NonFiniteCandidate = tuple[TrackedModule, str, str, Any, int | None]


class ForwardPass:
    """The forward calls of one batch.

    It is recorded (every selected call becomes rows), checked (only for NaN and inf), or neither. Most passes are not
    recorded, so construction is kept cheap: class attributes are the defaults, and containers exist only when needed.
    """

    outermost: TrackedModule | None = None  # the module of the outermost call in progress
    recursion_depth = 0  # of that module
    grad_enabled = False  # in that call
    was_grad_enabled = False  # in any outermost call so far
    first_submodule: TrackedModule | None = None  # the first submodule that was called directly
    loss: MeasurementRef | None = None  # the loss that the last outermost call returned
    # The last tensor that the non-finite check measured, its version and its measurement.
    last_checked: tuple[weakref.ref[Tensor], int, MeasurementRef | None] | None = None
    # In a recorded batch:
    cursor: PlanCursor
    reusable_tensor: Tensor | None = None  # of the previous hook, if no code can have modified it since
    reusable_measurement: MeasurementRef | None = None
    hooked_outputs_index = 0  # of the last point that used `hooked_outputs`

    def __init__(self, batch: Batch, context: RowContext, boundary_count: int, is_checked: bool) -> None:
        self.batch, self.context = batch, context
        self.boundary_count = boundary_count  # `Clock.boundary_count` when the batch started
        self.is_recorded, self.is_checked = batch.is_recorded, is_checked
        self.non_finite_candidates: list[NonFiniteCandidate] = []
        if batch.is_recorded:
            self.has_global_hooks = any(GLOBAL_FORWARD_HOOK_TABLES)  # they may modify a tensor between two hooks
            self.pooled_rows: list[tuple[Series, MeasurementRef]] = []  # of calls from index `MAX_CALLS` on
            # Outputs that are views, each with its version and the subscribers to its gradient.
            self.hooked_views: list[tuple[Tensor, int | None, list[Any]]] = []
            # The subscribers to the gradients of consecutive outputs, by autograd node and output index.
            self.hooked_outputs: dict[tuple[Any, int], list[Any]] = {}

    def is_continued_by(self, submodule: TrackedModule, grad_enabled: bool, clock: Clock) -> bool:
        """Return whether a direct call of `submodule` belongs to this batch.

        Enabling gradients starts a new batch, because a batch that started without them is not part of a step.
        """
        is_open = self.batch is clock.latest_batch and self.boundary_count == clock.boundary_count
        return is_open and submodule is not self.first_submodule and (self.was_grad_enabled or not grad_enabled)


class ThreadPasses(threading.local):
    active_pass: ForwardPass | None = None  # set while an outermost call is in progress
    planned_pass: ForwardPass | None = None  # the same, if its calls may use `Events.try_record_planned`
    last_pass: ForwardPass | None = None


def is_cheap_to_retain(output: Tensor) -> bool:
    """Return whether `output` is a small CPU tensor that requires grad. Autograd retains most of those anyway."""
    return output.requires_grad and output.is_cpu and output.numel() <= _MAX_RETAINED_NUMEL
