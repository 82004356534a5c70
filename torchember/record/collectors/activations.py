"""Creates the `input` and `output` rows of a recorded batch.

One module's output is usually the next one's input, but a measurement is reused only if no other code has run since:
a write through `.data` or by an extension leaves the tensor's version unchanged.
"""

from time import perf_counter
from typing import Any

from torch import Tensor, nn

from torchember.kernels import UnsupportedTensorError
from torchember.model.flatten import NamedTensors
from torchember.record.buffer.measurements import MeasurementRef
from torchember.record.buffer.row_buffer import RowBuffer, Series
from torchember.record.collectors.output_gradients import OutputGradientCollector
from torchember.record.collectors.row_extras import RowExtrasCalculator
from torchember.record.state.call_plan import CallPoint
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.forward_pass import ForwardPass
from torchember.record.state.guard import FaultLog, Guard
from torchember.record.state.sampling import Sampler
from torchember.record.state.tracked import TrackedModule
from torchember.schema.columns import MAX_CALLS
from torchember.torch_private import NOT_IN_BACKWARD, get_graph_task_id, get_next_sequence_number
from torchember.torch_private.module_hooks import HOOK_TABLE_NAMES, count_hooks


class ActivationCollector:
    def __init__(
        self,
        *,
        guard: Guard,
        faults: FaultLog,
        sampler: Sampler,
        buffer: RowBuffer,
        coverage: CoverageTracker,
        extras: RowExtrasCalculator,
        output_gradients: OutputGradientCollector,
        ttypes: frozenset[str],
    ) -> None:
        self._guard, self._faults, self._sampler = guard, faults, sampler
        self._buffer, self._coverage = buffer, coverage
        self._extras, self._output_gradients, self._ttypes = extras, output_gradients, ttypes
        self._is_output_grad_selected = "output_grad" in ttypes

    def try_record_planned(
        self, forward_pass: ForwardPass, target: TrackedModule, ttype: str, module: nn.Module, tensor: Any
    ) -> bool:
        """Record the only input or output of a call, if the plan expects it. Otherwise change nothing and return False.

        Most hooks of a recorded batch end here. The operators between two hooks evict the interpreter from the CPU's
        caches, which makes each Python call cost about 1 us, so this does the work of `Guard.run` itself.
        """
        cursor, batch = forward_pass.cursor, forward_pass.batch
        point = cursor.point.next
        if (
            point.planned_module is not target
            or point.ttype != ttype
            or type(tensor) is not Tensor
            or (batch.has_histograms and not target.is_builtin_leaf)  # `InternalsCollector` observes the others
            or get_graph_task_id() != NOT_IN_BACKWARD
        ):
            return False
        start_time = perf_counter()
        with self._guard.lock:
            try:
                is_reused = tensor is forward_pass.reusable_tensor
                is_reusable = point.is_tensor_reusable
                if (is_reused or is_reusable) and count_hooks(module.__dict__[HOOK_TABLE_NAMES[ttype]]) > 1:
                    return False
                if (series := point.series) is None:
                    is_reusable = is_reusable and is_reused
                else:
                    measurement = forward_pass.reusable_measurement if is_reused else None
                    if series.statistics or self._extras.metrics_by_ttype:
                        measurement = self._add_row(forward_pass, target, series, tensor, measurement)
                    else:
                        measurement = self._buffer.add_tensor_row(
                            series, batch, forward_pass.context, tensor, measurement
                        )
                    forward_pass.reusable_measurement = measurement
                forward_pass.reusable_tensor = tensor if is_reusable else None
                cursor.point = point
                if self._is_output_grad_selected:
                    if ttype == "input":
                        target.entry_sequence_number = get_next_sequence_number()
                    elif point.gradient_series is not None and forward_pass.grad_enabled:
                        self._output_gradients.subscribe_to_gradient(forward_pass, point, point.gradient_series, tensor)
            except UnsupportedTensorError:
                return False
            except Exception as error:
                cursor.point = point
                self._faults.report_error("Recording", error)
            self._sampler.overhead_s += perf_counter() - start_time
        return True

    def record_tensors(
        self, forward_pass: ForwardPass, point: CallPoint, named_tensors: NamedTensors, is_versioned: bool
    ) -> None:
        """Add a row for each tensor, subscribe to the gradient of each output, and plan `point` for later batches."""
        module, ttype, call = point.module, point.ttype, point.call
        is_versioned = is_versioned and not forward_pass.has_global_hooks
        reusable_tensor, forward_pass.reusable_tensor = forward_pass.reusable_tensor if is_versioned else None, None
        if not module.was_called:
            self._coverage.mark_called(module)
        if ttype == "input":
            module.entry_sequence_number = get_next_sequence_number()
        if not module.is_selected:
            return
        plain_tnames = module.signature[0][:1] if ttype == "input" else ("output",)  # not of a tensor in a container
        for tname, tensor in named_tensors:
            series = gradient_series = None
            measurement = forward_pass.reusable_measurement if tensor is reusable_tensor else None
            if ttype == "output" and self._is_output_grad_selected:
                gradient_series = module.get_series("output_grad", tname, call)
                if forward_pass.grad_enabled:
                    self._output_gradients.subscribe_to_gradient(forward_pass, point, gradient_series, tensor)
            if ttype in self._ttypes:
                series = module.get_series(ttype, tname, call)
                try:
                    measurement = self._add_row(forward_pass, module, series, tensor, measurement)
                except UnsupportedTensorError as error:
                    self._coverage.add_unobserved(module, ttype, tname, str(error))
            if len(named_tensors) > 1:
                continue
            if measurement is not None and point.is_tensor_reusable and is_versioned:
                forward_pass.reusable_tensor, forward_pass.reusable_measurement = tensor, measurement
            if call < MAX_CALLS and not module.is_entry_point and tname in plain_tnames:
                point.planned_module, point.series, point.gradient_series = module, series, gradient_series

    def release_pooled_rows(self, forward_pass: ForwardPass) -> None:
        """Add the rows of calls from index `MAX_CALLS` on. They are added together so that one flush can merge them."""
        for series, measurement in forward_pass.pooled_rows:
            self._buffer.add_row(series, forward_pass.batch, forward_pass.context, measurement)
        forward_pass.pooled_rows.clear()

    def _add_row(
        self,
        forward_pass: ForwardPass,
        module: TrackedModule,
        series: Series,
        tensor: Tensor,
        measurement: MeasurementRef | None,
    ) -> MeasurementRef:
        """Add the row of `tensor` and return its measurement, which is `measurement` if that is given and suffices."""
        buffer, batch, context = self._buffer, forward_pass.batch, forward_pass.context
        if series.call == MAX_CALLS:
            measurement = measurement or buffer.measure_tensor(tensor, buffer.batch_shard, batch.has_histograms)
            forward_pass.pooled_rows.append((series, measurement))
        elif series.statistics or series.ttype in self._extras.metrics_by_ttype:
            measurement, extras = self._extras.measure_activation(
                module, series, context.phase, tensor, batch.has_histograms
            )
            buffer.add_row(series, batch, context, measurement, extras)
        else:
            measurement = buffer.add_tensor_row(series, batch, context, tensor, measurement)
        return measurement
