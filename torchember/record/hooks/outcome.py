"""Determines whether a run has failed, by observing how the frames of the training script end.

An exception that a caller catches reaches neither `sys.excepthook` nor an exit handler: `multiprocessing`, Hydra and
sweep loops all catch it. So two sets of frames are observed: the attach frames, which were on the stack when the
recorder was attached, and the loop frames, which stayed on the stack from the first step to the second.
"""

import inspect
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType

from torchember.record.buffer.row_context import Batch
from torchember.record.config.secrets import redact_secrets
from torchember.record.hooks.call_monitor import CallObserver, observe_calls
from torchember.record.state.clock import Clock
from torchember.record.state.guard import Guard

type Failure = dict[str, str]  # the `error` field of run.json

_MAX_ERROR_MESSAGE_LENGTH = 2000
_MAX_STACK_SAMPLES = 8
_LIBRARY_PACKAGES = ("torch.", "torchember.")  # their frames are not training loops, and many run in every step


class OutcomeTracker:
    """An exception that leaves an observed frame is the run's failure, until another batch starts.

    It holds no reference to a frame or an exception, because those keep the model and its activations alive.
    """

    def __init__(
        self, guard: Guard, clock: Clock, publish_status: Callable[[Callable[[], Failure | None]], None]
    ) -> None:
        """`publish_status` is called, outside the guard, when training may have ended while the run stays open."""
        self._guard, self._clock, self._publish_status = guard, clock, publish_status
        self._attach_observers: dict[int, CallObserver] = {}  # by `id(frame)`
        self._loop_observers: dict[CodeType, CallObserver] = {}
        self._loop_return_indices: dict[CodeType, int] = {}  # `Clock.next_batch_index` at each function's last return
        self._loop_thread_id: int | None = None
        self._sampled_steps: list[int] = []  # the step of each batch at which the stack was inspected
        self._is_loop_identified = False
        self._error_at_attach = _identify_error(sys.exception())  # a retry can attach inside an `except` block
        self._failure: Failure | None = None
        # Values of `Clock.next_batch_index`:
        self._attach_index = self._failure_index = clock.next_batch_index
        self._superseded_index: int | None = None

    def observe_attach_frames(self) -> None:
        self._attach_index = self._clock.next_batch_index
        for frame in _iter_user_frames():
            on_end = partial(self._on_attach_frame_end, id(frame))
            self._attach_observers[id(frame)] = observe_calls(
                frame.f_code, on_return=partial(on_end, False), on_unwind=partial(on_end, True)
            )

    def observe_loop_frames(self, batch: Batch) -> None:
        """Observe the callers of a training batch, except those that have returned since an earlier one.

        This ends at the second step. The functions that remain contain the loop; the others run only one step.
        """
        if self._is_loop_identified or batch is not self._clock.trained_batch:
            return
        self._sampled_steps.append(batch.step)
        self._is_loop_identified = batch.step != self._sampled_steps[0] or len(self._sampled_steps) > _MAX_STACK_SAMPLES
        self._loop_thread_id, on_end = threading.get_ident(), self._on_loop_frame_end
        for code in self._loop_observers.keys() & self._loop_return_indices.keys():
            self._loop_observers.pop(code).remove()
        for frame in () if self._is_loop_identified else _iter_user_frames():
            if (code := frame.f_code) not in self._loop_observers and code not in self._loop_return_indices:
                self._loop_observers[code] = observe_calls(
                    code, on_return=partial(on_end, False), on_unwind=partial(on_end, True)
                )

    def mark_superseded(self) -> None:
        """Another recorder was attached, as for a sweep's next trial. Ignore exceptions until this run's next batch."""
        if self._clock.next_batch_index > self._attach_index:
            self._superseded_index = self._clock.next_batch_index

    def report_error(self, error: BaseException | None) -> None:
        """Note an exception that may have ended training."""
        index = self._clock.next_batch_index
        if index == self._superseded_index or _identify_error(error) == self._error_at_attach:
            return
        if isinstance(error, SystemExit) and self.get_failure():
            return  # a launcher has converted the actual error to an exit code
        if failure := serialize_failure(error):
            self._failure, self._failure_index = failure, index

    def get_failure(self) -> Failure | None:
        """Return the last exception, unless a batch has started since."""
        return self._failure if self._failure_index == self._clock.next_batch_index else None

    def remove_observers(self) -> None:
        for observers in (self._attach_observers, self._loop_observers):
            while observers:
                observers.popitem()[1].remove()

    def _on_attach_frame_end(self, frame_id: int, has_raised: bool, frame: FrameType, result: object) -> None:
        if id(frame) == frame_id and self._guard.run(self._end_attach_frame, frame_id, result if has_raised else None):
            self._publish_status(self.get_failure)

    def _end_attach_frame(self, frame_id: int, error: BaseException | None) -> bool:
        """Return whether the status must be stored now. A pool terminates its workers without running exit handlers."""
        if (observer := self._attach_observers.pop(frame_id, None)) is None:
            return False  # another thread has closed the run
        observer.remove()
        self.report_error(error)
        has_trained = self._clock.next_batch_index > self._attach_index
        return self.get_failure() is not None or (has_trained and multiprocessing.parent_process() is not None)

    def _on_loop_frame_end(self, has_raised: bool, frame: FrameType, result: object) -> None:
        if threading.get_ident() == self._loop_thread_id:
            self._guard.run(self._end_loop_frame, frame.f_code, result if has_raised else None)

    def _end_loop_frame(self, code: CodeType, error: BaseException | None) -> None:
        index = self._clock.next_batch_index
        if self._loop_return_indices.get(code) != index:  # otherwise this call did not run the recorded model
            self.report_error(error)
        self._loop_return_indices[code] = index


def serialize_failure(error: BaseException | None) -> Failure | None:
    """Return the `error` field of run.json, or None if `error` is absent or signals a normal end."""
    if error is None or isinstance(error, GeneratorExit | StopIteration):
        return None
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return None
    try:
        message = str(error)
    except Exception:
        message = "<exception str() failed>"
    return {"type": type(error).__name__, "message": redact_secrets(message)[:_MAX_ERROR_MESSAGE_LENGTH]}


def _identify_error(error: BaseException | None) -> tuple[int, Failure | None]:
    """Built-in exceptions support no weak references, and an id alone can be reused."""
    return id(error), serialize_failure(error)


def _iter_user_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(_LIBRARY_PACKAGES):
            yield frame
        frame = frame.f_back
