"""Adds the indexed statistics of a module call to the row of its first output.

Observing torch calls costs about a microsecond each. So a module's code is observed in its first recorded batch, and
then only if it takes part in attention or routing. The other modules are checked again at long intervals.
"""

import threading

from torch import Tensor

from torchember.model.flatten import NamedTensors
from torchember.record.buffer.row_buffer import IndexedValues, RowBuffer
from torchember.record.internals import channels
from torchember.record.internals.attention import is_readable
from torchember.record.internals.observer import ForwardObserver, ModuleRoles
from torchember.record.state.call_plan import CallPoint
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.events import Events
from torchember.record.state.forward_pass import ForwardPass
from torchember.record.state.guard import Guard
from torchember.record.state.tracked import TrackedModule
from torchember.schema.columns import MAX_CALLS
from torchember.schema.statistics import CHANNELS
from torchember.torch_private import disable_torch_modes

RECHECK_INTERVAL = 64  # in recorded outermost calls


class _ThreadState(threading.local):
    observer: ForwardObserver | None = None
    is_entering_compiled_code = False


class InternalsCollector:
    def __init__(self, guard: Guard, buffer: RowBuffer, coverage: CoverageTracker) -> None:
        self._guard, self._buffer, self._coverage = guard, buffer, coverage
        self._thread, self._roles = _ThreadState(), ModuleRoles()
        self._checked_batches: dict[
            tuple[TrackedModule, bool], int
        ] = {}  # the batch index, by module and training mode
        self._channel_dims: dict[tuple[TrackedModule, int], int] = {}  # by block and number of dimensions
        self._outermost_call_count = 0

    def subscribe(self, events: Events) -> None:
        events.on_histogram_tensors += (self.observe_tensors,)
        events.on_compiled_call += (self.mark_compiled_call,)
        events.on_recorded_calls_end += (self._clear_compiled_mark,)

    def mark_compiled_call(self) -> None:
        """Note that the next call to start runs in compiled code."""
        self._thread.is_entering_compiled_code = True

    def observe_tensors(self, forward_pass: ForwardPass, point: CallPoint, named_tensors: NamedTensors) -> None:
        """Handle the start or end of a call. Like histograms, these statistics are too slow for every recorded step."""
        thread, module, ttype, call, depth = self._thread, point.module, point.ttype, point.call, point.depth
        if ttype == "input":
            if depth == 1:
                self._start_outermost_call()
            is_compiled, thread.is_entering_compiled_code = thread.is_entering_compiled_code, False
            # The calls inside a layer such as `nn.Softmax` or `nn.Dropout` count as its parent's.
            if thread.observer and (is_compiled or not module.is_builtin_leaf):
                is_observed = self._should_observe(module, forward_pass)
                inputs = [tensor for _, tensor in named_tensors] if is_observed else None
                thread.observer.enter_module(module, inputs, is_compiled)
            return
        try:
            entries = thread.observer.exit_module(module, named_tensors) if thread.observer else {}
        finally:
            if not depth:
                self.close_observer()
        if not named_tensors or call == MAX_CALLS or not module.is_selected:
            return
        tname, output = named_tensors[0]
        if (
            module.is_block
            and not module.is_leaf
            and (top_channels := self._find_top_channels(module, output)) is not None
        ):
            entries[CHANNELS.name] = top_channels
        for name, values in entries.items():
            self._buffer.add_indexed_values(module.get_series(ttype, tname, call), name, values)

    def close_observer(self) -> None:
        observer, self._thread.observer = self._thread.observer, None
        if observer:
            observer.close()

    def _clear_compiled_mark(self, _forward_pass: ForwardPass) -> None:
        """In a batch without histograms, no call has consumed the mark."""
        self._thread.is_entering_compiled_code = False

    def _start_outermost_call(self) -> None:
        self.close_observer()
        self._outermost_call_count += 1
        if self._outermost_call_count % RECHECK_INTERVAL == 0:
            self._checked_batches.clear()
            self._roles.expert_counts.clear()
        self._thread.observer = ForwardObserver(self._guard.run, self._coverage, self._roles)

    def _should_observe(self, module: TrackedModule, forward_pass: ForwardPass) -> bool:
        if module in self._roles.involved_modules:
            return True
        batch = forward_pass.batch
        return (
            not module.is_builtin
            and self._checked_batches.setdefault((module, batch.is_training), batch.index) == batch.index
        )

    def _find_top_channels(self, module: TrackedModule, output: Tensor) -> IndexedValues | None:
        with disable_torch_modes():
            if not (is_readable(output) and output.is_floating_point() and output.itemsize > 1):
                return None
            if output.ndim < 2 or not output.numel() or (block := module.ref()) is None:
                return None
            key = (module, output.ndim)
            if key not in self._channel_dims:
                self._channel_dims[key] = channels.find_channel_dim(block, output.shape)
            return channels.find_top_channels(output, self._channel_dims[key])
