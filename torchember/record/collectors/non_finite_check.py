"""Between recorded steps, checks the outputs of the model and its blocks for NaN and inf.

On the CPU, results are available immediately. So small tensors are only retained, and are measured if the model's
output turns out to be non-finite. On a device, each tensor is measured at once, and `flush` later drops the rows of
batches in which nothing became non-finite. If those tensors exceed the budget, the largest ones are not read.
"""

import math
import weakref
from collections import Counter
from dataclasses import replace

from torch import Tensor

from torchember.kernels import UnsupportedTensorError
from torchember.model.flatten import NamedTensors
from torchember.record.buffer.measurements import MeasurementRef, is_known_finite
from torchember.record.buffer.row_buffer import RowBuffer
from torchember.record.state.events import Events
from torchember.record.state.forward_pass import ForwardPass, NonFiniteCandidate, is_cheap_to_retain
from torchember.record.state.sampling import Sampler
from torchember.record.state.tracked import TrackedModule
from torchember.schema.columns import MAX_CALLS
from torchember.torch_private import get_tensor_version

_MAX_CHECKED_OUTPUTS = 8  # of the outermost call


class NonFiniteCheck:
    def __init__(self, buffer: RowBuffer, sampler: Sampler, events: Events, ttypes: frozenset[str]) -> None:
        self._events = events
        self._buffer, self._sampler, self._ttypes = buffer, sampler, ttypes
        self._device_sizes: list[int] = []  # in bytes, of the current call's candidates
        self._excluded_size = math.inf  # device tensors of at least this many bytes are not read

    def add_candidate(
        self, forward_pass: ForwardPass, module: TrackedModule, ttype: str, named_tensors: NamedTensors, can_defer: bool
    ) -> None:
        """Retain or measure the first floating-point tensor of `named_tensors`."""
        for tname, tensor in named_tensors:
            if not tensor.is_floating_point():
                continue
            if can_defer and (tensor.is_cpu if ttype == "input" else is_cheap_to_retain(tensor)):
                forward_pass.non_finite_candidates.append((module, ttype, tname, tensor, get_tensor_version(tensor)))
                return
            measurement = self._measure_candidate(forward_pass, module, ttype, tname, tensor)
            if can_defer and (version := get_tensor_version(tensor)) is not None:
                forward_pass.last_checked = (weakref.ref(tensor), version, measurement)
            return

    def check_outputs(self, forward_pass: ForwardPass, module: TrackedModule, outputs: NamedTensors) -> None:
        """At the end of an outermost call, add the candidates as rows unless `outputs` are known to be finite.

        If the model returned a finite loss, its other outputs are not measured.
        """
        if not forward_pass.is_checked:
            if forward_pass.is_recorded:
                self._emit_unverified_outputs(forward_pass, outputs)
            return
        loss = forward_pass.loss
        is_finite = loss is not None and is_known_finite(loss)
        if not is_finite:
            is_finite = loss is None
            for tname, tensor in outputs[:_MAX_CHECKED_OUTPUTS]:
                if tensor.is_floating_point():
                    measurement = self._measure_candidate(forward_pass, module, "output", tname, tensor)
                    is_finite = is_finite and (measurement is None or is_known_finite(measurement))
        if self._device_sizes:
            is_finite = False  # the outputs are still on the device, or were not read
            self._sampler.check_bytes = sum(size for size in self._device_sizes if size < self._excluded_size)
            self._excluded_size = find_excluded_size(self._device_sizes, self._sampler.max_check_bytes)
            self._device_sizes.clear()
        if not is_finite:
            self._emit_unverified_outputs(forward_pass, outputs)  # a replay may add candidates
            self._add_rows(forward_pass, forward_pass.non_finite_candidates)
        forward_pass.non_finite_candidates = []

    def _emit_unverified_outputs(self, forward_pass: ForwardPass, outputs: NamedTensors) -> None:
        for on_unverified_outputs in self._events.on_unverified_outputs:
            on_unverified_outputs(forward_pass, outputs[:_MAX_CHECKED_OUTPUTS])

    def _add_rows(self, forward_pass: ForwardPass, candidates: list[NonFiniteCandidate]) -> None:
        context, call_counts = replace(forward_pass.context, tripwire=True), Counter[tuple[TrackedModule, str, str]]()
        for module, ttype, tname, value, version in candidates:
            call = min(call_counts[module, ttype, tname], MAX_CALLS)
            call_counts[module, ttype, tname] += 1
            measurement = value
            if isinstance(value, Tensor):
                measurement = self._try_measure(value) if get_tensor_version(value) == version else None
            if measurement is not None and module.is_selected and ttype in self._ttypes:
                self._buffer.add_row(module.get_series(ttype, tname, call), forward_pass.batch, context, measurement)

    def _measure_candidate(
        self, forward_pass: ForwardPass, module: TrackedModule, ttype: str, tname: str, tensor: Tensor
    ) -> MeasurementRef | None:
        measurement = None
        if forward_pass.last_checked is not None:
            # The last block's output is often the model's output too, and the largest tensor of a language model.
            last_ref, last_version, last_measurement = forward_pass.last_checked
            if last_ref() is tensor and last_version == get_tensor_version(tensor):
                measurement = last_measurement
        if measurement is None and not tensor.is_cpu:
            self._device_sizes.append(size := tensor.numel() * tensor.element_size())
            if size >= self._excluded_size:
                return None
        measurement = measurement or self._try_measure(tensor)
        forward_pass.non_finite_candidates.append((module, ttype, tname, measurement, None))
        return measurement

    def _try_measure(self, tensor: Tensor) -> MeasurementRef | None:
        try:
            return self._buffer.measure_tensor(tensor, self._buffer.batch_shard)
        except UnsupportedTensorError:
            return None


def find_excluded_size(sizes: list[int], max_total: float) -> float:
    """Return the largest limit such that the `sizes` below it add up to at most `max_total`."""
    total = 0
    for size in sorted(sizes):
        total += size
        if total > max_total:
            return size
    return math.inf
